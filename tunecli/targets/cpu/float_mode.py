"""The processor's floating-point mode, in which a subnormal is either kept or read as zero.

A multiplication that meets a subnormal costs a hundred cycles on many chips, and in a long sum
its part is lost anyway. So kernels start with subnormals flushed, and all but the GEMMs and
convolutions switch that off.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from tunecli.ir.builder import Builder
from tunecli.ir.types import INDEX
from tunecli.targets.target import CpuTarget

_FPCR_FLUSH = 1 << 24
_MXCSR_STANDARD = 0x1F80
"""No traps, and rounding to nearest."""
_MXCSR_FLUSH = 0x8040
"""Flush-to-zero for results, and denormals-are-zero for operands."""


@contextmanager
def float_mode(k: Builder, target: CpuTarget, *, flush: bool) -> Iterator[None]:
    """Set this thread's mode for the body, and put the earlier one back afterwards."""
    if target.architecture == "aarch64":
        earlier = k.call("llvm.aarch64.get.fpcr", INDEX)
        mode = earlier | _FPCR_FLUSH if flush else earlier & ~_FPCR_FLUSH
        k.call("llvm.aarch64.set.fpcr", None, mode)
        yield
        k.call("llvm.aarch64.set.fpcr", None, earlier)
        return
    saved = k.local("int32", 2)
    k.call("llvm.x86.sse.stmxcsr", None, saved)
    k.store(saved + 1, _MXCSR_STANDARD | _MXCSR_FLUSH if flush else _MXCSR_STANDARD)
    k.call("llvm.x86.sse.ldmxcsr", None, saved + 1)
    yield
    k.call("llvm.x86.sse.ldmxcsr", None, saved)
