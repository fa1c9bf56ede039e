"""Attention for a few queries, whose cost is reading the keys and values once.

The keys lie across the lanes, and are read where they are. A parallel item is a chunk of one key
head's keys, for every query and head that shares them. A second step joins the chunks' softmaxes.
"""

import math
from operator import add

from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.attention import Attention
from tunecli.schedules.cpu.attention.cache import KeyRows
from tunecli.schedules.cpu.attention.softmax import LOWEST, masked, share, weight
from tunecli.schedules.cpu.blocks import Split, edge_mask, fold_each, unravel, vector_steps
from tunecli.schedules.cpu.tile import Tile
from tunecli.schedules.indexing import ceil_div, dot, round_up
from tunecli.sizes import minimum
from tunecli.targets.cpu.kernel import CpuKernel

FEW_QUERIES = 4
USUAL_CHUNK = 64
_VALUE_VECTORS = 4


class Decoding:
    def __init__(self, k: CpuKernel, task: Attention, rows: KeyRows, chunk: int) -> None:
        self.k, self.task, self.rows, self.chunk = k, task, rows, chunk
        self.lanes, self.chunks = k.target.lanes, ceil_div(task.keys, chunk)
        self.value_pitch = round_up(task.value_depth, self.lanes)
        self.pitch = self.value_pitch + self.lanes
        """Of what a chunk gives a query: its sums, its largest score and its total weight."""
        queries = minimum(task.queries, FEW_QUERIES)
        self.partials = k.shared_scratch(
            task.batch * queries * task.heads * self.chunks * self.pitch
        )
        self.query = k.thread_scratch(task.key_depth)
        self.weights = k.thread_scratch(queries * task.heads_per_key * chunk)

    def emit(self) -> None:
        k, task, sharing = self.k, self.task, self.task.heads_per_key
        sizes = (task.batch, task.key_heads, self.chunks)
        with k.parallel(math.prod(sizes)) as item:
            image, key_head, chunk = unravel(item, sizes)
            first = chunk * self.chunk
            count = k.minimum(task.keys - first, self.chunk)
            self.rows.write("k", image, key_head, first, count)
            with k.loop(task.queries) as query, k.loop(sharing) as member:
                head = key_head * sharing + member
                weights = self.weights + (query * sharing + member) * self.chunk
                largest = self._score([image, head, query], key_head, first, count, weights)
                partial = self._partial((image * task.queries + query) * task.heads + head, chunk)
                k.store(partial + self.value_pitch, largest)
                k.store(partial + (self.value_pitch + 1), self._weigh(weights, count, largest))
            self.rows.write("v", image, key_head, first, count)
            with k.loop(task.queries) as query:
                row = (image * task.queries + query) * task.heads + key_head * sharing
                weights = self.weights + query * (sharing * self.chunk)
                values = self.rows.at("v", image, key_head, first)
                self._add_values(row, chunk, weights, values, count)
        with k.parallel(task.batch * task.queries * task.heads) as row:
            self._join(row)

    def _partial(self, row: Index, chunk: Index) -> Pointer:
        return self.partials + (row * self.chunks + chunk) * self.pitch

    def _score(
        self, position: list[Index], key_head: Index, first: Index, count: Value, scores: Pointer
    ) -> Value:
        """Store one query's scores for a chunk, and return the largest."""
        k, task, lanes, (image, _, query) = self.k, self.task, self.lanes, position
        source = k.operands["q"] + dot(position, task.q_strides)
        self.rows.embed(self.query, source, image, query)
        seen, asked = count, ceil_div(lanes, task.heads_per_key)
        if task.causal:
            seen = k.minimum(count, query - first + (1 + task.keys - task.queries))
        largest = k.variable(k.vector([LOWEST] * lanes, "float32"))
        with k.loop(0, count, lanes) as start:
            keys = self.rows.at("k", image, key_head, first + start)
            # Each head that shares these keys asks for its part of what is read next.
            ahead = first + start + position[1] % task.heads_per_key * asked
            self.rows.prefetch("v", [image, key_head, ahead], asked)
            self.rows.prefetch("k", [image, key_head, ahead + self.chunk], asked)
            last, tile = count - start - 1, Tile(k, lanes, 1)
            rows = [keys + k.minimum(last, lane) * self.rows.pitch("k") for lane in range(lanes)]
            for column, mask in vector_steps(k, task.key_depth):
                part = k.load(self.query + column, lanes, mask)
                for row, (total,) in zip(rows, tile.sums, strict=True):
                    total.set(k.fma(k.load(row + column, lanes, mask), part, total.get()))
            score = fold_each(k, [total.get() for (total,) in tile.sums], add) * task.scale
            present = k.lane_mask(seen - start, lanes)
            if (strides := task.mask_strides) is not None:
                at = k.operands["mask"] + dot([*position, first + start], strides)
                added = k.load(at, lanes, present) if strides[3] else k.broadcast(k.load(at), lanes)
                score = masked(k, task, score, added)
            score = k.select(present, score, -math.inf)
            k.store(scores + start, score)
            largest.set(k.maximum(largest.get(), score))
        return k.fold_lanes(largest.get(), k.maximum)

    def _weigh(self, scores: Pointer, count: Value, largest: Value) -> Value:
        """Turn scores into weights, and return their total."""
        k, lanes = self.k, self.lanes
        total = k.variable(k.vector([0.0] * lanes, "float32"))
        with k.loop(0, count, lanes) as start:
            weights = weight(k, k.load(scores + start, lanes), largest)
            k.store(scores + start, weights)
            total.set(total.get() + weights)
        return k.fold_lanes(total.get(), add)

    def _add_values(
        self, first_row: Index, chunk: Index, weights: Pointer, values: Pointer, count: Value
    ) -> None:
        """The weighted sums of the heads that share these values."""
        k, task, lanes = self.k, self.task, self.lanes
        heads = Split.at_most(task.heads_per_key, (k.target.registers - 2) // _VALUE_VECTORS - 1)
        for start in range(0, task.value_depth, _VALUE_VECTORS * lanes):
            columns = range(start, min(start + _VALUE_VECTORS * lanes, task.value_depth), lanes)
            with k.loop(heads.parts) as part:
                head = heads.begin(k, part)
                for height in k.cases(heads.size(k, part), heads.sizes):
                    tile = Tile(k, height, len(columns))
                    with k.loop(count) as key:
                        row = values + key * self.rows.pitch("v")
                        loaded = [
                            k.load(row + at, lanes, edge_mask(k, task.value_depth - at))
                            for at in columns
                        ]
                        for member, sums in enumerate(tile.sums):
                            factor = k.load(weights + ((head + member) * self.chunk + key))
                            for value, total in zip(loaded, sums, strict=True):
                                total.set(k.fma(factor, value, total.get()))
                    for member, vector in tile.cells():
                        at = self._partial(first_row + head + member, chunk) + columns[vector]
                        k.store(at, tile.sums[member][vector].get())

    def _join(self, row: Value) -> None:
        k, task, lanes = self.k, self.task, self.lanes
        largest, total = k.variable(LOWEST), k.variable(0.0)
        with k.loop(self.chunks) as chunk:
            own = k.load(self._partial(row, chunk) + self.value_pitch)
            largest.set(k.maximum(largest.get(), own))
        with k.loop(self.chunks) as chunk:
            at = self._partial(row, chunk) + self.value_pitch
            rescale = weight(k, k.load(at), largest.get())
            total.set(k.fma(k.load(at + 1), rescale, total.get()))
            k.store(at, rescale)
        for start, mask in vector_steps(k, task.value_depth):
            sums = k.variable(k.vector([0.0] * lanes, "float32"))
            with k.loop(self.chunks) as chunk:
                partial = self._partial(row, chunk)
                rescale = k.load(partial + self.value_pitch)
                sums.set(k.fma(k.load(partial + start, lanes), rescale, sums.get()))
            y = k.operands["y"] + (row * task.value_depth + start)
            k.store(y, sums.get() * share(k, task, total.get()), mask)
