"""How the register tiles of a batched matmul get at two operands that only a call gives."""

from dataclasses import dataclass

from tunecli.ir.types import Type
from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.matmul import BatchMatmul
from tunecli.schedules.cpu.blocks import Remembered, Split, vector_steps
from tunecli.schedules.cpu.packing import pack_panel, panel_rows
from tunecli.schedules.cpu.tile import Tile
from tunecli.schedules.indexing import ceil_div
from tunecli.sizes import Symbolic, minimum
from tunecli.targets.cpu.dots import Dot, repeated
from tunecli.targets.cpu.kernel import CpuKernel


@dataclass(frozen=True)
class Blocks:
    """What a config makes of a task."""

    dot: Dot
    tiles: Split
    """Of the rows."""
    row_blocks: Split
    """Of the tiles."""
    depths: Split
    width: int
    """Of a panel."""
    unroll: int


class Operands:
    """Each element is a word, so the left operand is read where it lies."""

    _right: Pointer
    _step: Index
    _depth: Index

    def __init__(self, k: CpuKernel, task: BatchMatmul, blocks: Blocks) -> None:
        self._k, self._task, self._blocks, self._held = k, task, blocks, Remembered(k)
        self._words = ceil_div(minimum(task.k, blocks.depths.largest), blocks.dot.group)
        self._packed = k.thread_scratch(panel_rows(k, self._words) * blocks.width, blocks.dot.word)

    def hold(self, number: Index, b: Pointer, depth: Index, columns: Index) -> None:
        """Make one block of a panel ready for `multiply`."""
        k, width, (*_, b_step, b_column) = self._k, self._blocks.width, self._task.b_strides
        # A whole panel that only one tile reads is not worth packing.
        whole = b_column == 1 and isinstance(columns, int) and columns % k.target.lanes == 0
        parts = self._blocks.tiles.parts
        packs = k.compare(">", parts, 1) if whole else k.constant(True, Type("bool"))
        self._right, self._step = k.select(packs, self._packed, b), k.select(packs, width, b_step)
        self._depth = depth
        with k.when(packs), self._held.unless_holding(number):
            shape, strides = (depth, columns), (b_step, b_column)
            pack_panel(k, self._packed, width, b, shape, strides, prefetch=True)

    def multiply(self, tile: Tile, a: Pointer, column: Index) -> None:
        """Add the product of the rows from `a` on with the held block, from a column of it on."""
        *_, a_row, a_step = self._task.a_strides
        self._add(tile, [a + row * a_row for row in range(tile.rows)], a_step, column)

    def _add(self, tile: Tile, rows: list[Pointer], step: int, column: Index) -> None:
        blocks, is_open = self._blocks, isinstance(self._task.k, Symbolic)
        for depth in [self._depth] if is_open else self._k.cases(self._depth, blocks.depths.sizes):
            tile.multiply(
                rows,
                self._right + column,
                (depth + (blocks.dot.group - 1)) // blocks.dot.group,
                left_step=step,
                right_step=self._step,
                unroll=1 if is_open else blocks.unroll,
            )


class ByteOperands(Operands):
    """Neighbours along the depth share a word, as four bytes or as two int16.

    The panel's last word is filled with zeros, so it does not matter what the left rows end in.
    """

    def __init__(self, k: CpuKernel, task: BatchMatmul, blocks: Blocks) -> None:
        super().__init__(k, task, blocks)
        self._right, self._step = self._packed, blocks.width
        self._rows = k.thread_scratch(blocks.tiles.largest * self._words, blocks.dot.word)
        self._excess = k.thread_scratch(blocks.width, "int32")
        """Each column's product with a row of zero points."""

    def hold(self, number: Index, b: Pointer, depth: Index, columns: Index) -> None:
        k, dot, lanes = self._k, self._blocks.dot, self._k.target.lanes
        self._depth, whole = depth, depth - depth % dot.group
        zeros = k.broadcast(repeated(k, k.load(k.operands["a_zero"]), dot.group), lanes)

        def pack(top: Index, column: Index, mask: Value | None, count: Index) -> None:
            word = self._word(b + (top * self._task.b_strides[-2] + column), mask, count)
            k.store(self._packed + (top // dot.group * self._step + column), word)
            excess.set(dot.add(k, excess.get(), zeros, word))

        with self._held.unless_holding(number):
            for column, mask in vector_steps(k, columns):
                excess = k.variable(0, Type("int32", lanes))
                with k.loop(0, whole, dot.group) as top:
                    pack(top, column, mask, dot.group)
                with k.when(k.compare("<", whole, depth)):
                    pack(whole, column, mask, depth - whole)
                k.store(self._excess + column, excess.get())

    def _word(self, source: Pointer, mask: Value | None, count: Index) -> Value:
        """A vector of words from this many rows."""
        k, dot, lanes = self._k, self._blocks.dot, self._k.target.lanes
        word, bits = k.variable(0, Type("int32", lanes)), 32 // dot.group
        for place in range(dot.group):
            with k.when(k.compare("<", place, count)):
                row = k.load(source + place * self._task.b_strides[-2], lanes, mask)
                word.set(word.get() | (k.cast(row, "int32") & (1 << bits) - 1) << place * bits)
        return k.bitcast(word.get(), dot.word)

    def multiply(self, tile: Tile, a: Pointer, column: Index) -> None:
        k, (*_, a_row, _) = self._k, self._task.a_strides
        with k.loop(tile.rows) as line:
            self._copy(self._rows + line * self._words, a + line * a_row)
        for row, vector in tile.cells():
            excess = k.load(self._excess + (column + vector * tile.lanes), tile.lanes)
            tile.sums[row][vector].set(tile.sums[row][vector].get() - excess)
        self._add(tile, [self._rows + row * self._words for row in range(tile.rows)], 1, column)

    def _copy(self, words: Pointer, source: Pointer) -> None:
        """The last vector overlaps the one before, as a masked load of bytes is slow on AVX2."""
        k, depth, run = self._k, self._depth, 2 * self._k.target.lanes
        destination = words.as_dtype("uint8" if self._blocks.dot.group == 4 else "int16")

        def move(at: Value, lanes: int) -> None:
            k.store(destination + at, k.cast(k.load(source + at, lanes), destination.dtype))

        is_long = k.compare(">=", depth, run)
        with k.when(is_long), k.loop(0, depth, run) as at:
            move(k.minimum(at, depth - run), run)
        with k.when(~is_long), k.loop(depth) as at:
            move(at, 1)
