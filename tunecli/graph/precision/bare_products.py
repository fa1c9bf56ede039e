"""Exact tasks for integer products: of two activations, or with a result wanted in int32."""

import math
from dataclasses import replace

import numpy as np

from tunecli.graph.nodes import Graph, Node, TensorType
from tunecli.graph.passes.editor import Editor, rewrite
from tunecli.graph.passes.tasks import plain_convolution
from tunecli.graph.precision.byte_products import centred, integer_product, quantised_product
from tunecli.graph.precision.integer_tasks import integer_formats
from tunecli.graph.precision.spelling import centred_weight, per_channel, shifted_bytes
from tunecli.ops.conv import Conv
from tunecli.ops.matmul import Matmul
from tunecli.ops.narrow import Formats, narrowed
from tunecli.ops.task import Array
from tunecli.schedules.registry import has_template
from tunecli.targets.target import Target

_LARGEST_EXACT_SUM = 1 << 24
"""In float32."""


def make_bare_tasks(graph: Graph, target: Target) -> None:
    def as_task(editor: Editor, node: Node) -> str | None:
        if node.is_a("QLinearMatMul"):
            return quantised_product(editor, node, target)
        if not node.is_a("ConvInteger", "MatMulInteger"):
            return None
        if (y := _by_weight(editor, node, target)) or node.is_a("ConvInteger"):
            return y
        return integer_product(editor, node, [node.input(at) for at in range(4)], target)

    if any(node.is_a("ConvInteger", "MatMulInteger", "QLinearMatMul") for node in graph.nodes):
        rewrite(graph, as_task)


def _by_weight(editor: Editor, node: Node, target: Target) -> str | None:
    x, x_zero, shape = node.inputs[0], node.input(2), editor.shape(node.output)
    weight = centred_weight(editor, node, node.inputs[1], node.input(3))
    if weight is None or (x_zero and editor.graph.size(x_zero) != 1):
        return None
    wide: Conv | Matmul | None = (
        plain_convolution(editor, node)
        if node.is_a("ConvInteger")
        else Matmul(math.prod(shape[:-1]), *weight.shape)
    )
    if wide is None:
        return None
    formats = integer_formats(wide, weight, Formats("int8", x="uint8", y="int32"), target)
    if formats is None or not has_template(narrowed(wide, formats), target):
        return _in_floats(editor, node, wide, weight)
    shift = 128 if editor.dtype(x) == "int8" else 0
    zero = editor.scalar(x_zero) if x_zero else 0
    if zero is None and isinstance(wide, Conv):
        # The kernel's own padding holds its constant zero point.
        x, wide = _padded(editor, x, editor.reshape(x_zero, ()), wide)
    x = shifted_bytes(editor, x, "uint8")
    task = narrowed(wide, formats)
    sums = editor.constant(task.weight_sums(weight.astype(formats.weight)), "int32")
    constants = editor.constant(weight, formats.weight), sums
    inputs = (x, *constants, editor.constant([(zero or 0) + shift], "int32"))
    y = editor.emit_task(task, inputs, shape, node.name, node.op_types)
    if zero is not None:
        return y
    excess = editor.elementwise("Mul", sums, editor.reshape(editor.cast(x_zero, "int32"), ()))
    return per_channel(editor, "Sub", y, excess, node)


def _padded(editor: Editor, x: str, value: str, conv: Conv) -> tuple[str, Conv]:
    """The input with the convolution's padding in it, and the convolution of that."""
    before, after = zip(*((axis.pad_before, axis.pad_after) for axis in conv.axes), strict=True)
    axes = tuple(
        replace(axis, size=axis.size + axis.pad_before + axis.pad_after, pad_before=0, pad_after=0)
        for axis in conv.axes
    )
    if axes == conv.axes:
        return x, conv
    kind = TensorType((*editor.shape(x)[:2], *(axis.size for axis in axes)), editor.dtype(x))
    pads = editor.sizes((0, 0, *before, 0, 0, *after))
    return editor.emit("Pad", (x, pads, value), kind), replace(conv, axes=axes)


def _in_floats(editor: Editor, node: Node, wide: Conv | Matmul, weight: Array) -> str | None:
    """Short sums, such as a depthwise convolution's, are exact in float32."""
    if 255 * np.abs(weight).max() * (wide.depth if isinstance(wide, Conv) else wide.k) > (
        _LARGEST_EXACT_SUM
    ):
        return None
    task = replace(wide, exact=True) if isinstance(wide, Conv) else wide
    zero = node.input(2) and editor.reshape(node.input(2), ())
    x = centred(editor, node.inputs[0], zero, "float32")
    inputs = x, editor.constant(weight, "float32")
    y = editor.emit_task(task, inputs, editor.shape(node.output), node.name, node.op_types)
    return editor.cast(y, "int32")
