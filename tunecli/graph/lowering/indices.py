"""Index arithmetic, simplified as it is built so that reshapes leave no division behind."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from tunecli.graph.lowering.expression import FALSE, TRUE, Expr, apply, constant, make
from tunecli.ops.strided import dense_strides
from tunecli.ops.task import Shape


@dataclass(frozen=True)
class Index:
    """An offset plus multiples of terms, which are axes or other int64 expressions."""

    offset: int = 0
    terms: tuple[tuple[Expr, int], ...] = ()

    @staticmethod
    def of(value: "Expr | Index | int") -> "Index":
        if isinstance(value, Index):
            return value
        if not isinstance(value, Expr):
            return Index(int(value))
        if value.number is not None:
            return Index(int(value.number))
        if value.kind == "index":
            offset, multiples = value.detail
            return Index(offset, tuple(zip(value.arguments, multiples, strict=True)))
        return Index(0, ((value, 1),))

    @cached_property
    def expr(self) -> Expr:
        detail = self.offset, tuple(multiple for _, multiple in self.terms)
        return make("index", "int64", [term for term, _ in self.terms], detail)

    @cached_property
    def bounds(self) -> tuple[float, float]:
        """The least and the greatest value."""
        ends = [sorted(end * by for end in _bounds(term)) for term, by in self.terms]
        return self.offset + sum(e[0] for e in ends), self.offset + sum(e[1] for e in ends)

    def __add__(self, other: "Index | int") -> "Index":
        other = Index.of(other)
        return combine(self.offset + other.offset, (*self.terms, *other.terms))

    def __radd__(self, other: int) -> "Index":
        return self + other

    def __sub__(self, other: "Index | int") -> "Index":
        return self + other * -1

    def __rsub__(self, other: int) -> "Index":
        return self * -1 + other

    def __mul__(self, factor: int) -> "Index":
        factor = int(factor)
        terms = tuple((term, multiple * factor) for term, multiple in self.terms if factor)
        return Index(self.offset * factor, terms)

    def __floordiv__(self, divisor: int) -> "Index":
        whole, rest = self._split(divisor)
        if rest._quotient(divisor) is not None:
            return whole + int(rest.bounds[0] // divisor)
        for factor in rest._factors(divisor):
            coarse, fine = rest._split(factor)
            if fine._quotient(factor) == 0:
                return whole + coarse // (divisor // factor)
        if len(rest.terms) == 1 and rest.terms[0][1] == 1:
            inner, by = division(rest.terms[0][0], "floor_div")
            if by:
                return whole + (inner + rest.offset * by) // (by * divisor)
            inner, by = division(rest.terms[0][0], "floor_mod")
            if by and by % divisor == 0 and not rest.offset:
                return whole + inner // divisor % (by // divisor)
        return whole + Index.of(apply("floor_div", rest.expr, divisor))

    def __mod__(self, divisor: int) -> "Index":
        _, rest = self._split(divisor)
        if (quotient := rest._quotient(divisor)) is not None:
            return rest - quotient * divisor
        for factor in rest._factors(divisor):
            coarse, fine = rest._split(factor)
            if fine._quotient(factor) == 0:
                return coarse % (divisor // factor) * factor + fine
        for term, multiple in rest.terms:
            inner, by = division(term, "floor_mod")
            if by and by % divisor == 0:
                return (rest + (inner - Index.of(term)) * multiple) % divisor
        return Index.of(apply("floor_mod", rest.expr, divisor))

    def _split(self, divisor: int) -> tuple["Index", "Index"]:
        """`whole` and `rest` with `whole * divisor + rest == self`."""
        whole = tuple((term, by // divisor) for term, by in self.terms if by % divisor == 0)
        rest = tuple((term, by) for term, by in self.terms if by % divisor)
        return Index(self.offset // divisor, whole), Index(self.offset % divisor, rest)

    def _quotient(self, divisor: int) -> int | None:
        """The quotient, if it is the same for all values."""
        low, high = self.bounds
        same = math.isfinite(high - low) and low // divisor == high // divisor
        return int(low // divisor) if same else None

    def _factors(self, divisor: int) -> list[int]:
        return sorted({math.gcd(by, divisor) for _, by in self.terms} - {1}, reverse=True)

    def below(self, limit: "Index | int") -> Expr:
        excess = self - limit
        low, high = excess.bounds
        return TRUE if high < 0 else FALSE if low >= 0 else excess.expr < 0

    def inside(self, size: int) -> Expr:
        """Whether it is an index of an axis of this size."""
        return Index(-1).below(self) & self.below(size)

    def equals(self, other: "Index | int") -> Expr:
        difference = self - other
        low, high = difference.bounds
        if low > 0 or high < 0:
            return FALSE
        return TRUE if low == high else difference.expr.equals(0)

    def clamped(self, least: int, most: int) -> "Index":
        if least == most:
            return Index(least)
        low, high = self.bounds
        if not self.terms:
            return Index(min(max(self.offset, least), most))
        value = apply("max", self.expr, least) if low < least else self.expr
        return Index.of(apply("min", value, most) if high > most else value)

    def checked(self, size: int) -> "Index":
        """An index that is safe to use. A value out of range is a fault."""
        if self.inside(size) is TRUE:
            return self
        return Index.of(make("checked", "int64", (self.expr,), size))


Indices: TypeAlias = tuple[Index, ...]


def combine(offset: int, terms: Iterable[tuple[Expr, int]]) -> Index:
    """A sum in its one spelling, with each `x // d * d + x % d` put back together."""
    total: dict[Expr, int] = {}
    for term, multiple in terms:
        total[term] = total.get(term, 0) + multiple
    kept = sorted((pair for pair in total.items() if pair[1]), key=lambda pair: pair[0].serial)
    for term, multiple in kept:
        inner, divisor = division(term, "floor_mod")
        if not divisor:
            continue
        quotient = inner // divisor
        if quotient.terms and all(
            total.get(part) == by * divisor * multiple for part, by in quotient.terms
        ):
            others = [pair for pair in kept if pair[0] is not term]
            whole, taken = inner * multiple, quotient * (-divisor * multiple)
            offset += whole.offset + taken.offset
            return combine(offset, (*others, *whole.terms, *taken.terms))
    return Index(offset, tuple(kept))


def division(term: Expr, function: str) -> tuple[Index, int]:
    """The dividend and divisor of a `floor_div` or `floor_mod`. Other terms have divisor 0."""
    if term.kind != "apply" or term.detail != function:
        return Index(), 0
    return Index.of(term.arguments[0]), int(term.arguments[1].detail)


def _bounds(term: Expr) -> tuple[float, float]:
    if term.kind in ("axis", "checked"):
        return 0, max(term.detail - 1, 0)
    if divisor := division(term, "floor_mod")[1]:
        return 0, divisor - 1
    inner, divisor = division(term, "floor_div")
    if divisor and all(map(math.isfinite, inner.bounds)):
        return inner.bounds[0] // divisor, inner.bounds[1] // divisor
    return -math.inf, math.inf


def new_axes(shape: Iterable[int]) -> Indices:
    """A fresh loop variable for each size. That of a size of 1 is just 0."""
    return tuple(
        Index() if size == 1 else Index.of(Expr("axis", "int64", (), int(size))) for size in shape
    )


def variables(indices: Iterable[Index]) -> list[Expr]:
    """The loop variables that `new_axes` made."""
    return [term for index in indices for term, _ in index.terms]


def linear(indices: Sequence[Index], strides: Sequence[int], offset: int = 0) -> Index:
    scaled = [index * stride for index, stride in zip(indices, strides, strict=True)]
    terms = (pair for index in scaled for pair in index.terms)
    return combine(offset + sum(index.offset for index in scaled), terms)


def flatten(indices: Sequence[Index], shape: Shape) -> Index:
    return linear(indices, dense_strides(shape))


def unflatten(index: Index, shape: Shape) -> Indices:
    """The coordinates of a row-major position. They mean nothing for one out of range."""
    coordinates, outermost = [], True
    for size, stride in zip(shape, dense_strides(shape), strict=True):
        quotient = Index() if size == 1 else index // stride
        coordinates.append(quotient if outermost else quotient % size)
        outermost &= size == 1
    return tuple(coordinates)


def reindex(indices: Sequence[Index], shape: Shape, other: Shape) -> Indices:
    """The same row-major position in another shape of the same size.

    Runs of axes with equal products are mapped each on its own, so that an index which padding
    takes out of range leaves no carry in the others.
    """
    ends = {math.prod(other[:end]): end for end in range(len(other) + 1)}
    result: list[Index] = []
    start = 0
    for stop in range(len(shape) + 1):
        if (end := ends.get(math.prod(shape[:stop]))) is not None:
            position = flatten(indices[start:stop], shape[start:stop])
            result += unflatten(position, other[len(result) : end])
            start = stop
    return tuple(result)


def all_inside(indices: Sequence[Index], shape: Sequence[int]) -> Expr:
    condition = TRUE
    for index, size in zip(indices, shape, strict=True):
        condition &= index.inside(size)
    return condition


def as_value(index: Index) -> Expr:
    """An index as an int64 to compute with."""
    return index.expr if index.terms else constant(index.offset, "int64")
