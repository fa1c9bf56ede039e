"""Builds kernels for a GPU, or for its emulator."""

import msgspec

from tunecli.ops.task import Task
from tunecli.schedules.backend import Backend, KernelModule
from tunecli.schedules.cuda.render import render_cuda, render_emulation
from tunecli.schedules.template import Config
from tunecli.targets.cuda.compile import compile_for_emulator, compile_ptx
from tunecli.targets.target import CudaTarget


class CudaBackend(Backend):
    def __init__(self, target: CudaTarget) -> None:
        self._target = target

    def render(self, task: Task, config: Config, symbol: str = "kernel") -> KernelModule:
        source = render_cuda(task, config, self._target, symbol)
        stored = msgspec.json.decode(msgspec.json.encode(source.launches))
        return KernelModule(source.text, source.launches.scratch_bytes, source.launches, stored)

    def compile(self, text: str) -> bytes:
        return compile_ptx(text, self._target).encode()

    def listings(self, text: str) -> dict[str, str]:
        return {".ptx": compile_ptx(text, self._target)}


class EmulatorBackend(Backend):
    def __init__(self, target: CudaTarget) -> None:
        self._target = target

    def render(self, task: Task, config: Config, symbol: str = "kernel") -> KernelModule:
        source = render_emulation(task, config, self._target, symbol)
        return KernelModule(source.text, source.emulation.launches.scratch_bytes, source.emulation)

    def compile(self, text: str) -> bytes:
        return compile_for_emulator(text)
