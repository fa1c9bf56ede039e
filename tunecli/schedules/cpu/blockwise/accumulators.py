"""Multiplying by the codes themselves, as they are loaded, and scaling each block's sum afterwards.

For one block, `x . (code - zero) * scale` is `(x . code - zero * sum(x)) * scale`. The sums of `x`
are taken once for all the columns, so a code costs one mask, and as a float one conversion.
"""

from collections.abc import Iterator

from tunecli.ir.builder import Variable
from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.blockwise import LARGEST_INPUT, BlockwiseMatmul
from tunecli.schedules.cpu.blockwise.inputs import PIECE, pieces, round_block
from tunecli.schedules.cpu.blockwise.weights import PackedWeights, as_bytes, code_shifts
from tunecli.schedules.cpu.tile import Tile
from tunecli.targets.cpu.dots import Dot, byte_pairs, joined_pairs
from tunecli.targets.cpu.kernel import CpuKernel

# Each block of a prepared row is these words, and then its values.
_START, _SCALE, _SUM, _VALUES = 0, 1, 2, 4


def prepared_words(task: BlockwiseMatmul) -> int:
    """The 32-bit words in one block of a prepared row."""
    return _VALUES + task.block // (4 if task.rounds_input else 1)


class PreparedRows:
    """A thread's copy of some rows of `x`, in the form in which they meet the codes."""

    def __init__(self, k: CpuKernel, task: BlockwiseMatmul, dot: Dot, rows: int) -> None:
        self._k, self._task, self._dot = k, task, dot
        self._words = prepared_words(task)
        self._scratch = k.thread_scratch(rows * task.blocks * self._words)

    def prepare(self, source: Pointer, rows: Index) -> None:
        k, task = self._k, self._task
        fill = self._round_block if task.rounds_input else self._copy_block
        with k.loop(rows) as row, k.loop(task.blocks) as block:
            fill(source + row * task.k, block * task.block, self._block(row, block))

    def multiply(self, tile: Tile, first_row: Index, weights: PackedWeights, panel: Index) -> None:
        """Add the products of the tile's rows and a whole panel."""
        k, task = self._k, self._task
        with k.loop(task.blocks) as block:
            corner = self._block(first_row, block)
            rows = [corner + row * task.blocks * self._words for row in range(tile.rows)]
            sums = self._block_sums(rows, weights, panel, block)
            scales = weights.scales(panel, block)
            zeros = [] if task.zero_points == "none" else weights.zero_points(panel, block)
            for row, vector in tile.cells():
                value = k.cast(sums.sums[row][vector].get(), "float32")
                if task.rounds_input:
                    value *= k.load(rows[row] + _SCALE)
                if zeros:
                    value = k.fma(task.middle - zeros[vector], k.load(rows[row] + _SUM), value)
                total = tile.sums[row][vector]
                total.set(k.fma(value, scales[vector], total.get()))

    def _block_sums(
        self, rows: list[Pointer], weights: PackedWeights, panel: Index, block: Index
    ) -> Tile:
        """`x . (code - middle)` over one block."""
        k, dot = self._k, self._dot
        sums = Tile(k, len(rows), weights.vectors, dot)
        for row, vector in sums.cells():
            sums.sums[row][vector].set(k.load(rows[row].as_dtype(dot.sums) + _START))
        # Without VNNI, products are summed in int16 for as long as that cannot overflow.
        steps_in_int16 = 32767 // (2 * (2 * self._task.middle - 1) * LARGEST_INPUT)
        for first, words in weights.runs(panel, block):
            halves: dict[Variable, Value] = {}
            for step, codes in enumerate(self._codes(words)):
                if dot.short_weights and step % steps_in_int16 == 0:
                    self._widen(halves)
                for line, totals in zip(rows, sums.sums, strict=True):
                    value = k.load(line + (first // dot.group + (_VALUES + step)))
                    value = k.broadcast(value, sums.lanes)
                    # The codes, which are unsigned, go left.
                    for total, code in zip(totals, codes, strict=True):
                        if dot.short_weights:
                            halves[total] = byte_pairs(k, code, value) + halves.get(total, 0)
                        else:
                            total.set(dot.add(k, total.get(), code, value))
            self._widen(halves)
        return sums

    def _widen(self, halves: dict[Variable, Value]) -> None:
        while halves:
            total, half = halves.popitem()
            total.set(total.get() + joined_pairs(self._k, half))

    def _codes(self, rows: Iterator[list[Value]]) -> Iterator[list[Value]]:
        """Rows of packed words as operands of the dot, in the order of K."""
        k, bits = self._k, self._task.bits
        if self._task.rounds_input:
            yield from as_bytes(rows, bits)
            return
        for words in rows:
            for shift in code_shifts(bits):
                in_place, mask = _is_left_in_place(shift, bits), ((1 << bits) - 1) << shift
                codes = (word & mask if in_place else word >> shift for word in words)
                yield [k.cast(k.cast(code, "int32"), "float32") for code in codes]

    def _block(self, row: Index, block: Index) -> Pointer:
        return self._scratch + (row * self._task.blocks + block) * self._words

    def _copy_block(self, row: Pointer, start: Value, block: Pointer) -> None:
        k, task = self._k, self._task
        # A code that is masked where it lies is too large by a power of two, which `x` takes back.
        shifts = [shift * _is_left_in_place(shift, task.bits) for shift in code_shifts(task.bits)]
        factors = k.vector([2.0**-shift for shift in shifts] * (PIECE // len(shifts)), "float32")
        sums = k.variable(0, factors.type)
        for at, values in pieces(k, task, row, start):
            sums.set(sums.get() + values)
            k.store(block + (at + _VALUES), values * factors)
        total = k.fold_lanes(sums.get(), Value.__add__)
        k.store(block + _START, total * -task.middle)
        k.store(block + _SUM, total)

    def _round_block(self, row: Pointer, start: Value, block: Pointer) -> None:
        k, task = self._k, self._task
        scale, total = round_block(k, task, row, start, (block + _VALUES).as_dtype("int8"))
        k.store(block.as_dtype("int32") + _START, total * (self._dot.left_offset - task.middle))
        k.store(block + _SCALE, scale)
        k.store(block + _SUM, k.cast(total, "float32") * scale)


def _is_left_in_place(shift: int, bits: int) -> bool:
    """All but a word's highest code, which would reach the sign."""
    return shift + bits < 32
