"""Tuning a program: its models take turns in one log, each in an ordinary run of its own.

With `--score` they take two turns. The first measures each model's variants. The score then
chooses among those, and the second turn searches for the chosen variants' kernels.
"""

import logging
import math
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from dataclasses import replace as replace_fields
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from tunecli.errors import InputError, LogError, ModelError, TunecliError, UsageError, cause_of
from tunecli.measure.connect import open_measurer
from tunecli.programs import models
from tunecli.programs.score import score_as_given, score_with
from tunecli.programs.score_walk import ladder, walk
from tunecli.records.precision import Formats, PrecisionChoice
from tunecli.records.program import Choices, ModelEnd, Scored
from tunecli.records.reader import read_records
from tunecli.records.run_state import RunState, run_states
from tunecli.records.types import FORMAT_VERSION, End, Options, Resume
from tunecli.records.writer import LogWriter
from tunecli.schedules.plugins import load_plugins
from tunecli.tuning.options import check_options, measure_options
from tunecli.tuning.precision.options import Given
from tunecli.tuning.recorder import Clock, Faults, Recorder, Watcher
from tunecli.tuning.resume import Extension, require_same_machine, resume_run
from tunecli.tuning.signals import Interrupted, Stop
from tunecli.tuning.start import check_output, default_log, run_header, start_run
from tunecli.tuning.workload import ProgramLoader

_logger = logging.getLogger(__name__)
_EVEN_SHARE = 0.2
"""Of a budget. However little time a model took, it must still be built and measured."""
_WORTH_A_TURN = 0.2
"""Of a time budget. Less would all go to timing the whole model once more."""
_VARIANTS_SHARE, _WALK_SHARE = 0.5, 0.8
"""Of the time that is left when each begins."""


@dataclass(frozen=True)
class Caller:
    """What `tune` or `resume` hands to each model's run."""

    loader_for: Callable[[Options], ProgramLoader]
    given_for: Callable[[Options], Given]
    started: float
    watcher: Watcher | None


def start_program(
    options: Options, given: Given, output: Path | None, overwrite: bool, caller: Caller
) -> Path:
    """Tune, and return the log's path."""
    check_options(options)
    models.check_program_options(options, given)
    listed, path = models.program_models(options), output or default_log(options.workload)
    check_output(options, path, overwrite)
    clock, settings = Clock(caller.started), measure_options(options)
    load_plugins(options.plugins)
    measurer = open_measurer(options.target, options.threads, settings, Stop(), options.cluster)
    with closing(measurer):
        header = run_header(options, measurer, clock, busy=False)
    run = replace(
        header, format_version=FORMAT_VERSION, model_sha256=None, whole_model=False, models=listed
    )
    deadline = clock.deadline(options.time_budget_s or math.inf)
    as_given = None if options.score is None else score_as_given(options, listed, deadline)
    with closing(LogWriter(path, create=True)) as writer:
        writer.start(run, overwrite)
        if caller.watcher:
            caller.watcher(run)
        recorder = Recorder(writer, RunState(run), clock, Faults(), caller.watcher)
        if as_given:
            recorder.record(as_given)
        _Program(writer, recorder, caller, has_new_budget=True, extension=Extension()).run()
    return path


def last_program(runs: Sequence[RunState]) -> RunState | None:
    """The program that a log's last run is, or is a member of."""
    last = next((state for state in reversed(runs) if state.options.member is None), None)
    return last if last and last.run.models else None


def resume_program(
    writer: LogWriter, state: RunState, extension: Extension, caller: Caller
) -> None:
    log, members = writer.path, _members(writer.path)
    # A kill loses what the program's own clock had yet to write down.
    state.elapsed_s = max(state.elapsed_s, sum(runs[-1].elapsed_s for runs in members.values()))
    options = extension.applied(state)
    if extension.trials is not None:
        options = replace(options, trials=_trials(members) + extension.trials)
    require_same_machine(log, state.run, options)
    if state.complete and not extension.adds_budget:
        return
    for index, model in enumerate(state.run.models):
        if index not in members and index not in state.program.declined:
            models.require_unchanged(log, model)
    clock, as_given = Clock(caller.started, state.elapsed_s), None
    if options.score is not None and state.program.as_given is None:
        # Before the log goes on, which would keep the words of a command that fails.
        deadline = clock.deadline(options.time_budget_s or math.inf)
        as_given = score_as_given(options, state.run.models, deadline)
    writer.mend()
    recorder = Recorder(writer, state, clock, Faults(), caller.watcher)
    recorder.record(
        Resume(started=datetime.now(UTC).isoformat(timespec="seconds"), options=options)
    )
    if as_given:
        recorder.record(as_given)
    _Program(writer, recorder, caller, extension.adds_budget, extension).run()


