"""A GPU as a device."""

import os
from collections.abc import Mapping
from functools import cached_property, partial

import numpy as np

from tunecli.artifact.plan import ALIGNMENT
from tunecli.measure.buffers import GuardedBuffer
from tunecli.measure.device import Device, WrongAnswerError
from tunecli.measure.emulation import EmulatedDevice
from tunecli.measure.open_sizes import typical_sizes
from tunecli.measure.protocol import Checker
from tunecli.ops.cache import SPARE
from tunecli.ops.task import Task
from tunecli.runtime.cuda_checks import Verdicts, kernel_digest
from tunecli.schedules.backend import Binary
from tunecli.targets.cuda.emulator import UNINITIALISED
from tunecli.targets.cuda.gpu import Gpu, Graph, LoadedKernel
from tunecli.targets.target import CudaTarget

# Events resolve half a microsecond, and starting a graph takes several.
_SAMPLE_S = 1e-3
_MOST_REPEATS = 200
_SHORTEST_S = 1e-9
_KEPT_KERNELS = 256


def open_gpu(target: CudaTarget, index: int, emulate: bool) -> Device:
    if emulate:
        return EmulatedDevice()
    # Thousands of candidates would push the user's own programs out of the driver's cache.
    os.environ.setdefault("CUDA_CACHE_DISABLE", "1")
    return CudaDevice(target, index)


class CudaDevice:
    checker: Checker = "native"

    def __init__(self, target: CudaTarget, ordinal: int) -> None:
        self._ordinal, self._l2_bytes = ordinal, target.l2_bytes
        # This keeps the context alive between kernels.
        self._gpu = Gpu(ordinal)
        self._ballast = self._gpu.allocate(2 * self._l2_bytes), 2 * self._l2_bytes
        self._verdicts = Verdicts(ordinal)
        self._loaded: dict[Binary, LoadedKernel] = {}
        """With the latest in use last."""

    def bind(
        self, binary: Binary, task: Task, buffers: Mapping[str, GuardedBuffer], weight_bytes: int
    ) -> "_Kernel":
        # A lone operator meets its weights as a timing loop leaves them, and so does a small model.
        own_bytes = sum(operand.nbytes for operand in task.inputs if operand.constant)
        cold = own_bytes > 0 and weight_bytes > max(own_bytes, self._l2_bytes // 2)
        loaded, gpu = self._load(binary).at(typical_sizes(task)), Gpu(self._ordinal)
        try:
            return _Kernel(gpu, loaded, task, buffers, self._ballast if cold else None)
        except BaseException:
            gpu.close()
            raise

    def note_pass(self, task: Task, binary: Binary) -> None:
        self._verdicts.record(kernel_digest(task.name, binary.code, binary.launch))

    def _load(self, binary: Binary) -> LoadedKernel:
        """Assembling takes longer than timing, and a task's yardstick is in each of its trials."""
        loaded = self._loaded.pop(binary, None) or self._gpu.load(binary.code, binary.launch)
        self._loaded[binary] = loaded
        if len(self._loaded) > _KEPT_KERNELS:
            self._gpu.free(self._loaded.pop(next(iter(self._loaded))).module)
        return loaded


class _Kernel:
    """Its operands are on the GPU together with their guards."""

    def __init__(
        self,
        gpu: Gpu,
        loaded: LoadedKernel,
        task: Task,
        buffers: Mapping[str, GuardedBuffer],
        ballast: tuple[int, int] | None,
    ) -> None:
        """`ballast` is the address and size of memory whose filling empties the cache."""
        self._gpu, self._ballast = gpu, ballast
        self._launch = partial(gpu.launch, loaded)
        self._scratch = GuardedBuffer((loaded.launches.scratch_bytes,), "uint8", writable=True)
        self._buffers = [*(buffers[one.name] for one in task.inputs + task.outputs), self._scratch]
        self._starts, self._addresses = [], []
        for buffer in self._buffers:
            # On the GPU an array is aligned as a model's would be, wherever it lies on the host.
            before = buffer.address - buffer.raw.ctypes.data
            start = gpu.allocate(buffer.raw.nbytes + ALIGNMENT) + -before % ALIGNMENT
            self._starts.append(start)
            self._addresses.append(start + before)
        self._table = 0
        if SPARE in task.symbols:
            # In a model, a kernel that reads a decoder's cache finds its sizes in a table.
            sizes = np.array(loaded.sizes, np.int64)
            self._table = gpu.allocate(sizes.nbytes)
            gpu.upload(self._table, sizes)
            gpu.wait()
        self._constants = [at for at, operand in enumerate(task.inputs) if operand.constant]

    def run(self) -> bool:
        self._scratch.array.fill(UNINITIALISED)
        self._upload()
        self._launch(self._addresses, self._table)
        self._gpu.wait()
        for buffer, start in zip(self._buffers, self._starts, strict=True):
            self._gpu.download(buffer.raw, start)
        self._gpu.wait()
        if damage := self._scratch.damage("its scratch"):
            raise WrongAnswerError(damage)
        return True

    def sample(self) -> float:
        graph, repeats = self._batch
        # The GPU is busy with this while the host queues what is timed.
        self._gpu.replay(graph)
        if self._ballast is not None:
            self._gpu.fill(*self._ballast)
        return max(self._gpu.time([graph])[0] / repeats, _SHORTEST_S)

    def close(self) -> None:
        self._gpu.close()

    def _upload(self) -> None:
        for buffer, start in zip(self._buffers, self._starts, strict=True):
            self._gpu.upload(start, buffer.raw)
        self._gpu.wait()

    @cached_property
    def _batch(self) -> tuple[Graph, int]:
        """A graph of enough launches to be timed well, and their number."""
        self._upload()
        alone = self._record([self._addresses])
        once_s = min(self._gpu.time([alone, alone]))
        repeats = min(int(_SAMPLE_S / max(once_s, _SHORTEST_S)) + 1, _MOST_REPEATS)
        turns = [self._addresses]
        if self._ballast is not None:
            # Each launch reads its own copy of the weights, until the first has left the cache.
            own_bytes = sum(self._buffers[at].nbytes for at in self._constants)
            copies = min(repeats - 1, self._ballast[1] // own_bytes)
            turns += [self._with_copied_constants() for _ in range(copies)]
        return self._record([turns[turn % len(turns)] for turn in range(repeats)]), repeats

    def _with_copied_constants(self) -> list[int]:
        addresses = list(self._addresses)
        for at in self._constants:
            addresses[at] = self._gpu.allocate(self._buffers[at].nbytes)
            self._gpu.copy(addresses[at], self._addresses[at], self._buffers[at].nbytes)
        return addresses

    def _record(self, calls: list[list[int]]) -> Graph:
        def queue() -> None:
            for addresses in calls:
                self._launch(addresses)

        return self._gpu.record(queue)
