"""One XGBoost model for every task, which learns where the analytic estimate is wrong."""

import logging
import math
from collections import deque
from typing import Any

import numpy as np

from tunecli.ops.task import Array
from tunecli.search.encoding import analytic
from tunecli.search.faults import SURVIVED, FaultHandler, failure_from

_logger = logging.getLogger(__name__)

_SLOWEST = 1.2
"""The log time above a task's best at which labels are cut off, and where failures are put."""
_WINDOW = 2000
"""The newest samples that are kept, which bounds both memory and the time of a fit."""
_LEAST_NEW = 24
_REFIT_GROWTH = 0.12
_ROUNDS = 60
_PARAMETERS = {
    "objective": "reg:squarederror",
    "base_score": 0.0,
    "eta": 0.15,
    "max_depth": 5,
    "min_child_weight": 1.5,
    "subsample": 0.85,
    "colsample_bytree": 0.7,
    "tree_method": "hist",
    "max_bin": 64,
    # More threads stall under a CPU quota, and go on spinning while a kernel is timed.
    "nthread": 1,
    "verbosity": 0,
}


def labels(log_times: Array) -> Array:
    """One task's log times above its best. NaN is a failure. How slow a loser is matters little."""
    timed = log_times[~np.isnan(log_times)]
    above = log_times - (timed.min() if timed.size else 0.0)
    return np.minimum(np.nan_to_num(above, nan=_SLOWEST), _SLOWEST)


def log_time(time_s: float | None) -> float:
    return math.log(time_s) if time_s is not None and 0 < time_s < math.inf else math.nan


class CostModel:
    """Predicts log time, up to a constant for each task."""

    def __init__(self, seed: int, on_fault: FaultHandler) -> None:
        self.broken = False
        self._seed = seed % 2**31
        self._on_fault = on_fault
        self._samples: deque[tuple[int, Array, float]] = deque(maxlen=_WINDOW)
        self._unfitted = 0
        self._booster: Any = None

    def add(self, group: int, row: Array, time_s: float | None) -> None:
        """A group is one task in one run, within which times can be compared."""
        self._samples.append((group, row, log_time(time_s)))
        self._unfitted += 1

    def refresh(self) -> None:
        """Fit anew once enough is new. Fits get rarer as they get longer."""
        due = max(_LEAST_NEW, _REFIT_GROWTH * len(self._samples))
        if self._unfitted >= due and not self.broken:
            self._unfitted = 0
            try:
                self._fit()
            except SURVIVED as error:
                self._give_up(error)

    def predict(self, rows: Array) -> Array:
        predicted = analytic(rows).astype(np.float64)
        if self._booster is not None:
            try:
                predicted += np.nan_to_num(self._booster.inplace_predict(rows))
            except SURVIVED as error:
                self._give_up(error)
        return predicted

    def _fit(self) -> None:
        import xgboost

        group_list, row_list, log_list = zip(*self._samples, strict=True)
        rows, log_times = np.stack(row_list), np.array(log_list)
        errors, weights = np.zeros(len(rows)), np.zeros(len(rows))
        groups = np.array(group_list)
        for group in np.unique(groups):
            own = groups == group
            above = labels(log_times[own])
            error = above - analytic(rows[own])
            # A config that is cut off only shows that the estimate was not too low.
            error[above == _SLOWEST] = np.maximum(error[above == _SLOWEST], np.median(error))
            weights[own] = 1 / (1 + 2 * above)
            errors[own] = error - np.average(error, weights=weights[own])
        data = xgboost.DMatrix(rows, label=errors, weight=weights, nthread=1)
        self._booster = xgboost.train({**_PARAMETERS, "seed": self._seed}, data, _ROUNDS)

    def _give_up(self, error: BaseException) -> None:
        self.broken, self._booster = True, None
        failure = failure_from("fit", error)
        cause = failure.message.partition("\n")[0]
        _logger.warning(f"the cost model failed ({cause}); sampling goes on without it")
        self._on_fault(failure, None, None)
