"""Whether a run is slower than a baseline, by more than a limit and the noise."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any, Literal

from tunecli.errors import UsageError
from tunecli.records.summary import TaskSummary, TuningSummary, ratio
from tunecli.records.types import Block
from tunecli.records.user_kernel import is_replay, kernel_of
from tunecli.reports.environment import machine_differences
from tunecli.reports.units import counted

_ASSUMED_SPREAD = 0.02
"""For a time with too few samples to show its own."""
_MAD_TO_DEVIATION = 1.4826
_UNSURE_CORRECTION = 0.5
"""A model does not slow down just as the yardstick does, so this share of a correction is noise."""
_IDLE = "an idle one gives a sharper check"
_WHOLE_MODEL = "whole model"

Verdict = Literal["faster", "same", "slower", "failed", "new", "missing", "untimed"]


@dataclass(frozen=True)
class Change:
    task: str
    baseline_s: float | None
    best_s: float | None
    verdict: Verdict
    """`same` is within the noise. `failed` had a time, and now every trial fails."""
    slowdown: float | None = None
    """0.1 where the task takes 10% longer."""
    noise: float | None = None
    regressed: bool = False
    doubt: str | None = None
    """Why a whole model can be called neither within the limit nor beyond it."""


@dataclass(frozen=True)
class Comparison:
    log: str
    baseline: str
    max_regression: float | None
    """In percent. None where there is no limit, so that nothing regresses."""
    tasks: tuple[Change, ...]
    model: Change | None
    warnings: tuple[str, ...]

    @property
    def changes(self) -> tuple[Change, ...]:
        return (*self.tasks, self.model) if self.model else self.tasks

    @property
    def doubt(self) -> str | None:
        return self.model.doubt if self.model and not self.regressions else None

    @property
    def regressions(self) -> tuple[Change, ...]:
        return tuple(change for change in self.changes if change.regressed)

    def to_json(self) -> dict[str, Any]:
        return {
            "log": self.baseline,
            "max_regression_percent": self.max_regression,
            "passed": not self.regressions,
            "inconclusive": self.doubt is not None,
            "model": self.model and asdict(self.model),
            "regressions": [change.task for change in self.regressions],
            "tasks": [asdict(change) for change in self.tasks],
            "warnings": list(self.warnings),
        }


def compare(
    summary: TuningSummary, baseline: TuningSummary, max_regression: float | None = None
) -> Comparison:
    are_programs = summary.models or baseline.models
    compared = (_compare_programs if are_programs else _compare_runs)(
        summary, baseline, max_regression
    )
    if max_regression is not None and not _has_a_verdict(compared):
        raise UsageError(
            f"{summary.log} and the baseline {baseline.log} have no timed task in common, so "
            "there is nothing to check; give a baseline that tuned the same workload"
        )
    return compared


def _has_a_verdict(compared: Comparison) -> bool:
    return any(one.slowdown is not None or one.verdict == "failed" for one in compared.changes)


def _compare_runs(
    summary: TuningSummary, baseline: TuningSummary, max_regression: float | None
) -> Comparison:
    before = {task.name: task for task in baseline.tasks}
    after = {task.name: task for task in summary.tasks}
    # An edit to a user's kernel renames its task, and is just what the check is for.
    old, new = kernel_of(baseline.run), kernel_of(summary.run)
    if old and new and old.lineage == new.lineage:
        before = {summary.tasks[0].name: baseline.tasks[0]}
    blocks = [one.model.blocks if one.model else () for one in (baseline, summary)]
    # One task's time swings with the machine, so it is judged only for want of anything better.
    task_limit = None if all(blocks) else max_regression
    tasks = tuple(
        _change(name, before.get(name), after.get(name), task_limit, max_regression is not None)
        for name in {**after, **before}
    )
    if all(blocks):
        model: Change | None = _corrected_change(blocks[0], blocks[1], max_regression)
    else:
        model = _uncorrected_change(baseline, summary, max_regression)
    warnings = tuple(_warnings(summary, baseline, tasks, task_limit))
    return Comparison(summary.log, baseline.log, max_regression, tasks, model, warnings)


def _compare_programs(
    summary: TuningSummary, baseline: TuningSummary, limit: float | None
) -> Comparison:
    """Each model is held to the baseline's of the same name, and the worst of them leads."""
    before, after = _by_model(baseline), _by_model(summary)
    if len(before) == len(after) == 1:
        before = dict(zip(after, before.values(), strict=True))
    declined = {model.name for model in summary.models if model.declined}
    tasks, models, warnings = list[Change](), list[Change](), list[str]()
    for name, old in before.items():
        if (new := after.get(name)) is not None:
            compared = _compare_runs(new, old, limit)
            if not _has_a_verdict(compared):
                warnings.append(f"the model {name} is not checked, as a log has no time for it")
            tasks += compared.tasks
            models += [replace(compared.model, task=f"model {name}")] if compared.model else []
            warnings += compared.warnings
        elif name in declined:
            old_s = old.model.tuned_s if old.model else None
            models.append(
                Change(f"model {name}", old_s, None, "failed", regressed=limit is not None)
            )
        else:
            warnings.append(f"{summary.log} has not tuned the baseline's model {name}")
    models.sort(key=lambda model: (model.regressed, bool(model.doubt), model.slowdown or 0.0))
    worst = models.pop() if models else None
    return Comparison(summary.log, baseline.log, limit, (*tasks, *models), worst, tuple(warnings))


def _by_model(summary: TuningSummary) -> dict[str, TuningSummary]:
    if not summary.models:
        return {Path(summary.workload or "").stem: summary}
    return {model.name: model.summary for model in summary.models if model.summary}


