"""Attention in bfloat16, int16 and int8. Operands are rounded as they are packed.

All of a query's scores come before any weight, so weights are rounded against the largest of them,
and no config changes the answer.
"""

from functools import reduce
from operator import or_

from tunecli.ir.types import Type
from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.attention import LEAST_RANGE, Attention
from tunecli.schedules.cpu.attention.nest import AttentionNest, Blocking, Keys
from tunecli.schedules.cpu.attention.rows import KeyRows
from tunecli.schedules.cpu.attention.softmax import weight
from tunecli.schedules.cpu.blocks import edge_mask, fill, fold_each, vector_steps
from tunecli.schedules.cpu.packing import pack_panel
from tunecli.schedules.cpu.tile import Tile
from tunecli.schedules.indexing import ceil_div, round_up
from tunecli.schedules.narrow_epilogue import ROUNDER
from tunecli.sizes import Size
from tunecli.targets.cpu.kernel import CpuKernel

_UNSIGNED = 128
"""Added to int8 keys, since the left operand is unsigned."""
_ONES = {"bfloat16": 0x3F803F80, "int16": 0x00010001, "int8": 0x01010101}


class NarrowNest(AttentionNest):
    def __init__(self, k: CpuKernel, task: Attention, rows: KeyRows, blocking: Blocking) -> None:
        super().__init__(k, task, rows, blocking)
        self.dot, self.levels, width = blocking.dot, task.levels, blocking.width
        self.group, self.bits = self.dot.group, 32 // self.dot.group
        self.key_pitch = round_up(task.key_depth, self.lanes) // self.group
        self.key_words = ceil_div(task.key_depth, self.group)
        self.keys = k.thread_scratch(blocking.keys * self.key_pitch)
        self.values = k.thread_scratch(ceil_div(task.keys, self.group) * blocking.value_pitch)
        self.query_words = k.thread_scratch(self.key_words * width)
        self.scores = k.thread_scratch(blocking.keys * width)
        self.weights = k.thread_scratch(blocking.key_block // self.group * width + self.overhung)
        self.key_steps, self.key_factors = (
            k.thread_scratch(blocking.keys + self.lanes) for _ in range(2)
        )
        self.query_steps, self.value_steps = map(k.thread_scratch, (width, blocking.value_pitch))
        self.first_sums = k.thread_scratch(width, "int32")
        """Of each query's scores, to take back what made the keys unsigned."""

    def _magnitude(self, x: Value) -> Value:
        """As integers, magnitudes keep their order and put NaN first, so it reaches the scale."""
        return self.k.bitcast(x, "int32") & 0x7FFFFFFF

    def _least_magnitude(self) -> Value:
        return self._magnitude(self.k.vector([LEAST_RANGE] * self.lanes, "float32"))

    def _rounded(self, x: Value, factor: Value | None, offset: int = 0) -> Value:
        """The narrow number's bits."""
        k = self.k
        if factor is None:
            return k.to_bfloat16(x)
        return k.cast(k.bitcast(x * factor + (ROUNDER + offset), "int32"), f"uint{self.bits}")

    def _word(self, members: list[Value]) -> Value:
        """Each lane's word from the low bits of its members."""
        k = self.k
        low = (k.cast(k.cast(one, f"uint{self.bits}"), "int32") for one in members)
        return k.bitcast(reduce(or_, (x << self.bits * at for at, x in enumerate(low))), "float32")

    def _pack_columns(
        self,
        words: Pointer,
        width: int,
        source: Pointer,
        pitch: Size,
        shape: tuple[Size, Index],
        level: int | None,
    ) -> Value | None:
        """One vector of a right operand's columns, each with its own step, which is returned."""
        k, lanes, (rows, columns) = self.k, self.lanes, shape
        mask, factor, step = edge_mask(k, columns), None, None
        if level:
            largest = k.variable(self._least_magnitude())
            with k.loop(rows) as row:
                loaded = k.load(source + row * pitch, lanes, mask)
                largest.set(k.maximum(largest.get(), self._magnitude(loaded)))
            reach = k.bitcast(largest.get(), "float32")
            factor, step = level / reach, reach / level
        with k.loop(ceil_div(rows, self.group)) as word:
            members = []
            for member in range(self.group):
                # Past the end, a row is repeated. It meets zeros in the other operand.
                row = k.minimum(word * self.group + member, rows - 1)
                members.append(self._rounded(k.load(source + row * pitch, lanes, mask), factor))
            k.store(words + word * width, self._word(members))
        return step

    def pack_head(self, image: Index, key_head: Index) -> None:
        k, task, pitch = self.k, self.task, self.blocking.value_pitch
        self._pack_keys(self.rows.at("k", image, key_head, 0))
        values, level = (
            self.rows.at("v", image, key_head, 0),
            self.levels.values if self.levels else None,
        )
        with k.loop(0, pitch, self.lanes) as column:
            shape = (
                task.keys,
                self.lanes if pitch == task.value_depth else task.value_depth - column,
            )
            step = self._pack_columns(
                self.values + column, pitch, values + column, self.rows.pitch("v"), shape, level
            )
            if step is not None:
                k.store(self.value_steps + column, step)

    def _pack_keys(self, source: Pointer) -> None:
        k, task, lanes, pitch = self.k, self.task, self.lanes, self.rows.pitch("k")
        with k.loop(0, task.keys, lanes) as first:
            if self.levels:
                largest = [k.variable(self._least_magnitude()) for _ in range(lanes)]
                keys = [k.minimum(first + lane, task.keys - 1) for lane in range(lanes)]
                for start, mask in vector_steps(k, task.key_depth):
                    for key, top in zip(keys, largest, strict=True):
                        loaded = k.load(source + (key * pitch + start), lanes, mask)
                        top.set(k.maximum(top.get(), self._magnitude(loaded)))
                reach = k.bitcast(
                    fold_each(k, [top.get() for top in largest], k.maximum), "float32"
                )
                k.store(self.key_steps + first, reach / self.levels.scores)
                k.store(self.key_factors + first, self.levels.scores / reach)
            with k.loop(first, k.minimum(first + lanes, task.keys)) as key:
                factor = k.load(self.key_factors + key) if self.levels else None
                row = (self.keys + key * self.key_pitch).as_dtype(f"uint{self.bits}")
                for start, mask in vector_steps(k, task.key_depth):
                    loaded = k.load(source + (key * pitch + start), lanes, mask)
                    k.store(
                        row + start, self._rounded(loaded, factor, _UNSIGNED * (self.bits == 8))
                    )
        padding = self.blocking.keys - task.keys
        fill(k, self.keys + task.keys * self.key_pitch, padding * self.key_pitch)
        fill(k, self.key_steps + task.keys, padding)

    def pack_queries(self, source: Pointer, pitch: Size, queries: Value) -> None:
        k, task, lanes, width = self.k, self.task, self.lanes, self.blocking.width
        pack_panel(k, self.queries, width, source, (task.key_depth, queries), (1, pitch))
        depth, level = (
            round_up(task.key_depth, self.group),
            self.levels.scores if self.levels else None,
        )
        fill(k, self.queries + task.key_depth * width, (depth - task.key_depth) * width)
        with k.loop(0, queries, lanes) as column:
            words = self.query_words + column
            step = self._pack_columns(
                words, width, self.queries + column, width, (depth, lanes), level
            )
            if step is not None:
                k.store(self.query_steps + column, step * task.scale)
            if self.bits == 8:
                surplus = self._times_byte(_UNSIGNED, words, self.key_words, width, 1)
                k.store(self.first_sums + column, -surplus[0])

    def _times_byte(
        self, byte: int, right: Pointer, depth: Index, width: int, vectors: int
    ) -> list[Value]:
        """What the dot instruction makes of a left row that holds one byte throughout."""
        tile = Tile(self.k, 1, vectors, self.dot)
        row = self.k.table([byte] * 4, "uint8").as_dtype("float32")
        tile.multiply([row], right, depth, left_step=0, right_step=width)
        return [total.get() for total in tile.sums[0]]

    def products(self, key: Value, vectors: int) -> list[list[Value]]:
        k, lanes, blocking = self.k, self.lanes, self.blocking
        tile = Tile(k, blocking.scores.rows, vectors, self.dot)
        if self.bits == 8:
            tile.load(self.first_sums, 0)
        keys = [self.keys + (key + row) * self.key_pitch for row in range(tile.rows)]
        tile.multiply(
            keys,
            self.query_words,
            self.key_words,
            right_step=blocking.width,
            unroll=blocking.unroll,
        )
        if self.levels is None:
            return [[total.get() * self.task.scale for total in row] for row in tile.sums]
        return [
            [
                k.cast(total.get(), "float32")
                * k.load(self.query_steps + vector * lanes, lanes)
                * k.load(self.key_steps + (key + row))
                for vector, total in enumerate(sums)
            ]
            for row, sums in enumerate(tile.sums)
        ]

    def attend(self, first_query: Index, queries: Value, keys: Value) -> None:
        k, block = self.k, self.blocking.key_block
        whole = (keys + (self.group - 1)) & -self.group
        self.score(self.scores, first_query, queries, Keys(0, whole))
        with k.loop(0, whole, block) as first:
            words = k.minimum(whole - first, block) // self.group
            with k.loop(0, queries, self.lanes) as column:
                self._weigh(self.scores + first * self.blocking.width, column, words)
            self._add_values(queries, first, words)

    def _weigh(self, scores: Pointer, column: Value, words: Value) -> None:
        """Round the weights of a vector of queries. Their total is that of the rounded ones."""
        k, lanes, width = self.k, self.lanes, self.blocking.width
        largest = k.load(self.largest + column, lanes)
        total = k.variable(0, Type(self.dot.sums, lanes))
        # Rounding loses a NaN, so this sum keeps it for the total.
        unrounded = k.variable(0, Type("float32", lanes))
        ones = k.bitcast(k.vector([_ONES[self.task.precision]] * lanes, "int32"), "float32")
        level = self.levels.weights if self.levels else 1
        with k.loop(words) as word:
            rows = scores + (word * (self.group * width) + column)
            weights = [
                weight(k, k.load(rows + member * width, lanes), largest, True, level)
                for member in range(self.group)
            ]
            unrounded.set(unrounded.get() + reduce(Value.__add__, weights))
            if self.levels:
                packed = self._word([k.bitcast(one + ROUNDER, "int32") for one in weights])
            else:
                packed = self._word([(k.bitcast(one, "uint32") + 0x8000) >> 16 for one in weights])
            k.store(self.weights + (word * width + column), packed)
            total.set(self.dot.add(k, total.get(), packed, ones))
        taken = k.cast(words * (self.group * self.dot.left_offset), self.dot.sums)
        added = k.fma(unrounded.get(), 0.0, k.cast(total.get() + taken, "float32"))
        k.store(self.total + column, k.load(self.total + column, lanes) + added)

    def _add_values(self, queries: Value, first_key: Value, words: Value) -> None:
        k, lanes, pitch = self.k, self.lanes, self.blocking.value_pitch
        for query, column, tile in self.value_tiles(queries):
            values = self.values + (first_key // self.group * pitch + column)
            if self.dot.left_offset:
                taken = self._times_byte(0, values, words, pitch, tile.vectors)
                for row, vector in tile.cells():
                    tile.sums[row][vector].set(-taken[vector])
            weights = [self.weights + (query + row) for row in range(tile.rows)]
            tile.multiply(weights, values, words, left_step=self.blocking.width, right_step=pitch)
            for later in k.cases(first_key > 0, (True, False)):
                for row, vector in tile.cells():
                    channel = column + vector * lanes
                    at = self.sums + ((query + row) * pitch + channel)
                    total = k.cast(tile.sums[row][vector].get(), "float32")
                    if self.levels:
                        total *= k.load(self.value_steps + channel, lanes)
                    k.store(at, total + k.load(at, lanes) if later else total)
