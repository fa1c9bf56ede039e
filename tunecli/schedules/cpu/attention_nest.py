"""Attention for many queries, in register tiles.

A block of queries lies across the lanes and the keys run down the rows, so the softmax needs no
sum across lanes and only the queries are transposed. Keys are taken a block at a time, and what
has been summed so far is rescaled whenever a block raises a query's largest score.
"""

import math

from tunecli.ir.math import any_lane
from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.attention import DROPPING, Attention
from tunecli.schedules.cpu.attention_cache import KeyRows
from tunecli.schedules.cpu.attention_softmax import LOWEST, masked, share, weight
from tunecli.schedules.cpu.blocks import Remembered, Split, copy, fill, unravel, vector_steps
from tunecli.schedules.cpu.packing import pack_panel, panel_rows
from tunecli.schedules.cpu.tile import Tile, tile_shape
from tunecli.schedules.indexing import ceil_div, dot, round_up
from tunecli.schedules.template import Config
from tunecli.sizes import at_most, maximum
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.target import CpuTarget

_COUNTING = -1e10
"""Beside a key whose mask is above this, one at or below `DROPPING` gets no weight."""


class Blocking:
    def __init__(self, task: Attention, config: Config, target: CpuTarget) -> None:
        self.scores, self.values = tile_shape(config["tile"]), tile_shape(config["value_tile"])
        self.query_vectors = Split.at_most(
            ceil_div(task.queries, target.lanes), self.scores.vectors
        )
        self.width = self.query_vectors.largest * target.lanes
        self.keys = round_up(task.keys, self.scores.rows)
        key_tiles = Split.at_most(self.keys // self.scores.rows, config["key_tiles"])
        self.key_block = max(key_tiles.largest, 1) * self.scores.rows
        self.value_width = self.values.vectors * target.lanes
        self.value_pitch = round_up(task.value_depth, self.value_width)
        self.unroll: int = config["unroll"]


class AttentionNest:
    """A thread's scratch, and the steps that work on it."""

    def __init__(self, k: CpuKernel, task: Attention, rows: KeyRows, blocking: Blocking) -> None:
        self.k, self.task, self.rows, self.blocking = k, task, rows, blocking
        self.lanes, width = k.target.lanes, blocking.width
        # The last value tile may hang over the block's queries. What it sums there is not used.
        overhung = width + blocking.values.rows
        self.keys = k.thread_scratch(blocking.keys * task.key_depth)
        self.key_bias = k.thread_scratch(blocking.keys)
        self.values = k.thread_scratch(task.keys * blocking.value_pitch)
        self.queries = k.thread_scratch(panel_rows(k, task.key_depth) * width)
        self.scores = k.thread_scratch(blocking.key_block * width + overhung)
        self.sums = k.thread_scratch(overhung * blocking.value_pitch)
        self.largest, self.block_largest, self.total, self.rescale = (
            k.thread_scratch(overhung) for _ in range(4)
        )
        strides = task.mask_strides
        self.mask_by_key = strides is not None and (strides[2] == 0 or task.queries == 1)
        self.mask: Pointer | None = None
        if strides is not None and not self.mask_by_key:
            self.mask = k.thread_scratch(maximum(blocking.keys, panel_rows(k, task.keys)) * width)
        self.biased = self.mask_by_key or blocking.keys != task.keys

    def emit(self) -> None:
        k, task, blocking = self.k, self.task, self.blocking
        blocks, packed, biased = blocking.query_vectors, Remembered(k), Remembered(k)
        sizes, visible = (task.batch, task.heads, blocks.parts), k.variable(task.keys)
        with k.parallel(math.prod(sizes)) as item:
            image, head, block = unravel(item, sizes)
            key_head = head // task.heads_per_key
            with packed.unless_holding(image * task.key_heads + key_head):
                self.pack_head(image, key_head)
            with biased.unless_holding(dot([image, head], (task.mask_strides or (0, 0))[:2])):
                visible.set(self._pack_key_bias(image, head))
            first, vectors = blocks.begin(k, block) * self.lanes, blocks.size(k, block)
            queries = k.minimum(task.queries - first, vectors * self.lanes)
            self._begin_queries([image, head, first], queries)
            stop = k.minimum(visible.get(), self._pack_mask([image, head, first], queries))
            if task.causal:
                stop = k.minimum(stop, first + queries + (task.keys - task.queries))
            with k.loop(0, stop, blocking.key_block) as key:
                count = k.minimum(stop - key, blocking.key_block)
                for present in k.cases(vectors, blocks.sizes):
                    self._score(first, present, key, count)
                self._exponentiate(queries, count)
                self._add_values(queries, key, count)
            self._write(image * task.queries + first, head, queries)

    def pack_head(self, image: Index, key_head: Index) -> None:
        """Gather a head's keys and values, which lie a whole model width apart."""
        k, task, pitch = self.k, self.task, self.blocking.value_pitch
        with k.loop(task.keys) as key:
            source = self.rows.at("k", image, key_head, key)
            copy(k, self.keys + key * task.key_depth, source, task.key_depth)
            row = self.values + key * pitch
            copy(k, row, self.rows.at("v", image, key_head, key), task.value_depth)
            fill(k, row + task.value_depth, pitch - task.value_depth)
        with k.loop(task.keys, self.blocking.keys) as key:
            fill(k, self.keys + key * task.key_depth, task.key_depth)

    def _pack_key_bias(self, image: Index, head: Index) -> Index:
        """What is added to all scores of each key. Returns how many keys can have weight."""
        k, task = self.k, self.task
        fill(k, self.key_bias + task.keys, self.blocking.keys - task.keys, -math.inf)
        if task.mask_strides is None or not self.mask_by_key:
            fill(k, self.key_bias, task.keys)
            return task.keys
        visible, largest = k.variable(0), k.variable(LOWEST)
        with k.loop(task.keys) as key:
            bias = k.load(k.operands["mask"] + dot([image, head, 0, key], task.mask_strides))
            k.store(self.key_bias + key, bias)
            visible.set(k.select(bias <= DROPPING, visible.get(), key + 1))
            largest.set(k.maximum(largest.get(), bias))
        return k.select(largest.get() > _COUNTING, visible.get(), task.keys)

    def _pack_mask(self, position: list[Index], queries: Value) -> Index:
        """A block's part of a mask by query. Returns how many keys can have weight."""
        k, task, lanes, width = self.k, self.task, self.lanes, self.blocking.width
        if task.mask_strides is None or self.mask is None:
            return task.keys
        *leading, key_stride = task.mask_strides
        source = k.operands["mask"] + dot(position, leading)
        pack_panel(k, self.mask, width, source, (task.keys, queries), (key_stride, leading[2]))
        fill(k, self.mask + task.keys * width, (self.blocking.keys - task.keys) * width)
        visible = k.variable(0)
        with k.loop(0, queries, lanes) as column:
            largest = k.variable(k.vector([LOWEST] * lanes, "float32"))
            with k.loop(task.keys) as key:
                mask = k.load(self.mask + (key * width + column), lanes)
                seen = any_lane(k, ~(mask <= DROPPING))
                visible.set(k.maximum(visible.get(), k.select(seen, key + 1, 0)))
                largest.set(k.maximum(largest.get(), mask))
            visible.set(k.select(any_lane(k, largest.get() <= _COUNTING), task.keys, visible.get()))
        return visible.get()

    def _begin_queries(self, position: list[Index], queries: Value) -> None:
        k, task, width = self.k, self.task, self.blocking.width
        source, pitch = k.operands["q"] + dot(position, task.q_strides), task.q_strides[2]
        if self.rows.rotary_strides:
            (image, _, first), embedded = position, k.thread_scratch(width * task.key_depth)
            with k.loop(queries) as query:
                row = embedded + query * task.key_depth
                self.rows.embed(row, source + query * pitch, image, first + query)
            source, pitch = embedded, task.key_depth
        self.pack_queries(source, pitch, queries)
        fill(k, self.largest, width, LOWEST)
        fill(k, self.block_largest, width, LOWEST)
        fill(k, self.total, width)
        with k.when(k.compare("==", task.keys, 0)):
            fill(k, self.sums, width * self.blocking.value_pitch)

    def pack_queries(self, source: Pointer, pitch: int, queries: Value) -> None:
        shape, width = (self.task.key_depth, queries), self.blocking.width
        pack_panel(self.k, self.queries, width, source, shape, (1, pitch), self.task.scale)

    def products(self, key: Value, vectors: int) -> list[list[Value]]:
        """The scaled products of a tile of keys with the block's queries."""
        depth, blocking = self.task.key_depth, self.blocking
        tile = Tile(self.k, blocking.scores.rows, vectors)
        keys = [self.keys + (key + row) * depth for row in range(tile.rows)]
        tile.multiply(keys, self.queries, depth, right_step=blocking.width, unroll=blocking.unroll)
        return [[total.get() for total in row] for row in tile.sums]

    def _score(self, first_query: Index, vectors: int, first_key: Value, count: Value) -> None:
        """A key block's scores, and each query's largest so far."""
        k, task, lanes, width = self.k, self.task, self.lanes, self.blocking.width
        with k.loop(0, count, self.blocking.scores.rows) as start:
            key = first_key + start
            products = self.products(key, vectors)
            for vector, column in enumerate(range(0, vectors * lanes, lanes)):
                largest = k.load(self.block_largest + column, lanes)
                for row, score in enumerate(one[vector] for one in products):
                    if self.biased:
                        score = masked(k, task, score, k.load(self.key_bias + (key + row)))
                    if self.mask is not None:
                        mask = k.load(self.mask + ((key + row) * width + column), lanes)
                        score = masked(k, task, score, mask)
                    if task.causal:
                        lead = k.cast(key - first_query - (task.keys - task.queries), "int32")
                        query = k.vector(range(column - row, column - row + lanes), "int32")
                        score = k.select(query >= lead, score, -math.inf)
                    largest = k.maximum(largest, score)
                    k.store(self.scores + ((start + row) * width + column), score)
                k.store(self.block_largest + column, largest)

    def _exponentiate(self, queries: Value, count: Value) -> None:
        k, lanes = self.k, self.lanes
        with k.loop(0, queries, lanes) as column:
            largest = k.load(self.block_largest + column, lanes)
            total = self.weigh(self.scores + column, largest, count)
            rescale = weight(k, k.load(self.largest + column, lanes), largest)
            k.store(self.rescale + column, rescale)
            k.store(self.largest + column, largest)
            k.store(self.total + column, k.fma(k.load(self.total + column, lanes), rescale, total))

    def weigh(self, scores: Pointer, largest: Value, count: Value) -> Value:
        """Turn the scores of a vector of queries into weights, and return their totals."""
        k, rows = self.k, self.blocking.scores.rows
        total = k.variable(k.vector([0.0] * self.lanes, "float32"))
        with k.loop(0, count, rows) as key:
            for row in range(rows):
                at = scores + (key + row) * self.blocking.width
                weights = weight(k, k.load(at, self.lanes), largest)
                k.store(at, weights)
                total.set(total.get() + weights)
        return total.get()

    def _add_values(self, queries: Value, first_key: Value, count: Value) -> None:
        k, blocking = self.k, self.blocking
        rows, pitch = blocking.values.rows, blocking.value_pitch
        lower = ceil_div(rows, 2)
        with k.loop(0, pitch, blocking.value_width) as column, k.loop(0, queries, rows) as query:
            sums = self.sums + (query * pitch + column)
            for height in k.cases(k.select(queries - query > lower, rows, lower), (rows, lower)):
                tile = Tile(k, height, blocking.values.vectors)
                if not at_most(self.task.keys, blocking.key_block):
                    with k.when(first_key > 0):
                        tile.load(sums, pitch)
                        for row, vector in tile.cells():
                            total = tile.sums[row][vector]
                            total.set(total.get() * k.load(self.rescale + (query + row)))
                weights = [self.scores + (query + row) for row in range(height)]
                values = self.values + (first_key * pitch + column)
                tile.multiply(weights, values, count, left_step=blocking.width, right_step=pitch)
                tile.store(sums, pitch)

    def _write(self, first_row: Index, head: Index, queries: Value) -> None:
        k, task = self.k, self.task
        with k.loop(0, queries, self.lanes) as column:
            k.store(self.total + column, share(k, task, k.load(self.total + column, self.lanes)))
        with k.loop(queries) as query:
            y = k.operands["y"] + ((first_row + query) * task.heads + head) * task.value_depth
            sums, factor = self.sums + query * self.blocking.value_pitch, k.load(self.total + query)
            for start, mask in vector_steps(k, task.value_depth):
                k.store(y + start, k.load(sums + start, self.lanes) * factor, mask)
