"""Tiles in shared memory, and how a block's threads fill them from global memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from tunecli.ir.gpu.kernel import GpuKernel
from tunecli.ir.types import Type
from tunecli.ir.values import Index, Pointer, Value
from tunecli.schedules.cuda.floats import rounded
from tunecli.schedules.cuda.sources import OperandSource, every
from tunecli.schedules.indexing import ceil_div
from tunecli.targets.target import CudaTarget

VECTOR_BYTES = 16
_BANK_VECTORS = 8
"""The vectors that shared memory serves at once, if no two are in the same banks."""
_WORD_BYTES = 4
_FIRST_ASYNCHRONOUS = 80

Line = TypeVar("Line", Value, int)


@dataclass(frozen=True)
class Tile:
    """A piece of an operand, kept the way round that it lies in global memory.

    Its sides are powers of two. Padding makes the pitch an odd number of vectors, so that any
    eight neighbouring lines start in different banks.
    """

    edge: int
    depth: int
    depth_contiguous: bool
    dtype: str
    padding_bytes: int = VECTOR_BYTES

    @cached_property
    def itemsize(self) -> int:
        return Type(self.dtype).itemsize

    @property
    def lines(self) -> int:
        return self.edge if self.depth_contiguous else self.depth

    @property
    def length(self) -> int:
        return self.depth if self.depth_contiguous else self.edge

    @cached_property
    def pitch(self) -> int:
        single = self.length * self.itemsize <= VECTOR_BYTES
        return self.length + (0 if single else self.padding_bytes // self.itemsize)

    @property
    def size(self) -> int:
        return self.lines * self.pitch

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def offset(self, edge: Index, depth: Index) -> Index:
        return edge * self.pitch + depth if self.depth_contiguous else depth * self.pitch + edge


@dataclass(frozen=True)
class Staging:
    """How the threads of a block share out the copying of one tile, in coalesced vectors."""

    source: OperandSource
    tile: Tile
    threads: int
    target: CudaTarget
    rounds: bool = False
    """The source is float32, and is rounded to the tile's 16 bits on the way."""

    @classmethod
    def of(
        cls,
        source: OperandSource,
        edge: int,
        depth: int,
        dtype: str,
        threads: int,
        target: CudaTarget,
        rounds: bool = False,
    ) -> "Staging":
        return cls(
            source, Tile(edge, depth, source.depth_contiguous, dtype), threads, target, rounds
        )

    @cached_property
    def lanes(self) -> int:
        return min(self.source.run, VECTOR_BYTES // self.tile.itemsize, self.tile.length)

    @property
    def vectors(self) -> int:
        return self.tile.edge * self.tile.depth // self.lanes

    @cached_property
    def copies(self) -> int:
        """For each thread."""
        return ceil_div(self.vectors, self.threads)

    @property
    def vector_bytes(self) -> int:
        """In global memory."""
        return self.lanes * (_WORD_BYTES if self.rounds else self.tile.itemsize)

    @property
    def asynchronous(self) -> bool:
        """Whether copies go straight to shared memory. Otherwise they pass through registers."""
        is_plain = self.vector_bytes >= _WORD_BYTES and not self.rounds
        return is_plain and self.target.capability >= _FIRST_ASYNCHRONOUS

    @property
    def registers(self) -> int:
        """What a thread holds for its copies while it multiplies."""
        data = 0 if self.asynchronous else ceil_div(self.vector_bytes, _WORD_BYTES)
        indices = self.source.coordinates if self.tile.depth_contiguous else 1
        return self.copies * (data + indices)

    def place(self, vector: Line) -> tuple[Line, Line]:
        """The edge and depth of a numbered vector. The places of disjoint bits add up."""
        per_line = self.tile.length // self.lanes
        line, along = vector // per_line, vector % per_line * self.lanes
        # Where several short lines are written at once, they are picked so far apart that the
        # padding between them comes to a whole line, and they fill the banks exactly.
        apart = self.tile.length * self.tile.itemsize // VECTOR_BYTES
        if 1 < apart < _BANK_VECTORS <= self.tile.lines:
            together, near = _BANK_VECTORS // apart, line % _BANK_VECTORS
            line = line - near + near % together * apart + near // together
        return (line, along) if self.tile.depth_contiguous else (along, line)


class Copier:
    """One thread's part in filling tiles with one stretch of a source's edge.

    Places past the edge repeat its end, since their sums are never stored. Past the depth there
    are zeros.
    """

    def __init__(
        self,
        k: GpuKernel,
        staging: Staging,
        thread: Value,
        batch: Value,
        origin: Pointer | None = None,
        padding: Pointer | None = None,
    ) -> None:
        """`origin` takes the place of the source's operand, and `padding` that of zeros."""
        self._origin, self._padding = origin or k.operands[staging.source.name], padding
        self.k, self.staging, self.batch = k, staging, batch
        self._edge, self._depth = staging.place(thread)
        self._active = thread < staging.vectors if staging.vectors < staging.threads else True
        # As words, a vector stays whole, and nothing waits for its load in order to unpack it.
        words = staging.vector_bytes // _WORD_BYTES
        self._carried = Type("int32", words) if words else Type("int16")
        held = 0 if staging.asynchronous else staging.copies
        self._held = [k.variable(0, self._carried) for _ in range(held)]

    def fetch(self, tile: Pointer, edge: Index, depth: Index) -> None:
        """Start on the tile whose corner this is. `deposit` and awaiting the copies complete it."""
        k, staging, source = self.k, self.staging, self.staging.source
        last = source.edge - (1 if source.depth_contiguous else staging.lanes)
        first_edge, first_depth = self._edge + edge, self._depth + depth
        with k.when(self._active):
            for copy, (down, deep, destination) in enumerate(self._vectors(tile)):
                at_edge, at_depth = first_edge + down, first_depth + deep
                if source.edge % staging.tile.edge:
                    at_edge = k.minimum(at_edge, last)
                offset, inside = source.locate(self.batch, at_edge, at_depth)
                if source.depth % staging.tile.depth:
                    inside = every(inside, at_depth < source.depth)
                origin = self._origin + offset
                if self._padding and inside is not None:
                    origin, inside = k.select(inside, origin, self._padding), None
                if staging.asynchronous:
                    k.start_copy(destination, origin, staging.lanes, inside)
                else:
                    carried = origin.as_dtype(self._carried.dtype)
                    self._held[copy].set(k.load(carried, self._carried.lanes, inside))

    def deposit(self, tile: Pointer) -> None:
        """Store what `fetch` loaded into registers, if anything."""
        k = self.k
        if self._held:
            with k.when(self._active):
                for held, (_, _, destination) in zip(self._held, self._vectors(tile), strict=True):
                    vector = held.get()
                    if self.staging.rounds:
                        vector = rounded(k, k.bitcast(vector, "float32"), self.staging.tile.dtype)
                    k.store(destination.as_dtype(vector.type.dtype), vector)

    def copy(self, tile: Pointer, edge: Index, depth: Index) -> None:
        self.fetch(tile, edge, depth)
        self.deposit(tile)

    def _vectors(self, tile: Pointer) -> Iterator[tuple[int, int, Pointer]]:
        staging = self.staging
        first = tile + staging.tile.offset(self._edge, self._depth)
        for copy in range(staging.copies):
            down, deep = staging.place(copy * staging.threads)
            yield down, deep, first + staging.tile.offset(down, deep)
