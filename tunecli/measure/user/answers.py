"""Holding what a user's kernel wrote or returned to the right answer."""

import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from tunecli.measure.device import WrongAnswerError
from tunecli.ops.formats import tolerances_of
from tunecli.ops.task import Array, is_floating
from tunecli.ops.tensors import is_tensor, to_array

_CHUNK = 1 << 15
_SCALE_SAMPLES = 1 << 16


class Answer:
    """An element is right within `atol + rtol * abs(wanted)`, as in `numpy.isclose`.

    A user's values have any size. So by default `atol` follows the typical element, where a fixed
    one would pass anything among small values, and the largest would let an outlier excuse all.
    """

    def __init__(
        self,
        name: str,
        wanted: Array,
        rtol: float | None,
        atol: float | None,
        transposed: bool = False,
    ) -> None:
        self._name, self._transposed = name, transposed
        self._wanted = np.array(wanted, order="C")
        self._inexact = is_floating(self._wanted) or wanted.dtype.kind == "c"
        self._rtol, self._atol = 0.0, atol or 0.0
        if self._inexact:
            self._type = np.promote_types(wanted.dtype, np.float32)
            real = self._wanted.real.dtype
            # The answer may be rounded too, so two right results can be a whole step apart.
            usual = max(tolerances_of(real.name).result, 2 * float(ml_dtypes.finfo(real).eps))
            self._rtol = usual if rtol is None else rtol
            self._atol = self._rtol * _typical_size(wanted, self._type) if atol is None else atol

    @property
    def nbytes(self) -> int:
        return self._wanted.nbytes

    def share_right(self, got: Array) -> float:
        return 1 - sum(map(np.count_nonzero, self._wrong(got))) / max(got.size, 1)

    def require(self, got: Array) -> None:
        name, wanted = self._name, self._wanted
        if got.shape != wanted.shape:
            raise WrongAnswerError(f"{name} has the shape {got.shape}, not {wanted.shape}")
        if self.share_right(got := np.asarray(got, order="C")) == 1:
            return
        wrong = np.concatenate(list(self._wrong(got)))
        first = int(wrong.argmax())
        index = np.unravel_index(first, got.shape)[:: -1 if self._transposed else 1]
        element = f"{name}[{', '.join(map(str, index))}]" if index else name
        limits = f" (rtol {self._rtol:.2g}, atol {self._atol:.2g})" if self._inexact else ""
        raise WrongAnswerError(
            f"{np.count_nonzero(wrong)} of {wrong.size} values of {name} are wrong: "
            f"{element} is {got.flat[first]!s:.80}, not {wanted.flat[first]!s:.80}{limits}"
        )

    def _wrong(self, values: Array) -> Iterator[Array]:
        """A chunk at a time, so that the temporaries stay in the cache."""
        for start in range(0, values.size, _CHUNK):
            got, wanted = (
                side.reshape(-1)[start : start + _CHUNK] for side in (values, self._wanted)
            )
            if self._inexact:
                got, wanted = (side.astype(self._type, copy=False) for side in (got, wanted))
                with np.errstate(invalid="ignore", over="ignore"):
                    # Subtracted, an infinite limit gives NaN, and so excuses nothing.
                    right = np.abs(got - wanted) - self._rtol * np.abs(wanted) <= self._atol
                if not right.all():
                    right |= (got == wanted) | (np.isnan(got) & np.isnan(wanted))
                yield ~right
            elif self._atol >= 1 and wanted.dtype.kind in "iu":
                yield np.abs(got.astype(np.float64) - wanted) > self._atol
            else:
                yield got != wanted


def _typical_size(values: Array, dtype: np.dtype[Any]) -> float:
    """The median magnitude, leaving out zeros and what is only rounding noise beside the rest."""
    sizes = np.abs(values.astype(dtype, copy=False)).ravel()
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    sizes = sizes[:: sizes.size // _SCALE_SAMPLES + 1 | 1]
    if not sizes.size:
        return 0.0
    noise = 16 * np.finfo(dtype).eps * np.quantile(sizes, 0.999, method="lower")
    return float(np.median(sizes[sizes >= noise]))


def data_in(value: object, name: str) -> Iterator[tuple[str, Array]]:
    """The arrays, numbers and text within a Python value. Other objects cannot be compared."""
    if is_tensor(value):
        yield name, to_array(value)
    elif isinstance(value, bytes | bytearray):
        yield name, np.frombuffer(value, np.uint8)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from data_in(item, f"{name}[{key!r}]")
    elif isinstance(value, list | tuple):
        if all(isinstance(item, numbers.Number) for item in value):
            yield name, np.array(value)
        else:
            for place, item in enumerate(value):
                yield from data_in(item, f"{name}[{place}]")
    elif isinstance(value, set | frozenset):
        yield name, np.array(sorted(map(repr, value)))
    elif isinstance(value, numbers.Number | str) or hasattr(value, "__array__"):
        yield name, np.asarray(value)
