"""Reading an ONNX file, and saying what it is when it is not one."""

import codecs
import hashlib
import io
import math
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import TypeAlias

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import ModelProto, TensorProto

from tunecli.errors import ModelError, memory_for
from tunecli.files import refuse_lfs_pointer
from tunecli.graph.limits import MAX_FILE_BYTES, check_shape
from tunecli.graph.loading.wire import Span, split_weights
from tunecli.graph.semantics.protos import subgraphs
from tunecli.graph.semantics.tensors import TensorReader, dtype_name, external_tensors, location_of
from tunecli.ops.task import Array, numpy_type
from tunecli.targets.cpu.cores import usable_cores
from tunecli.targets.memory import aligned_zeros

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | ModelProto

_OTHER_FORMATS = (
    (0, b"PK\x03\x04", "a zip archive or a PyTorch checkpoint", "Unpack it or export it to ONNX."),
    (0, b"\x1f\x8b", "a gzip archive", "Unpack it first."),
    (0, b"\x89HDF", "an HDF5 file", "Export the model to ONNX."),
    (0, b"GGUF", "a GGUF file", "Export the model to ONNX."),
    (0, b"<", "a web page or XML", "Download the raw file, not the page that shows it."),
    (0, b"{", "JSON", "Name the .onnx file."),
    (4, b"TFL3", "a TensorFlow Lite model", "Convert it to ONNX."),
    (4, b"ORTM", "in ONNX Runtime's own format", "Use the .onnx file that it was made from."),
    (8, b'{"', "a safetensors file", "Export the model to ONNX."),
)
# The tag of `ir_version`, which every writer puts first.
_FIRST_BYTE = b"\x08"
_ALIGNMENT = 64
_MOST_READERS = 4


@dataclass(frozen=True)
class OpenedModel:
    proto: ModelProto
    """Its external data is left on disk, and the initializers in `weights` have no data."""
    path: Path | None
    weights: Mapping[str, Array] = field(default_factory=dict)


def open_model(source: ModelSource, *, weights: bool = True) -> OpenedModel:
    """Without `weights`, the large initializers are not read at all."""
    if isinstance(source, ModelProto):
        return OpenedModel(source, None)
    path = None if isinstance(source, bytes) else Path(source)
    name = path or Path("The model given as bytes")
    with io.BytesIO(source) if isinstance(source, bytes) else _opened(name) as file:
        try:
            data, spans = split_weights(file)
        except ValueError:
            file.seek(0)
            data, spans = file.read(), {}
        model = _parse(data, name)
        if not weights:
            return OpenedModel(model, path)
        with memory_for(f"read {name}"):
            pieces = _read_spans(file, list(spans.values()), name)
    return OpenedModel(model, path, _as_arrays(model, dict(zip(spans, pieces, strict=True))))


def model_hash(path: str | os.PathLike[str]) -> str:
    """The SHA-256 of the file, followed by the files that hold its external data."""
    path = Path(path)
    with _opened(path) as file:
        digest = hashlib.file_digest(file, hashlib.sha256)
    reader = TensorReader(path)
    for data_file in {reader.locate(tensor): None for tensor in _external_tensors(path)}:
        digest.update(reader.mapped(data_file).data)
    return digest.hexdigest()


def data_locations(path: Path) -> tuple[str, ...]:
    """The files that hold a model's external data, as it names them."""
    return tuple(dict.fromkeys(map(location_of, _external_tensors(path))))


def model_files(path: Path) -> Iterator[Path]:
    """The model's own file, and every place where its external data is looked for."""
    yield path
    with suppress(ModelError):  # Whatever imports it will say what is wrong.
        for location in data_locations(path):
            yield from (path.parent / location, path.resolve().parent / location)


def _external_tensors(path: Path) -> Iterable[TensorProto]:
    with _opened(path) as file, suppress(ValueError):
        # Parsing is needless if no tensor can have this key.
        if b"location" in (data := split_weights(file)[0]):
            return external_tensors(_parse(data, path))
    return ()


