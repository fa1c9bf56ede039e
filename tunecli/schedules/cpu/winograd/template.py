"""Winograd convolution with a stride of one: fewer multiplications, more data."""

from collections.abc import Mapping

from tunecli.ops.conv import Conv
from tunecli.ops.task import Task
from tunecli.schedules.cpu.blocks import doublings
from tunecli.schedules.cpu.tile import tile_choices
from tunecli.schedules.cpu.winograd.nest import WinogradNest
from tunecli.schedules.cpu.winograd.plan import Plan, patch_axes
from tunecli.schedules.template import Config, Features, Knobs, Packer, Template
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.target import CpuTarget


def _outputs(conv: Conv) -> tuple[int, ...]:
    """The patches that suit a kernel. Larger ones would lose too much precision."""
    match conv.kernel:
        case (3,) | (1, 3) | (3, 3):
            return 2, 4
        case (5, 5):
            return (2,)
        case (taps,) | (1, taps) if taps > 3:
            return (4,)
    return ()


def patch_knobs(task: Conv, target: CpuTarget, spare: int = 0) -> Knobs:
    rows, columns = patch_axes(task, _outputs(task)[-1])
    patches = task.batch * rows.patches * columns.patches
    return {
        "outputs": _outputs(task),
        "tile": tile_choices(target, patches, task.out_channels, spare),
        "tiles": tuple(size for size in (1, 2, 3, 4, 5, 7, 9, 13, 16) if size <= patches),
        "depth": doublings(task.in_channels, 32),
        "input": ("own", "shared"),
        "order": ("rows", "columns"),
        "unroll": (1, 2, 4),
        "prefetch": (False, True),
    }


class Winograd(Template[Conv, CpuTarget]):
    """Patches of `outputs` squared pixels are transformed, multiplied point by point, and restored.

    A parallel item is one panel of a block of `tiles` register tiles. `input` says whether the
    threads transform all patches together first, or each its own block when it gets there.
    """

    name = "winograd"
    open_sizes = True

    def supports(self, task: Task, target: CpuTarget) -> bool:
        return (
            isinstance(task, Conv)
            and task.dtype == "float32"
            and bool(_outputs(task))
            and all(axis.stride == 1 for axis in task.axes)
            and task.groups == 1
            and not task.planar_input
            and not task.exact
            and min(task.in_channels, task.out_channels) >= 8
        )

    def knobs(self, task: Conv, target: CpuTarget) -> Knobs:
        return patch_knobs(task, target)

    def rejects(self, task: Conv, config: Config, target: CpuTarget) -> str | None:
        plan = Plan(task, config, target)
        if len(plan.tile_rows) > 3:
            return "too many kinds of register tile"
        if plan.rows_first and plan.blocks.parts == 1:
            return "one block has no order"
        if not plan.rows_first and not plan.shared and plan.blocks.parts > 1 and plan.panels > 4:
            return "each block would be transformed many times"
        return None

    def packers(self, task: Conv, config: Config, target: CpuTarget) -> Mapping[str, Packer]:
        return {"weight": Plan(task, config, target).packer}

    def features(self, task: Conv, config: Config, target: CpuTarget) -> Features:
        plan = Plan(task, config, target)
        return plan.demand().features(task.flops, target, plan.shape, plan.unroll, plan.prefetch)

    def emit(self, k: CpuKernel, task: Conv, config: Config, target: CpuTarget) -> None:
        nest = WinogradNest(k, Plan(task, config, target))
        nest.transform_together()
        for inputs, first, count, panel in nest.items():
            nest.multiply(inputs, panel, count)
            nest.finish(inputs, first, count, panel)


class CompactWinograd(Winograd):
    """Finishes the weights' transform in registers, from `half` transformed or `raw` weights.

    Transformed weights are up to four times as large, and on a small map reading them takes longer
    than the arithmetic.
    """

    name = "compact_winograd"

    def supports(self, task: Task, target: CpuTarget) -> bool:
        return super().supports(task, target) and isinstance(task, Conv) and task.kernel[-1] == 3

    def knobs(self, task: Conv, target: CpuTarget) -> Knobs:
        knobs = {name: one for name, one in super().knobs(task, target).items() if name != "tile"}
        weights = ("half", "raw") if task.kernel == (3, 3) else ("half",)
        return {**knobs, "weights": weights, "unroll": (1, 2)}
