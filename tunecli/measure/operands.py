"""A task's buffers and reference, made once and shared by all its candidates."""

import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
from cachetools import LRUCache

from tunecli.measure.buffers import GuardedBuffer
from tunecli.measure.checking import Expectation, tolerance_for
from tunecli.ops.task import Array, Task
from tunecli.schedules.template import Packer

Item = TypeVar("Item")

_TASKS_BYTES = 448 << 20
PACKED_BYTES = 160 << 20


@dataclass(frozen=True)
class Operands:
    buffers: Mapping[str, GuardedBuffer]
    expectations: Mapping[str, Expectation]

    @property
    def footprint_bytes(self) -> int:
        buffers = sum(buffer.footprint_bytes for buffer in self.buffers.values())
        return buffers + sum(one.values.nbytes for one in self.expectations.values())


def sized_cache(capacity: int, size_of: Callable[[Item], int]) -> LRUCache[Hashable, Item]:
    """An item larger than the capacity is kept too, alone."""
    return LRUCache(capacity, lambda item: min(size_of(item), capacity))


class OperandStore:
    def __init__(self, seed: int) -> None:
        self._seed = seed % 2**64
        self._tasks: LRUCache[Hashable, Operands] = sized_cache(_TASKS_BYTES, _footprint_bytes)
        self._packed: LRUCache[Hashable, GuardedBuffer] = sized_cache(
            PACKED_BYTES, _footprint_bytes
        )
        self.packed_so_far_bytes = 0

    @property
    def held_bytes(self) -> int:
        # A lone item may be larger than the cache counts it.
        return sum(
            _footprint_bytes(*cache.values()) if len(cache) == 1 else int(cache.currsize)
            for cache in (self._tasks, self._packed)
        )

    def operands(self, task: Task, like: Task | None = None) -> Operands:
        """`like` is the same task at other sizes. Its constants serve, and are left out here."""
        if (operands := self._tasks.get((task, like))) is None:
            operands = self._tasks[task, like] = self._make(task, like)
        return operands

    def packed(
        self, task: Task, packers: Mapping[str, Packer], like: Task | None = None
    ) -> dict[str, GuardedBuffer]:
        """Every operand as a kernel with these packers takes it."""
        own = self.operands(task, like).buffers
        buffers = {**(self.operands(like).buffers if like else {}), **own}
        constants = {operand.name for operand in task.inputs if operand.constant}
        for name, packer in packers.items():
            if name not in buffers:
                continue
            if name not in constants:
                raise ValueError(f"{name} is not a constant, so it cannot be packed")
            key = (task, like) if name in own else (like, None), name, packer_key(packer)
            if (packed := self._packed.get(key)) is None:
                plain = buffers[name].array.view()
                plain.flags.writeable = False
                packed = GuardedBuffer.holding(np.asarray(packer(plain)))
                self._packed[key] = packed
                self.packed_so_far_bytes += packed.footprint_bytes
            buffers[name] = packed
        return buffers

    def forget(self, task: Task, like: Task | None = None) -> None:
        """Drop buffers that a kernel has damaged."""
        self._tasks.pop((task, like), None)
        self._tasks.pop((like, None), None)
        self._packed.clear()

    def _make(self, task: Task, like: Task | None) -> Operands:
        rng = np.random.default_rng([self._seed, zlib.crc32(task.name.encode())])
        shared = {
            one.name: self.operands(like).buffers[one.name].array
            for one in task.inputs
            if like and one.constant and one in like.inputs
        }
        inputs = {**task.sample_inputs(rng), **shared}
        reference: Mapping[str, Array] = {one.name: np.empty(0) for one in task.outputs}
        if any(one.size for one in task.outputs):
            with np.errstate(all="ignore"):
                reference = task.reference(inputs)
        buffers = {
            one.name: GuardedBuffer.holding(inputs[one.name], tight=like is not None)
            for one in task.inputs
            if one.name not in shared
        }
        tolerance, expectations = tolerance_for(task), {}
        for output in task.outputs:
            name = output.name
            buffers[name] = GuardedBuffer(output.shape, output.dtype, writable=True)
            rounded = name in task.rounded_outputs
            expectations[name] = Expectation(
                name,
                reference[name],
                output.dtype,
                tolerance,
                rounded,
                flag=name in task.flags,
                near=partial(_near_references, task, buffers, name),
            )
        return Operands(buffers, expectations)


def _near_references(
    task: Task, buffers: Mapping[str, GuardedBuffer], output: str
) -> Iterator[Array]:
    inputs = {name: buffer.array for name, buffer in buffers.items()}
    return (reference[output] for reference in task.near_references(inputs))


def _footprint_bytes(item: Operands | GuardedBuffer) -> int:
    return item.footprint_bytes


def packer_key(packer: Packer) -> Hashable:
    """Equal for packers that are known to give equal results."""
    try:
        hash(packer)
    except TypeError:
        return object()
    return packer
