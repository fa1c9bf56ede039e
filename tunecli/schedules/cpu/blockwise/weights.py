"""Block-wise weights in memory: how they are packed, and reading them in a kernel.

Codes are packed as `[panel, word, width]`, where a 32-bit word holds neighbours along the depth.
Scales and zero points are `[panel, block, width]`.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.blockwise import BlockwiseMatmul
from tunecli.ops.task import Array
from tunecli.schedules.indexing import round_up
from tunecli.schedules.template import Packer
from tunecli.targets.cpu.kernel import CpuKernel

_LINE_BYTES = 64
RUN = 32
"""The codes of a column that are unrolled. Their products with int8 fit a pair of int16 sums."""


def code_shifts(bits: int) -> tuple[int, ...]:
    """Where each of a word's codes starts. One mask gives four neighbours as bytes, for a dot."""
    return tuple(byte + half for half in range(0, 8, bits) for byte in range(0, 32, 8))


@dataclass(frozen=True)
class TablePanels:
    """Packs `[rows, columns]` as `[panel, rows, width]`, in the same dtype."""

    width: int

    def __call__(self, table: Array) -> Array:
        rows, columns = table.shape
        padded = np.pad(table.T, ((0, -columns % self.width), (0, 0)))
        return np.ascontiguousarray(padded.reshape(-1, self.width, rows).swapaxes(1, 2))


@dataclass(frozen=True)
class CodePanels:
    width: int
    bits: int
    block: int

    def __call__(self, weight: Array) -> Array:
        depth, columns = weight.shape
        codes = np.zeros((columns, round_up(depth, self.block)), np.uint8)
        codes[:, :depth] = weight.T
        words = codes.view("<u4")
        if self.bits == 4:
            words = words[:, ::2] | words[:, 1::2] << 4
        return TablePanels(self.width)(words.T)


def weight_packers(task: BlockwiseMatmul, width: int) -> dict[str, Packer]:
    tables = ("scales",) if task.zero_points == "none" else ("scales", "zero_points")
    codes = CodePanels(width, task.bits, task.block)
    return {"weight": codes, **dict.fromkeys(tables, TablePanels(width))}


@dataclass(frozen=True)
class PackedWeights:
    """Loads a panel's blocks, and prefetches the ones that come `ahead` bytes of codes later."""

    k: CpuKernel
    task: BlockwiseMatmul
    vectors: int
    ahead: int

    @property
    def width(self) -> int:
        return self.vectors * self.k.target.lanes

    def runs(self, panel: Index, block: Index) -> Iterator[Iterator[tuple[Index, list[Value]]]]:
        """Emits a `for` body for each run of at most `RUN` codes in a block.

        A run gives each of its rows of words: the first code's place in the block, and the vectors.
        """
        k, task = self.k, self.task
        per_word, length = 32 // task.bits, min(task.block, RUN)
        with k.loop(task.block // length) as run:
            row = ((panel * task.blocks + block) * (task.block // length) + run) * (
                length // per_word
            )
            start = k.operands["weight"].as_dtype("uint32") + row * self.width
            yield (
                (
                    run * length + word * per_word,
                    self._row(start + word * self.width, 4, self.ahead),
                )
                for word in range(length // per_word)
            )

    def scales(self, panel: Index, block: Index) -> list[Value]:
        return self._table("scales", panel, block)

    def zero_points(self, panel: Index, block: Index) -> list[Value]:
        """As float32, for a task that has them."""
        return [self.k.cast(one, "float32") for one in self._table("zero_points", panel, block)]

    def unpack(self, panel: Index, block: Index, destination: Pointer) -> None:
        """Store a block's weights as float32, in rows of `width`."""
        k, task = self.k, self.task
        scales = self.scales(panel, block)
        if task.zero_points == "none":
            offsets = [scale * -task.middle for scale in scales]
        else:
            zeros = self.zero_points(panel, block)
            offsets = [-scale * zero for scale, zero in zip(scales, zeros, strict=True)]
        for first, words in (row for run in self.runs(panel, block) for row in run):
            for position, shift in enumerate(code_shifts(task.bits)):
                row = destination + (first + position) * self.width
                for vector, word in enumerate(words):
                    code = k.cast((word >> shift) & (2 * task.middle - 1), "int32")
                    value = k.fma(k.cast(code, "float32"), scales[vector], offsets[vector])
                    k.store(row + vector * k.target.lanes, value)

    def _table(self, name: str, panel: Index, block: Index) -> list[Value]:
        task, table = self.task, self.k.operands[name]
        itemsize = np.dtype(table.dtype).itemsize
        ahead = self.ahead * itemsize // (task.block * task.bits // 8)
        return self._row(table + (panel * task.blocks + block) * self.width, itemsize, ahead)

    def _row(self, start: Pointer, itemsize: int, ahead: int) -> list[Value]:
        k, lanes = self.k, self.k.target.lanes
        for offset in range(0, self.width * itemsize if ahead else 0, _LINE_BYTES):
            k.prefetch(start.as_dtype("uint8") + (ahead + offset), level=2)
        return [k.load(start + vector * lanes, lanes) for vector in range(self.vectors)]
