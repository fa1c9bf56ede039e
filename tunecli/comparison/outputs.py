"""How far one model's output is from another's."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

_TOLERANCE = 1e-4
_NARROW_TOLERANCE = 1e-2


@dataclass(frozen=True)
class Agreement:
    error: float
    """The largest absolute difference. Infinite where shapes, dtypes, NaNs or infinities differ."""
    largest: float
    """The reference's largest finite magnitude."""
    matches: bool

    @property
    def relative_error(self) -> float:
        if not self.error:
            return 0.0
        return self.error / self.largest if self.largest else math.inf


def is_floating(value: Any) -> bool:
    return isinstance(value, np.ndarray) and "float" in value.dtype.name


def agreement(got: Any, expected: Any, rtol: float | None = None, atol: float = 0.0) -> Agreement:
    """Outputs match within `atol` plus `rtol` times the reference's largest magnitude.

    The default `rtol` is 1e-4, or 1e-2 for floats of 16 bits or fewer, or 0 for integers.
    """
    if isinstance(got, list) and isinstance(expected, list) and len(got) == len(expected):
        parts = [agreement(*pair, rtol, atol) for pair in zip(got, expected, strict=True)]
        worst = max(parts, key=lambda part: (not part.matches, part.error), default=None)
        return worst or Agreement(0.0, 0.0, True)
    if isinstance(got, list) or isinstance(expected, list):
        return Agreement(math.inf, 0.0, False)
    got, expected = np.asarray(got), np.asarray(expected)
    if expected.dtype.kind in "OSU":
        equal = got.tolist() == expected.tolist()
        return Agreement(0.0 if equal else math.inf, 0.0, equal)
    if got.shape != expected.shape or got.dtype != expected.dtype:
        return Agreement(math.inf, 0.0, False)

    floating = is_floating(expected)
    if rtol is None:
        rtol = 0.0 if not floating else _TOLERANCE if expected.itemsize > 2 else _NARROW_TOLERANCE
    ours, theirs = got.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
    differing = (got != expected).ravel() & ~(np.isnan(ours) & np.isnan(theirs))
    gaps = np.abs(ours[differing] - theirs[differing])
    # Unequal 64-bit integers may round to the same float.
    least = 1.0 if differing.any() and not floating else 0.0
    error = math.inf if np.isnan(gaps).any() else float(gaps.max(initial=least))
    largest = float(np.abs(theirs[np.isfinite(theirs)]).max(initial=0.0))
    return Agreement(error, largest, error <= atol + rtol * largest)
