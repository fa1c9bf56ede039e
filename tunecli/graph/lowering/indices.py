"""Index arithmetic, simplified as it is built so that reshapes leave no division behind."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from tunecli.graph.lowering.expression import FALSE, TRUE, Expr, apply, constant, make
from tunecli.graph.lowering.factors import common_factor, divided, exact_quotient, rough
from tunecli.ops.strided import dense_strides
from tunecli.ops.task import Shape
from tunecli.sizes import Size, at_most, maximum, minimum, plain

Bounds: TypeAlias = tuple[Size, Size]


@dataclass(frozen=True)
class Index:
    """An offset plus multiples of terms, which are axes or other int64 expressions."""

    offset: Size = 0
    terms: tuple[tuple[Expr, Size], ...] = ()

    @staticmethod
    def of(value: "Expr | Index | Size") -> "Index":
        if isinstance(value, Index):
            return value
        if not isinstance(value, Expr):
            return Index(plain(value))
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
    def bounds(self) -> Bounds | None:
        """The least and the greatest value. They mean nothing where an axis is empty."""
        low = high = self.offset
        for term, by in self.terms:
            if (ends := _bounds(term)) is None:
                return None
            first, last = ends if rough(by) > 0 else ends[::-1]
            low, high = low + first * by, high + last * by
        return low, high

    def at_least(self, least: Size) -> bool:
        """Whether that is sure to hold."""
        return self.bounds is not None and at_most(least, self.bounds[0])

    def at_most(self, most: Size) -> bool:
        return self.bounds is not None and at_most(self.bounds[1], most)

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
        factor = plain(factor)
        terms = tuple((term, multiple * factor) for term, multiple in self.terms if factor)
        return Index(self.offset * factor, terms)

    def __floordiv__(self, divisor: int) -> "Index":
        whole, rest = self._split(divisor)
        if (quotient := rest._quotient(divisor)) is not None:
            return whole + quotient
        for factor in rest._factors(divisor):
            coarse, fine = rest._split(factor)
            if fine._quotient(factor) == 0:
                return whole + coarse // (divisor // factor)
        if len(rest.terms) == 1 and rest.terms[0][1] == 1:
            inner, by = division(rest.terms[0][0], "floor_div")
            if by:
                return whole + (inner + rest.offset * by) // (by * divisor)
            inner, by = division(rest.terms[0][0], "floor_mod")
            if by and not rest.offset and (count := exact_quotient(by, divisor)):
                return whole + inner // divisor % count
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
            if by and exact_quotient(by, divisor):
                return (rest + (inner - Index.of(term)) * multiple) % divisor
        return Index.of(apply("floor_mod", rest.expr, divisor))

    def _split(self, divisor: int) -> tuple["Index", "Index"]:
        """`whole` and `rest` with `whole * divisor + rest == self`."""
        parts = [(term, by, exact_quotient(by, divisor)) for term, by in self.terms]
        whole = tuple((term, quotient) for term, _, quotient in parts if quotient is not None)
        rest = tuple((term, by) for term, by, quotient in parts if quotient is None)
        quotient, remainder = divided(self.offset, divisor)
        return Index(quotient, whole), Index(remainder, rest)

    def _quotient(self, divisor: Size) -> Size | None:
        """The quotient, if it is the same for all values."""
        if self.bounds is None:
            return None
        if self.at_least(0) and self.at_most(divisor - 1):
            return 0
        low, high = (end // divisor for end in self.bounds)
        return low if low == high else None

    def _factors(self, divisor: Size) -> list[Size]:
        common = dict.fromkeys(common_factor(by, divisor) for _, by in self.terms)
        return sorted((one for one in common if one not in (1, divisor)), key=rough, reverse=True)

    def below(self, limit: "Index | Size") -> Expr:
        excess = self - limit
        return TRUE if excess.at_most(-1) else FALSE if excess.at_least(0) else excess.expr < 0

    def inside(self, size: Size) -> Expr:
        """Whether it is an index of an axis of this size."""
        return Index(-1).below(self) & self.below(size)

    def equals(self, other: "Index | Size") -> Expr:
        difference = self - other
        if difference.at_least(1) or difference.at_most(-1):
            return FALSE
        return TRUE if difference.bounds == (0, 0) else difference.expr.equals(0)

    def clamped(self, least: Size, most: Size) -> "Index":
        if least == most:
            return Index(least)
        if not self.terms:
            return Index(minimum(maximum(self.offset, least), most))
        value = self.expr if self.at_least(least) else apply("max", self.expr, least)
        return Index.of(value if self.at_most(most) else apply("min", value, most))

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
    return Index.of(term.arguments[0]), Index.of(term.arguments[1]).offset


def _bounds(term: Expr) -> Bounds | None:
    if term.kind in ("axis", "checked"):
        return 0, (term.detail or 1) - 1
    if divisor := division(term, "floor_mod")[1]:
        return 0, divisor - 1
    inner, divisor = division(term, "floor_div")
    if not divisor or inner.bounds is None:
        return None
    low, high = inner.bounds
    count = exact_quotient(high + 1, divisor)
    return low // divisor, high // divisor if count is None else count - 1


def new_axes(shape: Iterable[int]) -> Indices:
    """A fresh loop variable for each size. That of a size of 1 is just 0."""
    return tuple(
        Index() if size == 1 else Index.of(Expr("axis", "int64", (), plain(size))) for size in shape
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
        # Open sizes may be equal in all without being spelt alike.
        end = len(other) if stop == len(shape) else ends.get(math.prod(shape[:stop]))
        if end is not None:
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
