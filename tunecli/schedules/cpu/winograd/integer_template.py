"""An int8 convolution by exact integer Winograd, for x86 without VNNI."""

from collections.abc import Mapping
from dataclasses import replace

from tunecli.ops.conv import Conv
from tunecli.ops.narrow import SHORT_WEIGHT, NarrowConv
from tunecli.ops.task import Task
from tunecli.schedules.cpu.gemm.narrow import with_conversion
from tunecli.schedules.cpu.narrow_input import narrow_input
from tunecli.schedules.cpu.narrow_output import narrow_output
from tunecli.schedules.cpu.winograd.integer import IntegerNest, IntegerWeights, most_channels
from tunecli.schedules.cpu.winograd.plan import Plan
from tunecli.schedules.cpu.winograd.template import Winograd, patch_knobs
from tunecli.schedules.template import Config, Features, Knobs, Packer, Template
from tunecli.targets.cpu.dots import dots_for
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.products import wants_short_weights
from tunecli.targets.target import CpuTarget

_FLOAT = Winograd()
_MOST_CHUNK = 256
"""Channels, whose words and weights then stay in the first cache."""
_REREAD_BYTES = 16
"""Of weights in a cycle, for each block of patches after the first."""


class IntegerWinograd(Template[NarrowConv, CpuTarget]):
    """The knobs are those of `winograd`, but for the depth, which the sums' size decides."""

    name = "integer_winograd"
    precisions = ("int8",)
    open_sizes = True
    rescales = True

    def supports(self, task: Task, target: CpuTarget) -> bool:
        return (
            isinstance(task, NarrowConv)
            and wants_short_weights(target)
            and task.kernel == (3, 3)
            and task.in_channels % (2 * target.lanes) == 0
            and _FLOAT.supports(replace(_wide(task), exact=False), target)
        )

    def knobs(self, task: NarrowConv, target: CpuTarget) -> Knobs:
        knobs = patch_knobs(task, target, spare=2)
        return {name: choices for name, choices in knobs.items() if name != "depth"}

    def rejects(self, task: NarrowConv, config: Config, target: CpuTarget) -> str | None:
        return _FLOAT.rejects(*_in_pairs(task, task.in_channels, config, target), target)

    def packers(self, task: NarrowConv, config: Config, target: CpuTarget) -> Mapping[str, Packer]:
        chunk = _chunk(task, config, target)
        width = Plan(*_in_pairs(task, chunk, config, target), target).width
        return {"weight": IntegerWeights(config["outputs"], chunk, width)}

    def emit(self, k: CpuKernel, task: NarrowConv, config: Config, target: CpuTarget) -> None:
        chunk, source = _chunk(task, config, target), narrow_input(k, task)
        plan = Plan(*_in_pairs(task, chunk, config, target), target)
        nest = IntegerNest(k, plan, task.in_channels // chunk, source)
        nest.transform_together()
        with narrow_output(k, task, source) as output:
            for inputs, first, count, panel in nest.items():
                nest.convolve(output, inputs, first, count, panel)

    def features(self, task: NarrowConv, config: Config, target: CpuTarget) -> Features:
        plan = Plan(*_in_pairs(task, task.in_channels, config, target), target)
        demand, dot = plan.demand(), dots_for("int16", target)[0]
        vectors = plan.panels * plan.shape.vectors
        restoring = plan.patches * vectors * plan.points * 2 * (plan.depths.parts - 1)
        rereading = 4 * plan.panel_floats * plan.panels * (plan.blocks.parts - 1) / _REREAD_BYTES
        demand = replace(
            demand,
            cycles=demand.cycles * dot.group / dot.rate + restoring + rereading,
            multiplies=demand.multiplies * dot.group,
        )
        demand = with_conversion(demand, task, target)
        return demand.features(task.flops, target, plan.shape, plan.unroll, plan.prefetch)


def _wide(task: NarrowConv) -> Conv:
    assert isinstance(task.wide, Conv)
    return task.wide


def _chunk(task: NarrowConv, config: Config, target: CpuTarget) -> int:
    """The most channels that can be summed together, in whole vectors that divide them evenly."""
    largest = SHORT_WEIGHT if task.formats.short_weights else 128
    most, step = min(most_channels(config["outputs"], largest), _MOST_CHUNK), 2 * target.lanes
    return max(size for size in range(step, most + 1, step) if task.in_channels % size == 0)


def _in_pairs(
    task: NarrowConv, channels: int, config: Config, target: CpuTarget
) -> tuple[Conv, Config]:
    """The float32 convolution and config that move as many words as these channels do."""
    depth = _chunk(task, config, target) // 2
    return replace(_wide(task), in_channels=channels // 2), {**config, "depth": depth}
