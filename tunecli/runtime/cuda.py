"""Runs a compiled model's kernels on a GPU, each stage as one CUDA graph."""

import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec
import numpy as np

from tunecli.artifact.plan import Artifact, Kernel
from tunecli.artifact.steps import Address, Call
from tunecli.errors import ModelError
from tunecli.ir.gpu.launch import OPERAND_ALIGNMENT, Launches
from tunecli.ops.task import Array, Shape
from tunecli.targets.cuda.devices import gpu_that_runs
from tunecli.targets.cuda.gpu import Gpu, Graph
from tunecli.targets.target import CudaTarget


def open_executor(artifact: Artifact) -> "CudaExecutor":
    """Raises DeviceError where no GPU can run the model."""
    assert isinstance(artifact.target, CudaTarget)
    gpu = Gpu(gpu_that_runs(artifact.target))
    try:
        return CudaExecutor(artifact, gpu)
    except BaseException:
        gpu.close()
        raise


class CudaExecutor:
    """Host buffers have copies at fixed places on the GPU, so a graph is recorded only once."""

    def __init__(self, artifact: Artifact, gpu: Gpu) -> None:
        self._gpu, self._plan = gpu, artifact.plan
        weakref.finalize(self, _close_in_owner, gpu, os.getpid()).atexit = False
        self._kernels = [
            gpu.load(code, _launches(kernel))
            for kernel, code in zip(self._plan.kernels, artifact.code, strict=True)
        ]
        self._regions = {
            "weights": gpu.allocate(artifact.weights.nbytes),
            "arena": gpu.allocate(self._plan.arenas[0].at({})[1]),
        }
        self._sections, self._turn = artifact.sections, threading.Lock()
        self._scratch = gpu.allocate(
            max((one.scratch_bytes for one in self._plan.kernels), default=0)
        )
        gpu.upload(self._regions["weights"], artifact.weights)
        gpu.wait()
        self._copies: dict[str, int] = {}
        self._graphs: dict[int, Graph] = {}
        self._single_graphs: dict[int, list[Graph]] = {}
        self._faults = {name for name, one in self._plan.buffers.items() if one.kind == "fault"}
        self._reads = [stage.reads for stage in self._plan.stages]
        self._writes = [stage.writes for stage in self._plan.stages]

    @contextmanager
    def context(self) -> Iterator["CudaExecutor"]:
        with self._turn:
            yield self

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        return np.empty(shape, dtype)

    def run(self, stage: int, buffers: dict[str, Array], sizes: dict[str, int]) -> None:
        self._send(stage, buffers)
        self._gpu.replay(self._graph(stage))
        self._fetch(stage, buffers)

    def profile(
        self, stage: int, buffers: dict[str, Array], sizes: dict[str, int]
    ) -> list[tuple[float, int]]:
        """Each time includes the few microseconds that starting a graph of its own takes."""
        self._send(stage, buffers)
        if stage not in self._single_graphs:
            self._single_graphs[stage] = [
                self._record([call]) for call in self._plan.stages[stage].calls
            ]
        times = self._gpu.time(self._single_graphs[stage])
        self._fetch(stage, buffers)
        return [(time_s, 1) for time_s in times]

    def close(self) -> None:
        with self._turn:
            self._gpu.close()

    def _send(self, stage: int, buffers: Mapping[str, Array]) -> None:
        reads, writes = self._reads[stage], self._writes[stage]
        for name in dict.fromkeys(reads + writes):
            if name not in self._copies:
                self._copies[name] = self._gpu.allocate(buffers[name].nbytes)
            # What kernels alone write is already there, from an earlier stage or from this one.
            if name not in writes or name in self._faults:
                self._gpu.upload(self._copies[name], buffers[name])

    def _fetch(self, stage: int, buffers: Mapping[str, Array]) -> None:
        for name in self._writes[stage]:
            self._gpu.download(buffers[name], self._copies[name])
        self._gpu.wait()

    def _graph(self, stage: int) -> Graph:
        if stage not in self._graphs:
            self._graphs[stage] = self._record(self._plan.stages[stage].calls)
        return self._graphs[stage]

    def _record(self, calls: Sequence[Call]) -> Graph:
        return self._gpu.record(partial(self._launch, calls))

    def _launch(self, calls: Sequence[Call]) -> None:
        for call in calls:
            addresses = [*map(self._address, call.inputs + call.outputs), self._scratch]
            self._gpu.launch(self._kernels[call.kernel], addresses, {})

    def _address(self, address: Address) -> int:
        host = address.region == "host"
        # A misaligned vector load would end the context, and every model that shares it.
        if address.offset % OPERAND_ALIGNMENT and address.buffer not in self._faults:
            raise ModelError("an operand of the model is misaligned for a GPU; compile it again")
        start = self._copies[address.buffer] if host else self._regions[address.region]
        if address.region == "weights":
            start += self._sections[address.buffer].offset
        return start + address.offset


def _close_in_owner(gpu: Gpu, owner: int) -> None:
    """A model that is dropped gives its memory back, but a forked child may not call the driver."""
    if os.getpid() == owner:
        gpu.close()


def _launches(kernel: Kernel) -> Launches:
    try:
        return msgspec.convert(kernel.launch, Launches)
    except msgspec.ValidationError as error:
        raise ModelError(
            f"the launch of {kernel.task} is damaged ({error}); compile the model again"
        ) from error
