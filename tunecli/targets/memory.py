"""Host memory laid out as kernels like it."""

import mmap

import numpy as np

from tunecli.ops.task import Array
from tunecli.targets.cpu.system import ask_for_huge_pages

_LINE_PAIR = 128
HUGE_PAGE = 2 << 20


def aligned_zeros(nbytes: int) -> Array:
    """Zeroed bytes that start on a cache line. Large blocks ask for huge pages."""
    if nbytes < HUGE_PAGE // 2:
        alignment, block = _LINE_PAIR, np.zeros(nbytes + _LINE_PAIR, np.uint8)
    else:
        alignment = HUGE_PAGE
        pages = mmap.mmap(-1, nbytes + 2 * HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        ask_for_huge_pages(pages)
        block = np.frombuffer(pages, np.uint8)
    start = -block.ctypes.data % alignment
    return block[start : start + nbytes]
