"""`OrtValue` and `IOBinding`, over NumPy's arrays."""

import ctypes
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tunecli.errors import InputError, UsageError
from tunecli.ops.task import Array
from tunecli.runtime.inputs import TensorInfo, unknown_name


class OrtValue:
    """A tensor in the host's memory. It shares the array that it was made from."""

    def __init__(self, array: Any) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> "OrtValue":
        _require_host(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(
        cls, data: Array, /, onnx_element_type: int
    ) -> "OrtValue":
        return cls(np.asarray(data, order="C").view(_dtype(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> "OrtValue":
        _require_host(device_type)
        return cls(np.zeros(shape, _dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> "OrtValue":
        return cls(np.from_dlpack(data))

    def numpy(self) -> Any:
        return self._array

    def update_inplace(self, data: "Array | OrtValue") -> None:
        new, old = np.asarray(data), self._array
        if (new.size, new.dtype) != (old.size, old.dtype):
            raise InputError(
                f"a value that is {old.dtype} {list(old.shape)} cannot be updated from {new.dtype} "
                f"{list(new.shape)}; make a new one"
            )
        np.copyto(old, new.reshape(old.shape))

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return TensorInfo("", None, self._array.dtype.name).type

    def element_type(self) -> int:
        from onnx import helper

        return helper.np_dtype_to_tensor_dtype(self._array.dtype)

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._array is not None

    def is_tensor(self) -> bool:
        return isinstance(self._array, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._array, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()


class IOBinding:
    """Inputs and outputs that stay attached to a session between runs."""

    def __init__(self, session: Any) -> None:
        inputs = (*session.get_inputs(), *session.get_overridable_initializers())
        self._input_names = [one.name for one in inputs]
        self._output_names = [one.name for one in session.get_outputs()]
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue | None] = {}
        """None where each run makes a new array."""
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[_known("input", name, self._input_names)] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue.numpy())

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        _require_host(device_type)
        self.bind_cpu_input(name, _array_at(name, buffer_ptr, shape, element_type))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _require_host(device_type)
        given = buffer_ptr is not None
        value = OrtValue(_array_at(name, buffer_ptr, shape, element_type)) if given else None
        self._outputs[_known("output", name, self._output_names)] = value

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[_known("output", name, self._output_names)] = ortvalue

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """A run has ended by the time it returns, so there is nothing to wait for."""

    synchronize_outputs = synchronize_inputs

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound."""
        values = {name: one or self._results.get(name) for name, one in self._outputs.items()}
        if missing := [name for name, value in values.items() if value is None]:
            raise UsageError(f"output {missing[0]!r} has no value yet; call run_with_iobinding")
        return list(filter(None, values.values()))

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [value.numpy().copy() for value in self.get_outputs()]

    def fill(self, run: Callable[..., list[Any]]) -> None:
        """`run` is called as `Model.run` is."""
        if not self._outputs:
            raise UsageError("no output is bound; call bind_output for each one that is wanted")
        given = {name: value for name, value in self._outputs.items() if value}
        # A state that is updated in place must be read whole before any of it is written.
        direct = {
            name: value.numpy()
            for name, value in given.items()
            if not any(np.may_share_memory(value.numpy(), one) for one in self._inputs.values())
        }
        results = run(list(self._outputs), self._inputs, outputs=direct)
        self._results = dict(zip(self._outputs, map(OrtValue, results), strict=True))
        for name in given.keys() - direct.keys():
            given[name].update_inplace(self._results[name])


def unwrapped(feed: Mapping[str, Any]) -> dict[str, Any]:
    return {name: one.numpy() if isinstance(one, OrtValue) else one for name, one in feed.items()}


def _known(role: str, name: str, names: Collection[str]) -> str:
    if name not in names:
        raise unknown_name(role, name, names)
    return name


def _require_host(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise UsageError(
            f"tunecli takes and gives values in the host's memory, not on {device_type!r}; "
            'use the device "cpu", from which a model on a GPU copies them'
        )


def _dtype(element_type: Any) -> np.dtype[Any]:
    """From NumPy's type or ONNX's number."""
    if isinstance(element_type, int):
        from onnx import helper

        return helper.tensor_dtype_to_np_dtype(element_type)
    return np.dtype(element_type)


def _array_at(name: str, address: Any, shape: Sequence[int] | None, element_type: Any) -> Array:
    if shape is None or element_type is None or min(shape, default=0) < 0:
        raise UsageError(f"binding {name!r} to a buffer needs its element_type and its shape")
    dtype, size = _dtype(element_type), math.prod(shape)
    if size and not address:
        raise UsageError(f"{name!r} is bound to a null pointer; give its buffer's address")
    memory = (ctypes.c_char * (size * dtype.itemsize)).from_address(address)
    return (
        np.frombuffer(memoryview(memory), dtype, size).reshape(shape)
        if size
        else np.empty(shape, dtype)
    )
