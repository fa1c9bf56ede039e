"""Computing, at import, the nodes that read only constants."""

import logging
from collections.abc import Callable

import numpy as np

from tunecli.graph.nodes import OPAQUE, Graph, Node, TensorType
from tunecli.graph.semantics.evaluate import evaluate
from tunecli.graph.semantics.shape_inference import misfit
from tunecli.graph.semantics.tensors import stored
from tunecli.ops.interpreter import divide
from tunecli.ops.task import Array

_log = logging.getLogger(__name__)

# A result may be this many elements larger than its inputs: enough for a long causal mask.
_MOST_GROWTH = 1 << 25
# The evaluator computes these an element at a time in Python, or would do a task's work slowly.
_SLOW = ("Conv", "ConvTranspose", "GridSample")
_MOST_SLOW_ELEMENTS = 1 << 14
# The evaluator pads or rounds these unlike the generated code and ONNX Runtime, and a node must
# not give another answer because its input is a constant.
_MISJUDGED = ("AveragePool", "LpPool", "MaxPool", "Resize")
_RANDOM = (
    "Bernoulli",
    "Dropout",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)


_ELEMENTWISE: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "And": np.logical_and,
    "Cast": lambda x: x,
    "Cos": np.cos,
    "Div": divide,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Reciprocal": np.reciprocal,
    "Sin": np.sin,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Where": np.where,
}


def is_repeatable(node: Node) -> bool:
    """Whether the same inputs are sure to give the same outputs. A subgraph may be random."""
    return not node.is_a(*_RANDOM, "If", "Loop", "Scan", "SequenceMap")


def fold(node: Node, graph: Graph) -> list[Array] | None:
    """The node's named outputs, or None if it is better left to run with the model."""
    if not is_repeatable(node) or not all(name in graph.constants for name in node.reads):
        return None
    kinds = [graph.types[name] for name in node.outputs if name]
    if node.is_a(*_MISJUDGED) or any(kind.dtype == OPAQUE for kind in kinds):
        return None
    with np.errstate(all="ignore"):
        if graph.is_static(node):
            if (view := _view(node, graph)) is not None:
                return [view]
            if node.is_a(*_ELEMENTWISE) and _native(node, graph):
                return _elementwise(node, graph)
            if not _affordable(node, graph, sum(graph.size(name) for name in node.outputs if name)):
                return None
            if node.is_a("Concat", "Gather", "Range", "Reshape"):
                return [_copy(node, graph)]
        elif not _affordable(node, graph, sum(graph.size(name) for name in node.reads)):
            return None
        return _by_reference(node, graph, kinds)


def slices(node: Node, graph: Graph) -> tuple[slice, ...] | None:
    """What a Slice node takes from each axis, if that is known before it runs."""
    if not all(name in graph.constants for name in node.inputs[1:] if name):
        return None
    shape = graph.shape(node.inputs[0])
    starts, ends, axes, steps = (graph.constants.get(node.input(at)) for at in range(1, 5))
    assert starts is not None and ends is not None
    cuts = [slice(None)] * len(shape)
    for at, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        axis = at if axes is None else int(axes[at])
        # Walking backwards from before the first element takes that element, unlike in Python.
        cuts[axis] = slice(max(start, -shape[axis]), end, 1 if steps is None else int(steps[at]))
    return tuple(cuts)


def permutation(node: Node, graph: Graph) -> tuple[int, ...]:
    rank = len(graph.shape(node.inputs[0]))
    return node.attributes.get("perm", tuple(reversed(range(rank))))


def _view(node: Node, graph: Graph) -> Array | None:
    """The output of a node that needs no memory of its own."""
    if node.domain or not node.input(0):
        return None
    x = graph.constants[node.inputs[0]]
    match node.op_type:
        case "Transpose":
            return x.transpose(permutation(node, graph))
        case "Slice":
            return np.asarray(x[slices(node, graph) or ()])
        case "Expand":
            return np.broadcast_to(x, graph.shape(node.output))
        case "ConstantOfShape":
            value = node.attributes.get("value", np.zeros(1, np.float32))
            if value.size != 1:
                raise misfit(node, graph, "its value must be one number")
            return np.broadcast_to(value.reshape(()), graph.shape(node.output))
        case "Reshape" if x.flags.c_contiguous:
            return x.reshape(graph.shape(node.output))
        case "Reshape" if stored(x).size == 1:
            return np.broadcast_to(stored(x).reshape(()), graph.shape(node.output))
    return None


def _native(node: Node, graph: Graph) -> bool:
    """Whether NumPy's own arithmetic is ONNX's, which it is not for the narrow floats."""
    names = (*node.reads, node.output)
    return all(np.dtype(graph.types[name].dtype).isbuiltin == 1 for name in names)


def _affordable(node: Node, graph: Graph, elements: int) -> bool:
    if node.is_a(*_SLOW):
        return elements <= _MOST_SLOW_ELEMENTS
    return elements <= _MOST_GROWTH + sum(stored(graph.constants[name]).size for name in node.reads)


def _elementwise(node: Node, graph: Graph) -> list[Array] | None:
    operands = [stored(graph.constants[name]) for name in node.inputs]
    if not _affordable(node, graph, np.broadcast(*operands).size):
        return None
    result = np.asarray(_ELEMENTWISE[node.op_type](*operands))
    result = result.astype(graph.types[node.output].dtype, copy=False)
    return [np.broadcast_to(result, graph.shape(node.output))]


def _copy(node: Node, graph: Graph) -> Array:
    arrays = [graph.constants[name] for name in node.inputs]
    shape = graph.shape(node.output)
    if node.is_a("Concat"):
        return np.concatenate(arrays, node.attributes["axis"])
    if node.is_a("Reshape"):
        return arrays[0].reshape(shape)
    if node.is_a("Range"):
        start, _, step = arrays
        return (start + np.arange(shape[0]) * step).astype(start.dtype)
    try:
        return np.asarray(np.take(arrays[0], arrays[1], node.attributes["axis"]))
    except IndexError as error:
        raise misfit(node, graph, f"an index is out of range ({error})") from error


def _by_reference(node: Node, graph: Graph, kinds: list[TensorType]) -> list[Array] | None:
    try:
        results = [np.asarray(result) for result in evaluate(node, graph)]
    except Exception as error:
        # The evaluator has gaps, and raises anything. The node still runs with the model.
        _log.debug("%s was not folded: %r", node.name, error)
        return None
    pairs = list(zip(results, kinds, strict=True))
    if any(kind.shape not in (None, result.shape) for result, kind in pairs):
        return None
    return [result.astype(kind.dtype, copy=False) for result, kind in pairs]
