"""MatMulInteger and QLinearMatMul of two activations, as a batched matmul of bytes."""

from collections.abc import Sequence

import numpy as np

from tunecli.graph.nodes import Node, TensorType
from tunecli.graph.passes.editor import Editor
from tunecli.graph.passes.other_products import batch_product
from tunecli.targets.target import Target


def integer_product(
    editor: Editor, node: Node, operands: Sequence[str], target: Target
) -> str | None:
    """The kernel takes off one zero point, for all of `a`. Any other goes by the sums along `k`."""
    a, b, a_zero, b_zero = operands
    if len(editor.shape(b)) < 2:
        return None
    left, right = _zero_point(editor, a, a_zero, "uint8"), _zero_point(editor, b, b_zero, "int8")
    a, b = shifted(editor, a, "uint8"), shifted(editor, b, "int8")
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
        y = editor.elementwise("Sub", y, editor.elementwise("Mul", rows, _along(editor, right, ())))
    if per_row:
        columns = _sums(editor, centred(editor, b, right, "int32"), -2)
        excess = editor.elementwise("Mul", columns, _along(editor, left, (1,)))
        y = editor.elementwise("Sub", y, excess)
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


def shifted(editor: Editor, value: str, dtype: str) -> str:
    """Bytes of the other signedness, moved by 128 into this one's range."""
    if editor.dtype(value) == dtype:
        return value
    top_bit = editor.constant(np.uint8(128).view(dtype), dtype)
    return editor.elementwise("BitwiseXor", editor.cast(value, dtype), top_bit)


def _zero_point(editor: Editor, value: str, zero: str, dtype: str) -> str:
    """In int32, that of a value once it is `shifted`."""
    shift = editor.constant(np.iinfo(dtype).min - np.iinfo(editor.dtype(value)).min, "int32")
    return editor.elementwise("Add", editor.cast(zero, "int32"), shift) if zero else shift


def _sums(editor: Editor, value: str, axis: int) -> str:
    shape = list(editor.shape(value))
    shape[axis] = 1
    kind = TensorType(tuple(shape), "int32")
    return editor.emit("ReduceSum", (value, editor.constant([axis])), kind)


def centred(editor: Editor, value: str, zero: str, dtype: str) -> str:
    value = editor.cast(value, dtype)
    return (
        editor.elementwise("Sub", value, editor.cast(_along(editor, zero, ()), dtype))
        if zero
        else value
    )


def _along(editor: Editor, zero: str, after: tuple[int, ...]) -> str:
    """`after` are the axes that follow the one along which a vector of zero points runs."""
    if editor.graph.size(zero) == 1:
        return editor.reshape(zero, ())
    return (
        editor.reshape(zero, (*editor.shape(zero), *after))
        if len(editor.shape(zero)) == 1
        else zero
    )
