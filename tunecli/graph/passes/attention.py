"""Fuse attention into one task, which stores no matrix of scores."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from tunecli.graph.nodes import TASK_DTYPES, Graph, Node
from tunecli.graph.passes.algebra import scaling
from tunecli.graph.passes.attention_match import ABSORBING, Match, fill_of, match_attention
from tunecli.graph.passes.editor import Editor, rewrite
from tunecli.graph.semantics.tensors import stored
from tunecli.ops.attention import NEGLIGIBLE, Attention
from tunecli.ops.strided import dense_strides
from tunecli.ops.task import Shape
from tunecli.schedules.registry import has_template
from tunecli.sizes import symbols_in
from tunecli.targets.target import Target


def fuse_attention(graph: Graph, target: Target) -> None:
    rows = 0, 0, 1
    unusual = Attention(1, 1, 1, 1, 1, 1, 1.0, rows, rows, rows, cap=1.0, sinks=True)
    rewrite(graph, partial(_fused, any_softmax=has_template(unusual, target)))


def _fused(editor: Editor, node: Node, any_softmax: bool) -> str | None:
    match, dtype = match_attention(editor, node), editor.dtype(node.output)
    if match is None or dtype not in TASK_DTYPES or editor.dtype(match.product.output) != dtype:
        return None
    if not (any_softmax or match.has_plain_softmax):
        return None
    (q, k), v = match.product.inputs, node.inputs[1]
    *stack, queries, keys = editor.shape(match.product.output)
    result = editor.shape(node.output)
    # With two weights it is a pair of layers, whose kernels pack them.
    if {k, v} <= editor.graph.constants.keys() or math.prod(result[:-2]) != math.prod(stack):
        return None
    if symbols_in((editor.shape(q)[-1], result[-1])):
        return None
    (q, q_scale), (k, k_scale) = _unscaled(editor, q), _unscaled(editor, k)
    lead = _batch_and_heads(editor, match, q)
    sinks = match.sinks and _by_head(editor, match.sinks, lead)
    if sinks is None:
        return None
    q = _stacked(editor, q, tuple(stack), lead)
    k = _stacked(editor, _transposed(editor, k), tuple(stack), lead)
    v = _stacked(editor, v, result[:-2], lead)
    (shared_k, repeats), (shared_v, value_repeats) = _shared(editor, k), _shared(editor, v)
    k, v, repeats = (shared_k, shared_v, repeats) if repeats == value_repeats else (k, v, 1)

    scale, cap, mask = _scale_and_mask(editor, match, lead, dtype)
    causal = _is_causal(editor, mask, queries, keys)
    inputs: tuple[str, ...] = (q, k, v, mask) if mask and not causal else (q, k, v)
    task = Attention(
        *(lead[0], lead[1], queries, keys, editor.shape(q)[-1], result[-1]),
        scale=float(np.float32(scale * q_scale * k_scale)),
        q_strides=dense_strides(editor.shape(q))[:3],
        k_strides=dense_strides(editor.shape(k))[:3],
        v_strides=dense_strides(editor.shape(v))[:3],
        causal=causal,
        heads_per_key=repeats,
        dtype=dtype,
        cap=float(np.float32(cap)),
        sinks=bool(sinks),
    )
    if len(inputs) == 4:
        shape = editor.shape(mask)
        strides = tuple(
            stride * (size != 1) for size, stride in zip(shape, dense_strides(shape), strict=True)
        )
        drops = any(step.node.is_a("Where") for step in match.steps)
        task = replace(
            task, mask_strides=strides, zero_masked_rows=match.guards_nan, mask_drops=drops
        )
    if sinks:
        inputs += (editor.cast(sinks, dtype),)
    origins = (*match.product.op_types, *(("Softmax",) * (not node.origins)), *node.op_types)
    y = editor.emit_task(task, inputs, (*lead, *result[-2:]), node.name, origins)
    if guard := match.zeroed_rows:
        rows = _stacked(editor, guard.inputs[0], editor.shape(guard.output)[:-2], lead)
        y = editor.elementwise("Where", rows, editor.constant(0, dtype), y)
    return editor.reshape(y, result)


def _unscaled(editor: Editor, value: str) -> tuple[str, float]:
    factor = 1.0
    while scaled := scaling(editor, editor.source(value)):
        if editor.shape(scaled[0]) != editor.shape(value):
            break
        value, factor = scaled[0], factor * scaled[1]
    return value, factor


def _batch_and_heads(editor: Editor, match: Match, q: str) -> Shape:
    """How to split the stack of matrices. Any split is right; the model's own needs no copies."""
    stack = editor.shape(match.product.output)[:-2]
    count = math.prod(stack)
    merged = editor.producer(q, "Reshape")
    source = merged.inputs[0] if merged else q
    shapes = [
        editor.shape(match.product.output),
        *(editor.shape(step.node.output) for step in match.steps),
    ]
    for shape in (*shapes, editor.shape(source)):
        if len(shape) >= 4 and math.prod(shape[:-2]) == count:
            if not symbols_in(shape[1:-2]):
                return shape[0], math.prod(shape[1:-2])
            if not symbols_in(shape[-3]):
                return math.prod(shape[:-3]), shape[-3]
    is_heads = editor.producer(source, "Transpose") and not symbols_in(count)
    return (1, count) if is_heads else (count, 1)


