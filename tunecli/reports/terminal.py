"""A run's summary, and comparisons of runs, for the terminal."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from tunecli.records.precision import PrecisionSummary
from tunecli.records.summary import TaskSummary, TuningSummary
from tunecli.records.user_kernel import kernel_of
from tunecli.reports import phrases
from tunecli.reports.baseline import Comparison
from tunecli.reports.environment import Difference
from tunecli.reports.failures import failures_view, find_trial, trial_view
from tunecli.reports.importance import Influence, influences
from tunecli.reports.labels import task_labels
from tunecli.reports.listing import Listing, Row, labelled, line
from tunecli.reports.precision import LAYER_HEADERS, layer_cells, variant_cells, variant_headers
from tunecli.reports.program import MODEL_HEADERS, model_cells, program_totals
from tunecli.reports.side_by_side import run_labels, side_by_side
from tunecli.reports.units import format_ratio, format_share

_LONGEST_CONFIG = 400
"""TVM's configs are whole traces. `--trial` shows one in full."""
_FOR_REPORTS = ("weight", "default", "GFLOP/s")
"""The columns that `tune` leaves out, so that a task fits on a line of 80."""


def report_view(
    summaries: Sequence[TuningSummary],
    comparisons: Sequence[Comparison],
    *,
    failures: bool,
    trial: int | None,
) -> RenderableType:
    """All that `report` prints."""
    parts: list[RenderableType] = []
    if failures or trial is not None:
        for label, summary in zip(run_labels(summaries), summaries, strict=True):
            if len(summaries) > 1:
                parts.append(line(f"{label}: {summary.log}", "bold underline"))
            if trial is not None:
                parts.append(trial_view(find_trial(summary, trial)))
            if failures:
                parts.append(failures_view(summary))
    elif len(summaries) > 1:
        parts.append(_side_by_side_view(summaries))
    else:
        parts.append(summary_view(summaries[0], configs=not comparisons))
    parts += map(_baseline_view, comparisons)
    return Group(parts[0], *(Group(Text(), part) for part in parts[1:]))


def summary_view(summary: TuningSummary, *, configs: bool) -> RenderableType:
    if summary.models:
        return _program_view(summary, configs)
    # A user's kernel has no `compile` to follow: its config is the result.
    configs = configs or kernel_of(summary.run) is not None
    labels, rows = task_labels(summary.run.tasks), []
    for task, cells in phrases.task_cells(summary):
        label, style = labels.get(task.name, task.name), "red" if task.all_failed else ""
        rows.append(Row(label, cells, style, _detail(task, label, configs)))
    brief = not configs and any(task.peak_share for task in summary.tasks)
    tasks = Listing("task", phrases.TASK_HEADERS, rows).filled(_FOR_REPORTS if brief else ())
    table = Group(tasks, Text()) if rows else Group()
    if sizes := [Row(label, cells) for label, cells in phrases.size_cells(summary)]:
        table = Group(table, Listing("whole model at", phrases.SIZE_HEADERS, sizes), Text())
    if found := influences(summary):
        table = Group(table, _influence_view(found), Text())
    if summary.precision and configs:
        table = Group(_precision_view(summary.precision), table)
    if outcome := list(phrases.outcome(summary)):
        table = Group(labelled(outcome), Text(), table)
    title = line(phrases.title(summary), "bold")
    return Group(title, Text(), table, labelled(phrases.totals(summary)))


def _influence_view(found: Sequence[Influence]) -> RenderableType:
    rows = [
        Row(
            influence.parameter,
            (format_share(influence.importance), format_ratio(influence.spread)),
            details=[influence.effects_text()],
        )
        for influence in found
    ]
    return Listing("parameter", ("importance", "worst value over best"), rows)


def _program_view(summary: TuningSummary, in_full: bool) -> RenderableType:
    rows = [Row(name, cells, details=remarks) for name, cells, remarks in model_cells(summary)]
    members = (summary_view(member, configs=True) for member in summary.members if in_full)
    return Group(
        line(phrases.title(summary), "bold"),
        Text(),
        Listing("model", MODEL_HEADERS, rows).filled(),
        Text(),
        labelled(program_totals(summary)),
        *(Group(Text(), member) for member in members),
    )


def _precision_view(precision: PrecisionSummary) -> RenderableType:
    layers = [Row(name, cells) for name, cells in layer_cells(precision)]
    variants = [
        Row(name, cells, "bold" if cells[-1] else "") for name, cells in variant_cells(precision)
    ]
    listings = (
        Listing("layer", LAYER_HEADERS, layers),
        Listing("choice", variant_headers(precision), variants),
    )
    return Group(*(Group(listing.filled(), Text()) for listing in listings if listing.rows))


def _detail(task: TaskSummary, label: str, configs: bool) -> list[str]:
    if task.all_failed:
        return [task.name if label != task.name else "", phrases.rejections_text(task)]
    if not configs:
        return []
    text = phrases.config_text(task.config)
    text = text if len(text) <= _LONGEST_CONFIG else f"{text[:_LONGEST_CONFIG]} ..."
    return [task.name if label != task.name else "", text]


def _side_by_side_view(summaries: Sequence[TuningSummary]) -> RenderableType:
    labels = run_labels(summaries)
    legend = (
        (label, f"{summary.log}: {phrases.title(summary)}")
        for label, summary in zip(labels, summaries, strict=True)
    )
    tasks, totals = side_by_side(summaries)
    rows = [Row(name, cells) for name, cells in tasks]
    rows += [Row(name, cells, "bold") for name, cells in totals]
    return Group(labelled(legend), Text(), Listing("best time", labels, rows))


def _baseline_view(comparison: Comparison) -> RenderableType:
    rows = [
        Row(
            change.task,
            phrases.change_cells(change),
            "red" if change.regressed else "green" if change.verdict == "faster" else "",
        )
        for change in comparison.changes
    ]
    parts: list[RenderableType] = [
        line(f"{comparison.log} against the baseline {comparison.baseline}", "bold"),
        Text(),
        Listing("task", phrases.CHANGE_HEADERS, rows),
    ]
    if verdict := phrases.verdict_text(comparison):
        colour = "red" if comparison.regressions else "yellow" if comparison.doubt else "green"
        parts += [Text(), line(verdict, f"bold {colour}")]
    return Group(*parts)


def differences_view(differences: Sequence[Difference]) -> RenderableType:
    if not differences:
        return line("No differences between the log and this machine.")
    parts: list[RenderableType] = []
    for difference in differences:
        values = zip(("in the log", "here"), difference.texts(), strict=True)
        parts += [line(difference.name, "yellow"), labelled(values, indent=2)]
    return Group(*parts)
