"""Holding a kernel's outputs to the float64 reference."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from tunecli.measure.buffers import POISON, GuardedBuffer
from tunecli.measure.device import WrongAnswerError
from tunecli.ops.formats import tolerances_of
from tunecli.ops.task import Array, Task, numpy_type

_ROUNDED_APART = 0.01
"""The share of rounded results that may lie so near a half that they go the other way."""
_FEW = 64
_CHUNK = 1 << 15
"""Elements compared at a time, so that the temporaries stay in the cache."""


def tolerance_for(task: Task) -> float:
    """That of the coarsest float among the operands. Widening one loses nothing."""
    inputs = () if task.widens else task.inputs
    return max(
        task.rounding_error,
        *(tolerances_of(operand.dtype).operand for operand in inputs),
        *(tolerances_of(operand.dtype).result for operand in task.outputs),
    )


class Expectation:
    """What one output must hold. Integers and bools must match exactly, unless `rounded`."""

    def __init__(
        self,
        name: str,
        reference: Array,
        dtype: str,
        tolerance: float,
        rounded: bool = False,
        *,
        flag: bool = False,
        near: Callable[[], Iterable[Array]] = tuple,
    ) -> None:
        """A `flag` starts as zero. `near` gives the references that rounding could lead to."""
        self._flag, self._near = flag, near
        self._name, self._rounded = name, rounded
        self._floating = numpy_type(dtype).kind == "f" or dtype == "bfloat16"
        self._limit = 0.0
        if not self._floating:
            self.values: Array = np.ravel(reference).astype(dtype)
            return
        with np.errstate(over="ignore"):
            stored = np.ravel(reference).astype(dtype)
            # Float32 is exact enough to judge float32 by, and half the memory to read.
            self.values = np.ravel(reference).astype(np.promote_types(dtype, "float32"))
        finite = np.isfinite(stored)
        self.values[~finite] = stored[~finite]
        largest = float(np.abs(self.values).max(initial=0.0, where=finite))
        # A few sums may all be small by chance, while the terms that cancelled were of unit size.
        if np.count_nonzero(self.values) < _FEW:
            largest = max(largest, 1.0)
        self._limit = tolerance * largest
        self._undefined = np.flatnonzero(np.isnan(self.values))

    def poison(self, output: GuardedBuffer) -> None:
        """Give every element a value that would not pass."""
        flat = output.array.reshape(-1)
        if self._floating:
            output.poison()
            flat[self._undefined] = 0
        else:
            flat[:] = 0 if self._flag else self._integer_poison()

    def require(self, output: GuardedBuffer, whole: bool = True) -> None:
        """Raise WrongAnswerError on a mismatch. Unless `whole`, untouched elements are excused."""
        flat = output.array.reshape(-1)
        with np.errstate(invalid="ignore", over="ignore"):
            if all(self._close(got, wanted) for got, wanted in self._chunks(flat)):
                return
            wrong, untouched = self._wrong(flat), self._untouched(flat)
            for reference in self._near() if wrong.any() else ():
                wrong &= ~self._wrong(np.ravel(reference).astype(flat.dtype))
        if not whole and not untouched.all():
            wrong &= ~untouched
        if wrong.any():
            raise WrongAnswerError(self._explain(output.array, wrong, untouched))

    def _integer_poison(self) -> Array:
        # Inverted, 127 would be 128 and 0 would be -1, which pass for rounding.
        return self.values ^ 64 if self._rounded else ~self.values

    def _chunks(self, flat: Array) -> Iterator[tuple[Array, Array]]:
        for start in range(0, flat.size, _CHUNK):
            yield flat[start : start + _CHUNK], self.values[start : start + _CHUNK]

    def _close(self, got: Array, wanted: Array) -> bool:
        if not self._floating:
            return np.array_equal(got.view(np.uint8), wanted.view(np.uint8))
        errors = got - wanted
        # A NaN makes both comparisons false.
        return bool(errors.max() <= self._limit and errors.min() >= -self._limit)

    def _wrong(self, flat: Array) -> Array:
        if self._rounded:
            gaps = np.abs(flat.astype(np.int64) - self.values)
            return gaps > (np.count_nonzero(gaps == 1) <= max(2, _ROUNDED_APART * gaps.size))
        if not self._floating:
            # As bytes, because NumPy takes any bool that is not 0 for a 1.
            bits = f"u{flat.itemsize}"
            return flat.view(bits) != self.values.view(bits)
        right = (np.abs(flat - self.values) <= self._limit) | (flat == self.values)
        right[self._undefined] = np.isnan(flat[self._undefined])
        return ~right

    def _untouched(self, flat: Array) -> Array:
        if not self._floating:
            return flat == self._integer_poison()
        untouched = (flat.view(np.uint16).reshape(flat.size, -1) == POISON).all(axis=1)
        untouched[self._undefined] = flat[self._undefined] == 0
        return untouched

    def _explain(self, output: Array, wrong: Array, untouched: Array) -> str:
        first = int(wrong.argmax())
        place = ", ".join(map(str, np.unravel_index(first, output.shape)))
        message = (
            f"{np.count_nonzero(wrong)} of {wrong.size} values of {self._name} are wrong: "
            f"{self._name}[{place}] is {output.flat[first]!s}, not {self.values[first]!s}"
        )
        if not self._floating:
            return message
        message += f" (tolerance {self._limit:.2g})"
        if untouched[first]:
            message += "; it was never written, or comes from memory that was not set first"
        return message
