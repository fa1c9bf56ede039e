"""A program and its configs become a compiled model."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType

from tunecli.artifact.plan import ConfigOrigin, TaskChoice
from tunecli.compiler.kernels import KernelCache
from tunecli.compiler.planner import Planner, default_config
from tunecli.compiler.ranges import Ranges
from tunecli.errors import UnsupportedError, UsageError
from tunecli.graph.program import FallbackStep, Program
from tunecli.ops.task import Task
from tunecli.runtime.model import Model
from tunecli.schedules.registry import space_for
from tunecli.schedules.template import Config
from tunecli.targets.target import CudaTarget, Target

_NAMED_TASKS = 5


@dataclass(frozen=True)
class Choice:
    """The config that a task should run, or None for its default."""

    config: Config | None
    source: ConfigOrigin
    reason: str = ""
    """Why there is no config."""
    ranges: Ranges | None = None
    """For a task with open sizes, the kernels that run in place of the config's one."""
    overlaps: bool = False
    """A run found the whole model right and faster with programmatic dependent launch."""


def compile_program(
    program: Program,
    target: Target,
    choices: Mapping[Task, Choice] = MappingProxyType({}),
    *,
    fallback: bool = True,
    built: KernelCache | None = None,
) -> Model:
    """Build for any target, this machine's or not. Tasks without a choice run their defaults."""
    if not fallback:
        refuse_fallbacks(program)
    if isinstance(target, CudaTarget) and any(choice.overlaps for choice in choices.values()):
        target = replace(target, overlaps_launches=True)
    settled = []
    configs: dict[Task, Config | Ranges] = {}
    with Planner(program, target, built) as planner:
        for task, weight in program.tasks().items():
            choice = choices.get(task)
            settled.append(_settle(task, weight, choice, target))
            if choice is not None and choice.ranges is not None:
                configs[task] = choice.ranges
            else:
                configs[task] = settled[-1].config
                # It compiles while the next task's default is being found.
                planner.kernel(task, settled[-1].config)
        return Model(planner.artifact(planner.stages(configs), tuple(settled)))


def refuse_fallbacks(program: Program) -> None:
    nodes = defaultdict(list)
    for step in program.steps:
        if isinstance(step, FallbackStep):
            nodes["+".join(step.op_types)].append(step.label)
    if nodes:
        listed = ", ".join(
            f"{op_type} (node {first!r}{f' and {len(rest)} more' if rest else ''})"
            for op_type, (first, *rest) in sorted(nodes.items())
        )
        raise UnsupportedError(
            f"there is no generated code for {listed}; leave out --no-fallback to run these "
            "as fallbacks"
        )


def require_tuned(model: Model) -> None:
    """Raise if any tunable task runs its default for want of a record."""
    misses = [task for task in model.tasks if task.source == "default"]
    if misses:
        listed = ", ".join(f"{task.name} ({task.reason})" for task in misses[:_NAMED_TASKS])
        more = ", ..." if len(misses) > _NAMED_TASKS else ""
        raise UsageError(
            f"{len(misses)} of {len(model.tasks)} tasks are not tuned: {listed}{more}; "
            "tune the model for this target, or compile without strict"
        )


def _settle(task: Task, weight: int, choice: Choice | None, target: Target) -> TaskChoice:
    reason = (choice and choice.reason) or "no record"
    if choice is not None and choice.config is not None:
        config = space_for(task, target).current(choice.config)
        if config is not None:
            return TaskChoice(task.name, weight, choice.source, dict(config), choice.reason)
        reason = "its recorded config is stale"
    return TaskChoice(task.name, weight, "default", dict(default_config(task, target)), reason)
