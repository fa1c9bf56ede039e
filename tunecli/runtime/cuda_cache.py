"""A decoder's cache on a GPU, for a caller whose arrays are on the host.

Each of the model's stores has a twin on the GPU. Kernels append to the twin, and only the rows that
they wrote come back. So a past that the model itself returned is never sent again.
"""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from tunecli.artifact.plan import CachePlan
from tunecli.errors import InputError
from tunecli.ops.cache import PAST_SPARE, SPARE
from tunecli.ops.strided import dense_strides
from tunecli.ops.task import Array, numpy_type
from tunecli.runtime.cache import KeptCache, Lease, Store
from tunecli.runtime.cuda import CudaExecutor
from tunecli.runtime.cuda_memory import Allocation
from tunecli.runtime.inputs import bind_inputs, conform
from tunecli.runtime.outputs import filled_output
from tunecli.runtime.stages import StepTime, run_stages
from tunecli.sizes import substitute
from tunecli.targets.cpu.cores import memory_bytes
from tunecli.targets.cuda.dlpack import DeviceArray
from tunecli.targets.cuda.gpu import Gpu


class _Twin:
    """Its arrays include their spare rows, of which kernels are told by their symbols."""

    def __init__(self, cache: CachePlan, store: Store, ordinal: int) -> None:
        memory, rows = Allocation(ordinal, store.nbytes), store.batch * store.capacity
        arrays = [
            DeviceArray(
                memory.address + rows * offset,
                (store.batch, tensor.heads, store.capacity, tensor.depth),
                numpy_type(tensor.dtype),
                ordinal,
                memory,
            )
            for tensor, offset in zip(cache.tensors, cache.offsets, strict=False)
        ]
        pairs = list(zip(cache.tensors, arrays, strict=True))
        self.pasts = {tensor.past: array for tensor, array in pairs}
        self.presents = {tensor.buffer: array for tensor, array in pairs}
        self.latest: list[weakref.ref[Array]] = []
        """The presents of the last run that wrote it."""
        self._to_host = store.address - memory.address

    def holds(self, given: Mapping[str, Any], positions: int) -> bool:
        """Whether every past is its store's own view of that tensor."""
        pasts = [given[name] for name in self.pasts]
        if self.latest and all(own() is past for own, past in zip(self.latest, pasts, strict=True)):
            return True
        return all(
            type(past) is np.ndarray
            and (past.shape, past.dtype) == ((*own.shape[:2], positions, own.shape[3]), own.dtype)
            and past.strides == tuple(step * past.itemsize for step in dense_strides(own.shape))
            and past.ctypes.data == own.address + self._to_host
            for past, own in zip(pasts, self.pasts.values(), strict=True)
        )

    def fetch(self, gpu: Gpu, first: int, stop: int) -> None:
        """Some rows of every head, in one copy for all neighbouring tensors of one width."""
        for width, run in groupby(
            self.pasts.values(), lambda own: own.shape[3] * own.dtype.itemsize
        ):
            arrays = list(run)
            start, pitch = arrays[0].address + first * width, arrays[0].shape[2] * width
            heads = sum(own.shape[0] * own.shape[1] for own in arrays)
            gpu.download_rows(start + self._to_host, start, (stop - first) * width, pitch, heads)
        gpu.wait()


class CachedRuns:
    """Of a plan without fallbacks."""

    def __init__(self, executor: CudaExecutor, cache: CachePlan) -> None:
        self._executor, self._cache = executor, cache
        self._plan = plan = executor.artifact.plan
        self._kept = KeptCache(plan, cache, memory_bytes())
        self._twins = weakref.WeakKeyDictionary[Store, _Twin]()
        later = {tensor.past for tensor in cache.tensors[1:]}
        self._one_past = replace(
            plan, inputs=tuple(name for name in plan.inputs if name not in later)
        )
        """The pasts in a store agree with each other, so one of them gives their sizes."""

    def serves(self, inputs: Sequence[Any], outputs: Mapping[str, Any]) -> bool:
        return self._kept.serves(inputs) and outputs.keys().isdisjoint(self._kept.outputs)

    def run(
        self, inputs: Sequence[Any], outputs: Mapping[str, Any], times: list[StepTime] | None
    ) -> list[Any]:
        plan, cache = self._plan, self._cache
        given = dict(zip(plan.inputs, inputs, strict=True))
        with self._executor.context():
            source, spare = self._kept.source(inputs)
            pasts: Mapping[str, DeviceArray] = {}
            if source and self._twins[source].holds(given, source.capacity - spare):
                pasts = self._twins[source].pasts
            else:
                source, spare = None, 0
            for name in plan.inputs:
                if name not in pasts:
                    given[name] = conform(name, given[name], plan.buffers[name])
            sizes = bind_inputs(self._one_past if source else plan, given) | {
                PAST_SPARE.name: spare
            }
            arrays = {**given, **pasts}
            lengths = substitute((cache.batch, cache.past, cache.keys), sizes)
            lease = self._kept.lease(source, *lengths)
            is_in_place = lease is not None and lease.store is source
            try:
                results = self._run(arrays, sizes, lease, lengths[1] if is_in_place else 0, times)
            except InputError:
                if source is None or not is_in_place:
                    raise
                if times:
                    times.clear()
                with source.found_ragged():
                    results = self._run(arrays, sizes, self._kept.lease(source, *lengths), 0, times)
        pairs = zip(plan.outputs, results, strict=True)
        return [filled_output(name, outputs, result) for name, result in pairs]

    def _run(
        self,
        arrays: Mapping[str, Any],
        sizes: Mapping[str, int],
        lease: Lease | None,
        held: int,
        times: list[StepTime] | None,
    ) -> list[Any]:
        """`held` is the number of positions that the lease's store has already."""
        executor = self._executor
        if lease is None:
            return run_stages(executor.artifact, executor, [[]], arrays, dict(sizes), times)
        store = lease.store
        if (twin := self._twins.get(store)) is None:
            twin = self._twins[store] = _Twin(self._cache, store, executor.gpu.ordinal)
        placed, spaced = (
            {**arrays, **twin.presents},
            {**sizes, SPARE.name: store.capacity - lease.keys},
        )
        results = run_stages(executor.artifact, executor, [[]], placed, spaced, times)
        twin.fetch(executor.gpu, held, lease.keys)
        presents = self._kept.presents(lease)
        twin.latest = list(map(weakref.ref, presents))
        for position, present in zip(self._kept.positions, presents, strict=True):
            results[position] = present
        return results
