"""Turn convolutions and matrix products into fused nodes, which stand for tasks."""

import math
from dataclasses import replace

from tunecli.graph.nodes import TASK_DTYPES, Graph, Node
from tunecli.graph.passes.algebra import is_subnormal
from tunecli.graph.passes.editor import Editor, broadcast_shape, rewrite
from tunecli.graph.semantics.windows import window_axes
from tunecli.ops.conv import Conv
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.matmul import BatchMatmul, Matmul
from tunecli.ops.task import Array
from tunecli.sizes import at_most, symbols_in


def make_tasks(graph: Graph) -> None:
    rewrite(graph, _as_task)


def _as_task(editor: Editor, node: Node) -> str | None:
    if not node.is_a("Conv", "MatMul") or editor.dtype(node.output) not in TASK_DTYPES:
        return None
    return _convolution(editor, node) if node.is_a("Conv") else _product(editor, node)


def plain_convolution(editor: Editor, node: Node) -> Conv | None:
    """The float32 task of a node's sizes, with no epilogue, if there is one."""
    (batch, channels, *sizes), weight = editor.shape(node.inputs[0]), editor.shape(node.inputs[1])
    if symbols_in((channels, weight)):
        return None
    axes = window_axes(node, tuple(sizes), weight[2:])
    pads = (pad for axis in axes for pad in (axis.pad_before, axis.pad_after))
    if len(axes) > 3 or not all(at_most(0, pad) for pad in pads):
        return None
    return Conv(batch, axes, channels, weight[0], node.attributes["group"])


def _convolution(editor: Editor, node: Node) -> str | None:
    (x, weight), bias = node.inputs[:2], node.input(2)
    if weight not in editor.graph.constants or not (task := plain_convolution(editor, node)):
        return None
    # A kernel starts its sums from the bias, so they would be rounded at every step.
    apart = editor.exact and editor.dtype(x) == "float32"
    fused = bias in editor.graph.constants and not apart
    fused = fused and not is_subnormal(editor.graph.constants[bias])
    shape, axes = editor.shape(node.output), task.axes
    task = replace(task, epilogue=Epilogue(bias=fused), dtype=editor.dtype(x))
    if math.prod(task.kernel) > 1 and (editor.exact or _counts(editor.graph.constants[weight])):
        task = replace(task, exact=True)
    y = editor.emit_task(
        task, (x, weight, bias) if fused else (x, weight), shape, node.name, node.op_types
    )
    if bias and not fused:
        return editor.elementwise("Add", y, editor.reshape(bias, (shape[1], *(1,) * len(axes))))
    return y


def _counts(weight: Array) -> bool:
    """Whether it counts a mask's pixels, which a model may then subtract from a full count."""
    return bool(weight.size and weight.flat[0] == 1 and (weight == 1).all())


def _product(editor: Editor, node: Node) -> str:
    (a, b), constants = node.inputs, editor.graph.constants
    # A vector is a row on the left, and a column on the right.
    if len(editor.shape(a)) == 1:
        a = editor.reshape(a, (1, *editor.shape(a)))
    if len(editor.shape(b)) == 1:
        b = editor.reshape(b, (*editor.shape(b), 1))
    (*a_stack, m, k), (*b_stack, _, n) = editor.shape(a), editor.shape(b)

    cast = editor.producer(b, "Cast")
    narrow = editor.array(cast.inputs[0]) if cast and editor.dtype(b) == "float32" else None
    if cast and narrow is not None and (narrow.dtype.name, narrow.ndim) == ("bfloat16", 2):
        y = _with_weight(editor, node, a, cast.inputs[0])
    elif b in constants and math.prod(b_stack) == 1:
        y = _with_weight(editor, node, a, editor.reshape(b, (k, n)))
    elif a in constants and math.prod(a_stack) == 1 and n == 1:
        weight = editor.swap_last_axes(editor.reshape(a, (m, k)))
        y = _with_weight(editor, node, editor.reshape(b, (math.prod(b_stack), k)), weight)
    else:
        stack = broadcast_shape(a_stack, b_stack)
        task = BatchMatmul.dense(stack, m, k, n, editor.dtype(a))
        y = editor.emit_task(task, (a, b), (*stack, m, n), node.name, node.op_types)
    return editor.reshape(y, editor.shape(node.output))


def _with_weight(editor: Editor, node: Node, x: str, weight: str) -> str:
    (*rows, k), (_, n) = editor.shape(x), editor.shape(weight)
    dtype, storage = editor.dtype(x), editor.dtype(weight)
    task = Matmul(math.prod(rows), k, n, dtype=dtype, storage=storage if storage != dtype else "")
    return editor.emit_task(task, (x, weight), (*rows, n), node.name, node.op_types)
