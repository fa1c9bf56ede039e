"""If, Loop and Scan with their subgraphs imported."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from onnx import GraphProto, TensorProto

from tunecli.errors import ModelError
from tunecli.graph.loading.control.appending import Join, appended_positions, as_tensors
from tunecli.graph.loading.control.bodies import closed, is_tensor, obstacles
from tunecli.graph.loading.control.sequences import Sequences
from tunecli.graph.loading.control.unroll import Obstacles, Trip, repeat
from tunecli.graph.loading.emitter import Block, Emitter, reshape
from tunecli.graph.loading.inputs.axes import declared_axes
from tunecli.graph.loading.shapes.data_dependent import (
    TYPICAL_LENGTH,
    read_size,
    respelt,
    set_symbol,
)
from tunecli.graph.nodes import Node, TensorType
from tunecli.graph.semantics.protos import NEWEST_OPSET, describe, unrunnable
from tunecli.graph.semantics.shape_inference import misfit
from tunecli.sizes import MOST_SIZE, Symbol, bounds, substitute, symbols_in, typical


@dataclass(frozen=True)
class Subgraphs:
    """How the subgraphs of one node are read."""

    read: Callable[[GraphProto, Sequence[str]], list[str]]
    """Adds a subgraph's nodes, on these inputs, to the current block, and gives its outputs."""
    most_unrolled_nodes: int
    sequences: Sequences
    joins: Mapping[str, Join]
    """Of the graph that the node is in."""

    def most_unrolled(self, body: GraphProto) -> int:
        return max(self.most_unrolled_nodes, 0) // (len(body.node) + 1)


def import_control_flow(
    node: Node, emitter: Emitter, subgraphs: Subgraphs
) -> list[str] | Obstacles:
    """The node's outputs, or what sends it to the fallback as it is."""
    if node.is_a("Scan") and node.opset < 9:
        raise unrunnable(node, " as opset 8 has it")
    if not node.is_a("If", "Loop", "Scan"):
        return ()
    return {"If": _if, "Loop": _loop, "Scan": _scan}[node.op_type](node, emitter, subgraphs)


def _one_value(node: Node, emitter: Emitter, position: int) -> str:
    value = node.inputs[position]
    if emitter.graph.types[value].shape is not None:
        size = emitter.graph.size(value)
        if isinstance(size, int) and size != 1:
            raise ModelError(f"Input {position} of {describe(node)} is not one value.")
    return reshape(emitter, node, value)


def _if(node: Node, emitter: Emitter, subgraphs: Subgraphs) -> list[str] | Obstacles:
    graph, condition = emitter.graph, _one_value(node, emitter, 0)
    branches = [node.attributes[name] for name in ("then_branch", "else_branch")]
    if condition in graph.constants:
        return subgraphs.read(branches[not graph.constants[condition].item()], [])
    blocks, results = [emitter.block.inner() for _ in branches], []
    faults: dict[int, str] = {}
    for at, (block, branch) in enumerate(zip(blocks, branches, strict=True)):
        try:
            with emitter.inside(block):
                results.append(subgraphs.read(branch, []))
        except ModelError as error:
            # A branch for other shapes is no fault until it is taken.
            if faults:
                raise
            faults[at] = str(error)
    for at, fault in faults.items():
        reason = f"{describe(node)} must not take a branch in which {fault.partition('. ')[0]}"
        _only(node, emitter, condition, 1 - at, blocks[1 - at], reason)
        return results[0]
    if not len(results[0]) == len(results[1]) == len(node.outputs):
        raise ModelError(f"The branches of {describe(node)} do not each give all its outputs.")
    if not all(is_tensor(graph, value) for values in results for value in values):
        return ()
    forms = [[(len(graph.shape(one)), graph.types[one].dtype) for one in own] for own in results]
    if forms[0] == forms[1]:
        return join_branches(node, emitter, condition, blocks, results)
    if condition not in graph.sizes:
        return ()
    # This is how exporters write a squeeze. Its author expected the axis to be 1, unless that is
    # so only for the very smallest input.
    size = graph.sizes[condition].item()
    smallest = substitute(size, {symbol.name: 1 for symbol in symbols_in(size)})
    taken = int(smallest > typical(size))
    reason = f"{describe(node)} gives another rank for other sizes, which --dim must then fix"
    _only(node, emitter, condition, taken, blocks[taken], reason)
    return results[taken]


