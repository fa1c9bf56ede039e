"""What the terminal and the HTML page both say of a run. None of it is escaped yet."""

from collections.abc import Iterator, Mapping
from typing import Any

from tunecli.ops.user_kernel import TEMPLATE_PREFIX
from tunecli.records.peak import NEAR_PEAK
from tunecli.records.summary import ModelSummary, TaskSummary, TuningSummary, plausible_time, ratio
from tunecli.records.user_kernel import is_replay, kernel_of
from tunecli.reports.baseline import Change, Comparison
from tunecli.reports.precision import precision_lines
from tunecli.reports.units import (
    ABSENT,
    counted,
    format_duration,
    format_figure,
    format_ratio,
    format_share,
    format_time,
)

TASK_HEADERS = (
    "weight", "trials", "failed", "default", "best", "speed-up", "GFLOP/s", "of peak", "share",
    "source",
)  # fmt: skip
SIZE_HEADERS = ("calls", "default", "tuned", "speed-up")
CHANGE_HEADERS = ("baseline", "now", "change", "noise", "verdict")


def title(summary: TuningSummary) -> str:
    if is_replay(summary.run):
        return f"{summary.workload}, replayed"
    subject = f"TVM {summary.tvm_tool} log" if summary.tvm_tool else summary.workload
    return f"{subject or 'An unknown workload'} on {summary.target or 'an unknown target'}"


def config_text(config: Mapping[str, Any] | None) -> str:
    """`direct v1: rows=6 columns=64`."""
    knobs = dict(config or {})
    template, version = knobs.pop("template", None), knobs.pop("version", None)
    values = " ".join(f"{name}={_knob_text(value)}" for name, value in knobs.items())
    if template is None or str(template).startswith(TEMPLATE_PREFIX):
        return values
    label = f"{template}" if version is None else f"{template} v{version}"
    return f"{label}: {values}" if values else label


