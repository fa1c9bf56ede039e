"""Which workloads are users' own kernels, and reading them."""

import gzip
import io
import json
import os
import sys
import zipfile
import zlib
from pathlib import Path

import msgspec

from tunecli.errors import UsageError
from tunecli.files import refuse_lfs_pointer
from tunecli.records.lines import opened_text
from tunecli.records.user_workload import ARCHIVE_SUFFIX, Archive, UserWorkload
from tunecli.workloads.user.compiled import LANGUAGES, kernel_workload
from tunecli.workloads.user.definitions import Function, Kernel
from tunecli.workloads.user.function import function_workload
from tunecli.workloads.user.t1 import t1_workload
from tunecli.workloads.user.timings import t4_workload, table_workload

MOST_CHARACTERS = 256 << 20
_TEXT_SUFFIXES = (".json", ".csv", ".tsv", ".txt")


def is_kernel_file(workload: object) -> bool:
    """By its name, so that it need not exist."""
    if not isinstance(workload, str | os.PathLike) or os.path.isdir(workload):
        return False
    name = os.fspath(workload).lower().removesuffix(".gz")
    return name.endswith((*_TEXT_SUFFIXES, ARCHIVE_SUFFIX))


def user_workload(workload: object, seed: int) -> UserWorkload | None:
    """None for any other kind of workload. `seed` is for a T1 file's random arguments."""
    if isinstance(workload, Kernel):
        return kernel_workload(workload)
    if isinstance(workload, Function):
        return function_workload(workload)
    if not isinstance(workload, str | os.PathLike):
        return None
    path = Path(os.path.abspath(workload))
    if path.suffix.lower() in LANGUAGES:
        raise UsageError(
            f"{path} says nothing of its parameters and arguments; describe them in a T1 file, or "
            "with tunecli.Kernel in Python"
        )
    if not is_kernel_file(path):
        return None
    if path.name.lower().endswith(ARCHIVE_SUFFIX):
        return _archived(path)
    text = _text(path)
    if ".json" not in path.name.lower()[-8:]:
        return table_workload(path, text)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is no JSON: {error}; correct it") from error
    if isinstance(document, dict) and document.keys() & {
        "ConfigurationSpace",
        "KernelSpecification",
    }:
        return t1_workload(path, document, seed)
    if isinstance(document, dict) and "results" in document:
        return t4_workload(path, document)
    raise UsageError(
        f"{path} is JSON, but has neither T1's ConfigurationSpace nor T4's results; "
        "for a model, name its .onnx file"
    )


def _text(path: Path) -> str:
    try:
        with opened_text(path) as file:
            text = file.read(MOST_CHARACTERS + 1)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        whole = isinstance(error, OSError) and not isinstance(error, gzip.BadGzipFile)
        cause = error.strerror if whole else "it is cut short or damaged"  # type: ignore[union-attr]
        raise UsageError(f"cannot read {path}: {cause}; check the file and its path") from error
    if len(text) > MOST_CHARACTERS:
        raise UsageError(
            f"{path} is over the limit of {MOST_CHARACTERS >> 20} MiB; give a part of it"
        )
    refuse_lfs_pointer(text[:64].encode(errors="replace"), path, UsageError)
    return text


def _archived(path: Path) -> UserWorkload:
    try:
        content = path.read_bytes()
        archive = Archive(io.BytesIO(content))
        if not archive.is_intact():
            raise zipfile.BadZipFile("a checksum is wrong")
    except (OSError, KeyError, zipfile.BadZipFile, msgspec.DecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise UsageError(
            f"cannot read the kernel's arguments in {path}: {cause}; restore that file, or tune "
            "the kernel again from Python"
        ) from error
    manifest = archive.manifest
    if manifest.bytecode not in (None, sys.implementation.cache_tag):
        raise UsageError(
            f"{path} holds a function for {manifest.bytecode}; use that Python, or tune it again"
        )
    for name, kept in archive.files().items():
        source = Path(manifest.origin).parent / name
        if source.is_file() and source.read_bytes() != kept:
            raise UsageError(
                f"{source} has changed since {path} was written; restore it, or tune the kernel "
                "again from Python"
            )
    sources = (Path(manifest.origin).parent / name for name in manifest.files)
    return UserWorkload(manifest.task, manifest.origin, content, (path, *sources))
