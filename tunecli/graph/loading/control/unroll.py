"""Repeating a step: as straight-line code if the trips are few and known, or else as a Loop."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from tunecli.graph.loading.control.bodies import closed, is_tensor, obstacles
from tunecli.graph.loading.emitter import Emitter, cut, reshape, stack
from tunecli.graph.loading.shapes.data_dependent import TYPICAL_LENGTH, respelt, set_symbol
from tunecli.graph.nodes import Graph, Node, TensorType
from tunecli.graph.semantics.folding import is_repeatable
from tunecli.graph.semantics.protos import NEWEST_OPSET, describe
from tunecli.sizes import MOST_SIZE, Symbol, bounds, symbols_in, typical

# A loop that may end early has room made for this many rows. Beyond it, the trips are counted.
_MOST_SPARE_ROWS = 1024
_TYPICAL_CARRIED = 32
_MOST_PEELED = 3


@dataclass(frozen=True)
class Trip:
    """What one trip gives. Before the first it is the start, and after the last the result."""

    carried: Sequence[str]
    rows: Sequence[str]
    going: str = ""
    """Whether to make another, or empty for always."""


TripEmitter: TypeAlias = Callable[[int, Sequence[str]], Trip]
"""Adds the nodes of the trip with this number, on these carried values."""
Axes: TypeAlias = frozenset[tuple[int, int]]
"""Each is the position of a carried value, and one of its axes."""
Obstacles: TypeAlias = tuple[str, ...]
"""The operators, if any, for whose sake a whole loop must go to the fallback."""


def repeat(
    emitter: Emitter,
    like: Node,
    trips: int,
    start: Trip,
    step: TripEmitter,
    most_unrolled: int,
    backwards: Container[int] = (),
) -> Trip | Obstacles:
    """The last carried values, and the rows stacked: last first at the `backwards` positions."""
    # A while loop has no limit to speak of, and its condition may still be known at import.
    if isinstance(trips, int) and (trips <= most_unrolled or trips >= MOST_SIZE):
        with emitter.inside(emitter.block.inner()) as block:
            made = _unrolled(emitter, like, trips, start, step, most_unrolled, backwards)
        if made:
            emitter.block.absorb(block)
            return made
    with emitter.inside(emitter.block.inner()) as block:
        looped = _looped(emitter, like, trips, start, step, peels=_MOST_PEELED)
    if not isinstance(looped, Trip):
        return looped
    emitter.block.absorb(block)
    reverse = [emitter.constant([number]) for number in (-1, -(1 << 62), 0, -1)]
    rows = [
        emitter.emit(like, "Slice", value, *reverse) if at in backwards else value
        for at, value in enumerate(looped.rows)
    ]
    return Trip(looped.carried, rows)


def _decided(graph: Graph, going: str) -> bool | None:
    known = graph.constants.get(going)
    return not going or (bool(known.item()) if known is not None and known.size == 1 else None)


def _unrolled(
    emitter: Emitter,
    like: Node,
    trips: int,
    last: Trip,
    step: TripEmitter,
    most: int,
    backwards: Container[int],
) -> Trip | None:
    rows: list[Sequence[str]] = []
    while len(rows) < trips and (going := _decided(emitter.graph, last.going)) is not False:
        if going is None or len(rows) == most:
            return None
        last = step(len(rows), last.carried)
        rows.append(last.rows)
    columns = enumerate(zip(*rows, strict=True))
    stacked = [stack(emitter, like, one[:: -1 if at in backwards else 1], 0) for at, one in columns]
    return Trip(last.carried, stacked) if rows else None


def _looped(
    emitter: Emitter,
    like: Node,
    trips: int,
    start: Trip,
    step: TripEmitter,
    varying: Axes = frozenset(),
    peels: int = 0,
) -> Trip | Obstacles:
    """The `varying` axes of the carried values are those found so far to change their size."""
    graph = emitter.graph
    if not all(is_tensor(graph, value) for value in start.carried):
        return ()
    most = min(max(bounds(trips)[1], 1), MOST_SIZE)
    counter = emitter.new_symbol(
        f"{like.name}:trip", 0, most, min(typical(trips), TYPICAL_LENGTH) // 2
    )
    symbols = {
        one: emitter.new_symbol(f"{like.name}:carried", 0, MOST_SIZE, _TYPICAL_CARRIED)
        for one in sorted(varying)
    }
    given = []
    for at, value in enumerate(start.carried):
        sizes = enumerate(graph.shape(value))
        shape = tuple(
            symbols[at, axis].size if (at, axis) in varying else size for axis, size in sizes
        )
        given.append(graph.new_value(value, TensorType(shape, graph.types[value].dtype)))
    with emitter.inside(emitter.block.inner()) as block:
        block.assume.note(counter.size + 1, trips)
        trip = step(counter.size, given)
        going = reshape(emitter, like, trip.going or emitter.constant(True, "bool"))
    if kept := {at for at, value in enumerate(given) if trip.carried[at] == value}:
        return _without(kept, start, step, partial(_looped, emitter, like, trips, peels=peels))
    changed = _changed_axes(graph, given, trip.carried)
    if changed is None:
        return _peeled(emitter, like, trips, start, step, peels) if peels else ()
    if not changed <= varying:
        return _looped(emitter, like, trips, start, step, varying | changed, peels)
    own = {counter, *symbols.values(), *(symbol for node in block.nodes for symbol in node.binds)}
    if not all(
        is_tensor(graph, row) and own.isdisjoint(symbols_in(graph.shape(row))) for row in trip.rows
    ):
        return ()
    ends_early = not (_decided(graph, start.going) and _decided(graph, going))
    counts_first = ends_early and bool(trip.rows) and most > _MOST_SPARE_ROWS
    rows = [] if counts_first else trip.rows
    (body,) = closed(emitter, [block], given, [[going, *trip.carried, *rows]])
    if (found := obstacles([body])) or (counts_first and _is_random(body)):
        return found
    for (at, axis), symbol in symbols.items():
        set_symbol(emitter, like, symbol, emitter.constant(graph.shape(start.carried[at])[axis]))
    pairs = zip(start.carried, given, strict=True)
    first = [respelt(emitter, like, value, graph.shape(formal)) for value, formal in pairs]
    condition = reshape(emitter, like, start.going or emitter.constant(True, "bool"))
    binds = (counter, *symbols.values())
    results = _add_loop(emitter, like, binds, trips, Trip(first, [], condition * ends_early), body)
    if counts_first:
        made = emitter.new_symbol(f"{like.name}:trips", 0, most, min(TYPICAL_LENGTH, most))
        set_symbol(emitter, like, made, emitter.constant(counter.size))

        def again(number: int, carried: Sequence[str]) -> Trip:
            trip = step(number, carried)
            return Trip(trip.carried, trip.rows)

        return _looped(emitter, like, made.size, Trip(start.carried, []), again, varying)
    stacked = results[len(given) :]
    if ends_early:
        emitter.block.assume.note(counter.size, trips)
        stacked = [cut(emitter, like, value, 0, 0, counter.size) for value in stacked]
    return Trip(results[: len(given)], stacked)


def _without(
    kept: Container[int],
    start: Trip,
    step: TripEmitter,
    loop: Callable[[Trip, TripEmitter], Trip | Obstacles],
) -> Trip | Obstacles:
    """A loop that does not carry the values which its trips leave alone, such as weights."""

    def changing(trip: Trip) -> Trip:
        values = [value for at, value in enumerate(trip.carried) if at not in kept]
        return Trip(values, trip.rows, trip.going)

    def whole(values: Sequence[str]) -> list[str]:
        others = iter(values)
        return [value if at in kept else next(others) for at, value in enumerate(start.carried)]

    made = loop(changing(start), lambda number, values: changing(step(number, whole(values))))
    return Trip(whole(made.carried), made.rows) if isinstance(made, Trip) else made


def _peeled(
    emitter: Emitter, like: Node, trips: int, start: Trip, step: TripEmitter, peels: int
) -> Trip | Obstacles:
    """The first trip and then a loop, for a carried value that starts as a mere placeholder."""
    if not _assume_a_trip(emitter, like, trips, start.going):
        return ()
    first = step(0, start.carried)
    rest = _looped(
        emitter,
        like,
        trips - 1,
        Trip(first.carried, [], first.going),
        lambda number, carried: step(number + 1, carried),
        peels=peels - 1,
    )
    if not isinstance(rest, Trip):
        return rest
    pairs = zip(first.rows, rest.rows, strict=True)
    rows = [(stack(emitter, like, [row], 0), later) for row, later in pairs]
    return Trip(rest.carried, [emitter.emit(like, "Concat", *pair, axis=0) for pair in rows])


def _assume_a_trip(emitter: Emitter, like: Node, trips: int, going: str) -> bool:
    """False where the data decide. A result's rank is then known only when the model has run."""
    graph = emitter.graph
    if (known := graph.known(going) if going else np.array(1)) is None:
        return False
    needed = (trips, known.item())
    given = symbols_in([graph.shape(name) for name in graph.inputs])
    reason = f"{describe(like)} gives another rank if it makes no trip"
    return set(symbols_in(needed)) <= set(given) and all(
        emitter.block.assume.at_most(1, size, reason) for size in needed
    )


