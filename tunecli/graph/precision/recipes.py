"""Rounded weights that are made only as they are packed, so that a model is never held twice."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunecli.ops.task import Array, Operand, Shape, numpy_type


class _Batch:
    """A layer's constants, which are worked out together. Only the small ones are kept."""

    def __init__(self, make: Callable[[], dict[str, Array]]) -> None:
        self._make = make
        self._arrays: dict[str, Array] = {}

    def take(self, name: str) -> Array:
        if name not in self._arrays:
            self._arrays = self._make()
        return self._arrays.pop(name) if name == "weight" else self._arrays[name]


@dataclass(frozen=True, eq=False)
class Recipe:
    """It stands for an array among a program's constants. `np.asarray` makes that."""

    batch: _Batch
    operand: Operand

    @property
    def shape(self) -> Shape:
        return self.operand.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_type(self.operand.dtype)

    @property
    def nbytes(self) -> int:
        return self.operand.nbytes

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.batch.take(self.operand.name), dtype)


def recipes(operands: Iterable[Operand], make: Callable[[], dict[str, Array]]) -> dict[str, Any]:
    """For each constant among the operands. `make` gives them all, by name."""
    batch = _Batch(make)
    return {operand.name: Recipe(batch, operand) for operand in operands if operand.constant}
