"""The buffers that programs bind by their addresses. This needs nothing but NumPy."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tunecli.errors import UsageError
from tunecli.ops.task import Array


def element_dtype(element_type: Any) -> np.dtype[Any]:
    """From NumPy's type or ONNX's number."""
    if isinstance(element_type, int):
        from onnx import helper

        return helper.tensor_dtype_to_np_dtype(element_type)
    return np.dtype(element_type)


def array_at(name: str, address: Any, shape: Sequence[int] | None, element_type: Any) -> Array:
    if shape is None or element_type is None or min(shape, default=0) < 0:
        raise UsageError(f"binding {name!r} to a buffer needs its element_type and its shape")
    dtype, size = element_dtype(element_type), math.prod(shape)
    if not size:
        return np.empty(shape, dtype)
    if not address:
        raise UsageError(f"{name!r} is bound to a null pointer; give its buffer's address")
    memory = (ctypes.c_char * (size * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype, size).reshape(shape)
