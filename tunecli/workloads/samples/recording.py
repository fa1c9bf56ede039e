"""A recording: a folder with `index.json`, and a folder of its own for each model.

    NAME-HASH/model.json        where the model is, and a hash of its files
    NAME-HASH/copy/             only for a model that came as bytes or as a temporary file
    NAME-HASH/calls-ID.json     one process's calls: their inputs' shapes, their count and time
    NAME-HASH/*.npz             the samples

Every file is replaced whole and no process waits for another, so a kill leaves a usable recording.
The recorded program imports this module, and may have none of tunecli's dependencies.
"""

import hashlib
import json
import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from tunecli.errors import UsageError
from tunecli.files import replacing

INDEX, MODEL, COPY, CALLS = "index.json", "model.json", "copy", "calls-{}.json"
VERSION = 1
HASH_DIGITS = 12
_REPLACED = ".replaced"
"""Holds the old models while a command records in their place."""
_REMEDY = "record again with `tunecli record -o DIR -- COMMAND`"
_LOCATION = re.compile(rb"\n\x08location\x12([\x01-\x7f])")
"""How protobuf spells the key of a tensor's external data, and the length of the file's name."""
_BLOCK_BYTES, _LOCATION_BYTES = 1 << 20, 140

Shapes: TypeAlias = dict[str, tuple[int, ...]]
_Document = TypeVar("_Document")


@dataclass(frozen=True)
class _Index:
    tunecli_recording: int
    """The format's version."""


@dataclass(frozen=True)
class ModelFile:
    path: str
    """Absolute, or else within the model's folder."""
    sha256: str
    threads: int
    """The session's `intra_op_num_threads`."""


@dataclass(frozen=True)
class Calls:
    shapes: Shapes
    count: int
    seconds: float


@dataclass(frozen=True)
class _ProcessCalls:
    calls: list[Calls]


@dataclass(frozen=True)
class RecordedModel:
    folder: Path
    file: ModelFile
    calls: tuple[Calls, ...]

    @property
    def path(self) -> Path:
        return self.folder / self.file.path

    @property
    def name(self) -> str:
        return self.folder.name.rpartition("-")[0]

    @property
    def count(self) -> int:
        return sum(calls.count for calls in self.calls)

    @property
    def seconds(self) -> float:
        return sum(calls.seconds for calls in self.calls)

    def require_unchanged(self) -> None:
        recording = self.folder.parent
        if not self.path.is_file():
            raise UsageError(
                f"the model {self.path}, which {recording} recorded, is gone; restore it, or "
                f"{_REMEDY}"
            )
        if hash_of_files(self.path)[0] != self.file.sha256:
            raise UsageError(
                f"the model {self.path} has changed since {recording} was recorded; "
                f"restore it, or {_REMEDY}"
            )


def sample_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.npz"))


def hash_of_files(model: Path) -> tuple[str, list[str]]:
    """The SHA-256 of a model and its external data, and that data's files. It needs no ONNX."""
    digest, window, locations = hashlib.sha256(), b"", set[str]()
    with model.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
            window = window[-_LOCATION_BYTES:] + block
            for found in _LOCATION.finditer(window):
                locations.add(os.fsdecode(window[found.end() : found.end() + ord(found[1])]))
    names = [
        name
        for name in sorted(locations)
        if not os.path.isabs(name) and ".." not in name.split("/")
        if os.path.isfile(model.parent / name)
    ]
    for name in names:
        with (model.parent / name).open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest(), names


def write_json(path: Path, document: Any) -> None:
    with replacing(path, durable=False) as file:
        file.write(json.dumps(document, default=vars).encode())


def write_calls(path: Path, calls: list[Calls]) -> None:
    write_json(path, _ProcessCalls(calls))


def is_recording(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and os.path.isfile(os.path.join(path, INDEX))


def start_recording(folder: Path, *, overwrite: bool, append: bool) -> None:
    if is_recording(folder):
        _require_known_version(folder)
        finish_recording(folder)  # A kill may have prevented that.
        if overwrite:
            (folder / _REPLACED).mkdir()
            for model in _model_folders(folder):
                model.rename(folder / _REPLACED / model.name)
        elif not append and _model_folders(folder):
            raise UsageError(
                f"{folder} already holds a recording; add to it with --append, "
                "or replace it with --overwrite"
            )
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists and is no recording; name a new or empty folder with -o")
    else:
        # It will hold the program's data, which is neither for other users nor for a repository.
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(PermissionError):  # A mounted folder may be another user's, or have no modes.
            folder.chmod(0o700)
        (folder / ".gitignore").write_text("*\n")
    write_json(folder / INDEX, _Index(VERSION))


def finish_recording(folder: Path) -> None:
    """What was to be overwritten comes back unless a call has taken its place."""
    if not (replaced := folder / _REPLACED).is_dir():
        return
    if not any(any(model.glob(CALLS.format("*"))) for model in _model_folders(folder)):
        for model in _model_folders(replaced):
            shutil.rmtree(folder / model.name, ignore_errors=True)
            model.rename(folder / model.name)
    shutil.rmtree(replaced)


def read_recording(folder: Path) -> list[RecordedModel]:
    """Its models, those that took the most time first."""
    _require_known_version(folder)
    models = [
        RecordedModel(model.absolute(), _read(model / MODEL, ModelFile), recorded_calls(model))
        for model in _model_folders(folder)
    ]
    return sorted(models, key=lambda model: -model.seconds)


def recorded_calls(folder: Path) -> tuple[Calls, ...]:
    """Those of all processes. There are none unless it is a recorded model's folder."""
    paths = sorted(folder.glob(CALLS.format("*"))) if os.path.isfile(folder / MODEL) else []
    # A power cut may leave the last file that a process wrote empty.
    written = (_read(path, _ProcessCalls) for path in paths if path.stat().st_size)
    return tuple(calls for process in written for calls in process.calls if calls.count > 0)


def _model_folders(folder: Path) -> list[Path]:
    """Others' folders may have a `model.json` too."""
    return sorted(path.parent for path in folder.glob(f"*-{'[0-9a-f]' * HASH_DIGITS}/{MODEL}"))


def _require_known_version(folder: Path) -> None:
    if _read(folder / INDEX, _Index).tunecli_recording > VERSION:
        raise UsageError(f"{folder} was recorded by a newer tunecli; upgrade, or {_REMEDY}")


def _read(path: Path, kind: type[_Document]) -> _Document:
    import msgspec

    try:
        return msgspec.convert(json.loads(path.read_bytes()), kind)
    except (OSError, ValueError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(
            f"cannot read {path} as part of a recording ({cause}); {_REMEDY}"
        ) from None
