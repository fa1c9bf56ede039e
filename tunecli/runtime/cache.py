"""The memory of a decoder's cache, to which runs append in place.

A run's presents are read-only views of a store that has room for more positions. When they come
back as the past, and nobody holds a longer view, the next run writes only its new rows. Otherwise
it copies the past into another store. So no array that a caller holds ever changes.

There is no lock. A run first takes its lease and then looks at the others, so of two runs that
want the same rows, at most one gets them.
"""

import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import numpy as np

from tunecli.artifact.plan import CachePlan, Plan
from tunecli.errors import InputError
from tunecli.ops.task import Array, numpy_type
from tunecli.targets.memory import aligned_zeros

_CAPACITY_STEP = 16
"""Enough rows to keep every head on a cache line."""
_KEPT_STORES = 2
"""A caller who reorders the cache at each step may hold one while the next is filled."""


class Store:
    """The plan's tensors one after another, each as `[batch, head, capacity, depth]`."""

    def __init__(self, plan: CachePlan, batch: int, capacity: int) -> None:
        self.batch, self.capacity = batch, capacity
        self._memory = aligned_zeros(batch * capacity * plan.offsets[-1])
        self.address: int = self._memory.ctypes.data
        self.nbytes = self._memory.size
        self.leases: dict[int, int] = {}
        """The positions of each lease that lives, by its id."""
        self.is_ragged = False
        """Its sequences differ in length, so a run would change rows that a caller can see."""

    @contextmanager
    def found_ragged(self) -> Iterator[None]:
        """Around a second try of a run that failed in place.

        A padded sequence's new rows may belong among the past ones, which must not change. Any
        other error comes again, and must not make every later run copy.
        """
        self.is_ragged = True
        try:
            yield
        except InputError:
            self.is_ragged = False
            raise

    def held_beyond(self, positions: int) -> int:
        """How many leases are longer."""
        return sum([keys > positions for keys in self.leases.copy().values()])


class Lease:
    """A store's first positions, which stay as they are while it lives.

    It is the base of a run's presents, and so of every view that a caller makes of them.
    """

    def __init__(self, store: Store, keys: int) -> None:
        self.store, self.keys = store, keys
        store.leases[id(self)] = keys

    @property
    def __array_interface__(self) -> dict[str, Any]:
        data = self.store.address, True
        return {"version": 3, "shape": (self.store.nbytes,), "typestr": "|u1", "data": data}

    def __del__(self) -> None:
        self.store.leases.pop(id(self), None)


def is_in_store(array: Any) -> bool:
    """Whether it is a run's present, or a NumPy view of one."""
    return isinstance(getattr(getattr(array, "base", None), "base", None), Lease)


class KeptCache:
    """A model's stores."""

    def __init__(self, plan: Plan, cache: CachePlan, memory_bytes: int) -> None:
        self._plan, self._memory_bytes = cache, memory_bytes
        presents = [tensor for tensor in cache.tensors if tensor.past]
        names = {buffer: name for name, buffer in plan.outputs.items()}
        self.outputs = [names[tensor.buffer] for tensor in presents]
        """The presents' names, in the order of `presents`."""
        self.positions = list(map(list(plan.outputs).index, self.outputs))
        self._first_past = plan.inputs.index(presents[0].past)
        self._branch = cache.branch and (plan.inputs.index(cache.branch[0]), cache.branch[1])
        kinds = groupby(presents, lambda tensor: (tensor.heads, tensor.depth, tensor.dtype))
        self._groups = [
            (len(list(members)), heads, depth, numpy_type(dtype))
            for (heads, depth, dtype), members in kinds
        ]
        self._stores: weakref.WeakValueDictionary[int, Store] = weakref.WeakValueDictionary()
        self._recent: list[Store] = []

    def serves(self, inputs: Sequence[Any]) -> bool:
        """Whether a run takes the branch that has the cache."""
        if self._branch is None:
            return True
        flag = inputs[self._branch[0]]
        return type(flag) is np.ndarray and flag.size == 1 and bool(flag.item()) == self._branch[1]

    def source(self, inputs: Sequence[Any]) -> tuple[Store | None, int]:
        """The store in which the first past starts, with its spare rows.

        Generated code checks that each past is the view of it that it should be.
        """
        past = inputs[self._first_past]
        if type(past) is not np.ndarray or past.ndim != 4:
            return None, 0
        store = self._stores.get(past.ctypes.data)
        if store is None or not 0 < past.shape[2] < store.capacity:
            return None, 0
        return store, store.capacity - past.shape[2]

    def lease(self, source: Store | None, batch: int, past: int, keys: int) -> Lease | None:
        """Room for a run's presents: over its pasts if it can be. None if dense ones must do."""
        if source and past < keys < source.capacity and not source.is_ragged:
            lease = Lease(source, keys)
            if source.held_beyond(past) == 1:
                return lease
        capacity = (keys + keys // 2) // _CAPACITY_STEP * _CAPACITY_STEP + _CAPACITY_STEP
        if not 0 < keys * batch * self._plan.offsets[-1] <= self._memory_bytes // 2:
            return None
        lease = self._unused(batch, keys, capacity) or self._new(batch, keys, capacity)
        lease.store.is_ragged = source is not None and source.is_ragged
        return lease

    def presents(self, lease: Lease) -> list[Array]:
        store, base = lease.store, np.asarray(lease)
        views: list[Array] = []
        offset = 0
        for count, heads, depth, dtype in self._groups:
            shape = count, store.batch, heads, store.capacity, depth
            views.extend(np.ndarray(shape, dtype, base, offset)[:, :, :, : lease.keys])
            offset += math.prod(shape) * dtype.itemsize
        return views

    def close(self) -> None:
        """A store lasts for as long as a caller holds a view of it."""
        self._recent = []

    def _unused(self, batch: int, keys: int, capacity: int) -> Lease | None:
        """New memory would cost a page fault every few rows."""
        for store in self._recent:
            # A short cache that is kept must not hold on to a long store.
            if store.batch == batch and keys < store.capacity <= 4 * capacity:
                lease = Lease(store, keys)
                if store.held_beyond(0) == 1:
                    return lease
        return None

    def _new(self, batch: int, keys: int, capacity: int) -> Lease:
        lease = Lease(Store(self._plan, batch, capacity), keys)
        self._stores[lease.store.address] = lease.store
        self._recent = [lease.store, *self._recent[: _KEPT_STORES - 1]]
        return lease
