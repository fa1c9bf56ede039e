"""MatMulInteger and QLinearMatMul of two activations, as a batched matmul of bytes."""

from collections.abc import Sequence

import numpy as np

from tunecli.graph.nodes import Node, TensorType
from tunecli.graph.passes.editor import Editor
from tunecli.graph.passes.other_products import batch_product
from tunecli.graph.precision.spelling import shifted_bytes
from tunecli.ops.task import Shape
from tunecli.targets.target import Target


def integer_product(
    editor: Editor, node: Node, operands: Sequence[str], target: Target
) -> str | None:
    """The kernel takes off one zero point, for all of `a`. Any other goes by the sums along `k`."""
    a, b, a_zero, b_zero = operands
    if len(editor.shape(b)) < 2:
        return None
    left = _zero_point(editor, a, a_zero, "uint8", (1,))
    right = _zero_point(editor, b, b_zero, "int8", ())
    a, b = shifted_bytes(editor, a, "uint8"), shifted_bytes(editor, b, "int8")
    per_row = editor.graph.size(left) != 1
    common = editor.constant([0], "int32") if per_row else editor.reshape(left, (1,))
    if (y := batch_product(editor, node, (a, b, common), target)) is None:
        return None
    shape = editor.shape(y)
    if len(editor.shape(a)) == 1:
        a, y = (
            editor.reshape(a, (1, *editor.shape(a))),
            editor.reshape(y, (*shape[:-1], 1, shape[-1])),
        )
    if editor.scalar(right) != 0:
        rows = _sums(editor, centred(editor, a, common, "int32"), -1)
        y = editor.elementwise("Sub", y, editor.elementwise("Mul", rows, right))
    if per_row:
        columns = _sums(editor, centred(editor, b, right, "int32"), -2)
        y = editor.elementwise("Sub", y, editor.elementwise("Mul", columns, left))
    return editor.reshape(y, shape)


def quantised_product(editor: Editor, node: Node, target: Target) -> str | None:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = node.inputs
    if any(editor.graph.size(one) != 1 for one in (a_scale, b_scale, scale, zero)):
        return None
    if {editor.dtype(a), editor.dtype(b), editor.dtype(zero)} - {"int8", "uint8"}:
        return None
    if (y := integer_product(editor, node, (a, b, a_zero, b_zero), target)) is None:
        return None
    a_scale, b_scale, scale, zero = (
        editor.reshape(one, ()) for one in (a_scale, b_scale, scale, zero)
    )
    factor = editor.elementwise("Div", editor.elementwise("Mul", a_scale, b_scale), scale)
    y = editor.elementwise("Mul", editor.cast(y, "float32"), editor.cast(factor, "float32"))
    inputs = y, editor.constant(1, "float32"), zero
    return editor.emit("QuantizeLinear", inputs, editor.graph.types[node.output])


def _zero_point(editor: Editor, value: str, zero: str, dtype: str, after: Shape) -> str:
    """In int32, that of a value once it is shifted to `dtype`.

    `after` are the axes that follow the one along which a vector of zero points runs.
    """
    shift = editor.constant(np.iinfo(dtype).min - np.iinfo(editor.dtype(value)).min, "int32")
    if not zero:
        return shift
    if editor.graph.size(zero) == 1:
        zero = editor.reshape(zero, ())
    elif len(editor.shape(zero)) == 1:
        zero = editor.reshape(zero, (*editor.shape(zero), *after))
    return editor.elementwise("Add", editor.cast(zero, "int32"), shift)


def _sums(editor: Editor, value: str, axis: int) -> str:
    shape = list(editor.shape(value))
    shape[axis] = 1
    kind = TensorType(tuple(shape), "int32")
    return editor.emit("ReduceSum", (value, editor.constant([axis])), kind)


def centred(editor: Editor, value: str, zero: str, dtype: str) -> str:
    value = editor.cast(value, dtype)
    return editor.elementwise("Sub", value, editor.cast(zero, dtype)) if zero else value
