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
"""The log time above a task's best beyond which only the order counts."""
_BY_RANK = 0.75
"""The share of a label that is the trial's rank. Ranks tell the fastest apart as well as the
slowest, whatever the spread of times, and the rest keeps a tie from looking like a gap."""
_WINDOW = 2000
"""The newest samples that are kept, which bounds both memory and the time of a fit."""
_LEAST_NEW = 4
_REFIT_GROWTH = 0.06
_ROUNDS = 10
_PARAMETERS = {
    "objective": "reg:squarederror",
    "base_score": 0.0,
    "eta": 0.3,
    "num_parallel_tree": 4,
    "max_depth": 5,
    "lambda": 0.5,
    "subsample": 0.8,
    "colsample_bylevel": 0.4,
    "tree_method": "exact",
    # More threads stall under a CPU quota, and go on spinning while a kernel is timed.
    "nthread": 1,
    "verbosity": 0,
}


def labels(log_times: Array) -> Array:
    """One task's losses, from zero for its best to `_SLOWEST`. NaN is a failure, and comes last."""
    times = np.nan_to_num(log_times, nan=math.inf)
    with np.errstate(invalid="ignore"):
        above = np.fmin(times - times.min(initial=math.inf), _SLOWEST)
    ranks = np.searchsorted(np.sort(times), times) / max(len(times), 1)
    return _BY_RANK * _SLOWEST * ranks + (1 - _BY_RANK) * above


def log_time(time_s: float | None) -> float:
    return math.log(time_s) if time_s is not None and 0 < time_s < math.inf else math.nan


class CostModel:
    """Predicts a config's loss, on the scale of log time, up to a constant for each task."""

    def __init__(self, seed: int, on_fault: FaultHandler) -> None:
        self.broken = False
        self._seed = seed % 2**31
        self._on_fault = on_fault
        self._samples: deque[tuple[int, Array, float]] = deque(maxlen=_WINDOW)
        self._unfitted = 0
        self._booster: Any = None
        self._columns: Array = np.arange(0)
        """Those that vary among the samples, and so are all that the booster sees."""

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
                predicted += np.nan_to_num(self._booster.inplace_predict(rows[:, self._columns]))
            except SURVIVED as error:
                self._give_up(error)
        return predicted

    def _fit(self) -> None:
        import xgboost

        group_list, row_list, log_list = zip(*self._samples, strict=True)
        rows, log_times = np.stack(row_list), np.array(log_list)
        errors = np.zeros(len(rows))
        groups = np.array(group_list)
        for group in np.unique(groups):
            own = groups == group
            error = labels(log_times[own]) - analytic(rows[own])
            errors[own] = error - error.mean()
        varied = ((rows != rows[0]) & ~(np.isnan(rows) & np.isnan(rows[0]))).any(axis=0)
        if varied.any():
            data = xgboost.DMatrix(rows[:, varied], label=errors, nthread=1)
            seed = (self._seed + len(rows)) % 2**31
            self._booster = xgboost.train({**_PARAMETERS, "seed": seed}, data, _ROUNDS)
            self._columns = np.flatnonzero(varied)

    def _give_up(self, error: BaseException) -> None:
        self.broken, self._booster = True, None
        failure = failure_from("fit", error)
        cause = failure.message.partition("\n")[0]
        _logger.warning(f"the cost model failed ({cause}); sampling goes on without it")
        self._on_fault(failure, None, None)
