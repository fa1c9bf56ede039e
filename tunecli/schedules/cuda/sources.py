"""Where the operands of a matrix product lie in global memory.

Both are seen alike: an *edge* (the rows of `a`, the columns of `b`) by the *depth* that is summed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import Protocol

import numpy as np

from tunecli.ir.gpu.launch import OPERAND_ALIGNMENT
from tunecli.ir.values import Index, Value
from tunecli.ops.conv import Conv
from tunecli.ops.strided import dense_strides
from tunecli.ops.task import Array, Shape
from tunecli.schedules.indexing import dot
from tunecli.sizes import Size, terms_of


class OperandSource(Protocol):
    @property
    def name(self) -> str:
        """The task's operand."""

    @property
    def edge(self) -> int: ...

    @property
    def depth(self) -> int: ...

    @property
    def depth_contiguous(self) -> bool:
        """Whether neighbours in memory differ in depth, and not along the edge."""

    @property
    def run(self) -> int:
        """A power of two: that many neighbours always start on a multiple of it."""

    @property
    def coordinates(self) -> int:
        """The indices that a thread keeps for each place on the edge."""

    def locate(self, batch: Value, edge: Value, depth: Value) -> tuple[Value, Value | None]:
        """An element's offset, and whether it is stored at all where some are padding."""


@dataclass(frozen=True)
class Strided:
    name: str
    edge: int
    depth: int
    edge_stride: int
    depth_stride: int
    batch: Shape
    batch_strides: Shape
    depth_contiguous: bool
    coordinates: int = 1

    @property
    def run(self) -> int:
        axes = [(self.depth, self.depth_stride), (self.edge, self.edge_stride)]
        (length, step), other = axes if self.depth_contiguous else axes[::-1]
        outer = (other, *zip(self.batch, self.batch_strides, strict=True))
        return (
            aligned_run(length, *(stride for size, stride in outer if size != 1))
            if step == 1
            else 1
        )

    def locate(self, batch: Value, edge: Value, depth: Value) -> tuple[Value, None]:
        start = edge * self.edge_stride + dot(unravel(batch, self.batch), self.batch_strides)
        return start + depth * self.depth_stride, None


@dataclass(frozen=True)
class Windows:
    """A convolution's input as a matrix that is never stored: output pixels by taps and channels.

    The batch is the group.
    """

    task: Conv
    name: str = "x"

    @property
    def edge(self) -> int:
        return math.prod(self.task.output_shape[:-1])

    @property
    def depth(self) -> int:
        return self.task.depth

    @property
    def depth_contiguous(self) -> bool:
        return not self.task.planar_input

    @property
    def run(self) -> int:
        return 1 if self.task.planar_input else aligned_run(self._channels)

    @property
    def coordinates(self) -> int:
        return 1 + sum(axis.padded for axis in self.task.axes)

    @property
    def _channels(self) -> int:
        return self.task.in_channels // self.task.groups

    def locate(self, batch: Value, edge: Value, depth: Value) -> tuple[Value, Value | None]:
        task = self.task
        image_stride, *strides = dense_strides(task.inputs[0].shape)
        channel_stride = strides.pop(0 if task.planar_input else -1)
        image, *pixel = unravel(edge, task.output_shape[:-1])
        *tap, channel = unravel(depth, (*task.kernel, self._channels))
        corner = [
            at * axis.stride - axis.pad_before for at, axis in zip(pixel, task.axes, strict=True)
        ]
        within = [at * axis.dilation for at, axis in zip(tap, task.axes, strict=True)]
        # The first sum is the same all along the depth, and the second for all pixels.
        start = image * image_stride + dot(corner, strides) + batch * self._channels
        offset = start + (channel * channel_stride + dot(within, strides))
        places = zip(corner, within, task.axes, strict=True)
        return offset, every(*(at + step < axis.size for at, step, axis in places if axis.padded))


@dataclass(frozen=True)
class PackByColumns:
    """To `[columns, depth]`, padded with zeros. A depth is the taps, and then the channels."""

    depth: int
    channels: int | None = None
    """Of a convolution's tap, once they are padded. None for a matmul."""

    def __call__(self, weight: Array) -> Array:
        if self.channels is None:
            return np.ascontiguousarray(np.pad(weight.T, ((0, 0), (0, self.depth - len(weight)))))
        taps = np.moveaxis(weight, 1, -1)
        packed = np.zeros((len(taps), self.depth), weight.dtype)
        taps = taps.reshape(len(taps), -1, taps.shape[-1])
        places = np.arange(taps.shape[1])[:, None] * self.channels + np.arange(taps.shape[2])
        packed[:, places] = taps
        return packed


def aligned_run(*sizes: Size) -> int:
    """The largest power of two that divides them all, up to what an operand's start allows."""
    return math.gcd(
        OPERAND_ALIGNMENT, *(multiple for size in sizes for multiple, _ in terms_of(size))
    )


def unravel(index: Value, shape: Sequence[Index]) -> list[Value]:
    """A row-major index's coordinates. The first one is not wrapped."""
    coordinates = []
    for size in reversed(shape[1:]):
        coordinates.append(index % size)
        index //= size
    return [index, *reversed(coordinates)] if shape else []


def every(*conditions: Value | None) -> Value | None:
    """All of them at once. None is a condition that always holds."""
    needed = [condition for condition in conditions if condition is not None]
    return reduce(and_, needed) if needed else None
