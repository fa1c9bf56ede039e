"""Block-wise weights in memory: how they are packed, and reading them in a kernel.

Codes are packed as `[panel, word, width]`. Each byte of a column's words is a stream of bits,
lowest first, which holds every fourth code along K. So one shift and one mask give four neighbours
as the bytes of a word, which is what a dot instruction takes. Scales and zero points are
`[panel, block, width]`.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from tunecli.ir.half import from_bfloat16_bits
from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.blockwise import BlockwiseMatmul
from tunecli.ops.task import Array
from tunecli.schedules.cpu.narrow_input import stored_as
from tunecli.schedules.template import Packer
from tunecli.targets.cpu.kernel import CpuKernel

_LINE_BYTES = 64
RUN = 32
"""The codes of a column that are unrolled. They fill whole words, at any number of bits."""
ROTATED_VECTORS = 2
"""The width of a rotated weight's panels under every config, so that a gather can share them."""
_EACH_BYTE = 0x01010101


def code_shifts(bits: int) -> tuple[int, ...]:
    """Where each of a word's 4- or 8-bit codes starts, in the order of K."""
    return tuple(byte + half for half in range(0, 8, bits) for byte in range(0, 32, 8))


@dataclass(frozen=True)
class TablePanels:
    """Packs `[rows, columns]` as `[panel, rows, width]`, in the same dtype."""

    width: int

    def __call__(self, table: Array) -> Array:
        rows, columns = table.shape
        padded = np.pad(table, ((0, 0), (0, -columns % self.width)))
        return np.ascontiguousarray(padded.reshape(rows, -1, self.width).swapaxes(0, 1))


@dataclass(frozen=True)
class CodePanels:
    width: int
    bits: int
    block: int

    def __call__(self, weight: Array) -> Array:
        depth, columns = weight.shape
        if depth % self.block:
            weight = np.pad(weight, ((0, -depth % self.block), (0, 0)))
        steps = 8 // math.gcd(self.bits, 8)
        codes = weight.reshape(-1, steps, 4, columns)
        streams = np.zeros((len(codes), steps * self.bits // 8, 4, columns), np.uint8)
        for step in range(steps):
            word, shift = divmod(step * self.bits, 8)
            streams[:, word] |= codes[:, step] * np.uint8(1 << shift)
            if shift + self.bits > 8:
                streams[:, word + 1] |= codes[:, step] >> (8 - shift)
        words = np.stack(list(np.moveaxis(streams, 2, 0)), axis=-1).view("<u4")
        return TablePanels(self.width)(words.reshape(-1, columns))


def weight_packers(task: BlockwiseMatmul, width: int) -> dict[str, Packer]:
    tables = ("scales",) if task.zero_points == "none" else ("scales", "zero_points")
    codes = CodePanels(width, task.bits, task.block)
    return {"weight": codes, **dict.fromkeys(tables, TablePanels(width))}


def as_bytes(rows: Iterable[list[Value]], bits: int) -> Iterator[list[Value]]:
    """Rows of packed words as rows of words that hold four codes each, one in each byte."""
    whole, spare = ((1 << bits) - 1) * _EACH_BYTE, 0
    previous: list[Value] = []
    for words in rows:
        if spare:
            low = ((1 << spare) - 1) * _EACH_BYTE
            yield [
                ((before >> (8 - spare)) & low) | ((word << spare) & (whole ^ low))
                for before, word in zip(previous, words, strict=True)
            ]
        start = -spare % bits
        for shift in range(start, 9 - bits, bits):
            yield [(word >> shift) & whole for word in words]
        previous, spare = words, (8 - start) % bits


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

    def runs(self, panel: Index, block: Index) -> Iterator[tuple[Index, Iterator[list[Value]]]]:
        """Emits a `for` body for each run of at most `RUN` codes in a block.

        A run gives its first code's place in the block, and its rows of packed words.
        """
        k, task = self.k, self.task
        length = min(task.block, RUN)
        words = length * task.bits // 32
        with k.loop(task.block // length) as run:
            start = self.codes(panel, block) + run * (words * self.width)
            rows = (self._row(start + word * self.width, 4, self.ahead) for word in range(words))
            yield run * length, rows

    def codes(self, panel: Index, block: Index) -> Pointer:
        task = self.task
        words = task.block * task.bits // 32 * self.width
        return self.k.operands["weight"].as_dtype("uint32") + (panel * task.blocks + block) * words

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
        for first, rows in self.runs(panel, block):
            for step, words in enumerate(as_bytes(rows, task.bits)):
                for byte in range(4):
                    row = destination + (first + (4 * step + byte)) * self.width
                    for vector, word in enumerate(words):
                        code = k.cast((word >> 8 * byte) & 255, "int32")
                        value = k.fma(k.cast(code, "float32"), scales[vector], offsets[vector])
                        k.store(row + vector * k.target.lanes, value)

    def _table(self, name: str, panel: Index, block: Index) -> list[Value]:
        k, task, table = self.k, self.task, stored_as(self.k.operands[name])
        itemsize = np.dtype(table.dtype).itemsize
        ahead = self.ahead * itemsize // (task.block * task.bits // 8)
        row = self._row(table + (panel * task.blocks + block) * self.width, itemsize, ahead)
        if k.operands[name].dtype == "bfloat16":
            return [from_bfloat16_bits(k, bits) for bits in row]
        return row

    def _row(self, start: Pointer, itemsize: int, ahead: int) -> list[Value]:
        k, lanes = self.k, self.k.target.lanes
        for offset in range(0, self.width * itemsize if ahead else 0, _LINE_BYTES):
            k.prefetch(start.as_dtype("uint8") + (ahead + offset), level=2)
        return [k.load(start + vector * lanes, lanes) for vector in range(self.vectors)]
