"""Solving a graph's conditions for its symbols, so that a second import needs none of them.

Two axes that must be equal become one symbol, and a length that a table limits gets that range.
"""

import logging
import shlex
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from tunecli.errors import UsageError
from tunecli.graph.loading.inputs.flags import SizeRange
from tunecli.graph.loading.shapes.broadcasting import Broadcasts
from tunecli.graph.nodes import Graph
from tunecli.ops.conditions import Condition
from tunecli.ops.task import Shape
from tunecli.sizes import Symbol, at_most, bounds, substitute, symbols_in, typical

_log = logging.getLogger(__name__)

_WINDOWS = 4


@dataclass(frozen=True)
class Solution:
    inputs: Mapping[str, Shape]
    read: Mapping[str, Symbol] = field(default_factory=dict)
    """The symbols that a run reads from its data, by name, with the ranges that they must have."""
    widest: frozenset[tuple[str, str]] = frozenset()
    """As in `Broadcasts`."""


def solve_ranges(
    graph: Graph, broadcasts: Broadcasts, before: Solution, chosen: Mapping[str, SizeRange]
) -> Solution:
    """The symbols whose ranges were `chosen` by the user are kept ahead of others."""
    shapes = dict(before.inputs)
    for condition in _solved_as_they_come(graph.conditions, shapes):
        own = [size for shape in shapes.values() for size in shape if not isinstance(size, int)]
        order = list(dict.fromkeys(symbol for size in own for symbol in symbols_in(size)))
        if set(symbols_in(condition)) <= set(order):
            order.sort(key=lambda symbol: (symbol.name not in chosen, ":" in symbol.name))
            solution = _solution(condition, order)
            for name, size in solution.items():
                _report(name, size, chosen.get(name), condition.reason)
            shapes.update({name: substitute(shape, solution) for name, shape in shapes.items()})
    for condition in _inner_conditions(graph):
        # One branch may need more than the other. Defaults are chosen for a size that suits both.
        for symbol in symbols_in(tuple(shapes.values())):
            if [one.name for one in symbols_in(condition)] == [symbol.name]:
                usual = _feasible(symbol, condition).typical
                change = {symbol.name: Symbol(symbol.name, symbol.least, symbol.most, usual).size}
                shapes = {name: substitute(shape, change) for name, shape in shapes.items()}
    shapes = _broadcasting_at_typical_sizes(shapes, broadcasts)
    widest = broadcasts.learnt([*graph.conditions, *_inner_conditions(graph)])
    return Solution(shapes, {**before.read, **_read_ranges(graph)}, widest)


def _broadcasting_at_typical_sizes(
    shapes: dict[str, Shape], broadcasts: Broadcasts
) -> dict[str, Shape]:
    """The typical sizes must be those of a possible call, since inputs are made up at them."""
    own = {symbol.name: symbol for symbol in symbols_in(tuple(shapes.values()))}
    for size, result in broadcasts.stretched:
        for other in broadcasts.atoms(result):
            sizes = {name: symbol.typical for name, symbol in own.items()}
            usual, wanted = typical(substitute((size, other), sizes))
            name = str(size)
            if name in own and usual not in (1, wanted) and wanted > 1:
                symbol = own[name]
                if symbol.least <= wanted <= symbol.most:
                    own[name] = Symbol(name, symbol.least, symbol.most, wanted)
    changes = {name: symbol.size for name, symbol in own.items()}
    return {name: substitute(shape, changes) for name, shape in shapes.items()}


def _report(name: str, size: int, given: SizeRange | None, reason: str) -> None:
    """Refuse sizes of the user's that the model cannot take, and tell of an axis that it fixes."""
    least, most = bounds(size)
    if given and (given.is_limited or given.sizes):
        low, high = (given.sizes[0], given.sizes[-1]) if given.sizes else (given.least, given.most)
        if high > most or max(low, 1) < least:
            low, high = (min(max(end, least), most) for end in (low, high))
            flag = shlex.quote(f"{name}={low}" + f"..{high}" * (low < high))
            raise UsageError(
                f"The model cannot take every size in {name}={given}: {reason}. Use --dim {flag}."
            )
    elif least == most and name.isidentifier():
        _log.warning("The axis %s can only be %d, since %s.", name, least, reason)


