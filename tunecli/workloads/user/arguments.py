"""A user's arguments and expected values, as their descriptions and their bytes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np

from tunecli.errors import UsageError
from tunecli.ops.task import Array, is_floating
from tunecli.ops.tensors import is_tensor, to_array
from tunecli.ops.user_kernel import Argument
from tunecli.schedules.user.c_build import C_TYPES


@dataclass
class PackedArguments:
    """`compiled` is for C and CUDA, which take only arrays and numbers."""

    compiled: bool
    described: list[Argument] = field(default_factory=list)
    members: dict[str, bytes | memoryview] = field(default_factory=dict)
    """As an archive names them."""
    objects: dict[int, object] = field(default_factory=dict)
    """A function's other arguments, by place."""
    _places: dict[int, tuple[int, object]] = field(default_factory=dict)

    def add(self, name: str, value: Any, **traits: Any) -> None:
        """`traits` are fields of the `Argument`."""
        place = len(self.described)
        if id(value) in self._places:
            first = self._places[id(value)][0]
            self.described.append(
                replace(self.described[first], name=name, same_as=first, **traits)
            )
            return
        device = _device(name, value)
        array = to_array(value) if device else value
        if device or (type(array) in (np.ndarray, np.memmap) and _is_numeric(array)):
            self._places[id(value)] = place, value
            argument = replace(self._array(name, array), device=device)
        elif self.compiled:
            array = _scalar(name, value)
            argument = Argument(name, "scalar", array.dtype.name)
        else:
            self.objects[place] = value
            argument = Argument(name, "object")
        self.described.append(replace(argument, **traits))
        if argument.kind != "object":
            self.members[f"arguments/{place}"] = _stored(array, argument)

    def mark_scratch(self, places: Sequence[int]) -> None:
        if not isinstance(places, list | tuple) or not all(
            isinstance(place, Integral) and 0 <= int(place) < len(self.described)
            for place in places
        ):
            raise UsageError(f"scratch is {places!r}; list places of arguments, counted from 0")
        for place in map(self._owner, places):
            self.described[place] = replace(self.described[place], scratch=True)

    def expect(self, place: int, value: Any) -> None:
        argument = self.described[place := self._owner(place)]
        if argument.kind != "array":
            raise UsageError(f"{argument.name} is no array, so its expected value must be None")
        try:
            wanted = to_array(value) if is_tensor(value) else np.asarray(value)
        except ValueError as error:
            raise UsageError(
                f"the expected values of {argument.name} are ragged; give an array of its shape"
            ) from error
        size = int(np.prod(argument.shape))
        # Of two shapes with several axes, one is more likely transposed than flattened.
        reshaped = wanted.size == size and min(wanted.ndim, len(argument.shape)) <= 1
        if not _is_numeric(wanted) or not (wanted.shape in (argument.shape, ()) or reshaped):
            raise UsageError(
                f"{argument.name} has the shape {argument.shape}, and its expected values are "
                f"{wanted.dtype} of the shape {wanted.shape}; give numbers of the same shape"
            )
        wanted = wanted.reshape(argument.shape) if reshaped else wanted
        self.members[f"expected/{place}"] = _stored(
            np.broadcast_to(wanted, argument.shape), argument
        )

    def _owner(self, place: int) -> int:
        same_as = self.described[place].same_as
        return place if same_as is None else same_as

    def _array(self, name: str, array: Array) -> Argument:
        if self.compiled and not (array.flags.c_contiguous or array.flags.f_contiguous):
            raise UsageError(
                f"{name} has gaps between its elements, of which a pointer says nothing; "
                "pass a copy from np.ascontiguousarray"
            )
        column_major = array.flags.f_contiguous and not array.flags.c_contiguous
        return Argument(name, "array", array.dtype.name, array.shape, column_major=column_major)


def _device(name: str, value: Any) -> str:
    device = value.device.type if is_tensor(value) else ""
    if device not in ("", "cpu", "cuda") or (
        not device and hasattr(type(value), "__cuda_array_interface__")
    ):
        raise UsageError(
            f"{name} cannot be copied and restored where it lies; pass a NumPy array, or a "
            "PyTorch tensor on the CPU or on a CUDA GPU"
        )
    return device


def _is_numeric(array: Array) -> bool:
    return array.dtype.kind in "biufc" or is_floating(array)


def _scalar(name: str, value: Any) -> Array:
    if isinstance(value, int | float | complex | np.generic):
        scalar = np.asarray(value)
        if scalar.dtype.name in C_TYPES:
            return scalar
    kind = f"{value.dtype} array" if isinstance(value, np.ndarray) else type(value).__name__
    raise UsageError(
        f"{name} is a {kind}; a kernel takes NumPy arrays of numbers, and numbers such as "
        "np.int32(n). View an array of structs as np.uint8"
    )


def _stored(array: Array, argument: Argument) -> memoryview:
    dense = np.ascontiguousarray(array.T if argument.column_major else array, argument.dtype)
    return dense.reshape(-1).view(np.uint8).data
