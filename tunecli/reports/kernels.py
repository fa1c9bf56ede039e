"""The code of a run's kernels, generated again from the log."""

import logging
from collections.abc import Iterator
from pathlib import Path

from tunecli.errors import LogError
from tunecli.files import replacing
from tunecli.ops.codec import decode_task
from tunecli.ops.task import Task
from tunecli.records.summary import TuningSummary
from tunecli.records.types import StoredConfig, Trial
from tunecli.records.user_kernel import kernel_of
from tunecli.reports.definitions import definitions_file
from tunecli.reports.text import file_stem
from tunecli.schedules.backend import backend_for
from tunecli.schedules.registry import built_in_templates
from tunecli.schedules.space import Space
from tunecli.targets.codec import decode_target
from tunecli.targets.cuda.architectures import architecture_target
from tunecli.targets.parse import parse_target, target_text
from tunecli.targets.target import CpuTarget, Target

_LOGGER = logging.getLogger(__name__)
_BUILT = ("ok", "unmeasured", "run_error", "run_timeout", "wrong_answer")
"""The others may have crashed or hung the compiler, which here would be this process."""


def write_kernels(summary: TuningSummary, folder: Path, trial: Trial | None = None) -> list[Path]:
    """One trial's kernel, or else each task's best: under `--no-measure`, every one built."""
    target = _target(summary)
    definitions = {task.name: task.definition for task in summary.run.tasks}
    written: list[Path] = []
    left_out: dict[str, None] = {}
    own = kernel_of(summary.run)
    for stem, name, config in _wanted(summary, trial):
        try:
            if own:
                texts = definitions_file(own, config, summary.run.target)
            else:
                texts = _texts(decode_task(definitions.get(name, {})), config, target)
        except Exception as error:  # The log may have been edited, and the rest is still wanted.
            left_out[f"no code is written for {name}: {error}"] = None
            continue
        for suffix, text in texts.items():
            written.append(folder / f"{stem}{suffix}")
            if written[-1].is_symlink():
                written[-1].unlink()  # Writing through it would leave the folder.
            with replacing(written[-1]) as file:
                file.write(text.encode())
    for message in left_out:
        _LOGGER.warning("%s", message)
    return written


def _target(summary: TuningSummary) -> Target:
    if summary.tvm_tool:
        raise LogError(
            f"{summary.log} was written by TVM, whose schedules tunecli cannot generate code for; "
            "leave out --emit"
        )
    try:
        target = decode_target(summary.run.hardware)
    except ValueError as error:
        raise LogError(
            f"{summary.log} does not say what it was tuned for ({error}); leave out --emit"
        ) from error
    # LLVM ends the process on a CPU that it does not know, so ask before it meets this one.
    if isinstance(target, CpuTarget):
        parse_target(target_text(target))
    else:
        architecture_target(target.capability)
    return target


def _wanted(summary: TuningSummary, only: Trial | None) -> Iterator[tuple[str, str, StoredConfig]]:
    """A file's stem, a task and a config. The number in a stem keeps it apart from the others."""
    if only is None and (own := kernel_of(summary.run)):
        # A build includes this file, so its name stays the same from run to run.
        if config := summary.tasks[0].config:
            yield f"{file_stem(own.function)}.tuned", own.name, config
    elif only is not None and only.status not in _BUILT:
        _LOGGER.warning("no code is written for trial %d, which was never built", only.number)
    elif only is not None or not summary.run.options.measure:
        for trial in summary.trials if only is None else [only]:
            if trial.status in _BUILT:
                yield f"{file_stem(trial.task)}.trial{trial.number}", trial.task, trial.config
    else:
        for index, task in enumerate(summary.tasks):
            if task.config:
                yield f"{index:02}-{file_stem(task.name)}", task.name, task.config


def _texts(task: Task, stored: StoredConfig, target: Target) -> dict[str, str]:
    # Only built-in templates are asked, even in a process that has plugins loaded.
    templates = built_in_templates()
    name = stored.get("template")
    if not any(template.name == name for template in templates):
        raise LogError(f"its template {name!r} is a plugin's, and a report never runs a plugin")
    config = Space(task, target, templates).current(stored)
    if config is None:
        raise LogError(f"its config is stale, as the template {name!r} has changed; tune again")
    backend = backend_for(target)
    return backend.listings(backend.render(task, config).text)
