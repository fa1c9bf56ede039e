"""Computing, at import, the nodes whose inputs are constants and tables of open sizes."""

import operator
from collections.abc import Callable
from functools import reduce

import numpy as np

from tunecli.graph.loading.emitter import Emitter
from tunecli.graph.loading.shapes.assumptions import Assumptions
from tunecli.graph.nodes import Graph, Node
from tunecli.graph.semantics.folding import REARRANGING, rearranged
from tunecli.graph.semantics.protos import describe
from tunecli.ops.task import Array
from tunecli.sizes import UndecidedError

MOST_SIZES = 64
_SIZE_DTYPES = ("int64", "int32", "bool")
LARGEST_EXACT_FLOAT = 1 << 24
_FINEST_FRACTION = 1 << 10
_DEEPEST_FRACTION = 12


def _divide(assume: Assumptions, a: int, b: int) -> int:
    """ONNX rounds towards zero."""
    if not assume.holds(0, b) or not assume.at_most(1, b, "an integer is divided by it"):
        raise UndecidedError
    return assume.maximum(a, 0) // b - assume.maximum(-a, 0) // b


def _modulo(assume: Assumptions, a: int, b: int) -> int:
    if not assume.holds(0, a) or not assume.holds(1, b):
        raise UndecidedError
    return a % b


_FUNCTIONS: dict[str, Callable[..., int]] = {
    "Abs": lambda assume, a: assume.maximum(a, -a),
    "Add": lambda _, a, b: a + b,
    "And": lambda _, a, b: a * b,
    "Div": _divide,
    "Equal": Assumptions.equals,
    "Greater": lambda assume, a, b: assume.less(b, a),
    "GreaterOrEqual": lambda assume, a, b: 1 - assume.less(a, b),
    "Less": Assumptions.less,
    "LessOrEqual": lambda assume, a, b: 1 - assume.less(b, a),
    "Max": lambda assume, *terms: reduce(assume.maximum, terms),
    "Min": lambda assume, *terms: reduce(assume.minimum, terms),
    "Mod": _modulo,
    "Mul": lambda _, a, b: a * b,
    "Neg": lambda _, a: -a,
    "Not": lambda _, a: 1 - a,
    "Or": lambda _, a, b: a + b - a * b,
    "Relu": lambda assume, a: assume.maximum(a, 0),
    "Sub": lambda _, a, b: a - b,
    "Where": lambda _, chosen, a, b: b + chosen * (a - b),
}
_REDUCTIONS = {"ReduceMax": "Max", "ReduceMin": "Min", "ReduceProd": "Mul", "ReduceSum": "Add"}


def holds_sizes(graph: Graph, value: str) -> bool:
    """Whether a value has the type and the few elements of a table of sizes."""
    return graph.types[value].dtype in _SIZE_DTYPES and _is_small(graph, value)


def is_size_arithmetic(node: Node, graph: Graph) -> bool:
    return (
        node.is_a(*_FUNCTIONS, *_REDUCTIONS, *REARRANGING, "Cast", "Clip")
        and len(node.outputs) == 1
        and all(holds_sizes(graph, name) for name in (*node.reads, node.output))
    )


def fold_sizes(node: Node, emitter: Emitter) -> Array | None:
    """The output of a typed node, as an array of sizes, if it follows from the shapes alone."""
    graph = emitter.graph
    if node.is_a("Cast") and graph.types[node.inputs[0]].dtype in ("float32", "float64"):
        is_integer = holds_sizes(graph, node.output) and graph.types[node.output].dtype != "bool"
        return _truncated(node.inputs[0], emitter) if is_integer else None
    if any(graph.known(name) is None for name in node.reads) or not is_size_arithmetic(node, graph):
        return None
    try:
        return _computed(node, graph, emitter.block.assume)
    except UndecidedError:
        return None


def whole_numbers(value: str, emitter: Emitter) -> Array | None:
    """The sizes that a float value holds, if it was cast from sizes and is still whole."""
    found = _fraction(value, emitter, _DEEPEST_FRACTION)
    return found[0] if found is not None and found[1] == 1 else None


def _is_small(graph: Graph, value: str) -> bool:
    size = None if graph.types[value].shape is None else graph.size(value)
    return isinstance(size, int) and size <= MOST_SIZES


def _objects(array: Array | None) -> Array:
    assert array is not None
    return (array.astype(np.int64) if array.dtype == bool else array).astype(object)


