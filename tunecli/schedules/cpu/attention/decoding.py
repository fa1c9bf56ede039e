"""Attention for a few queries, whose cost is reading the keys and values once.

A parallel item is a chunk of one key head's keys, for every query and head that shares them. Rows
are read where they are, and each is widened once for all those heads. A second step joins the
chunks' softmaxes.
"""

import math
from collections.abc import Iterator
from operator import add

from tunecli.ir.types import Type
from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.attention import Attention
from tunecli.schedules.cpu.attention.rows import KeyRows
from tunecli.schedules.cpu.attention.softmax import LOWEST, capped, masked, share, weight
from tunecli.schedules.cpu.blocks import Split, edge_mask, fold_each, unravel, vector_steps
from tunecli.schedules.cpu.floats import load_floats
from tunecli.schedules.cpu.tile import Tile
from tunecli.schedules.indexing import ceil_div, dot, round_up
from tunecli.sizes import maximum, minimum
from tunecli.targets.cpu.kernel import CpuKernel

FEW_QUERIES = 4
USUAL_CHUNK = 256
_LINE_BYTES = 64
_TILE_KEYS = 4
_MOST_VALUE_VECTORS = 8
_LEAST_SHARED_KEYS = 32
"""A head with fewer keys is not split just to even out the threads' work."""


