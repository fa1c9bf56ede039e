"""The register tile: the inner loop of matmul, direct convolution, Winograd and attention."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from tunecli.ir.types import Type
from tunecli.ir.values import Index, Pointer, Value
from tunecli.schedules.cpu.blocks import Split
from tunecli.schedules.cpu.floats import load_floats
from tunecli.schedules.indexing import ceil_div
from tunecli.targets.cpu.dots import FMA, Dot
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.target import CpuTarget

LINE_FLOATS = 16
_MOST_ROWS = 14


@dataclass(frozen=True)
class TileShape:
    """Accumulators: `rows` by `vectors`. A knob spells it `6x4`."""

    rows: int
    vectors: int

    @property
    def registers(self) -> int:
        """With one row of the right operand and one broadcast value."""
        return (self.rows + 1) * self.vectors + 1

    @property
    def loads_per_fma(self) -> float:
        return (self.rows + self.vectors) / (self.rows * self.vectors)


@cache
def tile_shape(knob: str) -> TileShape:
    return TileShape(*map(int, knob.split("x")))


@cache
def tile_choices(target: CpuTarget, rows: int, columns: int, spare: int = 0) -> tuple[str, ...]:
    """The tiles that fill most of the registers, as far as a product of this size can."""
    needed = ceil_div(columns, target.lanes)
    choices = []
    for vectors in range(1, min(needed, 8) + 1):
        most = min((target.registers - 1 - spare) // vectors - 1, _MOST_ROWS)
        tallest = min(most, rows)
        too_narrow = vectors < min(needed, 2 if rows > 4 or spare else 3)
        too_wide = tallest < min(rows, 4 if target.registers > 16 else 3) and vectors > 2
        if too_narrow or too_wide:
            continue
        for height in range(most, max(most * 2 // 3, 1) - 1, -1):
            choices.append(f"{Split.at_most(rows, height).largest}x{vectors}")
    return tuple(dict.fromkeys(choices))


@dataclass(frozen=True)
class Lookahead:
    """Memory to prefetch into the second cache while a tile computes, a little at each step."""

    start: Pointer
    floats_per_step: Index
    reach: int = 0
    """The floats asked for at each step, where `floats_per_step` is known only at run time."""

    def moved(self, steps: Index) -> "Lookahead":
        return replace(self, start=self.start + steps * self.floats_per_step)


def share_of(
    block: Pointer, depth: int, width: int, tile: Index, tiles: Index, reach: int = LINE_FLOATS
) -> Lookahead:
    """One tile's part of prefetching the next `depth` by `width` block."""
    return Lookahead(block, (tiles + (width - 1)) // tiles, reach).moved(tile * depth)


class Cursor:
    """A pointer that a loop moves by `step` elements for each step along the depth."""

    def __init__(self, k: CpuKernel, start: Pointer, step: Index) -> None:
        self._k, self._step, self._address = k, step, k.variable(k.address(start))
        self.element = Type(start.dtype)

    def at(self, steps: int) -> Pointer:
        return self._k.pointer(self._address.get(), self.element.dtype) + steps * self._step

    def advance(self, steps: int) -> None:
        self._address.set(self._address.get() + self.element.itemsize * steps * self._step)


def unrolled(
    k: CpuKernel, depth: Index, unroll: int, cursors: Sequence[Cursor], ahead: Lookahead | None
) -> Iterator[tuple[Index, int]]:
    """Emits a `for` body for each step below `depth`, `unroll` of them in one pass of the loop.

    It gives the pass's first step, where the cursors are, and the steps from there. A depth that
    is not known until run time must be a multiple of `unroll`.
    """
    coming = Cursor(k, ahead.start, ahead.floats_per_step) if ahead else None

    def steps(first: Index, count: int) -> Iterator[tuple[Index, int]]:
        if ahead and coming:
            reach = ahead.floats_per_step if isinstance(ahead.floats_per_step, int) else ahead.reach
            for offset in range(0, count * reach, 4 * LINE_FLOATS // coming.element.itemsize):
                k.prefetch(coming.at(0) + offset, level=2)
            coming.advance(count)
        yield from ((first, step) for step in range(count))
        for cursor in cursors:
            cursor.advance(count)

    rest = depth % unroll if isinstance(depth, int) else 0
    if not isinstance(depth, int) or depth >= unroll:
        with k.loop(0, depth - rest, unroll) as first:
            yield from steps(first, unroll)
    if rest:
        yield from steps(depth - rest, rest)


class Tile:
    """A block of the product, held in registers from zero.

    Operands are addressed as the instruction's words, and the depth counts those.
    Only the right one may instead be floats of 16 bits, which are widened as they are loaded.
    """

    def __init__(self, k: CpuKernel, rows: int, vectors: int, dot: Dot = FMA) -> None:
        self.k, self.rows, self.vectors, self.dot = k, rows, vectors, dot
        self.lanes = k.target.lanes
        vector = Type(dot.sums, self.lanes)
        self.sums = [[k.variable(0, vector) for _ in range(vectors)] for _ in range(rows)]

    def cells(self) -> Iterator[tuple[int, int]]:
        return ((row, vector) for row in range(self.rows) for vector in range(self.vectors))

    def load(self, source: Pointer, pitch: int) -> None:
        source = source.as_dtype(self.dot.sums)
        for row, vector in self.cells():
            at = source + (row * pitch + vector * self.lanes)
            self.sums[row][vector].set(self.k.load(at, self.lanes))

    def store(self, destination: Pointer, pitch: int) -> None:
        destination = destination.as_dtype(self.dot.sums)
        for row, vector in self.cells():
            at = destination + (row * pitch + vector * self.lanes)
            self.k.store(at, self.sums[row][vector].get())

    def multiply(
        self,
        left: Sequence[Pointer],
        right: Pointer,
        depth: Index,
        *,
        left_step: int = 1,
        right_step: Index,
        unroll: int = 1,
        ahead: Lookahead | None = None,
    ) -> None:
        """Add `left[row][i * left_step] * right[i * right_step + column]` for `i` below `depth`."""
        columns = Cursor(self.k, right, right_step)
        for first, step in unrolled(self.k, depth, unroll, [columns], ahead):
            along = first * left_step
            self._step(
                [row + along + step * left_step for row in left], columns.at(step), right_step
            )

    def _column(self, row: Pointer, vector: int, width: Index) -> Value:
        k, lanes = self.k, self.lanes
        if row.dtype == self.dot.word:
            return k.load(row + vector * lanes, lanes)
        assert isinstance(width, int), "only packed weights are stored narrow"
        if row.dtype != "bfloat16" or (vector | 1) * lanes >= width:
            return load_floats(k, row + vector * lanes)
        # `WeightPanels` has woven two vectors together, so each takes one instruction.
        words = k.load((row + (vector & ~1) * lanes).as_dtype("int32"), lanes)
        return k.bitcast(words & -65536 if vector % 2 else words << 16, "float32")

    def _step(self, left: Sequence[Pointer], right: Pointer, width: Index) -> None:
        k, lanes = self.k, self.lanes
        columns = [self._column(right, vector, width) for vector in range(self.vectors)]
        for pointer, sums in zip(left, self.sums, strict=True):
            value = k.broadcast(k.load(pointer), lanes)
            for column, total in zip(columns, sums, strict=True):
                total.set(self.dot.add(k, total.get(), value, column))
