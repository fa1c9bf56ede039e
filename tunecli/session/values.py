"""`OrtValue` and `IOBinding`, over NumPy's arrays."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from tunecli.artifact.plan import Plan
from tunecli.errors import InputError, UsageError
from tunecli.ops.task import Array
from tunecli.runtime.cache import is_in_store
from tunecli.runtime.inputs import TensorInfo, unknown_name
from tunecli.runtime.outputs import overlaps, unshared_inputs
from tunecli.session.pointers import array_at, element_dtype
from tunecli.targets.cuda.dlpack import DeviceArray


class OrtValue:
    """It shares the array that it was made from. Only a run's output can be on a GPU."""

    def __init__(self, array: Any) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> "OrtValue":
        _require_host(device_type)
        return cls(numpy_obj if is_in_store(numpy_obj) else np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(
        cls, data: Array, /, onnx_element_type: int
    ) -> "OrtValue":
        return cls(np.asarray(data, order="C").view(element_dtype(onnx_element_type)))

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
        return cls(np.zeros(shape, element_dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> "OrtValue":
        return cls(np.from_dlpack(data))

    def numpy(self) -> Any:
        if not isinstance(array := self._array, DeviceArray):
            return array
        from tunecli.targets.cuda.gpu import Gpu

        copy = np.empty(array.shape, array.dtype)
        with closing(Gpu(array.ordinal)) as gpu:
            gpu.download(copy, array.address)
            gpu.wait()
        return copy

    def update_inplace(self, data: "Array | OrtValue") -> None:
        new, old = np.asarray(data), self._dense()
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
        array = self._dense()
        return array.address if isinstance(array, DeviceArray) else array.ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def device_name(self) -> str:
        return "cuda" if isinstance(self._array, DeviceArray) else "cpu"

    def has_value(self) -> bool:
        return self._array is not None

    def is_tensor(self) -> bool:
        return isinstance(self._array, np.ndarray | DeviceArray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._array, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._dense().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def _dense(self) -> Any:
        """A decoder's present is a read-only view with gaps, until someone wants its memory."""
        if is_in_store(self._array):
            self._array = self._array.copy()
        return self._array


class IOBinding:
    """Inputs and outputs that stay attached to a session between runs."""

    def __init__(self, session: Any) -> None:
        inputs = (*session.get_inputs(), *session.get_overridable_initializers())
        self._input_names = dict.fromkeys(tensor.name for tensor in inputs)
        self._output_names = dict.fromkeys(tensor.name for tensor in session.get_outputs())
        self._plan: Plan = session._models[()].artifact.plan  # A subclass may use `model`.
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue | None] = {}
        """None where each run makes a new array."""
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[_known("input", name, self._input_names)] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue._array)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        array = _bound_array(name, device_type, device_id, element_type, shape, buffer_ptr)
        self.bind_cpu_input(name, array)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without a buffer, it is on a GPU only if an input is."""
        _is_gpu(device_type)
        place = device_type, device_id, element_type, shape, buffer_ptr
        value = None if buffer_ptr is None else OrtValue(_bound_array(name, *place))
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

    def get_outputs_as_ortvaluevector(self) -> list[OrtValue]:
        return self.get_outputs()

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [value.numpy().copy() for value in self.get_outputs()]

    def fill(self, run: Callable[..., list[Any]]) -> None:
        """`run` is called as `Model.run` is."""
        if not self._outputs:
            raise UsageError("no output is bound; call bind_output for each one that is wanted")
        given = {name: value for name, value in self._outputs.items() if value}
        direct = {name: value._dense() for name, value in given.items()}
        # A state that is updated in place must be read whole before any of it is written.
        for pair in overlaps(direct, unshared_inputs(self._plan, direct, self._inputs)):
            names = dict(pair)
            if "input" in names:
                direct.pop(names["output"], None)
        results = run(list(self._outputs), self._inputs, outputs=direct)
        self._results = dict(zip(self._outputs, map(OrtValue, results), strict=True))
        for name in given.keys() - direct.keys():
            given[name].update_inplace(self._results[name])


SessionIOBinding = IOBinding


def unwrapped(feed: Mapping[str, Any]) -> Mapping[str, Any]:
    for value in feed.values():
        if type(value) is OrtValue:
            return {
                name: one._array if type(one) is OrtValue else one for name, one in feed.items()
            }
    return feed


def _known(role: str, name: str, names: Collection[str]) -> str:
    if name not in names:
        raise unknown_name(role, name, names)
    return name


def _require_host(device_type: str) -> None:
    if _is_gpu(device_type):
        raise UsageError(
            'tunecli makes values only in the host\'s memory; use the device "cpu", or bind '
            "another library's array on the GPU by its pointer"
        )


def _is_gpu(device_type: str) -> bool:
    if device_type.lower() not in ("cpu", "cuda"):
        raise UsageError(f'tunecli takes values on "cpu" or "cuda", not on {device_type!r}')
    return device_type.lower() == "cuda"


def _bound_array(
    name: str, device_type: str, device_id: int, element_type: Any, shape: Any, address: Any
) -> Any:
    # Nothing reads it, so the view also serves to check a pointer into a GPU's memory.
    array = array_at(name, address, shape, element_type)
    if not _is_gpu(device_type):
        return array
    return DeviceArray(address or 0, array.shape, array.dtype, device_id, owner=None)
