"""The nodes of constants that NumPy computes exactly as ONNX defines them."""

from collections.abc import Callable

import numpy as np

from tunecli.graph.nodes import FUSED_DOMAIN, OPAQUE, Graph, Node
from tunecli.graph.semantics.shape_inference import misfit
from tunecli.graph.semantics.tensors import stored
from tunecli.ops.interpreter import divide
from tunecli.ops.task import Array

REARRANGING = ("Concat", "Expand", "Gather", "Reshape", "Slice", "Transpose")

# A result may be this many elements larger than its inputs: enough for a long causal mask.
_MOST_GROWTH = 1 << 25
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


def is_foldable(node: Node, graph: Graph) -> bool:
    """Whether a node's outputs are the same tensors in every run."""
    return (
        is_repeatable(node)
        and node.domain != FUSED_DOMAIN
        and all(name in graph.constants for name in node.reads)
        and all(graph.types[name].dtype != OPAQUE for name in node.outputs if name)
    )


def is_affordable(node: Node, graph: Graph, elements: int) -> bool:
    """Whether constants of this many elements may take the place of a node's inputs."""
    return elements <= _MOST_GROWTH + sum(stored(graph.constants[name]).size for name in node.reads)


def fold(node: Node, graph: Graph) -> list[Array] | None:
    """The node's output, or None if it is not one of the simple ones or would be too large."""
    if not is_foldable(node, graph) or not node.output or not graph.is_static(node):
        return None
    if node.is_a("NonZero"):
        return [np.array(np.nonzero(np.atleast_1d(graph.constants[node.inputs[0]])), np.int64)]
    if not all(isinstance(size, int) for size in graph.shape(node.output)):
        return None
    with np.errstate(all="ignore"):
        if (view := _view(node, graph)) is not None:
            return [view]
        if node.is_a(*_ELEMENTWISE) and _native(node, graph):
            return _elementwise(node, graph)
        if node.is_a(*REARRANGING, "Range") and is_affordable(node, graph, graph.size(node.output)):
            return [_copy(node, graph)]
    return None


def rearranged(node: Node, graph: Graph) -> Array:
    """The output of one of `REARRANGING`, whose data may be tables of sizes."""
    view = _view(node, graph)
    return _copy(node, graph) if view is None else view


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
        first = start if start >= 0 else max(start, -shape[axis])
        cuts[axis] = slice(first, end, 1 if steps is None else int(steps[at]))
    return tuple(cuts)


def permutation(node: Node, graph: Graph) -> tuple[int, ...]:
    rank = len(graph.shape(node.inputs[0]))
    return node.attributes.get("perm", tuple(reversed(range(rank))))


def _known(graph: Graph, value: str) -> Array:
    return graph.sizes[value] if value in graph.sizes else graph.constants[value]


def _view(node: Node, graph: Graph) -> Array | None:
    """The output of a node that needs no memory of its own."""
    if node.domain or not node.input(0):
        return None
    x = _known(graph, node.inputs[0])
    match node.op_type:
        case "Transpose":
            return x.transpose(permutation(node, graph))
        case "Slice":
            return np.asarray(x[slices(node, graph) or ()], x.dtype)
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


def _elementwise(node: Node, graph: Graph) -> list[Array] | None:
    operands = [stored(graph.constants[name]) for name in node.inputs]
    if not is_affordable(node, graph, np.broadcast(*operands).size):
        return None
    if node.is_a("Div") and operands[1].dtype.kind != "f" and not operands[1].all():
        return None  # It is for the run to report, if it gets there.
    result = np.asarray(_ELEMENTWISE[node.op_type](*operands))
    result = result.astype(graph.types[node.output].dtype, copy=False)
    return [np.broadcast_to(result, graph.shape(node.output))]


def _copy(node: Node, graph: Graph) -> Array:
    arrays = [_known(graph, name) for name in node.inputs]
    shape = graph.shape(node.output)
    if node.is_a("Concat"):
        return np.concatenate(arrays, node.attributes["axis"])
    if node.is_a("Reshape"):
        return arrays[0].reshape(shape)
    if node.is_a("Range"):
        start, _, step = arrays
        return (start + np.arange(shape[0]) * step).astype(start.dtype)
    try:
        return np.asarray(np.take(arrays[0], arrays[1], node.attributes["axis"]), arrays[0].dtype)
    except IndexError as error:
        raise misfit(node, graph, f"an index is out of range ({error})") from error
