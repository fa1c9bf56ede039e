"""Compiling CUDA C++ with NVRTC, which needs neither a GPU nor a driver."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

from tunecli.errors import BuildError, DeviceError


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    ptx: str
    symbols: tuple[str, ...]
    """The mangled name of each expression that was asked for."""


@cache
def _bindings() -> Any:
    try:
        nvrtc = import_module("cuda.bindings.nvrtc")
        # The bindings open the library at their first call.
        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise DeviceError(
            "NVRTC, which compiles CUDA kernels, was not found; install the CUDA toolkit and "
            "'tunecli[cuda]', or run: pip install 'cuda-bindings[all]'"
        ) from error
    return nvrtc


def nvrtc_version() -> str:
    _, major, minor = _bindings().nvrtcVersion()
    return f"NVRTC {major}.{minor}"


def compile_cuda(
    source: bytes, name: str, flags: Sequence[str], expressions: Sequence[str]
) -> Compiled:
    """`expressions` name kernels, or the addresses of variables. Raises BuildError."""
    nvrtc = _bindings()
    options = [os.fsencode(flag) for flag in (*flags, *_toolkit_headers())]
    _, program = nvrtc.nvrtcCreateProgram(source, os.fsencode(name), 0, [], [])

    def output(kind: str) -> bytes:
        content = bytearray(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{kind}")(program, content)
        return bytes(content)

    try:
        for expression in expressions:
            nvrtc.nvrtcAddNameExpression(program, expression.encode())
        (result,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if result != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            said = output("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise BuildError.quoting(said or result.name)
        lowered = (nvrtc.nvrtcGetLoweredName(program, text.encode())[1] for text in expressions)
        symbols = tuple(symbol.decode() for symbol in lowered)
        return Compiled(output("CUBIN"), output("PTX").decode(errors="replace"), symbols)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def _toolkit_headers() -> list[str]:
    """NVRTC has no search path of its own, and kernels include such headers as cuda_fp16.h."""
    with suppress(ImportError, AttributeError, RuntimeError):
        if folder := import_module("cuda.pathfinder").find_nvidia_header_directory("cudart"):
            return [f"-I{folder}"]
    return []
