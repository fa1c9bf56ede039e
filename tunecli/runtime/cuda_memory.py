"""A model's memory on a GPU, and the copies between it and the host's arrays."""

from collections.abc import Mapping

import numpy as np

from tunecli.ops.task import Array
from tunecli.runtime.cuda_calls import Region
from tunecli.targets.cuda.gpu import Gpu

_MOST_PINNED = 1 << 22
"""The driver overlaps a larger array's copy on the host with its transfer, a piece at a time."""


class Allocation:
    """Memory that may outlive its model."""

    def __init__(self, ordinal: int, capacity: int) -> None:
        gpu = Gpu(ordinal)
        gpu.close_with(self)
        self.address, self.capacity = gpu.allocate(capacity), capacity


class GpuMemory:
    """Each region grows to the largest run so far, and loses what it held when it does.

    Arrays go through pinned memory, so no copy holds the host up. Callers are never given that
    memory, since a forked child could not read it.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.starts: dict[Region, int] = {}
        self._own: dict[Region, tuple[int, int]] = {}
        self._pinned: dict[object, Array] = {}
        self._arriving: list[tuple[Array, Array]] = []

    def reserve(self, needs: Mapping[Region, int]) -> None:
        for region, nbytes in needs.items():
            start, capacity = self._own.get(region, (0, -1))
            if nbytes > capacity:
                if region in self._own:
                    self.wait()
                    self._gpu.free(self._own.pop(region)[0])
                    nbytes += nbytes // 4
                start = self._gpu.allocate(nbytes)
                self._own[region] = start, nbytes
            self.starts[region] = start

    def upload(self, key: object, address: int, array: Array) -> None:
        """Queue a copy. Those under way at once need different keys."""
        staged = self._staging(key, array)
        if staged is not array:
            np.copyto(staged, array)
        self._gpu.upload(address, staged)

    def download(self, key: object, array: Array, address: int) -> None:
        """Queue a copy, which is complete after `wait`."""
        staged = self._staging(key, array)
        self._gpu.download(staged, address)
        if staged is not array:
            self._arriving.append((array, staged))

    def wait(self) -> None:
        arriving, self._arriving = self._arriving, []
        self._gpu.wait()
        for array, staged in arriving:
            np.copyto(array, staged)

    def _staging(self, key: object, array: Array) -> Array:
        if not 0 < array.nbytes <= _MOST_PINNED:
            return array
        if key in self._pinned and self._pinned[key].nbytes < array.nbytes:
            self.wait()
            self._gpu.free(self._pinned.pop(key).ctypes.data)
        if key not in self._pinned:
            self._pinned[key] = self._gpu.pinned(1 << (array.nbytes - 1).bit_length())
        return np.ndarray(array.shape, array.dtype, self._pinned[key].data)
