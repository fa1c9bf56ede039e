"""The inner loop of compensated rounding, as a kernel for this machine: one block of rows.

Each row waits for the errors of the rows before it, which would take NumPy five calls a row. A
kernel can also afford to round the block once for each of several scales, and to keep the best.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from tunecli.ir.half import from_bfloat16_bits, to_bfloat16_bits
from tunecli.ir.types import Type
from tunecli.ir.values import Pointer, Value
from tunecli.ops.blockwise import LEAST_MAGNITUDE, ROTATED_BLOCK
from tunecli.ops.task import Array, Operand
from tunecli.schedules.narrow_epilogue import ROUNDER
from tunecli.targets.cpu.compile import compile_object
from tunecli.targets.cpu.host import host_target
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.cpu.loader import LoadedCode
from tunecli.targets.cpu.pool import Pool, StepTable, pool_object

ROWS = ROTATED_BLOCK
COLUMN_MULTIPLE = 16
_AT_ONCE = 8
"""Scales that are tried side by side, so that their chains of sums hide each other's latency."""
_FLOATS = ("weight", "targets", "feedback", "importance", "errors", "scales")


@dataclass(frozen=True)
class Grid:
    """The integers that weights may become, and the scales to try."""

    least: int
    most: int
    reaches: tuple[float, ...] = ()
    """What a block's largest weight may come to, in steps. With none, the step is 1."""


def round_block(
    grid: Grid, weight: Array, targets: Array, feedback: Array | None, importance: Array
) -> tuple[Array, Array, Array]:
    """The int8 levels of `[ROWS, columns]` float32 weights, their errors, and each column's scale.

    Rows are rounded from the last to the first. Row `j` aims at `targets[j]`, plus `feedback[j, i]`
    times the error of each row `i` after it. The best scale has the least sum of squared misses,
    each times its row's importance. Scales are bfloat16 values, held in float32.
    """
    columns = weight.shape[1]
    assert weight.shape == targets.shape == (ROWS, columns) and columns % COLUMN_MULTIPLE == 0
    given = weight, targets, importance if feedback is None else feedback, importance
    inputs = [np.ascontiguousarray(array, np.float32) for array in given]
    errors, scales = np.empty_like(inputs[0]), np.empty(columns, np.float32)
    levels, width = np.empty(weight.shape, np.int8), np.array([columns], np.int64)
    operands: list[Array] = [*inputs, errors, scales, levels, width]
    addresses = [array.ctypes.data for array in operands]
    kernel = _compiled(grid, feedback is not None)["rounding"]
    _pool().run(StepTable([(kernel, [*addresses, 0])]))
    return levels, errors, scales


@cache
def _pool() -> Pool:
    return Pool(pool_object(host_target(1)), 1)


@cache
def _compiled(grid: Grid, compensates: bool) -> LoadedCode:
    target = host_target(1)
    dtypes = dict.fromkeys(_FLOATS, "float32") | {"levels": "int8", "width": "int64"}
    k = CpuKernel([Operand(name, (), dtype) for name, dtype in dtypes.items()], target)
    width = k.load(k.operands["width"])
    with k.loop(0, width, target.lanes) as column:
        _Strip(k, grid, compensates, column, width).emit()
    return LoadedCode([compile_object(target, k.module_text("rounding"))], ["rounding"])


class _Strip:
    """One vector of columns."""

    def __init__(
        self, k: CpuKernel, grid: Grid, compensates: bool, column: Value, width: Value
    ) -> None:
        self._k, self._grid, self._compensates = k, grid, compensates
        self._column, self._width, self._lanes = column, width, k.target.lanes
        self._vector = Type("float32", self._lanes)
        self._errors = k.local("float32", ROWS * _AT_ONCE * self._lanes)

    def emit(self) -> None:
        k, reaches = self._k, self._grid.reaches
        best, least = (k.variable(start, self._vector) for start in (1.0, np.inf))
        peak = self._peak()
        for first in range(0, len(reaches), _AT_ONCE):
            scales = [
                from_bfloat16_bits(k, to_bfloat16_bits(k, peak * (1 / reach)))
                for reach in reaches[first : first + _AT_ONCE]
            ]
            for scale, loss in zip(scales, self._round(scales, peak), strict=True):
                best.set(k.select(loss < least.get(), scale, best.get()))
                least.set(k.minimum(least.get(), loss))
        k.store(k.operands["scales"] + self._column, best.get())
        self._round([best.get()], peak, keep=True)

    def _at(self, name: str, row: Value) -> Pointer:
        return self._k.operands[name] + (row * self._width + self._column)

    def _peak(self) -> Value:
        """The target of the largest magnitude, with its sign."""
        k, peak = self._k, self._k.variable(LEAST_MAGNITUDE, self._vector)
        with k.loop(ROWS) as row:
            target = k.load(self._at("targets", row), self._lanes)
            larger = k.intrinsic("fabs", target) > k.intrinsic("fabs", peak.get())
            peak.set(k.select(larger, target, peak.get()))
        return peak.get()

    def _round(self, scales: list[Value], peak: Value, keep: bool = False) -> list[Value]:
        """Each scale's loss, in units of the peak so that no square can overflow or vanish."""
        k, lanes, grid = self._k, self._lanes, self._grid
        losses = [k.variable(0, self._vector) for _ in scales]
        gains = [1 / scale for scale in scales]
        with k.loop(ROWS) as done:
            row = (ROWS - 1) - done
            aims = self._aims(row, len(scales))
            weight, importance = (
                k.load(self._at("weight", row), lanes),
                k.load(k.operands["importance"] + row),
            )
            for place, (aim, scale, gain) in enumerate(zip(aims, scales, gains, strict=True)):
                steps = aim * gain
                level = k.minimum(k.maximum(steps, grid.least), grid.most) + ROUNDER - ROUNDER
                miss, error = steps - level, k.fma(level, -scale, weight)
                losses[place].set(k.fma(miss * importance, miss, losses[place].get()))
                k.store(self._errors + (row * _AT_ONCE + place) * lanes, error)
                if keep:
                    k.store(self._at("errors", row), error)
                    k.store(self._at("levels", row), k.cast(k.cast(level, "int32"), "int8"))
        shares = [scale / peak for scale in scales]
        return [loss.get() * share * share for loss, share in zip(losses, shares, strict=True)]

    def _aims(self, row: Value, count: int) -> list[Value]:
        k, lanes = self._k, self._lanes
        target = k.load(self._at("targets", row), lanes)
        aims = [k.variable(target) for _ in range(count)]
        if self._compensates:
            with k.loop(row + 1, ROWS) as later:
                share = k.load(k.operands["feedback"] + (row * ROWS + later))
                for place, aim in enumerate(aims):
                    error = k.load(self._errors + (later * _AT_ONCE + place) * lanes, lanes)
                    aim.set(k.fma(error, share, aim.get()))
        return [aim.get() for aim in aims]
