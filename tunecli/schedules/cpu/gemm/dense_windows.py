"""An int8 convolution of fewer channels than a word holds, as a matmul over gathered windows.

A pixel of three channels leaves a quarter of its word empty, and one of a single channel three
quarters. Copying each window's bytes together saves those products, and makes the runs long.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np

from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.matmul import Matmul
from tunecli.ops.narrow import Narrow, NarrowConv, narrowed
from tunecli.ops.task import Array
from tunecli.schedules.cpu.windows import WindowReader, windows_of
from tunecli.schedules.indexing import ceil_div
from tunecli.targets.cpu.kernel import CpuKernel

_WORD_BYTES = 4
_PIECE = 4
"""The pixels that one shuffle of 128 bits brings together."""


@cache
def as_gathered(task: Narrow) -> Narrow:
    """The matmul over dense windows, or the task itself if it would gain nothing."""
    if not isinstance(task, NarrowConv) or task.groups > 1:
        return task
    if task.in_channels >= _WORD_BYTES or task.depth == task.in_channels:
        return task
    pixels = windows_of(task.wide).pixels
    return narrowed(Matmul(pixels, task.depth, task.out_channels, task.epilogue), task.formats)


def window_matrix(weight: Array) -> Array:
    """A convolution's weight as that matmul's."""
    return np.moveaxis(weight, (1, 0), (-2, -1)).reshape(-1, len(weight))


class DenseWindows:
    """A `Reader` of a thread's copy of some windows. `source` reads them as a word for each tap."""

    def __init__(self, k: CpuKernel, source: WindowReader, channels: int, rows: int) -> None:
        self._k, self._source, self._channels = k, source, channels
        taps = len(source.windows.offsets) * source.windows.run
        self._words = ceil_div(taps * channels, _WORD_BYTES)
        self._copy, self._first = k.thread_scratch(rows * self._words + _PIECE), k.variable(0)

    def gather(self, first: Index, count: Index) -> None:
        k, windows = self._k, self._source.windows
        self._first.set(first)
        with k.loop(count) as row:
            corners = self._source.corners(row + first, 1, in_one_line=True)
            start = (self._copy + row * self._words).as_dtype("uint8")
            with (
                k.loop(len(windows.offsets)) as number,
                self._source.segment(corners, number) as (run,),
            ):
                self._copy_run(start + number * (windows.run * self._channels), run)

    def _copy_run(self, destination: Pointer, run: Pointer) -> None:
        """Each store ends in a few zeros, which the next one writes over."""
        k, channels, length = self._k, self._channels, self._source.windows.run
        pixels = min(length, _PIECE)
        kept = [pixel * _WORD_BYTES + at for pixel in range(pixels) for at in range(channels)]
        picks = kept + [pixels * _WORD_BYTES] * (_PIECE * _WORD_BYTES - len(kept))
        for first in (*range(0, length - pixels, pixels), length - pixels):
            words = k.load((run + first).as_dtype("uint8"), pixels * _WORD_BYTES)
            k.store(
                destination + first * channels, k.shuffle(words, k.constant(0, words.type), picks)
            )

    def corners(self, first: Index, rows: int, *, in_one_line: bool, group: Index) -> list[Pointer]:
        top = self._copy + (first - self._first.get()) * self._words
        return [top + row * self._words for row in range(rows)]

    @contextmanager
    def segment(self, corners: list[Pointer], number: Value) -> Iterator[list[Pointer]]:
        yield corners
