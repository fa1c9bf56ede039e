"""Kernels that put the caches in a chosen state. Each takes an address and a length in bytes."""

from tunecli.ir.types import INDEX, INT32
from tunecli.ir.values import Pointer, Value
from tunecli.ops.task import Operand
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.target import CpuTarget

FLUSH, SWEEP, REWRITE = "tunecli_cache_flush", "tunecli_cache_sweep", "tunecli_cache_rewrite"

_LINE = 64
_PIECES_A_THREAD = 4


def cache_modules(target: CpuTarget) -> list[str]:
    modules = []
    for symbol, emit in ((FLUSH, _flush), (SWEEP, _sweep), (REWRITE, _rewrite)):
        k = CpuKernel([Operand(name, (), "uint8") for name in ("start", "length")], target)
        emit(k, k.operands["start"], k.address(k.operands["length"]))
        modules.append(k.module_text(symbol))
    return modules


def _flush(k: CpuKernel, start: Pointer, length: Value) -> None:
    """Send the bytes from every cache back to memory."""
    arm = k.target.architecture == "aarch64"
    with k.parallel(k.target.threads * _PIECES_A_THREAD) as piece:
        with k.loop(*_piece(k, length, piece), _LINE) as offset:
            line = start + offset
            if arm:
                k.statement(
                    f'call void asm sideeffect "dc civac, $0", "r,~{{memory}}"({line.typed})'
                )
            elif "clflushopt" in k.target.features:
                k.call("llvm.x86.clflushopt", None, line)
            else:
                k.call("llvm.x86.sse2.clflush", None, line)
        if arm:
            k.call("llvm.aarch64.dsb", None, k.constant(15, INT32))
        else:
            k.call("llvm.x86.sse2.mfence", None)


def _sweep(k: CpuKernel, start: Pointer, length: Value) -> None:
    """Have every thread read all the bytes, which pushes what it held out of its own caches."""
    with k.loop(0, length, _LINE) as offset:
        _read(k, start + offset)
    with k.parallel(k.target.threads):
        pass


def _rewrite(k: CpuKernel, start: Pointer, length: Value) -> None:
    """Leave the bytes as a kernel that had just computed them would, each thread with its share."""
    with (
        k.parallel(k.target.threads * _PIECES_A_THREAD) as piece,
        k.loop(*_piece(k, length, piece), _LINE) as offset,
    ):
        line = start + offset
        k.statement(f"store volatile {_read(k, line).typed}, {line.typed}")


def _piece(k: CpuKernel, length: Value, piece: Value) -> tuple[Value, Value]:
    lines, pieces = (length + (_LINE - 1)) // _LINE, k.target.threads * _PIECES_A_THREAD
    return lines * piece // pieces * _LINE, lines * (piece + 1) // pieces * _LINE


def _read(k: CpuKernel, line: Pointer) -> Value:
    return k.emit(INDEX, f"load volatile i64, {line.typed}")
