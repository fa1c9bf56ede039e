"""A convolution's input as the left operand of a product, without ever building that matrix.

A row is an output pixel. Its depth is cut into segments, each a run of evenly spaced inputs.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Protocol, TypeVar

from tunecli.ir.types import FLOAT32
from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.conv import Axis, Conv
from tunecli.ops.matmul import Matmul
from tunecli.ops.strided import dense_strides
from tunecli.ops.task import Shape
from tunecli.schedules.cpu.blocks import Split, copy, unravel, vector_steps, within
from tunecli.schedules.indexing import dot
from tunecli.sizes import Size, symbols_in, typical
from tunecli.targets.cpu.kernel import CpuKernel

_SHORT_RUN = 16
_COPIED_FLOATS_PER_ITEM = 8192


@dataclass(frozen=True)
class Windows:
    """How the product walks a convolution. A matmul is a pointwise convolution of one line."""

    given: Conv

    @cached_property
    def copied(self) -> bool:
        """With few channels, padding a copy once is cheaper than checking every short run."""
        conv = self.given
        short = conv.planar_input or (conv.groups == 1 and conv.in_channels < _SHORT_RUN)
        return short and any(axis.padded for axis in conv.axes)

    @cached_property
    def conv(self) -> Conv:
        """The convolution of the copy, where there is one."""
        if not self.copied:
            return self.given
        axes = (
            replace(
                axis, size=axis.size + axis.pad_before + axis.pad_after, pad_before=0, pad_after=0
            )
            for axis in self.given.axes
        )
        return replace(self.given, axes=tuple(axes))

    @cached_property
    def checked(self) -> bool:
        """Whether a segment can lie in the padding."""
        return any(axis.padded for axis in self.conv.axes)

    @cached_property
    def pixels(self) -> int:
        return math.prod(self.conv.output_shape[:-1])

    @cached_property
    def pitches(self) -> tuple[int, ...]:
        """Of the batch, the channel and each spatial axis."""
        strides = dense_strides(self.conv.inputs[0].shape)
        return strides if self.conv.planar_input else (strides[0], strides[-1], *strides[1:-1])

    @cached_property
    def _depth_axes(self) -> list[tuple[int, int, int]]:
        """The weight's depth axes from the outermost in: number, size and step in the input."""
        conv = self.conv
        channel = (1, conv.in_channels // conv.groups, self.pitches[1])
        spatial = [
            (2 + number, axis.kernel, axis.dilation * pitch)
            for number, (axis, pitch) in enumerate(zip(conv.axes, self.pitches[2:], strict=True))
        ]
        if not conv.planar_input:
            return [*spatial, channel]
        # Along a line, overlapping windows share inputs, and LLVM spills sums to keep those.
        if len(spatial) > 1 and conv.axes[-1].stride < conv.axes[-1].kernel <= conv.axes[-2].kernel:
            spatial[-2:] = spatial[-1], spatial[-2]
        return sorted([channel, *spatial], key=lambda axis: axis[1] > 1)

    @property
    def weight_order(self) -> tuple[int, ...]:
        return (*(number for number, _, _ in self._depth_axes), 0)

    @cached_property
    def _run(self) -> tuple[int, int, int]:
        """A run's length and step, and how many outer axes are left to count segments."""
        *outer, (_, length, step) = self._depth_axes
        while outer and not self.checked and (outer[-1][1] == 1 or outer[-1][2] == length * step):
            length *= outer.pop()[1]
        return length, step, len(outer)

    @property
    def run(self) -> int:
        return self._run[0]

    @property
    def step(self) -> int:
        return self._run[1]

    @cached_property
    def offsets(self) -> list[int]:
        """Where each segment starts in a window."""
        outer = self._depth_axes[: self._run[2]]
        starts = ([at * step for at in range(size)] for _, size, step in outer)
        return [sum(parts) for parts in itertools.product(*starts)]

    def evenly_spaced(self, tiles: Split) -> bool:
        """Whether no tile leaves its line, so that one address register serves all its rows."""
        line = self.conv.axes[-1].output
        return line == self.pixels or (len(tiles.sizes) == 1 and line % tiles.largest == 0)


@cache
def windows_of(task: Conv | Matmul) -> Windows:
    if isinstance(task, Matmul):
        return Windows(Conv(1, (Axis(task.m),), task.k, task.n, epilogue=task.epilogue))
    if not task.planar_input and all(
        axis == Axis(axis.size, dilation=axis.dilation) for axis in task.axes
    ):
        return Windows(replace(task, batch=1, axes=(Axis(task.batch * math.prod(task.sizes)),)))
    return Windows(task)


@dataclass(frozen=True)
class Padding:
    """What a tap outside the input reads, where that is not just zero."""

    word: Value
    counts: Value
    """Whether it adds anything to the sums."""


Corners = TypeVar("Corners")


class Reader(Protocol[Corners]):
    """Where the rows of a tile's left operand are."""

    def corners(self, first: Index, rows: int, *, in_one_line: bool, group: Index) -> Corners: ...
    def segment(self, corners: Corners, number: Value) -> AbstractContextManager[list[Pointer]]: ...


class WindowReader:
    """Emits the addresses of windows. Make it outside any parallel loop."""

    def __init__(
        self, k: CpuKernel, windows: Windows, x: Pointer, padding: Padding | None = None
    ) -> None:
        self.k, self.windows = k, windows
        self._counts = padding.counts if padding else False
        word = k.broadcast(padding.word if padding else k.constant(0, FLOAT32), k.target.lanes)
        self._x = _padded_copy(k, windows, x, word) if windows.copied else x
        self._offsets = _table(k, windows.offsets)
        if windows.checked:
            self._zeros = k.thread_scratch(windows.run)
            _fill(k, self._zeros, windows.run, word)

    def corners(
        self, first: Index, rows: int, *, in_one_line: bool, group: Index = 0
    ) -> list["Corner"]:
        """Where the windows of a tile's pixels begin."""
        k, conv, pitches = self.k, self.windows.conv, self.windows.pitches
        x = self._x + group * (conv.in_channels // conv.groups)

        shape = conv.output_shape[:-1]

        def corner(coordinates: list[Index]) -> Corner:
            image, *position = coordinates
            starts = [
                at * axis.stride - axis.pad_before
                for at, axis in zip(position, conv.axes, strict=True)
            ]
            return Corner(x + (image * pitches[0] + dot(starts, pitches[2:])), starts)

        pixels = [unravel(k.unify(first)[0], shape)]
        if not in_one_line:
            for row in range(1, rows):
                if conv.symbols:
                    pixels.append(_next_pixel(k, pixels[-1], shape))
                else:
                    pixels.append(unravel(k.unify(first + row)[0], shape))
            return [corner(pixel) for pixel in pixels]
        left, stride = corner(pixels[0]), conv.axes[-1].stride
        return [
            Corner(left.pointer + step * pitches[-1], [*left.starts[:-1], left.starts[-1] + step])
            for step in range(0, rows * stride, stride)
        ]

    @contextmanager
    def segment(self, corners: list["Corner"], number: Value) -> Iterator[list[Pointer]]:
        """Each row's run. The body is skipped where all of them lie in the padding."""
        k, conv = self.k, self.windows.conv
        offset = k.load(self._offsets + number) if len(self.windows.offsets) > 1 else 0
        runs = [corner.pointer + offset for corner in corners]
        if not self.windows.checked:
            yield runs
            return
        tap = unravel(number, conv.kernel)
        needed: Value | bool = self._counts
        for row, corner in enumerate(corners):
            inside: Value | bool = True
            for axis, start, at in zip(conv.axes, corner.starts, tap, strict=True):
                if axis.padded:
                    inside = within(k, start + at * axis.dilation, axis.size) & inside
            runs[row] = k.select(k.unify(inside)[0], runs[row], self._zeros)
            needed = needed | inside
        with k.when(needed):
            yield runs


@dataclass(frozen=True)
class Corner:
    """A window's first tap, which may lie in the padding: its address and its coordinates."""

    pointer: Pointer
    starts: list[Index]


def _next_pixel(k: CpuKernel, pixel: list[Index], shape: Shape) -> list[Index]:
    """Counting on is quicker than dividing by an open size."""
    following, carry = list(pixel), k.constant(1)
    for axis in reversed(range(len(shape))):
        if shape[axis] != 1:
            at = carry + pixel[axis]
            wraps = at.eq(shape[axis])
            following[axis], carry = k.select(wraps, 0, at), k.cast(wraps, "int64")
    return following


def _table(k: CpuKernel, sizes: list[Size]) -> Pointer:
    if not symbols_in(sizes):
        return k.table(sizes)
    table = k.local("int64", len(sizes))
    for position, size in enumerate(sizes):
        k.store(table + position, size)
    return table


def _fill(k: CpuKernel, destination: Pointer, count: Size, word: Value) -> None:
    for start, mask in vector_steps(k, count):
        k.store(destination + start, word, mask)


def _padded_copy(k: CpuKernel, windows: Windows, x: Pointer, word: Value) -> Pointer:
    given, padded = windows.given, windows.conv
    images = given.batch * (given.in_channels if given.planar_input else 1)
    pixel = 1 if given.planar_input else given.in_channels
    *outer, last = given.axes
    line = padded.sizes[-1] * pixel
    lines = (images, *padded.sizes[:-1])
    blocks = Split.at_most(
        math.prod(lines), max(_COPIED_FLOATS_PER_ITEM // max(typical(line), 1), 1)
    )
    result = k.shared_scratch(blocks.total * line)
    pitches = dense_strides((images, *given.sizes, pixel))[:-2]
    with k.parallel(blocks.parts) as block, blocks.loop(k, block) as number:
        image, *position = unravel(number, lines)
        source = [at - axis.pad_before for at, axis in zip(position, outer, strict=True)]
        inside = within(k, image, images)
        for at, axis in zip(source, outer, strict=True):
            inside &= within(k, at, axis.size)
        destination = result + number * line
        with k.when(inside):
            before, size = last.pad_before * pixel, last.size * pixel
            _fill(k, destination, before, word)
            copy(k, destination + before, x + dot([image, *source], pitches), size)
            _fill(k, destination + (before + size), line - before - size, word)
        with k.when(~inside):
            _fill(k, destination, line, word)
    return result
