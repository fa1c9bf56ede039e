"""A double of NVIDIA's driver, which keeps its documented rules and runs kernels in the emulator.

Work on a stream happens only when it is waited for, and a fault spoils the context for good.
"""

import ctypes
import hashlib
import itertools
import json
import os
import pickle
import threading
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from tunecli.ir.gpu.nvptx import NvptxKernel
from tunecli.schedules.cuda import render
from tunecli.sizes import substitute
from tunecli.targets.cuda import driver as bound
from tunecli.targets.cuda.compile import compile_for_emulator, compile_ptx
from tunecli.targets.cuda.emulator import Emulator, KernelFaultError, Region
from tunecli.targets.memory import aligned_zeros

GRAPH_START_S = 6e-6
EVENT_RESOLUTION_S = 5e-7


def enumeration(name, prefix, **members):
    return IntEnum(name, {f"{prefix}_{key}": value for key, value in members.items()})


# fmt: off
class Enumerations:
    """The values are those of cuda.h."""

    CUresult = enumeration(
        "CUresult", "CUDA", SUCCESS=0, ERROR_INVALID_VALUE=1, ERROR_OUT_OF_MEMORY=2,
        ERROR_NO_DEVICE=100, ERROR_INVALID_CONTEXT=201, ERROR_INVALID_PTX=218,
        ERROR_INVALID_HANDLE=400, ERROR_NOT_READY=600, ERROR_ILLEGAL_ADDRESS=700,
        ERROR_LAUNCH_OUT_OF_RESOURCES=701, ERROR_SYSTEM_DRIVER_MISMATCH=803,
        ERROR_STREAM_CAPTURE_UNSUPPORTED=900,
    )
    CUdevice_attribute = enumeration(
        "CUdevice_attribute", "CU_DEVICE_ATTRIBUTE", MAX_THREADS_PER_BLOCK=1,
        MAX_REGISTERS_PER_BLOCK=12, MULTIPROCESSOR_COUNT=16, L2_CACHE_SIZE=38,
        COMPUTE_CAPABILITY_MAJOR=75, COMPUTE_CAPABILITY_MINOR=76,
        MAX_SHARED_MEMORY_PER_BLOCK_OPTIN=97,
    )
    CUfunction_attribute = enumeration(
        "CUfunction_attribute", "CU_FUNC_ATTRIBUTE", MAX_THREADS_PER_BLOCK=0, NUM_REGS=4,
        MAX_DYNAMIC_SHARED_SIZE_BYTES=8,
    )
    CUjit_option = enumeration(
        "CUjit_option", "CU_JIT", ERROR_LOG_BUFFER=5, ERROR_LOG_BUFFER_SIZE_BYTES=6
    )
    CUevent_record_flags = enumeration("CUevent_record_flags", "CU_EVENT_RECORD", EXTERNAL=1)
    CUlaunchAttributeID = enumeration(
        "CUlaunchAttributeID", "CU_LAUNCH_ATTRIBUTE", PROGRAMMATIC_STREAM_SERIALIZATION=6
    )
    CUmemorytype = enumeration("CUmemorytype", "CU_MEMORYTYPE", HOST=1, DEVICE=2)
    CUstream_flags = enumeration("CUstream_flags", "CU_STREAM", NON_BLOCKING=1)
    CUstreamCaptureMode = enumeration(
        "CaptureMode", "CU_STREAM_CAPTURE_MODE", GLOBAL=0, THREAD_LOCAL=1, RELAXED=2
    )
# fmt: on


@dataclass(frozen=True)
class Card:
    name: str = "Double GPU"
    capability: int = 80
    shared_bytes: int = 163 << 10
    l2_bytes: int = 1 << 18
    overlapped_share: float = 0.5
    """Of a launch's time, where it may overlap the one before it."""
    races: bool = False
    """Such a launch gives a wrong value."""


class RefusalError(Exception):
    pass


def require(condition, code):
    if not condition:
        raise RefusalError(code)


@dataclass
class Function:
    emulator: Emulator
    launch: object
    arguments: int
    symbols: tuple
    spoilt_operand: int | None
    first_output: int
    waits: bool
    shared_bytes: int = 48 << 10


@dataclass
class Stream:
    queued: list = field(default_factory=list)
    captured: list | None = None
    relaxed: bool = False


def recording_sources(folder, emitted=render._emitted):
    """A stand-in for `render._emitted` that notes what each piece of PTX was made from."""

    def record(builder, task, config, target, symbol):
        k = emitted(builder, task, config, target, symbol)
        if builder is NvptxKernel:
            digest = hashlib.sha256(compile_ptx(k.module.text, target).encode()).hexdigest()
            Path(folder, digest).write_bytes(pickle.dumps((task, dict(config), target, symbol)))
        return k

    return record


