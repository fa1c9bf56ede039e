"""Host memory laid out as kernels like it."""

import contextlib
import mmap

import numpy as np

from tunecli.ops.task import Array

_LINE_PAIR = 128
_HUGE_PAGE = 2 << 20


def aligned_zeros(nbytes: int) -> Array:
    """Zeroed bytes that start on a cache line.

    Large blocks ask for huge pages: with small ones, streaming weights misses the TLB every 4 KB
    and the hardware prefetcher stops there too.
    """
    if nbytes < _HUGE_PAGE // 2:
        alignment, block = _LINE_PAIR, np.zeros(nbytes + _LINE_PAIR, np.uint8)
    else:
        alignment = _HUGE_PAGE
        pages = mmap.mmap(-1, nbytes + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        block = np.frombuffer(pages, np.uint8)
    start = -block.ctypes.data % alignment
    return block[start : start + nbytes]
