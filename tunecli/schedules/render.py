"""A task and a config become a CPU kernel's IR and its packed constants."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass

from tunecli.ops.generic import Generic
from tunecli.ops.task import Task
from tunecli.schedules.registry import template_named
from tunecli.schedules.template import Config, Packer
from tunecli.sizes import Size
from tunecli.targets.cpu.float_mode import float_mode
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.target import CpuTarget, Target

_LEAST_TEAM = 2
"""The estimate counts only a kernel's main loop, and its other loops may have work for two."""


@dataclass(frozen=True)
class CpuSource:
    """A module that defines one kernel. Its scratch starts on a cache line."""

    text: str
    symbol: str
    scratch_bytes: Size


def render_cpu(task: Task, config: Config, target: CpuTarget, symbol: str = "kernel") -> CpuSource:
    k = CpuKernel(task.inputs + task.outputs, target, task.symbols)
    template = template_named(config["template"])
    if target.threads > _LEAST_TEAM and not task.symbols:
        team = template.features(task, config, target).team
        k.most_threads = max(int(team), _LEAST_TEAM) if team < target.threads else target.threads
    with float_mode(k, target, flush=False) if isinstance(task, Generic) else nullcontext():
        template.emit(k, task, config, target)
    return CpuSource(k.module_text(symbol), symbol, k.scratch_bytes)


def packers_for(task: Task, config: Config, target: Target) -> Mapping[str, Packer]:
    return template_named(config["template"]).packers(task, config, target)
