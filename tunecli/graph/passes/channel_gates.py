"""Move a squeeze-and-excitation gate from a large map onto the weights of the layer after it.

`conv(x * gate, weight)` with a pointwise weight is `x @ (gate * weight)` for each image, which
saves a pass over the map.
"""

import math
from dataclasses import replace

from tunecli.graph.nodes import Graph, Node
from tunecli.graph.passes.algebra import either_order
from tunecli.graph.passes.editor import Editor, rewrite
from tunecli.graph.passes.epilogue_site import operands_by_name
from tunecli.ops.conv import Conv
from tunecli.ops.matmul import BatchMatmul
from tunecli.sizes import typical

_LEAST_PIXELS_FOR_A_COLUMN = 16
"""The gated weight is written and then packed, which pays only where the map is far larger."""


def fuse_channel_gates(graph: Graph) -> None:
    rewrite(graph, _gated_product)


def _gated_product(editor: Editor, node: Node) -> str | None:
    conv = node.task
    if type(conv) is not Conv or not conv.pointwise or editor.exact:
        return None
    pixels, depth, width = math.prod(conv.sizes), conv.in_channels, conv.out_channels
    product = editor.sole_producer(node.inputs[0], "Mul")
    if product is None or typical(pixels) < _LEAST_PIXELS_FOR_A_COLUMN * width:
        return None
    shapes = editor.shape(product.output), (conv.batch, depth, *(1,) * len(conv.axes))
    pairs = (pair for pair in either_order(product) if tuple(map(editor.shape, pair)) == shapes)
    if (found := next(pairs, None)) is None:
        return None

    def rows(image: str) -> str:
        return editor.swap_last_axes(editor.reshape(image, (*editor.shape(image)[:2], pixels)))

    operands = operands_by_name(node)
    weight = editor.graph.constants[operands["weight"]].reshape(width, depth).T.copy()
    gate = editor.reshape(found[1], (conv.batch, depth, 1))
    operands["a"] = rows(found[0])
    operands["b"] = editor.elementwise("Mul", gate, editor.constant(weight, conv.dtype))
    if "residual" in operands:
        operands["residual"] = rows(operands["residual"])
    task = BatchMatmul.dense((conv.batch,), pixels, depth, width, conv.dtype)
    task = replace(task, epilogue=conv.epilogue)
    inputs = tuple(operands[operand.name] for operand in task.inputs)
    origins = (*product.op_types, *node.op_types)
    y = editor.emit_task(task, inputs, (conv.batch, pixels, width), node.name, origins)
    return editor.reshape(editor.swap_last_axes(y), editor.shape(node.output))
