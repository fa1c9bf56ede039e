"""Sizes that are known only when a model is called: polynomials over named symbols.

Each value has one spelling, so equal sizes compare equal and a constant is a plain `int`. SymPy
would take longer to import than a compiled model takes to load, and has no stable stored form.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, TypeVar

import msgspec

MOST_SIZE = (1 << 31) - 1
"""Of an axis whose range nobody has named."""

Holder = TypeVar("Holder")


class UndecidedError(ArithmeticError):
    """An answer that depends on the sizes of a call."""


class Symbol(msgspec.Struct, frozen=True, array_like=True, tag="symbol", cache_hash=True):
    name: str
    least: int = 0
    most: int = MOST_SIZE
    typical: int = 1
    """The size that defaults are chosen for, and at which a trial is timed."""

    @property
    def size(self) -> "Size":
        """The symbol as a number to compute with."""
        return self.least if self.least == self.most else Symbolic(((1, (self,)),))

    def __str__(self) -> str:
        return self.name


class Operation(msgspec.Struct, frozen=True, array_like=True, tag="operation", cache_hash=True):
    """What no polynomial can say. A division by zero gives zero."""

    function: Literal["floor_div", "min", "max"]
    left: "Size"
    right: "Size"

    def __str__(self) -> str:
        if self.function == "floor_div":
            return f"floor(({self.left})/({self.right}))"
        return f"{self.function}({self.left}, {self.right})"


Factor: TypeAlias = Symbol | Operation
Term: TypeAlias = tuple[int, tuple[Factor, ...]]

if TYPE_CHECKING:
    # A size stands wherever an int does, so that is what the type checker takes it for.
    class _Integer(int):
        def __new__(cls, terms: tuple[Term, ...]) -> Self: ...

else:

    class _Integer(msgspec.Struct, frozen=True, cache_hash=True):
        pass


def _arithmetic(function: Callable[[int, int], Any]) -> Callable[[int, int], Any]:
    def apply(self: int, other: int) -> Any:
        if type(other) is int or isinstance(other, Symbolic):
            return function(self, other)
        return function(self, int(other)) if isinstance(other, Integral) else NotImplemented

    return apply


class Symbolic(_Integer):
    """A sum of products. `==` compares spellings, so an open size is neither 0 nor 1.

    `<` and the like hold for every size in the symbols' ranges, or raise UndecidedError.
    """

    terms: tuple[Term, ...]

    if not TYPE_CHECKING:
        __add__ = __radd__ = _arithmetic(lambda a, b: _added(a, b) if b else a)
        __sub__ = _arithmetic(lambda a, b: a + b * -1)
        __rsub__ = _arithmetic(lambda a, b: a * -1 + b)
        __mul__ = __rmul__ = _arithmetic(lambda a, b: a if b == 1 else _product(a, b))
        __floordiv__ = _arithmetic(lambda a, b: _quotient(a, b))
        __rfloordiv__ = _arithmetic(lambda a, b: _quotient(b, a))
        __mod__ = _arithmetic(lambda a, b: a - a // b * b)
        __rmod__ = _arithmetic(lambda a, b: b - b // a * a)
        __divmod__ = _arithmetic(lambda a, b: (a // b, a % b))
        __rdivmod__ = _arithmetic(lambda a, b: (b // a, b % a))
        __lt__ = _arithmetic(lambda a, b: _decide(a + 1, b))
        __le__ = _arithmetic(lambda a, b: _decide(a, b))
        __gt__ = _arithmetic(lambda a, b: _decide(b + 1, a))
        __ge__ = _arithmetic(lambda a, b: _decide(b, a))

    def __neg__(self) -> int:
        return self * -1

    def __abs__(self) -> int:
        return maximum(self, -self)

    def __int__(self) -> int:
        raise UndecidedError(f"{self} is not known until the model is called")

    def __str__(self) -> str:
        def spell(multiple: int, factors: tuple[Factor, ...]) -> str:
            number = [str(abs(multiple))] * (abs(multiple) != 1 or not factors)
            return ("- " if multiple < 0 else "+ ") + "*".join([*number, *map(str, factors)])

        ordered = sorted(self.terms, key=lambda term: not term[1])
        return " ".join(spell(*term) for term in ordered).removeprefix("+ ")

    __repr__ = __str__


Size: TypeAlias = int | Symbolic


def plain(size: Size) -> Size:
    """NumPy's integers as Python's, which can be stored and spelt in a task's name."""
    return size if isinstance(size, Symbolic) else int(size)


