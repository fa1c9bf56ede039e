"""`tunecli report`."""

import math
from pathlib import Path

import click

from tunecli.cli.options import FILE, FOLDER, examples, json_option
from tunecli.errors import UsageError


def _percent(ctx: click.Context, param: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    try:
        percent = float(text.strip().removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent < math.inf:
        raise click.BadParameter(f"{text!r} is not a percentage; give one such as 5 or 2.5%")
    return percent


@click.command(
    "report",
    short_help="Summarise, compare and export tuning logs.",
    epilog=examples(
        "tunecli report run.jsonl",
        "tunecli report run.jsonl --failures",
        "tunecli report run.jsonl --html run.html --csv trials.csv",
        "tunecli report monday.jsonl tuesday.jsonl",
        "tunecli report run.jsonl --baseline main.jsonl --max-regression 5",
    ),
)
@click.argument("logs", metavar="LOG...", type=FILE, nargs=-1, required=True)
@click.option("--failures", is_flag=True, help="Group failures by cause, with an example of each.")
@click.option("--trial", type=int, metavar="N", help="Show trial N whole. The first is 1.")
@click.option(
    "--emit",
    type=FOLDER,
    metavar="DIR",
    help="Write each task's best kernel: LLVM IR and assembly, PTX, or your kernel's header.",
)
@click.option("--html", type=FILE, metavar="FILE", help="Write one self-contained page.")
@click.option("--csv", type=FILE, metavar="FILE", help="Write a row for each trial.")
@click.option("--t4", type=FILE, metavar="FILE", help="Write one task's trials in the T4 format.")
@click.option("--baseline", type=FILE, metavar="LOG", help="Compare with this log's run.")
@click.option(
    "--max-regression",
    callback=_percent,
    metavar="PERCENT",
    help="Exit 1 if the model is slower than the baseline by more than this and the noise.",
)
@json_option
def command(
    logs: tuple[Path, ...],
    failures: bool,
    trial: int | None,
    emit: Path | None,
    html: Path | None,
    csv: Path | None,
    t4: Path | None,
    baseline: Path | None,
    max_regression: float | None,
    as_json: bool,
) -> None:
    """Summarise a tuning LOG, or set several side by side.

    A LOG may be still being written, gzipped, several logs concatenated, or - for standard input.
    The logs of TVM's AutoTVM, auto_scheduler and MetaSchedule are read too.
    """
    from tunecli.cli.output import note, print_json, stdout_console, warn
    from tunecli.records.summary import summarize, summarize_runs
    from tunecli.reports.baseline import compare
    from tunecli.reports.document import report_document
    from tunecli.reports.files import check_outputs, write_outputs
    from tunecli.reports.terminal import report_view
    from tunecli.reports.units import counted

    if max_regression is not None and baseline is None:
        raise UsageError("--max-regression needs a run to compare with; add --baseline LOG")
    sources = [*logs, baseline] if baseline else list(logs)
    if sources.count(Path("-")) > 1:
        raise UsageError("standard input can be read only once; give - once")
    check_outputs(sources, html=html, csv=csv, emit=emit, t4=t4)

    summaries = [summary for log in logs for summary in summarize_runs(log)]
    comparisons = []
    if baseline is not None:
        reference = summarize(baseline)
        comparisons = [compare(summary, reference, max_regression) for summary in summaries]
    for message in dict.fromkeys(one for each in comparisons for one in each.warnings):
        warn(message)

    kernels = write_outputs(
        summaries, html=html, csv=csv, emit=emit, t4=t4, trial=trial, comparisons=comparisons
    )
    if as_json:
        print_json(report_document(summaries, comparisons, failures=failures, trial=trial))
    else:
        stdout_console().print(report_view(summaries, comparisons, failures=failures, trial=trial))
    for path in filter(None, (html, csv, t4)):
        note(f"Wrote {path}")
    if emit is not None:
        note(f"Wrote {counted(len(kernels), 'file')} to {emit}")
    if any(comparison.regressions for comparison in comparisons):
        raise SystemExit(1)