class Driver:
    """Each method takes a driver function's inputs, and returns its output."""

    NO_CONTEXT = ("cuInit", "cuDriver", "cuDevice", "cuCtx")

    def __init__(self, sources, cards=(), version=12_080):
        self.sources, self.cards, self.version = Path(sources), list(cards), version
        self.calls, self.launched = [], []
        self.pinned, self.overlapped, self.uploaded_bytes = set(), 0, 0
        self.failures = {}
        """The error that each of these functions gives."""
        self.most_threads, self.launch_s, self.emulates_graphs = 1024, 2e-6, True
        self.objects, self.memory, self.contexts = {}, {}, 0
        self._handles, self._local = itertools.count(1000), threading.local()
        self._fault, self._clock = None, 0.0

    def call(self, name, *arguments):
        """The result's value, and the output."""
        self.calls.append(name)
        try:
            require(name not in self.failures, self.failures.get(name))
            if not name.startswith(self.NO_CONTEXT):
                require(self.stack, "INVALID_CONTEXT")
                require(not self._fault, self._fault)
            return 0, getattr(self, name)(*arguments)
        except RefusalError as refusal:
            return Enumerations.CUresult[f"CUDA_ERROR_{refusal}"].value, None

    @property
    def stack(self):
        return self._local.__dict__.setdefault("stack", [])

    def cuInit(self, flags):
        require(flags == 0, "INVALID_VALUE")
        require(self.cards, "NO_DEVICE")

    def cuDriverGetVersion(self):
        return self.version

    def cuDeviceGetCount(self):
        return len(self.cards)

    def cuDeviceGet(self, ordinal):
        require(ordinal < len(self.cards), "INVALID_VALUE")
        return ordinal

    def cuDeviceGetName(self, length, device):
        return (self.cards[device].name.encode() + b"\0").ljust(length, b" ")

    def cuDeviceGetUuid(self, device):
        return SimpleNamespace(bytes=bytes([device] * 16))

    def cuDeviceTotalMem(self, device):
        return 8 << 30

    def cuDeviceGetAttribute(self, attribute, device):
        card = self.cards[device]
        major, minor = divmod(card.capability, 10)
        known = {1: 1024, 12: 65536, 16: 8, 38: card.l2_bytes, 75: major, 76: minor}
        return (known | {97: card.shared_bytes})[attribute]

    def cuDevicePrimaryCtxRetain(self, device):
        self.contexts += 1
        return device + 1

    def cuDevicePrimaryCtxRelease(self, device):
        self.contexts -= 1

    def cuCtxPushCurrent(self, context):
        require(context and self.contexts, "INVALID_CONTEXT")
        self.stack.append(context)

    def cuCtxPopCurrent(self):
        return self.stack.pop()

    def cuMemAlloc(self, size):
        require(size, "INVALID_VALUE")
        self._require_no_capture()
        block = aligned_zeros(size)
        block.fill(0xFF)
        self.memory[block.ctypes.data] = block
        return block.ctypes.data

    def cuMemFree(self, address):
        self._require_no_capture()
        for stream in self._streams():
            self._finish(stream)
        require(self.memory.pop(address, None) is not None, "INVALID_VALUE")

    def cuMemAllocHost(self, size):
        self.pinned.add(address := self.cuMemAlloc(size))
        return address

    def cuMemFreeHost(self, address):
        require(address in self.pinned, "INVALID_VALUE")
        self.pinned.remove(address)
        self.cuMemFree(address)

    def cuMemcpyHtoDAsync(self, destination, source, size, stream):
        self.uploaded_bytes += size
        require(size <= self._room(destination), "INVALID_VALUE")
        self._queue(stream, partial(ctypes.memmove, destination, source, size))

    def cuMemcpyDtoHAsync(self, destination, source, size, stream):
        require(size <= self._room(source), "INVALID_VALUE")
        self._queue(stream, partial(ctypes.memmove, destination, source, size))

    def cuMemcpyDtoDAsync(self, destination, source, size, stream):
        require(size <= self._room(source), "INVALID_VALUE")
        self.cuMemcpyHtoDAsync(destination, source, size, stream)

    def cuMemcpy2DAsync(self, rows, stream):
        require((rows.srcMemoryType, rows.dstMemoryType) == (2, 1), "INVALID_VALUE")
        require(0 < rows.WidthInBytes <= min(rows.srcPitch, rows.dstPitch), "INVALID_VALUE")
        for row in range(rows.Height):
            source = rows.srcDevice + row * rows.srcPitch
            self.cuMemcpyDtoHAsync(
                rows.dstHost + row * rows.dstPitch, source, rows.WidthInBytes, stream
            )

    def cuMemsetD8Async(self, address, byte, size, stream):
        require(size <= self._room(address), "INVALID_VALUE")
        self._queue(stream, partial(ctypes.memset, address, byte, size))

    def cuModuleLoadDataEx(self, image, count, options, values):
        assert (count, options) == (2, [5, 6])
        source = self.sources / hashlib.sha256(ctypes.string_at(image)).hexdigest()
        if not source.exists():
            said = b"ptxas fatal : line 1: syntax error\0"[: values[1]]
            ctypes.memmove(values[0], said, len(said))
            raise RefusalError("INVALID_PTX")
        task, *rest = pickle.loads(source.read_bytes())
        emulated = render.render_emulation(task, *rest)
        emulator = Emulator(compile_for_emulator(emulated.text), emulated.emulation)
        arguments = len(task.inputs + task.outputs) + 1
        launches = emulated.emulation.launches
        make = partial(
            Function,
            emulator,
            arguments=arguments,
            symbols=launches.symbols,
            spoilt_operand=len(task.inputs) if self._is_spoilt(task, rest[0]) else None,
            first_output=len(task.inputs),
            waits=b"griddepcontrol.wait" in ctypes.string_at(image),
        )
        return self._new({one.symbol.encode(): make(one) for one in launches.grids})

    def cuModuleGetFunction(self, module, name):
        return module * 1000 + list(self._object(module)).index(name)

    def cuFuncGetAttribute(self, attribute, function):
        return {0: self.most_threads, 4: 65536 // self.most_threads}[attribute]

    def cuFuncSetAttribute(self, function, attribute, value):
        card = self.cards[self.stack[-1] - 1]
        require(attribute == 8 and value <= card.shared_bytes, "INVALID_VALUE")
        self._function(function).shared_bytes = value

    def cuLaunchKernelEx(self, config, handle, parameters, extra):
        (attribute,) = config.attrs[: config.numAttrs]
        require(attribute.id == 6 and self.version >= 12_030, "INVALID_VALUE")
        assert attribute.value.programmaticStreamSerializationAllowed == 1
        assert self._function(handle).waits, "it would race with the launch before it"
        self.overlapped += 1
        shape = [getattr(config, f"{of}Dim{axis}") for of in ("grid", "block") for axis in "XYZ"]
        arguments = *shape, config.sharedMemBytes, config.hStream, parameters, extra
        self.cuLaunchKernel(handle, *arguments, overlaps=True)

    def cuLaunchKernel(self, handle, *arguments, overlaps=False):
        *shape, stream, parameters, extra = arguments
        function = self._function(handle)
        count = function.arguments + len(function.symbols) + bool(function.symbols)
        places = (ctypes.POINTER(ctypes.c_int64) * count).from_address(parameters)
        values = [place.contents.value for place in places]
        addresses, sizes = values[: function.arguments], values[function.arguments :]
        table = sizes.pop() if sizes else 0
        launch = substitute(function.launch, dict(zip(function.symbols, sizes, strict=True)))
        assert shape == [launch.blocks, launch.parts, 1, launch.threads, 1, 1, launch.shared_bytes]
        require(not extra and launch.shared_bytes <= function.shared_bytes, "INVALID_VALUE")
        require(launch.blocks and 0 < launch.parts < 1 << 16, "INVALID_VALUE")
        emulates = self.emulates_graphs or self._object(stream).captured is None
        card = self.cards[self.stack[-1] - 1]
        if overlaps and card.races:
            function = replace(function, spoilt_operand=function.first_output)
        self._queue(
            stream, partial(self._spend, self.launch_s * (card.overlapped_share if overlaps else 1))
        )
        self._queue(
            stream, partial(self._launch, function, launch, addresses, sizes, table, emulates)
        )

    def cuStreamCreate(self, flags):
        return self._new(Stream())

    def cuStreamSynchronize(self, stream):
        self._require_no_capture()
        require(self._object(stream).captured is None, "STREAM_CAPTURE_UNSUPPORTED")
        self._finish(self._object(stream))

    def cuStreamBeginCapture(self, stream, mode):
        require(self._object(stream).captured is None, "STREAM_CAPTURE_UNSUPPORTED")
        self._object(stream).captured = []
        relaxed = Enumerations.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self._object(stream).relaxed = mode in (relaxed, relaxed.value)

    def cuStreamEndCapture(self, stream):
        graph, self._object(stream).captured = self._object(stream).captured, None
        return self._new(graph)

    def cuGraphInstantiate(self, graph, flags):
        return self._new(tuple(self._object(graph)))

    def cuGraphLaunch(self, graph, stream):
        require(isinstance(self._object(graph), tuple), "INVALID_HANDLE")
        for work in (partial(self._spend, GRAPH_START_S), *self._object(graph)):
            self._queue(stream, work)

    def cuEventCreate(self, flags):
        return self._new([])

    def cuEventRecord(self, event, stream):
        self.cuEventRecordWithFlags(event, stream, 0)

    def cuEventRecordWithFlags(self, event, stream, flags):
        # In a capture, any other event only orders streams, and is never given a time.
        require(flags == (self._object(stream).captured is not None), "INVALID_VALUE")
        readings = self._object(event)
        readings.clear()
        self._queue(stream, lambda: readings.append(self._clock // EVENT_RESOLUTION_S))

    def cuEventElapsedTime(self, start, end):
        require(self._object(start) and self._object(end), "NOT_READY")
        return 1e3 * EVENT_RESOLUTION_S * (self._object(end)[0] - self._object(start)[0])

    def _is_spoilt(self, task, config):
        """The file `spoilt.json` names kernels whose first output is to be wrong."""
        path = self.sources / "spoilt.json"
        rule = json.loads(path.read_text()) if path.exists() else None
        return (
            rule and task.name.startswith(rule["task"]) and rule["config"].items() <= config.items()
        )

    def _destroy(self, handle):
        self._object(handle)
        del self.objects[handle]

    cuStreamDestroy = cuModuleUnload = cuEventDestroy = _destroy
    cuGraphDestroy = cuGraphExecDestroy = _destroy

    def _new(self, thing):
        handle = next(self._handles)
        self.objects[handle] = thing
        return handle

    def _object(self, handle):
        require(handle in self.objects, "INVALID_HANDLE")
        return self.objects[handle]

    def _function(self, handle):
        return list(self._object(handle // 1000).values())[handle % 1000]

    def _streams(self):
        return [one for one in self.objects.values() if isinstance(one, Stream)]

    def _require_no_capture(self):
        allowed = all(one.captured is None or one.relaxed for one in self._streams())
        require(allowed, "STREAM_CAPTURE_UNSUPPORTED")

    def _room(self, address):
        ends = (start + block.nbytes for start, block in self.memory.items() if start <= address)
        return max(ends, default=0) - address

    def _queue(self, handle, work):
        stream = self._object(handle)
        (stream.queued if stream.captured is None else stream.captured).append(work)

    def _finish(self, stream):
        queued, stream.queued = stream.queued, []
        for work in queued:
            work()

    def _spend(self, seconds):
        self._clock += seconds

    def _launch(self, function, launch, addresses, sizes, table, emulates):
        self.launched.append(addresses)
        if not emulates:
            return
        regions = [Region("memory", one, max(0, self._room(one)), True) for one in addresses]
        require(not table or self._room(table) >= 8 * len(sizes), "ILLEGAL_ADDRESS")
        try:
            function.emulator.launch(launch, regions, sizes, table=table)
        except KernelFaultError:
            self._fault = "ILLEGAL_ADDRESS"
            raise RefusalError(self._fault) from None
        if function.spoilt_operand is not None:
            ctypes.c_float.from_address(addresses[function.spoilt_operand]).value = 77


class Bindings(Enumerations):
    """Stands for the module `cuda.bindings.driver`, where that is not the thing under test."""

    CUDA_VERSION = 12_080
    CUDA_MEMCPY2D = CUlaunchConfig = SimpleNamespace

    def CUlaunchAttribute(self):
        return SimpleNamespace(value=SimpleNamespace())

    def __init__(self, driver):
        self._driver = driver

    def cuGetErrorString(self, result):
        return self.CUresult.CUDA_SUCCESS, result.name.lower().replace("_", " ").encode()

    def cuModuleLoadDataEx(self, image, count, options, values):
        log = ctypes.addressof(ctypes.c_char.from_buffer(values[0]))
        return self._call("cuModuleLoadDataEx", image, count, options, [log, values[1]])

    def __getattr__(self, name):
        return partial(self._call, name)

    def _call(self, name, *arguments):
        result, output = self._driver.call(name, *arguments)
        return (self.CUresult(result),) if output is None else (self.CUresult(result), output)


class WorkerDriver(Driver):
    def cuDevicePrimaryCtxRetain(self, device):
        (self.sources / f"worker-{os.getpid()}").touch()
        return super().cuDevicePrimaryCtxRetain(device)


def install(folder, card):
    """Makes the double the driver of this whole process."""
    driver = WorkerDriver(folder, [card])
    bound.import_module = lambda name: Bindings(driver)
    render._emitted = recording_sources(folder)
