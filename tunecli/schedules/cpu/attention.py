"""Attention as one kernel that never stores the score matrix.

A block of queries lies across the lanes and the keys run down the rows, so the softmax needs no
sum across lanes and only the queries are transposed. Keys are taken a block at a time, and what
has been summed so far is rescaled whenever a block raises a query's largest score.
"""

import math as constants

import numpy as np

from tunecli.ir import math
from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.attention import DROPPING, Attention
from tunecli.ops.task import Task
from tunecli.schedules.cpu.blocks import (
    Remembered,
    Split,
    copy,
    doublings,
    fill,
    unravel,
    vector_steps,
)
from tunecli.schedules.cpu.cost import Demand, spilled, step_cycles
from tunecli.schedules.cpu.panels import pack_panel, panel_cases
from tunecli.schedules.cpu.tile import Tile, tile_choices, tile_shape
from tunecli.schedules.indexing import ceil_div, dot, round_up
from tunecli.schedules.template import Config, Features, Knobs, Template
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.target import CpuTarget

_LOWEST = float(np.finfo(np.float32).min)
"""Where the largest score starts. From minus infinity, a masked score would give a NaN."""


class _Blocking:
    def __init__(self, task: Attention, config: Config, target: CpuTarget) -> None:
        self.scores, self.values = tile_shape(config["tile"]), tile_shape(config["value_tile"])
        self.width = self.scores.vectors * target.lanes
        self.query_blocks = ceil_div(task.queries, self.width)
        self.keys = round_up(task.keys, self.scores.rows)
        key_tiles = Split.at_most(self.keys // self.scores.rows, config["key_tiles"])
        self.key_block = key_tiles.largest * self.scores.rows
        self.value_width = self.values.vectors * target.lanes
        self.value_pitch = round_up(task.value_depth, self.value_width)


class FusedAttention(Template[Attention, CpuTarget]):
    """`tile` is keys by queries, `value_tile` queries by channels, `key_tiles` a key block."""

    name = "attention"

    def supports(self, task: Task, target: CpuTarget) -> bool:
        return isinstance(task, Attention) and task.dtype == "float32"

    def knobs(self, task: Attention, target: CpuTarget) -> Knobs:
        return {
            "tile": tile_choices(target, task.keys, task.queries),
            "value_tile": tile_choices(target, min(task.queries, 48), task.value_depth),
            "key_tiles": doublings(min(ceil_div(task.keys, 6), 128), 4),
            "unroll": (1, 2, 4),
        }

    def emit(self, k: CpuKernel, task: Attention, config: Config, target: CpuTarget) -> None:
        blocking = _Blocking(task, config, target)
        nest, scratch = _Nest(k, task, blocking, config["unroll"]), Remembered(k)
        sizes = (task.batch, task.heads, blocking.query_blocks)
        with k.parallel(constants.prod(sizes)) as item:
            image, head, block = unravel(item, sizes)
            with scratch.unless_holding(image * task.heads + head):
                nest.pack_head(image, head)
            first = block * blocking.width
            for queries in panel_cases(k, block, task.queries, blocking.width):
                nest.begin_queries([image, head, first], queries)
                stop = first + (queries + task.keys - task.queries) if task.causal else task.keys
                with k.loop(0, stop, blocking.key_block) as key:
                    count = k.minimum(stop - key, blocking.key_block)
                    nest.score(first, queries, key, count)
                    nest.exponentiate(queries, count)
                    nest.add_values(queries, key, count)
                nest.write(dot([image, first], [task.queries, 1]), head, queries)

    def features(self, task: Attention, config: Config, target: CpuTarget) -> Features:
        blocking, unroll = _Blocking(task, config, target), config["unroll"]
        scores, values = blocking.scores, blocking.values
        heads, share = task.batch * task.heads, 1 - task.causal * task.queries / task.keys / 2
        items = heads * blocking.query_blocks
        vectors = ceil_div(task.queries, target.lanes) / blocking.query_blocks
        score_tiles = share * blocking.keys / scores.rows
        key_blocks = max(share * ceil_div(blocking.keys, blocking.key_block), 1)
        full, last = divmod(task.queries, blocking.width)
        high = full * ceil_div(blocking.width, values.rows) + ceil_div(last, values.rows)
        value_tiles = high / blocking.query_blocks * blocking.value_pitch / blocking.value_width
        per_value_tile = share * task.keys * step_cycles(values.rows, values.vectors, 2)
        cycles = (
            score_tiles * (task.key_depth * step_cycles(scores.rows, vectors, unroll) + 30)
            + score_tiles * scores.rows * vectors * 9
            + value_tiles * (per_value_tile + key_blocks * 60)
            + vectors * (task.key_depth * 5 + key_blocks * 20)
        )
        head_bytes = 4 * blocking.keys * (task.key_depth + blocking.value_pitch)
        block_bytes = 4 * blocking.key_block * (blocking.width + blocking.value_width)
        rereads = value_tiles * share * head_bytes / 2 * spilled(block_bytes, target.l1_bytes)
        demand = Demand(
            cycles=items * cycles,
            multiplies=items * share * blocking.keys * vectors * target.lanes * task.key_depth
            + items * share * task.keys * value_tiles * values.rows * blocking.value_width,
            items=items,
            l2_bytes=items * (share * head_bytes + rereads),
            far_bytes=task.nbytes / 2 + items * head_bytes * spilled(head_bytes, target.l2_bytes),
            copied_bytes=heads * head_bytes,
            l1_footprint=block_bytes,
            l2_footprint=head_bytes,
            inner_steps=task.key_depth,
        )
        return demand.features(task.flops, target, scores, unroll, 0)


class _Nest:
    """A thread's scratch, and the steps that work on it."""

    def __init__(self, k: CpuKernel, task: Attention, blocking: _Blocking, unroll: int) -> None:
        self.k, self.task, self.blocking, self.unroll = k, task, blocking, unroll
        self.lanes, width = k.target.lanes, blocking.width
        # The last value tile may hang over the block's queries. What it sums there is not used.
        overhung = width + blocking.values.rows
        self.keys = k.thread_scratch(blocking.keys * task.key_depth)
        self.key_bias = k.thread_scratch(blocking.keys)
        self.values = k.thread_scratch(task.keys * blocking.value_pitch)
        self.queries = k.thread_scratch(task.key_depth * width)
        self.scores = k.thread_scratch(blocking.key_block * width + overhung)
        self.sums = k.thread_scratch(overhung * blocking.value_pitch)
        self.largest, self.block_largest, self.total, self.rescale = (
            k.thread_scratch(overhung) for _ in range(4)
        )
        strides = task.mask_strides
        self.mask_by_key = strides is not None and (strides[2] == 0 or task.queries == 1)
        self.mask: Pointer | None = None
        if strides is not None and not self.mask_by_key:
            self.mask = k.thread_scratch(blocking.keys * width)
            fill(k, self.mask + task.keys * width, (blocking.keys - task.keys) * width)
        padding = blocking.keys - task.keys
        fill(k, self.keys + task.keys * task.key_depth, padding * task.key_depth)
        fill(k, self.key_bias, task.keys)
        fill(k, self.key_bias + task.keys, padding, -constants.inf)
        self.biased = self.mask_by_key or padding > 0

    def pack_head(self, image: Index, head: Index) -> None:
        """Gather a head's keys and values, which lie a whole model width apart."""
        k, task = self.k, self.task
        shared = [image, head // task.heads_per_key]
        with k.loop(task.keys) as key:
            source = k.operands["k"] + dot([*shared, key], task.k_strides)
            copy(k, self.keys + key * task.key_depth, source, task.key_depth)
            source = k.operands["v"] + dot([*shared, key], task.v_strides)
            row = self.values + key * self.blocking.value_pitch
            copy(k, row, source, task.value_depth)
            fill(k, row + task.value_depth, self.blocking.value_pitch - task.value_depth)
            if task.mask_strides is not None and self.mask_by_key:
                mask = k.operands["mask"] + dot([image, head, 0, key], task.mask_strides)
                k.store(self.key_bias + key, k.load(mask))

    def begin_queries(self, position: list[Index], queries: int) -> None:
        k, task, width = self.k, self.task, self.blocking.width
        source = k.operands["q"] + dot(position, task.q_strides)
        shape, strides = (task.key_depth, queries), (1, task.q_strides[2])
        pack_panel(k, self.queries, width, source, shape, strides, task.scale)
        if task.mask_strides is not None and self.mask is not None:
            *leading, key_stride = task.mask_strides
            source = k.operands["mask"] + dot(position, leading)
            pack_panel(k, self.mask, width, source, (task.keys, queries), (key_stride, leading[2]))
        fill(k, self.largest, width, _LOWEST)
        fill(k, self.block_largest, width, _LOWEST)
        fill(k, self.total, width)

    def score(self, first_query: Index, queries: int, first_key: Value, count: Value) -> None:
        """A key block's scores, and each query's largest so far."""
        k, task, lanes, width = self.k, self.task, self.lanes, self.blocking.width
        rows = self.blocking.scores.rows
        with k.loop(0, count, rows) as start:
            key, tile = first_key + start, Tile(k, rows, ceil_div(queries, lanes))
            keys = [self.keys + (key + row) * task.key_depth for row in range(rows)]
            tile.multiply(keys, self.queries, task.key_depth, right_step=width, unroll=self.unroll)
            for vector in range(tile.vectors):
                column = vector * lanes
                largest = k.load(self.block_largest + column, lanes)
                for row in range(rows):
                    score = tile.sums[row][vector].get()
                    if self.biased:
                        score = self._masked(score, k.load(self.key_bias + (key + row)))
                    if self.mask is not None:
                        mask = k.load(self.mask + ((key + row) * width + column), lanes)
                        score = self._masked(score, mask)
                    if task.causal:
                        lead = k.cast(key - first_query - (task.keys - task.queries), "int32")
                        query = k.vector(range(column - row, column - row + lanes), "int32")
                        score = k.select(query >= lead, score, -constants.inf)
                    largest = k.maximum(largest, score)
                    k.store(self.scores + ((start + row) * width + column), score)
                k.store(self.block_largest + column, largest)

    def _masked(self, score: Value, mask: Value) -> Value:
        if self.task.mask_drops:
            return self.k.select(mask <= DROPPING, mask, score + mask)
        return score + mask

    def exponentiate(self, queries: int, count: Value) -> None:
        k, lanes = self.k, self.lanes
        columns = range(0, queries, lanes)
        largest = [k.load(self.block_largest + column, lanes) for column in columns]
        totals = [k.variable(k.vector([0.0] * lanes, "float32")) for _ in columns]
        with k.loop(count) as key:
            for column, top, total in zip(columns, largest, totals, strict=True):
                at = self.scores + (key * self.blocking.width + column)
                weight = math.exp(k, k.load(at, lanes) - top)
                k.store(at, weight)
                total.set(total.get() + weight)
        for column, top, total in zip(columns, largest, totals, strict=True):
            rescale = math.exp(k, k.load(self.largest + column, lanes) - top)
            k.store(self.rescale + column, rescale)
            k.store(self.largest + column, top)
            before = k.load(self.total + column, lanes)
            k.store(self.total + column, k.fma(before, rescale, total.get()))

    def add_values(self, queries: int, first_key: Value, count: Value) -> None:
        k, blocking = self.k, self.blocking
        rows, pitch = min(blocking.values.rows, queries), blocking.value_pitch
        with k.loop(0, pitch, blocking.value_width) as column, k.loop(0, queries, rows) as query:
            tile, sums = (
                Tile(k, rows, blocking.values.vectors),
                self.sums + (query * pitch + column),
            )
            if blocking.key_block < self.task.keys:
                with k.when(first_key > 0):
                    tile.load(sums, pitch)
                    for row, vector in tile.cells():
                        total = tile.sums[row][vector]
                        total.set(total.get() * k.load(self.rescale + (query + row)))
            weights = [self.scores + (query + row) for row in range(rows)]
            values = self.values + (first_key * pitch + column)
            tile.multiply(weights, values, count, left_step=blocking.width, right_step=pitch)
            tile.store(sums, pitch)

    def write(self, first_row: Index, head: Index, queries: int) -> None:
        k, task = self.k, self.task
        for column in range(0, queries, self.lanes):
            total = k.load(self.total + column, self.lanes)
            share = k.select(total.eq(0), 0.0, 1 / total) if task.zero_masked_rows else 1 / total
            k.store(self.total + column, share)
        with k.loop(queries) as query:
            y = k.operands["y"] + ((first_row + query) * task.heads + head) * task.value_depth
            sums, share = self.sums + query * self.blocking.value_pitch, k.load(self.total + query)
            for start, mask in vector_steps(k, task.value_depth):
                k.store(y + start, k.load(sums + start, self.lanes) * share, mask)
