"""Multi-head attention, spelt as exporters spell it, which is what the passes fuse."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tunecli.graph.loading.emitter import stack
from tunecli.graph.loading.microsoft.rewrites import Writer, rewrites
from tunecli.graph.nodes import TASK_DTYPES

_FILTER = -10000.0


def split_heads(w: Writer, x: str, heads: int) -> str:
    """`[batch, position, head * depth]` as `[batch, head, position, depth]`."""
    batch, length, width = w.shape(x, 3)
    w.require(heads > 0 and isinstance(width, int))
    return w.transpose(w.reshape(x, batch, length, heads, width // heads), 0, 2, 1, 3)


def merge_heads(w: Writer, x: str) -> str:
    batch, heads, length, depth = w.shape(x, 4)
    return w.reshape(w.transpose(x, 0, 2, 1, 3), batch, length, heads * depth)


def scores_of(w: Writer, q: str, k: str, scale: float) -> str:
    """A scale of 0 stands for the usual one."""
    product = w.emit("MatMul", q, w.transpose(k, 0, 1, 3, 2))
    return w.scaled(product, scale or w.shape(q)[-1] ** -0.5)


def hidden(w: Writer, scores: str, visible: str) -> str:
    return w.emit("Where", visible, scores, w.number(-np.inf, scores))


def _padding(w: Writer, mask: str, batch: int, keys: int) -> str:
    """Whether each key is kept, from flags, or from each sequence's end and perhaps its start."""
    shape = w.shape(mask)
    w.require(1 <= len(shape) <= 3)
    if len(shape) > 1:
        flags = w.emit("Greater", mask, w.number(0, mask))
        return w.reshape(flags, shape[0], *[1] * (4 - len(shape)), *shape[1:])
    w.require(shape[0] in (batch, 2 * batch) or not isinstance(shape[0], int))
    what = "an end for each sequence, and perhaps a start"
    w.at_most(batch, shape[0], what)
    w.equal((shape[0] - batch) * (shape[0] - 2 * batch), 0, what)
    places, limits = w.count(0, keys), w.cast(mask, "int64")
    kept = w.emit("Less", places, w.reshape(w.cut(limits, 0, 0, batch), batch, 1, 1, 1))
    if shape[0] != batch:
        # An open length may leave the starts out, and they are then 0.
        limits = w.emit("Pad", limits, w.integers([0, batch]))
        starts = w.reshape(w.cut(limits, 0, batch, batch), batch, 1, 1, 1)
        kept = w.emit("And", kept, w.emit("GreaterOrEqual", places, starts))
    return kept


def _causal(w: Writer, earlier: int, queries: int, keys: int) -> str:
    """Whether each query sees each key. The last sees them all, however many there are."""
    own = w.reshape(w.count(earlier, queries), queries, 1)
    visible = w.emit("LessOrEqual", w.count(0, keys), own)
    if keys == earlier + queries:
        return visible
    return w.emit("Or", visible, w.emit("Equal", own, w.integers(earlier + queries - 1)))


def _attend(
    w: Writer,
    heads: Sequence[str],
    past: Sequence[str],
    mask: str,
    bias: str,
    *,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = _FILTER,
    **others: Any,
) -> list[str]:
    """The output, and the keys and values with the past ones before them."""
    w.require(others.keys() <= {"do_rotary", "past_present_share_buffer", "rotary_embedding_dim"})
    w.require(not any(others.values()))
    q, k, v = heads
    earlier = w.shape(past[0], 4)[2] if past else 0
    if past:
        k, v = w.emit("Concat", past[0], k, axis=2), w.emit("Concat", past[1], v, axis=2)
    (batch, _, queries, _), keys = w.shape(q), w.shape(k, 4)[2]
    scores = w.add(scores_of(w, q, k, scale), bias)
    visible = _causal(w, earlier, queries, keys) if unidirectional else ""
    if mask:
        w.require(w.dtype(scores) in TASK_DTYPES)
        lowest = float(np.finfo(w.dtype(scores)).min)
        fill = mask_filter_value if np.isinf(mask_filter_value) else max(mask_filter_value, lowest)
        terms = w.number(0, scores), w.number(fill, scores)
        term = w.emit("Where", _padding(w, mask, batch, keys), *terms)
        # A later key ranks with padding of the lowest value, so a row of only that attends to all.
        term = w.emit("Where", visible, term, w.number(lowest, scores)) if visible else term
        scores = w.add(scores, term)
    elif visible:
        scores = hidden(w, scores, visible)
    return [merge_heads(w, w.emit("MatMul", w.emit("Softmax", scores), v)), k, v]


def attend_packed(
    w: Writer,
    packed: str,
    mask: str,
    past: str,
    bias: str,
    *,
    num_heads: int = 0,
    qkv_hidden_sizes: tuple[int, ...] = (),
    **settings: Any,
) -> list[str]:
    """Self-attention over queries, keys and values that lie side by side."""
    widths = qkv_hidden_sizes or (w.shape(packed, 3)[2] // 3,) * 3
    w.require(len(widths) == 3)
    w.equal(sum(widths), w.shape(packed, 3)[2], "weights for queries, keys and values")
    parts = [w.cut(packed, 2, sum(widths[:at]), widths[at]) for at in range(3)]
    earlier = [w.emit("Gather", past, w.integers(at)) for at in range(2 if past else 0)]
    heads = [split_heads(w, part, num_heads) for part in parts]
    y, *present = _attend(w, heads, earlier, mask, bias, **settings)
    return [y, stack(w.emitter, w.node, present, 0)] if w.wants(1) else [y]


@rewrites("Attention")
def _attention(
    w: Writer,
    x: str,
    weights: str,
    bias: str = "",
    mask: str = "",
    past: str = "",
    attention_bias: str = "",
    **settings: Any,
) -> list[str]:
    packed = w.add(w.emit("MatMul", x, weights), bias)
    return attend_packed(w, packed, mask, past, attention_bias, **settings)


@rewrites("MultiHeadAttention")
def _multi_head_attention(
    w: Writer,
    query: str,
    key: str = "",
    value: str = "",
    bias: str = "",
    mask: str = "",
    attention_bias: str = "",
    past_key: str = "",
    past_value: str = "",
    *,
    num_heads: int,
    **settings: Any,
) -> list[str]:
    w.require(key and value and len(w.shape(query)) == 3 and bool(past_key) == bool(past_value))
    heads, start = [], 0
    for part in (query, key, value):
        # Keys and values that have their heads already come from a cache, with their bias in them.
        if len(w.shape(part)) == 3:
            width = w.shape(part)[2]
            part = split_heads(w, w.add(part, bias and w.cut(bias, 0, start, width)), num_heads)
            start += width
        heads.append(part)
    past = [past_key, past_value] if past_key else []
    return _attend(w, heads, past, mask, attention_bias, **settings)
