"""What mattered to a user's kernel: each parameter's share of the variation, and its effect.

A search tries good values together, so a plain mean would credit a value with its companions'
speed. Trees are fitted to the log times instead, and each trial's time is shared out among its
parameters by their SHAP values.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunecli.ops.task import Array
from tunecli.ops.user_kernel import Parameter, UserKernel, Value
from tunecli.records.summary import TuningSummary, plausible_time
from tunecli.records.task_state import trial_time_s
from tunecli.records.user_kernel import kernel_of
from tunecli.reports.units import format_ratio

EXPLANATION = (
    "Importance is a parameter's share of the variation in time among the trials. A value's "
    "effect is its time over that of the parameter's best value, with the others accounted for."
)
_FEWEST_TRIALS = 8
_MOST_TRIALS = 3000
_MOST_SPELT = 12
_ROUNDS = 120
_SETTINGS = {
    "eta": 0.1,
    "max_depth": 4,
    "subsample": 0.8,
    "tree_method": "exact",
    "seed": 0,
    "nthread": 1,
    "verbosity": 0,
}


@dataclass(frozen=True)
class Effect:
    value: Value
    time_ratio: float
    trials: int


@dataclass(frozen=True)
class Influence:
    parameter: str
    importance: float
    effects: tuple[Effect, ...]
    """For each value that was timed, in the parameter's order."""

    @property
    def spread(self) -> float:
        """The worst value's time over the best's."""
        return max(effect.time_ratio for effect in self.effects)

    def effects_text(self) -> str:
        """Of many values, some that are evenly spaced, with the best and the worst."""
        stride = math.ceil(len(self.effects) / _MOST_SPELT)
        ends = (pick(self.effects, key=lambda effect: effect.time_ratio) for pick in (min, max))
        kept = {*self.effects[::stride], *ends}
        shown = (effect for effect in self.effects if effect in kept)
        return "  ".join(f"{effect.value}: {format_ratio(effect.time_ratio)}" for effect in shown)


def influences(summary: TuningSummary) -> list[Influence]:
    """The most important first. Empty for a model, and where the trials are too few to tell."""
    if (task := kernel_of(summary.run)) is None:
        return []
    points, log_times = _timed_points(summary, task)
    if len(points) < _FEWEST_TRIALS or not np.ptp(log_times) or not np.ptp(points, axis=0).any():
        return []
    import xgboost

    data = xgboost.DMatrix(points, label=log_times - log_times.mean(), nthread=1)
    booster = xgboost.train({**_SETTINGS, "base_score": 0.0}, data, _ROUNDS)
    shares = booster.predict(data, pred_contribs=True)[:, :-1].astype(np.float64)
    variances = shares.var(axis=0)
    total = float(variances.sum()) or 1.0
    found = [
        Influence(
            parameter.name,
            float(variances[at]) / total,
            _effects(parameter, points[:, at], shares[:, at]),
        )
        for at, parameter in enumerate(task.parameters)
        if np.ptp(points[:, at])
    ]
    return sorted(found, key=lambda influence: -influence.importance)


def _timed_points(summary: TuningSummary, task: UserKernel) -> tuple[Array, Array]:
    """Each trial as the places of its values, and its log time."""
    points: list[list[int]] = []
    log_times: list[float] = []
    stride = summary.counts.ok // _MOST_TRIALS + 1
    timed = ((trial.config, plausible_time(trial_time_s(trial))) for trial in summary.trials)
    for number, (config, time_s) in enumerate(pair for pair in timed if pair[1]):
        chosen: list[tuple[Any, Parameter]] = [
            (config.get(each.name), each) for each in task.parameters
        ]
        if time_s and number % stride == 0 and all(value in each.values for value, each in chosen):
            points.append([each.values.index(value) for value, each in chosen])
            log_times.append(math.log(time_s))
    return np.array(points, np.int64), np.array(log_times)


def _effects(parameter: Parameter, places: Array, shares: Array) -> tuple[Effect, ...]:
    tried, group, counts = np.unique(places, return_inverse=True, return_counts=True)
    means = np.bincount(group, shares) / counts
    return tuple(
        Effect(parameter.values[place], math.exp(mean - means.min()), int(count))
        for place, mean, count in zip(tried, means, counts, strict=True)
    )
