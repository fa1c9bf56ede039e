"""What a template declares: its knobs, its features, how weights are packed, and its code."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

from tunecli.ops.attention import Attention
from tunecli.ops.narrow import is_bare, unguarded
from tunecli.ops.task import Array, Task
from tunecli.targets.target import Target

KnobValue: TypeAlias = bool | int | float | str
Knobs: TypeAlias = Mapping[str, Sequence[KnobValue]]
Config: TypeAlias = Mapping[str, Any]
"""A value for each knob, plus `template` and `version`."""
Packer: TypeAlias = Callable[[Array], Array]
"""Rearranges a constant. Equal packers give equal results, which lets a runner reuse them."""

TaskType = TypeVar("TaskType", bound=Task)
TargetType = TypeVar("TargetType", bound=Target)


@dataclass(frozen=True)
class Features:
    """What the cost model sees of a config. NaN is a feature that the template does not have."""

    estimate_s: float = math.nan
    """The analytic estimate of the kernel's time."""
    work: float = math.nan
    """Arithmetic done, padding included, over the task's FLOPs."""
    balance: float = math.nan
    """The mean thread's work over the busiest one's, or the filled share of a GPU's last wave."""
    work_items: float = math.nan
    """Parallel pieces for each thread, or blocks for each multiprocessor."""
    register_use: float = math.nan
    """The share of the register file."""
    loads_per_fma: float = math.nan
    inner_steps: float = math.nan
    """Multiply-adds in the innermost loop, from its start to its end."""
    unrolled_steps: float = math.nan
    """Multiply-adds in one pass of the innermost loop's body."""
    l1_footprint: float = math.nan
    """What should stay in the nearest cache or in shared memory, over its size."""
    l2_footprint: float = math.nan
    l2_traffic: float = math.nan
    """Bytes that come from the second cache, for each FLOP."""
    far_traffic: float = math.nan
    """Bytes that come from beyond it, for each FLOP."""
    copy_traffic: float = math.nan
    """Bytes packed, padded or transformed at run time, for each FLOP."""
    prefetch: float = math.nan
    """How far ahead loads are started."""
    team: float = math.nan
    """The CPU threads that the estimate is for. A kernel of fixed sizes asks for no more."""


class Template(ABC, Generic[TaskType, TargetType]):
    """A family of kernels. Every method is a pure function of its arguments."""

    name: ClassVar[str]
    version: ClassVar[int] = 1
    """Raised whenever a stored config would come to mean something else."""
    target_kind: ClassVar[str] = "llvm"
    exclusive: ClassVar[bool] = False
    """Where it supports a task, only exclusive templates are tried. For debugging a plugin."""
    precisions: ClassVar[tuple[str, ...]] = ("float32",)
    """Of the tasks that `supports` is asked about. A float16 task counts as float32."""
    rescales: ClassVar[bool] = False
    """It takes tasks whose calibrated scales a call's data may overrule."""
    widens: ClassVar[bool] = False
    """It takes tasks with a `storage`, whose operand it converts to float32 as it reads it."""
    any_softmax: ClassVar[bool] = False
    """It takes attention with capped scores or with sinks."""
    stores_accumulators: ClassVar[bool] = False
    """It takes integer tasks whose output is the exact int32 sum."""
    open_sizes: ClassVar[bool] = False
    """It takes tasks with symbols, and its kernels are right at every size in their ranges.

    `knobs`, `rejects` and `features` are then given the task at its typical sizes.
    """

    @abstractmethod
    def supports(self, task: Task, target: TargetType) -> bool:
        """Whether the template can compute the task. No other method sees one that it cannot."""

    @abstractmethod
    def knobs(self, task: TaskType, target: TargetType) -> Knobs:
        """Each knob's choices, with similar ones next to each other."""

    @abstractmethod
    def emit(self, k: Any, task: TaskType, config: Config, target: TargetType) -> None:
        """Write the kernel with the builder `k`, a `CpuKernel` or its CUDA counterpart."""

    def rejects(self, task: TaskType, config: Config, target: TargetType) -> str | None:
        """Why these choices do not go together. A rejected config costs no trial."""
        return None

    def features(self, task: TaskType, config: Config, target: TargetType) -> Features:
        return Features()

    def packers(self, task: TaskType, config: Config, target: TargetType) -> Mapping[str, Packer]:
        """How constant operands are rearranged, by name. The others are passed as they are."""
        return {}

    def migrate(self, config: Config) -> Config | None:
        """An older version's config in today's knobs, or None where it is stale."""
        return None


def can_compute(template: Template[Any, Any], task: Task, target: Target) -> bool:
    return (
        template.target_kind == target.kind
        and (template.open_sizes or not task.symbols)
        and (template.rescales or unguarded(task) is task)
        and (template.widens or not task.widens)
        and (template.stores_accumulators or not is_bare(task))
        and (template.any_softmax or not isinstance(task, Attention) or task.has_plain_softmax)
        and task.precision in template.precisions
        and template.supports(task, target)
    )
