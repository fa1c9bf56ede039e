"""The role that a CPU, a GPU or an emulator plays inside a worker."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, cast

from tunecli.measure.buffers import GuardedBuffer
from tunecli.measure.protocol import Checker
from tunecli.ops.task import Task
from tunecli.schedules.template import Config
from tunecli.targets.target import CpuTarget, Target


@dataclass(frozen=True)
class Binary:
    """A built kernel, as it travels from a builder to a runner. Equal binaries run alike."""

    code: bytes
    launch: Any
    """What else its device needs, such as scratch sizes or a grid. Hashable, and pickled."""


class WrongAnswerError(Exception):
    """A kernel ran, and gave a wrong result or touched what is not its own."""


class BoundKernel(Protocol):
    """A loaded kernel and its operands. After any error but a wrong answer, the worker ends."""

    def run(self) -> bool:
        """Run once on poisoned scratch, and leave in the host's buffers all that it wrote.

        Returns False if only a sample of the work was done, so that outputs which still hold
        their poison are excused.
        """

    def sample(self) -> float:
        """The seconds that one call takes, as the model will meet it."""

    def close(self) -> None: ...


class Device(Protocol):
    @property
    def checker(self) -> Checker: ...

    def bind(
        self, binary: Binary, task: Task, buffers: Mapping[str, GuardedBuffer], weight_bytes: int
    ) -> BoundKernel:
        """Load a kernel. `buffers` has every operand by name, with constants already packed.

        Buffers outlive kernels, and several bound kernels may share them. `weight_bytes` is
        the whole model's. A kernel of an open task runs at `task`'s typical sizes.
        """


class Backend(Protocol):
    """The module that serves one kind of target. `emulate` is for a GPU under --no-measure."""

    def render(self, task: Task, config: Config, target: Any, emulate: bool) -> Any: ...

    def compile_binary(self, rendered: Any, target: Any, emulate: bool) -> Binary: ...

    def open_device(self, target: Any, index: int, emulate: bool) -> Device: ...


def backend_for(target: Target) -> Backend:
    # Imported on demand, so that a CPU's workers never load the CUDA code.
    module = "cpu" if isinstance(target, CpuTarget) else "cuda"
    return cast(Backend, importlib.import_module(f"tunecli.measure.{module}"))
