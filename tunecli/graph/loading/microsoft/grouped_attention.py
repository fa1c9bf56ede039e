"""A decoder's rotary embedding and grouped-query attention."""

import math
from collections.abc import Sequence

import numpy as np

from tunecli.graph.loading.microsoft.attention import hidden, merge_heads, scores_of, split_heads
from tunecli.graph.loading.microsoft.rewrites import Writer, rewrites
from tunecli.graph.loading.shapes.data_dependent import elements
from tunecli.graph.nodes import TASK_DTYPES

_LOWEST = float(np.finfo(np.float32).min)


def _angles(w: Writer, positions: str, tables: Sequence[str], interleaved: int) -> list[str]:
    """The cosines and sines at `[batch, position]`, shaped for `_rotated`."""
    (batch, length), half = w.shape(positions, 2), w.shape(tables[0], 2)[1]
    picked = [w.emit("Gather", table, positions) for table in tables]
    if interleaved:
        return [w.reshape(rows, batch, 1, length, half, 1) for rows in picked]
    halves = [w.reshape(rows, batch, 1, length, half) for rows in picked]
    return [w.emit("Concat", rows, rows, axis=3) for rows in halves]


def _rotated(w: Writer, x: str, cos: str, sin: str) -> str:
    """`[batch, head, position, depth]`, with as much of its depth turned as the angles cover."""
    *stack, depth = w.shape(x, 4)
    interleaved = len(w.shape(cos)) == 5
    half = w.shape(cos)[3] // (1 if interleaved else 2)
    part, axis, size = w.cut(x, 3, 0, 2 * half) if 2 * half != depth else x, 3, half
    if interleaved:
        part, axis, size = w.reshape(part, *stack, half, 2), 4, 1
    first, second = w.cut(part, axis, 0, size), w.cut(part, axis, size, size)
    turned = w.emit("Concat", w.emit("Neg", second), first, axis=axis)
    y = w.add(w.emit("Mul", part, cos), w.emit("Mul", turned, sin))
    y = w.reshape(y, *stack, 2 * half) if interleaved else y
    if 2 * half == depth:
        return y
    return w.emit("Concat", y, w.cut(x, 3, 2 * half, depth - 2 * half), axis=3)