def _corrected_change(
    before: Sequence[Block], after: Sequence[Block], limit: float | None
) -> Change:
    """The model's times as multiples of the yardstick's, so that the machine's speed cancels."""

    def growth(old: Sequence[float], new: Sequence[float]) -> float:
        return median(new) / median(old)

    sides = before, after
    tuned = [[one.tuned_s / one.yardstick_s for one in side] for side in sides]
    untuned = [[one.default_s / one.yardstick_s for one in side] for side in sides]
    drift = growth(*([one.yardstick_s for one in side] for side in sides))
    noise = math.hypot(*map(_spread, tuned)) + _UNSURE_CORRECTION * abs(math.log(drift))
    baseline_s = median(one.tuned_s for one in before)
    change = _model_change(_WHOLE_MODEL, baseline_s, baseline_s * growth(*tuned), noise, limit)
    if limit is None:
        return change
    most = (1 + limit / 100) * math.exp(noise)
    sure_before, sure_after = (1 - median(one.doubtful for one in side) for side in sides)
    if change.regressed and growth(*tuned) * sure_after <= most:
        return replace(change, regressed=False, doubt=f"the machine was busy; {_IDLE}")
    if change.regressed and growth(*untuned) <= most:
        doubt = (
            "the untuned model is within the limit, so the search found less this time; "
            "tune for longer, or start from the baseline with --records"
        )
        return replace(change, regressed=False, doubt=doubt)
    if not change.regressed and growth(*tuned) > most * sure_before:
        return replace(change, doubt=f"the baseline's machine was busy; {_IDLE}")
    return change


def _uncorrected_change(
    baseline: TuningSummary, summary: TuningSummary, limit: float | None
) -> Change | None:
    """For logs without a yardstick. More layers show here, and in no task's time."""
    runs, noise = (baseline, summary), math.hypot(_ASSUMED_SPREAD, _ASSUMED_SPREAD)
    before_s, after_s = (one.model.tuned_s if one.model else None for one in runs)
    if before_s and after_s:
        return _model_change(_WHOLE_MODEL, before_s, after_s, noise, limit)
    whole = all(one.run.whole_model and one.timed_tasks == one.tasks for one in runs)
    alike = baseline.run.options.tasks == summary.run.options.tasks
    if whole and alike and baseline.estimated_s and summary.estimated_s:
        return _model_change(
            "sum of tasks", baseline.estimated_s, summary.estimated_s, noise, limit
        )
    return None


def _model_change(
    name: str, baseline_s: float, now_s: float, noise: float, limit: float | None
) -> Change:
    """It regresses only if it is beyond the limit with all the noise in its favour."""
    slowdown = now_s / baseline_s - 1
    change = Change(name, baseline_s, now_s, _verdict(slowdown, noise), slowdown, noise)
    if limit is None:
        return change
    beyond = math.log(now_s / baseline_s / (1 + limit / 100))
    if abs(beyond) > noise:
        return replace(change, regressed=beyond > 0)
    return replace(
        change, doubt="the noise hides the answer; an idle machine gives a sharper check"
    )


def _verdict(slowdown: float, noise: float) -> Verdict:
    return "slower" if slowdown > noise else "faster" if slowdown < -noise else "same"


def _change(
    name: str,
    before: TaskSummary | None,
    after: TaskSummary | None,
    limit: float | None,
    must_work: bool,
) -> Change:
    baseline_s, best_s = before.best_s if before else None, after.best_s if after else None
    if before is None or after is None:
        return Change(name, baseline_s, best_s, "new" if before is None else "missing")
    if baseline_s is not None and after.all_failed:
        return Change(name, baseline_s, None, "failed", regressed=must_work)
    if (relative := ratio(best_s, baseline_s)) is None:
        return Change(name, baseline_s, best_s, "untimed")
    slowdown = relative - 1
    noise = math.hypot(_spread(before.times_s), _spread(after.times_s))
    verdict = _verdict(slowdown, noise)
    regressed = verdict == "slower" and limit is not None and slowdown * 100 > limit
    return Change(name, baseline_s, best_s, verdict, slowdown, noise, regressed)


def _spread(times_s: Sequence[float]) -> float:
    """The samples' relative standard deviation, estimated so that an outlier does not count.

    It is not divided by the root of their number: two runs differ by the machine's drift, which
    more samples from one moment do not average out.
    """
    if len(times_s) < 3:
        return _ASSUMED_SPREAD
    middle = median(times_s)
    return min(1.0, _MAD_TO_DEVIATION * median(abs(one - middle) for one in times_s) / middle)


def _warnings(
    summary: TuningSummary, baseline: TuningSummary, changes: Sequence[Change], limit: float | None
) -> Iterator[str]:
    differences = machine_differences(baseline.run, summary.run)
    if differences and not is_replay(summary.run):
        yield (
            "the baseline was measured on a different machine or target, so the times may not "
            f"be comparable: {'; '.join(differences)}"
        )
    copied = sum(task.source == "library" for task in summary.tasks)
    if copied and not (summary.model and summary.model.blocks):
        yield (
            f"the times of {counted(copied, 'task')} in {summary.log} were copied from the "
            "library, not measured; tune with --retune to measure them"
        )
    slower = (one for one in changes if limit is not None and (one.slowdown or 0) * 100 > limit)
    if hidden := sum(not one.regressed for one in slower):
        yield (
            f"{counted(hidden, 'task')} in {summary.log} passed only because the timings are "
            "noisy; an idle machine gives a sharper check"
        )
    unchecked = [one for one in changes if one.baseline_s and one.verdict in ("missing", "untimed")]
    if unchecked:
        yield f"{summary.log} has no time for {counted(len(unchecked), 'task')} of the baseline"
