"""Places a program's temporaries in arenas, by liveness."""

import bisect
import math
from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence

from tunecli.artifact.plan import Arena, Block, aligned
from tunecli.graph.program import IfStep, LoopStep, Slot, Step
from tunecli.sizes import Size, substitute, symbols_in

_REMEMBERED_BLOCKS = 8
"""A block that was freed longer ago than this many has left the cache."""
_LEAST_PLANNED_SIZE = 64
"""Below this, alignment would hide how open buffers compare when they are large."""


def buffer_uses(steps: Sequence[Step], results: Sequence[str] = ()) -> list[list[str]]:
    """The buffers that each step touches, with nested steps in line, and then the results.

    A buffer whose data enters a loop, leaves it or goes round it is also named at both its ends.
    """
    uses: list[list[str]] = []
    loops: list[tuple[int, int]] = []
    read_first: dict[str, bool] = {}

    def touch(reads: Sequence[str] = (), writes: Sequence[str] = ()) -> None:
        uses.append([*reads, *writes])
        for name in uses[-1]:
            read_first.setdefault(name, name in reads)

    def walk(steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, IfStep):
                touch([step.condition.buffer] if isinstance(step.condition, Slot) else [])
                walk(step.inner)
            elif isinstance(step, LoopStep):
                start = len(uses)
                touch([step.condition.buffer] if step.condition else [])
                walk(step.body)
                loops.append((start, len(uses)))
                touch()
            else:
                touch(step.reads, step.writes)

    walk(steps)
    touch(results)
    for start, end in loops:
        outside = {name for names in (*uses[:start], *uses[end:]) for name in names}
        inside = dict.fromkeys(name for names in uses[start:end] for name in names)
        kept = [name for name in inside if name in outside or read_first[name]]
        uses[start] += kept
        uses[end] += kept
    return uses


def plan_open_arenas(
    sizes: Mapping[str, Size], steps: Sequence[Sequence[str]], given: Collection[str]
) -> list[Arena]:
    """One arena for each set of symbols, beyond the `given` ones, that buffers' sizes hold."""
    facts = {}
    for size in set(sizes.values()):
        symbols = symbols_in(size)
        planned = {
            one.name: min(max(one.typical, _LEAST_PLANNED_SIZE), one.most) for one in symbols
        }
        facts[size] = frozenset(planned.keys() - given), substitute(size, planned)
    groups: dict[frozenset[str], dict[str, int]] = defaultdict(dict)
    for name in dict.fromkeys(name for step in steps for name in step if name in sizes):
        later, nbytes = facts[sizes[name]]
        groups[later][name] = nbytes
    return [_stacked(plan_arena(group, steps)[0], sizes, steps) for group in groups.values()]


def _stacked(
    offsets: Mapping[str, int], sizes: Mapping[str, Size], steps: Sequence[Sequence[str]]
) -> Arena:
    """Blocks that live together keep, at all sizes, the order that they have at these offsets."""
    names = sorted(offsets, key=offsets.__getitem__)
    positions = {name: at for at, name in enumerate(names)}
    last_use = {name: index for index, step in enumerate(steps) for name in step}
    below: list[set[int]] = [set() for _ in names]
    live: set[int] = set()
    for index, step in enumerate(steps):
        for at in {positions[name] for name in step if name in positions} - live:
            for other in live:
                below[max(at, other)].add(min(at, other))
            live.add(at)
        live -= {positions.get(name) for name in step if last_use[name] == index}
    blocks = []
    beneath: list[int] = []
    for name, lower in zip(names, below, strict=True):
        # A bit for each block that lies lower. One that is under another need not be named.
        bits, above = 0, []
        for at in sorted(lower, reverse=True):
            if not bits >> at & 1:
                above.append(at)
                bits |= beneath[at] | 1 << at
        beneath.append(bits)
        blocks.append(Block(name, sizes[name], tuple(above)))
    return Arena(tuple(blocks))


def plan_arena(
    sizes: Mapping[str, int], steps: Sequence[Sequence[str]]
) -> tuple[dict[str, int], int]:
    """Each buffer's offset, and the arena's size.

    `steps` names the buffers that each step touches. A buffer lives from the first step that names
    it to the last. Names without a size are not the arena's concern.
    """
    last_use = {name: index for index, step in enumerate(steps) for name in step if name in sizes}
    expiring = defaultdict(list)
    for name, index in last_use.items():
        expiring[index].append(name)
    arena = _Arena()
    offsets: dict[str, int] = {}
    for index, step in enumerate(steps):
        for name in step:
            if name in sizes and name not in offsets:
                offsets[name] = arena.allocate(aligned(max(sizes[name], 1)))
        # The oldest goes first, so that the one written last counts as the warmest.
        for name in expiring[index]:
            arena.free(offsets[name])
    return offsets, arena.size


class _Arena:
    def __init__(self) -> None:
        self.size = 0
        self._live: list[tuple[int, int]] = []
        self._freed: deque[int] = deque(maxlen=_REMEMBERED_BLOCKS)

    def allocate(self, size: int) -> int:
        offset = self._warm_place(size)
        if offset is None:
            offset = self._lowest_place(size)
        bisect.insort(self._live, (offset, offset + size))
        self.size = max(self.size, offset + size)
        return offset

    def free(self, offset: int) -> None:
        del self._live[bisect.bisect_left(self._live, (offset,))]
        self._freed.appendleft(offset)

    def _warm_place(self, size: int) -> int | None:
        """A place over the most recently freed block that has room, whose lines are in cache."""
        for offset in self._freed:
            index = bisect.bisect_right(self._live, (offset, math.inf))
            start = self._live[index - 1][1] if index else 0
            end = self._live[index][0] if index < len(self._live) else self.size
            if offset < end and end - start >= size:
                return max(start, min(offset, end - size))
        return None

    def _lowest_place(self, size: int) -> int:
        start = 0
        for block_start, block_end in self._live:
            if block_start - start >= size:
                break
            start = block_end
        return start
