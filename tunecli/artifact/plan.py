"""A compiled model as plain data: its kernels, where their operands lie, and their order.

These classes are the header of a `.tcm` file, so a new field needs a default.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from tunecli.ops.task import Array
from tunecli.targets.target import Target

ALIGNMENT = 64
"""Of every weight, arena block and scratch area: a cache line, and the widest vector."""
OPAQUE = "object"
"""The dtype of what only fallbacks handle: strings, sequences and the like."""

Source: TypeAlias = Literal["tuned", "library", "default"]


@dataclass(frozen=True)
class Address:
    region: Literal["weights", "arena", "host"]
    offset: int
    """In bytes, from the start of the region or of the host buffer."""
    buffer: str = ""
    """The host buffer's name."""


@dataclass(frozen=True)
class HostBuffer:
    """An array that Python handles: an input, an output, a fault flag or a fallback's operand."""

    kind: Literal["input", "output", "constant", "temporary", "fault"]
    shape: tuple[int, ...] | None
    """None where the shape depends on the data."""
    dtype: str
    offset: int = 0
    """Where a constant lies among the weights, in bytes."""


@dataclass(frozen=True)
class Kernel:
    """One distinct pair of task and config. Its code is kept apart, at the same index."""

    task: str
    flops: int
    symbol: str
    scratch_bytes: int
    launch: dict[str, Any] = field(default_factory=dict)
    """What a GPU needs besides the code, such as the grid. Only its executor reads it."""


@dataclass(frozen=True)
class Call:
    """One run of a kernel. The addresses are in the order of the task's operands."""

    kernel: int
    inputs: tuple[Address, ...]
    outputs: tuple[Address, ...]
    scratch: int
    """The offset in the arena of the kernel's scratch, which holds garbage at the start."""
    label: str
    op_types: tuple[str, ...]

    @property
    def arguments(self) -> tuple[Address, ...]:
        """What a CPU kernel is passed."""
        return (*self.inputs, *self.outputs, Address("arena", self.scratch))


@dataclass(frozen=True)
class Fallback:
    """Nodes for ONNX's reference evaluator, as a serialised model, between host buffers."""

    model: bytes
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    label: str
    op_types: tuple[str, ...]


@dataclass(frozen=True)
class Stage:
    """Kernels that run in one native call, and the fallbacks that follow them."""

    calls: tuple[Call, ...]
    fallbacks: tuple[Fallback, ...] = ()

    @property
    def reads(self) -> tuple[str, ...]:
        """The host buffers that the kernels read."""
        return _host_buffers([address for call in self.calls for address in call.inputs])

    @property
    def writes(self) -> tuple[str, ...]:
        """The host buffers that the kernels write, wholly or in part."""
        return _host_buffers([address for call in self.calls for address in call.outputs])


@dataclass(frozen=True)
class TaskChoice:
    """Which config a tunable task was compiled with, and where that came from."""

    name: str
    weight: int
    source: Source
    config: Mapping[str, Any]
    reason: str = ""
    """Why a task runs its default."""


@dataclass(frozen=True)
class Plan:
    kernels: tuple[Kernel, ...]
    stages: tuple[Stage, ...]
    buffers: dict[str, HostBuffer]
    inputs: tuple[str, ...]
    outputs: dict[str, str]
    """Each output's name, in order, with its host buffer."""
    arena_bytes: int
    tasks: tuple[TaskChoice, ...] = ()
    index_limits: dict[str, int] = field(default_factory=dict)
    """For each input that is known to hold indices, the length of the axis that they index."""

    @property
    def fallback_ops(self) -> list[str]:
        steps = (fallback for stage in self.stages for fallback in stage.fallbacks)
        return sorted({op_type for step in steps for op_type in step.op_types})


@dataclass(frozen=True, eq=False, repr=False)
class Artifact:
    """All that a `.tcm` file holds."""

    target: Target
    plan: Plan
    code: tuple[bytes, ...]
    """Each kernel's object code or PTX."""
    runtime: bytes
    """The object code of the thread pool that the kernels were built for. Empty for a GPU."""
    weights: Array
    """Bytes: the packed constants, in the order in which the kernels read them."""
    sources: tuple[str, ...] = ()
    """Each CPU kernel's IR, for the C export. It is not saved."""

    def check(self) -> None:
        """Raise ValueError where the plan names something that is not there."""
        plan = self.plan
        names = {*plan.inputs, *plan.outputs.values()}
        limits = {"weights": self.weights.size, "arena": plan.arena_bytes, "host": math.inf}
        if len(self.code) != len(plan.kernels):
            raise ValueError("a kernel has no code")
        for stage in plan.stages:
            names.update(stage.reads, stage.writes)
            for fallback in stage.fallbacks:
                names.update(fallback.inputs, fallback.outputs)
            for call in stage.calls:
                if not 0 <= call.kernel < len(plan.kernels):
                    raise ValueError(f"there is no kernel {call.kernel}")
                scratch_end = call.scratch + plan.kernels[call.kernel].scratch_bytes
                places = (*call.inputs, *call.outputs, Address("arena", scratch_end))
                if not all(0 <= place.offset <= limits[place.region] for place in places):
                    raise ValueError(f"an operand of {call.label} lies outside its region")
        if missing := names - plan.buffers.keys():
            raise ValueError(f"there is no buffer {min(missing)}")
        for buffer in plan.buffers.values():
            numpy_type(buffer.dtype)


def numpy_type(name: str) -> np.dtype[Any]:
    """The dtype of that name, which may be one that NumPy lacks, such as bfloat16."""
    try:
        return np.dtype(name)
    except TypeError:
        import ml_dtypes

        if not hasattr(ml_dtypes, name):
            raise ValueError(f"there is no dtype {name}") from None
        return np.dtype(getattr(ml_dtypes, name))


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _host_buffers(addresses: list[Address]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(address.buffer for address in addresses if address.region == "host"))
