"""A warp's accumulators for a few panels and rows, on the float32 units or the tensor cores."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple, TypeAlias

import numpy as np

from tunecli.ir.gpu.kernel import GpuKernel
from tunecli.ir.gpu.mma import LANES_PER_LINE, LINES, mma_for
from tunecli.ir.types import Type
from tunecli.ir.values import Index, Value
from tunecli.schedules.cuda.matvec.inputs import Rows, input_dtype
from tunecli.schedules.cuda.matvec.weights import (
    HALF,
    PANEL,
    RUN,
    STEP,
    BlockWeights,
    Loaded,
    Weights,
)
from tunecli.schedules.indexing import ceil_div
from tunecli.schedules.narrow_epilogue import ROUNDER

_ROUNDER_BITS = int(np.float32(ROUNDER).view(np.int32))
_EVERY_BYTE = 0x01010101
_SIDES = (0, 1)

RowOf: TypeAlias = Callable[[Index], Value]
"""From a row of the warp's tile to one of the prepared rows."""
_Key: TypeAlias = tuple[int, int, int]
"""A panel, a side, and a row or a group of rows."""


class Total(NamedTuple):
    """A sum, its place in the warp's tile, and whether this lane is the one to store it."""

    row: Index
    column: Value
    value: Value
    owned: Value


class FloatAccumulators:
    """Each lane sums its own runs for every row. A column's four lanes are added up at the end."""

    def __init__(self, k: GpuKernel, weights: Weights, lane: Value, panels: int, rows: int) -> None:
        self.k, self._weights, self._lane, self._rows = k, weights, lane, range(rows)
        self._sums = {key: k.variable(0.0) for key in product(range(panels), _SIDES, self._rows)}

    def add(self, x: Rows, row_of: RowOf, step: Value, panels: Sequence[Loaded]) -> None:
        k, weights = self.k, self._weights
        for half in range(2):
            depth = step * STEP + self._lane % LANES_PER_LINE * RUN + half * HALF
            runs = [k.lanes(k.load(x.at(row_of(row), depth), RUN)) for row in self._rows]
            for (panel, loaded), side in product(enumerate(panels), _SIDES):
                levels = weights.floats(loaded, side, half)
                for row, run in enumerate(runs):
                    total = levels[0] * run[0]
                    for level, value in zip(levels[1:], run[1:], strict=True):
                        total = k.fma(level, value, total)
                    own = self._sums[panel, side, row]
                    if isinstance(weights, BlockWeights):
                        own.set(k.fma(total, weights.scale(loaded, side, half), own.get()))
                    else:
                        own.set(own.get() + total)

    def totals(self) -> Iterator[Total]:
        line, first = self._lane // LANES_PER_LINE, (self._lane % LANES_PER_LINE).eq(0)
        for (panel, side, row), own in self._sums.items():
            total = own.get()
            for distance in (1, 2):
                total += self.k.swap(total, distance)
            yield Total(row, line + (panel * PANEL + side * LINES), total, first)


