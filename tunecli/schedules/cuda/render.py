"""A task and a config become a GPU kernel's IR, for the GPU or for the emulator."""

from dataclasses import dataclass
from typing import TypeVar

from tunecli.errors import InvalidScheduleError
from tunecli.ir.gpu.emulated import EmulatedKernel
from tunecli.ir.gpu.kernel import Buffer, GpuKernel
from tunecli.ir.gpu.launch import Launches
from tunecli.ir.gpu.nvptx import NvptxKernel
from tunecli.ops.task import Task
from tunecli.schedules.registry import template_named
from tunecli.schedules.template import Config
from tunecli.sizes import typical
from tunecli.targets.cuda.architectures import why_not_launchable
from tunecli.targets.cuda.emulator import EmulatedSource, Emulation
from tunecli.targets.target import CudaTarget

Kernel = TypeVar("Kernel", bound=GpuKernel)


@dataclass(frozen=True)
class CudaSource:
    """A module with one entry point for each launch."""

    text: str
    launches: Launches


def render_cuda(
    task: Task, config: Config, target: CudaTarget, symbol: str = "kernel"
) -> CudaSource:
    k = _emitted(NvptxKernel, task, config, target, symbol)
    return CudaSource(k.module.text, k.launches)


def render_emulation(
    task: Task, config: Config, target: CudaTarget, symbol: str = "kernel"
) -> EmulatedSource:
    k = _emitted(EmulatedKernel, task, config, target, symbol)
    return EmulatedSource(k.module.text, Emulation(k.launches, k.piece_bytes))


def _emitted(
    builder: type[Kernel], task: Task, config: Config, target: CudaTarget, symbol: str
) -> Kernel:
    buffers = [
        Buffer(operand.name, operand.dtype, operand.size, writable, operand.constant)
        for operands, writable in ((task.inputs, False), (task.outputs, True))
        for operand in operands
    ]
    k = builder(buffers, symbol, target.capability, task.symbols, target.overlaps_launches)
    template_named(config["template"]).emit(k, task, config, target)
    for launch in typical(k.launches).grids:
        if reason := why_not_launchable(launch, target):
            raise InvalidScheduleError(reason)
    return k
