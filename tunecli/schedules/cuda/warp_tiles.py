"""A warp's piece of a matrix product, and its form on the float32 units."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from tunecli.ir.gpu.kernel import GpuKernel
from tunecli.ir.types import Type
from tunecli.ir.values import Index, Pointer, Value
from tunecli.schedules.cuda.output import Piece
from tunecli.schedules.cuda.staging import Tile
from tunecli.schedules.indexing import ceil_div
from tunecli.targets.cuda.architectures import Architecture

LANE_ROWS, LANE_COLUMNS = 4, 8
_READ = 4
"""The elements in one read of shared memory."""
_MOST_UNROLLED = 2048


@dataclass(frozen=True)
class WarpCost:
    """For one unit of depth."""

    instructions: float
    unit_cycles: float
    """Of the multiprocessor's arithmetic units, all together."""
    shared_cycles: float
    registers: int


class WarpTile(Protocol):
    """A thread has the sums of a few numbered rows, at the same few numbered columns in each."""

    ROW_NEIGHBOURS: ClassVar[tuple[int, ...]]
    """The bits of a lane's number that choose its columns."""

    def __init__(
        self,
        k: GpuKernel,
        a: Tile,
        b: Tile,
        shape: tuple[int, int],
        lane: Value,
        corner: tuple[Index, Index],
    ) -> None:
        """Zeroed sums of `shape`, whose corner is at these places on the edges of `a` and `b`."""

    @staticmethod
    def cost(rows: int, columns: int, itemsize: int, architecture: Architecture) -> WarpCost: ...

    @staticmethod
    def spare_floats(columns: int) -> int:
        """The shared memory that `results` needs for each warp."""

    def multiply(self, a: Pointer, b: Pointer, depth: int) -> None:
        """Add the product of two tiles, as far as a depth."""

    def row(self, number: int) -> Value:
        """Its place in the block's tile."""

    def column(self, number: int) -> Value: ...

    def rows(self) -> list[Value]:
        """The thread's sums, as a vector for each row."""

    def scale_rows(self, factors: Sequence[Value]) -> None: ...

    def pieces(self) -> list[Piece]:
        """The thread's own sums, row by row."""

    def results(self, spare: Pointer) -> Iterator[list[Piece]]:
        """The sums, shared out so that the warp stores neighbouring columns together."""


@dataclass(frozen=True)
class _Share:
    """The places on one operand's edge that a thread multiplies.

    Lanes take turns, in groups as long as one read, so their reads fall in different banks.
    """

    tile: Tile
    first: Value
    count: int
    group: int
    lanes: int

    @classmethod
    def of(cls, tile: Tile, start: Index, size: int, lane: Value, lanes: int) -> "_Share":
        group = 1 if tile.depth_contiguous else min(_READ, size // lanes)
        return cls(tile, lane * group + start, size // lanes, group, lanes)

    def distance(self, number: int) -> int:
        return number // self.group * self.group * self.lanes + number % self.group

    def read(self, k: GpuKernel, tile: Pointer, depth: int) -> list[list[Value]]:
        """The thread's values at each of `_READ` depths. `tile` is at its first place."""

        def vector(number: int, deep: int, lanes: int) -> list[Value]:
            at = tile + self.tile.offset(self.distance(number), depth + deep)
            loaded = k.cast(k.load(at, lanes), "float32")
            return k.lanes(loaded)

        numbers = range(0, self.count, self.group)
        if self.tile.depth_contiguous:
            return [list(one) for one in zip(*(vector(n, 0, _READ) for n in numbers), strict=True)]
        return [
            [one for n in numbers for one in vector(n, deep, self.group)] for deep in range(_READ)
        ]


class FloatTile:
    """Each thread keeps a small tile of sums in registers: one vector for each of its rows."""

    ROW_NEIGHBOURS: ClassVar[tuple[int, ...]] = (1, 4, 8)

    def __init__(
        self,
        k: GpuKernel,
        a: Tile,
        b: Tile,
        shape: tuple[int, int],
        lane: Value,
        corner: tuple[Index, Index],
    ) -> None:
        self.k = k
        # Lanes lie in a Z pattern. Pairs of them then read the same vector of either operand,
        # which shared memory serves in half the cycles.
        lane_row = (lane >> 1 & 1) | (lane >> 3 & 2)
        lane_column = (lane & 1) | (lane >> 1 & 6)
        self._a = _Share.of(a, corner[0], shape[0], lane_row, LANE_ROWS)
        self._b = _Share.of(b, corner[1], shape[1], lane_column, LANE_COLUMNS)
        self._sums = [k.variable(0.0, Type("float32", self._b.count)) for _ in range(self._a.count)]

    @staticmethod
    def cost(rows: int, columns: int, itemsize: int, architecture: Architecture) -> WarpCost:
        down, across = rows // LANE_ROWS, columns // LANE_COLUMNS
        reads = down / _READ + ceil_div(across, _READ)
        return WarpCost(
            instructions=down * across + reads,
            unit_cycles=rows * columns / architecture.float_rate,
            shared_cycles=2 * reads,
            registers=down * across + _READ * (across + min(down, _READ)),
        )

    @staticmethod
    def spare_floats(columns: int) -> int:
        return 0

    def row(self, number: int) -> Value:
        return self._a.first + self._a.distance(number)

    def column(self, number: int) -> Value:
        return self._b.first + self._b.distance(number)

    def multiply(self, a: Pointer, b: Pointer, depth: int) -> None:
        k, reads = self.k, ceil_div(depth, _READ)
        fitting = max(1, _MOST_UNROLLED // (_READ * self._a.count * self._b.count))
        unrolled = _READ * max(n for n in range(1, fitting + 1) if reads % n == 0)
        with k.loop(0, reads * _READ, unrolled) as start:
            start = k.cast(start, k.index.dtype)
            a_first = a + self._a.tile.offset(self._a.first, start)
            b_first = b + self._b.tile.offset(self._b.first, start)
            sums = self.rows()
            for deep in range(0, unrolled, _READ):
                pairs = zip(
                    self._a.read(k, a_first, deep), self._b.read(k, b_first, deep), strict=True
                )
                for a_values, b_values in pairs:
                    across = k.joined(b_values)
                    sums = [
                        k.fma(one, across, row) for one, row in zip(a_values, sums, strict=True)
                    ]
            for variable, row in zip(self._sums, sums, strict=True):
                variable.set(row)

    def rows(self) -> list[Value]:
        return [row.get() for row in self._sums]

    def scale_rows(self, factors: Sequence[Value]) -> None:
        for row, factor in zip(self._sums, factors, strict=True):
            row.set(row.get() * factor)

    def results(self, spare: Pointer) -> Iterator[list[Piece]]:
        yield self.pieces()

    def pieces(self) -> list[Piece]:
        return pieces_of(self.k, self, self._b.group)


def pieces_of(k: GpuKernel, tile: WarpTile, run: int) -> list[Piece]:
    """A thread's own sums, whose columns are neighbours in runs of this many."""
    return [
        Piece(tile.row(down), tile.column(at), k.shuffle(row, row, range(at, at + run)))
        for down, row in enumerate(tile.rows())
        for at in range(0, row.type.lanes, run)
    ]
