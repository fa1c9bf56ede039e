"""The call of a user's CUDA kernel."""

import math
import os
from collections.abc import Callable
from functools import partial
from statistics import fmean

import numpy as np

from tunecli.errors import BuildError
from tunecli.ir.gpu.launch import Launch, Launches
from tunecli.measure.user.arguments import Arguments
from tunecli.measure.user.calls import Call, Outcome
from tunecli.schedules.backend import Binary
from tunecli.schedules.user.cuda_build import GridLaunch
from tunecli.targets.cuda.gpu import Gpu

_BATCH_S = 1e-3
_MOST_REPEATS = 50


class CudaHost:
    def __init__(self, ordinal: int) -> None:
        # Thousands of candidates would push the user's own programs out of the driver's cache.
        os.environ.setdefault("CUDA_CACHE_DISABLE", "1")
        self._gpu = Gpu(ordinal)
        self._memory: _Memory | None = None

    def bind(self, binary: Binary, arguments: Arguments) -> Call:
        if self._memory is None or self._memory.arguments is not arguments:
            if self._memory:
                self._memory.free()
            self._memory = _Memory(self._gpu, arguments)
        return _CudaCall(self._gpu, binary, self._memory)


class _Memory:
    """The arrays with their guards on the GPU, and a clean copy of each one that is written."""

    def __init__(self, gpu: Gpu, arguments: Arguments) -> None:
        self._gpu, self.arguments = gpu, arguments
        arguments.restore()
        self._starts = {
            at: gpu.allocate(buffer.raw.nbytes) for at, buffer in arguments.buffers.items()
        }
        self._clean = {at: gpu.allocate(arguments.initial[at].nbytes) for at in arguments.written}
        for place, start in self._starts.items():
            gpu.upload(start, arguments.buffers[place].raw)
        for place, address in self._clean.items():
            gpu.upload(address, arguments.initial[place])
        gpu.wait()

    def address(self, place: int) -> int:
        buffer = self.arguments.buffers[owner := self.arguments.owner(place)]
        return self._starts[owner] + buffer.address - buffer.raw.ctypes.data

    def restore(self) -> None:
        for place, clean in self._clean.items():
            self._gpu.copy(self.address(place), clean, self.arguments.initial[place].nbytes)

    def download(self) -> None:
        for place, start in self._starts.items():
            self._gpu.download(self.arguments.buffers[place].raw, start)
        self._gpu.wait()

    def free(self) -> None:
        for address in (*self._starts.values(), *self._clean.values()):
            self._gpu.free(address)


class _CudaCall:
    def __init__(self, gpu: Gpu, binary: Binary, memory: _Memory) -> None:
        launch: GridLaunch = binary.launch
        self._gpu, self._memory, self._repeats = gpu, memory, 1
        needs = Launch(launch.symbol, 1, 1, math.prod(launch.block), launch.shared_bytes)
        self._loaded = gpu.load(binary.code, Launches((needs,), 0))
        for place, symbol in launch.variables:
            address, size = gpu.variable(self._loaded, symbol)
            values = memory.arguments.initial[memory.arguments.owner(place)]
            if values.nbytes > size:
                self.close()
                raise BuildError(f"the variable {symbol} holds {size} bytes, not {values.nbytes}")
            gpu.upload(address, values)
        passed = [
            np.frombuffer(value, np.uint8)
            if isinstance(value, bytes)
            else np.array([memory.address(value)], np.uint64)
            for value in launch.values
        ]
        shape = (*launch.grid, *launch.block, launch.shared_bytes)
        self._launch = partial(
            gpu.launch_grid, self._loaded.functions[launch.symbol], shape, passed
        )

    def run(self) -> Outcome:
        self._memory.restore()
        self._launch()
        self._gpu.wait()
        self._memory.download()
        return Outcome(None)

    def time(self) -> float:
        """The mean of a batch, which resolves less than an event's half microsecond.

        The first launch only wakes the GPU.
        """
        pair: list[Callable[[], None]] = [self._memory.restore, self._launch]
        steps = pair * (1 + self._repeats)
        seconds = fmean(self._gpu.time_each(steps)[3::2])
        self._repeats = min(int(_BATCH_S / max(seconds, 1e-9)) + 1, _MOST_REPEATS)
        return seconds

    def close(self) -> None:
        self._gpu.free(self._loaded.module)
