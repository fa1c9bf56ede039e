"""Convolutions whose weights vary: each call packs them, and then runs another template's nest."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from tunecli.ops.task import Task
from tunecli.ops.varying_conv import VaryingConv
from tunecli.schedules.cpu.blocks import Split
from tunecli.schedules.cpu.depthwise.template import Depthwise
from tunecli.schedules.cpu.gemm.direct import Direct
from tunecli.schedules.template import Config, Features, Knobs, Packer, Template
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.target import CpuTarget

_VECTORS_AN_ITEM = 512


class _Varying(Template[VaryingConv, CpuTarget]):
    """The knobs are those of `inner`, whose packer only moves weights and pads them with zeros."""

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
        return {"places": self.inner.packers(task.conv, config, target)["weight"]}

    def emit(self, k: CpuKernel, task: VaryingConv, config: Config, target: CpuTarget) -> None:
        pack, lanes = self.packers(task, config, target)["places"], target.lanes
        size = pack(np.zeros(task.conv.inputs[1].shape, np.float32)).size
        packed, blocks = k.shared_scratch(size), Split.at_most(size // lanes, _VECTORS_AN_ITEM)
        with k.parallel(blocks.parts) as block, blocks.loop(k, block) as vector:
            places = k.cast(k.load(k.operands["places"] + vector * lanes, lanes), "int32")
            k.store(
                packed + vector * lanes, k.gather(k.operands["weight"] + -1, places, places > 0)
            )
        k.operands["weight"] = packed
        self.inner.emit(k, task.conv, config, target)


class VaryingDirect(_Varying):
    name = "varying_direct"
    inner = Direct()


class VaryingDepthwise(_Varying):
    name = "varying_depthwise"
    inner = Depthwise()