def terms_of(size: Size) -> tuple[Term, ...]:
    if isinstance(size, Symbolic):
        return size.terms
    return ((size, ()),) if size else ()


def bounds(size: Size) -> tuple[int, int]:
    """No size in the symbols' ranges gives less than the first, or more than the second."""
    return (_least(size), -_least(-size)) if isinstance(size, Symbolic) else (size, size)


def at_most(left: Size, right: Size) -> bool:
    """Whether `left <= right` is sure to hold. False says nothing."""
    return _least(right - left) >= 0


def minimum(left: Size, right: Size) -> Size:
    if at_most(left, right):
        return left
    return right if at_most(right, left) else _extreme("min", left, right)


def maximum(left: Size, right: Size) -> Size:
    if at_most(left, right):
        return right
    return left if at_most(right, left) else _extreme("max", left, right)


def symbols_in(holder: object) -> tuple[Symbol, ...]:
    """The symbols anywhere in a size, or in tuples and records of sizes, in order of name."""
    return tuple(sorted(set(_symbols(holder)), key=_order))


def substitute(holder: Holder, values: Mapping[str, Size]) -> Holder:
    """A size, or tuples and records of sizes, with values for the symbols of these names."""
    return _substitute(holder, values)


def typical(holder: Holder) -> Holder:
    """The same with every symbol at its typical size."""
    symbols = symbols_in(holder)
    return substitute(holder, {one.name: one.typical for one in symbols}) if symbols else holder


def _fields(record: Any) -> Iterable[str]:
    if isinstance(record, msgspec.Struct):
        return record.__struct_fields__
    return (field.name for field in dataclasses.fields(record))


def _is_record(value: object) -> bool:
    return isinstance(value, msgspec.Struct) or dataclasses.is_dataclass(value)


def _symbols(value: Any) -> Iterator[Symbol]:
    if isinstance(value, Symbol):
        yield value
    elif isinstance(value, Symbolic):
        yield from _own_symbols(value)
    elif isinstance(value, tuple | list):
        for member in value:
            if type(member) is not int:
                yield from _symbols(member)
    elif _is_record(value):
        yield from _symbols([getattr(value, name) for name in _fields(value)])


@lru_cache(maxsize=1 << 14)
def _own_symbols(size: Symbolic) -> frozenset[Symbol]:
    return frozenset(_symbols(size.terms))


def _substitute(value: Any, values: Mapping[str, Size]) -> Any:
    if isinstance(value, Symbolic):
        return sum(
            multiple * math.prod(_factor_value(factor, values) for factor in factors)
            for multiple, factors in value.terms
        )
    if isinstance(value, tuple):
        return tuple(_substitute(member, values) for member in value)
    if not _is_record(value):
        return value
    return type(value)(**{at: _substitute(getattr(value, at), values) for at in _fields(value)})


def _factor_value(factor: Factor, values: Mapping[str, Size]) -> Size:
    if isinstance(factor, Symbol):
        return values.get(factor.name, factor.size)
    left, right = _substitute(factor.left, values), _substitute(factor.right, values)
    if factor.function == "floor_div":
        return _quotient(left, right)
    return minimum(left, right) if factor.function == "min" else maximum(left, right)


@lru_cache(maxsize=4096)
def _order(factor: Factor) -> tuple[str, bytes]:
    return str(factor), msgspec.json.encode(factor)


def _rank(factors: tuple[Factor, ...]) -> tuple[int, list[tuple[str, bytes]]]:
    """An order of products that multiplying them all by another keeps."""
    return len(factors), [_order(factor) for factor in factors]


def _sum(terms: Iterable[Term]) -> Size:
    total: dict[tuple[Factor, ...], int] = {}
    for multiple, factors in terms:
        total[factors] = total.get(factors, 0) + multiple
    kept = sorted((factors for factors in total if total[factors]), key=_rank)
    if not any(kept):
        return total.get((), 0)
    return Symbolic(tuple((total[factors], factors) for factors in kept))


@lru_cache(maxsize=1 << 14)
def _added(left: Size, right: Size) -> Size:
    return _sum((*terms_of(left), *terms_of(right)))


