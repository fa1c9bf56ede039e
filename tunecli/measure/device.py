"""The role that a CPU, a GPU or an emulator plays inside a worker."""

import pkgutil
from collections.abc import Mapping
from typing import Protocol

from tunecli.measure.buffers import GuardedBuffer
from tunecli.measure.protocol import Checker
from tunecli.measure.stages import WrongAnswerError as WrongAnswerError
from tunecli.ops.task import Task
from tunecli.schedules.backend import Binary
from tunecli.targets.target import Target

# Imported on demand, so that a CPU's workers never load the CUDA code.
_OPENERS = {"llvm": "tunecli.measure.cpu:open_cpu", "cuda": "tunecli.measure.cuda:open_gpu"}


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

    def note_pass(self, task: Task, binary: Binary) -> None:
        """A kernel has passed all its checks here, which a compiled model need not repeat."""


def open_device(target: Target, index: int, emulate: bool) -> Device:
    """The `index`th device of its kind. `emulate` is for a GPU under --no-measure."""
    device: Device = pkgutil.resolve_name(_OPENERS[target.kind])(target, index, emulate)
    return device
