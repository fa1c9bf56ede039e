"""Several runs as one table, with a column a run."""

from collections.abc import Sequence
from typing import TypeAlias

from tunecli.records.summary import TuningSummary, ratio
from tunecli.reports.units import ABSENT, format_duration, format_ratio, format_time

Rows: TypeAlias = list[tuple[str, list[str]]]


def run_labels(summaries: Sequence[TuningSummary]) -> list[str]:
    return [f"run {number}" for number in range(1, len(summaries) + 1)]


def side_by_side(summaries: Sequence[TuningSummary]) -> tuple[Rows, Rows]:
    """A row for each task of any run, and the rows of totals."""
    bests = [{task.name: task.best_s for task in summary.tasks} for summary in summaries]
    names = dict.fromkeys(name for best in bests for name in best)
    tasks = [(name, _times([best.get(name) for best in bests])) for name in names]
    # Sums and models are set against each other only where they cover the same work.
    work = [
        {(task.name, task.mean_weight) for task in summary.timed_tasks} for summary in summaries
    ]
    alike = all(one == work[0] for one in work)
    models_s = [one.model.tuned_s if one.model else None for one in summaries]
    totals: Rows = [
        ("estimate (sum of tasks)", _times([one.estimated_s for one in summaries], alike)),
        ("whole model", _times(models_s, alike)),
        ("trials", [f"{one.counts.total:,}" for one in summaries]),
        ("failed", [f"{one.counts.failed:,}" for one in summaries]),
        ("elapsed", [format_duration(one.elapsed_s) for one in summaries]),
        ("status", [one.status for one in summaries]),
    ]
    return tasks, [(name, cells) for name, cells in totals if set(cells) != {ABSENT}]


def _times(times_s: Sequence[float | None], comparable: bool = True) -> list[str]:
    """Each time, and after the first its speed-up over the first."""
    cells = [format_time(time_s) for time_s in times_s]
    for index, time_s in enumerate(times_s):
        if index and comparable and (speedup := ratio(times_s[0], time_s)):
            cells[index] += f" ({format_ratio(speedup)})"
    return cells
