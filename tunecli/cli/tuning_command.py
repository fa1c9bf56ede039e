"""What `tune` and `resume` share: some options, and the way they end."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tunecli.cli.options import DURATION, Function, json_option

if TYPE_CHECKING:
    from tunecli.records.summary import TuningSummary
    from tunecli.tuning.recorder import Watcher

_SIGNALLED = 128
_CUT_SHORT = "The time budget ended before a precision was chosen, so `compile` would not lower it."
_PROGRAM_CUT_SHORT = "The time budget ended before every model had its turn and its precision."

_OPTIONS = (
    click.option(
        "--build-timeout",
        type=DURATION,
        metavar="SECONDS",
        help="The longest that one candidate may take to build.",
    ),
    click.option(
        "--run-timeout",
        type=DURATION,
        metavar="SECONDS",
        help="The longest that its check and timing may take.  [default: by the task's size]",
    ),
    click.option("--cluster", metavar="ADDRESS", help="Measure on this Dask scheduler's workers."),
    click.option(
        "-v", "--verbose", is_flag=True, help="Show each failure's traceback as it happens."
    ),
    json_option,
)


def tuning_options(function: Function) -> Function:
    """Adds `build_timeout`, `run_timeout`, `cluster`, `verbose` and `as_json`."""
    for option in reversed(_OPTIONS):
        function = option(function)
    return function


def run_tuning(
    tune: Callable[[Watcher], TuningSummary],
    *,
    verbose: bool,
    as_json: bool,
    resumed: Path | None = None,
) -> None:
    """Show the run as it goes, then its summary and what to run next, and set the exit code."""
    from tunecli.cli.live import ProgressView
    from tunecli.cli.output import note, say
    from tunecli.cli.summary import show_summary
    from tunecli.records.summary import summarize
    from tunecli.records.writer import resume_command
    from tunecli.tuning.signals import Interrupted

    try:
        with ProgressView(verbose, resumed) as view:
            summary = tune(view)
    except Interrupted as stop:
        show_summary(summarize(stop.log, -1), as_json)
        note(f"Interrupted: {stop}", style="yellow")
        raise SystemExit(_SIGNALLED + stop.signal) from None
    show_summary(summary, as_json)
    failed = any(task.all_failed for task in summary.tasks)
    show = note if as_json else say
    show(f"\nLog: {summary.log}")
    if summary.status != "complete" and summary.reason == "time":
        show(_PROGRAM_CUT_SHORT if summary.models else _CUT_SHORT)
        show(f"Next: {resume_command(Path(summary.log))} --time-budget 2m", "bold")
        return
    if not summary.tasks:
        show("The workload has no convolution, matmul or attention to tune.")
    elif all(task.source == "library" for task in summary.tasks):
        show("The library already had every task; --retune searches again.")
    if summary.counts.failed or summary.other_errors:
        show(f"Failures: {shlex.join(['tunecli', 'report', summary.log, '--failures'])}")
    if not failed:
        show(f"Next: {_next_command(summary)}", "bold")
    else:
        raise SystemExit(1)


def _next_command(summary: TuningSummary) -> str:
    from tunecli.records.user_kernel import kernel_of

    options = summary.run.options
    if summary.models:
        return f"{shlex.join(['tunecli', 'exec', '--records', summary.log])} -- COMMAND"
    if kernel_of(summary.run):
        wanted = ["--emit", "."] if options.measure else ["--failures"]
        return shlex.join(["tunecli", "report", summary.log, *wanted])
    if not options.measure:
        return shlex.join(["tunecli", "report", summary.log, "--emit", "kernels"])
    workload, name = options.workload, "model"
    if summary.run.model_sha256:
        path = Path(workload)
        workload = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
        name = path.stem
    words = ["tunecli", "compile", workload, "--records", summary.log, "-o", f"{name}.tcm"]
    if options.target != "llvm" or options.threads or options.cluster:
        words += ["--target", summary.run.target]
    # The samples' sizes are many, and `compile` finds them in the log.
    if not (options.samples or options.text):
        words += ["--input-shapes", options.input_shapes] if options.input_shapes else []
        for dimension, size in options.dims.items():
            words += ["--dim", f"{dimension}={size}"]
    if options.text:
        words.append("--last-logits")
    for plugin in options.plugins:
        words += ["--plugin", plugin]
    return shlex.join(words)