def _only(node: Node, emitter: Emitter, condition: str, at: int, block: Block, reason: str) -> None:
    """Take one branch, and check in each run that it is the right one."""
    number = emitter.emit(node, "Cast", condition, to=TensorProto.INT64)
    emitter.block.assume.equal(read_size(emitter, node, number, 0, 1 - at), 1 - at, reason)
    emitter.block.absorb(block)


def join_branches(
    node: Node, emitter: Emitter, condition: str, blocks: list[Block], results: list[list[str]]
) -> list[str] | Obstacles:
    """Add the If that runs one of two blocks, whose results have equal ranks and dtypes."""
    graph = emitter.graph
    inner = {symbol for block in blocks for one in block.nodes for symbol in one.binds}
    symbols: dict[tuple[int, int], Symbol] = {}

    def merged(sizes: tuple[int, int]) -> int:
        if sizes[0] == sizes[1] and inner.isdisjoint(symbols_in(sizes)):
            return sizes[0]
        if sizes not in symbols:
            least, most = zip(*map(bounds, sizes), strict=True)
            limits = max(min(least), 0), min(max(most), MOST_SIZE)
            symbols[sizes] = emitter.new_symbol(f"{node.name}:axis", *limits, max(typical(sizes)))
        return symbols[sizes].size

    shapes = [
        tuple(map(merged, zip(graph.shape(first), graph.shape(second), strict=True)))
        for first, second in zip(*results, strict=True)
    ]
    for at, block in enumerate(blocks):
        # Where a result's place is known from the start, the kernel that makes it can write there.
        late = {symbol for sizes, symbol in symbols.items() if inner & {*symbols_in(sizes[at])}}
        opening = block.inner()
        for sizes, symbol in symbols.items():
            with emitter.inside(block):
                size = emitter.constant(sizes[at])
            with emitter.inside(block if symbol in late else opening):
                set_symbol(emitter, node, symbol, size)
        block.nodes[:0] = opening.nodes
        with emitter.inside(block):
            results[at] = [
                value
                if late.isdisjoint(symbols_in(shape))
                else respelt(emitter, node, value, shape)
                for value, shape in zip(results[at], shapes, strict=True)
            ]
    bodies = closed(emitter, blocks, [], results)
    if found := obstacles(bodies):
        return found
    # What both branches assume holds outside them, where it may narrow the inputs.
    for one in bodies[0].conditions:
        claim = (one.left, one.relation, one.right)
        shared = any(claim == (two.left, two.relation, two.right) for two in bodies[1].conditions)
        if shared and inner.isdisjoint(symbols_in(claim)):
            emitter.block.assume.add(one)
    outputs = [
        graph.new_value(node.name, TensorType(shape, graph.types[value].dtype))
        for value, shape in zip(results[0], shapes, strict=True)
    ]
    emitter.block.nodes.append(
        Node(
            "If",
            (condition, *bodies[0].inputs),
            tuple(outputs),
            name=node.name,
            opset=NEWEST_OPSET,
            origins=node.op_types,
            binds=tuple(symbols.values()),
            bodies=tuple(bodies),
        )
    )
    return outputs