def _transposed(editor: Editor, value: str) -> str:
    """The value with its last axes swapped, under any reshape, where that may undo a Transpose."""
    shape = editor.shape(value)
    restack = editor.producer(value, "Reshape")
    if restack and editor.shape(restack.inputs[0])[-2:] == shape[-2:]:
        value = restack.inputs[0]
    return editor.reshape(editor.swap_last_axes(value), (*shape[:-2], shape[-1], shape[-2]))


def _stacked(editor: Editor, value: str, stack: Shape, lead: Shape) -> str:
    """Matrices that broadcast to `stack`, as a stack of `lead`."""
    matrix = (1, 1, *editor.shape(value))[-2:]
    return editor.reshape(editor.expand(value, (*stack, *matrix)), (*lead, *matrix))


def _shared(editor: Editor, value: str) -> tuple[str, int]:
    """Keys or values before their heads were repeated, and how many times each one was."""
    batch, heads, *matrix = editor.shape(value)
    merge = editor.producer(value, "Reshape")
    repeat = editor.producer(merge.inputs[0] if merge else value, "Expand")
    if repeat is None:
        return value, 1
    before, after = editor.shape(repeat.inputs[0]), editor.shape(repeat.output)
    if (
        len(after) < 3
        or before != (*after[:-3], 1, *matrix)
        or heads % after[-3] != 0
        or list(after[-2:]) != matrix
    ):
        return value, 1
    return editor.reshape(repeat.inputs[0], (batch, heads // after[-3], *matrix)), after[-3]


def _by_head(editor: Editor, column: str, lead: Shape) -> str | None:
    """A column of scores as one number for each head, or None if it varies in other ways."""
    compact = _as_mask(editor, column, editor.shape(column)[:-2], lead)
    if editor.shape(compact)[::2] != (1, 1):
        return None
    return editor.reshape(editor.expand(compact, (1, lead[1], 1, 1)), lead[1:])


def _scale_and_mask(
    editor: Editor, match: Match, lead: Shape, dtype: str
) -> tuple[float, float, str]:
    """The steps as a factor, a cap or 0, and a term of four axes that is empty if there is none."""
    scale, before_cap, mask = 1.0, None, ""
    for step in match.steps:
        node = step.node
        stack = editor.shape(node.output)[:-2]
        if scaled := scaling(editor, node):
            scale *= scaled[1]
            if mask:
                mask = editor.elementwise(
                    "Mul", mask, editor.constant(scaled[1], editor.dtype(mask))
                )
        elif node.is_a("Tanh"):
            before_cap, scale = scale, 1.0
        elif node.is_a("Add"):
            (term,) = (name for name in node.inputs if name != step.scores)
            term = editor.cast(_as_mask(editor, term, stack, lead), "float32")
            mask = editor.elementwise("Add", mask, term) if mask else term
        elif node.is_a("Where"):
            fill = editor.constant(min(fill_of(editor, step) or 0, ABSORBING), "float32")
            kept = mask or editor.constant(0, "float32")
            branches = (kept, fill) if node.inputs[1] == step.scores else (fill, kept)
            mask = editor.elementwise(
                "Where", _as_mask(editor, node.inputs[0], stack, lead), *branches
            )
    scale, cap = (scale, 0.0) if before_cap is None else (before_cap, scale)
    return scale, cap, mask and editor.cast(mask, dtype)


def _as_mask(editor: Editor, value: str, stack: Shape, lead: Shape) -> str:
    """A value that broadcasts against a stack of scores, with four axes and no more data."""
    if (array := editor.array(value)) is not None:
        value = editor.constant(stored(array), editor.dtype(value))
    elif expansion := editor.producer(value, "Expand"):
        value = expansion.inputs[0]
    shape = (1, 1, 1, 1, *editor.shape(value))
    if stack == lead or math.prod(shape[:-2]) == 1:
        return editor.reshape(value, shape[-4:])
    return _stacked(editor, value, stack, lead)


def _is_causal(editor: Editor, mask: str, queries: int, keys: int) -> bool:
    array = editor.array(mask)
    if array is None or array.shape[-2:] != (queries, keys) or keys < queries:
        return False
    visible = np.tri(queries, keys, keys - queries, dtype=bool)
    hidden = max(NEGLIGIBLE, float(np.finfo(array.dtype).min))
    array = stored(array)
    return bool(np.where(visible, array == 0, array <= hidden).all())
