"""The GPU emulator as a device, for checking kernels under --no-measure."""

from collections.abc import Mapping

from tunecli.errors import DeviceError
from tunecli.measure.buffers import GuardedBuffer
from tunecli.measure.device import WrongAnswerError
from tunecli.measure.open_sizes import typical_sizes
from tunecli.measure.protocol import Checker
from tunecli.ops.task import Task
from tunecli.schedules.backend import Binary
from tunecli.targets.cuda.emulator import (
    Emulation,
    Emulator,
    KernelFaultError,
    Region,
    sample_of_blocks,
)

# In FLOPs. A task that costs more than this runs only that share of its blocks.
_BUDGET = 1e8
_COST_OF_A_BYTE = 50


class EmulatedDevice:
    checker: Checker = "emulator"

    def bind(
        self, binary: Binary, task: Task, buffers: Mapping[str, GuardedBuffer], weight_bytes: int
    ) -> "_Kernel":
        return _Kernel(binary, task, buffers)

    def note_pass(self, task: Task, binary: Binary) -> None:
        """It says nothing of a GPU."""


class _Kernel:
    def __init__(self, binary: Binary, task: Task, buffers: Mapping[str, GuardedBuffer]) -> None:
        emulation: Emulation = binary.launch
        self._emulator = Emulator(binary.code, emulation)
        self._sizes = typical_sizes(task)
        cost = task.typical.flops + _COST_OF_A_BYTE * task.typical.nbytes
        self._blocks = sample_of_blocks(emulation.launches.at(self._sizes), _BUDGET / max(cost, 1))
        operands = {one.name: buffers[one.name] for one in task.inputs + task.outputs}
        self._regions = [
            Region(name, buffer.address, buffer.nbytes, buffer.writable)
            for name, buffer in operands.items()
        ]
        self._outputs = {one.name: buffers[one.name].array for one in task.outputs}

    def run(self) -> bool:
        """Run twice: blocks, warps and lanes backwards, and then forwards."""
        poisoned = {name: output.copy() for name, output in self._outputs.items()}
        backwards = self._results(backwards=True)
        for name, output in self._outputs.items():
            output[...] = poisoned[name]
        for name, forwards in self._results(backwards=False).items():
            if forwards != backwards[name]:
                raise WrongAnswerError(f"{name} depends on the order in which threads run")
        return self._blocks is None

    def sample(self) -> float:
        raise DeviceError("the emulator checks kernels and never times them; use a GPU")

    def close(self) -> None:
        self._emulator.close()

    def _results(self, backwards: bool) -> dict[str, bytes]:
        try:
            self._emulator.run(self._regions, self._sizes, backwards=backwards, blocks=self._blocks)
        except KernelFaultError as fault:
            raise WrongAnswerError(str(fault)) from fault
        return {name: output.tobytes() for name, output in self._outputs.items()}