def _inner_conditions(graph: Graph) -> Iterable[Condition]:
    for body in (body for node in graph.nodes for body in node.bodies):
        yield from body.conditions
        yield from _inner_conditions(body)


def _solved_as_they_come(
    conditions: Iterable[Condition], shapes: Mapping[str, Shape]
) -> Iterable[Condition]:
    """Each condition in terms of the shapes as they are by then."""
    places = {
        symbols_in(size)[0].name: (name, at)
        for name, shape in shapes.items()
        for at, size in enumerate(shape)
        if not isinstance(size, int) and size == symbols_in(size)[0].size
    }
    for condition in conditions:
        yield substitute(condition, {key: shapes[name][at] for key, (name, at) in places.items()})


def _solution(condition: Condition, order: list[Symbol]) -> dict[str, int]:
    symbols = symbols_in(condition)
    if len(symbols) == 1:
        return {symbols[0].name: _feasible(symbols[0], condition).size}
    gap = condition.left - condition.right
    for symbol in reversed(order if condition.relation == "==" else []):
        for rest in (symbol.size - gap, symbol.size + gap):
            if symbol in symbols and symbol not in symbols_in(rest) and _is_sum(rest):
                return _replacement(symbol, rest)
    return {}


def _is_sum(size: int) -> bool:
    """Whether it can stand for an axis. A difference would leave its sign to be checked."""
    return at_most(0, size)


def _replacement(symbol: Symbol, size: int) -> dict[str, int]:
    others = symbols_in(size)
    if len(others) == 1 and size == others[0].size:
        least, most = max(symbol.least, others[0].least), min(symbol.most, others[0].most)
        merged = _with_range(others[0], least, most).size
        return {symbol.name: merged, others[0].name: merged} if least <= most else {}
    is_limited = (symbol.least, symbol.most) != bounds(Symbol("").size)
    return {} if is_limited else {symbol.name: size}


def _with_range(symbol: Symbol, least: int, most: int) -> Symbol:
    """A typical size that proves too small was a guess, and the least one is no better a guess."""
    usual = symbol.typical if symbol.typical >= least else least * _WINDOWS if least > 1 else 1
    return Symbol(symbol.name, least, most, min(usual, most))


def _feasible(symbol: Symbol, condition: Condition) -> Symbol:
    """The symbol without the ends of its range in which the condition is sure to be false."""

    def is_possible(least: int, most: int) -> bool:
        part = {symbol.name: _with_range(symbol, least, most).size}
        low, high = bounds(substitute(condition.right - condition.left, part))
        return high >= 0 and (condition.relation == "<=" or low <= 0)

    values = range(symbol.least, symbol.most + 1)
    first = bisect_left(values, True, key=lambda value: is_possible(symbol.least, value))
    end = bisect_left(values, True, key=lambda value: not is_possible(value, symbol.most))
    return _with_range(symbol, values[first], values[end - 1]) if first < end else symbol


def _read_ranges(graph: Graph) -> dict[str, Symbol]:
    reads = (node for node in graph.nodes if node.is_size_read)
    read = {
        node.binds[0].name: node.binds[0] for node in reads if graph.known(node.inputs[0]) is None
    }
    ranges: dict[str, Symbol] = {}
    for condition in graph.conditions:
        symbols = symbols_in(condition)
        if len(symbols) == 1 and (name := symbols[0].name) in read:
            ranges[name] = _feasible(ranges.get(name, read[name]), condition)
    # Numbered names may shift in the next import. A condition that leaves one value stays a
    # condition, whose message says why.
    numbered = {name.rpartition("#")[0] for name in read} | {name for name in read if "#" in name}
    ranges = {
        name: symbol
        for name, symbol in ranges.items()
        if symbol != read[name] and symbol.least < symbol.most and name not in numbered
    }
    for body in (body for node in graph.nodes for body in node.bodies):
        ranges |= _read_ranges(body)
    return ranges