def _knob_text(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_knob_text, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


def time_share(task: TaskSummary, estimated_s: float | None) -> float | None:
    """A task's part of the run's `estimated_s`."""
    return ratio(task.best_s and task.best_s * task.mean_weight, estimated_s)


def task_cells(summary: TuningSummary) -> Iterator[tuple[TaskSummary, tuple[str, ...]]]:
    """Each task, with its figures under `TASK_HEADERS`."""
    estimated_s, own = summary.estimated_s, summary.tvm_tool is None
    mixed = any(task.source != "tuned" for task in summary.tasks)
    alone = kernel_of(summary.run) is not None
    for task in summary.tasks:
        cells = (
            str(task.weight) if own and not alone else ABSENT,
            f"{task.trials:,}",
            f"{task.failed:,}" if summary.counts.failed else ABSENT,
            format_time(task.default_s),
            format_time(task.best_s),
            format_ratio(task.speedup),
            format_figure(task.gflops),
            format_share(task.peak_share),
            ABSENT if alone else format_share(time_share(task, estimated_s)),
            "failed" if task.all_failed else task.source if own and mixed else ABSENT,
        )
        yield task, cells


def size_cells(summary: TuningSummary) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each call at which an open model was timed, with its figures under `SIZE_HEADERS`."""
    for call in summary.model.by_size if summary.model else ():
        default_s, tuned_s = plausible_time(call.default_s), plausible_time(call.tuned_s)
        cells = (
            format_share(call.share),
            format_time(default_s),
            format_time(tuned_s),
            format_ratio(ratio(default_s, tuned_s)),
        )
        yield " ".join(f"{name}={size}" for name, size in call.sizes.items()), cells


def trials_text(summary: TuningSummary) -> str:
    counts = summary.counts
    parts = [f"{counts.ok:,} ok"] if counts.ok or not counts.unmeasured else []
    if counts.unmeasured:
        parts.append(f"{counts.unmeasured:,} unmeasured")
    statuses = f" ({_tally(summary.failures)})" if counts.failed else ""
    parts.append(f"{counts.failed:,} failed{statuses}")
    return f"{counts.total:,} in {counted(len(summary.tasks), 'task')}: {', '.join(parts)}"


def status_text(summary: TuningSummary) -> str:
    elapsed = format_duration(summary.elapsed_s)
    if summary.status == "complete":
        return f"complete in {elapsed}"
    reason = "the time budget ended" if summary.reason == "time" else summary.reason
    return f"interrupted after {elapsed} ({reason or 'killed, or still being written'})"


def outcome(summary: TuningSummary) -> Iterator[tuple[str, str]]:
    """Labelled sentences on what the user got, with which a summary leads."""
    model = summary.model
    if summary.latencies_s:
        before_s, after_s = summary.latencies_s
        means = ", as means over the sizes" if model and model.by_size else ""
        yield "Latency", f"{format_time(before_s)} untuned, {format_time(after_s)} tuned{means}"
        gains = f"{format_ratio(before_s / after_s)} over the untuned model"
        if model and model.onnxruntime_speedup:
            peer = f"ONNX Runtime {model.onnxruntime_version}"
            gains += f", {format_ratio(model.onnxruntime_speedup)} over {peer}"
        yield "Speed-up", gains
    if summary.precision:
        yield from precision_lines(summary.precision)


def totals(summary: TuningSummary) -> Iterator[tuple[str, str]]:
    """Labelled sentences on how the run went."""
    yield "Trials", trials_text(summary)
    if summary.tvm_tool:
        return
    if near := sum((task.peak_share or 0) >= NEAR_PEAK for task in summary.tasks):
        share = f"over {NEAR_PEAK:.0%} of this machine's peak, where a search finds little"
        yield "Near peak", f"{near:,} of {counted(len(summary.tasks), 'task')} reached {share}"
    yield "Status", status_text(summary)
    spent = (f"{stage} {format_duration(time_s)}" for stage, time_s in summary.profile_s.items())
    yield "Time spent", ", ".join(spent)
    model = summary.model
    if (
        summary.estimated_s is not None
        and not (model and model.tuned_s)
        and not kernel_of(summary.run)
    ):
        yield "Estimate", _estimate_text(summary)
    if model and model.tuned_s is None:
        unproven = summary.counts.total and any((one.speedup or 0) > 1 for one in summary.tasks)
        used = "; the configs are used as they won alone" if unproven else ""
        yield "Whole model", f"not timed: {model.skipped or 'no samples'}{used}"
    elif model:
        yield "Whole model", _model_text(model)
    if summary.run.untuned_ops:
        yield "Not tuned", _tally(summary.run.untuned_ops)


def _estimate_text(summary: TuningSummary) -> str:
    timed, tasks = len(summary.timed_tasks), len(summary.tasks)
    scope = "the tasks" if timed == tasks else f"the {timed} of {tasks} tasks that have a time"
    if summary.run.whole_model:
        # Gains that were measured alone shrink in the model, so none is promised.
        return (
            f"{format_time(summary.estimated_s)} for {scope}, each timed alone; "
            "`tunecli run` times the model"
        )
    return f"{_gain(summary.estimated_default_s, summary.estimated_s)}, summed over {scope}"


def _model_text(model: ModelSummary) -> str:
    text = f"{_gain(model.default_s, model.rejected_s or model.tuned_s)}, measured"
    text += " as a mean over the sizes" * bool(model.by_size)
    return f"{text}; no clear gain, so the defaults are kept" if model.defaults_kept else text


def _gain(default_s: float | None, tuned_s: float | None) -> str:
    if default_s is None:
        return format_time(tuned_s)
    speedup = format_ratio(ratio(default_s, tuned_s))
    return f"{format_time(default_s)} default, {format_time(tuned_s)} tuned ({speedup})"


def rejections_text(task: TaskSummary) -> str:
    return f"configs turned down: {_tally(task.rejections)}" if task.rejections else ""


def change_cells(change: Change) -> tuple[str, ...]:
    """The figures under `CHANGE_HEADERS`."""
    return (
        format_time(change.baseline_s),
        format_time(change.best_s),
        ABSENT if change.slowdown is None else f"{change.slowdown:+.1%}",
        format_share(change.noise),
        "REGRESSED" if change.regressed else "inconclusive" if change.doubt else change.verdict,
    )


def verdict_text(comparison: Comparison) -> str:
    """Empty where no limit was set."""
    if comparison.max_regression is None:
        return ""
    margin = f"by more than {comparison.max_regression:g}% and by more than the noise"
    model = comparison.model
    if model and model.regressed:
        return f"Failed: the {model.task} regressed {margin}."
    if count := len(comparison.regressions):
        return f"Failed: {counted(count, 'task')} regressed {margin}."
    if model and model.doubt:
        return (
            f"Inconclusive: the {model.task} changed by {model.slowdown:+.1%} against a limit of "
            f"{comparison.max_regression:g}%, and {model.doubt}."
        )
    return f"Passed: {f'the {model.task} is not' if model else 'no task is'} slower {margin}."


def _tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())
