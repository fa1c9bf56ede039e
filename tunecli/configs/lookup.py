"""What earlier runs know of a task: configs for `compile`, and a head start for `tune`."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial, reduce
from itertools import chain
from pathlib import Path
from typing import TypeAlias

from tunecli.artifact.plan import ConfigOrigin
from tunecli.compiler.compile import Choice
from tunecli.compiler.ranges import Ranges
from tunecli.configs.file_hash import file_hash
from tunecli.configs.sized_tasks import current_config, ranges_of
from tunecli.measure.open_sizes import typical_sizes
from tunecli.ops.codec import decode_task
from tunecli.ops.digest import digest
from tunecli.ops.narrow import unguarded
from tunecli.ops.task import Task, with_typical
from tunecli.records.effort import Effort
from tunecli.records.library import Library
from tunecli.records.library_entry import Entry
from tunecli.records.reader import read_records
from tunecli.records.run_state import RunState, run_states
from tunecli.records.target_keys import chip_key, is_for
from tunecli.schedules.registry import space_for
from tunecli.schedules.space import Space
from tunecli.schedules.template import Config
from tunecli.search.similarity import transfers
from tunecli.targets.codec import decode_target
from tunecli.targets.target import Target

_BySizes: TypeAlias = dict[frozenset[tuple[str, int]], dict[Task, list[Entry]]]
"""Entries by the sizes at which they were timed, and then by the fixed task that was timed."""

_logger = logging.getLogger(__name__)
_NEIGHBOURS = 2


def template_versions(space: Space) -> dict[str, int]:
    return {name: family.template.version for name, family in sorted(space.families.items())}


def _why_no_precision(own: Sequence[RunState], every: Sequence[RunState]) -> str | None:
    choosing = [run for run in own if run.options.max_error is not None]
    if choosing and not any(run.precision.choice or _lowers(run) for run in choosing):
        return (
            "the log's run ended before it had chosen a precision, so this model keeps its own; "
            "go on with `tunecli resume LOG --time-budget 2m`"
        )
    if not choosing and (other := next(filter(_lowers, every), None)):
        return (
            f"the log's precision was chosen for other weights, those that "
            f"{other.options.workload} had when it was tuned, so this model keeps its own; "
            "tune this one with the same samples to lower it"
        )
    return None


def _lowers(run: RunState) -> bool:
    return bool(run.precision.chosen(run.options.max_error or 0.0))


def tasks_digest(tasks: Iterable[Task]) -> str:
    """Equal for a model's tasks whichever ranges and typical sizes its open axes are given."""
    kinds = {
        (task.kind, task.precision, task.dtype) if task.symbols else (task.name,) for task in tasks
    }
    return digest(tuple(sorted(kinds)))