def _each(function: Callable[..., int], *arrays: Array | int) -> Array:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _computed(node: Node, graph: Graph, assume: Assumptions) -> Array | None:
    if node.is_a(*REARRANGING):
        operands = node.inputs[1:] if node.is_a("Gather", "Slice") else ()
        if any(name in graph.sizes for name in operands):
            return None
        return _objects(rearranged(node, graph))
    x, *others = (_objects(graph.known(name)) for name in node.reads)
    if node.is_a("Cast"):
        to_flag = graph.types[node.output].dtype == "bool" != graph.types[node.inputs[0]].dtype
        return _each(lambda size: 1 - assume.equals(size, 0), x) if to_flag else x
    if node.is_a("Clip"):
        for name, pick in zip(node.inputs[1:], (assume.maximum, assume.minimum), strict=False):
            x = _each(pick, x, _objects(graph.known(name)).reshape(())) if name else x
        return x
    function = _FUNCTIONS[_REDUCTIONS.get(node.op_type, node.op_type)]
    if not node.is_a(*_REDUCTIONS):
        return _each(lambda *sizes: function(assume, *sizes), x, *others)
    if graph.size(node.output) != 1 or not x.size:
        return None
    total = reduce(lambda a, b: function(assume, a, b), x.flat)
    return np.full(graph.shape(node.output), total, object)


def _truncated(value: str, emitter: Emitter) -> Array | None:
    found = _fraction(value, emitter, _DEEPEST_FRACTION, rounded=True)
    if found is None:
        return None
    return _each(lambda size: _divide(emitter.block.assume, size, found[1]), found[0])


def _fraction(
    value: str, emitter: Emitter, depth: int, rounded: bool = False
) -> tuple[Array, int] | None:
    """A float value as sizes over one denominator. Exporters scale a height in floats.

    It must be exact, but for a last division that is then `rounded` to a whole number.
    """
    graph, node = emitter.graph, emitter.producer(value)
    if not depth or not _is_small(graph, value) or graph.types[value].dtype == "float16":
        return None
    if (array := graph.known(value)) is not None:
        return _exact_fraction(array)
    if node is None or node.domain:
        return None
    if node.is_a("Cast"):
        is_float = graph.types[value].dtype in ("float32", "float64")
        found = _fraction(node.inputs[0], emitter, depth - 1) if is_float else None
    elif node.is_a("Floor", "Ceil"):
        found = _fraction(node.inputs[0], emitter, depth - 1, rounded=True)
        sign = 1 if node.is_a("Floor") else -1
        found = found and (_each(lambda size, by: size * sign // by * sign, *found), 1)
    else:
        found = _combined(node, emitter, depth - 1, rounded)
    reason = f"{describe(node)} holds a size in a float"
    fits = found and all(
        emitter.block.assume.at_most(size, LARGEST_EXACT_FLOAT, reason) for size in found[0].flat
    )
    return found if fits else None


def _exact_fraction(array: Array) -> tuple[Array, int] | None:
    if array.dtype.kind != "f":
        return _objects(array), 1
    for power in range(_FINEST_FRACTION.bit_length()):
        scaled = array.astype(np.float64) * 2**power
        if (np.abs(scaled) <= LARGEST_EXACT_FLOAT).all() and (scaled == np.floor(scaled)).all():
            return _objects(np.asarray(scaled).astype(np.int64)), 2**power
    return None


def _combined(node: Node, emitter: Emitter, depth: int, rounded: bool) -> tuple[Array, int] | None:
    if not node.is_a("Add", "Sub", "Mul", "Div", "Concat", "Reshape"):
        return None
    data = node.inputs[:1] if node.is_a("Reshape") else node.inputs
    found = [one for name in data if (one := _fraction(name, emitter, depth))]
    if len(found) < len(data):
        return None
    (a, under_a), (b, under_b) = found[0], found[-1]
    if node.is_a("Reshape"):
        return a.reshape(emitter.graph.shape(node.output)), under_a
    if node.is_a("Mul"):
        return _each(operator.mul, a, b), under_a * under_b
    if node.is_a("Div"):
        by, *others = set(b.flat) or {0}
        if others or not isinstance(by, int) or by < 1 or (by.bit_count() > 1 and not rounded):
            return None
        return _each(lambda size, _: size * under_b, a, b), under_a * by
    common = max(under for _, under in found)
    parts = [np.asarray(sizes * (common // under), object) for sizes, under in found]
    if node.is_a("Concat"):
        return np.concatenate(parts, node.attributes["axis"]), common
    return _each(operator.add if node.is_a("Add") else operator.sub, *parts), common
