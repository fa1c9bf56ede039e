"""Builds each distinct pair of task and config once."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import TypeAlias

from tunecli.artifact.plan import Kernel
from tunecli.compiler.parallel_build import ParallelBuild
from tunecli.ops.codec import encode_task
from tunecli.ops.task import Task
from tunecli.schedules.backend import backend_for
from tunecli.schedules.plugins import plugin_source
from tunecli.schedules.template import Config
from tunecli.sizes import plain
from tunecli.targets.target import Target


@dataclass
class BuiltKernel:
    kernel: Kernel
    source: str
    """Its LLVM IR."""
    code: bytes = b""
    """Empty until it is compiled."""


KernelCache: TypeAlias = dict[Hashable, BuiltKernel]
"""Kept by a caller who compiles several programs that share kernels."""


class KernelBuilder:
    def __init__(self, target: Target, cache: KernelCache | None = None) -> None:
        self.kernels: list[BuiltKernel] = []
        self._target, self._backend = target, backend_for(target)
        self._cache = {} if cache is None else cache
        self._numbers: dict[Hashable, int] = {}
        self._build = ParallelBuild(target)
        self._compiling: list[BuiltKernel] = []

    def add(self, task: Task, config: Config) -> int:
        """The kernel's number. A new one may still be compiling when this returns."""
        key = (self._target, task, tuple(sorted(config.items())))
        if key not in self._numbers:
            if key not in self._cache:
                self._cache[key] = self._render(task, config, f"tunecli_kernel_{len(self._cache)}")
            built = self._cache[key]
            if not built.code:
                self._build.add(built.source)
                self._compiling.append(built)
            self._numbers[key] = len(self.kernels)
            self.kernels.append(built)
        return self._numbers[key]

    def code(self) -> tuple[bytes, ...]:
        """Waits for every kernel so far to be compiled."""
        for built, code in zip(self._compiling, self._build.objects(), strict=True):
            built.code = code
        return tuple(built.code for built in self.kernels)

    def close(self) -> None:
        self._build.close()

    def _render(self, task: Task, config: Config, symbol: str) -> BuiltKernel:
        module = self._backend.render(task, config, symbol)
        flops, scratch = plain(task.flops), plain(module.scratch_bytes)
        kernel = Kernel(
            task.name, flops, symbol, scratch, module.stored_launch, task.symbols, task.precision
        )
        if self._target.checks_on_first_use:
            plugin = plugin_source(config["template"])
            kernel = replace(
                kernel, definition=encode_task(task), config=dict(config), plugin=plugin
            )
        return BuiltKernel(kernel, module.text)
