"""The direct template's loops, over a left operand whose depth lies in several buffers."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.concat_matmul import ConcatMatmul
from tunecli.ops.conv import Axis, Conv
from tunecli.ops.task import Task
from tunecli.schedules.cpu.gemm.direct import Direct, emit_product
from tunecli.schedules.cpu.gemm.plan import Blocking
from tunecli.schedules.cpu.output import Output
from tunecli.schedules.cpu.panels import WeightPanels
from tunecli.schedules.cpu.tile import tile_shape
from tunecli.schedules.template import Config, Features, Knobs, Packer, Template
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.target import CpuTarget

_DIRECT = Direct()


class DirectConcat(Template[ConcatMatmul, CpuTarget]):
    """It has the knobs of `direct`."""

    name = "direct_concat"
    open_sizes = True

    def supports(self, task: Task, target: CpuTarget) -> bool:
        return isinstance(task, ConcatMatmul) and task.dtype == "float32"

    def knobs(self, task: ConcatMatmul, target: CpuTarget) -> Knobs:
        return _DIRECT.knobs(_segmented(task), target)

    def rejects(self, task: ConcatMatmul, config: Config, target: CpuTarget) -> str | None:
        return _DIRECT.rejects(_segmented(task), config, target)

    def features(self, task: ConcatMatmul, config: Config, target: CpuTarget) -> Features:
        return _DIRECT.features(_segmented(task), config, target)

    def packers(
        self, task: ConcatMatmul, config: Config, target: CpuTarget
    ) -> Mapping[str, Packer]:
        width = tile_shape(config["tile"]).vectors * target.lanes
        return {"weight": WeightPanels(width, (1, 0), 1)}

    def emit(self, k: CpuKernel, task: ConcatMatmul, config: Config, target: CpuTarget) -> None:
        blocking = Blocking(_segmented(task), config, target)
        output = Output.of(k, task.epilogue, task.n)
        emit_product(k, blocking, _PartReader(k, task), output, config["prefetch"])


def _segmented(task: ConcatMatmul) -> Conv:
    """A convolution with the same sums, whose taps are equal segments that do not adjoin."""
    run = math.gcd(*task.widths)
    taps = task.k // run
    axis = Axis((task.m + 1) * taps - 1, kernel=taps, stride=taps, dilation=2)
    return Conv(1, (axis,), run, task.n, epilogue=task.epilogue)


class _PartReader:
    """Finds each segment through a table of addresses and one of pitches."""

    def __init__(self, k: CpuKernel, task: ConcatMatmul) -> None:
        run = math.gcd(*task.widths)
        segments = [
            (k.operands[name] + column, pitch)
            for name, (width, pitch) in task.parts.items()
            for column in range(0, width, run)
        ]
        self._k, self._starts = k, k.local("int64", len(segments))
        self._pitches = k.table([pitch for _, pitch in segments])
        for number, (start, _) in enumerate(segments):
            k.store_pointer(self._starts + number, start)

    def corners(
        self, first: Index, rows: int, *, in_one_line: bool, group: Index = 0
    ) -> tuple[Index, int]:
        return first, rows

    @contextmanager
    def segment(self, corners: tuple[Index, int], number: Value) -> Iterator[list[Pointer]]:
        k, (first, rows) = self._k, corners
        pitch = k.load(self._pitches + number)
        start = k.load_pointer(self._starts + number, "float32") + pitch * first
        yield [start + pitch * row for row in range(rows)]
