"""Runs a compiled model on a GPU: kernels as CUDA graphs, and the steps between on the host."""

import copy
import itertools
import os
import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from tunecli.artifact.bytecode import condition_text, range_text
from tunecli.artifact.plan import Artifact, NativeStage
from tunecli.artifact.steps import Address, Call, Check, If, Loop, SetSize, Step
from tunecli.errors import DeviceError, InputError
from tunecli.ir.gpu.launch import OPERAND_ALIGNMENT
from tunecli.ops.cache import CACHE_SYMBOLS
from tunecli.ops.generic import RUN
from tunecli.ops.task import Array, Shape, numpy_type
from tunecli.runtime.cuda_calls import KEPT_SIZES, TABLE, WEIGHTS, CallGroup, Layout, SizedCalls
from tunecli.runtime.cuda_checks import checked, launches_of
from tunecli.runtime.cuda_memory import GpuMemory
from tunecli.runtime.cuda_table import SymbolTable
from tunecli.runtime.termination import check_termination
from tunecli.sizes import Symbol, substitute, symbols_in
from tunecli.targets.cuda.devices import can_overlap, gpu_that_runs
from tunecli.targets.cuda.dlpack import DeviceArray
from tunecli.targets.cuda.gpu import Gpu, Graph
from tunecli.targets.target import CudaTarget


def open_executor(artifact: Artifact) -> "CudaExecutor":
    """Raises DeviceError where no GPU can run the model."""
    assert isinstance(artifact.target, CudaTarget)
    ordinal = gpu_that_runs(artifact.target)
    artifact, gpu = checked(artifact, ordinal), Gpu(ordinal)
    try:
        return CudaExecutor(artifact, gpu)
    except BaseException:
        gpu.close()
        raise


class CudaExecutor:
    """It is its own only context, so runs take turns.

    A host buffer's array may be a `DeviceArray`, which kernels then read or write where it lies.
    """

    def __init__(self, artifact: Artifact, gpu: Gpu) -> None:
        self.artifact, self.gpu, self.memory = artifact, gpu, GpuMemory(gpu)
        gpu.close_with(self)
        self._kernels = [
            gpu.load(code, launches_of(kernel))
            for kernel, code in zip(artifact.plan.kernels, artifact.code, strict=True)
        ]
        self.table = SymbolTable(artifact.plan, self._kernels)
        target = cast(CudaTarget, artifact.target)
        self._overlap = target.overlaps_launches and can_overlap(target, gpu.ordinal)
        self.memory.reserve({WEIGHTS: artifact.weights.nbytes, TABLE: self.table.nbytes})
        gpu.upload(self.memory.starts[WEIGHTS], artifact.weights)
        gpu.wait()
        self.runs = itertools.count()
        self._graph_times: list[float] | None = None
        self._turn, self._process, self._closed = threading.Lock(), os.getpid(), False
        self._forget_calls()

    def restaged(self, stages: tuple[NativeStage, ...]) -> "CudaExecutor":
        other = copy.copy(self)
        other.artifact = replace(self.artifact, plan=replace(self.artifact.plan, stages=stages))
        other._forget_calls()
        return other

    def _forget_calls(self) -> None:
        self._groups: dict[int, CallGroup] = {}
        self._graphs: dict[Hashable, Graph | None] = {}
        """With the latest in use last. None where the calls have been made only once."""

    @contextmanager
    def context(self) -> Iterator["CudaExecutor"]:
        # In either case the pinned memory is gone, and a copy into it would end the process.
        if os.getpid() != self._process:
            raise DeviceError("CUDA does not survive a fork; start the process with 'spawn'")
        with self._turn:
            if self._closed:
                raise DeviceError("another thread has closed the model; run it again")
            try:
                yield self
            except BaseException:
                # Nothing may still be using the caller's arrays.
                with suppress(DeviceError):
                    self.memory.wait()
                raise

    @contextmanager
    def timing_graphs(self) -> Iterator[list[float]]:
        """The list gets the seconds of each graph that runs, by the GPU's own clock."""
        self._graph_times = []
        try:
            yield self._graph_times
        finally:
            self._graph_times = None

    def empty(self, buffer: str, shape: Shape) -> Array:
        return np.empty(shape, numpy_type(self.artifact.plan.buffers[buffer].dtype))

    def run(self, stage: int, buffers: dict[str, Array], sizes: dict[str, int]) -> None:
        _StageRun(self, stage, buffers, sizes, None).run()

    def profile(
        self, stage: int, buffers: dict[str, Array], sizes: dict[str, int]
    ) -> list[tuple[float, int]]:
        times: dict[int, list[float]] = {
            id(call): [] for call in self.artifact.plan.stages[stage].calls
        }
        _StageRun(self, stage, buffers, sizes, times).run()
        return [(sum(own), len(own)) for own in times.values()]

    def close(self) -> None:
        if os.getpid() == self._process:
            with self._turn:
                self._closed = True
                self.gpu.close()

    def queue(self, calls: Sequence[Call], sizes: dict[str, int]) -> None:
        """A graph holds its sizes and addresses, so one is recorded only where those come again."""
        sized, gpu, starts = self._prepared(calls, sizes), self.gpu, self.memory.starts
        key = (sized, *(starts[region] for region in sized.regions))
        again = key in self._graphs or self._groups[id(calls[0])].is_fixed
        graph = self._graphs.pop(key, None)
        if graph is None and again:
            graph = gpu.record(partial(sized.launch, gpu, starts, self._overlap))
        self._graphs[key] = graph
        if graph is None:
            sized.launch(gpu, starts, self._overlap)
        elif self._graph_times is None:
            gpu.replay(graph)
        else:
            self._graph_times += gpu.time([graph])
        if len(self._graphs) > KEPT_SIZES:
            oldest = self._graphs.pop(next(iter(self._graphs)))
            if oldest is not None:
                gpu.free(oldest)

    def time(self, calls: Sequence[Call], sizes: dict[str, int]) -> list[float]:
        gpu, starts = self.gpu, self.memory.starts
        sized = self._prepared(calls, sizes).calls
        return gpu.time_each([partial(call.launch, gpu, starts) for call in sized])

    def _prepared(self, calls: Sequence[Call], sizes: dict[str, int]) -> SizedCalls:
        if (first := id(calls[0])) not in self._groups:
            self._groups[first] = CallGroup(self.artifact, self._kernels, self.table, calls)
        sized = self._groups[first].at(sizes)
        self.memory.reserve(sized.needs)
        return sized


