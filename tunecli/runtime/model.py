"""A compiled model, called like an onnxruntime session."""

import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any

import numpy as np

from tunecli.artifact.plan import ALIGNMENT, Artifact, Stage, TaskChoice, numpy_type
from tunecli.artifact.tcm import read_artifact, write_artifact
from tunecli.errors import InputError, UsageError
from tunecli.ops.task import Array, Shape
from tunecli.runtime.cpu import CpuExecutor, address_of
from tunecli.runtime.executor import Executor
from tunecli.runtime.fallback import FallbackRunner
from tunecli.runtime.inputs import TensorInfo, conform, unknown_name, wrong_inputs
from tunecli.targets.forks import after_fork
from tunecli.targets.target import CpuTarget, Target

_WORTH_ALIGNING_BYTES = 1 << 15


@dataclass(frozen=True)
class StepTime:
    """One kernel or fallback of one run."""

    label: str
    """The main ONNX node's name."""
    op_types: tuple[str, ...]
    task: str | None
    """None for a fallback."""
    flops: int
    time_s: float


def open_device(artifact: Artifact, threads: int | None = None) -> Executor:
    if isinstance(artifact.target, CpuTarget):
        return CpuExecutor(artifact, threads)
    from tunecli.runtime.cuda import open_executor

    return open_executor(artifact)


