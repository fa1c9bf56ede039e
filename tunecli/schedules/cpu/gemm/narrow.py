"""Matmul and direct convolution in bfloat16, int16 and int8.

Neighbouring channels share a 32-bit word, so to the direct loop nest this is a float32 task with
fewer channels. Only the instruction and the two ends differ.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar

import numpy as np

from tunecli.ir.values import Value
from tunecli.ops.conv import Conv
from tunecli.ops.matmul import Matmul
from tunecli.ops.narrow import Narrow
from tunecli.ops.task import Array, Task
from tunecli.schedules.cpu.cost import Demand
from tunecli.schedules.cpu.depthwise.template import fits_in_a_vector
from tunecli.schedules.cpu.gemm.direct import Direct, emit_product, product_knobs
from tunecli.schedules.cpu.gemm.plan import Blocking, demand_of
from tunecli.schedules.cpu.narrow_input import is_converted, narrow_input
from tunecli.schedules.cpu.narrow_output import narrow_output
from tunecli.schedules.cpu.windows import Padding, WindowReader
from tunecli.schedules.indexing import ceil_div
from tunecli.schedules.template import Config, Features, Knobs, Packer, Template
from tunecli.targets.cpu.dots import GROUPS, Dot, dot_named, dots_for, repeated
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.target import CpuTarget

_DIRECT = Direct()
_CONVERSION_CYCLES = 5
"""For each vector of the input."""


class NarrowDirect(Template[Narrow, CpuTarget]):
    """The knobs are the direct template's and the instruction. Sums cover the whole depth."""

    name = "narrow"
    precisions: ClassVar[tuple[str, ...]] = ("bfloat16", "int16", "int8")
    open_sizes = True
    rescales = True
    stores_accumulators = True

    def supports(self, task: Task, target: CpuTarget) -> bool:
        if isinstance(task, Conv) and task.groups > 1:
            whole_words = task.in_channels // task.groups % GROUPS[task.precision] == 0
            if fits_in_a_vector(task, target) or not whole_words:
                return False
        return isinstance(task, Narrow)

    def knobs(self, task: Narrow, target: CpuTarget) -> Knobs:
        dots = dots_for(task.precision, target, task.formats.short_weights)
        knobs = dict(product_knobs(in_words(task), target, dots[0].spare))
        del knobs["depth"]
        return knobs | {"order": ("rows", "columns"), "dot": tuple(dot.name for dot in dots)}

    def rejects(self, task: Narrow, config: Config, target: CpuTarget) -> str | None:
        return _DIRECT.rejects(in_words(task), whole_depth(task, config), target)

    def packers(self, task: Narrow, config: Config, target: CpuTarget) -> Mapping[str, Packer]:
        panels = _DIRECT.packers(in_words(task), config, target)["weight"]
        return {"weight": WordWeights(1 if isinstance(task, Conv) else 0, panels)}

    def emit(self, k: CpuKernel, task: Narrow, config: Config, target: CpuTarget) -> None:
        blocking = Blocking(in_words(task), whole_depth(task, config), target)
        dot, source = dot_named(task.precision, config["dot"]), narrow_input(k, task)
        padding = _padding(k, source.zero, dot) if isinstance(source.zero, Value) else None
        reader = WindowReader(k, blocking.windows, source.words, padding)
        with narrow_output(k, task, source) as output:
            emit_product(k, blocking, reader, output, config["prefetch"], dot)

    def features(self, task: Narrow, config: Config, target: CpuTarget) -> Features:
        blocking = Blocking(in_words(task), whole_depth(task, config), target)
        dot = dot_named(task.precision, config["dot"])
        demand = demand_of(blocking, config["prefetch"], target, task.outputs[0].nbytes)
        # An unproven instruction must not look best, or it would be the default.
        slowness = dot.group / (dot.rate if dot.proven else 0.4)
        demand = replace(demand, cycles=demand.cycles * slowness)
        return self._features(task, config, target, blocking, demand)

    def _features(
        self, task: Narrow, config: Config, target: CpuTarget, blocking: Blocking, demand: Demand
    ) -> Features:
        """`demand` is that of the product of words."""
        prefetch = ("none", "output", "weights", "both").index(config["prefetch"])
        demand = with_conversion(demand, task, target)
        demand = replace(demand, multiplies=demand.multiplies * GROUPS[task.precision])
        return demand.features(task.flops, target, blocking.shape, blocking.unroll, prefetch)


def with_conversion(demand: Demand, task: Narrow, target: CpuTarget) -> Demand:
    if not is_converted(task):
        return demand
    cycles = task.inputs[0].size / target.lanes * _CONVERSION_CYCLES
    return replace(demand, cycles=demand.cycles + cycles, barriers=demand.barriers + 1)


@cache
def in_words(task: Narrow) -> Conv | Matmul:
    wide, words = task.wide, ceil_div(task.channels[0], GROUPS[task.precision])
    if isinstance(wide, Matmul):
        return replace(wide, k=words)
    return replace(wide, in_channels=words, planar_input=False)


def whole_depth(task: Narrow, config: Config) -> Config:
    return {**config, "depth": task.inputs[1].size}


def _padding(k: CpuKernel, zero: Value, dot: Dot) -> Padding:
    return Padding(repeated(k, zero, dot.group), counts=zero.ne(dot.left_offset))


@dataclass(frozen=True)
class WordWeights:
    """Joins neighbouring input channels into words, and then packs those as floats."""

    axis: int
    panels: Packer

    def __call__(self, weight: Array) -> Array:
        last = np.moveaxis(weight, self.axis, -1)
        channels, group = last.shape[-1], 4 // weight.itemsize
        padded = np.zeros((*last.shape[:-1], channels + -channels % group), weight.dtype)
        padded[..., :channels] = last
        return self.panels(np.moveaxis(padded.view(np.float32), -1, self.axis))
