"""Attention's mask, laid out like the scores, and the last keys that it lets a kernel skip."""

import math

from tunecli.ir.types import Type
from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.attention import DROPPING, Attention
from tunecli.schedules.cpu.attention.softmax import LOWEST, masked
from tunecli.schedules.cpu.blocks import Remembered, Split, fill, unravel
from tunecli.schedules.cpu.packing import pack_panel, panel_rows
from tunecli.schedules.indexing import dot
from tunecli.sizes import Size, maximum, minimum
from tunecli.targets.cpu.kernel import CpuKernel

_COUNTING = -1e10
"""Beside a key whose mask is above this, one at or below `DROPPING` gets no weight."""


def query_block(k: CpuKernel, task: Attention, vectors: Split, block: Index) -> tuple[Index, Value]:
    """A block's first query, and how many it has."""
    first = vectors.begin(k, block) * k.target.lanes
    return first, k.minimum(task.queries - first, vectors.size(k, block) * k.target.lanes)


class PackedMask:
    """It also hides the keys that pad the last tile. Make it outside any parallel loop.

    A mask by query is transposed, and only once if all heads have the same.
    """

    def __init__(self, k: CpuKernel, task: Attention, vectors: Split, padded_keys: Size) -> None:
        self.k, self.task, self.vectors, self.padding = k, task, vectors, padded_keys - task.keys
        self.strides = task.mask_strides or (0, 0, 0, 0)
        self.by_query = self.strides[2] != 0 and task.queries != 1
        self.shared = self.by_query and self.strides[1] == 0 and task.heads > 1
        self.width = vectors.largest * k.target.lanes
        self.size = padded_keys
        if self.by_query:
            self.size = maximum(padded_keys, panel_rows(k, task.keys)) * self.width
        if self.shared:
            self._blocks, self._visible = self._pack_all()
        else:
            self._block, self._held = k.thread_scratch(self.size), Remembered(k)
            self._held_visible = k.variable(task.keys)

    def _pack_all(self) -> tuple[Pointer, Pointer]:
        k, sizes = self.k, (self.task.batch if self.strides[0] else 1, self.vectors.parts)
        count = math.prod(sizes) if self.strides[0] else minimum(self.task.batch, 1) * sizes[1]
        blocks, visible = k.shared_scratch(count * self.size), k.shared_scratch(count, "int64")
        with k.parallel(count) as item:
            image, block = unravel(item, sizes)
            k.store(visible + item, self._pack_by_query(blocks + item * self.size, image, 0, block))
        return blocks, visible

    def select(self, image: Index, head: Index, block: Index) -> Value:
        """Get ready for a block of queries. Returns how many keys can have weight."""
        k = self.k
        if self.shared:
            number = block + (image * self.vectors.parts if self.strides[0] else 0)
            self._block = self._blocks + number * self.size
            return k.load(self._visible + number)
        if self.by_query:
            return self._pack_by_query(self._block, image, head, block)
        with self._held.unless_holding(dot([image, head], self.strides[:2])):
            self._held_visible.set(self._pack_by_key(image, head))
        return self._held_visible.get()

    def apply(self, score: Value, key: Value, column: int) -> Value:
        """To one key's scores for a vector of the block's queries."""
        k, task = self.k, self.task
        if self.by_query:
            at = self._block + (key * self.width + column)
            return masked(k, task, score, k.load(at, k.target.lanes))
        if task.mask_strides is None and self.padding == 0:
            return score
        return masked(k, task, score, k.load(self._block + key))

    def _pack_by_key(self, image: Index, head: Index) -> Index:
        k, task = self.k, self.task
        fill(k, self._block + task.keys, self.padding, -math.inf)
        if task.mask_strides is None:
            fill(k, self._block, task.keys)
            return task.keys
        visible, largest = k.variable(0), k.variable(LOWEST)
        with k.loop(task.keys) as key:
            mask = k.load(k.operands["mask"] + dot([image, head, 0, key], self.strides))
            k.store(self._block + key, mask)
            visible.set(k.select(mask <= DROPPING, visible.get(), key + 1))
            largest.set(k.maximum(largest.get(), mask))
        return k.select(largest.get() > _COUNTING, visible.get(), task.keys)

    def _pack_by_query(self, panel: Pointer, image: Index, head: Index, block: Index) -> Value:
        k, task, lanes, width = self.k, self.task, self.k.target.lanes, self.width
        first, queries = query_block(k, task, self.vectors, block)
        source = k.operands["mask"] + dot([image, head, first], self.strides[:3])
        pack_panel(
            k, panel, width, source, (task.keys, queries), (self.strides[3], self.strides[2])
        )
        fill(k, panel + task.keys * width, self.padding * width, -math.inf)
        visible = k.variable(0, Type("int32", lanes))
        with k.loop(0, queries, lanes) as column:
            largest, own = k.variable(LOWEST, Type("float32", lanes)), k.variable(0, visible.type)
            with k.loop(task.keys) as key:
                mask = k.load(panel + (key * width + column), lanes)
                own.set(k.select(mask <= DROPPING, own.get(), k.cast(key + 1, "int32")))
                largest.set(k.maximum(largest.get(), mask))
            needed = k.select(largest.get() > _COUNTING, own.get(), task.keys)
            visible.set(k.maximum(visible.get(), needed))
        return k.cast(k.fold_lanes(visible.get(), k.maximum), "int64")
