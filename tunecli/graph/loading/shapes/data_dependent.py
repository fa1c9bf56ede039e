"""Sizes that depend on the data: a run reads each into a new symbol, and goes on from there."""

from dataclasses import replace
from functools import lru_cache

from onnx import TensorProto

from tunecli.graph.loading.emitter import Emitter, reshape
from tunecli.graph.loading.shapes.arithmetic import is_size_arithmetic
from tunecli.graph.lowering.rules import DTYPES
from tunecli.graph.nodes import FUSED_DOMAIN, Node, TensorType
from tunecli.graph.semantics.protos import NEWEST_OPSET
from tunecli.ops.task import Shape
from tunecli.sizes import MOST_SIZE, Operation, Symbol, bounds, symbols_in, terms_of, typical

TYPICAL_LENGTH = 256
"""Of an axis that depends on the data, for want of anything better."""
TYPICAL_AMONG_SEVERAL = 4
_DEEPEST = 32
_MOST_OPERATIONS = 10
"""In one size. The time to find its bounds doubles with each."""


def elements(emitter: Emitter, like: Node, value: str, clipped: bool = False) -> list[int]:
    """A small integer value's elements as sizes. Only those that import cannot know are read.

    `clipped` is for a value that may say "to the end" with a number beyond any size.
    """
    table = emitter.graph.known(_as_table(emitter, like, value, clipped, _DEEPEST))
    assert table is not None
    return [size + 0 for size in table.ravel().tolist()]


def read_size(
    emitter: Emitter, like: Node, value: str, least: int, usual: int, name: str = ""
) -> int:
    """The one int64 in a value, as a symbol."""
    if (known := emitter.graph.known(value)) is not None:
        return known.item()
    if (key := ("read", value)) not in emitter.block.seen:
        symbol = emitter.new_symbol(name or like.name, least, MOST_SIZE, usual)
        set_symbol(emitter, like, symbol, value)
        emitter.block.seen[key] = symbol.size
    return emitter.block.seen[key]


def set_symbol(emitter: Emitter, like: Node, symbol: Symbol, value: str) -> None:
    node = Node("ReadSize", (value,), (), {}, like.name, 1, FUSED_DOMAIN, origins=like.op_types)
    emitter.block.nodes.append(replace(node, binds=(symbol,)))


def settled(emitter: Emitter, like: Node, size: int) -> int:
    """An axis that follows from numbers read, as one symbol, to keep later shapes simple."""
    symbols = symbols_in(size)
    if all(symbol.least >= 0 for symbol in symbols) or size == symbols[0].size:
        return size
    return _as_symbol(emitter, like, size)


def simply_shaped(emitter: Emitter, like: Node, value: str) -> str:
    """A value with a symbol for each axis whose formula has grown long, as by repeated slicing."""
    shape = emitter.graph.types[value].shape or ()
    if all(_operations(size) <= _MOST_OPERATIONS for size in shape):
        return value
    sizes = (
        _as_symbol(emitter, like, size) if _operations(size) > _MOST_OPERATIONS else size
        for size in shape
    )
    return respelt(emitter, like, value, tuple(sizes))


@lru_cache(maxsize=4096)
def _operations(size: int) -> int:
    """How many different ones there are at each level."""
    factors = {factor for _, factors in terms_of(size) for factor in factors}
    operations = (factor for factor in factors if isinstance(factor, Operation))
    return sum(1 + _operations(each.left) + _operations(each.right) for each in operations)


def _as_symbol(emitter: Emitter, like: Node, size: int) -> int:
    if (key := ("settled", size)) not in emitter.block.seen:
        most = min(max(bounds(size)[1], 1), MOST_SIZE)
        symbol = emitter.new_symbol(f"{like.name}:axis", 0, most, min(max(typical(size), 1), most))
        set_symbol(emitter, like, symbol, emitter.constant(size))
        emitter.block.seen[key] = symbol.size
    return emitter.block.seen[key]


def respelt(emitter: Emitter, like: Node, value: str, shape: Shape) -> str:
    """A view of a value under a shape that is known to equal its own when the model runs."""
    graph = emitter.graph
    if graph.shape(value) == shape:
        return value
    if (key := ("respelt", value, shape)) not in emitter.block.seen:
        axes = [at for at, size in enumerate(graph.shape(value)) if size != shape[at]]
        operands = ([0] * len(axes), [shape[at] for at in axes], axes, [1] * len(axes))
        output = graph.new_value(value, TensorType(shape, graph.types[value].dtype))
        inputs = (value, *map(emitter.constant, operands))
        node = Node("Slice", inputs, (output,), {}, like.name, NEWEST_OPSET, origins=like.op_types)
        emitter.block.nodes.append(node)
        emitter.block.seen[key] = output
    return emitter.block.seen[key]


def stretched(emitter: Emitter, like: Node, value: str, shape: Shape) -> str:
    """A value under a shape whose open axes are its own, or are broadcast from its 1."""
    graph = emitter.graph
    if graph.shape(value) == shape:
        return value
    if (key := ("stretched", value, shape)) not in emitter.block.seen:
        dtype, inputs = graph.types[value].dtype, (value, emitter.constant(shape))
        output = graph.new_value(value, TensorType(shape, dtype))
        node = Node("Expand", inputs, (output,), {}, like.name, NEWEST_OPSET, origins=like.op_types)
        if dtype in DTYPES:
            node = replace(node, op_type="Stretch", opset=1, domain=FUSED_DOMAIN)
        emitter.block.nodes.append(node)
        emitter.block.seen[key] = output
    return emitter.block.seen[key]


def _as_table(emitter: Emitter, like: Node, value: str, clipped: bool, depth: int) -> str:
    graph, node = emitter.graph, emitter.producer(value)
    if graph.known(value) is not None:
        return value
    # A shape is put together from known sizes and a few from the data. Keep the known ones.
    joins = node is not None and (graph.size(value) > 1 or node.is_a("Reshape", "Concat"))
    if node and joins and depth and is_size_arithmetic(node, graph):
        inputs = [
            name and _as_table(emitter, like, name, clipped, depth - 1) for name in node.inputs
        ]
        again = emitter.emit(node, node.op_type, *inputs, **node.attributes)
        if graph.known(again) is not None:
            return again
    count = graph.size(value)
    flat = reshape(emitter, like, emitter.emit(like, "Cast", value, to=TensorProto.INT64), count)
    if clipped:
        flat = emitter.emit(like, "Clip", flat, *map(emitter.constant, (-MOST_SIZE, MOST_SIZE)))
    usual = TYPICAL_LENGTH if count == 1 else TYPICAL_AMONG_SEVERAL
    sizes = []
    for at in range(count):
        # A later import finds a symbol's range by its name, so the name leaves out the numbering.
        name = f"{value.partition('~')[0]}[{at}]"
        element = emitter.emit(like, "Gather", flat, emitter.constant(at))
        sizes.append(read_size(emitter, like, element, -MOST_SIZE, usual, name))
    table = emitter.constant(sizes, graph.types[value].dtype)
    return reshape(emitter, like, table, *graph.shape(value))
