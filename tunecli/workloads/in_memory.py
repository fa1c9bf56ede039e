"""A model that is given as an object, and not by its file."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tunecli.errors import UsageError
from tunecli.files import replacing

_HASH_DIGITS = 12


def serialised(model: Any) -> bytes | None:
    """Of bytes, a `ModelProto`, or what `torch.onnx.export` returns. None for anything else."""
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if not hasattr(proto := getattr(model, "model_proto", model), "SerializeToString"):
        return None
    try:
        return proto.SerializeToString()
    except Exception as error:  # Each implementation of protobuf has its own class for it.
        raise UsageError(
            f"the model cannot be serialised ({error}), as happens over 2 GB; save it with "
            "external data, and give its path"
        ) from error


@contextmanager
def saved_beside(log: Path, model: bytes) -> Iterator[Path]:
    """A run's workers read the model from a file, and so does `resume`, so it outlives the run.

    It is removed again if the run was refused before its log began.
    """
    path = log.with_name(f"{log.stem}-{hashlib.sha256(model).hexdigest()[:_HASH_DIGITS]}.onnx")
    if is_new := not path.exists():
        with replacing(path) as file:
            file.write(model)
    try:
        yield path
    except BaseException:
        if is_new and not (log.exists() and log.stat().st_mtime_ns >= path.stat().st_mtime_ns):
            path.unlink()
        raise
