"""The files that a report writes."""

import os
from collections.abc import Sequence
from pathlib import Path

from tunecli.errors import UsageError
from tunecli.files import require_writable
from tunecli.records.lines import LogSource
from tunecli.records.summary import TuningSummary, summarize
from tunecli.records.user_workload import ARCHIVE_SUFFIX
from tunecli.reports.baseline import Comparison
from tunecli.reports.failures import find_trial


def report(
    log: LogSource,
    *,
    run: int | None = None,
    html: LogSource | None = None,
    csv: LogSource | None = None,
    emit: LogSource | None = None,
    t4: LogSource | None = None,
) -> TuningSummary:
    """Summarise one run of a log, and write the files that are asked for."""
    page, table, folder, results = (
        None if name is None else Path(name) for name in (html, csv, emit, t4)
    )
    check_outputs([log], html=page, csv=table, emit=folder, t4=results)
    summary = summarize(log, run)
    write_outputs([summary], html=page, csv=table, emit=folder, t4=results)
    return summary


def check_outputs(
    logs: Sequence[LogSource],
    *,
    html: Path | None,
    csv: Path | None,
    emit: Path | None,
    t4: Path | None = None,
) -> None:
    """Refuse, before any work, a place that cannot be written or that holds a log being read."""
    taken = {os.path.realpath(log): "a log that is being read" for log in logs}
    for flag, path in (("--html", html), ("--csv", csv), ("--t4", t4)):
        if path is None:
            continue
        if path == Path("-"):
            raise UsageError(f"{flag} writes a file, not standard output; give the file a name")
        if holder := taken.get(os.path.realpath(path)):
            raise UsageError(f"{flag} {path} would replace {holder}; choose another name")
        # `report --html a.jsonl b.jsonl` is a slip that would destroy a run.
        if path.suffix.lower() == ".jsonl" and path.exists():
            raise UsageError(f"{flag} {path} would replace a log; name the file to write after it")
        taken[os.path.realpath(path)] = f"the file of {flag}"
        require_writable(path, map(Path, logs))
    if emit is not None:
        require_writable(emit / "kernel.s")


def write_outputs(
    summaries: Sequence[TuningSummary],
    *,
    html: Path | None,
    csv: Path | None,
    emit: Path | None,
    t4: Path | None = None,
    trial: int | None = None,
    comparisons: Sequence[Comparison] = (),
) -> list[Path]:
    """Returns the kernels' files. Each writer is imported on demand, as one needs LLVM."""
    kernels: list[Path] = []
    # `report run.jsonl --csv times.csv` must not destroy the very times that were replayed.
    tuned = [source for summary in summaries for source in _tuned_files(summary)]
    for path in filter(None, (html, csv, t4)):
        if path.exists() and any(map(path.samefile, filter(os.path.exists, tuned))):
            raise UsageError(f"{path} is the workload that the run tuned; choose another name")
    if t4 is not None:
        from tunecli.reports.t4 import write_t4

        write_t4(summaries, t4)
    if html is not None:
        from tunecli.reports.html.page import write_html

        write_html(summaries, comparisons, html)
    if csv is not None:
        from tunecli.reports.spreadsheet import write_csv

        write_csv(summaries, csv)
    if emit is not None:
        from tunecli.reports.kernels import write_kernels

        if trial is None:
            summaries = [run for summary in summaries for run in summary.members or (summary,)]
        for number, summary in enumerate(summaries, 1):
            folder = emit if len(summaries) == 1 else emit / f"run{number}"
            chosen = None if trial is None else find_trial(summary, trial)
            kernels += write_kernels(summary, folder, chosen)
    return kernels


def _tuned_files(summary: TuningSummary) -> list[str]:
    """What `resume` needs."""
    models = (model.path for model in summary.models)
    return [summary.run.options.workload, summary.log + ARCHIVE_SUFFIX, *models]
