"""Whether a run's tasks are slower than a baseline's, by more than a limit and the noise."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from statistics import median
from typing import Any, Literal

from tunecli.errors import UsageError
from tunecli.records.summary import TaskSummary, TuningSummary, ratio
from tunecli.reports.environment import machine_differences
from tunecli.reports.units import counted

_ASSUMED_SPREAD = 0.02
"""For a time with too few samples to show its own."""
_MAD_TO_DEVIATION = 1.4826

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


@dataclass(frozen=True)
class Comparison:
    log: str
    baseline: str
    max_regression: float | None
    """In percent. None where there is no limit, so that nothing regresses."""
    changes: tuple[Change, ...]
    warnings: tuple[str, ...]

    @property
    def regressions(self) -> tuple[Change, ...]:
        return tuple(change for change in self.changes if change.regressed)

    def to_json(self) -> dict[str, Any]:
        return {
            "log": self.baseline,
            "max_regression_percent": self.max_regression,
            "passed": not self.regressions,
            "regressions": [change.task for change in self.regressions],
            "tasks": [asdict(change) for change in self.changes],
            "warnings": list(self.warnings),
        }


def compare(
    summary: TuningSummary, baseline: TuningSummary, max_regression: float | None = None
) -> Comparison:
    before = {task.name: task for task in baseline.tasks}
    after = {task.name: task for task in summary.tasks}
    changes = tuple(
        _change(name, before.get(name), after.get(name), max_regression)
        for name in {**after, **before}
    )
    judged = [one for one in changes if one.slowdown is not None or one.verdict == "failed"]
    if max_regression is not None and not judged:
        raise UsageError(
            f"{summary.log} and the baseline {baseline.log} have no timed task in common, so "
            "there is nothing to check; give a baseline that tuned the same workload"
        )
    warnings = tuple(_warnings(summary, baseline, changes, max_regression))
    return Comparison(summary.log, baseline.log, max_regression, changes, warnings)


def _change(
    name: str, before: TaskSummary | None, after: TaskSummary | None, limit: float | None
) -> Change:
    baseline_s, best_s = before.best_s if before else None, after.best_s if after else None
    if before is None or after is None:
        return Change(name, baseline_s, best_s, "new" if before is None else "missing")
    if baseline_s is not None and after.all_failed:
        return Change(name, baseline_s, None, "failed", regressed=limit is not None)
    if (relative := ratio(best_s, baseline_s)) is None:
        return Change(name, baseline_s, best_s, "untimed")
    slowdown = relative - 1
    noise = math.hypot(_spread(before.times_s), _spread(after.times_s))
    verdict: Verdict = "slower" if slowdown > noise else "faster" if slowdown < -noise else "same"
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
    return _MAD_TO_DEVIATION * median(abs(time_s - middle) for time_s in times_s) / middle


def _warnings(
    summary: TuningSummary, baseline: TuningSummary, changes: Sequence[Change], limit: float | None
) -> Iterator[str]:
    if differences := machine_differences(baseline.run, summary.run):
        yield (
            "the baseline was measured on a different machine or target, so the times may not "
            f"be comparable: {'; '.join(differences)}"
        )
    if copied := sum(task.source == "library" for task in summary.tasks):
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
