"""What a task's own trials say about the cost model's errors near them.

Trees are refitted only now and then, and do not say how sure they are. A Gaussian process over
the knobs corrects them after every trial, and its doubt spreads a batch over different ideas.
"""

import numpy as np

from tunecli.ops.task import Array
from tunecli.search.encoding import FIRST_KNOB, TEMPLATE

_NOISE = 0.04
_KNOB_SPREAD = 0.15
_TEMPLATE_SPREAD = 0.15
_TASK_SPREAD = 1.0
"""Standard deviations, in log time, of a timing and of the model's error at three scales."""
_KNOB_DISTANCE = 0.3
"""How much of the correlation between two configs one very different knob takes away."""


class Residuals:
    """The model's expected error and its variance at each row, given those that are known."""

    def __init__(self, rows: Array, most_known: int) -> None:
        knobs = rows[:, FIRST_KNOB:].astype(np.float64)
        knobs = np.nan_to_num(knobs[:, ~np.isnan(knobs).all(axis=0)])
        self._knobs = np.sign(knobs) * np.log2(1 + np.abs(knobs))
        self._templates = rows[:, TEMPLATE]
        self._factors = np.empty((most_known, len(rows)))
        self._known = 0
        self.mean = np.zeros(len(rows))
        self.variance = np.full(len(rows), _TASK_SPREAD**2 + _TEMPLATE_SPREAD**2 + _KNOB_SPREAD**2)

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
        gaps = np.abs(self._knobs - self._knobs[index])
        apart = ((gaps > 0) + np.minimum(gaps, 1.0)).sum(axis=1) * (_KNOB_DISTANCE / 2)
        within = _TEMPLATE_SPREAD**2 + _KNOB_SPREAD**2 * np.exp(-apart)
        return _TASK_SPREAD**2 + (self._templates == self._templates[index]) * within
