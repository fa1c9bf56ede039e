"""A run whose caller has its arrays on the GPU, where the outputs then stay."""

import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tunecli.artifact.plan import OPAQUE
from tunecli.errors import InputError
from tunecli.ops.task import Shape, numpy_type
from tunecli.runtime.cuda import CudaExecutor
from tunecli.runtime.cuda_cache import CachedRuns
from tunecli.runtime.cuda_memory import Allocation
from tunecli.runtime.executor import Executor
from tunecli.runtime.fallback import FallbackRunner
from tunecli.runtime.inputs import bind_inputs, conform
from tunecli.runtime.outputs import filled_output, require_apart, unshared_inputs
from tunecli.runtime.stages import StepTime, run_stages
from tunecli.sizes import substitute, symbols_in
from tunecli.targets.cuda.dlpack import DeviceArray, borrowed, is_on_a_gpu

_KEPT_BLOCKS = 2
"""For each output. A caller in a loop holds one while the next is made."""


class _Block(Allocation):
    """It is used again once no array lies in it."""

    def __init__(self, ordinal: int, capacity: int) -> None:
        super().__init__(ordinal, capacity)
        self.arrays = weakref.WeakSet[DeviceArray]()


class DeviceRuns:
    def __init__(self, executor: Executor, fallbacks: Sequence[Sequence[FallbackRunner]]) -> None:
        assert isinstance(executor, CudaExecutor)
        self._executor, self._fallbacks, self._gpu = executor, fallbacks, executor.gpu
        self._plan = plan = executor.artifact.plan
        steps = [step for stage in plan.stages for step in stage.fallbacks]
        self._on_host = {name for step in steps for name in (*step.inputs, *step.outputs)}
        written = {name for stage in plan.stages for name in stage.writes} - self._on_host
        self._direct = {
            own: name
            for name, own in plan.outputs.items()
            if own in written and set(symbols_in(plan.buffers[own].shape)) <= set(plan.symbols)
        }
        """The outputs that kernels write in place, by their buffers."""
        self._blocks: dict[str, list[_Block]] = {name: [] for name in plan.outputs}
        self._cached = CachedRuns(executor, plan.cache) if plan.cache and not steps else None

    def runner(self, inputs: Sequence[Any], outputs: Mapping[str, Any]) -> "GpuRuns | None":
        """What makes a call that leaves something on the GPU. None for any other."""
        if any(map(is_on_a_gpu, (*inputs, *outputs.values()))):
            return self
        return self._cached if self._cached and self._cached.serves(inputs, outputs) else None

    def run(
        self, inputs: Sequence[Any], outputs: Mapping[str, Any], times: list[StepTime] | None
    ) -> list[Any]:
        plan = self._plan
        with self._executor.context() as context:
            arrays = dict(zip(plan.inputs, map(self._input, plan.inputs, inputs), strict=True))
            given = {
                name: self._borrowed(f"the array for output {name!r}", one)
                for name, one in outputs.items()
                if is_on_a_gpu(one)
            }
            require_apart(given, unshared_inputs(plan, given, arrays), _device_bounds)
            sizes = bind_inputs(plan, arrays)
            for name in self._on_host & arrays.keys():
                arrays[name] = self._on_the_host(arrays[name])
            for own, name in self._direct.items():
                buffer = plan.buffers[own]
                shape = substitute(buffer.shape or (), sizes)
                if min(shape, default=0) >= 0 and (name in given or name not in outputs):
                    arrays[own] = self._output(name, given, shape, numpy_type(buffer.dtype))
            results = run_stages(context.artifact, context, self._fallbacks, arrays, sizes, times)
            results = [
                self._delivered(name, result, outputs, given)
                for name, result in zip(plan.outputs, results, strict=True)
            ]
            context.memory.wait()
        return results

    def _borrowed(self, what: str, value: Any) -> DeviceArray:
        try:
            return borrowed(value, self._gpu.ordinal, self._gpu.stream)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"{what} cannot be used on the GPU: {error}") from error

    def _input(self, name: str, value: Any) -> Any:
        buffer = self._plan.buffers[name]
        if not is_on_a_gpu(value):
            return conform(name, value, buffer)
        array = self._borrowed(f"input {name!r}", value)
        if array.dtype.name != buffer.dtype:
            raise InputError(
                f"input {name!r} has dtype {array.dtype} but the model takes {buffer.dtype}; "
                "convert it"
            )
        return array

    def _output(
        self, name: str, given: Mapping[str, DeviceArray], shape: Shape, dtype: np.dtype[Any]
    ) -> DeviceArray:
        if (array := given.get(name)) is not None:
            if (array.shape, array.dtype) != (shape, dtype):
                raise InputError(
                    f"the array for output {name!r} is {array.dtype} {list(array.shape)} but these "
                    f"inputs give {dtype} {list(shape)}; make it with that type and shape"
                )
            return array
        blocks, nbytes = self._blocks[name], math.prod(shape) * dtype.itemsize
        free = (one for one in blocks if not one.arrays and nbytes <= one.capacity <= 2 * nbytes)
        if (block := next(free, None)) is None:
            block = _Block(self._gpu.ordinal, nbytes + nbytes // 4)
            blocks[:] = [block, *blocks[: _KEPT_BLOCKS - 1]]
        array = DeviceArray(block.address, shape, dtype, self._gpu.ordinal, block)
        block.arrays.add(array)
        return array

    def _delivered(
        self, name: str, result: Any, outputs: Mapping[str, Any], given: Mapping[str, DeviceArray]
    ) -> Any:
        own = self._plan.outputs[name]
        if name in outputs and name not in given:
            return filled_output(name, outputs, self._on_the_host(result))
        if self._plan.buffers[own].dtype == OPAQUE:
            return result
        if self._direct.get(own) != name:
            source, result = result, self._output(name, given, result.shape, result.dtype)
            if isinstance(source, DeviceArray):
                self._gpu.copy(result.address, source.address, source.nbytes)
            else:
                self._executor.memory.upload(("output", name), result.address, source)
        return outputs.get(name, result)

    def _on_the_host(self, array: Any) -> Any:
        if not isinstance(array, DeviceArray):
            return array
        copy = np.empty(array.shape, array.dtype)
        self._gpu.download(copy, array.address)
        self._gpu.wait()
        return copy


GpuRuns: TypeAlias = DeviceRuns | CachedRuns


def _device_bounds(array: Any) -> tuple[int, int] | None:
    filled = isinstance(array, DeviceArray) and array.nbytes
    return (array.address, array.address + array.nbytes) if filled else None
