"""How a search went: each task's times in order, and how well the cost model foresaw them."""

import math
from array import array
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tunecli.records.summary import TuningSummary, plausible_time
from tunecli.records.task_state import trial_time_s

_FEWEST_RANKED = 5


@dataclass
class TaskProgress:
    """A value for each trial, with NaN where there is none."""

    times_s: "array[float]" = field(default_factory=lambda: array("d"))
    predicted_s: "array[float]" = field(default_factory=lambda: array("d"))
    improvements: list[tuple[int, float]] = field(default_factory=list)
    """The task's own count of trials, and the time, at each new best."""

    def forecasts(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The predicted and the measured times of the trials that have both."""
        predicted, measured = np.array(self.predicted_s), np.array(self.times_s)
        both = np.isfinite(predicted) & np.isfinite(measured)
        return predicted[both], measured[both]


@dataclass(frozen=True)
class Progress:
    tasks: dict[str, TaskProgress]
    estimates: list[tuple[int, float]]
    """The run's count of trials, and the weighted sum of the best times so far.

    It starts once every task that gets a time has one, so that it only falls.
    """

    def ranking(self) -> tuple[float, int] | None:
        """The mean of the tasks' rank correlations, weighted by their trials, and those trials.

        Tasks are ranked apart, as telling a large one from a small one is no skill.
        """
        total, trials = 0.0, 0
        for task in self.tasks.values():
            predicted, measured = task.forecasts()
            if (correlation := rank_correlation(predicted, measured)) is not None:
                total += correlation * len(measured)
                trials += len(measured)
        return (total / trials, trials) if trials else None


def progress(summary: TuningSummary) -> Progress:
    weights = {task.name: task.mean_weight for task in summary.tasks}
    tasks = {name: TaskProgress() for name in weights}
    total = sum(task.mean_weight * (task.best_s or 0) for task in summary.tasks if not task.trials)
    estimates: list[tuple[int, float]] = []
    for count, trial in enumerate(summary.trials, 1):
        task = tasks[trial.task]
        time_s = plausible_time(trial_time_s(trial))
        task.times_s.append(time_s or math.nan)
        task.predicted_s.append(plausible_time(trial.predicted_s) or math.nan)
        best_s = task.improvements[-1][1] if task.improvements else None
        if time_s is not None and (best_s is None or time_s < best_s):
            task.improvements.append((len(task.times_s), time_s))
            total += weights[trial.task] * (time_s - (best_s or 0))
            if best_s is None:
                estimates.clear()
            estimates.append((count, total))
    return Progress(tasks, estimates)


def rank_correlation(first: ArrayLike, second: ArrayLike) -> float | None:
    """Spearman's, or None for too few values or for values that are all equal."""
    ranks = np.array([_ranks(first), _ranks(second)])
    if ranks.shape[1] < _FEWEST_RANKED or not ranks.std(axis=1).all():
        return None
    return float(np.corrcoef(ranks)[0, 1])


def _ranks(values: ArrayLike) -> NDArray[np.float64]:
    """Equal values share the mean of their places."""
    _, groups, counts = np.unique(np.asarray(values), return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[groups]
