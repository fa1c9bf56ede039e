"""A warp's piece of a matrix product, on the float32 units or on the tensor cores."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from tunecli.ir.gpu.kernel import FRAGMENT, GpuKernel, Side
from tunecli.ir.gpu.launch import WARP
from tunecli.ir.types import Type
from tunecli.ir.values import Index, Pointer, Value
from tunecli.schedules.cuda.output import Piece
from tunecli.schedules.cuda.staging import Tile
from tunecli.schedules.indexing import ceil_div
from tunecli.targets.cuda.architectures import Architecture

LANE_ROWS, LANE_COLUMNS = 4, 8
ROW_NEIGHBOURS = (1, 4, 8)
"""The bits of a lane's number that choose its columns."""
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
    def cost(rows: int, columns: int, architecture: Architecture) -> WarpCost: ...

    @staticmethod
    def spare_floats(columns: int) -> int:
        """The shared memory that `results` needs for each warp."""

    def multiply(self, a: Pointer, b: Pointer, depth: int) -> None:
        """Add the product of two tiles, as far as a depth."""

    def results(self, spare: Pointer) -> Iterator[list[Piece]]:
        """This thread's share of the sums, by their place in the block's tile."""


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
            return [k.extract(loaded, lane) for lane in range(lanes)]

        numbers = range(0, self.count, self.group)
        if self.tile.depth_contiguous:
            return [list(one) for one in zip(*(vector(n, 0, _READ) for n in numbers), strict=True)]
        return [
            [one for n in numbers for one in vector(n, deep, self.group)] for deep in range(_READ)
        ]


class FloatTile:
    """Each thread keeps a small tile of sums in registers: one vector for each of its rows."""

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
        self.sums = [k.variable(0.0, Type("float32", self._b.count)) for _ in range(self._a.count)]

    @staticmethod
    def cost(rows: int, columns: int, architecture: Architecture) -> WarpCost:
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
            sums = [row.get() for row in self.sums]
            for deep in range(0, unrolled, _READ):
                pairs = zip(
                    self._a.read(k, a_first, deep), self._b.read(k, b_first, deep), strict=True
                )
                for a_values, b_values in pairs:
                    across = joined(k, b_values)
                    sums = [
                        k.fma(one, across, row) for one, row in zip(a_values, sums, strict=True)
                    ]
            for variable, row in zip(self.sums, sums, strict=True):
                variable.set(row)

    def pieces(self) -> list[Piece]:
        group, rows = self._b.group, [row.get() for row in self.sums]
        return [
            Piece(self.row(down), self.column(at), self.k.shuffle(row, row, range(at, at + group)))
            for down, row in enumerate(rows)
            for at in range(0, self._b.count, group)
        ]

    def results(self, spare: Pointer) -> Iterator[list[Piece]]:
        yield self.pieces()


class TensorTile:
    """The warp keeps a grid of 16 by 16 float32 fragments, and multiplies float16 into them."""

    # With this much padding, the rows that half a warp stores together fill the banks exactly.
    _PADDING = 8
    _PIECES_AT_ONCE = 2

    def __init__(
        self,
        k: GpuKernel,
        a: Tile,
        b: Tile,
        shape: tuple[int, int],
        lane: Value,
        corner: tuple[Index, Index],
    ) -> None:
        self.k, self._a, self._b = k, a, b
        self._shape, self._lane, self._corner = shape, lane, corner
        rows, columns = (range(0, size, FRAGMENT) for size in shape)
        self._sums = [[k.accumulator() for _ in columns] for _ in rows]

    @staticmethod
    def cost(rows: int, columns: int, architecture: Architecture) -> WarpCost:
        down, across = rows // FRAGMENT, columns // FRAGMENT
        return WarpCost(
            instructions=(2 * down * across + down + across) / FRAGMENT,
            unit_cycles=rows * columns / architecture.tensor_rate,
            shared_cycles=4 * (down + across) / FRAGMENT,
            registers=8 * down * across + 6 * (down + across),
        )

    @staticmethod
    def spare_floats(columns: int) -> int:
        return FRAGMENT * (columns + TensorTile._PADDING)

    def multiply(self, a: Pointer, b: Pointer, depth: int) -> None:
        k = self.k
        sides: tuple[tuple[Side, Tile, Pointer], ...] = (
            ("a", self._a, a + self._a.offset(self._corner[0], 0)),
            ("b", self._b, b + self._b.offset(self._corner[1], 0)),
        )
        for deep in range(0, depth, FRAGMENT):
            rows, columns = (
                [
                    k.load_fragment(
                        side, first + tile.offset(at, deep), tile.pitch, tile.depth_contiguous
                    )
                    for at in range(0, size, FRAGMENT)
                ]
                for (side, tile, first), size in zip(sides, self._shape, strict=True)
            )
            for row, sums in zip(rows, self._sums, strict=True):
                for column, total in zip(columns, sums, strict=True):
                    k.multiply_fragments(total, row, column)

    def results(self, spare: Pointer) -> Iterator[list[Piece]]:
        """Which lane holds which sum is not specified, so they go through shared memory."""
        k, columns = self.k, self._shape[1]
        pitch, per_row = columns + self._PADDING, columns // _READ
        rows_at_once = WARP // per_row
        column = self._lane % per_row * _READ
        for down, sums in enumerate(self._sums):
            k.warp_barrier()
            for across, total in enumerate(sums):
                k.store_accumulator(spare + across * FRAGMENT, pitch, total)
            k.warp_barrier()
            with k.loop(0, FRAGMENT, rows_at_once * self._PIECES_AT_ONCE) as start:
                first = k.cast(start, k.index.dtype) + self._lane // per_row
                rows = [first + piece * rows_at_once for piece in range(self._PIECES_AT_ONCE)]
                yield [
                    Piece(
                        row + self._corner[0] + down * FRAGMENT,
                        column + self._corner[1],
                        k.load(spare + (row * pitch + column), _READ),
                    )
                    for row in rows
                ]


def joined(k: GpuKernel, scalars: list[Value]) -> Value:
    vector = k.constant(0, Type(scalars[0].type.dtype, len(scalars)))
    for lane, scalar in enumerate(scalars):
        vector = k.insert(vector, lane, scalar)
    return vector