@rewrites("RotaryEmbedding")
def _rotary_embedding(
    w: Writer,
    x: str,
    positions: str,
    cos: str,
    sin: str,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> str:
    shape, turned = w.shape(x), 2 * w.shape(cos, 2)[1]
    w.require(scale == 1 and not is_packed_batching and rotary_embedding_dim in (0, turned))
    w.require(isinstance(turned, int) and turned and (num_heads or not rotary_embedding_dim))
    if len(shape) == 3:
        x = split_heads(w, x, num_heads if rotary_embedding_dim else shape[2] // turned)
    length = w.shape(x, 4)[2]
    if len(w.shape(positions)) < 2:
        positions = w.add(w.reshape(w.count(0, length), 1, length), w.reshape(positions, 1, 1))
    y = _rotated(w, x, *_angles(w, positions, (cos, sin), interleaved))
    return merge_heads(w, y) if len(shape) == 3 else y


def _heads(w: Writer, parts: Sequence[str], counts: Sequence[int]) -> list[str]:
    """The queries, keys and values. The first part holds all three if the others are left out."""
    if not parts[1]:
        depth = w.shape(parts[0])[2] // sum(counts)
        parts = [
            w.cut(parts[0], 2, sum(counts[:at]) * depth, count * depth)
            for at, count in enumerate(counts)
        ]
    return [split_heads(w, part, count) for part, count in zip(parts, counts, strict=True)]


def _placed(w: Writer, past: str, new: str, starts: str, room: int) -> str:
    """A cache of `room` positions: each sequence's past up to its start, its new ones, and zeros.

    `passes/cache.py` recognises this spelling.
    """
    batch, _, earlier, _ = w.shape(past, 4)
    padded = w.emit("Pad", past, w.integers([0] * 6 + [room - earlier, 0]))
    places = w.reshape(w.count(0, room), room, 1)
    is_past = w.emit("Less", places, w.reshape(starts, batch, 1, 1, 1))
    kept = w.emit("Where", is_past, padded, w.number(0, past))
    return w.emit("TensorScatter", kept, new, starts, axis=2) if w.shape(new)[2] != 0 else kept


def _repeated(w: Writer, x: str, heads: int) -> str:
    """Keys or values with a copy for each of the query heads that share them."""
    batch, key_heads, keys, depth = w.shape(x, 4)
    copies = w.integers([batch, key_heads, heads // key_heads, keys, depth])
    x = w.emit("Expand", w.reshape(x, batch, key_heads, 1, keys, depth), copies)
    return w.reshape(x, batch, heads, keys, depth)


def _visible(w: Writer, own: str, lasts: str, keys: int, causal: int, window: int) -> str:
    """Whether each query sees each key, given their places `[batch, query]` and `[batch, 1]`."""
    batch, length = w.shape(own, 2)
    places, own = w.count(0, keys), w.reshape(own, batch, 1, length, 1)
    # Padding at the end of a prompt sees no key beyond the last real one.
    visible = w.emit("LessOrEqual", places, w.reshape(lasts, batch, 1, 1, 1))
    if causal:
        visible = w.emit("And", visible, w.emit("LessOrEqual", places, own))
    if window >= 0:
        visible = w.emit("And", visible, w.emit("Greater", w.add(places, w.integers(window)), own))
    return visible


def _softmax_beside(w: Writer, scores: str, sinks: str) -> str:
    """Each head's sink takes its share of the weight, and has no value."""
    batch, heads, length, keys = w.shape(scores, 4)
    sinks = w.reshape(w.cast(sinks, w.dtype(scores)), 1, w.shape(sinks, 1)[0], 1, 1)
    column = w.emit("Expand", sinks, w.integers([batch, heads, length, 1]))
    return w.cut(w.emit("Softmax", w.emit("Concat", scores, column, axis=3)), 3, 0, keys)


def _softmax_or_zeros(w: Writer, scores: str, visible: str) -> str:
    """A query that sees no key gives zeros. With no `visible`, this must be fused."""
    weights = w.emit("Softmax", scores)
    if visible:
        is_empty = w.emit("Not", w.emit("ReduceMax", visible, w.integers([3])))
    else:
        # The attention task reads this guard as one for such rows alone, and keeps any other NaN.
        is_empty = w.emit("IsNaN", weights)
    return w.emit("Where", is_empty, w.number(0, weights), weights)


def _given_positions(w: Writer, given: str, length: int, total: int) -> str:
    """Every sequence of a first prompt counts on from the very first position given."""
    first = w.emit("Gather", w.reshape(given, math.prod(w.shape(given, 2))), w.integers(0))
    is_first_prompt = w.emit("Equal", w.integers(total), w.integers(length))
    return w.emit("Where", is_first_prompt, w.add(first, w.count(0, length)), given)


@rewrites("GroupQueryAttention")
def _group_query_attention(
    w: Writer,
    query: str,
    key: str = "",
    value: str = "",
    past_key: str = "",
    past_value: str = "",
    last_places: str = "",
    total_length: str = "",
    cos: str = "",
    sin: str = "",
    position_ids: str = "",
    attention_bias: str = "",
    sinks: str = "",
    key_scale: str = "",
    value_scale: str = "",
    query_norm: str = "",
    key_norm: str = "",
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    causal: int = 1,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    qk_norm_epsilon: float = 1e-6,
) -> list[str]:
    w.require(not qk_output and not sliding_window_cache and w.dtype(query) in TASK_DTYPES)
    w.require(k_quant_type == v_quant_type == "NONE" and not key_scale and not value_scale)
    w.require(last_places and total_length and (sin or not do_rotary))
    w.require(bool(key) == bool(value) and bool(past_key) == bool(past_value))
    w.require(kv_num_heads > 0 and num_heads % kv_num_heads == 0)
    w.require(bool(query_norm) == bool(key_norm) and (causal or local_window_size < 0))
    batch, length, _ = w.shape(query, 3)
    w.equal(math.prod(w.shape(last_places)), batch, "a length for each sequence")
    q, k, v = _heads(w, (query, key, value), (num_heads, kv_num_heads, kv_num_heads))
    # A layer that borrows another's cache has no new keys of its own.
    new, earlier = w.shape(k)[2], w.shape(past_key, 4)[2] if past_key else 0
    total = elements(w.emitter, w.node, w.reshape(total_length))[0]
    w.at_most(new, length, "as many new keys as queries, or none")
    w.at_most(total, earlier + new, "a total length of at most the past one and the new one")

    # A first prompt is padded at its end. Later, the new tokens are each sequence's last.
    lasts = w.reshape(w.cast(last_places, "int64"), batch, 1)
    first_query, first_key = (
        w.emit("Max", w.emit("Sub", lasts, w.integers(count - 1)), w.integers(0))
        for count in (length, new)
    )
    own = w.add(first_query, w.count(0, length))
    if query_norm:
        q = w.emit("RMSNormalization", q, query_norm, epsilon=qk_norm_epsilon)
        k = w.emit("RMSNormalization", k, key_norm, epsilon=qk_norm_epsilon)
    if do_rotary:
        positions = _given_positions(w, position_ids, length, total) if position_ids else own
        angles = _angles(w, positions, (cos, sin), rotary_interleaved)
        q = _rotated(w, q, *angles)
        if new != 0:
            k = _rotated(w, k, *(w.cut(x, 2, 0, new) if new != length else x for x in angles))
    if earlier != 0:
        # The cache either grows, or is a buffer of one size of which a part is in use.
        room, starts = w.emitter.block.assume.maximum(total, earlier), w.reshape(first_key, batch)
        k, v = _placed(w, past_key, k, starts, room), _placed(w, past_value, v, starts, room)
    presents = [k, v]
    if earlier != 0 and new != 0:
        # Writing the cache checks that no sequence is longer.
        k, v = (w.cut(present, 2, 0, total) for present in presents)

    # ONNX Runtime has two kernels, which differ on padding. In the one that it calls flash, a
    # window moves on past the last real token, and the lowest float32 in a bias hides a key.
    has_sinks = sinks or smooth_softmax == 1
    is_flash = w.dtype(query) == "float32" and not (softcap or has_sinks)
    keys, seen = w.shape(k)[2], own if is_flash else w.emit("Min", own, lasts)
    visible = _visible(w, seen, lasts, keys, causal, local_window_size)
    if attention_bias:
        w.equal(w.shape(attention_bias, 4)[3], total, "a bias for each key in use")
        pads = w.integers([0] * 7 + [keys - w.shape(attention_bias)[3]])
        attention_bias = w.emit("Pad", attention_bias, pads)
    if attention_bias and is_flash:
        is_lowest = w.emit("LessOrEqual", attention_bias, w.number(_LOWEST, attention_bias))
        visible = w.emit("And", visible, w.emit("Not", is_lowest))
    if attention_bias and softcap:
        is_infinite = w.emit("IsInf", attention_bias, detect_positive=0)
        visible = w.emit("And", visible, w.emit("Not", is_infinite))
    # Capped scores may be stored, and before their cap they may be beyond the range of float16.
    dtype = "float32" if softcap else w.dtype(query)
    k, v = (_repeated(w, w.cast(rows, dtype), num_heads) for rows in (k, v))
    scores = scores_of(w, w.cast(q, dtype), k, scale)
    if softcap:
        scores = w.scaled(w.emit("Tanh", w.scaled(scores, 1 / softcap)), softcap)
    scores = hidden(w, w.add(scores, attention_bias and w.cast(attention_bias, dtype)), visible)
    if has_sinks:
        weights = _softmax_beside(w, scores, sinks or w.number([0], scores))
    else:
        weights = _softmax_or_zeros(w, scores, visible if softcap else "")
    return [merge_heads(w, w.cast(w.emit("MatMul", weights, v), w.dtype(query))), *presents]
