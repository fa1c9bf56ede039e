"""Cutting ranges into blocks and vectors, with their edges."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tunecli.ir.values import Index, Pointer, Value
from tunecli.schedules.indexing import ceil_div
from tunecli.targets.cpu.kernel import CpuKernel


def doublings(limit: int, start: int = 1) -> tuple[int, ...]:
    """`start`, twice that and so on, up to the first that reaches the limit."""
    sizes = [start]
    while sizes[-1] < limit:
        sizes.append(2 * sizes[-1])
    return tuple(sizes)


@dataclass(frozen=True)
class Split:
    """A range in parts whose sizes differ by at most one, so no edge is much less efficient."""

    total: int
    parts: int

    @classmethod
    def at_most(cls, total: int, size: int) -> "Split":
        return cls(total, ceil_div(total, size))

    @property
    def largest(self) -> int:
        return ceil_div(self.total, self.parts)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys((self.largest, self.total // self.parts)))

    def begin(self, k: CpuKernel, part: Index) -> Index:
        size, longer = divmod(self.total, self.parts)
        if self.parts == 1:
            return part * self.total
        return part * size + k.minimum(part, longer) if longer else part * size

    def size(self, k: CpuKernel, part: Index) -> Index:
        size, longer = divmod(self.total, self.parts)
        return k.select(k.compare("<", part, longer), size + 1, size) if longer else size

    @contextmanager
    def loop(self, k: CpuKernel, part: Index) -> Iterator[Value]:
        """A loop over the members of one part."""
        with k.loop(self.size(k, part)) as member:
            yield member + self.begin(k, part)


def unravel(index: Value, sizes: Sequence[int]) -> list[Index]:
    """The row-major coordinates of an index that is below the product of the sizes."""
    k = index.builder
    rest = k.cast(index, "uint64")
    outermost = next((axis for axis, size in enumerate(sizes) if size > 1), 0)
    coordinates: list[Index] = [0] * len(sizes)
    for axis in reversed(range(len(sizes))):
        if sizes[axis] > 1:
            coordinates[axis] = k.cast(rest if axis == outermost else rest % sizes[axis], "int64")
            rest = rest // sizes[axis]
    return coordinates


def within(k: CpuKernel, position: Index, size: int) -> Value:
    """`0 <= position < size`, as one unsigned comparison."""
    return k.cast(k.unify(position)[0], "uint64") < size


def edge_mask(k: CpuKernel, count: int) -> Value | None:
    """The mask for a vector of which `count` lanes exist. A whole vector needs none."""
    return k.lane_mask(count, k.target.lanes) if count < k.target.lanes else None


def vector_steps(k: CpuKernel, count: int) -> Iterator[tuple[Index, Value | None]]:
    """Emits a `for` body as a loop over whole vectors, and again for the masked rest."""
    lanes = k.target.lanes
    whole = count - count % lanes
    if whole:
        with k.loop(0, whole, lanes) as start:
            yield start, None
    if whole < count:
        yield whole, edge_mask(k, count - whole)


def copy(k: CpuKernel, destination: Pointer, source: Pointer, count: int) -> None:
    for start, mask in vector_steps(k, count):
        k.store(destination + start, k.load(source + start, k.target.lanes, mask), mask)


def fill(k: CpuKernel, destination: Pointer, count: int, number: float = 0.0) -> None:
    for start, mask in vector_steps(k, count):
        k.store(destination + start, k.vector([number] * k.target.lanes, "float32"), mask)


def zeros(k: CpuKernel, count: int) -> Pointer:
    """Zeros for this thread to read in place of padding."""
    scratch = k.thread_scratch(count)
    fill(k, scratch, count)
    return scratch


class Remembered:
    """Lets a thread skip preparing the block that its last item left in its scratch."""

    def __init__(self, k: CpuKernel) -> None:
        self._k, self._last = k, k.variable(-1)

    @contextmanager
    def unless_holding(self, block: Index) -> Iterator[None]:
        with self._k.when(self._last.get().ne(block)):
            self._last.set(block)
            yield
