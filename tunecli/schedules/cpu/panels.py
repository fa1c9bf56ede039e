"""The right operand of a product as panels: all of its rows, a register tile wide."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.task import Array
from tunecli.schedules.cpu.blocks import edge_mask
from tunecli.schedules.indexing import ceil_div
from tunecli.targets.cpu.kernel import CpuKernel


def to_panels(matrix: Array, width: int) -> Array:
    """`[..., columns]` as `[panel, ..., width]`, the last panel padded with zeros."""
    columns = matrix.shape[-1]
    packed = np.empty((ceil_div(columns, width), *matrix.shape[:-1], width), np.float32)
    for panel, start in zip(packed, range(0, columns, width), strict=True):
        panel[..., : columns - start] = matrix[..., start : start + width]
        panel[..., columns - start :] = 0
    return packed


@dataclass(frozen=True)
class WeightPanels:
    """Packs a weight as `[group, panel, depth, width]`."""

    width: int
    order: tuple[int, ...]
    """The weight's axes, outermost depth first and the output channels last."""
    groups: int = 1

    def __call__(self, weight: Array) -> Array:
        ordered = weight.transpose(self.order)
        if self.groups == 1:
            return to_panels(ordered, self.width)
        return np.stack([to_panels(one, self.width) for one in np.split(ordered, self.groups, -1)])


def panel_cases(k: CpuKernel, panel: Index, total: int, width: int) -> Iterator[int]:
    """Specialises a `for` body to the columns that a panel has: the last may have fewer."""
    panels = ceil_div(total, width)
    last = total - (panels - 1) * width
    if panels == 1 or last == width:
        yield last
    else:
        yield from k.cases(k.select(k.compare("==", panel, panels - 1), last, width), (width, last))


def pack_panel(
    k: CpuKernel,
    panel: Pointer,
    width: int,
    source: Pointer,
    shape: tuple[int, int],
    strides: tuple[int, int],
    scale: float = 1.0,
) -> None:
    """Copy a strided `shape` into rows of `width`, at run time. Its last vector ends in zeros."""
    lanes, (depth, columns), (depth_stride, column_stride) = k.target.lanes, shape, strides

    def scaled(value: Value) -> Value:
        return value if scale == 1 else value * scale

    if depth_stride != 1 or column_stride == 1:
        with k.loop(depth) as row:
            for first in range(0, columns, lanes):
                at = source + (row * depth_stride + first * column_stride)
                mask = edge_mask(k, columns - first)
                if column_stride == 1:
                    value = k.load(at, lanes, mask)
                else:
                    value = k.gather(at, k.vector(range(lanes), "int64") * column_stride, mask)
                k.store(panel + (row * width + first), scaled(value))
        return
    # A transpose, in square blocks. Edges repeat the last column, so one block serves for all.
    zero = k.vector([0.0] * lanes, "float32")
    with k.loop(0, columns, lanes) as column:
        sources = [
            source + k.minimum(column + lane, columns - 1) * column_stride
            if columns % lanes
            else source + (column + lane) * column_stride
            for lane in range(lanes)
        ]
        present = k.lane_mask(columns - column, lanes)
        with k.loop(0, depth, lanes) as row:
            for count in panel_cases(k, row // lanes, depth, lanes):
                block = k.transpose(
                    [k.load(one + row, lanes, edge_mask(k, count)) for one in sources]
                )
                for line, value in enumerate(block[:count]):
                    kept = k.select(present, value, zero) if columns % lanes else value
                    k.store(panel + ((row + line) * width + column), scaled(kept))
