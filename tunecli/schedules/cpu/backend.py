"""Builds kernels for a CPU."""

from collections.abc import Callable
from functools import partial

from tunecli.ops.task import Task
from tunecli.schedules.backend import Backend, KernelModule
from tunecli.schedules.render import render_cpu
from tunecli.schedules.template import Config
from tunecli.targets.cpu.compile import compile_assembly, compile_object
from tunecli.targets.cpu.interpreter_code import runtime_object
from tunecli.targets.target import CpuTarget


class CpuBackend(Backend):
    def __init__(self, target: CpuTarget) -> None:
        self._target = target

    def render(self, task: Task, config: Config, symbol: str = "kernel") -> KernelModule:
        source = render_cpu(task, config, self._target, symbol)
        return KernelModule(source.text, source.scratch_bytes, (symbol, source.scratch_bytes))

    def compile(self, text: str) -> bytes:
        return compile_object(self._target, text)

    @property
    def compiler(self) -> Callable[[str], bytes]:
        return partial(compile_object, self._target)

    def listings(self, text: str) -> dict[str, str]:
        return {".ll": text, ".s": compile_assembly(self._target, text)}

    def runtime(self) -> bytes:
        return runtime_object(self._target)
