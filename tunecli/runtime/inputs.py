"""A model's inputs and outputs: how they are described and checked."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunecli.artifact.plan import OPAQUE, HostBuffer, numpy_type
from tunecli.errors import InputError
from tunecli.ops.task import Array
from tunecli.suggestions import suggestion

_ONNX_NAMES = {"float32": "float", "float64": "double", OPAQUE: "string"}


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output, with the attributes of onnxruntime's `NodeArg`."""

    name: str
    shape: list[int] | None
    """None for an output whose shape depends on the data."""
    dtype: str
    """NumPy's name."""

    @classmethod
    def of(cls, name: str, buffer: HostBuffer) -> "TensorInfo":
        return cls(name, None if buffer.shape is None else list(buffer.shape), buffer.dtype)

    @property
    def type(self) -> str:
        """As ONNX spells it: `tensor(float)`."""
        return f"tensor({_ONNX_NAMES.get(self.dtype, self.dtype.replace('_', ''))})"


def conform(name: str, value: Any, buffer: HostBuffer) -> Any:
    """An input as a dense array that a kernel can read. Only its layout is ever converted."""
    if buffer.dtype == OPAQUE:
        return value
    dtype = numpy_type(buffer.dtype)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"input {name!r} is not an array ({error}); pass a NumPy array") from error
    # Python's own numbers have no dtype to hold the caller to.
    if isinstance(value, list | tuple | int | float) and not isinstance(value, np.generic):
        array = _from_python(array, dtype)
    if array.dtype.newbyteorder("=") != dtype:
        raise InputError(
            f"input {name!r} has dtype {array.dtype} but the model takes {buffer.dtype}; "
            f"convert it with .astype({buffer.dtype!r})"
        )
    if buffer.shape is not None and array.shape != buffer.shape:
        raise InputError(
            f"input {name!r} has shape {list(array.shape)} but the model was compiled for "
            f"{list(buffer.shape)}; reshape it, or compile again with --input-shapes"
        )
    return np.require(array, dtype, ["C_CONTIGUOUS", "ALIGNED"])


def _from_python(array: Array, dtype: np.dtype[Any]) -> Array:
    """Numbers in the model's dtype, unless that would change an integer or a truth value."""
    if array.dtype.kind not in "biuf" or (array.dtype.kind == "f" and dtype.kind in "biu"):
        return array if array.size else array.astype(dtype)
    converted = array.astype(dtype)
    return converted if dtype.kind not in "biu" or np.array_equal(converted, array) else array


def wrong_inputs(given: Iterable[object], expected: tuple[str, ...]) -> InputError:
    names = list(given)
    for name in names:
        if name not in expected:
            return unknown_name("input", name, expected)
    missing = ", ".join(repr(name) for name in expected if name not in names)
    return InputError(f"no array was given for {missing}; {_listing('input', expected)}")


def unknown_name(role: str, name: object, expected: Iterable[str]) -> InputError:
    hint = suggestion(str(name), list(expected), " (did you mean {!r}?)")
    return InputError(f"the model has no {role} {name!r}{hint}; {_listing(role, expected)}")


def _listing(role: str, names: Iterable[str]) -> str:
    return f"its {role}s are {', '.join(map(repr, names)) or 'none'}"
