"""A lowered graph: buffers, and the steps that fill them in order."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from tunecli.ops.task import Array, Shape, Task


@dataclass(frozen=True)
class Buffer:
    """Dense storage. Inputs and outputs have ONNX's own shape and layout."""

    name: str
    kind: Literal["input", "output", "constant", "temporary", "fault"]
    """A fault buffer is one int32, zero before a run, that a kernel sets on a bad index."""
    shape: Shape | None
    """None where the shape depends on the data. Only fallback steps touch such a buffer."""
    dtype: str


@dataclass(frozen=True)
class Slot:
    """Where an operand starts: a buffer, and an offset in elements."""

    buffer: str
    offset: int = 0


@dataclass(frozen=True)
class KernelStep:
    """One generated kernel. The slots are in the order of the task's operands.

    The slot of a constant operand is a whole constant buffer, which is packed as the config wants.
    """

    task: Task
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    label: str
    """The name of the main ONNX node, for profiles and errors."""
    op_types: tuple[str, ...]
    """The ONNX operators that the kernel computes."""


@dataclass(frozen=True)
class FallbackStep:
    """Nodes that run in ONNX's reference evaluator, between whole buffers in ONNX's layout."""

    model: bytes
    """A serialised ONNX model whose inputs and outputs match the buffers by position."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    label: str
    op_types: tuple[str, ...]


@dataclass(frozen=True)
class Program:
    buffers: Mapping[str, Buffer]
    constants: Mapping[str, Array]
    steps: tuple[KernelStep | FallbackStep, ...]
    inputs: tuple[str, ...]
    """The model's input names, which are also the names of their buffers."""
    outputs: Mapping[str, str]
    """Each of the model's output names, in order, with its own output buffer."""

    def tasks(self) -> dict[Task, int]:
        """The tunable tasks in order of first use, each with its weight: how often it runs."""
        kernels = (step.task for step in self.steps if isinstance(step, KernelStep))
        return dict(Counter(task for task in kernels if task.tunable))
