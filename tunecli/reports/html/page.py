"""The page as a whole, and its sections of tables and text."""

import math
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path

from markupsafe import Markup

from tunecli.files import replacing
from tunecli.records.summary import TaskSummary, TuningSummary, ratio
from tunecli.records.user_kernel import kernel_of
from tunecli.reports import phrases
from tunecli.reports.baseline import Comparison
from tunecli.reports.causes import MOST_SHOWN, Cause, causes
from tunecli.reports.environment import machine_facts, run_facts
from tunecli.reports.html.charts import bar, legend, stacked_bar
from tunecli.reports.html.importance import importance_section
from tunecli.reports.html.markup import Content, definitions, row, section, table, tag
from tunecli.reports.html.precision import precision_section
from tunecli.reports.html.search import curves_section, ranking_section
from tunecli.reports.importance import influences
from tunecli.reports.labels import task_labels
from tunecli.reports.precision import error_format
from tunecli.reports.program import MODEL_HEADERS, model_cells, program_totals
from tunecli.reports.progress import progress
from tunecli.reports.side_by_side import run_labels, side_by_side
from tunecli.reports.units import (
    counted,
    format_duration,
    format_figure,
    format_ratio,
    format_share,
    format_time,
)

# Should any text ever slip through unescaped, the browser still runs and fetches nothing.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def write_html(
    summaries: Sequence[TuningSummary], comparisons: Sequence[Comparison], path: Path
) -> None:
    style = resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"tunecli: {', '.join(dict.fromkeys(map(_heading, summaries)))}"),
        tag("style", Markup(style)),
    )
    labels = run_labels(summaries) if len(summaries) > 1 else ["tunecli report"]
    body = tag(
        "main",
        _side_by_side_section(summaries) if len(summaries) > 1 else None,
        (
            tag("article", _run_parts(summary, label, comparisons[index : index + 1]))
            for index, (summary, label) in enumerate(zip(summaries, labels, strict=True))
        ),
    )
    with replacing(path) as file:
        file.write(f"<!doctype html>\n{tag('html', head, tag('body', body), lang='en')}\n".encode())


def _heading(summary: TuningSummary) -> str:
    workload = summary.workload or summary.log
    return workload.rpartition("/")[2] or workload


def _run_parts(
    summary: TuningSummary, label: str, comparisons: Sequence[Comparison]
) -> Iterator[Content]:
    yield tag(
        "header",
        tag("p", label, class_="eyebrow"),
        tag("h1", _heading(summary)),
        tag("p", phrases.title(summary), class_="note"),
    )
    if summary.models:
        rows = (row(name, *cells, remarks) for name, cells, remarks in model_cells(summary))
        yield tag("section", definitions(program_totals(summary)))
        yield section("Models", "", table(("model", *MODEL_HEADERS, ""), rows))
        yield map(_baseline_section, comparisons)
        yield (_run_parts(member, "one of its models", ()) for member in summary.members)
        return
    yield tag("div", _cards(summary), class_="cards")
    yield tag("section", definitions([*phrases.outcome(summary), *phrases.totals(summary)]))
    yield map(_baseline_section, comparisons)
    if summary.precision:
        yield precision_section(summary.precision)
    if sizes := [row(label, *cells) for label, cells in phrases.size_cells(summary)]:
        headers = ("Whole model at", *map(str.capitalize, phrases.SIZE_HEADERS))
        yield section("Across the sizes", "Measured on the whole model.", table(headers, sizes))
    heaviest_first = sorted(summary.tasks, key=lambda task: -task.mean_weight * (task.best_s or 0))
    yield _tasks_section(summary, heaviest_first)
    if found := influences(summary):
        yield importance_section(found)
    searched = progress(summary)
    yield curves_section(summary, heaviest_first, searched)
    if not summary.tvm_tool:
        yield ranking_section(searched)
    yield _failures_section(summary)
    if not summary.tvm_tool:
        yield _profile_section(summary)
        yield _environment_section(summary)


