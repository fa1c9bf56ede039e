"""Attention in float32.

Keys are taken a block at a time, and what has been summed so far is rescaled whenever a block
raises a query's largest score.
"""

from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.attention import Attention
from tunecli.schedules.cpu.attention.nest import AttentionNest, Blocking, Keys
from tunecli.schedules.cpu.attention.rows import KeyRows
from tunecli.schedules.cpu.attention.softmax import LOWEST, weight
from tunecli.schedules.cpu.blocks import fill
from tunecli.schedules.cpu.packing import pack_panel
from tunecli.schedules.cpu.tile import Tile
from tunecli.sizes import Size, at_most
from tunecli.targets.cpu.kernel import CpuKernel


class FloatNest(AttentionNest):
    def __init__(self, k: CpuKernel, task: Attention, rows: KeyRows, blocking: Blocking) -> None:
        super().__init__(k, task, rows, blocking)
        self.keys = k.thread_scratch(blocking.keys * task.key_depth)
        self.values = k.thread_scratch(task.keys * blocking.value_pitch)
        self.scores = k.thread_scratch(blocking.key_block * blocking.width + self.overhung)
        self.earlier_largest, self.rescale = (k.thread_scratch(self.overhung) for _ in range(2))

    def pack_head(self, image: Index, key_head: Index) -> None:
        k, task, pitch = self.k, self.task, self.blocking.value_pitch
        with k.loop(task.keys) as key:
            self.rows.copy(self.keys + key * task.key_depth, "k", image, key_head, key)
            row = self.values + key * pitch
            self.rows.copy(row, "v", image, key_head, key)
            fill(k, row + task.value_depth, pitch - task.value_depth)
        with k.loop(task.keys, self.blocking.keys) as key:
            fill(k, self.keys + key * task.key_depth, task.key_depth)

    def pack_queries(self, source: Pointer, pitch: Size, queries: Value) -> None:
        shape, width = (self.task.key_depth, queries), self.blocking.width
        pack_panel(self.k, self.queries, width, source, shape, (1, pitch), self.task.scale)

    def products(self, key: Value, vectors: int) -> list[list[Value]]:
        depth, blocking = self.task.key_depth, self.blocking
        tile = Tile(self.k, blocking.scores.rows, vectors)
        keys = [self.keys + (key + row) * depth for row in range(tile.rows)]
        tile.multiply(keys, self.queries, depth, right_step=blocking.width, unroll=blocking.unroll)
        return [[total.get() for total in row] for row in tile.sums]

    def attend(self, first_query: Index, queries: Value, keys: Value) -> None:
        k, blocking = self.k, self.blocking
        fill(k, self.earlier_largest, blocking.width, LOWEST)
        with k.loop(0, keys, blocking.key_block) as first:
            block = Keys(first, k.minimum(keys - first, blocking.key_block))
            self.score(self.scores, first_query, queries, block)
            with k.loop(0, queries, self.lanes) as column:
                self._weigh(column, block.count)
            self._add_values(queries, block)

    def _weigh(self, column: Value, count: Value) -> None:
        """Turn the scores of a vector of queries into weights."""
        k, lanes, rows = self.k, self.lanes, self.blocking.scores.rows
        largest = k.load(self.largest + column, lanes)
        rescale = weight(k, k.load(self.earlier_largest + column, lanes), largest)
        k.store(self.rescale + column, rescale)
        k.store(self.earlier_largest + column, largest)
        total = k.variable(k.load(self.total + column, lanes) * rescale)
        with k.loop(0, count, rows) as key:
            for row in range(rows):
                at = self.scores + ((key + row) * self.blocking.width + column)
                weights = weight(k, k.load(at, lanes), largest)
                k.store(at, weights)
                total.set(total.get() + weights)
        k.store(self.total + column, total.get())

    def _add_values(self, queries: Value, keys: Keys) -> None:
        k, blocking, pitch = self.k, self.blocking, self.blocking.value_pitch
        for query, column, tile in self.value_tiles(queries):
            sums = self.sums + (query * pitch + column)
            if not at_most(self.task.keys, blocking.key_block):
                with k.when(k.compare(">", keys.first, 0)):
                    tile.load(sums, pitch)
                    for row, vector in tile.cells():
                        total = tile.sums[row][vector]
                        total.set(total.get() * k.load(self.rescale + (query + row)))
            weights = [self.scores + (query + row) for row in range(tile.rows)]
            values = self.values + (keys.first * pitch + column)
            tile.multiply(weights, values, keys.count, left_step=blocking.width, right_step=pitch)
            tile.store(sums, pitch)
