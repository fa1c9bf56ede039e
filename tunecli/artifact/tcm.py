"""The `.tcm` file: one model for one or several targets, whose weights can be mapped.

    preamble    the magic, the format version, and the sizes of the next two and of the weights
    header      JSON: each variant's target, plan, and sections of the weights with their checksums
    code        each variant's runtime and kernels
    checksum    of all that is before it, after zeros that make it end a page
    weights     sections, of which variants share the equal ones

Version 1 has one variant, its weights right after its code, and a checksum of it all at the end.
"""

import mmap
import os
import stat
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BufferedReader
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash

from tunecli.artifact import version1
from tunecli.artifact.plan import Artifact, Plan, Section, aligned
from tunecli.errors import ModelError, memory_for
from tunecli.files import refuse_lfs_pointer, replacing
from tunecli.ops.task import Array
from tunecli.targets.codec import decode_target, encode_target
from tunecli.targets.cpu.system import ask_for_huge_pages, require_supported
from tunecli.targets.memory import HUGE_PAGE, aligned_zeros

FORMAT_VERSION = 3

# As in PNG, these bytes do not survive a transfer that mangles line ends or the eighth bit.
_MAGIC = b"\x89TCM\r\n\x1a\n"
_PREAMBLE = struct.Struct("<8sQQQQ")
_CHECKSUM_BYTES = 16
_PAGE = 4096
_LEAST_MAPPED_BYTES = 8 << 20
"""Smaller weights are read: sharing them between processes saves little."""
_COMPILE = "make one with `tunecli compile MODEL.onnx -o MODEL.tcm`"


@dataclass(frozen=True)
class _Variant:
    target: dict[str, Any]
    plan: msgspec.Raw
    """Decoded only for the variant that runs."""
    code_bytes: tuple[int, ...]
    """The runtime's size, then each kernel's."""
    sections: dict[str, tuple[int, int, str]]
    """Each one's offset among the weights, size and checksum."""


@dataclass(frozen=True)
class _Header:
    variants: tuple[_Variant, ...]


def write_artifacts(artifacts: Sequence[Artifact], path: Path, *, durable: bool = True) -> None:
    variants, pieces = [], []
    objects: list[bytes] = []
    offsets: dict[str, int] = {}
    size = 0
    for artifact in artifacts:
        sections = {}
        for name, section in artifact.sections.items():
            piece = artifact.weights[section.offset : section.offset + section.nbytes].data
            checksum = xxhash.xxh3_128_hexdigest(piece)
            if checksum not in offsets:
                offsets[checksum] = size
                pieces += [piece, memoryview(bytes(aligned(len(piece)) - len(piece)))]
                size += aligned(len(piece))
            sections[name] = (offsets[checksum], len(piece), checksum)
        own = (artifact.runtime, *artifact.code)
        objects += own
        plan = msgspec.Raw(msgspec.json.encode(artifact.plan))
        variants.append(
            _Variant(encode_target(artifact.target), plan, tuple(map(len, own)), sections)
        )
    header, code = msgspec.json.encode(_Header(tuple(variants))), b"".join(objects)
    front = _PREAMBLE.pack(_MAGIC, FORMAT_VERSION, len(header), len(code), size) + header + code
    front += bytes(-(len(front) + _CHECKSUM_BYTES) % _PAGE)
    with replacing(path, durable=durable) as file:
        file.writelines(_in_huge_pages([front, xxhash.xxh3_128_digest(front), *pieces]))


def is_compiled(model: Path | bytes) -> bool:
    """Whether it is meant as a `.tcm` file, whole or not, rather than as an ONNX model."""
    if isinstance(model, bytes):
        return model.startswith(_MAGIC)
    with suppress(OSError):
        if model.suffix != ".tcm" and model.is_file():
            with model.open("rb") as file:
                return is_compiled(file.read(len(_MAGIC)))
    return model.suffix == ".tcm"


def is_worth_mapping(path: Path) -> bool:
    if not os.path.isfile(path):
        return False
    try:
        with path.open("rb") as file:
            version, _, _, weight_bytes = _preamble(file.read(_PREAMBLE.size), path)
    except (OSError, ModelError):
        return False
    return version > 1 and weight_bytes >= _LEAST_MAPPED_BYTES


def _in_huge_pages(pieces: Iterable[bytes | memoryview]) -> Iterator[bytearray | memoryview]:
    """Linux caches a file in pages no larger than its writes; models run faster from huge ones."""
    page = bytearray()
    for whole in pieces:
        piece = memoryview(whole)
        while piece:
            if not page and (whole_pages := len(piece) - len(piece) % HUGE_PAGE):
                yield piece[:whole_pages]
                piece = piece[whole_pages:]
            room = HUGE_PAGE - len(page)
            page += piece[:room]
            piece = piece[room:]
            if len(page) == HUGE_PAGE:
                yield page
                page = bytearray()
    yield page


