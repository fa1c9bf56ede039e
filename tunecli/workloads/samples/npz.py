"""A model's inputs and outputs as `.npz` files."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tunecli.errors import InputError
from tunecli.files import replacing
from tunecli.ops.task import Array, numpy_type

if TYPE_CHECKING:  # A program that is being recorded has only NumPy.
    from tunecli.runtime.inputs import TensorInfo

_REMEDY = "write one with numpy.savez(path, **{input_name: array})"
_MAGICS = (b"PK\x03\x04", b"PK\x05\x06", b"\x93NUM")


def read_arrays(path: Path, inputs: Sequence["TensorInfo"]) -> dict[str, Array]:
    """Arrays by name. A model with one input may be given a `.npy` file. Nothing is unpickled."""
    loaded = _load(path)
    if isinstance(loaded, np.ndarray):
        if len(inputs) != 1:
            raise InputError(
                f"{path} holds one array but the model has {len(inputs)} inputs; {_REMEDY}"
            )
        loaded = {inputs[0].name: loaded}
    for tensor in inputs:
        # NumPy saves a dtype that is not its own, such as bfloat16, as raw bytes.
        dtype = numpy_type(tensor.dtype)
        if tensor.name in loaded and loaded[tensor.name].dtype == f"V{dtype.itemsize}":
            loaded[tensor.name] = loaded[tensor.name].view(dtype)
    return loaded


def _load(path: Path) -> Array | dict[str, Array]:
    try:
        with path.open("rb") as file:
            if file.read(4) not in _MAGICS:
                raise ValueError("it is not an .npz file")
            file.seek(0)
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            return {name: np.asarray(loaded[name]) for name in loaded.files}
    except Exception as error:  # Damage surfaces from zipfile, zlib and even Python's tokenizer.
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path}: {cause}; {_REMEDY}") from error


def write_arrays(path: Path, arrays: Mapping[str, Any], *, durable: bool = True) -> None:
    """As `numpy.savez`, for any names. A sequence's tensors are `name.0`, `name.1` and so on."""
    with replacing(path, durable=durable) as file, zipfile.ZipFile(file, "w") as archive:
        for name, value in arrays.items():
            parts = enumerate(value) if isinstance(value, list) else [(None, value)]
            for position, part in parts:
                array = np.asarray(part)
                array = array.astype(str) if array.dtype == object else array
                member = f"{name}.npy" if position is None else f"{name}.{position}.npy"
                with archive.open(member, "w", force_zip64=True) as stream:
                    np.lib.format.write_array(stream, array, allow_pickle=False)
