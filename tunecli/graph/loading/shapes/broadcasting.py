"""Broadcasting along open axes, any of which may turn out to be 1 in a call.

An operand whose axis may be 1 while the result's is not is read through a `Stretch` node. That
costs it the fusions that need equal shapes, so the rules here first rule out all that they can.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from math import prod

from tunecli.graph.loading.inputs.axes import is_one_step
from tunecli.graph.loading.shapes.assumptions import Assumptions
from tunecli.ops.conditions import Condition
from tunecli.sizes import (
    Factor,
    Symbol,
    Symbolic,
    maximum,
    minimum,
    substitute,
    symbols_in,
    terms_of,
)

_PROBES = tuple(1 << power for power in range(1, 13))


@dataclass
class Broadcasts:
    """What one import knows of the sizes that are broadcast together."""

    widest: frozenset[tuple[str, str]] = frozenset()
    """Pairs from an earlier import, spelt out. The model needs the result to equal the first."""
    members: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """Each size that is the result of broadcasting others, with those."""
    stretched: list[tuple[int, int]] = field(default_factory=list)
    """Each size that must be 1 or else another, with that other."""

    def atoms(self, size: int) -> tuple[int, ...]:
        return self.members.get(size, (size,))

    def are_equal(self, assume: Assumptions, first: int, second: int) -> bool:
        """Whether two sizes are to be taken as equal, so that neither is stretched."""
        pairs = {(str(first), str(second)), (str(second), str(first))}
        return (
            pairs <= self.widest
            or (assume.holds(first, second) and assume.holds(second, first))
            or not (may_be_one(assume, first) or may_be_one(assume, second))
            or any(is_one_step(str(size)) for size in (first, second) if _is_symbol(size))
            or (self.members.keys().isdisjoint((first, second)) and _are_twins(first, second))
        )

    def deciding(self, assume: Assumptions, sizes: Sequence[int]) -> list[int]:
        """Those of some unequal sizes that may be the result of broadcasting them."""
        if firm := [size for size in sizes if not may_be_one(assume, size)]:
            return firm[:1]

        def yields(size: int, other: int) -> bool:
            return (
                (str(other), str(size)) in self.widest
                or assume.holds(size, other)
                or (assume.holds(size, 1) and not assume.holds(other, 1))
            )

        kept = list(sizes)
        for size in sizes:
            if any(yields(size, other) for other in kept if other != size):
                kept.remove(size)
        return kept

    def result(self, sizes: Sequence[int]) -> int:
        """The greatest of them, or 0 if any is."""
        size = reduce(lambda left, right: minimum(maximum(left, right), left * right), sizes)
        if size not in sizes:
            self.members[size] = tuple(sizes)
        return size

    def settling(self, size: int) -> Iterable[tuple[int, int, int]]:
        """Each result in a size, a part of it, and the size if the two were equal.

        A part is one of its members, or the result of some of them.
        """
        for result, members in self.members.items():
            if set(symbols_in(result)) <= set(symbols_in(size)):
                fewer = (other for other, own in self.members.items() if {*own} < {*members})
                for part in (*members, *fewer):
                    yield result, part, _replaced(size, result, part)

    def learnt(self, conditions: Iterable[Condition]) -> frozenset[tuple[str, str]]:
        """`widest` for the next import: a condition may hold only if a result is a part of it."""
        equalities = (each for each in conditions if each.relation == "==" and not each.is_choice)
        gaps = (each.left - each.right for each in equalities)
        found = {
            (str(member), str(other))
            for gap in (gaps if self.members else ())
            for result, part, rest in self.settling(gap)
            if rest == 0
            for member in self.atoms(part)
            for other in self.members[result]
            if other not in self.atoms(part)
        }
        return self.widest | found


def may_be_one(assume: Assumptions, size: int) -> bool:
    return not isinstance(size, int) and not assume.holds(2, size)


def broadcast_condition(size: int, result: int, reason: str) -> Condition:
    """That a size is 1 or else the result."""
    return Condition((size - 1) * (size - result), "==", 0, reason)


def _is_symbol(size: int) -> bool:
    return any(size == symbol.size for symbol in symbols_in(size))


def _are_twins(first: int, second: int) -> bool:
    """Whether they are two spellings of one length, such as a map's before pooling and after.

    These agree at ordinary values of their symbols, whichever symbol is the largest.
    """
    symbols = symbols_in((first, second))

    def agree(probe: int, order: Sequence[Symbol]) -> bool:
        values = {
            symbol.name: min(max(probe << place, symbol.least), symbol.most)
            for place, symbol in enumerate(order)
        }
        return substitute(first, values) == substitute(second, values) > 1

    fewer, more = sorted((set(symbols_in(first)), set(symbols_in(second))), key=len)
    is_related = bool(fewer) and fewer <= more
    return is_related and any(agree(at, symbols) and agree(at, symbols[::-1]) for at in _PROBES)


def _replaced(size: int, old: int, new: int) -> int:
    def factor_value(factor: Factor) -> int:
        if (alone := Symbolic(((1, (factor,)),))) == old:
            return new
        if isinstance(factor, Symbol):
            return alone
        left, right = _replaced(factor.left, old, new), _replaced(factor.right, old, new)
        if factor.function == "floor_div":
            return right and left // right
        return minimum(left, right) if factor.function == "min" else maximum(left, right)

    return sum(multiple * prod(map(factor_value, factors)) for multiple, factors in terms_of(size))