class TensorAccumulators:
    """The weights are the first operand of `mma.sync`, so an instruction takes only eight rows.

    A lane has a pair of neighbouring rows of each group of eight.
    """

    def __init__(self, k: GpuKernel, weights: Weights, lane: Value, panels: int, rows: int) -> None:
        self.k, self._weights, self._lane, self._rows = k, weights, lane, rows
        self._groups = range(ceil_div(rows, LINES))
        keys = product(range(panels), _SIDES, self._groups)
        self._sums = {key: k.variable(0.0, Type("float32", 2)) for key in keys}

    def add(self, x: Rows, row_of: RowOf, step: Value, panels: Sequence[Loaded]) -> None:
        weights = self._weights
        if isinstance(weights, BlockWeights):
            for halves in ((0,), (1,)) if weights.task.block < STEP else ((0, 1),):
                self._add_block(weights, x, row_of, step, panels, halves)
            return
        sums = {key: own.get() for key, own in self._sums.items()}
        for half in range(2):
            words = [[weights.words(loaded, side, half) for side in _SIDES] for loaded in panels]
            sums = self._multiplied(x, row_of, step * STEP + half * HALF, words, sums)
        for key, own in self._sums.items():
            own.set(sums[key])

    def totals(self) -> Iterator[Total]:
        line = self._lane // LANES_PER_LINE
        for (panel, side, group), own in self._sums.items():
            for row, total in zip(self._pair(group), self.k.lanes(own.get()), strict=True):
                yield Total(row, line + (panel * PANEL + side * LINES), total, row < self._rows)

    def _add_block(
        self,
        weights: BlockWeights,
        x: Rows,
        row_of: RowOf,
        step: Value,
        panels: Sequence[Loaded],
        halves: Sequence[int],
    ) -> None:
        """Exact sums of bytes, which one pair of scales then brings to float32."""
        k, task = self.k, weights.task
        # Zero points multiply the sums of `x`, which one more panel of ones gives.
        ones = (
            [[[k.constant(_EVERY_BYTE, Type("int32"))] * 2] * 2]
            if task.zero_points != "none"
            else []
        )
        keys = product(range(len(panels) + len(ones)), _SIDES, self._groups)
        # Sums that start from the rounder's bits are floats already, and conversions are slow.
        raised = dict.fromkeys(keys, k.constant(_ROUNDER_BITS, Type("int32", 2)))
        for half in halves:
            words = [[weights.words(loaded, side, half) for side in _SIDES] for loaded in panels]
            raised = self._multiplied(x, row_of, step * STEP + half * HALF, words + ones, raised)
        sums = {key: k.bitcast(total, "float32") - ROUNDER for key, total in raised.items()}
        depth = step * STEP + halves[0] * HALF
        x_scales = [
            k.joined([k.load(x.scale_at(row_of(row), depth)) for row in self._pair(group)])
            for group in self._groups
        ]
        for (panel, side, group), own in self._sums.items():
            total = sums[panel, side, group]
            if ones:
                offset = task.middle - weights.zero_point(panels[panel], side, halves[0])
                total = k.fma(sums[len(panels), side, group], offset * weights.word_unit, total)
            scale = weights.scale(panels[panel], side, halves[0]) * (1 / weights.word_unit)
            own.set(k.fma(total * x_scales[group], scale, own.get()))

    def _pair(self, group: int) -> list[Value]:
        first = self._lane % LANES_PER_LINE * 2 + group * LINES
        return [first, first + 1]

    def _multiplied(
        self,
        x: Rows,
        row_of: RowOf,
        depth: Value,
        words: Sequence[Sequence[Sequence[Value]]],
        sums: dict[_Key, Value],
    ) -> dict[_Key, Value]:
        """The sums after one half, whose weights' words are given by panel and side."""
        k, dtype, count = self.k, input_dtype(x.task), len(words[0][0])
        form = mma_for(dtype, dtype, k.capability)
        assert form is not None
        depth += self._lane % LANES_PER_LINE * RUN
        rows = (row_of(self._lane // LANES_PER_LINE + group * LINES) for group in self._groups)
        runs = [k.lanes(k.load(x.at(row, depth).as_dtype("int32"), count)) for row in rows]
        # The oldest form for bytes takes one side at a time.
        stacks = [_SIDES[at : at + form.down] for at in range(0, 2, form.down)]
        operands = list(product(range(len(words)), stacks))
        results = [
            [(panel, side, group) for side in sides]
            for (panel, sides), group in product(operands, self._groups)
        ]
        totals = [k.joined([v for key in keys for v in k.lanes(sums[key])]) for keys in results]
        for first in range(0, count, form.deep):
            deep = range(first, first + form.deep)
            a = [
                k.joined([words[panel][side][at] for at in deep for side in sides])
                for panel, sides in operands
            ]
            totals = k.multiply(
                form, a, [k.joined([run[at] for at in deep]) for run in runs], totals
            )
        return {
            key: k.shuffle(total, total, (2 * at, 2 * at + 1))
            for keys, total in zip(results, totals, strict=True)
            for at, key in enumerate(keys)
        }