class ModelFile:
    """An open `.tcm` file. A variant's plan and weights are read only when it is asked for."""

    def __init__(self, path: Path, *, owned: bool = False) -> None:
        """Only a file that tunecli `owned` is mapped, since writing to one ends its readers."""
        require_supported()
        self._path = path
        self._pages: mmap.mmap | None = None
        try:
            with memory_for(f"load {path}"), path.open("rb") as file:
                header = self._read(file, mapped=owned and is_worth_mapping(path))
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}; {_COMPILE}") from error
        with self._decoding():
            self._variants = self._decode(header)
            self.targets = tuple(decode_target(variant.target) for variant in self._variants)

    def artifact(self, number: int) -> Artifact:
        """The variant for that one of `targets`."""
        variant = self._variants[number]
        start = sum(sum(earlier.code_bytes) for earlier in self._variants[:number])
        bounds = pairwise(accumulate(variant.code_bytes, initial=start))
        sections = {name: Section(at, size) for name, (at, size, _) in variant.sections.items()}
        with self._decoding():
            runtime, *kernels = (self._code[first:end] for first, end in bounds)
            artifact = Artifact(
                self.targets[number],
                msgspec.json.decode(variant.plan, type=Plan),
                tuple(kernels),
                runtime,
                self._weights,
                sections,
            )
            artifact.check()
        for offset, nbytes, checksum in set(variant.sections.values()):
            if xxhash.xxh3_128_hexdigest(self._weights[offset : offset + nbytes].data) != checksum:
                raise _damaged(self._path, "the checksum of its weights is wrong")
        if self._pages is not None:
            # Checking them mapped every page, and runs may never read most of an embedding table.
            with suppress(OSError):
                self._pages.madvise(mmap.MADV_DONTNEED)
        return artifact

    def artifacts(self) -> list[Artifact]:
        return [self.artifact(number) for number in range(len(self.targets))]

    def _read(self, file: BufferedReader, *, mapped: bool) -> bytes:
        """Take in the code and the weights, and return the header."""
        front = file.read(_PREAMBLE.size)
        self._version, header_bytes, code_bytes, weight_bytes = _preamble(front, self._path)
        code_end = _PREAMBLE.size + header_bytes + code_bytes
        padding = 0 if self._version == 1 else -(code_end + _CHECKSUM_BYTES) % _PAGE
        expected = code_end + padding + _CHECKSUM_BYTES + weight_bytes
        _require_size(os.fstat(file.fileno()), expected, self._path)
        front += file.read(code_end + padding - len(front))
        digest = xxhash.xxh3_128(front)
        checksum = b"" if self._version == 1 else file.read(_CHECKSUM_BYTES)
        if mapped:
            # Unwritten private pages are shared too, and more file systems allow them.
            self._pages = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
            ask_for_huge_pages(self._pages)
            self._weights: Array = np.frombuffer(self._pages, np.uint8, weight_bytes, file.tell())
        else:
            self._weights = aligned_zeros(weight_bytes)
            file.readinto(self._weights.data)
        if self._version == 1:
            digest.update(self._weights.data)
            checksum = file.read(_CHECKSUM_BYTES)
        if digest.digest() != checksum:
            raise _damaged(self._path, "its checksum is wrong")
        self._code = front[code_end - code_bytes : code_end]
        return front[_PREAMBLE.size : code_end - code_bytes]

    def _decode(self, header: bytes) -> tuple[_Variant, ...]:
        if self._version > 1:
            if variants := msgspec.json.decode(header, type=_Header).variants:
                return variants
            raise ValueError("it has no variant")
        old = msgspec.json.decode(header, type=version1.Header)
        plan = msgspec.Raw(msgspec.json.encode(version1.plan_of(old)))
        whole = (0, self._weights.size, xxhash.xxh3_128_hexdigest(self._weights.data))
        return (_Variant(old.target, plan, old.code_bytes, {"": whole}),)

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, RecursionError) as error:
            raise _damaged(self._path, f"its header is malformed ({error})") from error


def _preamble(preamble: bytes, path: Path) -> list[int]:
    """The version, and the sizes of the header, the code and the weights."""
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
    return [version, *sizes]


def _require_size(status: os.stat_result, expected: int, path: Path) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise ModelError(f"{path} is not a regular file; save the model to one and load that")
    if status.st_size != expected:
        raise _damaged(path, f"it has {status.st_size:,} bytes, not {expected:,}")


def _damaged(path: Path, cause: str) -> ModelError:
    return ModelError(f"{path} is damaged: {cause}; copy it again, or compile the model again")
