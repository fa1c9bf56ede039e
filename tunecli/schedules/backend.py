"""Building a kernel, for a trial and for a compiled model alike: first its IR, then its code."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tunecli.ops.task import Task
from tunecli.schedules.template import Config
from tunecli.sizes import Size
from tunecli.targets.target import Target

# Imported on demand, so that a CPU's workers never load the CUDA compiler.
_BACKENDS = {
    "llvm": "tunecli.schedules.cpu.backend:CpuBackend",
    "cuda": "tunecli.schedules.cuda.backend:CudaBackend",
}


@dataclass(frozen=True)
class Binary:
    """A built kernel, as it travels from a builder to a runner. Equal binaries run alike."""

    code: bytes
    launch: Any
    """What else its device needs, such as scratch sizes or a grid. Hashable, and pickled."""


@dataclass(frozen=True)
class KernelModule:
    """A kernel's LLVM IR, and what it takes to call the kernel."""

    text: str
    scratch_bytes: Size
    launch: Any
    """As in its `Binary`."""
    stored_launch: dict[str, Any] = field(default_factory=dict)
    """What a compiled model keeps of that, beside the symbol and the scratch."""


class Backend(ABC):
    """The two steps are apart because they fail for different reasons, and the second is slow."""

    @abstractmethod
    def render(self, task: Task, config: Config, symbol: str = "kernel") -> KernelModule: ...

    @abstractmethod
    def compile(self, text: str) -> bytes:
        """An object file, or PTX."""

    @property
    def compiler(self) -> Callable[[str], bytes]:
        """`compile` for a worker, which imports whatever unpickling it takes."""
        return self.compile

    def listings(self, text: str) -> dict[str, str]:
        """The code for people to read, by the suffix of its file."""
        return {}

    def runtime(self) -> bytes:
        """The code that a compiled model needs beside its kernels."""
        return b""

    def build(self, task: Task, config: Config) -> Binary:
        module = self.render(task, config)
        return Binary(self.compile(module.text), module.launch)


def backend_for(target: Target) -> Backend:
    backend: Backend = pkgutil.resolve_name(_BACKENDS[target.kind])(target)
    return backend
