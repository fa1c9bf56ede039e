"""A decoder's cache on a GPU, for a caller whose arrays are on the host.

Each of the model's stores has a twin on the GPU. Kernels append to the twin, and only the rows that
they wrote come back. So a past that the model itself returned is never sent again.
"""

import weakref
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from tunecli.artifact.plan import CachedTensor, CachePlan
from tunecli.errors import InputError
from tunecli.ops.cache import PAST_SPARE, SPARE
from tunecli.ops.strided import dense_strides
from tunecli.ops.task import numpy_type
from tunecli.runtime.cache import KeptCache, Lease, Store
from tunecli.runtime.cuda import CudaExecutor
from tunecli.runtime.cuda_memory import Allocation
from tunecli.runtime.inputs import bind_inputs, conform
from tunecli.runtime.outputs import filled_output
from tunecli.runtime.stages import StepTime, run_stages
from tunecli.sizes import substitute
from tunecli.targets.cpu.cores import memory_bytes
from tunecli.targets.cuda.dlpack import DeviceArray


class CachedRuns:
    """Of a plan without fallbacks."""

    def __init__(self, executor: CudaExecutor, cache: CachePlan) -> None:
        self._executor, self._plan, self._cache = executor, executor.artifact.plan, cache
        self._kept = KeptCache(self._plan, cache, memory_bytes())
        self._tensors = list(zip(cache.tensors, cache.offsets, strict=False))
        self._twins = weakref.WeakKeyDictionary[Store, Allocation]()

    def serves(self, inputs: Sequence[Any], outputs: Mapping[str, Any]) -> bool:
        return self._kept.serves(inputs) and outputs.keys().isdisjoint(self._kept.outputs)

    def run(
        self, inputs: Sequence[Any], outputs: Mapping[str, Any], times: list[StepTime] | None
    ) -> list[Any]:
        plan, cache = self._plan, self._cache
        given = dict(zip(plan.inputs, inputs, strict=True))
        with self._executor.context():
            source, spare = self._kept.source(inputs)
            arrays: dict[str, Any] = {}
            if source and self._holds(source, given, source.capacity - spare):
                arrays = self._in_twin(source, source.capacity - spare, "past")
            else:
                source, spare = None, 0
            for name in given.keys() - arrays.keys():
                arrays[name] = conform(name, given[name], plan.buffers[name])
            sizes = bind_inputs(plan, arrays) | {PAST_SPARE.name: spare}
            lengths = substitute((cache.batch, cache.past, cache.keys), sizes)
            lease = self._kept.lease(source, *lengths)
            try:
                results = self._run(arrays, sizes, lease, source, times)
            except InputError:
                if lease is None or lease.store is not source:
                    raise
                # A padded sequence's new rows may belong among the past ones, which must not
                # change. Any other error comes again.
                source.is_ragged = True
                if times:
                    times.clear()
                results = self._run(
                    arrays, sizes, self._kept.lease(source, *lengths), source, times
                )
        return [
            filled_output(name, outputs, own)
            for name, own in zip(plan.outputs, results, strict=True)
        ]

    def _run(
        self,
        arrays: Mapping[str, Any],
        sizes: Mapping[str, int],
        lease: Lease | None,
        source: Store | None,
        times: list[StepTime] | None,
    ) -> list[Any]:
        executor = self._executor
        if lease is None:
            return run_stages(executor.artifact, executor, [[]], arrays, dict(sizes), times)
        store = lease.store
        if store not in self._twins:
            self._twins[store] = Allocation(executor.gpu.ordinal, store.nbytes)
        placed = {**arrays, **self._in_twin(store, lease.keys, "buffer")}
        spaced = {**sizes, SPARE.name: store.capacity - lease.keys}
        results = run_stages(executor.artifact, executor, [[]], placed, spaced, times)
        self._fetch(
            store, substitute(self._cache.past, sizes) if store is source else 0, lease.keys
        )
        for position, present in zip(self._kept.positions, self._kept.presents(lease), strict=True):
            results[position] = present
        return results

    def _holds(self, store: Store, given: Mapping[str, Any], positions: int) -> bool:
        """Whether every past is the store's own view of its tensor."""
        rows = store.batch * store.capacity
        for tensor, offset in self._tensors:
            past, dtype = given[tensor.past], numpy_type(tensor.dtype)
            strides = dense_strides((store.batch, tensor.heads, store.capacity, tensor.depth))
            if not (
                type(past) is np.ndarray
                and (past.shape, past.dtype) == (_shape(store, tensor, positions), dtype)
                and past.strides == tuple(stride * dtype.itemsize for stride in strides)
                and past.ctypes.data == store.address + rows * offset
            ):
                return False
        return True

    def _in_twin(self, store: Store, positions: int, role: str) -> dict[str, DeviceArray]:
        """By the buffers of the pasts or the presents. Kernels know of the spare rows in them."""
        twin, rows = self._twins[store], store.batch * store.capacity
        return {
            getattr(tensor, role): DeviceArray(
                twin.address + rows * offset,
                _shape(store, tensor, positions),
                numpy_type(tensor.dtype),
                self._executor.gpu.ordinal,
                twin,
            )
            for tensor, offset in self._tensors
        }

    def _fetch(self, store: Store, first: int, stop: int) -> None:
        """Some rows of every head, in one copy for all neighbouring tensors of one width."""
        gpu, twin, rows = self._executor.gpu, self._twins[store], store.batch * store.capacity
        for width, run in groupby(self._tensors, lambda pair: _row_bytes(pair[0])):
            tensors, offsets = zip(*run, strict=True)
            start = rows * offsets[0] + first * width
            heads = store.batch * sum(tensor.heads for tensor in tensors)
            ends = store.address + start, twin.address + start
            gpu.download_rows(*ends, (stop - first) * width, store.capacity * width, heads)
        gpu.wait()


def _shape(store: Store, tensor: CachedTensor, positions: int) -> tuple[int, ...]:
    return store.batch, tensor.heads, positions, tensor.depth


def _row_bytes(tensor: CachedTensor) -> int:
    return tensor.depth * numpy_type(tensor.dtype).itemsize
