"""Exports a compiled model for C: a header, an object file, weights and a shared library."""

import logging
import shutil
import subprocess
import tempfile
from pathlib import Path

from tunecli.artifact.plan import Artifact
from tunecli.c_export.entry_points import entry_point_modules
from tunecli.c_export.header import header_text, identifier
from tunecli.errors import UnsupportedError, UsageError
from tunecli.files import replacing
from tunecli.targets.cpu.compile import compile_object
from tunecli.targets.cpu.host import is_host_platform
from tunecli.targets.cpu.interpreter_code import interpreter_module
from tunecli.targets.cpu.pool_code import pool_module
from tunecli.targets.target import CpuTarget

_logger = logging.getLogger(__name__)

_SUFFIXES = (".h", ".o", ".so", ".c", ".weights", ".tcm")
_TAKEN_PREFIXES = (
    "epoll",
    "memfd",
    "pthread",
    "thrd",
    "timer",
    "timerfd",
    "tss",
    "sem",
    "mtx",
    "cnd",
)
"""The C library has its own PREFIX_create or PREFIX_destroy."""
_LINK_TIMEOUT_S = 120


def export_files(name: str) -> tuple[Path, Path, Path, Path]:
    """The weights, the object, the header and the shared library."""
    stem = _stem(name)
    library = Path(name) if name.endswith(".so") else stem.with_name(f"lib{stem.name}.so")
    return Path(f"{stem}.weights"), Path(f"{stem}.o"), Path(f"{stem}.h"), library


def _stem(name: str) -> Path:
    """What the exported files are named after. In a folder, new or not, that is `model`."""
    path = Path(name)
    if path.is_dir() or name.endswith("/"):
        return path / "model"
    return path.with_suffix("") if path.suffix in _SUFFIXES else path


def export_c(artifact: Artifact, name: str) -> list[Path]:
    """The files that were written."""
    target, plan = _exportable_target(artifact), artifact.plan
    weights_path, object_path, header_path, library_path = export_files(name)
    prefix = identifier(_stem(name).name)
    if not prefix[:1].isalpha() or prefix in _TAKEN_PREFIXES:
        prefix = f"model_{prefix}".rstrip("_")
    # The pool and the kernels take the prefix too, so that one program can link several models.
    modules = (
        *entry_point_modules(artifact, "export.prefix"),
        pool_module(target),
        interpreter_module(target),
        *artifact.sources,
    )
    renamed = (
        text.replace("@tunecli_", f"@{prefix}_internal_").replace("@export.prefix", f"@{prefix}")
        for text in modules
    )
    code = compile_object(target, *renamed)
    files: dict[Path, bytes | memoryview] = {
        weights_path: artifact.weights.data,
        object_path: code,
        header_path: header_text(plan, target, prefix).encode(),
    }
    if library := _link(code, target):
        files[library_path] = library
    elif library_path.is_file():
        _logger.warning("%s is from an earlier export and does not match this one", library_path)
    for destination, content in files.items():
        with replacing(destination) as file:
            file.write(content)
    return list(files)


def _exportable_target(artifact: Artifact) -> CpuTarget:
    if not isinstance(artifact.target, CpuTarget):
        raise UnsupportedError("only CPU models can be exported for C; use the tcm format")
    if op_types := artifact.plan.fallback_ops:
        raise UnsupportedError(
            f"there is no generated code for {', '.join(op_types)}, and C has nothing to "
            "fall back on; use the tcm format"
        )
    if len(artifact.sources) != len(artifact.code):
        raise UsageError("a loaded model cannot be exported for C; compile its ONNX file again")
    return artifact.target


def _link(code: bytes, target: CpuTarget) -> bytes | None:
    """A shared library, or None with a warning that says why there is none."""
    native = is_host_platform(target)
    names = ("cc", "gcc", "clang") if native else (f"{target.architecture}-linux-gnu-gcc",)
    linker = next(filter(None, map(shutil.which, names)), None)
    if linker is None:
        _logger.warning("no shared library was made, since %s is not on the PATH", names[0])
        return None
    command = [linker, "-shared", "-o", "model.so", "model.o", "-lpthread", "-lm"]
    try:
        with tempfile.TemporaryDirectory(prefix="tunecli-") as folder:
            Path(folder, "model.o").write_bytes(code)
            subprocess.run(
                command, cwd=folder, capture_output=True, check=True, timeout=_LINK_TIMEOUT_S
            )
            return Path(folder, "model.so").read_bytes()
    except (OSError, subprocess.SubprocessError) as error:
        cause = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip()
        _logger.warning(
            "no shared library was made, since linking with %s in %s failed: %s",
            *(linker, tempfile.tempdir, cause or error),
        )
        return None