def _read_spans(file: io.BytesIO | io.BufferedReader, spans: list[Span], path: Path) -> list[Array]:
    """Each as aligned bytes. Touching new memory is most of the time, so threads share it."""
    starts = list(accumulate((span.size + -span.size % _ALIGNMENT for span in spans), initial=0))
    block = aligned_zeros(starts[-1])

    def read(start: int, span: Span) -> Array:
        piece = block[start : start + span.size]
        if isinstance(file, io.BytesIO):
            piece[:] = np.frombuffer(file.getvalue(), np.uint8, span.size, span.start)
        elif os.preadv(file.fileno(), [piece.data], span.start) < span.size:
            raise ModelError(f"{path} changed while it was being read. Try again.")
        piece.flags.writeable = False
        return piece

    with ThreadPoolExecutor(min(usable_cores(), _MOST_READERS)) as readers:
        return list(readers.map(read, starts, spans))


def _as_arrays(model: ModelProto, pieces: Mapping[int, Array]) -> dict[str, Array]:
    """The initializers that NumPy takes as they are. The others get their data back."""
    weights = {}
    for position, data in pieces.items():
        tensor = model.graph.initializer[position]
        dtype, shape = numpy_type(dtype_name(tensor.data_type)), tuple(tensor.dims)
        check_shape(shape, f"The tensor {tensor.name!r}")
        is_plain = dtype.kind in "biuf" and dtype.isbuiltin == 1 and not tensor.data_location
        if is_plain and math.prod(shape) * dtype.itemsize == data.size:
            weights[tensor.name] = data.view(dtype).reshape(shape)
        else:
            tensor.raw_data = data.tobytes()
    return weights


@contextmanager
def _opened(path: Path) -> Iterator[io.BufferedReader]:
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            raise ModelError(f"{path} is a folder. Name the .onnx file in it.")
        if not stat.S_ISREG(status.st_mode):
            raise ModelError(f"{path} is not a regular file. Save the model to one first.")
        if status.st_size > MAX_FILE_BYTES:
            raise ModelError(
                f"{path} is over 2 GB, which no ONNX file can be. If it holds a model's weights, "
                "name the .onnx file beside it; otherwise save the model with external data."
            )
        with path.open("rb") as file:
            yield file
    except FileNotFoundError:
        raise ModelError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}.") from error


def _parse(data: bytes, path: Path) -> ModelProto:
    refuse_lfs_pointer(data, path, ModelError)
    if not data:
        raise ModelError(f"{path} is empty. Export or download the model again.")
    try:
        model = ModelProto.FromString(data)
    except DecodeError:
        model = ModelProto()
    # The opsets follow the graph, so a file that was cut between the two still parses.
    if model.HasField("graph") and (model.opset_import or 0 < model.ir_version < 3):
        # Protobuf gives bytes for a string that is not UTF-8.
        if not all(isinstance(name, str) for name in _names(model)):
            raise ModelError(f"{path} is damaged: a name in it is not text. Export it again.")
        return model
    for offset, magic, kind, remedy in _OTHER_FORMATS:
        if data[:64].removeprefix(codecs.BOM_UTF8).startswith(magic, offset):
            raise ModelError(f"{path} is {kind}, not an ONNX model. {remedy}")
    if data.startswith(_FIRST_BYTE):
        raise ModelError(
            f"{path} is not a whole ONNX model: it is truncated, damaged or nested too deeply. "
            "Export or download it again."
        )
    raise ModelError(f"{path} is not an ONNX model. Name an .onnx file.")


def _names(model: ModelProto) -> Iterator[object]:
    graphs, nodes = [model.graph], [node for item in model.functions for node in item.node]
    while graphs or nodes:
        if graphs:
            graph = graphs.pop()
            nodes += graph.node
            yield from (item.name for item in (*graph.input, *graph.output))
            yield from (tensor.name for tensor in graph.initializer)
            for value in (*graph.input, *graph.output):
                yield from (axis.dim_param for axis in value.type.tensor_type.shape.dim)
        else:
            node = nodes.pop()
            graphs += subgraphs(node)
            yield from (node.name, node.op_type, node.domain, *node.input, *node.output)
