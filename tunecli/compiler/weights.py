"""Packs constants into one block, in the order in which they are asked for."""

from collections import defaultdict
from collections.abc import Hashable, Mapping

import numpy as np

from tunecli.artifact.plan import Section, aligned
from tunecli.graph.precision.recipes import Recipe
from tunecli.graph.semantics.tensors import release
from tunecli.ops.task import Array, Shape
from tunecli.schedules.template import Packer
from tunecli.targets.memory import aligned_zeros


class WeightPacker:
    """Kernels prefetch past their own weights, so ask in the order of execution."""

    def __init__(self, constants: Mapping[str, Array]) -> None:
        self._constants = {
            name: array if isinstance(array, Recipe) else np.asarray(array)
            for name, array in constants.items()
        }
        self._placed: dict[Hashable, list[tuple[Packer | None, str]]] = defaultdict(list)
        self.sections: dict[str, Section] = {}
        self._size = 0
        # Room for padding and Winograd's larger weights. What stays untouched is never resident.
        distinct = {_identity(array): aligned(array.nbytes) for array in self._constants.values()}
        self._block = aligned_zeros(2 * sum(distinct.values()))

    @property
    def packed(self) -> Array:
        return self._block[: self._size]

    def place(self, name: str, packer: Packer | None = None, shape: Shape | None = None) -> str:
        """The section with a constant, as it is, or given a shape and rearranged by a packer."""
        array = self._constants[name]
        packings = self._placed[_identity(array), shape]
        for known, section in packings:
            if known == packer:
                return section
        section = str(len(self.sections))
        made = np.asarray(array)
        self.sections[section] = self._append(packer(made.reshape(shape)) if packer else made)
        release(made)
        packings.append((packer, section))
        return section

    def _append(self, array: Array) -> Section:
        offset, end = self._size, self._size + aligned(array.nbytes)
        if end > len(self._block):
            larger = aligned_zeros(2 * end)
            larger[:offset] = self.packed
            self._block = larger
        place = self._block[offset : offset + array.nbytes].view(array.dtype)
        np.copyto(place.reshape(array.shape), array)
        self._size = end
        return Section(offset, end - offset)


def _identity(array: Array | Recipe) -> Hashable:
    """Equal for equal views of the same memory, as when layers share a weight."""
    if isinstance(array, Recipe):
        return array
    return array.ctypes.data, array.shape, array.strides, array.dtype
