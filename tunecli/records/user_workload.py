"""A user's kernel with its code and its data, as workers get it and as it lies beside its log."""

import io
import os
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from tunecli.ops.task import Array, numpy_type
from tunecli.ops.user_kernel import Argument, UserKernel, Value
from tunecli.records.types import Status

ARCHIVE_SUFFIX = ".kernel.zip"
_MANIFEST = "manifest.json"


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    task: UserKernel
    """Without its compiler, which is the measuring machine's."""
    origin: str
    """The source's absolute path, or a function's full name."""
    files: tuple[str, ...] = ()
    """The source and then its headers, relative to the source's folder."""
    has_expected: bool = False
    module_path: tuple[str, ...] = ()
    """Where a function's imports are found."""
    bytecode: str | None = None
    """The kind of Python that can run a function, such as `cpython-311`."""


@dataclass(frozen=True)
class RecordedTrial:
    status: Status
    time_s: float | None = None


@dataclass(frozen=True)
class UserWorkload:
    task: UserKernel
    name: str
    """What the log calls the workload."""
    archive: bytes = field(default=b"", repr=False)
    files_read: tuple[Path, ...] = ()
    recorded: Mapping[tuple[Value, ...], RecordedTrial] = field(default_factory=dict, repr=False)
    trials: int | None = None
    time_budget_s: float | None = None
    """The budget that a T1 file asks for."""


def pack(manifest: Manifest, members: Mapping[str, bytes | memoryview]) -> bytes:
    """A zip file of `files/N`, `arguments/N`, `expected/N`, `function`, `sources`."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr(_MANIFEST, msgspec.json.encode(manifest))
        for name, content in members.items():
            archive.writestr(name, content)
    return packed.getvalue()


class Archive:
    """What `pack` wrote. A member is read only when it is asked for."""

    def __init__(self, source: Path | BinaryIO) -> None:
        self._zip = zipfile.ZipFile(source)
        self.manifest = msgspec.json.decode(self._zip.read(_MANIFEST), type=Manifest)

    def __contains__(self, member: str) -> bool:
        return member in self._zip.namelist()

    def read(self, member: str) -> bytes:
        return self._zip.read(member)

    def array(self, member: str, argument: Argument) -> Array:
        """Read-only, and in the argument's stored shape."""
        raw = np.frombuffer(self.read(member), np.uint8)
        return raw.view(numpy_type(argument.dtype)).reshape(argument.stored_shape)

    def files(self) -> dict[str, bytes]:
        return {name: self.read(f"files/{at}") for at, name in enumerate(self.manifest.files)}

    def unpack_files(self, folder: Path) -> Path:
        """Lay the files out as they were, and give the source's path."""
        files = {os.path.normpath(name).lstrip("/"): text for name, text in self.files().items()}
        # A header may lie above the source, and must still land inside the folder.
        depth = max(Path(name).parts.count("..") for name in files)
        home = folder.joinpath(*["_"] * depth)
        for name, text in files.items():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_bytes(text)
        return home / next(iter(files))

    def is_intact(self) -> bool:
        return self._zip.testzip() is None
