"""A model's inputs and outputs as `.npz` files."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tunecli.deploy.files import replacing
from tunecli.errors import InputError
from tunecli.ops.task import Array

_REMEDY = "write one with numpy.savez(path, **{input_name: array})"
_MAGICS = (b"PK\x03\x04", b"PK\x05\x06", b"\x93NUM")


def read_arrays(path: Path, names: Sequence[str]) -> dict[str, Array]:
    """Arrays by name. A model with one input may be given a `.npy` file. Nothing is unpickled."""
    try:
        with path.open("rb") as file:
            if file.read(4) not in _MAGICS:
                raise InputError(f"{path} is not an .npz file; {_REMEDY}")
            file.seek(0)
            loaded = np.load(file, allow_pickle=False)
            if not isinstance(loaded, np.ndarray):
                return {name: loaded[name] for name in loaded.files}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}; {_REMEDY}") from error
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError) as error:
        raise InputError(f"cannot read {path}: {error}; {_REMEDY}") from error
    if len(names) != 1:
        raise InputError(f"{path} holds one array but the model has {len(names)} inputs; {_REMEDY}")
    return {names[0]: loaded}


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """As `numpy.savez`, for any names. A sequence's tensors are `name.0`, `name.1` and so on."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, value in arrays.items():
            parts = enumerate(value) if isinstance(value, list) else [(None, value)]
            for position, part in parts:
                array = np.asarray(part)
                array = array.astype(str) if array.dtype == object else array
                member = f"{name}.npy" if position is None else f"{name}.{position}.npy"
                with archive.open(member, "w", force_zip64=True) as stream:
                    np.lib.format.write_array(stream, array, allow_pickle=False)
