"""Tasks for the products that are not of floats by constant weights, where the target has them."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tunecli.graph.nodes import Graph, Node
from tunecli.graph.passes.editor import Editor, broadcast_shape, rewrite
from tunecli.graph.passes.tasks import plain_convolution
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.matmul import BatchMatmul
from tunecli.ops.varying_conv import MOST_WEIGHTS, VaryingConv, weight_places
from tunecli.schedules.registry import has_template
from tunecli.sizes import bounds
from tunecli.targets.target import Target

_WIDE_DTYPES = ("float64", "int32", "int64")
_LEAST_SIDE = 8
"""Of the right operand. A generic kernel is faster than packing a smaller one."""
_MOST_PLANAR_CHANNELS = 4


def make_other_tasks(graph: Graph, target: Target) -> None:
    def as_task(editor: Editor, node: Node) -> str | None:
        if node.is_a("Conv") and editor.dtype(node.output) == "float32":
            return _varying_convolution(editor, node, target)
        if node.is_a("MatMul") and editor.dtype(node.output) in _WIDE_DTYPES:
            return batch_product(editor, node, node.inputs, target)
        return None

    rewrite(graph, as_task)


def batch_product(
    editor: Editor, node: Node, operands: Sequence[str], target: Target
) -> str | None:
    """A `BatchMatmul` of any dtype, in the shape of the node's output."""
    a, b, *others = operands
    sides = [bounds(size)[1] for size in editor.shape(b)[-2:]]
    if len(sides) < 2 or min(sides) < _LEAST_SIDE:
        return None
    *b_stack, k, n = editor.shape(b)
    # Against one matrix, all the rows of a stack share each packed panel.
    if not b_stack or len(editor.shape(a)) == 1:
        a = editor.reshape(a, (math.prod(editor.shape(a)[:-1]), k))
    *a_stack, m, _ = editor.shape(a)
    stack = broadcast_shape(a_stack, b_stack)
    task = BatchMatmul.dense(stack, m, k, n, editor.dtype(b))
    if not has_template(task, target):
        return None
    y = editor.emit_task(task, (a, b, *others), (*stack, m, n), node.name, node.op_types)
    return editor.reshape(y, editor.shape(node.output))


def _varying_convolution(editor: Editor, node: Node, target: Target) -> str | None:
    conv, (x, weight), bias = plain_convolution(editor, node), node.inputs[:2], node.input(2)
    if conv is None or editor.graph.size(weight) > MOST_WEIGHTS:
        return None
    planar = conv.groups == 1 and conv.in_channels <= _MOST_PLANAR_CHANNELS
    # A kernel starts its sums from the bias, so they would be rounded at every step.
    fused = [bias] if bias and not editor.exact else []
    epilogue = Epilogue(bias=bool(fused))
    task = VaryingConv(replace(conv, epilogue=epilogue, planar_input=planar, exact=editor.exact))
    if not has_template(task, target):
        return None
    rank = len(editor.shape(x))
    x = x if planar else editor.transpose(x, (0, *range(2, rank), 1))
    inputs = (x, weight, *fused, editor.constant(weight_places(conv), "float32"))
    y = editor.emit_task(task, inputs, conv.output_shape, node.name, node.op_types)
    y = editor.elementwise("Add", y, bias) if bias and not fused else y
    return editor.transpose(y, (0, rank - 1, *range(1, rank - 1)))
