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


@dataclass(frozen=True)
class CpuSource:
    """A module that defines one kernel. Its scratch starts on a cache line."""

    text: str
    symbol: str
    scratch_bytes: Size


def render_cpu(task: Task, config: Config, target: CpuTarget, symbol: str = "kernel") -> CpuSource:
    k = CpuKernel(task.inputs + task.outputs, target, task.symbols)
    with float_mode(k, target, flush=False) if isinstance(task, Generic) else nullcontext():
        template_named(config["template"]).emit(k, task, config, target)
    return CpuSource(k.module_text(symbol), symbol, k.scratch_bytes)


def packers_for(task: Task, config: Config, target: Target) -> Mapping[str, Packer]:
    return template_named(config["template"]).packers(task, config, target)
