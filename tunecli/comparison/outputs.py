"""How far one model's output is from another's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunecli.ops.formats import tolerances_of
from tunecli.ops.task import is_floating

_MOST_OVER_ROUNDING, _NORM_OVER_ROUNDING = 4.0, 3.0
"""Multiples of what rounding was seen to do, for the largest difference and for their norm."""


@dataclass(frozen=True)
class Agreement:
    error: float
    """The largest absolute difference. Infinite where shapes, dtypes, NaNs or infinities differ."""
    largest: float
    """The reference's largest finite magnitude."""
    matches: bool
    allowed: float = 0.0
    """The largest difference that could pass."""

    @property
    def relative_error(self) -> float:
        if not self.error:
            return 0.0
        return self.error / self.largest if self.largest else math.inf


def agreement(
    got: Any,
    expected: Any,
    rtol: float | None = None,
    atol: float = 0.0,
    rounded: Sequence[Any] = (),
) -> Agreement:
    """Outputs match within `atol` plus `rtol` times the reference's largest magnitude.

    The default `rtol` is 1e-4, or 1e-2 for floats of 16 bits or fewer, or 0 for integers.
    `rounded` holds the reference as other roundings gave it. A difference like theirs matches too.
    """
    if isinstance(got, list) and isinstance(expected, list) and len(got) == len(expected):
        alike = [one for one in rounded if len(one) == len(expected)]
        parts = [
            agreement(mine, theirs, rtol, atol, others)
            for mine, theirs, *others in zip(got, expected, *alike, strict=True)
        ]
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
        # Floats of 8 bits and fewer have no row of their own.
        rtol = tolerances_of(
            "float16" if floating and expected.itemsize < 2 else expected.dtype.name
        ).output
    ours, theirs = got.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
    differing = (got != expected).ravel() & ~(np.isnan(ours) & np.isnan(theirs))
    gaps = np.abs(ours[differing] - theirs[differing])
    # Unequal 64-bit integers may round to the same float.
    least = 1.0 if differing.any() and not floating else 0.0
    error = math.inf if np.isnan(gaps).any() else float(gaps.max(initial=least))
    largest = float(np.abs(theirs[np.isfinite(theirs)]).max(initial=0.0))
    allowed = atol + rtol * largest
    if error <= allowed or not rounded:
        return Agreement(error, largest, error <= allowed, allowed)
    with np.errstate(invalid="ignore"):
        moves = [
            np.nan_to_num(np.ravel(one).astype(np.float64) - theirs, posinf=0, neginf=0)
            for one in rounded
            if np.shape(one) == expected.shape
        ]
    most = max((float(np.abs(move).max()) for move in moves), default=0.0)
    norm = max((float(np.linalg.norm(move)) for move in moves), default=0.0)
    allowed += _MOST_OVER_ROUNDING * most
    matches = error <= allowed and float(np.linalg.norm(gaps)) <= _NORM_OVER_ROUNDING * norm
    return Agreement(error, largest, matches, allowed)