def _cards(summary: TuningSummary) -> Iterator[Markup]:
    def card(label: str, figure: str, note: str) -> Markup:
        parts = ((label, "eyebrow"), (figure, "figure"), (note, "note"))
        return tag("div", (tag("p", text, class_=kind) for text, kind in parts))

    def gain(default_s: float | None, tuned_s: float) -> str:
        speedup = ratio(default_s, tuned_s)
        return f"{format_ratio(speedup)} the default's speed" if speedup else "default not timed"

    if (model := summary.model) and model.tuned_s:
        note = gain(model.default_s, model.tuned_s)
        yield card("Whole model, measured", format_time(model.tuned_s), note)
    if precision := summary.precision:
        measure = "an error" if precision.kl is None else "a KL divergence"
        note = f"over float32, at {measure} of {error_format(precision)(precision.error)}"
        yield card("Precision", format_ratio(precision.speedup), note)
    if estimated_s := summary.estimated_s:
        note = gain(summary.estimated_default_s, estimated_s)
        label = "Best config" if kernel_of(summary.run) else "Sum of tasks, an estimate"
        yield card(label, format_time(estimated_s), note)
        timed = summary.timed_tasks
        flops = sum(task.mean_weight * (task.flops or 0) for task in timed)
        if share := sum(
            (task.peak_share or 0) * (phrases.time_share(task, estimated_s) or 0) for task in timed
        ):
            note = f"{format_figure(flops / estimated_s / 1e9)} GFLOP/s over the tasks"
            yield card("Of the peak", format_share(share), note)
    note = f"{summary.counts.failed:,} failed, in {counted(len(summary.tasks), 'task')}"
    yield card("Trials", f"{summary.counts.total:,}", note)
    if summary.elapsed_s is not None:
        yield card("Tuning time", format_duration(summary.elapsed_s), summary.status)


def _tasks_section(summary: TuningSummary, tasks: Sequence[TaskSummary]) -> Markup:
    if not tasks:
        return section("Tasks", "This run has no task to tune.")
    if kernel_of(summary.run):
        task = tasks[0]
        facts = [
            ("Task", task.name),
            ("Best config", phrases.config_text(task.config) or "No config worked."),
            ("Default config", phrases.config_text(summary.run.tasks[0].default)),
            ("Default time", format_time(task.default_s)),
            ("Best time", format_time(task.best_s)),
        ]
        return section("Kernel", "", definitions(facts))
    if summary.tvm_tool:
        rows = (
            row(_task_name(task), f"{task.trials:,}", f"{task.failed:,}", format_time(task.best_s))
            for task in tasks
        )
        return section("Tasks", "", table(("Task", "Trials", "Failed", "Best"), rows))
    if peak_flops := summary.run.peak_flops:
        scale = (
            "Speed is set against this machine's measured peak in the task's format "
            f"({format_figure(peak_flops / 1e9)} GFLOP/s in float32), or against its bandwidth "
            "where reading the weights takes longer. Winograd can pass 100%."
        )
    else:
        scale = (
            "The log records no peak for this machine, so speed is set against the fastest task."
        )
    fastest = max(task.gflops or 0 for task in tasks)
    headers = ("Task", "Weight", "Trials", "Share of time", "Default and tuned", "Speed-up")
    estimated_s = summary.estimated_s
    labels = task_labels(summary.run.tasks)
    rows = (
        _task_row(task, labels.get(task.name), estimated_s, peak_flops, fastest) for task in tasks
    )
    return section(
        "Tasks",
        f"Heaviest first. A task's weight is how often the model runs it. {scale}",
        legend([("default", "default"), ("tuned", "tuned")]),
        table((*headers, "GFLOP/s, of peak" if peak_flops else "GFLOP/s"), rows, "tasks"),
    )


def _task_row(
    task: TaskSummary,
    label: str | None,
    estimated_s: float | None,
    peak_flops: float | None,
    fastest: float,
) -> Markup:
    share = phrases.time_share(task, estimated_s)
    longer_s = max(task.default_s or 0, task.best_s or 0)
    speed = task.peak_share if peak_flops else ratio(task.gflops, fastest)
    of_peak = f", {format_share(speed)}" if peak_flops and speed else ""
    failed = tag("div", f"{task.failed:,} failed", class_="bad") if task.failed else None
    return row(
        _task_name(task, label),
        str(task.weight),
        ("library" if task.source == "library" else f"{task.trials:,}", failed),
        bar(share, format_share(share), "share"),
        (
            bar(ratio(task.default_s, longer_s), format_time(task.default_s), "default"),
            bar(ratio(task.best_s, longer_s), format_time(task.best_s), "tuned"),
        ),
        format_ratio(task.speedup),
        bar(speed, format_figure(task.gflops) + of_peak, "speed"),
    )


