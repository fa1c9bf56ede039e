"""Places a program's temporaries in one arena, by liveness."""

import bisect
import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

from tunecli.artifact.plan import aligned

_REMEMBERED_BLOCKS = 8
"""A block that was freed longer ago than this many has left the cache."""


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
