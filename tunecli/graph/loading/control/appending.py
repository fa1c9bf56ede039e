"""A sequence that a Loop only appends to, and that is then joined, as a tensor that grows."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from onnx import GraphProto, NodeProto

from tunecli.graph.loading.control.bodies import is_tensor
from tunecli.graph.loading.control.sequences import Sequences
from tunecli.graph.loading.control.unroll import Trip, TripEmitter
from tunecli.graph.loading.emitter import Emitter
from tunecli.graph.loading.ordering import captured_names
from tunecli.graph.nodes import Node
from tunecli.sizes import symbols_in


@dataclass(frozen=True)
class Join:
    """How a ConcatFromSequence joins the members."""

    axis: int
    is_new: bool


def _sole_readers(graph: GraphProto, op_type: str) -> Iterable[NodeProto]:
    """The nodes of a type whose first input nothing else reads."""
    found = [node for node in graph.node if node.op_type == op_type and node.input]
    reads = (name for node in graph.node for name in (*node.input, *captured_names(node)))
    counts = Counter([*reads, *(value.name for value in graph.output)] if found else [])
    return (node for node in found if counts[node.input[0]] == 1)


def joined_values(graph: GraphProto) -> dict[str, Join]:
    """The sequences that are read only to be joined."""
    joins = {}
    for node in _sole_readers(graph, "ConcatFromSequence"):
        settings = {attribute.name: attribute.i for attribute in node.attribute}
        joins[node.input[0]] = Join(settings.get("axis", 0), bool(settings.get("new_axis")))
    return joins


def appended_positions(
    loop: Node, joins: Mapping[str, Join], sequences: Sequences
) -> dict[int, Join]:
    """The carried values that start empty, get one member in each trip, and are then joined."""
    body = loop.attributes["body"]
    inserts = _sole_readers(body, "SequenceInsert")
    appends = {(node.input[0], *node.output) for node in inserts if not any(node.input[2:])}
    read = {name for node in body.node for name in (*node.input, *captured_names(node))}
    return {
        at: joins[name]
        for at, (name, first) in enumerate(zip(loop.outputs, loop.inputs[2:], strict=False))
        if name in joins
        and sequences.members.get(first) == []
        and (body.input[2 + at].name, body.output[1 + at].name) in appends
        and body.output[1 + at].name not in read
    }


def as_tensors(
    loop: Node,
    emitter: Emitter,
    sequences: Sequences,
    joins: Mapping[int, Join],
    start: Trip,
    step: TripEmitter,
) -> tuple[Trip, TripEmitter] | None:
    """The same loop carrying what is joined so far. None if the other axes depend on the trip."""

    def member(trip: Trip, at: int) -> str:
        (value,) = sequences.members[trip.carried[at]]
        if not joins[at].is_new:
            return value
        return emitter.emit(loop, "Unsqueeze", value, emitter.constant([joins[at].axis]))

    def appending(number: int, values: Sequence[str]) -> Trip:
        # The body sees the empty sequence, and so leaves in it just this trip's member.
        trip = step(
            number, [start.carried[at] if at in joins else one for at, one in enumerate(values)]
        )
        carried = list(trip.carried)
        for at, join in joins.items():
            carried[at] = emitter.emit(loop, "Concat", values[at], member(trip, at), axis=join.axis)
        return Trip(carried, trip.rows, trip.going)

    graph, carried = emitter.graph, list(start.carried)
    with emitter.inside(emitter.block.inner()) as block:
        first = step(0, carried)
        members = {at: member(first, at) for at in joins}
    inner = {symbol for node in block.nodes for symbol in node.binds}
    for at, value in members.items():
        shape = list(graph.shape(value)) if is_tensor(graph, value) else []
        if not -len(shape) <= joins[at].axis < len(shape):
            return None
        shape[joins[at].axis] = 0
        if not inner.isdisjoint(symbols_in(shape)):
            return None
        zero = emitter.constant(0, graph.types[value].dtype)
        carried[at] = emitter.emit(loop, "Expand", zero, emitter.constant(shape))
    return Trip(carried, [], start.going), appending