class _IndexFaultError(Exception):
    """A kernel has set its fault flag, so what the next step would read means nothing."""


class _StageRun:
    """The host waits for the GPU wherever a size, a branch or a loop depends on a result."""

    def __init__(
        self,
        executor: CudaExecutor,
        stage: int,
        buffers: dict[str, Any],
        sizes: dict[str, int],
        times: dict[int, list[float]] | None,
    ) -> None:
        self._executor, self._memory, self._plan = executor, executor.memory, executor.artifact.plan
        self._stage, self._buffers, self._times = self._plan.stages[stage], buffers, times
        self._faults = [
            name for name in self._stage.writes if self._plan.buffers[name].kind == "fault"
        ]
        self._sizes = sizes
        sizes[RUN.name] = next(executor.runs)
        for symbol in (*self._stage.sets, *CACHE_SYMBOLS):
            sizes.setdefault(symbol.name, symbol.least)

    def run(self) -> None:
        stage, memory = self._stage, self._memory
        for name in dict.fromkeys(stage.reads + stage.writes):
            self._send(name)
        memory.upload(TABLE, memory.starts[TABLE], self._executor.table.values(self._sizes))
        with suppress(_IndexFaultError):
            self._walk(stage.steps)
            for name in stage.results:
                buffer = self._plan.buffers[name]
                shape = substitute(buffer.shape or (), self._sizes)
                if min(shape, default=0) < 0:
                    raise InputError(f"the inputs are too small for {name!r}; enlarge them")
                self._buffers[name] = result = np.empty(shape, numpy_type(buffer.dtype))
                memory.download(name, result, self._address(Address("arena", 0, name)))
            for name in stage.writes:
                self._fetch(name)
        memory.wait()

    def _send(self, name: str) -> None:
        array, memory, region = self._buffers[name], self._memory, ("host", name)
        if isinstance(array, DeviceArray) and array.address % OPERAND_ALIGNMENT == 0:
            memory.starts[region] = array.address
            return
        memory.reserve({region: array.nbytes})
        # What kernels alone write is already there, from an earlier stage or from this one.
        if name in self._stage.writes and name not in self._faults:
            return
        if isinstance(array, DeviceArray):
            self._executor.gpu.copy(memory.starts[region], array.address, array.nbytes)
        else:
            memory.upload(name, memory.starts[region], array)

    def _fetch(self, name: str) -> None:
        array, start = self._buffers[name], self._memory.starts["host", name]
        if not isinstance(array, DeviceArray):
            self._memory.download(name, array, start)
        elif array.address != start:
            self._executor.gpu.copy(array.address, start, array.nbytes)

    def _walk(self, steps: Sequence[Step]) -> None:
        for are_calls, group in itertools.groupby(steps, lambda step: isinstance(step, Call)):
            calls = cast(list[Call], list(group))
            if not are_calls:
                for step in calls:
                    self._control(step)
            elif self._times is None:
                self._executor.queue(calls, self._sizes)
            else:
                for call, spent in zip(calls, self._executor.time(calls, self._sizes), strict=True):
                    self._times[id(call)].append(spent)

    def _control(self, step: Step) -> None:
        sizes = self._sizes
        match step:
            case SetSize(symbol, source, size):
                value = substitute(size, sizes) if source is None else self._read(source, "int64")
                if not symbol.least <= value <= symbol.most:
                    wanted = f"a size in {step.node} must be {range_text(symbol)}"
                    raise InputError(f"{wanted}, but it is {value}; check the model's inputs")
                sizes[symbol.name] = value
            case Check(condition):
                left, right = substitute((condition.left, condition.right), sizes)
                if left > right or (left < right and condition.relation == "=="):
                    found = self._values(symbols_in(condition))
                    raise InputError(
                        f"{condition_text(condition)} in {step.node}, but {found}; "
                        "check the model's inputs"
                    )
            case If(flag, then, otherwise, size):
                taken = substitute(size, sizes) > 0 if flag is None else self._read(flag, "bool")
                self._walk(then if taken else otherwise)
            case Loop(counter, trips, flag, body):
                count, sizes[counter.name] = substitute(trips, sizes), 0
                while sizes[counter.name] < count and (flag is None or self._read(flag, "bool")):
                    check_termination()
                    self._walk(body)
                    sizes[counter.name] += 1

    def _values(self, symbols: Sequence[Symbol]) -> str:
        return " and ".join(f"{symbol} is {self._sizes[symbol.name]}" for symbol in symbols)

    def _read(self, address: Address, dtype: str) -> int:
        value = np.empty((), dtype)
        self._memory.download(None, value, self._address(address))
        for name in self._faults:
            self._fetch(name)
        self._memory.wait()
        if any(self._buffers[name].any() for name in self._faults):
            raise _IndexFaultError
        return int(value)

    def _address(self, address: Address) -> int:
        layout = Layout(self._executor.artifact, self._sizes)
        region, offset = layout.place(address)
        self._memory.reserve(layout.needs)
        return self._memory.starts[region] + offset
