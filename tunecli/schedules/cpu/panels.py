"""The right operand of a product as panels: all of its rows, a register tile wide."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from tunecli.ir.values import Index
from tunecli.ops.task import Array
from tunecli.schedules.indexing import ceil_div
from tunecli.targets.cpu.kernel import CpuKernel


def to_panels(matrix: Array, width: int, dtype: DTypeLike = np.float32) -> Array:
    """`[..., columns]` as `[panel, ..., width]`, the last panel padded with zeros."""
    columns = matrix.shape[-1]
    packed = np.empty((ceil_div(columns, width), *matrix.shape[:-1], width), dtype)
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
    lanes: int = 1
    """In bfloat16, each two vectors of this many columns alternate, so they share their words."""

    def __call__(self, weight: Array) -> Array:
        ordered = weight.transpose(self.order)
        if self.groups == 1:
            panels = to_panels(ordered, self.width, weight.dtype)
            return self._woven(panels) if weight.dtype.name == "bfloat16" else panels
        return np.stack([to_panels(one, self.width) for one in np.split(ordered, self.groups, -1)])

    def _woven(self, panels: Array) -> Array:
        bits, pair = panels.view(np.uint16), 2 * self.lanes
        for start in range(0, self.width - pair + 1, pair):
            both = bits[..., start : start + pair]
            both[..., 0::2], both[..., 1::2] = np.split(both.copy(), 2, axis=-1)
        return panels


def panel_cases(k: CpuKernel, panel: Index, total: int, width: int) -> Iterator[int]:
    """Specialises a `for` body to the columns that a panel has: the last may have fewer."""
    panels = ceil_div(total, width)
    last = total - (panels - 1) * width
    if panels == 1 or last == width:
        yield last
    else:
        yield from k.cases(k.select(k.compare("==", panel, panels - 1), last, width), (width, last))
