"""Builds each distinct pair of task and config once."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import TypeAlias

from tunecli.artifact.plan import Kernel
from tunecli.compiler.parallel_build import ParallelBuild
from tunecli.ops.task import Task
from tunecli.schedules.render import render_cpu
from tunecli.schedules.template import Config
from tunecli.sizes import plain
from tunecli.targets.target import CpuTarget, Target


@dataclass
class BuiltKernel:
    kernel: Kernel
    source: str
    """A CPU kernel's IR."""
    code: bytes = b""
    """Empty until it is compiled."""


KernelCache: TypeAlias = dict[Hashable, BuiltKernel]
"""Kept by a caller who compiles several programs that share kernels."""


class KernelBuilder:
    def __init__(self, target: Target, cache: KernelCache | None = None) -> None:
        self.kernels: list[BuiltKernel] = []
        self._target = target
        self._cache = {} if cache is None else cache
        self._numbers: dict[Hashable, int] = {}
        self._build = ParallelBuild(target) if isinstance(target, CpuTarget) else None
        self._compiling: list[BuiltKernel] = []

    def add(self, task: Task, config: Config) -> int:
        """The kernel's number. A new one may still be compiling when this returns."""
        key = (self._target, task, tuple(sorted(config.items())))
        if key not in self._numbers:
            if key not in self._cache:
                self._cache[key] = self._render(task, config, f"tunecli_kernel_{len(self._cache)}")
            built = self._cache[key]
            if self._build is not None and not built.code:
                self._build.add(built.source)
                self._compiling.append(built)
            self._numbers[key] = len(self.kernels)
            self.kernels.append(built)
        return self._numbers[key]

    def code(self) -> tuple[bytes, ...]:
        """Waits for every kernel so far to be compiled."""
        if self._build is not None:
            for built, code in zip(self._compiling, self._build.objects(), strict=True):
                built.code = code
        return tuple(built.code for built in self.kernels)

    def close(self) -> None:
        if self._build is not None:
            self._build.close()

    def _render(self, task: Task, config: Config, symbol: str) -> BuiltKernel:
        if isinstance(self._target, CpuTarget):
            source = render_cpu(task, config, self._target, symbol)
            flops, scratch = plain(task.flops), plain(source.scratch_bytes)
            kernel = Kernel(task.name, flops, symbol, scratch, {}, task.symbols, task.precision)
            return BuiltKernel(kernel, source.text)
        from tunecli.compiler.cuda import build_kernel

        kernel, code = build_kernel(task, config, self._target, symbol)
        return BuiltKernel(replace(kernel, sizes=task.symbols, precision=task.precision), "", code)
