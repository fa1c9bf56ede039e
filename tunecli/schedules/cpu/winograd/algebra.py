"""Winograd's F(m, r) along one axis: r taps and m outputs from m + r - 1 products.

It evaluates at 0, at pairs of points (p, -p) and, if one more is needed, at infinity. With x and w
evaluated there as polynomials, each pair shares its even and odd halves, and every scale is moved
to the output.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from tunecli.ir.builder import Builder
from tunecli.ir.values import Value
from tunecli.ops.task import Array

# Points either side of one err several times less than the usual 1 and 2, for the same work.
_PAIRS = ((), (1.0,), (0.75, 1.5), (0.5, 1.0, 2.0))


@dataclass(frozen=True)
class Transform:
    """With one output and one tap it is the identity."""

    outputs: int
    taps: int

    @property
    def pairs(self) -> tuple[float, ...]:
        return _PAIRS[(self.points - 1) // 2]

    @property
    def points(self) -> int:
        """In the order 0, p, -p, ..., infinity."""
        return self.outputs + self.taps - 1

    @property
    def signed_points(self) -> list[float]:
        return [sign * point for point in self.pairs for sign in (1, -1)]

    @property
    def has_infinity(self) -> bool:
        return self.points % 2 == 0

    def weight_matrix(self, evaluated: bool) -> Array:
        """Evaluates the taps, or only scales them as `weights` expects."""
        if not self.pairs:
            return np.ones((1, 1))
        if not evaluated:
            return np.diag(self.pairs[0] ** np.arange(3))
        finite = np.vander([0.0, *self.signed_points], self.taps, increasing=True)
        return np.vstack([finite, np.eye(self.taps)[-1]])[: self.points]

    def weights(self, k: Builder, taps: Sequence[Value]) -> list[Value]:
        """Evaluate three scaled taps. The scaling leaves the first pair with additions alone."""
        first, middle, last = taps
        values = [first]
        for point in self.pairs:
            ratio = point / self.pairs[0]
            even = _sum(k, first, (last, ratio * ratio))
            values += [_sum(k, even, (middle, ratio)), _sum(k, even, (middle, -ratio))]
        return [*values, last]

    def inputs(self, k: Builder, x: Sequence[Value]) -> list[Value]:
        if not self.pairs:
            return list(x)
        squares = [point * point for point in self.pairs]

        def vanishing(values: Sequence[Value], roots: list[float]) -> Value:
            """Every other value, times the coefficients of a polynomial with these roots."""
            lower = _coefficients(tuple(roots))
            chosen = values[: 2 * len(roots) + 1 : 2][::-1]
            return _sum(k, chosen[0], *zip(chosen[1:], lower, strict=True))

        values = [vanishing(x, squares)]
        for point in self.pairs:
            others = [square for square in squares if square != point * point]
            odd, even = vanishing(x[1:], others), vanishing(x[2:], others)
            values += [_sum(k, even, (odd, point)), _sum(k, even, (odd, -point))]
        return [*values, vanishing(x[1:], squares)] if self.has_infinity else values

    def results(self, k: Builder, products: Sequence[Value], evaluated: bool) -> list[Value]:
        """The outputs. `evaluated` is what `weight_matrix` was given."""
        if not self.pairs:
            return list(products)
        zero, *paired = products[: 1 + 2 * len(self.pairs)]
        halves = [(a + b, a - b) for a, b in zip(paired[::2], paired[1::2], strict=True)]
        scales = [1 / _denominator(self, point) for point in self.pairs]
        values = []
        for power in range(self.outputs):
            terms = [
                (half[power % 2], scale * point**power)
                for half, scale, point in zip(halves, scales, self.pairs, strict=True)
            ]
            if power == 0:
                terms.insert(0, (zero, 1 / _denominator(self, 0.0)))
            if power == self.outputs - 1 and self.has_infinity:
                terms.insert(0, (products[-1], 1.0 if evaluated else self.pairs[0] ** -2))
            (value, factor), *rest = terms
            values.append(_sum(k, value if factor == 1 else value * factor, *rest))
        return values


@cache
def _coefficients(roots: tuple[float, ...]) -> tuple[float, ...]:
    """Of the polynomial with these roots, after its leading 1."""
    return tuple(map(float, np.atleast_1d(np.poly(roots))[1:]))


@cache
def _denominator(transform: Transform, point: float) -> float:
    """Of Lagrange's basis polynomial for a point."""
    return float(np.prod([point - one for one in (0.0, *transform.signed_points) if one != point]))


def _sum(k: Builder, total: Value, *terms: tuple[Value, float]) -> Value:
    for value, factor in terms:
        if abs(factor) == 1:
            total = total + value if factor > 0 else total - value
        else:
            total = k.fma(value, factor, total)
    return total
