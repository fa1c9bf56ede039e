"""Host memory that shows when a kernel has strayed."""

import ctypes
import math
import mmap
from functools import cache

import numpy as np

from tunecli.ops.task import Array, Shape, numpy_type
from tunecli.targets.cpu.system import ask_for_huge_pages

GUARD_BYTES = 16 << 10
_HUGE_PAGE = 2 << 20
_LINE_BYTES = 64
_DIGEST_WORDS = 512

# Repeated, each is a NaN at every float width, so a stray read spoils the result. They differ
# because a NaN keeps its bits through arithmetic: one copied from guard to guard must show.
_INPUT_GUARD = 0x7FF9
_OUTPUT_GUARD = 0x7FFA
POISON = 0x7FFB


class GuardedBuffer:
    """An array between two guards of a known pattern, which lie between unmapped fences.

    `raw` is the bytes of a guard, the array and the other guard. The array starts on a cache line,
    `GUARD_BYTES` into them. A `tight` one instead ends at the fence, as a caller's array may, so
    that a read past its end faults even if the value is never used.
    """

    def __init__(self, shape: Shape, dtype: str, *, writable: bool, tight: bool = False) -> None:
        self.writable = writable
        self.nbytes = math.prod(shape) * numpy_type(dtype).itemsize
        size = (1 if tight else 2) * GUARD_BYTES + _round_up(self.nbytes, 8 * _DIGEST_WORDS)
        self.raw, self.footprint_bytes = _fenced_bytes(size, tight)
        self._start = start = size - self.nbytes if tight else GUARD_BYTES
        self.array: Array = self.raw[start:][: self.nbytes].view(dtype).reshape(shape)
        for guard in (self.raw[: start // 2 * 2], self.raw[(start + self.nbytes) // 2 * 2 :]):
            guard.view(np.uint16).fill(_OUTPUT_GUARD if writable else _INPUT_GUARD)
        self._guards = self._read_guards()
        self._digest = b""

    @classmethod
    def holding(cls, values: Array, tight: bool = False) -> "GuardedBuffer":
        """An input, which a kernel must leave as it is."""
        buffer = cls(values.shape, values.dtype.name, writable=False, tight=tight)
        buffer.array[...] = values
        buffer._digest = buffer._read_digest()
        return buffer

    @property
    def address(self) -> int:
        return self.raw.ctypes.data + self._start

    def poison(self) -> None:
        """Fill with NaNs, but for the last byte of an odd size."""
        self.raw[self._start :][: self.nbytes // 2 * 2].view(np.uint16).fill(POISON)

    def damage(self, name: str) -> str | None:
        """What a kernel did here that it should not have, if anything."""
        before, after = self._read_guards()
        if before != self._guards[0]:
            return f"the kernel wrote before the start of {name}"
        if after != self._guards[1]:
            return f"the kernel wrote past the end of {name}"
        if not self.writable and self._read_digest() != self._digest:
            return f"the kernel changed its input {name}"
        return None

    def _read_guards(self) -> tuple[bytes, bytes]:
        return self.raw[: self._start].tobytes(), self.raw[self._start + self.nbytes :].tobytes()

    def _read_digest(self) -> bytes:
        # Sums of blocks take one pass at memory speed, and no second copy of the weights.
        return self.raw.view(np.uint64).reshape(-1, _DIGEST_WORDS).sum(axis=1).tobytes()


def _fenced_bytes(size: int, tight: bool) -> tuple[Array, int]:
    """Bytes with pages on each side that fault when touched, and the memory that they take."""
    # Buffers that all began at one offset in a page would compete for the same cache sets, as a
    # model's do not.
    offset = size // 4096 * 5 % 61 * _LINE_BYTES
    # A compiled model keeps its weights and activations in huge pages.
    huge = size >= _HUGE_PAGE // 4
    usable = _round_up(offset + size, _HUGE_PAGE if huge else mmap.PAGESIZE)
    region = mmap.mmap(-1, usable + 3 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    whole = np.frombuffer(region, np.uint8)
    start = _HUGE_PAGE + -whole.ctypes.data % _HUGE_PAGE
    for fence in (whole[:start], whole[start + usable :]):
        if _libc().mprotect(ctypes.c_void_p(fence.ctypes.data), ctypes.c_size_t(fence.size), 0):
            raise OSError(ctypes.get_errno(), "cannot protect the pages around a buffer")
    if huge:
        ask_for_huge_pages(region, start, usable)
    return whole[start + (usable - size if tight else offset) :][:size], usable


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
