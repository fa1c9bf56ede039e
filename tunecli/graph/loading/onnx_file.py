"""Reading an ONNX file, and saying what it is when it is not one."""

import codecs
import hashlib
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import ModelProto, TensorProto

from tunecli.errors import ModelError
from tunecli.files import refuse_lfs_pointer
from tunecli.graph.limits import MAX_FILE_BYTES
from tunecli.graph.semantics.protos import subgraphs
from tunecli.graph.semantics.tensors import TensorReader, external_tensors, location_of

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


def open_model(source: ModelSource) -> tuple[ModelProto, Path | None]:
    """A model, and the file that it is in, if any."""
    if isinstance(source, ModelProto):
        return source, None
    if isinstance(source, bytes):
        return _parse(source, Path("The model given as bytes")), None
    return read_model(Path(source)), Path(source)


def read_model(path: Path) -> ModelProto:
    """The model in a file. Its external data is left on disk."""
    return _parse(_read_bytes(path), path)


def model_hash(path: str | os.PathLike[str]) -> str:
    """The SHA-256 of the file, followed by the files that hold its external data."""
    path = Path(path)
    data = _read_bytes(path)
    digest = hashlib.sha256(data)
    reader = TensorReader(path)
    files = {reader.locate(tensor): None for tensor in _external_tensors(data, path)}
    for file in files:
        digest.update(reader.mapped(file).data)
    return digest.hexdigest()


def data_locations(path: Path) -> tuple[str, ...]:
    """The files that hold a model's external data, as it names them."""
    tensors = _external_tensors(_read_bytes(path), path)
    return tuple(dict.fromkeys(map(location_of, tensors)))


def model_files(path: Path) -> Iterator[Path]:
    """The model's own file, and every place where its external data is looked for."""
    yield path
    with suppress(ModelError):  # Whatever imports it will say what is wrong.
        for location in data_locations(path):
            yield from (path.parent / location, path.resolve().parent / location)


def _external_tensors(data: bytes, path: Path) -> Iterable[TensorProto]:
    # Parsing copies every weight, and is needless if no tensor can have this key.
    return external_tensors(_parse(data, path)) if b"location" in data else ()


def _read_bytes(path: Path) -> bytes:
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
        return path.read_bytes()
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
