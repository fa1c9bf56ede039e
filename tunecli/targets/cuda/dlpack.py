"""Arrays on a GPU, taken from and given to other libraries through DLPack, with no copy."""

import ctypes
import math
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from tunecli.ops.strided import dense_strides

_CUDA, _CUDA_MANAGED = 2, 13
_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """DLTensor, with which a capsule's DLManagedTensor begins."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """A dense array on a GPU, for `torch.from_dlpack`, `cupy.from_dlpack` or another run."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    ordinal: int
    owner: object = field(repr=False)
    """What keeps the memory from being freed."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self.ordinal

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: object = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A run has finished with its arrays when it returns, so no stream has to wait."""
        code = _TYPE_CODES.get(self.dtype.name.rstrip("0123456789"))
        if copy or dl_device not in (None, self.__dlpack_device__()) or code is None:
            raise BufferError(f"this {self.dtype} array can only be used in place, on its own GPU")
        # NumPy makes the capsule, and never reads the data. Its deleter is native, so a consumer
        # may call it from any thread, or while Python shuts down.
        layout = {"shape": self.shape, "typestr": f"<u{self.dtype.itemsize}", "version": 3}
        interface = layout | {"data": (self.address, False)}
        capsule = np.asarray(SimpleNamespace(__array_interface__=interface, of=self)).__dlpack__()
        tensor = _tensor(capsule)
        tensor.device_type, tensor.device_id, tensor.code = _CUDA, self.ordinal, code
        return capsule

    def __array__(self, *arguments: object, **options: object) -> Any:
        raise TypeError("the array is on a GPU; take it with from_dlpack of PyTorch or CuPy")


def is_on_a_gpu(value: object) -> bool:
    device = getattr(value, "__dlpack_device__", None)
    return device is not None and device()[0] in (_CUDA, _CUDA_MANAGED)


def borrowed(value: Any, ordinal: int, stream: int) -> DeviceArray:
    """Another library's array, once a stream has waited for its writers. Raises BufferError."""
    if (found := value.__dlpack_device__()[1]) != ordinal:
        raise BufferError(f"it is on GPU {found}, and the model on GPU {ordinal}; move it there")
    # A capsule that is never marked as used calls the deleter itself, when it is dropped.
    capsule = value.__dlpack__(stream=stream)
    tensor = _tensor(capsule)
    shape = tuple(tensor.shape[: tensor.ndim])
    if tensor.strides and 0 not in shape:
        axes = zip(shape, tensor.strides[: tensor.ndim], dense_strides(shape), strict=True)
        if any(size > 1 and stride != dense for size, stride, dense in axes):
            raise BufferError("it is not dense and row-major; make it contiguous")
    kind = next((name for name, code in _TYPE_CODES.items() if code == tensor.code), "unknown")
    try:
        dtype = np.dtype(kind if kind == "bool" else f"{kind}{tensor.bits}")
    except TypeError:
        raise BufferError(f"no model takes its DLPack type {tensor.code}; convert it") from None
    return DeviceArray(tensor.data + tensor.byte_offset, shape, dtype, ordinal, capsule)


def _tensor(capsule: object) -> _Tensor:
    return _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
