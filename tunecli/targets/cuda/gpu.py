"""Memory, kernels, graphs and timing on one GPU."""

import ctypes
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from tunecli.errors import InvalidScheduleError
from tunecli.ir.gpu.launch import Launch, Launches
from tunecli.ops.task import Array
from tunecli.targets.cuda.driver import CudaError, open_driver

_JIT_LOG_BYTES = 4096
_SHARED_WITHOUT_ASKING = 48 << 10

Graph: TypeAlias = Any
"""The driver's handle of an instantiated graph."""


@dataclass(frozen=True)
class LoadedKernel:
    module: Any
    launches: Launches
    functions: Mapping[str, Any]
    """The driver's handles, by the launch's symbol."""
    sizes: tuple[int, ...] = ()

    def at(self, sizes: Mapping[str, int]) -> "LoadedKernel":
        """Ready to launch at these values of its symbols."""
        values = tuple(sizes[name] for name in self.launches.symbols)
        return replace(self, launches=self.launches.at(sizes), sizes=values)


class Gpu:
    """A stream in a GPU's primary context, and all that was made through it, until `close`.

    The context is current only during a call. So any thread may make one, and other users of the
    GPU in the process, such as PyTorch, find their own context as they left it.
    """

    def __init__(self, ordinal: int) -> None:
        self.ordinal, self._driver = ordinal, open_driver()
        self._api = self._driver.api
        self._device = self._driver.call("cuDeviceGet", ordinal)
        self._context = self._driver.call("cuDevicePrimaryCtxRetain", self._device)
        self._owned: dict[int, tuple[str, Any]] = {}
        self._events: list[Any] = []
        try:
            flags = int(self._api.CUstream_flags.CU_STREAM_NON_BLOCKING)
            self._stream = self._own("cuStreamDestroy", self._call("cuStreamCreate", flags))
        except CudaError:
            self.close()
            raise

    @property
    def stream(self) -> int:
        return int(self._stream)

    def close_with(self, owner: object) -> None:
        """Close when the owner is dropped, but not in a forked child, which may not use CUDA."""
        process = os.getpid()
        weakref.finalize(
            owner, lambda: self.close() if os.getpid() == process else None
        ).atexit = False

    def pinned(self, size: int) -> Array:
        """New bytes on the host that the GPU can reach by itself."""
        address = int(self._own("cuMemFreeHost", self._call("cuMemAllocHost", size)))
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def allocate(self, size: int) -> int:
        """The address of new memory, which is a multiple of 256."""
        # The driver refuses a size of zero.
        return int(self._own("cuMemFree", self._call("cuMemAlloc", max(size, 1))))

    def upload(self, address: int, array: Array) -> None:
        """Queue a copy of a dense array, which must not change before the next `wait`."""
        if array.nbytes:
            self._call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, self._stream)

    def download(self, array: Array, address: int) -> None:
        """Queue a copy into a dense array, which is complete after the next `wait`."""
        if array.nbytes:
            self._call("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, self._stream)

    def download_rows(self, host: int, address: int, width: int, pitch: int, count: int) -> None:
        """As `download`, for rows of `width` bytes that start `pitch` apart on both sides."""
        rows, kinds = self._api.CUDA_MEMCPY2D(), self._api.CUmemorytype
        rows.srcMemoryType, rows.srcDevice = kinds.CU_MEMORYTYPE_DEVICE, address
        rows.dstMemoryType, rows.dstHost = kinds.CU_MEMORYTYPE_HOST, host
        rows.srcPitch = rows.dstPitch = pitch
        rows.WidthInBytes, rows.Height = width, count
        if width and count:
            self._call("cuMemcpy2DAsync", rows, self._stream)

    def copy(self, destination: int, source: int, size: int) -> None:
        if size:
            self._call("cuMemcpyDtoDAsync", destination, source, size, self._stream)

    def fill(self, address: int, size: int) -> None:
        """Queue the zeroing of some bytes."""
        self._call("cuMemsetD8Async", address, 0, size, self._stream)

    def load(self, ptx: bytes, launches: Launches) -> LoadedKernel:
        """Have the driver assemble a kernel. Raises InvalidScheduleError if it cannot start."""
        option = self._api.CUjit_option
        names = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        log = bytearray(_JIT_LOG_BYTES)
        image = np.frombuffer(ptx + b"\0", np.uint8)
        try:
            module = self._call("cuModuleLoadDataEx", image.ctypes.data, 2, names, [log, len(log)])
        except CudaError as error:
            function, code, detail = error.args
            said = log.partition(b"\0")[0].decode(errors="replace")
            raise CudaError(function, code, f"{detail}\n{said}".strip()) from None
        self._own("cuModuleUnload", module)
        try:
            functions = {one.symbol: self._function(module, one) for one in launches.grids}
        except BaseException:
            self.free(module)
            raise
        return LoadedKernel(module, launches, functions)

    def launch(
        self, kernel: LoadedKernel, addresses: Sequence[int], table: int = 0, overlap: bool = False
    ) -> None:
        """Queue a kernel on its operands and its scratch.

        One that was built for it may `overlap` the end of the launch before it.
        """
        values = np.array([*addresses, *kernel.sizes, table], np.int64)
        # The driver takes the address of each argument, and has copied them when it returns.
        places = values.ctypes.data + values.itemsize * np.arange(len(values), dtype=np.uint64)
        for launch in kernel.launches.grids:
            function = kernel.functions[launch.symbol]
            if overlap:
                config = self._overlapping(launch)
                self._call("cuLaunchKernelEx", config, function, places.ctypes.data, 0)
                continue
            shape = (launch.blocks, launch.parts, 1, launch.threads, 1, 1, launch.shared_bytes)
            self._call("cuLaunchKernel", function, *shape, self._stream, places.ctypes.data, 0)

    def launch_grid(self, function: Any, shape: Sequence[int], values: Sequence[Array]) -> None:
        """Queue any kernel. `shape` is the grid's sides, the block's, and its shared bytes."""
        places = np.array([value.ctypes.data for value in values], np.uint64)
        self._call("cuLaunchKernel", function, *shape, self._stream, places.ctypes.data, 0)

    def variable(self, kernel: LoadedKernel, symbol: str) -> tuple[int, int]:
        """The address and the size of a `__constant__` or `__device__` variable."""
        address, size = self._call("cuModuleGetGlobal", kernel.module, symbol.encode())
        return int(address), size

    def record(self, queue: Callable[[], None]) -> Graph:
        """A graph of the launches and device copies that `queue` makes. None of them runs yet."""
        # The garbage collector may free another model on this thread at any moment. The stricter
        # modes refuse that, and spoil the capture.
        mode = self._api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self._call("cuStreamBeginCapture", self._stream, mode)
        try:
            queue()
        except BaseException:
            # The stream is of no use while it captures, and the first error is the cause.
            with suppress(CudaError):
                self._own("cuGraphDestroy", self._call("cuStreamEndCapture", self._stream))
            raise
        graph = self._own("cuGraphDestroy", self._call("cuStreamEndCapture", self._stream))
        ready = self._own("cuGraphExecDestroy", self._call("cuGraphInstantiate", graph, 0))
        self.free(graph)
        return ready

    def replay(self, graph: Graph) -> None:
        self._call("cuGraphLaunch", graph, self._stream)

    def time(self, graphs: Sequence[Graph]) -> list[float]:
        """Replay graphs in turn, and give the seconds that each took on the GPU's own clock.

        An idle GPU also counts the host's delay in submitting one, so queue other work first.
        """
        events = self._events_around(len(graphs))
        self._call("cuEventRecord", events[0], self._stream)
        for graph, end in zip(graphs, events[1:], strict=True):
            self.replay(graph)
            self._call("cuEventRecord", end, self._stream)
        return self._between(events)

    def time_each(self, steps: Sequence[Callable[[], None]]) -> list[float]:
        """Run what each step queues once, and give its seconds.

        They are all one graph, because the host takes longer to queue most kernels than they run.
        """
        events = self._events_around(len(steps))
        as_node = int(self._api.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL)

        def queue() -> None:
            self._call("cuEventRecordWithFlags", events[0], self._stream, as_node)
            for step, end in zip(steps, events[1:], strict=True):
                step()
                self._call("cuEventRecordWithFlags", end, self._stream, as_node)

        graph = self.record(queue)
        try:
            self.replay(graph)
            return self._between(events)
        finally:
            self.free(graph)

    def wait(self) -> None:
        """Finish all that is queued. A kernel's fault is raised here."""
        self._call("cuStreamSynchronize", self._stream)

    def free(self, handle: Any) -> None:
        """Give back memory, a module or a graph that nothing queued still needs.

        After a fault the driver refuses to, and the process's end does it.
        """
        with suppress(CudaError):
            self._call(*self._owned.pop(int(handle)))

    def close(self) -> None:
        """Free everything."""
        if self._context is None:
            return
        for handle in reversed(list(self._owned)):
            self.free(handle)
        with suppress(CudaError):
            self._driver.call("cuDevicePrimaryCtxRelease", self._device)
        self._context = None

    def _overlapping(self, launch: Launch) -> Any:
        attribute, names = self._api.CUlaunchAttribute(), self._api.CUlaunchAttributeID
        attribute.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config = self._api.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, launch.parts, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
        config.sharedMemBytes, config.hStream = launch.shared_bytes, self._stream
        config.attrs, config.numAttrs = [attribute], 1
        return config

    def _events_around(self, count: int) -> list[Any]:
        while len(self._events) <= count:
            self._events.append(self._own("cuEventDestroy", self._call("cuEventCreate", 0)))
        return self._events[: count + 1]

    def _between(self, events: Sequence[Any]) -> list[float]:
        self.wait()
        return [self._call("cuEventElapsedTime", *pair) / 1e3 for pair in pairwise(events)]

    def _function(self, module: Any, launch: Launch) -> Any:
        attribute = self._api.CUfunction_attribute
        handle = self._call("cuModuleGetFunction", module, launch.symbol.encode())
        most = self._call(
            "cuFuncGetAttribute", attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, handle
        )
        if most < launch.threads:
            used = self._call("cuFuncGetAttribute", attribute.CU_FUNC_ATTRIBUTE_NUM_REGS, handle)
            raise InvalidScheduleError(
                f"at {used} registers a thread, this GPU runs {most} threads in a block, "
                f"and the kernel needs {launch.threads}"
            )
        if launch.shared_bytes > _SHARED_WITHOUT_ASKING:
            limit = (
                self._api.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
            )
            most = self._driver.call("cuDeviceGetAttribute", limit, self._device)
            if most < launch.shared_bytes:
                raise InvalidScheduleError(
                    f"this GPU gives a block {most} bytes of shared memory, and the kernel needs "
                    f"{launch.shared_bytes}; build it for this GPU with --target cuda"
                )
            size = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._call("cuFuncSetAttribute", handle, size, launch.shared_bytes)
        return handle

    def _own(self, release: str, handle: Any) -> Any:
        self._owned[int(handle)] = release, handle
        return handle

    def _call(self, function: str, *arguments: object) -> Any:
        self._driver.call("cuCtxPushCurrent", self._context)
        try:
            return self._driver.call(function, *arguments)
        finally:
            # Unchecked, so that it cannot hide the call's own error.
            self._api.cuCtxPopCurrent()