def _changed_axes(graph: Graph, given: Sequence[str], results: Sequence[str]) -> Axes | None:
    """None if a carried value changes its rank or its dtype."""
    changed = set()
    for at, pair in enumerate(zip(given, results, strict=True)):
        before, after = (graph.types[value] for value in pair)
        old, new = before.shape or (), after.shape
        if new is None or (len(old), before.dtype) != (len(new), after.dtype):
            return None
        changed |= {(at, axis) for axis, size in enumerate(old) if size != new[axis]}
    return frozenset(changed)


def _is_random(body: Graph) -> bool:
    return any(
        any(map(_is_random, node.bodies)) if node.bodies else not is_repeatable(node)
        for node in body.nodes
    )


def _add_loop(
    emitter: Emitter, like: Node, binds: tuple[Symbol, ...], trips: int, start: Trip, body: Graph
) -> list[str]:
    graph, count = emitter.graph, len(start.carried)
    rows = [graph.types[value] for value in body.outputs.values()][1 + count :]
    kinds = [graph.types[value] for value in start.carried]
    kinds += [TensorType((trips, *(row.shape or ())), row.dtype) for row in rows]
    outputs = [graph.new_value(f"{like.name}/Loop", kind) for kind in kinds]
    emitter.block.nodes.append(
        Node(
            "Loop",
            (emitter.constant(trips), start.going, *start.carried, *body.inputs[count:]),
            tuple(outputs),
            {"carried": count},
            like.name,
            NEWEST_OPSET,
            origins=like.op_types,
            binds=binds,
            bodies=(body,),
        )
    )
    return outputs
