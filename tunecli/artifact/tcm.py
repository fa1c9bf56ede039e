"""The `.tcm` file: a preamble, a JSON header, object code, weights, and a checksum of them all."""

import os
import stat
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import xxhash

from tunecli.artifact.plan import Artifact, Plan
from tunecli.errors import ModelError
from tunecli.files import refuse_lfs_pointer, replacing
from tunecli.targets.codec import decode_target, encode_target
from tunecli.targets.memory import aligned_zeros

FORMAT_VERSION = 1

# As in PNG, these bytes do not survive a transfer that mangles line ends or the eighth bit.
_MAGIC = b"\x89TCM\r\n\x1a\n"
_PREAMBLE = struct.Struct("<8sQQQQ")
"""The magic, the format version, and the sizes of the header, the code and the weights."""
_CHECKSUM_BYTES = 16
_CHUNK_BYTES = 1 << 19
"""Small enough to be hashed while it is still in cache."""
_COMPILE = "make one with `tunecli compile MODEL.onnx -o MODEL.tcm`"


@dataclass(frozen=True)
class _Header:
    target: dict[str, Any]
    plan: Plan
    code_bytes: tuple[int, ...]
    """The runtime's size, then each kernel's."""


def write_artifact(artifact: Artifact, path: Path) -> None:
    objects = (artifact.runtime, *artifact.code)
    sizes = tuple(len(code) for code in objects)
    header = msgspec.json.encode(_Header(encode_target(artifact.target), artifact.plan, sizes))
    preamble = _PREAMBLE.pack(
        _MAGIC, FORMAT_VERSION, len(header), sum(sizes), artifact.weights.size
    )
    checksum = xxhash.xxh3_128()
    parts: list[bytes | memoryview] = [preamble, header, *objects, *_chunks(artifact.weights.data)]
    with replacing(path) as file:
        for part in parts:
            checksum.update(part)
            file.write(part)
        file.write(checksum.digest())


def read_artifact(path: Path) -> Artifact:
    try:
        with path.open("rb") as file:
            return _read(file, path)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}; {_COMPILE}") from error


def _read(file: BinaryIO, path: Path) -> Artifact:
    preamble = file.read(_PREAMBLE.size)
    sizes = _section_sizes(preamble, path)
    status = os.fstat(file.fileno())
    expected = _PREAMBLE.size + sum(sizes) + _CHECKSUM_BYTES
    if not stat.S_ISREG(status.st_mode):
        raise ModelError(f"{path} is not a regular file; save the model to one and load that")
    if status.st_size != expected:
        raise _damaged(path, f"it has {status.st_size:,} bytes, not {expected:,}")

    header, code = file.read(sizes[0]), file.read(sizes[1])
    checksum = xxhash.xxh3_128(preamble + header + code)
    weights = aligned_zeros(sizes[2])
    for chunk in _chunks(weights.data):
        file.readinto(chunk)  # type: ignore[attr-defined]
        checksum.update(chunk)
    if file.read() != checksum.digest():
        raise _damaged(path, "its checksum is wrong")

    try:
        decoded = msgspec.json.decode(header, type=_Header)
        target = decode_target(decoded.target)
        runtime, *kernels = (
            code[start:end] for start, end in pairwise((0, *accumulate(decoded.code_bytes)))
        )
        artifact = Artifact(target, decoded.plan, tuple(kernels), runtime, weights)
        artifact.check()
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"its header is malformed ({error})") from error
    return artifact


def _section_sizes(preamble: bytes, path: Path) -> list[int]:
    if not preamble:
        raise ModelError(f"{path} is empty, not a compiled model; {_COMPILE}")
    refuse_lfs_pointer(preamble, path, ModelError)
    if preamble[1:4] != _MAGIC[1:4]:
        raise ModelError(f"{path} is not a compiled model, or is damaged; {_COMPILE}")
    if len(preamble) < _PREAMBLE.size:
        raise _damaged(path, "it is cut short")
    magic, version, *sizes = _PREAMBLE.unpack(preamble)
    if magic != _MAGIC or version == 0:
        raise _damaged(path, "its first bytes are wrong, as after a transfer in text mode")
    if version > FORMAT_VERSION:
        raise ModelError(
            f"{path} has format version {version} and this tunecli reads up to {FORMAT_VERSION}, "
            "so it is newer or damaged; upgrade tunecli, or compile the model again"
        )
    return sizes


def _chunks(data: memoryview) -> Iterator[memoryview]:
    return (data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES))


def _damaged(path: Path, cause: str) -> ModelError:
    return ModelError(f"{path} is damaged: {cause}; copy it again, or compile the model again")