class Knowledge:
    """The results that hold for one target, from some logs and a library."""

    def __init__(self, target: Target, logs: Sequence[Path], library: Library | None) -> None:
        self._target = target
        self._library = library
        self._runs = [run for log in logs for run in run_states(read_records(log, "--records"))]
        self._own_runs = [run for run in self._runs if is_for(run.run, target)]
        self._recorded = _by_task(offer.entry for run in self._own_runs for offer in run.offers())
        self._stored = _by_task(library.entries(target) if library else ())

    def runs_of(self, workload: str | bytes) -> list[RunState]:
        """The logs' runs of this very file, built-in network or operator.

        It warns where the logs were meant to give a precision, and have none for this model.
        """
        if self._runs and (sha256 := file_hash(workload)):
            own = [run for run in self._runs if run.run.model_sha256 == sha256]
        else:
            named = (run for run in self._runs if not run.run.model_sha256)
            own = [run for run in named if run.options.workload.lower() == workload.lower()]
        if reason := _why_no_precision(own, self._runs):
            _logger.warning(reason)
        return own

    def tuned_shapes(self, runs: Sequence[RunState]) -> tuple[str | None, dict[str, int | str]]:
        """The `--input-shapes` and `--dim` that these runs all had."""
        bound = [(one.options.input_shapes, one.options.dims) for one in runs]
        return bound[0] if bound and all(one == bound[0] for one in bound) else (None, {})

    def choices(self, tasks: Iterable[Task]) -> dict[Task, Choice]:
        """For each task the logs' config, or else the library's, or else why there is none."""
        choices = {task: self._choice(space_for(task, self._target)) for task in tasks}
        trials = [run.overlap for run in self._own_runs if run.overlap]
        own = [overlap for overlap in trials if overlap.tasks == tasks_digest(choices)]
        if own and own[-1].chosen:
            return {task: replace(choice, overlaps=True) for task, choice in choices.items()}
        return choices

    def _choice(self, space: Space) -> Choice:
        if space.task.symbols and (choice := self._choice_by_range(space)):
            return choice
        if found := _best(_entries(self._recorded, space.task), space.current):
            return Choice(found[1], "tuned")
        if found := _best(_entries(self._stored, space.task), space.current):
            return Choice(found[1], "library")
        # Samples leave a batch axis open, and a model may then be compiled for their batch alone.
        for source, timed in self._by_sizes.items():
            entries = (entry for tasks in timed.values() for entry in _timed_as(tasks, space.task))
            if found := _best(entries, partial(_at_fixed_sizes, space)):
                return Choice(found[1], source)
        return Choice(None, "default", self._why_not(space))

    def _choice_by_range(self, space: Space) -> Choice | None:
        """From entries for the same task at some sizes, be they fixed or in any range."""
        task, target = space.task, self._target
        for source, timed in self._by_sizes.items():
            configs = {}
            for sizes, entries in timed.items():
                if not typical_sizes(task).keys() <= dict(sizes).keys():
                    continue
                sized = with_typical(task, dict(sizes))
                current = partial(current_config, task, sized, target=target)
                if found := _best(_timed_as(entries, sized.typical), current):
                    configs[sized] = found[1]
            if configs and space.defaults:
                chosen = ranges_of(task, configs, space.defaults[0], target)
                if isinstance(chosen, Ranges):
                    return Choice(space.defaults[0], source, ranges=chosen)
                return Choice(chosen, source)
        return None

    @cached_property
    def _by_sizes(self) -> dict[ConfigOrigin, _BySizes]:
        return {"tuned": _by_sizes(self._recorded), "library": _by_sizes(self._stored)}

    def finished(self, space: Space, asked: Effort) -> tuple[Entry, Config] | None:
        """The library's entry, if its search had today's templates and went as far as is asked."""
        today = template_versions(space).items()
        thorough = (
            entry
            for entry in self._stored.get(space.task.name, ())
            if entry.templates.items() >= today and entry.effort.covers(asked)
        )
        return _best(thorough, space.current)

    def seeds(self, space: Space) -> list[Config]:
        """The task's own earlier winners, or for a new one those of its nearest neighbours."""
        held = (_entries(source, space.task) for source in (self._stored, self._recorded))
        own = [found[1] for entries in held if (found := _best(entries, space.current))]
        return own or transfers(space, self._tuned, _NEIGHBOURS)

    @cached_property
    def _tuned(self) -> list[tuple[Task, Config]]:
        held = (*self._recorded.values(), *self._stored.values())
        return [(task, entry.config) for task, entry in _decoded(chain.from_iterable(held))]

    @cached_property
    def _elsewhere(self) -> dict[str, list[Entry]]:
        recorded = [offer.entry for run in self._runs for offer in run.offers()]
        return _by_task([*recorded, *(self._library.entries() if self._library else ())])

    def _why_not(self, space: Space) -> str:
        name = space.task.name
        for entry in (*self._recorded.get(name, ()), *self._stored.get(name, ())):
            template = entry.config.get("template")
            if isinstance(template, str) and template in space.families:
                return f"its config is stale: template {template} has changed; tune again"
            return f"its config needs template {template}; pass --plugin, or tune again"
        for reason in _why_untimed(self._own_runs, name):
            return reason
        reasons = [_why_foreign(entry, self._target) for entry in self._elsewhere.get(name, ())]
        return min(reasons, key=len, default="no record")


def _by_task(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    grouped = defaultdict(list)
    for entry in entries:
        grouped[entry.task].append(entry)
    return dict(grouped)


def _entries(held: dict[str, list[Entry]], task: Task) -> list[Entry]:
    return held.get(task.name) or held.get(unguarded(task).name, [])


def _timed_as(timed: dict[Task, list[Entry]], task: Task) -> list[Entry]:
    return timed.get(task) or timed.get(unguarded(task), [])


def _by_sizes(held: dict[str, list[Entry]]) -> _BySizes:
    grouped: _BySizes = defaultdict(dict)
    for task, entry in _decoded(one for one in chain.from_iterable(held.values()) if one.sizes):
        grouped[frozenset(entry.sizes.items())].setdefault(task.typical, []).append(entry)
    return grouped


def _decoded(entries: Iterable[Entry]) -> Iterator[tuple[Task, Entry]]:
    for entry in entries:
        try:
            yield decode_task(entry.definition), entry
        except ValueError as error:
            _logger.debug("%s cannot serve another task: %s", entry.task, error)


def _best(
    entries: Iterable[Entry], current: Callable[[Config], Config | None]
) -> tuple[Entry, Config] | None:
    """The best entry that is not stale, with its config in today's version."""
    usable = [(entry, config) for entry in entries if (config := current(entry.config))]
    if not usable:
        return None
    return reduce(lambda best, one: one if one[0].beats(best[0]) else best, usable)


def _at_fixed_sizes(space: Space, config: Config) -> Config | None:
    """An open task's default may have choices for larger calls. The fixed task's stands in."""
    alike = (
        default
        for default in space.defaults
        if all(default[key] == config.get(key) for key in ("template", "version"))
    )
    return space.current(config) or next(alike, None)


def _why_untimed(runs: Sequence[RunState], task: str) -> Iterator[str]:
    for run in runs:
        if state := run.task_states.tasks.get(task):
            if not state.trials:
                yield "the run ended before its first trial; resume it"
            elif not run.options.measure:
                yield "the run had --no-measure, and timed nothing"
            else:
                yield "every trial failed"


def _why_foreign(entry: Entry, target: Target) -> str:
    other = decode_target(entry.hardware)
    same_chip = chip_key(other) == chip_key(target)
    if same_chip and target.host_threads:
        return f"tuned with --threads {other.host_threads}, not {target.host_threads}"
    return f"tuned for another target, {entry.target}"