def _task_name(task: TaskSummary, label: str | None = None) -> Content:
    name = tag("span", label or task.name, class_="name", title=task.name)
    if task.all_failed:
        reason = " ".join(["No config worked.", phrases.rejections_text(task)])
        return name, tag("div", reason, class_="bad")
    texts = task.name if label else "", phrases.config_text(task.config)
    config = [tag("p", text, class_="config") for text in texts if text]
    return tag("details", tag("summary", name), config) if task.config else name


def _failures_section(summary: TuningSummary) -> Markup:
    found = causes(summary)
    if not found:
        return section("Failures", "None.")
    explanation = "Grouped by cause, each with its first example."
    if len(found) > MOST_SHOWN:
        explanation += f" The {MOST_SHOWN} commonest of {len(found):,} causes are shown."
    groups = (_cause(cause, index == 0) for index, cause in enumerate(found[:MOST_SHOWN]))
    return section("Failures", explanation, groups)


def _cause(cause: Cause, opened: bool) -> Markup:
    example, error = cause.example, cause.example.error
    heading = tag(
        "summary",
        tag("b", f"{cause.count:,}"),
        tag("span", example.status, class_="status"),
        error.message.strip().partition("\n")[0][:200],
    )
    facts = [
        ("Stage", error.stage),
        ("Trial", "" if example.trial is None else str(example.trial)),
        ("Task", example.task or ""),
        ("Config", phrases.config_text(example.config)),
        ("Message", error.message),
        ("Seen in", counted(len(cause.tasks), "task") if len(cause.tasks) > 1 else ""),
    ]
    traceback = tag("pre", error.traceback) if error.traceback else None
    return tag(
        "details",
        heading,
        definitions(facts),
        traceback,
        class_="cause",
        open="" if opened else None,
    )


def _profile_section(summary: TuningSummary) -> Markup:
    spent = [
        (f"{stage} {format_duration(time_s)}", time_s)
        for stage, time_s in summary.profile_s.items()
        if time_s and 0 < time_s < math.inf
    ]
    if not spent:
        return section("Time profile", "The log records no times.")
    explanation = (
        f"Where the {format_duration(summary.elapsed_s)} of tuning went. Import includes starting "
        "up, and model is the timing of the whole model."
    )
    return section("Time profile", explanation, stacked_bar(spent))


def _environment_section(summary: TuningSummary) -> Markup:
    run = summary.run
    facts = [("Log", summary.log), *run_facts(run), *machine_facts(run.environment)]
    command = tag("pre", run.command) if run.command else None
    return section("Environment", "", command, definitions(facts))


def _side_by_side_section(summaries: Sequence[TuningSummary]) -> Markup:
    labels = run_labels(summaries)
    tasks, totals = side_by_side(summaries)
    rows = [row(tag("span", name, class_="name"), *cells) for name, cells in tasks]
    rows += [row(name, *cells, class_="total") for name, cells in totals]
    return section(
        "Runs side by side",
        "Each task's best time, and its speed-up over the first run.",
        definitions(zip(labels, (summary.log for summary in summaries), strict=True)),
        table(("Task", *labels), rows),
    )


def _baseline_section(comparison: Comparison) -> Markup:
    rows = (
        row(
            tag("span", change.task, class_="name"),
            *phrases.change_cells(change),
            class_="bad" if change.regressed else None,
        )
        for change in comparison.changes
    )
    verdict = phrases.verdict_text(comparison)
    outcome = "bad" if comparison.regressions else None if comparison.doubt else "good"
    return section(
        "Against the baseline",
        comparison.baseline,
        tag("p", verdict, class_=outcome) if verdict else None,
        (tag("p", f"Warning: {warning}.") for warning in comparison.warnings),
        table(("Task", *map(str.capitalize, phrases.CHANGE_HEADERS)), rows),
    )
