"""The error under `--max-kl`: how far the distribution that the logits give has moved."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tunecli.errors import UsageError
from tunecli.graph.passes.last_logits import LOGITS
from tunecli.ops.task import Array, is_floating
from tunecli.tuning.precision.error import Gap, Outputs, own_outputs

_LEAST_LOGIT = -80.0
"""Below the largest. A masked class is at minus infinity, and its exponential is slow before."""
_AT_ONCE = 1 << 18
"""Logits, which then stay in the cache from one pass to the next."""


@dataclass(frozen=True, eq=False)
class Distribution:
    """That of the model as given, in each row of one sample."""

    probabilities: Array
    entropies: Array
    is_given: bool
    """Whether the model ends in a softmax, so that its outputs are probabilities already."""

    @classmethod
    def of(cls, output: Array) -> "Distribution":
        rows = _rows(output)
        sums = rows.sum(1, dtype=np.float32)
        is_given = bool(np.allclose(sums, 1, atol=1e-2) and rows.min(initial=0) >= 0)
        probabilities, entropies = np.empty(rows.shape, np.float32), np.empty(len(rows))
        for part in _parts(rows):
            logits, normalisers = _shifted(rows[part], is_given)
            probabilities[part] = np.exp(logits - normalisers[:, None])
            entropies[part] = normalisers - _expected(probabilities[part], logits)
        return cls(probabilities, entropies, is_given)

    def gap(self, output: Array) -> Gap:
        rows, total, agreed = _rows(output), 0.0, 0
        if rows.shape != self.probabilities.shape:
            return Gap(math.inf, 1, agreed=0)
        for part in _parts(rows):
            (logits, normalisers), own = (
                _shifted(rows[part], self.is_given),
                self.probabilities[part],
            )
            total += float((normalisers - _expected(own, logits) - self.entropies[part]).sum())
            agreed += int(np.count_nonzero(logits.argmax(1) == own.argmax(1)))
        return Gap(total, len(rows), agreed=agreed)


def top_agreement(samples: Sequence[Sequence[Gap]]) -> float:
    """The share of the rows whose top class is the same."""
    gaps = [gap for (gap,) in samples]
    return round(sum(gap.agreed or 0 for gap in gaps) / max(sum(gap.whole for gap in gaps), 1), 4)


def logits_of(outputs: Outputs) -> Array:
    floats = {
        name: value
        for name, value in own_outputs(outputs).items()
        if isinstance(value, np.ndarray) and is_floating(value) and value.ndim
    }
    if LOGITS not in floats and len(floats) != 1:
        raise UsageError(
            f"--max-kl needs an output named {LOGITS!r}, or else just one of floats, and this "
            f"model has {len(floats)}; rename that output, or give --max-error instead"
        )
    return floats[LOGITS] if LOGITS in floats else floats.popitem()[1]


def _rows(output: Array) -> Array:
    """The last axis that is longer than 1 holds the classes."""
    classes = next((size for size in output.shape[::-1] if size != 1), 1)
    if classes < 2 or (output.ndim > 1 and classes == len(output) == output.size):
        raise UsageError(
            "--max-kl compares distributions over classes, and this model gives one number for "
            "each item; give --max-error instead"
        )
    return output.reshape(-1, classes)


def _parts(rows: Array) -> list[slice]:
    step = max(_AT_ONCE // rows.shape[1], 1)
    return [slice(start, start + step) for start in range(0, len(rows), step)]


def _shifted(rows: Array, are_probabilities: bool) -> tuple[Array, Array]:
    """The logits less their row's largest, and the logarithm of each row's sum of exponentials."""
    with np.errstate(divide="ignore", invalid="ignore"):
        logits = np.log(rows, dtype=np.float32) if are_probabilities else rows.astype(np.float32)
        logits -= logits.max(1, keepdims=True)
        np.maximum(logits, _LEAST_LOGIT, out=logits)
        return logits, np.log(np.exp(logits).sum(1))


def _expected(probabilities: Array, logits: Array) -> Array:
    # NumPy's sum is pairwise, and so is exact enough for a divergence of 1e-5.
    return (probabilities * logits).sum(1)