class Decoding:
    def __init__(self, k: CpuKernel, task: Attention, rows: KeyRows, most: int) -> None:
        """`most` is the keys of the longest chunk, a multiple of the lanes."""
        self.k, self.task, self.rows, self.most = k, task, rows, most
        self.lanes = lanes = k.target.lanes
        even = k.target.threads // math.gcd(k.target.threads, task.key_heads)
        self.chunks = maximum(
            minimum(round_up(ceil_div(task.keys, most), even), task.keys // _LEAST_SHARED_KEYS),
            ceil_div(task.keys, most),
        )
        self.chunk = round_up(ceil_div(task.keys, maximum(self.chunks, 1)), lanes)
        self.members = Split.at_most(task.heads_per_key, k.target.registers // (_TILE_KEYS + 1))
        """Of the heads that share keys, those that are in registers together."""
        self.value_pitch = round_up(task.value_depth, lanes)
        self.pitch = self.value_pitch + lanes
        """Of what a chunk gives a query: its sums, its largest score and its total weight."""
        queries = minimum(task.queries, FEW_QUERIES)
        self.partials = k.shared_scratch(
            task.batch * queries * task.heads * self.chunks * self.pitch
        )
        self.scores = k.thread_scratch(self.members.largest * most)

    def emit(self) -> None:
        k, task, members = self.k, self.task, self.members
        sizes = (task.batch, task.key_heads, self.chunks)
        with k.parallel(math.prod(sizes)) as item:
            image, key_head, chunk = unravel(item, sizes)
            start = [image, key_head, chunk * self.chunk]
            count = k.minimum(task.keys - start[2], self.chunk)
            *coming, number = unravel(item + 1, sizes)
            following = self.rows.at("k", *coming, number * self.chunk)
            with k.loop(task.queries) as query, k.loop(members.parts) as part:
                head = key_head * task.heads_per_key + members.begin(k, part)
                row = (image * task.queries + query) * task.heads + head
                for height in k.cases(members.size(k, part), members.sizes):
                    self._multiply_keys([image, head, query], height, start, count)
                with k.loop(members.size(k, part)) as member:
                    scores, partial = self._scores(member), self._partial(row + member, chunk)
                    self._weigh(scores, partial, [image, head + member, query], start, count)
                for height in k.cases(members.size(k, part), members.sizes):
                    partials = [self._partial(row + member, chunk) for member in range(height)]
                    self._add_values(partials, self.rows.at("v", *start), count, following)
        with k.parallel(task.batch * task.queries * task.heads) as row:
            self._join(row)

    def _partial(self, row: Index, chunk: Index) -> Pointer:
        return self.partials + (row * self.chunks + chunk) * self.pitch

    def _scores(self, member: Index) -> Pointer:
        return self.scores + member * self.most

    def _prefetch(self, row: Pointer, depth: int, turn: int = 0, turns: int = 1) -> None:
        """One turn's share of a row's lines."""
        for column in range(0, depth, _LINE_BYTES // Type(row.dtype).itemsize)[turn::turns]:
            self.k.prefetch(row + column, level=2)

    def _multiply_keys(
        self, position: list[Index], height: int, start: list[Index], count: Value
    ) -> None:
        """Store the products of a chunk's keys with some heads' query, and ask for its values."""
        k, task, rows = self.k, self.task, self.rows
        first_query = k.operands["q"] + dot(position, task.q_strides)
        queries = [first_query + member * task.q_strides[1] for member in range(height)]
        keys, values = rows.at("k", *start), rows.at("v", *start)
        with k.loop(0, count, _TILE_KEYS) as first:
            numbers = [k.minimum(first + row, count - 1) for row in range(_TILE_KEYS)]
            for number in numbers:
                self._prefetch(values + number * rows.pitch("v"), task.value_depth)
            tile = Tile(k, _TILE_KEYS, height)
            for column, mask in vector_steps(k, task.key_depth):
                parts = [k.load(query + column, self.lanes, mask) for query in queries]
                for number, sums in zip(numbers, tile.sums, strict=True):
                    key = load_floats(k, keys + (number * rows.pitch("k") + column), mask)
                    for part, total in zip(parts, sums, strict=True):
                        total.set(k.fma(key, part, total.get()))
            for member in range(height):
                products = fold_each(k, [sums[member].get() for sums in tile.sums], add)
                k.store(self._scores(member) + first, products)

    def _weigh(
        self,
        scores: Pointer,
        partial: Pointer,
        position: list[Index],
        start: list[Index],
        count: Value,
    ) -> None:
        """Turn one query's products into the weights of the stored values."""
        k, task, lanes, seen = self.k, self.task, self.lanes, count
        if task.causal:
            seen = k.minimum(count, position[2] - start[2] + (1 + task.keys - task.queries))
        key_scales, value_scales = (self.rows.scales(name, *start) for name in "kv")
        largest = k.variable(k.vector([LOWEST] * lanes, "float32"))
        for key, edge in self._key_vectors(seen, count):
            score = k.load(scores + key, lanes) * task.scale
            if key_scales:
                score *= k.load(key_scales + key, lanes, edge)
            score = capped(k, task, score)
            if (strides := task.mask_strides) is not None:
                at = k.operands["mask"] + dot([*position, start[2] + key], strides)
                added = k.load(at, lanes, edge) if strides[3] else k.broadcast(k.load(at), lanes)
                score = masked(k, task, score, added)
            if edge is not None:
                score = k.select(edge, score, -math.inf)
            k.store(scores + key, score)
            largest.set(k.maximum(largest.get(), score))
        top = k.fold_lanes(largest.get(), k.maximum)
        total = k.variable(k.vector([0.0] * lanes, "float32"))
        for key, edge in self._key_vectors(count, count):
            weights = weight(k, k.load(scores + key, lanes), top)
            total.set(total.get() + weights)
            if value_scales:
                weights *= k.load(value_scales + key, lanes, edge)
            k.store(scores + key, weights)
        k.store(partial + self.value_pitch, top)
        k.store(partial + (self.value_pitch + 1), k.fold_lanes(total.get(), add))

    def _key_vectors(self, seen: Value, count: Value) -> Iterator[tuple[Value, Value | None]]:
        """Emits a `for` body for the vectors that are seen whole, and with a mask for the rest."""
        k, whole = self.k, self.k.maximum(seen, 0) & -self.lanes
        with k.loop(0, whole, self.lanes) as key:
            yield key, None
        with k.loop(whole, count, self.lanes) as key:
            yield key, k.lane_mask(seen - key, self.lanes)

    def _add_values(
        self, partials: list[Pointer], values: Pointer, count: Value, following: Pointer
    ) -> None:
        """Store some heads' weighted sums, and ask for the keys of the following chunk."""
        k, task, lanes, height = self.k, self.task, self.lanes, len(partials)
        most = min((k.target.registers - 1) // height - 1, _MOST_VALUE_VECTORS)
        columns = range(0, task.value_depth, lanes)
        turns = ceil_div(len(columns), most)
        for turn in range(turns):
            own = columns[len(columns) * turn // turns : len(columns) * (turn + 1) // turns]
            tile = Tile(k, height, len(own))
            with k.loop(count) as key:
                self._prefetch(following + key * self.rows.pitch("k"), task.key_depth, turn, turns)
                row = values + key * self.rows.pitch("v")
                factors = [k.load(self._scores(member) + key) for member in range(height)]
                for vector, column in enumerate(own):
                    value = load_floats(k, row + column, edge_mask(k, task.value_depth - column))
                    for factor, sums in zip(factors, tile.sums, strict=True):
                        sums[vector].set(k.fma(factor, value, sums[vector].get()))
            for member, vector in tile.cells():
                k.store(partials[member] + own[vector], tile.sums[member][vector].get())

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
        factor = share(k, task, row % task.heads, largest.get(), total.get())
        for start, mask in vector_steps(k, task.value_depth):
            sums = k.variable(k.vector([0.0] * lanes, "float32"))
            with k.loop(self.chunks) as chunk:
                partial = self._partial(row, chunk)
                rescale = k.load(partial + self.value_pitch)
                sums.set(k.fma(k.load(partial + start, lanes), rescale, sums.get()))
            y = k.operands["y"] + (row * task.value_depth + start)
            k.store(y, sums.get() * factor, mask)
