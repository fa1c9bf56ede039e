"""Where attention's keys and values lie, and how a decoder's cache gets its new ones."""

from tunecli.ir.values import Index, Pointer
from tunecli.ops.attention import Attention, Cache
from tunecli.ops.strided import dense_strides
from tunecli.schedules.cpu.blocks import Split, copy, unravel, vector_steps
from tunecli.schedules.cpu.tile import LINE_FLOATS
from tunecli.schedules.indexing import dot
from tunecli.sizes import Size
from tunecli.targets.cpu.kernel import CpuKernel

_KEYS_PER_ITEM = 64


class KeyRows:
    """The operands `k` and `v`. With a cache they are read from the present one, once written."""

    def __init__(self, k: CpuKernel, task: Attention) -> None:
        self.k, self.task = k, task
        self.rotary_strides = task.cache.rotary_strides if task.cache else None
        self._depths = {"k": task.key_depth, "v": task.value_depth}
        self._given_strides = self._strides = {"k": task.k_strides, "v": task.v_strides}
        if task.cache:
            self._strides = {
                name: dense_strides((task.batch, task.key_heads, task.keys, depth))[:3]
                for name, depth in self._depths.items()
            }

    def at(self, name: str, image: Index, key_head: Index, key: Index) -> Pointer:
        operand = self.k.operands[f"present_{name}" if self.task.cache else name]
        return operand + dot([image, key_head, key], self._strides[name])

    def pitch(self, name: str) -> Size:
        return self._strides[name][2]

    def extend_cache(self) -> None:
        """Write the whole present cache, on all threads."""
        k, task = self.k, self.task
        if task.cache is None:
            return
        chunks = Split.at_most(task.keys, _KEYS_PER_ITEM)
        with k.parallel(task.batch * task.key_heads * chunks.parts) as item:
            image, key_head, chunk = unravel(item, (task.batch, task.key_heads, chunks.parts))
            for name in "kv":
                self.write(name, image, key_head, chunks.begin(k, chunk), chunks.size(k, chunk))

    def write(self, name: str, image: Index, key_head: Index, first: Index, count: Index) -> None:
        """Write some rows of the present cache, if there is one."""
        k, cache, depth = self.k, self.task.cache, self._depths[name]
        if cache is None:
            return
        with k.loop(first, k.minimum(first + count, cache.past)) as key:
            source = self._past(name, [image, key_head, key], cache)
            copy(k, self.at(name, image, key_head, key), source, depth)
        with k.loop(k.maximum(first, cache.past), first + count) as key:
            position, row = key - cache.past, self.at(name, image, key_head, key)
            source = k.operands[name] + dot([image, key_head, position], self._given_strides[name])
            if name == "k":
                self.embed(row, source, image, position)
            else:
                copy(k, row, source, depth)

    def prefetch(self, name: str, position: list[Index], count: Index) -> None:
        """The rows from an (image, key head, key) on, and the ones that they are copied from."""
        k, cache = self.k, self.task.cache
        with k.loop(position[2], position[2] + count) as key:
            rows = [self.at(name, position[0], position[1], key)]
            if cache:
                rows.append(self._past(name, [*position[:2], key], cache))
            for row in rows:
                for column in range(0, self._depths[name], LINE_FLOATS):
                    k.prefetch(row + column, level=2)

    def _past(self, name: str, position: list[Index], cache: Cache) -> Pointer:
        strides = cache.k_strides if name == "k" else cache.v_strides
        return self.k.operands[f"past_{name}"] + dot(position, strides)

    def embed(self, destination: Pointer, source: Pointer, image: Index, position: Index) -> None:
        """Copy a query or a new key, with the rotary embedding where the task has one."""
        k, lanes, half = self.k, self.k.target.lanes, self.task.key_depth // 2
        if self.rotary_strides is None:
            copy(k, destination, source, self.task.key_depth)
            return
        offset = dot([image, position], self.rotary_strides)
        rows = source, k.operands["cos"] + offset, k.operands["sin"] + offset
        for start, mask in vector_steps(k, half):
            x, cos, sin = (
                [k.load(row + (start + side), lanes, mask) for side in (0, half)] for row in rows
            )
            k.store(destination + start, x[0] * cos[0] - x[1] * sin[0], mask)
            k.store(destination + (start + half), x[1] * cos[1] + x[0] * sin[1], mask)
