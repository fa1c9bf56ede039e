"""A model's tensors as NumPy arrays, whether they are embedded, sparse or in another file."""

import math
import mmap
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, helper
from onnx.numpy_helper import to_array

from tunecli.errors import ModelError, memory_for
from tunecli.files import refuse_lfs_pointer
from tunecli.graph.limits import check_memory, check_shape
from tunecli.graph.nodes import OPAQUE
from tunecli.ops.task import Array

_DTYPE_NAMES = {
    code: helper.tensor_dtype_to_np_dtype(code).name for code in helper.get_all_tensor_dtypes()
}
_ELEMENT_TYPES = {name: code for code, name in _DTYPE_NAMES.items()}


def dtype_name(element_type: int) -> str:
    """NumPy's name for one of ONNX's element types. Strings and unknown types are opaque."""
    return _DTYPE_NAMES.get(element_type, OPAQUE)


def element_type(dtype: str) -> int:
    return _ELEMENT_TYPES[dtype]


def stored(array: Array) -> Array:
    """The array with every broadcast axis cut to one element."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


def all_finite(array: Array) -> bool:
    """For floats. NumPy adds those of 16 bits slowly, so their bits are compared instead."""
    if array.itemsize != 2:
        return bool(np.isfinite(array.sum(dtype=np.float32)))
    infinity = int(np.array(np.inf, array.dtype).view(np.int16))
    positive, negative = (int(array.view(bits).max(initial=0)) for bits in (np.int16, np.uint16))
    return positive < infinity and negative < 0x8000 + infinity


def release(array: Array) -> None:
    """If it lies in a model's mapped file, let that leave memory until it is read again."""
    owner: Any = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if isinstance(owner, np.memmap) and owner.mode == "r" and isinstance(owner.base, mmap.mmap):
        owner.base.madvise(mmap.MADV_DONTNEED)


def external_tensors(model: ModelProto) -> Iterator[TensorProto]:
    bodies = (tensor for function in model.functions for tensor in node_tensors(function.node))
    tensors = (*_graph_tensors(model.graph), *bodies)
    return (tensor for tensor in tensors if tensor.data_location == TensorProto.EXTERNAL)


def location_of(tensor: TensorProto) -> str:
    return str({item.key: item.value for item in tensor.external_data}.get("location", ""))


def node_tensors(nodes: Iterable[NodeProto]) -> Iterator[TensorProto]:
    """The tensors in the nodes' attributes and subgraphs."""
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("sparse_tensor"):
            yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
        if attribute.HasField("g"):
            yield from _graph_tensors(attribute.g)


def _graph_tensors(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from node_tensors(graph.node)


def _allowed(model: Path) -> Iterator[Path]:
    """The folders in which a model's data may lie. A link to any other could leak a file.

    Hugging Face's cache links each file into `REPOSITORY/blobs/`, and large ones on from there into
    a `blobs/XX/` beside the repositories.
    """
    real = model.resolve()
    yield from (model.parent.resolve(), real.parent)
    if model.is_symlink():
        yield (model.parent / model.readlink()).parent.resolve()
        if "blobs" in real.parts[-3:-1]:
            yield real.parent.parent.parent / "blobs"


class TensorReader:
    """Reads the tensors of the model at a path, or of one that came from no file."""

    def __init__(self, model_path: Path | None) -> None:
        self._model_path = model_path
        self._files: dict[Path, Array] = {}

    def read(self, tensor: TensorProto | SparseTensorProto) -> Array:
        name = tensor.name if isinstance(tensor, TensorProto) else tensor.values.name
        check_shape(tuple(tensor.dims), f"The tensor {name!r}")
        try:
            if isinstance(tensor, SparseTensorProto):
                return self._dense(tensor)
            if tensor.data_location == TensorProto.EXTERNAL:
                return self._external(tensor)
            return to_array(tensor)
        except (ValueError, TypeError, KeyError, IndexError) as error:
            raise ModelError(
                f"The tensor {name!r} is damaged ({error}). Export or download the model again."
            ) from error

    def locate(self, tensor: TensorProto) -> Path:
        """The file that holds an external tensor."""
        location = location_of(tensor)
        if self._model_path is None:
            raise ModelError(
                f"The tensor {tensor.name!r} is in the external data file {location!r}. "
                "Pass the model's path, or load its external data first."
            )
        if not location or "\0" in location:
            raise ModelError(f"The tensor {tensor.name!r} is external, but names no data file.")
        homes = (self._model_path.parent.resolve(), self._model_path.resolve().parent)
        candidates = [Path(os.path.realpath(home / location)) for home in homes]
        path = next((path for path in candidates if os.path.exists(path)), candidates[0])
        leaves = os.path.isabs(location) or Path(os.path.normpath(location)).parts[:1] == ("..",)
        if leaves or not any(path.is_relative_to(home) for home in _allowed(self._model_path)):
            raise ModelError(
                f"The external data file {location!r} is outside the model's folder, so it is "
                "refused. Save the model with its data beside it."
            )
        if not os.path.isfile(path):
            raise ModelError(
                f"The external data file {self._model_path.parent / location} is missing. "
                f"It holds the weights of {self._model_path.name}; put it back beside the model."
            )
        return path

    def mapped(self, path: Path) -> Array:
        """A data file's bytes, which are read only as they are touched."""
        if path not in self._files:
            try:
                empty = path.stat().st_size == 0
                with memory_for(f"read {path}"):
                    data = np.zeros(0, np.uint8) if empty else np.memmap(path, np.uint8, "r")
            except OSError as error:
                raise ModelError(f"{path} cannot be read: {error.strerror}.") from error
            refuse_lfs_pointer(data[:64].tobytes(), path, ModelError)
            self._files[path] = np.asarray(data)
        return self._files[path]

    def _external(self, tensor: TensorProto) -> Array:
        path = self.locate(tensor)
        data = self.mapped(path)
        fields = {item.key: item.value for item in tensor.external_data}
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        whole = math.prod(tensor.dims) * dtype.itemsize
        native = dtype.isbuiltin == 1 or dtype.name == "bfloat16"
        offset = int(fields.get("offset", 0))
        length = int(fields.get("length", whole if native else len(data) - offset))
        if offset < 0 or length < 0 or offset + length > len(data):
            raise ModelError(
                f"The external data file {path} is truncated: the tensor {tensor.name!r} lies "
                "outside it. Export or download it again."
            )
        piece = data[offset : offset + length]
        if native:
            return np.require(piece.view(dtype).reshape(tuple(tensor.dims)), requirements="A")
        # Types narrower than a byte have to be unpacked.
        packed = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=piece.tobytes())
        return to_array(packed)

    def _dense(self, sparse: SparseTensorProto) -> Array:
        values, indices = self.read(sparse.values), self.read(sparse.indices)
        size = math.prod(sparse.dims)
        check_memory(size * values.itemsize, f"The sparse tensor {sparse.values.name!r}")
        if indices.ndim == 2:
            indices = np.asarray(np.ravel_multi_index(tuple(indices.T), tuple(sparse.dims)))
        if (indices < 0).any():
            raise IndexError("an index is negative")
        dense = np.zeros(size, values.dtype)
        dense[indices] = values
        return dense.reshape(tuple(sparse.dims))
