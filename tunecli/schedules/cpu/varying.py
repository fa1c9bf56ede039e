"""Convolutions whose weights vary: each call packs them, and then runs another template's nest."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tunecli.ops.task import Array, Task
from tunecli.ops.varying_conv import VaryingConv
from tunecli.schedules.cpu.blocks import Split
from tunecli.schedules.cpu.depthwise.template import Depthwise
from tunecli.schedules.cpu.gemm.direct import Direct
from tunecli.schedules.cpu.winograd.template import CompactWinograd
from tunecli.schedules.template import Config, Features, Knobs, Packer, Template
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.target import CpuTarget

_VECTORS_AN_ITEM = 512
_MOST_SCALED = 1 << 22
"""Beyond these weights, a place that was scaled in float32 could be taken for its neighbour."""


@dataclass(frozen=True)
class _Sources:
    """Where each element that a packer writes comes from, and then what it is multiplied by."""

    inner: Packer

    def __call__(self, places: Array) -> Array:
        factors = self.inner(np.ones_like(places)).ravel()
        moved = np.rint(self.inner(places).ravel() / np.where(factors, factors, 1))
        return np.stack([moved, factors])


class _Varying(Template[VaryingConv, CpuTarget]):
    """The knobs are those of `inner`, whose packer only moves, scales and pads the weights."""

    inner: ClassVar[Template[Any, CpuTarget]]
    open_sizes = True

    def supports(self, task: Task, target: CpuTarget) -> bool:
        return isinstance(task, VaryingConv) and self.inner.supports(task.conv, target)

    def knobs(self, task: VaryingConv, target: CpuTarget) -> Knobs:
        return self.inner.knobs(task.conv, target)

    def rejects(self, task: VaryingConv, config: Config, target: CpuTarget) -> str | None:
        return self.inner.rejects(task.conv, config, target)

    def features(self, task: VaryingConv, config: Config, target: CpuTarget) -> Features:
        return self.inner.features(task.conv, config, target)

    def packers(self, task: VaryingConv, config: Config, target: CpuTarget) -> Mapping[str, Packer]:
        return {"places": _Sources(self.inner.packers(task.conv, config, target)["weight"])}

    def emit(self, k: CpuKernel, task: VaryingConv, config: Config, target: CpuTarget) -> None:
        pack, lanes = self.inner.packers(task.conv, config, target)["weight"], target.lanes
        size = pack(np.zeros(task.conv.inputs[1].shape, np.float32)).size
        packed, blocks = k.shared_scratch(size), Split.at_most(size // lanes, _VECTORS_AN_ITEM)
        with k.parallel(blocks.parts) as block, blocks.loop(k, block) as vector:
            sources = k.operands["places"] + vector * lanes
            places = k.cast(k.load(sources, lanes), "int32")
            weights = k.gather(k.operands["weight"], places - 1, places > 0)
            k.store(packed + vector * lanes, weights * k.load(sources + size, lanes))
        k.operands["weight"] = packed
        self.inner.emit(k, task.conv, config, target)


class VaryingDirect(_Varying):
    name = "varying_direct"
    inner = Direct()


class VaryingWinograd(_Varying):
    """The raw form transforms the weights in registers."""

    name = "varying_winograd"
    inner = CompactWinograd()

    def supports(self, task: Task, target: CpuTarget) -> bool:
        if not isinstance(task, VaryingConv) or task.inputs[1].size > _MOST_SCALED:
            return False
        return task.conv.kernel == (3, 3) and super().supports(task, target)

    def knobs(self, task: VaryingConv, target: CpuTarget) -> Knobs:
        return {**super().knobs(task, target), "weights": ("raw",)}


class VaryingDepthwise(_Varying):
    name = "varying_depthwise"
    inner = Depthwise()
