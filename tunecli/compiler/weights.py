"""Packs constants into one block, in the order in which they are asked for."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import numpy as np

from tunecli.artifact.plan import Section, aligned
from tunecli.graph.precision.recipes import Recipe
from tunecli.graph.semantics.tensors import release
from tunecli.ops.task import Array, Shape
from tunecli.schedules.template import Packer
from tunecli.targets.cpu.cores import usable_cores
from tunecli.targets.memory import aligned_zeros

Result = TypeVar("Result")

_WORTH_A_THREAD = 1 << 17
_MOST_THREADS = 4
_AHEAD = 6
"""Weights that may be in memory at once while they are packed, and as many while being copied."""


class WeightPacker:
    """Kernels prefetch past their own weights, so ask in the order of execution."""

    def __init__(self, constants: Mapping[str, Array]) -> None:
        self._constants = {
            name: array if isinstance(array, Recipe) else np.asarray(array)
            for name, array in constants.items()
        }
        self._placed: dict[Hashable, list[tuple[Packer | None, str]]] = defaultdict(list)
        self._sections: dict[str, Section] = {}
        self._threads: ThreadPoolExecutor | None = None
        self._packing: deque[tuple[Array, Future[Array]]] = deque()
        self._copying: deque[Future[None]] = deque()
        self._size = 0
        # Room for padding and Winograd's larger weights. What stays untouched is never resident.
        room = {
            _identity(array): aligned(array.nbytes) * (5 if len(array.shape) == 4 else 2)
            for array in self._constants.values()
        }
        self._block = aligned_zeros(sum(room.values()))

    @property
    def packed(self) -> Array:
        self._finish()
        return self._block[: self._size]

    @property
    def sections(self) -> Mapping[str, Section]:
        self._finish()
        return self._sections

    def place(self, name: str, packer: Packer | None = None, shape: Shape | None = None) -> str:
        """The section with a constant, as it is, or given a shape and rearranged by a packer."""
        array = self._constants[name]
        packings = self._placed[_identity(array), shape]
        for known, section in packings:
            if known == packer:
                return section
        section = str(len(self._sections) + len(self._packing))
        packings.append((packer, section))
        # A recipe is made here, since a layer's recipes share their work.
        made = np.asarray(array)
        self._packing.append((made, self._in_turn(made, partial(_packed, made, packer, shape))))
        while len(self._packing) > _AHEAD:
            self._append_next()
        return section

    def _in_turn(self, array: Array, work: Callable[[], Result]) -> Future[Result]:
        """NumPy lets other threads run, and most of this time goes to touching new memory."""
        if array.nbytes < _WORTH_A_THREAD:
            done: Future[Result] = Future()
            done.set_result(work())
            return done
        self._threads = self._threads or ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS))
        return self._threads.submit(work)

    def _append_next(self) -> None:
        source, packing = self._packing.popleft()
        array = packing.result()
        offset, end = self._size, self._size + aligned(array.nbytes)
        self._await_copies(_AHEAD if end <= len(self._block) else 0)
        if end > len(self._block):
            larger = aligned_zeros(2 * end)
            larger[:offset] = self._block[:offset]
            self._block = larger
        place = self._block[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)
        self._copying.append(self._in_turn(array, partial(_copy, place, array, source)))
        self._sections[str(len(self._sections))] = Section(offset, end - offset)
        self._size = end

    def _await_copies(self, left: int) -> None:
        while len(self._copying) > left:
            self._copying.popleft().result()

    def _finish(self) -> None:
        while self._packing:
            self._append_next()
        self._await_copies(0)
        if self._threads:
            self._threads.shutdown()
        self._threads = None


def _packed(array: Array, packer: Packer | None, shape: Shape | None) -> Array:
    return packer(array.reshape(shape)) if packer else array


def _copy(place: Array, packed: Array, source: Array) -> None:
    np.copyto(place, packed)
    release(source)


def _identity(array: Array | Recipe) -> Hashable:
    """Equal for equal views of the same memory, as when layers share a weight."""
    if isinstance(array, Recipe):
        return array
    return array.ctypes.data, array.shape, array.strides, array.dtype
