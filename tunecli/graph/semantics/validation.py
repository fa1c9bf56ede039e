"""The faults in a node that ONNX's shape inference lets through."""

import math
from collections.abc import Callable, Sequence

from tunecli.graph.nodes import Graph, Node
from tunecli.graph.semantics.windows import window_axes
from tunecli.ops.task import Shape

_POSITIVE = ("strides", "dilations", "kernel_shape", "size", "p", "blocksize", "group")
_AUTO_PADS = ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def attribute_fault(node: Node) -> str | None:
    if node.domain:
        return None
    for name in node.attributes.keys() & _POSITIVE:
        value = node.attributes[name]
        if any(number <= 0 for number in (value if isinstance(value, tuple) else (value,))):
            return f"{name} must be positive"
    if node.attributes.get("auto_pad", "") not in _AUTO_PADS:
        return f"auto_pad cannot be {node.attributes['auto_pad']!r}"
    return None


def shape_fault(node: Node, graph: Graph) -> str | None:
    """What is wrong with the shapes of a static node."""
    if node.domain or node.op_type not in _CHECKS or not node.output:
        return None
    shapes = [graph.shape(name) if name else () for name in node.inputs]
    return _CHECKS[node.op_type](node, shapes, graph.shape(node.output))


def broadcasts_to(shape: Shape, whole: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(size in (1, full) for size, full in pairs)


def _reshape(_: Node, shapes: Sequence[Shape], output: Shape) -> str | None:
    spare = math.prod(shapes[0]) - math.prod(output)
    same = not spare or not isinstance(spare, int)
    return None if same else f"it cannot make {list(output)} of that"


def _convolution(node: Node, shapes: Sequence[Shape], output: Shape) -> str | None:
    (x, weight), groups = shapes[:2], node.attributes["group"]
    if not len(x) == len(weight) == len(output) >= 3 or weight[0] % groups:
        return "the weight does not suit the input's rank or the groups"
    channels = weight[1] * groups if node.is_a("Conv") else weight[0]
    if x[1] != channels:
        return f"the weight is for {channels} channels"
    if node.attributes.get("kernel_shape", weight[2:]) != weight[2:]:
        return "kernel_shape is not the weight's"
    if node.input(2) and shapes[2] != output[1:2]:
        return "the bias needs one value for each output channel"
    if node.is_a("Conv"):
        sizes = tuple(axis.output for axis in window_axes(node, x[2:], weight[2:]))
        if sizes != output[2:] or not all(sizes):
            return "the window is larger than the padded input"
    return None


def _gemm(node: Node, shapes: Sequence[Shape], output: Shape) -> str | None:
    inner = shapes[0][-2:][0] if node.attributes["transA"] else shapes[0][-1]
    if inner != shapes[1][bool(node.attributes["transB"])]:
        return "the inner sizes differ"
    return _parameters(node, shapes[1:], output)


def _parameters(_: Node, shapes: Sequence[Shape], output: Shape) -> str | None:
    fit = all(broadcasts_to(shape, output) for shape in shapes[1:])
    return None if fit else f"its parameters do not broadcast to {list(output)}"


def _scan_axis(_: Node, shapes: Sequence[Shape], output: Shape) -> str | None:
    return None if math.prod(shapes[1]) == 1 else "the axis must be one number"


def _transpose(_: Node, shapes: Sequence[Shape], output: Shape) -> str | None:
    return None if len(output) == len(shapes[0]) else "perm must name every axis"


def _reverse_sequence(node: Node, shapes: Sequence[Shape], output: Shape) -> str | None:
    batch, time = node.attributes["batch_axis"], node.attributes["time_axis"]
    fit = {batch, time} == {0, 1} and shapes[1] == output[batch : batch + 1]
    return None if fit else "it needs a batch axis, a time axis and a length for each sequence"


_CHECKS: dict[str, Callable[[Node, Sequence[Shape], Shape], str | None]] = {
    "Conv": _convolution,
    "ConvTranspose": _convolution,
    "CumProd": _scan_axis,
    "CumSum": _scan_axis,
    "Gemm": _gemm,
    "LayerNormalization": _parameters,
    "PRelu": _parameters,
    "RMSNormalization": _parameters,
    "Reshape": _reshape,
    "ReverseSequence": _reverse_sequence,
    "Transpose": _transpose,
}