@lru_cache(maxsize=1 << 14)
def _product(left: Size, right: Size) -> Size:
    return _sum(
        (a * b, tuple(sorted(first + second, key=_order)))
        for a, first in terms_of(left)
        for b, second in terms_of(right)
    )


def _alone(factor: Factor) -> Size:
    return Symbolic(((1, (factor,)),))


def _extreme(function: Literal["min", "max"], left: Size, right: Size) -> Size:
    return _alone(Operation(function, *sorted((left, right), key=str)))


@lru_cache(maxsize=1 << 14)
def _quotient(dividend: Size, divisor: Size) -> Size:
    if isinstance(divisor, Symbolic):
        exact = _exact_quotient(dividend, divisor)
        return _alone(Operation("floor_div", dividend, divisor)) if exact is None else exact
    if divisor <= 0 or not isinstance(dividend, Symbolic):
        return divisor and -dividend // -divisor
    whole = _sum((by // divisor, of) for by, of in dividend.terms if not of or by % divisor == 0)
    rest = dividend - whole * divisor
    low, high = bounds(rest)
    if low // divisor == high // divisor:
        return whole + low // divisor
    varying = [term for term in terms_of(rest) if term[1]]
    offset = sum(multiple for multiple, factors in terms_of(rest) if not factors)
    if varying[-1][0] < 0:
        return whole - (divisor - 1 - rest) // divisor
    if (common := math.gcd(divisor, *(multiple for multiple, _ in varying))) > 1:
        return whole + ((rest - offset) // common + offset // common) // (divisor // common)
    match varying:
        case [(1, (Operation("floor_div", inner, int(by)),))]:
            return whole + (inner + offset * by) // (by * divisor)
    return whole + _alone(Operation("floor_div", rest, divisor))


def _exact_quotient(dividend: Size, divisor: Symbolic) -> Size | None:
    """Long division, which a reshape to -1 needs. None where something is left over."""
    quotient, (by, leading) = 0, divisor.terms[-1]
    while dividend != 0:
        multiple, factors = terms_of(dividend)[-1]
        if multiple % by or Counter(leading) - Counter(factors):
            return None
        step = _sum([(multiple // by, tuple((Counter(factors) - Counter(leading)).elements()))])
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def _decide(left: Size, right: Size) -> bool:
    if at_most(left, right):
        return True
    if at_most(right + 1, left):
        return False
    raise UndecidedError(f"whether {left} is at most {right} depends on the sizes of a call")


@lru_cache(maxsize=1 << 16)
def _least(size: Size) -> int:
    if not isinstance(size, Symbolic):
        return size
    least = _least_by_ranges(size)
    for multiple, factors in size.terms:
        if len(factors) == 1 and isinstance(operation := factors[0], Operation):
            rest, left, right = size - multiple * _alone(operation), operation.left, operation.right
            if operation.function != "floor_div":
                pick = min if (operation.function == "min") == (multiple > 0) else max
                return max(least, pick(_least(rest + multiple * one) for one in (left, right)))
            if not isinstance(right, Symbolic):
                scaled = rest * right + multiple * (left - (right - 1) * (multiple > 0))
                return max(least, -(-_least(scaled) // right))
    return least


def _least_by_ranges(size: Symbolic) -> int:
    """Each factor is counted from its own least value, which shows that `a * b >= b` for a >= 1."""
    ranges = {factor: _range(factor) for _, factors in size.terms for factor in factors}
    shifted = sum(
        multiple * math.prod(_alone(factor) + ranges[factor][0] for factor in factors)
        for multiple, factors in size.terms
    )
    return sum(
        multiple * math.prod(ranges[factor][1] - ranges[factor][0] for factor in factors)
        for multiple, factors in terms_of(shifted)
        if multiple < 0 or not factors
    )


def _range(factor: Factor) -> tuple[int, int]:
    if isinstance(factor, Symbol):
        return factor.least, factor.most
    (low, high), (least, most) = bounds(factor.left), bounds(factor.right)
    if factor.function != "floor_div":
        pick = min if factor.function == "min" else max
        return pick(low, least), pick(high, most)
    if least > 0:
        return min(low // least, low // most), max(high // least, high // most)
    largest = max(-low, high)
    return 0 if min(low, least) >= 0 else -largest, largest
