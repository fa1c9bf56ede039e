"""What a task's own trials say about the cost model's errors near them.

Trees are refitted only now and then, and do not say how sure they are. A Gaussian process over
the knobs and features corrects them after every trial, and its doubt spreads a batch over
different ideas.
"""

import numpy as np

from tunecli.ops.task import Array
from tunecli.search.encoding import (
    ESTIMATE,
    FEATURE_WIDTH,
    FIRST_KNOB,
    FIRST_WORD,
    TEMPLATE,
    analytic,
)

# Standard deviations in log time: of a timing, and of each part of the model's error.
_NOISE = 0.04
_TASK_SPREAD = 1.0
_TEMPLATE_SPREAD = 0.15
_SIZE_SPREAD = 0.04
_WORD_SPREAD = 0.04
_FEATURE_SPREAD = 0.04
_ESTIMATE_SPREAD = 0.5
_INTERACTION_SPREAD = 0.08
_KNOB_DISTANCE = 0.3
"""How much of two configs' shared interactions one very different knob takes away."""


class Residuals:
    """The model's expected error and its variance at each row, given those that are known.

    The error is mostly a sum with a term for each knob and feature, so that one trial says
    something of every config that shares any of them.
    """

    def __init__(self, rows: Array, most_known: int) -> None:
        knobs = rows[:, FIRST_KNOB:]
        knobs = knobs[:, ~np.isnan(knobs).all(axis=0)]
        spreads = np.where(knobs >= FIRST_WORD, _WORD_SPREAD, _SIZE_SPREAD)
        self._knob_variances = (spreads**2 * ~np.isnan(knobs)).astype(np.float32)
        self._knobs = np.nan_to_num(knobs)
        self._features = _standardised(rows[:, :FEATURE_WIDTH])
        self._estimates = _ESTIMATE_SPREAD * analytic(rows)
        self._templates = rows[:, TEMPLATE]
        self._factors = np.empty((most_known, len(rows)))
        self._known = 0
        self.mean = np.zeros(len(rows))
        self.variance = (
            _TASK_SPREAD**2
            + _TEMPLATE_SPREAD**2
            + _INTERACTION_SPREAD**2
            + _FEATURE_SPREAD**2 * self._features.shape[1]
            + self._knob_variances.sum(axis=1, dtype=np.float64)
            + self._estimates**2
        )

    def learn(self, index: int, error: float) -> None:
        """Condition on one row. This is a step of a Cholesky factorisation."""
        factors = self._factors[: self._known]
        # einsum keeps clear of BLAS, whose threads would still be spinning during a timing.
        covariance = self._prior(index) - np.einsum("k,kn->n", factors[:, index], factors)
        scale = np.sqrt(max(covariance[index], 0.0) + _NOISE**2)
        factor = self._factors[self._known] = covariance / scale
        self._known += 1
        self.mean = self.mean + factor * (error - self.mean[index]) / scale
        self.variance = np.maximum(self.variance - factor**2, 0.0)

    def _prior(self, index: int) -> Array:
        """One row's covariance with every row."""
        gaps = np.abs(self._knobs - self._knobs[index])
        apart = (np.sign(gaps) + np.minimum(gaps, 1)) / 2
        alike = np.exp(-np.abs(self._features - self._features[index]))
        within = (
            _TEMPLATE_SPREAD**2
            + _INTERACTION_SPREAD**2 * np.exp(-_KNOB_DISTANCE * np.einsum("nk->n", apart))
            + np.einsum("nk,k->n", 1 - apart, self._knob_variances[index])
        )
        across = (
            _FEATURE_SPREAD**2 * np.einsum("nk->n", alike)
            + self._estimates * self._estimates[index]
        )
        same_template = self._templates == self._templates[index]
        return _TASK_SPREAD**2 + (across + same_template * within).astype(np.float64)


def _standardised(features: Array) -> Array:
    """The logarithms of the features that vary, each in units of its own deviation."""
    logs = np.log(np.maximum(np.nan_to_num(features, nan=1.0), 1e-9))
    logs[:, ESTIMATE] = np.nan_to_num(features[:, ESTIMATE])
    deviations = logs.std(axis=0, dtype=np.float64).astype(np.float32)
    return logs[:, deviations > 1e-4] / deviations[deviations > 1e-4]
