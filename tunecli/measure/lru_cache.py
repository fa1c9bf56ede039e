"""A cache that is bounded by the size of what it holds."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item")


class LruCache(Generic[Item]):
    """Drops the least recently used items first. The newest stays, however large it is."""

    def __init__(self, capacity: int) -> None:
        self.size = 0
        self._capacity = capacity
        self._items: OrderedDict[Hashable, tuple[Item, int]] = OrderedDict()

    def get(self, key: Hashable) -> Item | None:
        if key not in self._items:
            return None
        self._items.move_to_end(key)
        return self._items[key][0]

    def put(self, key: Hashable, item: Item, size: int = 1) -> None:
        self.discard(key)
        self._items[key] = item, size
        self.size += size
        while self.size > self._capacity and len(self._items) > 1:
            self.discard(next(iter(self._items)))

    def discard(self, key: Hashable) -> None:
        if key in self._items:
            self.size -= self._items.pop(key)[1]

    def clear(self) -> None:
        self._items.clear()
        self.size = 0
