"""Cutting ranges into blocks and vectors, with their edges."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

from tunecli.ir.values import Index, Pointer, Value
from tunecli.schedules.indexing import ceil_div
from tunecli.sizes import Size, Symbolic, bounds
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

    total: Size
    parts: Size
    largest: int
    """Of an open range, the largest that a part can be."""

    @classmethod
    @lru_cache(maxsize=4096)
    def at_most(cls, total: Size, size: int) -> "Split":
        parts = ceil_div(total, size)
        if isinstance(total, Symbolic):
            return cls(total, parts, min(size, bounds(total)[1]))
        return cls(total, parts, ceil_div(total, parts) if parts else 0)

    @property
    def sizes(self) -> tuple[int, ...]:
        """Every size that a part can have, the largest first."""
        if not isinstance(self.total, Symbolic):
            return tuple(dict.fromkeys((self.largest, self.total // max(self.parts, 1))))
        least = max(bounds(self.total)[0], 1)
        # Of any number of parts, the smallest come when the range has just outgrown one fewer.
        fewest = ceil_div(least, self.largest)
        smallest = min(least // fewest, (fewest * self.largest + 1) // (fewest + 1))
        return tuple(range(self.largest, smallest - 1, -1))

    @property
    def _shares(self) -> tuple[Size, Size]:
        """The size of a shorter part, and how many parts are one longer."""
        return divmod(self.total, self.parts) if self.parts else (0, 0)

    def begin(self, k: CpuKernel, part: Index) -> Index:
        size, longer = self._shares
        if self.parts == 1:
            return part * self.total
        return part * size + k.minimum(part, longer) if longer else part * size

    def size(self, k: CpuKernel, part: Index) -> Index:
        size, longer = self._shares
        return k.select(k.compare("<", part, longer), size + 1, size) if longer else size

    @contextmanager
    def loop(self, k: CpuKernel, part: Index) -> Iterator[Value]:
        """A loop over the members of one part."""
        with k.loop(self.size(k, part)) as member:
            yield member + self.begin(k, part)


def unravel(index: Value, sizes: Sequence[Size]) -> list[Index]:
    """The row-major coordinates of an index that is below the product of the sizes."""
    k = index.builder
    rest = k.cast(index, "uint64")
    outermost = next((axis for axis, size in enumerate(sizes) if size not in (0, 1)), 0)
    coordinates: list[Index] = [0] * len(sizes)
    for axis in reversed(range(len(sizes))):
        if sizes[axis] not in (0, 1):
            coordinates[axis] = k.cast(rest if axis == outermost else rest % sizes[axis], "int64")
            rest = rest // sizes[axis]
    return coordinates


def within(k: CpuKernel, position: Index, size: Size) -> Value:
    """`0 <= position < size`, as one unsigned comparison."""
    return k.cast(k.unify(position)[0], "uint64") < size


def edge_mask(k: CpuKernel, count: Index) -> Value | None:
    """The mask for a vector of which `count` lanes exist. One known to be whole needs none."""
    whole = isinstance(count, int) and count >= k.target.lanes
    return None if whole else k.lane_mask(count, k.target.lanes)


def vector_steps(k: CpuKernel, count: Index) -> Iterator[tuple[Index, Value | None]]:
    """Emits a `for` body as a loop over whole vectors, and again for the masked rest."""
    lanes = k.target.lanes
    rest = count % lanes
    whole = count - rest
    if whole != 0:
        with k.loop(0, whole, lanes) as start:
            yield start, None
    if rest != 0:
        with k.when(isinstance(rest, int) or k.compare(">", rest, 0)):
            yield whole, edge_mask(k, rest)


def copy(k: CpuKernel, destination: Pointer, source: Pointer, count: Index) -> None:
    for start, mask in vector_steps(k, count):
        k.store(destination + start, k.load(source + start, k.target.lanes, mask), mask)


def fill(k: CpuKernel, destination: Pointer, count: Index, number: float = 0.0) -> None:
    for start, mask in vector_steps(k, count):
        k.store(destination + start, k.vector([number] * k.target.lanes, "float32"), mask)


def zeros(k: CpuKernel, count: Size) -> Pointer:
    """Zeros for this thread to read in place of padding."""
    scratch = k.thread_scratch(count)
    fill(k, scratch, count)
    return scratch


def fold_each(
    k: CpuKernel, vectors: list[Value], combine: Callable[[Value, Value], Value]
) -> Value:
    """Vectors become one, with a lane for each that combines its lanes.

    They are a power of two, from four up to the lanes.
    """
    lanes, count = vectors[0].type.lanes, len(vectors)
    # The first two steps stay within blocks of 128 bits, where a shuffle costs least.
    inside = [
        [block + side + lane for block in range(0, lanes, 4) for side in (0, lanes) for lane in two]
        for two in ((0, 2), (1, 3))
    ]
    across = [[lane for lane in range(2 * lanes) if lane // 4 % 2 == odd] for odd in (0, 1)]
    while len(vectors) > 1:
        evens, odds = inside if 4 * len(vectors) > count else across
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [combine(k.shuffle(a, b, evens), k.shuffle(a, b, odds)) for a, b in pairs]
    (folded,) = vectors
    while (half := folded.type.lanes // 2) >= count:
        folded = combine(*(k.shuffle(folded, folded, picks[:half]) for picks in across))
    return folded


class Remembered:
    """Lets a thread skip preparing the block that its last item left in its scratch."""

    def __init__(self, k: CpuKernel) -> None:
        self._k, self._last = k, k.variable(-1)

    @contextmanager
    def unless_holding(self, block: Index) -> Iterator[None]:
        with self._k.when(self._last.get().ne(block)):
            self._last.set(block)
            yield