@dataclass(frozen=True)
class _Program:
    writer: LogWriter
    recorder: Recorder
    caller: Caller
    has_new_budget: bool
    extension: Extension

    @property
    def state(self) -> RunState:
        return self.recorder.run_state

    def run(self) -> None:
        try:
            if self.state.options.score is not None:
                self._choose_by_score()
            if self._tune_models():
                self.recorder.record(End(status="complete", reason="models"))
            else:
                self.recorder.record(End(status="interrupted", reason="time"))
        except KeyboardInterrupt as stop:
            cause = stop.signal if isinstance(stop, Interrupted) else signal.SIGINT
            self.recorder.record(End(status="interrupted", reason=cause.name))
            raise Interrupted(cause, self.writer.path) from None
        except (TunecliError, SystemExit) as error:
            reason = cause_of(error) if isinstance(error, TunecliError) else signal.SIGTERM.name
            with suppress(LogError):
                self.recorder.record(End(status="interrupted", reason=reason))
            raise

    def _tune_models(self) -> bool:
        """Whether each has had its turn and has its precision."""
        program, members = self.state.program, _members(self.writer.path)
        waiting = [
            index
            for index in range(len(self.state.run.models))
            if index not in program.ended and index not in program.declined
            if index not in members or not _awaits_score(members[index][-1])
        ]
        deadline = self._deadline(1.0)
        for place, index in enumerate(waiting):
            if time.monotonic() >= deadline:
                return False
            self._take_turn(index, self._share(waiting[place:], deadline))
            if index not in program.declined:
                self.recorder.record(ModelEnd(model=index))
        self._spend_the_rest(deadline)
        return all(runs[-1].has_tasks for runs in _members(self.writer.path).values())

    def _spend_the_rest(self, deadline: float) -> None:
        """What later models left over goes to the first that can use it."""
        options, members = self.state.options, _members(self.writer.path)
        has_time = deadline - time.monotonic() >= _WORTH_A_TURN * (options.time_budget_s or 0.0)
        has_trials = options.trials is None or _trials(members) < options.trials
        is_budgeted = options.trials is not None or options.time_budget_s is not None
        for index, (*_, member) in members.items():
            searched = (task for task in member.run.tasks if task.name not in member.reused)
            is_open = any(not member.task_states.tasks[task.name].ending for task in searched)
            is_cut = member.has_tasks and not member.complete
            if is_cut or (is_open and is_budgeted and has_time and has_trials):
                self._take_turn(index, self._share([index], deadline))
                return

    def _choose_by_score(self) -> None:
        program, members = self.state.program, _members(self.writer.path)
        waiting = [
            index
            for index in self._scored()
            if index not in program.declined
            if (runs := members.get(index)) is None
            or (_awaits_score(runs[-1]) and (self.has_new_budget or not runs[-1].complete))
        ]
        deadline = self._deadline(_VARIANTS_SHARE)
        for place, index in enumerate(waiting):
            if time.monotonic() < deadline:
                self._take_turn(index, self._share(waiting[place:], deadline), only_variants=True)
        members = _members(self.writer.path)
        self._walk({index: runs[-1] for index, runs in members.items() if _awaits_score(runs[-1])})

    def _walk(self, undecided: dict[int, RunState]) -> None:
        max_error, deadline = self.state.options.max_error, self._deadline(_WALK_SHARE)
        measured = {index: run for index, run in undecided.items() if _has_its_variants(run)}
        ladders = [
            ladder(measured[index].precision, max_error) if index in measured else []
            for index in range(len(self.state.run.models))
        ]
        best: Choices = (None,) * len(ladders)
        with tempfile.TemporaryDirectory(prefix="tunecli-") as scratch:
            try:
                for choices in walk(ladders, partial(self._keeps, measured, scratch, deadline)):
                    best = choices
            except subprocess.TimeoutExpired:
                if all(choice is None for choice in best):
                    measured = {}
        for index, formats in _formats(measured, best).items():
            choice = PrecisionChoice(formats=formats, elapsed_s=measured[index].elapsed_s)
            self.writer.for_member(index).append(choice)

    def _keeps(
        self, measured: dict[int, RunState], scratch: str, deadline: float, choices: Choices
    ) -> bool:
        options, program = self.state.options, self.state.program
        if choices not in program.scores:
            started, formats, score = time.monotonic(), _formats(measured, choices), None
            try:
                score = score_with(options, self.writer.path, formats, Path(scratch), deadline)
            except UsageError as error:
                _logger.warning(f"a choice of precision is passed over: {cause_of(error)}")
            run_s = round(time.monotonic() - started, 4)
            self.recorder.record(Scored(choices=choices, score=score, run_s=run_s))
        return program.keeps(program.scores[choices], options.max_score_drop)

    def _scored(self) -> tuple[int, ...]:
        as_given = self.state.program.as_given
        return as_given.called if as_given else ()

    def _deadline(self, share: float) -> float:
        """For a stage that may take this share of the time that is left."""
        now = time.monotonic()
        end = self.recorder.clock.deadline(self.state.options.time_budget_s or math.inf)
        return now + share * (end - now)

    def _share(self, waiting: Sequence[int], deadline: float) -> Extension:
        """The first one's part of what is left. Without a budget, each has a run's default."""
        listed, most_trials = self.state.run.models, self.state.options.trials
        total_s = sum(model.seconds for model in listed) or 1.0
        weights = [
            _EVEN_SHARE / len(listed) + (1 - _EVEN_SHARE) * listed[index].seconds / total_s
            for index in waiting
        ]
        part, trials = weights[0] / sum(weights), None
        if most_trials is not None:
            trials = round(part * max(most_trials - _trials(_members(self.writer.path)), 0))
        seconds = max(round(part * (deadline - time.monotonic()), 3), 0.001)
        seconds_or_none = seconds if deadline < math.inf else None
        return replace_fields(self.extension, trials=trials, time_budget_s=seconds_or_none)

    def _take_turn(self, index: int, share: Extension, only_variants: bool = False) -> None:
        started, caller = time.monotonic(), self.caller
        if (runs := _members(self.writer.path).get(index)) is None:
            self._start_or_decline(index, share, only_variants)
            return
        member = runs[-1]
        was_just_chosen = member.precision.choice and not member.has_tasks
        if not (self.has_new_budget or member.complete or was_just_chosen):
            # It was stopped in the middle of its share, and finishes that.
            share = replace_fields(share, trials=None, time_budget_s=None)
        resume_run(
            self.writer.for_member(index),
            runs,
            share,
            caller.loader_for,
            caller.given_for,
            started=started,
            watcher=caller.watcher,
        )

    def _start_or_decline(self, index: int, share: Extension, only_variants: bool) -> None:
        """A model that tunecli cannot take must not cost the others their turns."""
        try:
            self._start(index, share, only_variants)
        except Exception as error:
            is_the_models = isinstance(error, ModelError | InputError | UsageError)
            if isinstance(error, TunecliError) and not is_the_models:
                raise
            if index in _members(self.writer.path):
                raise
            _logger.debug("a model is declined", exc_info=error)
            self.recorder.record(ModelEnd(model=index, declined=cause_of(error)))

    def _start(self, index: int, share: Extension, only_variants: bool) -> None:
        started, caller, model = time.monotonic(), self.caller, self.state.run.models[index]
        options = replace(
            self.state.options, trials=share.trials, time_budget_s=share.time_budget_s
        )
        given = caller.given_for(replace(options, workload=model.path, samples=model.samples))
        assert given.samples is not None
        is_scored = index in self._scored()
        options = models.member_options(options, model, index, given.samples, is_scored)
        if options.score is not None or not only_variants:
            start_run(
                options,
                caller.loader_for(options),
                self.writer.for_member(index),
                given,
                overwrite=False,
                started=started,
                watcher=caller.watcher,
            )


def _members(log: Path) -> dict[int, list[RunState]]:
    """For each member of the log's last program, the log's runs up to and with its own."""
    runs = run_states(read_records(log, "resume", warn=_logger.debug))
    members: dict[int, list[RunState]] = {}
    for end, state in enumerate(runs, 1):
        if state.options.member is None:
            members.clear()
        else:
            members[state.options.member] = runs[:end]
    return members


def _trials(members: dict[int, list[RunState]]) -> int:
    return sum(runs[-1].trials for runs in members.values())


def _awaits_score(member: RunState) -> bool:
    return member.options.score is not None and member.precision.choice is None


def _has_its_variants(member: RunState) -> bool:
    state = member.precision
    return bool(state.variants or (state.layers and not any(state.layers.formats.values())))


def _formats(members: dict[int, RunState], choices: Choices) -> dict[int, Formats]:
    return {
        index: {} if (choice := choices[index]) is None else run.precision.variants[choice].formats
        for index, run in members.items()
    }
