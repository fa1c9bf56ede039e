"""Matrix products whose weights a model gives in blocks, as tasks that suit the target."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from tunecli.graph.nodes import TASK_DTYPES, Graph, Node
from tunecli.graph.passes.editor import Editor, rewrite
from tunecli.graph.semantics.folding import permutation
from tunecli.ops.blockwise import BlockWeight, BlockwiseMatmul
from tunecli.schedules.registry import has_template
from tunecli.targets.products import rounding_pays
from tunecli.targets.target import Target

_CODES = {"int4": (4, 8), "uint4": (4, 0), "int8": (8, 128), "uint8": (8, 0)}
"""For each dtype of weights, its bits and what makes it unsigned."""


def make_blockwise_tasks(graph: Graph, target: Target) -> None:
    """Take in products with a dequantised weight, and fit all such tasks to the target."""

    def rule(editor: Editor, node: Node) -> str | None:
        task = node.task
        if isinstance(task, BlockwiseMatmul) and not has_template(task, target):
            return _in_float(editor, node, task)
        if isinstance(task, BlockwiseMatmul) and task.rounds_input:
            # A model only allows the rounding, so it is done where it saves time.
            if rounding_pays(task.bits, target):
                return None
            return editor.repeat(node, node.inputs, task=replace(task, rounds_input=False))
        return _from_dequantised(editor, node, target)

    rewrite(graph, rule)
    if target.computes_float16:
        rewrite(graph, _in_float16)


def _in_float16(editor: Editor, node: Node) -> str | None:
    """A product between casts takes them in, so that what follows it can be its epilogue."""
    if not node.is_a("Cast") or editor.dtype(node.output) != "float16":
        return None
    product = editor.source(node.inputs[0])
    if not product or type(product.task) is not BlockwiseMatmul or editor.uses(product.output) != 1:
        return None
    x, weight, scales, *zero_points = product.inputs
    widening, wide = editor.producer(x, "Cast"), editor.graph.constants[scales]
    if widening is None or editor.dtype(widening.inputs[0]) != "float16":
        return None
    with np.errstate(over="ignore"):
        if not np.array_equal(wide.astype(np.float16), wide):
            return None
    inputs = widening.inputs[0], weight, editor.constant(wide, "float16"), *zero_points
    task, shape = replace(product.task, dtype="float16"), editor.shape(node.output)
    return editor.emit_task(task, inputs, shape, product.name, product.op_types)


def _in_float(editor: Editor, node: Node, task: BlockwiseMatmul) -> str:
    named = zip(task.inputs[1:], node.inputs[1:], strict=True)
    weight = task.weight_of({one.name: editor.graph.constants[value] for one, value in named})
    inputs = node.inputs[0], editor.constant(weight.values("float32"), "float32")
    return editor.emit("MatMul", inputs, editor.graph.types[node.output])


def _from_dequantised(editor: Editor, node: Node, target: Target) -> str | None:
    if not node.is_a("MatMul") or editor.dtype(node.output) not in TASK_DTYPES:
        return None
    x, weight = node.inputs[0], _block_weight(editor, node.inputs[1])
    found = weight and weight.as_task(math.prod(editor.shape(x)[:-1]), rounds_input=False)
    if not found or not has_template(found[0], target):
        return None
    task, arrays = found
    inputs = editor.cast(x, "float32"), *(editor.constant(one, one.dtype.name) for one in arrays)
    origins = ("DequantizeLinear", *node.op_types)
    y = editor.emit_task(task, inputs, editor.shape(node.output), node.name, origins)
    return editor.cast(y, editor.dtype(node.output))


def _block_weight(editor: Editor, value: str) -> BlockWeight | None:
    """A constant matrix in blocks along its depth, or in 4 bits with a scale for each column."""
    turn = editor.producer(value, "Transpose")
    node = editor.producer(turn.inputs[0] if turn else value, "DequantizeLinear")
    if not node or not all(name in editor.graph.constants for name in node.reads):
        return None
    codes, scales, *given = (editor.graph.constants[name] for name in node.reads)
    if codes.ndim != 2 or not codes.size or codes.dtype.name not in _CODES:
        return None
    bits: Any
    bits, offset = _CODES[codes.dtype.name]
    zeros = given[0] if given else np.zeros_like(scales, np.uint8)
    axis, block = node.attributes.get("axis", 1) % 2, node.attributes.get("block_size", 0)
    if turn and permutation(turn, editor.graph)[0] == 1:
        codes, scales, zeros, axis = codes.T, scales.T, zeros.T, 1 - axis
    k, n = codes.shape
    if not block and bits == 4 and (scales.size == 1 or (axis, scales.shape) == (1, (n,))):
        scales, zeros = (np.broadcast_to(one.ravel(), (1, n)) for one in (scales, zeros))
        axis, block = 0, k
    if block < 1 or axis != 0 or not scales.shape == zeros.shape == (-(-k // block), n):
        return None
    codes, zeros = (one.astype(np.int16) + offset for one in (codes, zeros))
    return BlockWeight(codes.astype(np.uint8), scales, zeros.astype(np.uint8), bits, block)
