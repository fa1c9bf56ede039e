"""A run stage by stage, on any device: for fallbacks, for profiles and for a GPU."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunecli.artifact.bytecode import index_text
from tunecli.artifact.plan import Artifact, NativeStage, Plan
from tunecli.errors import InputError
from tunecli.ops.task import Array, numpy_type
from tunecli.runtime.executor import Context
from tunecli.runtime.fallback import FallbackRunner
from tunecli.runtime.inputs import bind_results, too_large
from tunecli.sizes import substitute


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
    runs: int = 1
    """How many the figures are the sums of: 0 in a branch that was not taken, more in a loop."""


class _HostArrays(dict[str, Any]):
    """Each is made when it is first asked for, by which time its shape is known."""

    def __init__(self, artifact: Artifact, context: Context, sizes: Mapping[str, int]) -> None:
        self._artifact, self._context, self._sizes = artifact, context, sizes

    def __missing__(self, name: str) -> Array:
        artifact = self._artifact
        buffer = artifact.plan.buffers[name]
        shape, dtype = substitute(buffer.shape or (), self._sizes), numpy_type(buffer.dtype)
        if min(shape, default=0) < 0:
            raise InputError(
                f"the inputs would give {name!r} the shape {list(shape)}; enlarge them"
            )
        if buffer.kind == "constant":
            offset = artifact.sections[buffer.section].offset + buffer.offset
            array = np.ndarray(shape, dtype, artifact.weights.data, offset).copy()
        elif buffer.kind == "fault":
            array = np.zeros(shape, dtype)
        else:
            try:
                array = self._context.empty(name, shape)
            except (MemoryError, ValueError) as error:
                raise too_large(artifact.plan, self._sizes) from error
        self[name] = array
        return array


def run_stages(
    artifact: Artifact,
    context: Context,
    fallbacks: Sequence[Sequence[FallbackRunner]],
    inputs: Mapping[str, Any],
    sizes: dict[str, int],
    times: list[StepTime] | None,
) -> list[Any]:
    """All outputs. `times`, if there is one, gets every step's."""
    plan = artifact.plan
    arrays = _HostArrays(artifact, context, sizes)
    arrays.update(inputs)
    for index, stage in enumerate(plan.stages):
        if times is not None and stage.calls:
            times += step_times(plan, stage, context.profile(index, arrays, sizes), sizes)
        elif stage.steps or stage.results:
            context.run(index, arrays, sizes)
        for name in stage.writes:
            if plan.buffers[name].kind == "fault" and name in arrays and arrays[name].any():
                raise _index_error(stage, name, arrays[name])
        for runner in fallbacks[index]:
            start, step = time.perf_counter(), runner.step
            runner.run(arrays)
            bind_results(plan, step, arrays, sizes)
            if times is not None:
                spent_s = time.perf_counter() - start
                times.append(StepTime(step.label, step.op_types, None, 0, spent_s))
    return [arrays[name] for name in plan.outputs.values()]


def step_times(
    plan: Plan, stage: NativeStage, spent: Sequence[tuple[float, int]], sizes: Mapping[str, int]
) -> list[StepTime]:
    times = []
    for call, (time_s, runs) in zip(stage.calls, spent, strict=True):
        kernel = plan.kernels[call.kernel_at(sizes) if runs else call.kernel]
        flops = runs and runs * substitute(kernel.flops, sizes)
        times.append(StepTime(call.label, call.op_types, kernel.task, flops, time_s, runs))
    return times


def _index_error(stage: NativeStage, buffer: str, flags: Array) -> InputError:
    offset = int(np.flatnonzero(flags)[0]) * flags.itemsize
    call = next(
        call
        for call in stage.calls
        if any(address.buffer == buffer and address.offset == offset for address in call.outputs)
    )
    return InputError(index_text(call))