class Model:
    """Safe to call from several threads, whose runs take turns, and in a forked child.

    Nothing is loaded on a device before the first run, so a model for other hardware can be saved.
    """

    def __init__(
        self, artifact: Artifact, open_executor: Callable[[Artifact], Executor] = open_device
    ) -> None:
        self.artifact = artifact
        self._plan = plan = artifact.plan
        self._open_executor = open_executor
        self._executor: Executor | None = None
        self._fallbacks: list[list[FallbackRunner]] = []
        self._turn = threading.Lock()
        _models.add(self)

        types = {name: (one.shape, numpy_type(one.dtype)) for name, one in plan.buffers.items()}
        self._input_types = [(name, *types[name]) for name in plan.inputs]
        self._faults = [name for name, one in plan.buffers.items() if one.kind == "fault"]
        given = {*plan.inputs}.union(
            *(fallback.outputs for stage in plan.stages for fallback in stage.fallbacks)
        )
        self._makers: list[tuple[str, Callable[[], Array]]] = []
        for name, buffer in plan.buffers.items():
            shape, dtype = types[name]
            if name in given or shape is None:
                continue
            if buffer.kind == "constant":
                maker = np.ndarray(shape, dtype, artifact.weights.data, buffer.offset).copy
                self._makers.append((name, maker))
            elif buffer.kind == "fault":
                self._makers.append((name, partial(np.zeros, shape, dtype)))
            else:
                large = math.prod(shape) * dtype.itemsize >= _WORTH_ALIGNING_BYTES
                self._makers.append((name, partial(_aligned if large else np.empty, shape, dtype)))

    @property
    def target(self) -> Target:
        return self.artifact.target

    @property
    def threads(self) -> int | None:
        """The CPU threads that it runs on here, or None on a GPU. This opens the model."""
        executor = self.open()._executor
        return executor.threads if isinstance(executor, CpuExecutor) else None

    @property
    def tasks(self) -> tuple[TaskChoice, ...]:
        """Each tunable task's config, and where it came from."""
        return self._plan.tasks

    @property
    def fallback_ops(self) -> list[str]:
        """The operator types that run in ONNX's reference evaluator."""
        return self._plan.fallback_ops

    def get_inputs(self) -> list[TensorInfo]:
        return [TensorInfo.of(name, self._plan.buffers[name]) for name in self._plan.inputs]

    def get_outputs(self) -> list[TensorInfo]:
        buffers = self._plan.buffers
        return [TensorInfo.of(name, buffers[own]) for name, own in self._plan.outputs.items()]

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """The named outputs, or all of them, as new arrays. Raises InputError on bad inputs."""
        outputs = self._plan.outputs
        if output_names and isinstance(output_names, str | Mapping):
            raise InputError("the first argument of run is a list of output names, or None for all")
        for name in output_names or ():
            if name not in outputs:
                raise unknown_name("output", name, outputs)
        arrays = self._execute(input_feed, None)
        return [arrays[outputs[name]] for name in output_names or outputs]

    def profile(self, input_feed: Mapping[str, Any]) -> list[StepTime]:
        """Run once, and give the time of each step in order."""
        times: list[StepTime] = []
        self._execute(input_feed, times)
        return times

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.tcm` file. An older file at the path is replaced only by a whole new one."""
        write_artifact(self.artifact, Path(path))

    def export_c(self, path: str | os.PathLike[str]) -> list[Path]:
        """Write a header, an object file, the weights and, given a linker, a shared library."""
        from tunecli.c_export.export import export_c

        return export_c(self.artifact, os.fspath(path))

    def open(self) -> "Model":
        """Load the code now rather than at the first run, raising if this machine cannot run it."""
        with self._turn:
            self._opened()
        return self

    def close(self) -> None:
        """Join the threads, unload the code and free the arena. Another run would reopen it."""
        with self._turn:
            executor, self._executor = self._executor, None
            if executor is not None:
                executor.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def _opened(self) -> Executor:
        if self._executor is None:
            self._fallbacks = [
                [FallbackRunner(step, self._plan.buffers) for step in stage.fallbacks]
                for stage in self._plan.stages
            ]
            self._executor = self._open_executor(self.artifact)
        return self._executor

    def _host_arrays(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(feed, (dict, Mapping)):
            raise InputError(f"inputs go in a dict by name, not in a {type(feed).__name__}")
        if len(feed) != len(self._input_types):
            raise wrong_inputs(feed, self._plan.inputs)
        arrays = {}
        for name, shape, dtype in self._input_types:
            if name not in feed:
                raise wrong_inputs(feed, self._plan.inputs)
            value = feed[name]
            ready = type(value) is np.ndarray and value.shape == shape and value.dtype == dtype
            if not (ready and (flags := value.flags).c_contiguous and flags.aligned):
                value = conform(name, value, self._plan.buffers[name])
            arrays[name] = value
        for name, make in self._makers:
            arrays[name] = make()
        return arrays

    def _execute(self, feed: Mapping[str, Any], times: list[StepTime] | None) -> dict[str, Any]:
        arrays = self._host_arrays(feed)
        with self._turn:
            executor = self._opened()
            for index, stage in enumerate(self._plan.stages):
                if stage.calls and times is None:
                    executor.run(index, arrays)
                elif stage.calls and times is not None:
                    times += self._step_times(stage, executor.profile(index, arrays))
                for name in self._faults:
                    if np.count_nonzero(arrays[name]):
                        raise _index_error(stage, name, arrays[name])
                for runner in self._fallbacks[index]:
                    start = time.perf_counter()
                    runner.run(arrays)
                    if times is not None:
                        step, spent = runner.step, time.perf_counter() - start
                        times.append(StepTime(step.label, step.op_types, None, 0, spent))
        return arrays

    def _step_times(self, stage: Stage, seconds: list[float]) -> list[StepTime]:
        kernels = (self._plan.kernels[call.kernel] for call in stage.calls)
        return [
            StepTime(call.label, call.op_types, kernel.task, kernel.flops, time_s)
            for call, kernel, time_s in zip(stage.calls, kernels, seconds, strict=True)
        ]


def load(path: str | os.PathLike[str], threads: int | None = None) -> Model:
    """Read a `.tcm` file, which holds machine code and must be trusted like a program.

    On a CPU it runs on the threads that it was compiled for, or on fewer if this process has fewer
    cores or `threads` says so.
    """
    if threads is not None and threads < 1:
        raise UsageError(f"threads must be at least 1, not {threads}")
    return Model(read_artifact(Path(path)), partial(open_device, threads=threads)).open()


def _aligned(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """NumPy aligns to 16 bytes only, and then most vector stores would straddle two lines."""
    block = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, block, -address_of(block) % ALIGNMENT)


def _index_error(stage: Stage, buffer: str, flags: Array) -> InputError:
    offset = int(np.flatnonzero(flags)[0]) * flags.itemsize
    call = next(
        call
        for call in stage.calls
        if any(address.buffer == buffer and address.offset == offset for address in call.outputs)
    )
    return InputError(
        f"an index is out of range in node {call.label!r} ({', '.join(call.op_types)}); "
        "check the inputs that hold indices, such as token ids"
    )


def _after_fork() -> None:
    # The thread that held a model's lock does not exist in the child.
    for model in _models:
        model._turn = threading.Lock()


_models: weakref.WeakSet[Model] = weakref.WeakSet()
after_fork(_after_fork)
