"""ONNX's convolution attributes as the axes of a task."""

from tunecli.graph.nodes import Node
from tunecli.ops.conv import Axis
from tunecli.ops.task import Shape
from tunecli.sizes import maximum


def window_axes(node: Node, sizes: Shape, kernel: Shape) -> tuple[Axis, ...]:
    """The spatial axes of a Conv node, with `auto_pad` worked out."""
    rank, mode = len(sizes), node.attributes.get("auto_pad", "NOTSET")
    strides = node.attributes.get("strides", (1,) * rank)
    dilations = node.attributes.get("dilations", (1,) * rank)
    pads = node.attributes.get("pads", (0,) * 2 * rank)
    axes = []
    for at, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        before, after = pads[at], pads[rank + at]
        if mode.startswith("SAME"):
            covered = Axis(size, kernel[at], stride, dilation=dilations[at]).covered(
                -(-size // stride)
            )
            total = maximum(covered - size, 0)
            before = leading_pad(total, mode)
            after = total - before
        axes.append(Axis(size, kernel[at], stride, before, after, dilations[at]))
    return tuple(axes)


def leading_pad(total: int, auto_pad: str) -> int:
    """The part of an automatic padding that comes before the data."""
    return total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
