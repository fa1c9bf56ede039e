"""A decoder's rotary embedding and grouped-query attention."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tunecli.graph.loading.control.if_loop_scan import join_branches
from tunecli.graph.loading.microsoft.attention import hidden, merge_heads, scores_of, split_heads
from tunecli.graph.loading.microsoft.rewrites import Writer, rewrites
from tunecli.graph.loading.shapes.data_dependent import elements


def _angles(w: Writer, positions: str, tables: Sequence[str], interleaved: int) -> list[str]:
    """The cosines and sines at `[batch, position]`, shaped for `_rotated`."""
    (batch, length), half = w.shape(positions, 2), w.shape(tables[0], 2)[1]
    rows = [w.reshape(w.emit("Gather", one, positions), batch, 1, length, half) for one in tables]
    if interleaved:
        return [w.reshape(one, batch, 1, length, half, 1) for one in rows]
    return [w.emit("Concat", one, one, axis=3) for one in rows]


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


@dataclass(frozen=True)
class _Grouped:
    """One GroupQueryAttention, which has two forms."""

    w: Writer
    new: tuple[str, str, str]
    """The queries, keys and values. The first holds all three if the others are left out."""
    past: tuple[str, ...]
    angles: Sequence[str]
    bias: str
    heads: int
    key_heads: int
    scale: float
    softcap: float
    window: int

    def appended(self, earlier: int) -> list[str]:
        """The outputs where every sequence fills the cache, which is what the passes fuse."""
        w, length = self.w, self.w.shape(self.new[0])[1]
        own = w.count(earlier, length)
        q, *fresh = self._heads()
        pairs = zip(self.past, fresh, strict=False)
        k, v = [w.emit("Concat", old, one, axis=2) for old, one in pairs] or fresh
        return [self._attend(q, k, v, w.reshape(own, length, 1)), k, v]

    def placed(self, starts: str, lasts: str, room: int) -> list[str]:
        """The outputs where each sequence has its own length. Both bounds are `[batch, 1]`."""
        w, (batch, length, _) = self.w, self.w.shape(self.new[0])
        own, places = w.add(starts, w.count(0, length)), w.count(0, room)
        q, *fresh = self._heads()
        earlier = w.shape(self.past[0])[2] if self.past else 0
        offsets = w.emit("Sub", places, starts)
        is_old = w.emit("Less", offsets, w.integers(0))
        is_used = w.emit("Less", offsets, w.integers(length))
        source = w.emit("Where", is_old, places, w.add(offsets, w.integers(earlier)))
        source = w.reshape(w.emit("Where", is_used, source, w.integers(0)), batch, room, 1)
        present = []
        for at, one in enumerate(fresh):
            joined = w.emit("Concat", self.past[at], one, axis=2) if self.past else one
            rows = w.emit("GatherND", w.transpose(joined, 0, 2, 1, 3), source, batch_dims=1)
            rows = w.emit("Where", w.reshape(is_used, batch, room, 1, 1), rows, w.number(0, rows))
            present.append(w.transpose(rows, 0, 2, 1, 3))
        # Padding at the end of a prompt sees what its last token does.
        seen = w.reshape(w.emit("Min", own, lasts), batch, 1, length, 1)
        return [self._attend(q, present[0], present[1], seen), *present]

    def _heads(self) -> list[str]:
        w, counts = self.w, (self.heads, self.key_heads, self.key_heads)
        parts = list(self.new)
        if not parts[1]:
            depth = w.shape(parts[0])[2] // sum(counts)
            starts = (sum(counts[:at]) for at in range(3))
            pairs = zip(starts, counts, strict=True)
            parts = [w.cut(self.new[0], 2, start * depth, count * depth) for start, count in pairs]
        q, k, v = (split_heads(w, *pair) for pair in zip(parts, counts, strict=True))
        if self.angles:
            q, k = (_rotated(w, one, *self.angles) for one in (q, k))
        return [q, k, v]

    def _attend(self, q: str, k: str, v: str, own: str) -> str:
        w, (batch, _, keys, _) = self.w, self.w.shape(k)

        def repeated(x: str) -> str:
            depth, count = w.shape(x)[3], self.heads // self.key_heads
            copies = w.integers([batch, self.key_heads, count, keys, depth])
            x = w.emit("Expand", w.reshape(x, batch, self.key_heads, 1, keys, depth), copies)
            return w.reshape(x, batch, self.heads, keys, depth)

        scores = scores_of(w, q, repeated(k), self.scale)
        if self.softcap:
            scores = w.scaled(w.emit("Tanh", w.scaled(scores, 1 / self.softcap)), self.softcap)
        places = w.count(0, keys)
        visible = w.emit("LessOrEqual", places, own)
        if self.window > 0:
            recent = w.emit("Greater", w.add(places, w.integers(self.window)), own)
            visible = w.emit("And", visible, recent)
        weights = w.emit("Softmax", hidden(w, w.add(scores, self.bias), visible))
        return merge_heads(w, w.emit("MatMul", weights, repeated(v)))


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
    w.require(causal and smooth_softmax < 1 and not qk_output and not sliding_window_cache)
    w.require(k_quant_type == v_quant_type == "NONE" and bool(past_key) == bool(past_value))
    w.require(last_places and total_length and bool(key) == bool(value) and (sin or not do_rotary))
    w.require(kv_num_heads > 0 and num_heads % kv_num_heads == 0 and local_window_size != 0)
    batch, length, _ = w.shape(query, 3)
    w.equal(math.prod(w.shape(last_places)), batch, "a length for each sequence")
    past = (past_key, past_value) if past_key else ()
    earlier = w.shape(past_key, 4)[2] if past else 0
    total = elements(w.emitter, w.node, w.reshape(total_length))[0]
    lasts = w.reshape(w.cast(last_places, "int64"), batch, 1)
    # A first prompt is padded at its end. Later, the new tokens are each sequence's last.
    starts = w.emit("Max", w.emit("Sub", lasts, w.integers(length - 1)), w.integers(0))
    # These are the same in every layer, so they are kept out of the branches.
    positions = w.add(starts, w.count(0, length))
    if position_ids:
        positions = _given_positions(w, position_ids, length, total)
    angles = _angles(w, positions, (cos, sin), rotary_interleaved) if do_rotary else []
    attention = _Grouped(
        w,
        (query, key, value),
        past,
        angles,
        attention_bias,
        num_heads,
        kv_num_heads,
        scale,
        softcap,
        local_window_size,
    )
    if isinstance(earlier, int) and earlier and total != earlier + length:
        # The cache is a buffer of one size, of which a part is in use.
        room = w.emitter.block.assume.maximum(total, earlier)
        if attention_bias:
            w.equal(w.shape(attention_bias, 4)[3], total, "a bias for each key in use")
            pads = w.integers([0] * 7 + [room - w.shape(attention_bias)[3]])
            attention = replace(attention, bias=w.emit("Pad", attention_bias, pads))
        return attention.placed(starts, lasts, room)
    w.equal(total, earlier + length, "a total length that is the past one and the new one")
    is_full = w.emit(
        "Equal", w.emit("ReduceMin", lasts, keepdims=0), w.integers(earlier + length - 1)
    )
    blocks = [w.emitter.block.inner(), w.emitter.block.inner()]
    with w.emitter.inside(blocks[0]):
        appended = attention.appended(earlier)
    with w.emitter.inside(blocks[1]):
        placed = attention.placed(starts, lasts, earlier + length)
    results = join_branches(w.node, w.emitter, is_full, blocks, [appended, placed])
    w.require(isinstance(results, list))
    return list(results)