def _loop(node: Node, emitter: Emitter, subgraphs: Subgraphs) -> list[str] | Obstacles:
    body, carried, trips = node.attributes["body"], node.inputs[2:], MOST_SIZE
    if (len(body.input), len(body.output)) != (2 + len(carried), 1 + len(node.outputs)):
        raise ModelError(f"The body of {describe(node)} does not suit its inputs and outputs.")
    if node.input(0):
        limits = map(emitter.constant, (0, MOST_SIZE))
        count = emitter.emit(node, "Clip", _one_value(node, emitter, 0), *limits)
        trips = read_size(emitter, node, count, 0, TYPICAL_LENGTH)

    def step(number: int, values: Sequence[str]) -> Trip:
        # As in ONNX Runtime, the body can end a loop that was given no condition.
        going, *results = subgraphs.read(
            body, [emitter.constant(number), emitter.constant(True, "bool"), *values]
        )
        return Trip(results[: len(values)], results[len(values) :], going)

    start = Trip(carried, [], node.input(1) and _one_value(node, emitter, 1))
    sequences = subgraphs.sequences
    joins = appended_positions(node, subgraphs.joins, sequences)
    loop = as_tensors(node, emitter, sequences, joins, start, step) if joins else (start, step)
    made = repeat(emitter, node, trips, *loop, subgraphs.most_unrolled(body)) if loop else ()
    if not isinstance(made, Trip):
        return made
    outputs = [*made.carried, *made.rows]
    for at in joins:
        outputs[at] = emitter.graph.new_value(node.outputs[at], emitter.graph.types[carried[at]])
        sequences.joined[outputs[at]] = made.carried[at]
    return outputs


def carried_ranks(node: Node, emitter: Emitter, subgraphs: Subgraphs) -> dict[int, int]:
    """Of a Loop that falls back, the ranks that its trips keep. ONNX infers none of them."""
    graph, body, carried = emitter.graph, node.attributes["body"], node.inputs[2:]
    try:
        with emitter.inside(emitter.block.inner()):
            number = emitter.constant(emitter.new_symbol(node.name, 0, MOST_SIZE, 1).size)
            results = subgraphs.read(body, [number, emitter.constant(True, "bool"), *carried])[1:]
    except ModelError:
        return {}
    ranks = {}
    for at, (first, last) in enumerate(zip(carried, results, strict=False)):
        before, after = graph.types[first].shape, graph.types[last].shape
        declared = declared_axes(body.output[1 + at]) if after is None else after
        if before is not None and declared is not None:
            if len(before) != len(declared):
                return {}  # Later trips may pass the change on to any of the others.
            ranks[at] = len(before)
    return ranks


def _scan(node: Node, emitter: Emitter, subgraphs: Subgraphs) -> list[str] | Obstacles:
    def setting(name: str, at: int) -> int:
        values = node.attributes.get(f"scan_{name}", ())
        return values[at] if at < len(values) else 0

    graph, body = emitter.graph, node.attributes["body"]
    if not all(is_tensor(graph, name) for name in node.inputs):
        return ()
    if (len(body.input), len(body.output)) != (len(node.inputs), len(node.outputs)):
        raise ModelError(f"The body of {describe(node)} does not suit its inputs and outputs.")
    carried = len(node.inputs) - node.attributes["num_scan_inputs"]
    scanned = dict(enumerate(node.inputs[max(carried, 0) :]))
    lengths = [graph.shape(name)[setting("input_axes", at) :][:1] for at, name in scanned.items()]
    reason = f"{describe(node)} needs scanned inputs of one length"
    if (
        carried < 0
        or not lengths
        or () in lengths
        or not all(
            emitter.block.assume.equal(length[0], lengths[0][0], reason) for length in lengths
        )
    ):
        raise misfit(node, graph, "the scanned inputs must have one length")

    def step(number: int, values: Sequence[str]) -> Trip:
        items = []
        for at, name in scanned.items():
            index = lengths[0][0] - 1 - number if setting("input_directions", at) else number
            axis = setting("input_axes", at)
            items.append(emitter.emit(node, "Gather", name, emitter.constant(index), axis=axis))
        results = subgraphs.read(body, [*values, *items])
        return Trip(results[:carried], results[carried:])

    backwards = [at for at in range(len(node.outputs)) if setting("output_directions", at)]
    start = Trip(node.inputs[:carried], [])
    made = repeat(
        emitter, node, lengths[0][0], start, step, subgraphs.most_unrolled(body), backwards
    )
    if not isinstance(made, Trip):
        return made
    outputs = list(made.carried)
    for at, value in enumerate(made.rows):
        order = list(range(1, len(graph.shape(value))))
        order.insert(setting("output_axes", at) % (len(order) + 1), 0)
        outputs.append(emitter.emit(node, "Transpose", value, perm=tuple(order)))
    return outputs
