"""Attention for many queries, in register tiles.

A block of queries lies across the lanes and the keys run down the rows, so the softmax needs no
sum across lanes and only the queries are transposed.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.attention import SUMMED_KEYS, Attention
from tunecli.schedules.cpu.attention.mask import PackedMask, query_block
from tunecli.schedules.cpu.attention.rows import KeyRows
from tunecli.schedules.cpu.attention.softmax import LOWEST, capped, share
from tunecli.schedules.cpu.blocks import Remembered, Split, fill, unravel, vector_steps
from tunecli.schedules.cpu.packing import panel_rows
from tunecli.schedules.cpu.tile import LINE_FLOATS, Tile, tile_shape
from tunecli.schedules.indexing import ceil_div, dot, round_up
from tunecli.schedules.template import Config
from tunecli.sizes import Size
from tunecli.targets.cpu.dots import dots_for
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.target import CpuTarget


@dataclass(frozen=True)
class Keys:
    first: Index
    count: Value


class Blocking:
    def __init__(self, task: Attention, config: Config, target: CpuTarget) -> None:
        self.scores, self.values = tile_shape(config["tile"]), tile_shape(config["value_tile"])
        self.dot = dots_for(task.precision, target)[0]
        vectors = ceil_div(task.queries, target.lanes)
        self.query_vectors = Split.at_most(vectors, self.scores.vectors)
        self.width = self.query_vectors.largest * target.lanes
        self.keys = round_up(round_up(task.keys, self.dot.group), self.scores.rows)
        self.key_block = SUMMED_KEYS
        if "key_tiles" in config:
            key_tiles = Split.at_most(self.keys // self.scores.rows, config["key_tiles"])
            self.key_block = max(key_tiles.largest, 1) * self.scores.rows
        self.value_width = self.values.vectors * target.lanes
        self.value_pitch = round_up(task.value_depth, self.value_width)
        self.unroll: int = config["unroll"]


class AttentionNest(ABC):
    """A thread's scratch and the steps that work on it, but for those that a precision decides."""

    def __init__(self, k: CpuKernel, task: Attention, rows: KeyRows, blocking: Blocking) -> None:
        self.k, self.task, self.rows, self.blocking = k, task, rows, blocking
        self.lanes, width = k.target.lanes, blocking.width
        self.overhung = width + blocking.values.rows
        """The last value tile may hang over the block's queries. What it sums there is not used."""
        self.queries = k.thread_scratch(panel_rows(k, task.key_depth) * width)
        self.sums = k.thread_scratch(self.overhung * blocking.value_pitch)
        self.largest, self.total = k.thread_scratch(width), k.thread_scratch(width)
        self.mask = PackedMask(k, task, blocking.query_vectors, blocking.keys)
        self._by_key: list[tuple[Pointer, Size, int]] = []
        self._by_query: list[tuple[Pointer, Size, int]] = []
        """What to prefetch along with each key and each query: its first row, pitch and length."""

    @abstractmethod
    def pack_head(self, image: Index, key_head: Index) -> None:
        """Gather a head's keys and values, which lie a whole model width apart."""

    @abstractmethod
    def pack_queries(self, source: Pointer, pitch: Size, queries: Value) -> None: ...

    @abstractmethod
    def products(self, key: Value, vectors: int) -> list[list[Value]]:
        """The scaled products of a tile of keys with the block's queries."""

    @abstractmethod
    def attend(self, first_query: Index, queries: Value, keys: Value) -> None:
        """Leave the block's weighted values in `sums`, and its total weights in `total`."""

    def emit(self) -> None:
        k, task, blocking = self.k, self.task, self.blocking
        blocks, packed = blocking.query_vectors, Remembered(k)
        sizes = (task.batch, task.heads, blocks.parts)
        with k.parallel(math.prod(sizes)) as item:
            image, head, block = unravel(item, sizes)
            key_head = head // task.heads_per_key
            with packed.unless_holding(image * task.key_heads + key_head):
                self.pack_head(image, key_head)
            first, queries = query_block(k, task, blocks, block)
            self._begin_queries([image, head, first], queries)
            stop = self.mask.select(image, head, block)
            if task.causal:
                stop = k.minimum(stop, first + queries + (task.keys - task.queries))
            self._plan_prefetches(image, head, first)
            self.attend(first, queries, stop)
            self._write(self._y(image, head, first), head, queries)

    def _y(self, image: Index, head: Index, query: Index) -> Pointer:
        task = self.task
        row = (image * task.queries + query) * task.heads + head
        return self.k.operands["y"] + row * task.value_depth

    def _plan_prefetches(self, image: Index, head: Index, first_query: Index) -> None:
        """Of the next head, since a head's rows lie too far apart for the hardware to follow."""
        k, task = self.k, self.task
        last = k.compare("==", head, task.heads - 1)
        next_image, next_head = image + k.cast(last, "int64"), k.select(last, 0, head + 1)
        shared = next_image, next_head // task.heads_per_key, 0
        self._by_key = [
            (self.rows.at(name, *shared), self.rows.pitch(name), depth)
            for name, depth in (("k", task.key_depth), ("v", task.value_depth))
        ]
        q = k.operands["q"] + dot([next_image, next_head, first_query], task.q_strides)
        self._by_query = [
            (q, task.q_strides[2], task.key_depth),
            (self._y(image, head, first_query), task.heads * task.value_depth, task.value_depth),
        ]

    def _prefetch(self, operands: list[tuple[Pointer, Size, int]], first: Value, rows: int) -> None:
        with self.k.loop(first, first + rows) as row:
            for start, pitch, depth in operands:
                for column in range(0, depth, LINE_FLOATS):
                    self.k.prefetch(start + (row * pitch + column), level=2)

    def _begin_queries(self, position: list[Index], queries: Value) -> None:
        k, task, width = self.k, self.task, self.blocking.width
        source, pitch = k.operands["q"] + dot(position, task.q_strides), task.q_strides[2]
        self.pack_queries(source, pitch, queries)
        fill(k, self.largest, width, LOWEST)
        fill(k, self.total, width)
        with k.when(k.compare("==", task.keys, 0)):
            fill(k, self.sums, width * self.blocking.value_pitch)

    def score(self, scores: Pointer, first_query: Index, queries: Value, keys: Keys) -> None:
        """Store some keys' scores, and each query's largest so far."""
        vectors = (queries + (self.lanes - 1)) // self.lanes
        for present in self.k.cases(vectors, self.blocking.query_vectors.sizes):
            self._score(scores, first_query, present, keys)

    def _score(self, scores: Pointer, first_query: Index, vectors: int, keys: Keys) -> None:
        k, task, lanes, width = self.k, self.task, self.lanes, self.blocking.width
        with k.loop(0, keys.count, self.blocking.scores.rows) as start:
            key = start + keys.first
            with k.when(k.compare("==", first_query, 0)):
                self._prefetch(self._by_key, key, self.blocking.scores.rows)
            products = self.products(key, vectors)
            for vector, column in enumerate(range(0, vectors * lanes, lanes)):
                largest = k.load(self.largest + column, lanes)
                for row, score in enumerate(one[vector] for one in products):
                    score = self.mask.apply(capped(k, task, score), key + row, column)
                    if task.causal:
                        lead = k.cast(key - first_query - (task.keys - task.queries), "int32")
                        query = k.vector(range(column - row, column - row + lanes), "int32")
                        score = k.select(query >= lead, score, -math.inf)
                    largest = k.maximum(largest, score)
                    k.store(scores + ((start + row) * width + column), score)
                k.store(self.largest + column, largest)

    def value_tiles(self, queries: Value) -> Iterator[tuple[Value, Value, Tile]]:
        """Emits a `for` body for each tile of the sums, with its first query and channel."""
        k, blocking, rows = self.k, self.blocking, self.blocking.values.rows
        lower, pitch = ceil_div(rows, 2), blocking.value_pitch
        with k.loop(0, pitch, blocking.value_width) as column, k.loop(0, queries, rows) as query:
            self._prefetch(self._by_query, query, rows)
            for height in k.cases(k.select(queries - query > lower, rows, lower), (rows, lower)):
                yield query, column, Tile(k, height, blocking.values.vectors, blocking.dot)

    def _write(self, first_row: Pointer, head: Index, queries: Value) -> None:
        k, task = self.k, self.task
        with k.loop(0, queries, self.lanes) as column:
            largest, total = (
                k.load(own + column, self.lanes) for own in (self.largest, self.total)
            )
            k.store(self.total + column, share(k, task, head, largest, total))
        with k.loop(queries) as query:
            y = first_row + query * (task.heads * task.value_depth)
            sums, factor = self.sums + query * self.blocking.value_pitch, k.load(self.total + query)
            for start, mask in vector_steps(k, task.value_depth):
                k.store(y + start, k.load(sums + start, self.lanes) * factor, mask)
