"""A warp's piece of a matrix product on the tensor cores, for any format that they take."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

from tunecli.errors import InvalidScheduleError
from tunecli.ir.gpu.kernel import GpuKernel
from tunecli.ir.gpu.launch import WARP
from tunecli.ir.gpu.mma import LANES_PER_LINE, LINE_BYTES, LINES, mma_for
from tunecli.ir.types import Type
from tunecli.ir.values import Index, Pointer, Value
from tunecli.schedules.cuda.output import Piece
from tunecli.schedules.cuda.staging import Tile
from tunecli.schedules.cuda.warp_tiles import WarpCost, pieces_of
from tunecli.targets.cuda.architectures import Architecture

FRAGMENT = 2 * LINES
"""One `ldmatrix` loads this many rows of `a` or columns of `b`, for one step of depth."""
STEP_BYTES = 2 * LINE_BYTES
_PAIR = 2
_TF32_STEP = 1 << 13
_NAN = 0x7FC00000
_STORED = 4
"""The columns in one piece of the results."""
_PIECES_AT_ONCE = 2
# With this much padding, the rows that half a warp stores together fill the banks exactly.
_PADDING = 8

Words = list[list[Value]]
"""A lane's share of one step: for each matrix along the edge, a word from each half of the step."""


class TensorTile:
    """Only operands of 16 bits may lie with their edge contiguous: no others can be transposed."""

    ROW_NEIGHBOURS: ClassVar[tuple[int, ...]] = (1, 2)

    def __init__(
        self,
        k: GpuKernel,
        a: Tile,
        b: Tile,
        shape: tuple[int, int],
        lane: Value,
        corner: tuple[Index, Index],
    ) -> None:
        form = mma_for(a.dtype, b.dtype, k.capability)
        if form is None:
            raise InvalidScheduleError(f"the tensor cores of sm_{k.capability} take no {a.dtype}")
        self.k, self._form, self._tiles = k, form, (a, b)
        self._shape, self._lane, self._corner = shape, lane, corner
        self._step = STEP_BYTES // a.itemsize
        self._across = shape[1] // LINES
        count = shape[0] // (LINES * form.down) * self._across
        self._sums = [k.variable(0, Type(form.sum_dtype, _PAIR * form.down)) for _ in range(count)]

    @staticmethod
    def cost(rows: int, columns: int, itemsize: int, architecture: Architecture) -> WarpCost:
        down, across, step = rows // FRAGMENT, columns // FRAGMENT, STEP_BYTES // itemsize
        return WarpCost(
            instructions=(2 * down * across + down + across) / step,
            unit_cycles=rows * columns * itemsize / (2 * architecture.tensor_rate),
            shared_cycles=4 * (down + across) / step,
            registers=8 * down * across + 6 * (down + across),
        )

    @staticmethod
    def spare_floats(columns: int) -> int:
        return FRAGMENT * (columns + _PADDING)

    def row(self, number: int) -> Value:
        return self._lane // LANES_PER_LINE + self._corner[0] + number * LINES

    def column(self, number: int) -> Value:
        first = self._lane % LANES_PER_LINE * _PAIR + self._corner[1]
        return first + (number // _PAIR * LINES + number % _PAIR)

    def multiply(self, a: Pointer, b: Pointer, depth: int) -> None:
        for deep in range(0, depth, self._step):
            self._add(self._load(0, a, deep), self._load(1, b, deep))

    def multiply_rows(self, rows: Sequence[Value], b: Pointer) -> None:
        """Take `a` from registers: the `rows` of another tile, which are laid out as 16-bit `a`."""
        k = self.k
        words = [k.lanes(k.bitcast(k.cast(row, self._tiles[0].dtype), "int32")) for row in rows]
        for step in range(len(words[0]) // 2):
            halves = [row[2 * step : 2 * step + 2] for row in words]
            self._add(halves, self._load(1, b, step * self._step))

    def rows(self) -> list[Value]:
        k, sums = self.k, [self.k.lanes(one.get()) for one in self._sums]
        return [
            k.joined([one for own in sums[first:][: self._across] for one in own[at:][:_PAIR]])
            for first in range(0, len(sums), self._across)
            for at in range(0, len(sums[0]), _PAIR)
        ]

    def scale_rows(self, factors: Sequence[Value]) -> None:
        down = self._form.down
        for number, total in enumerate(self._sums):
            own = factors[number // self._across * down :][:down]
            total.set(total.get() * self.k.joined([one for one in own for _ in range(_PAIR)]))

    def pieces(self) -> list[Piece]:
        return pieces_of(self.k, self, _PAIR)

    def results(self, spare: Pointer) -> Iterator[list[Piece]]:
        """A thread's own pairs would fill half a sector, so sums go through shared memory."""
        k, columns, rows = self.k, self._shape[1], self.rows()
        spare = spare.as_dtype(self._form.sum_dtype)
        pitch, per_row = columns + _PADDING, columns // _STORED
        own = spare + (self._lane // LANES_PER_LINE * pitch + self._lane % LANES_PER_LINE * _PAIR)
        rows_at_once, column = WARP // per_row, self._lane % per_row * _STORED
        for top in range(0, self._shape[0], FRAGMENT):
            k.warp_barrier()
            for matrix, row in enumerate(rows[top // LINES :][:2]):
                for across in range(self._across):
                    pair = k.shuffle(row, row, range(_PAIR * across, _PAIR * (across + 1)))
                    k.store(own + (matrix * pitch + across) * LINES, pair)
            k.warp_barrier()
            with k.loop(0, FRAGMENT, rows_at_once * _PIECES_AT_ONCE) as start:
                first = k.cast(start, k.index.dtype) + self._lane // per_row
                yield [
                    Piece(
                        row + self._corner[0] + top,
                        column + self._corner[1],
                        k.load(spare + (row * pitch + column), _STORED),
                    )
                    for row in (first + piece * rows_at_once for piece in range(_PIECES_AT_ONCE))
                ]

    def _load(self, side: int, memory: Pointer, depth: int) -> Words:
        """One step of `a` (side 0) or `b`, in the order in which `mma` wants its registers."""
        k, tile = self.k, self._tiles[side]
        line, low, high = self._lane % LINES, self._lane // LINES % 2, self._lane // FRAGMENT
        matrix, half = (high, low) if side else (low, high)
        edge, deep = matrix * LINES + self._corner[side], half * (self._step // 2)
        own = (edge + line, deep) if tile.depth_contiguous else (edge, deep + line)
        first = memory + tile.offset(*own)
        lines = [first + tile.offset(at, depth) for at in range(0, self._shape[side], FRAGMENT)]
        loaded = k.load_matrices(lines, transposed=not tile.depth_contiguous)
        if self._form.a == "tf32" and not side:
            loaded = [_nearest_tf32(k, words) for words in loaded]
        return [
            halves
            for four in map(k.lanes, loaded)
            for halves in ((four[:2], four[2:]) if side else (four[::2], four[1::2]))
        ]

    def _add(self, a: Words, b: Words) -> None:
        k, form = self.k, self._form

        def operands(words: Words, down: int, halves: range) -> list[Value]:
            return [
                k.joined([matrix[half] for half in halves for matrix in words[first:][:down]])
                for first in range(0, len(words), down)
            ]

        sums = [one.get() for one in self._sums]
        for first in range(0, 2, form.deep):
            halves = range(first, first + form.deep)
            sums = k.multiply(form, operands(a, form.down, halves), operands(b, 1, halves), sums)
        for variable, total in zip(self._sums, sums, strict=True):
            variable.set(total)


def _nearest_tf32(k: GpuKernel, words: Value) -> Value:
    """`mma` would cut the low bits off. Weights are rounded when they are packed."""
    x = k.bitcast(words, "float32")
    return k.select(x.ne(x), _NAN, (words + _TF32_STEP // 2) & -_TF32_STEP)
