"""Convolution over one, two or three spatial axes, channels last."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np

from tunecli.ops.digest import digest
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.task import Array, Operand, Shape, Task, dimensions, join_name
from tunecli.sizes import Size, at_most


@dataclass(frozen=True)
class Axis:
    """How a window slides along one spatial axis. Pads are never negative."""

    size: Size
    kernel: int = 1
    stride: int = 1
    pad_before: Size = 0
    pad_after: Size = 0
    dilation: int = 1

    @property
    def reach(self) -> int:
        """The inputs from a window's first tap to its last."""
        return (self.kernel - 1) * self.dilation + 1

    @cached_property
    def output(self) -> int:
        return (self.size + self.pad_before + self.pad_after - self.reach) // self.stride + 1

    @property
    def padded(self) -> bool:
        """Whether any window can have a tap outside the input."""
        return self.pad_before != 0 or not at_most(self.covered(self.output), self.size)

    def covered(self, outputs: int) -> int:
        """The padded inputs that this many neighbouring outputs read."""
        return (outputs - 1) * self.stride + self.reach


def window_name(axes: tuple[Axis, ...]) -> str:
    """The kernel, and any stride, padding and dilation, as a part of a task's name."""

    def part(letter: str, values: Shape, usual: int) -> str:
        if len(set(values)) > 1:
            return f"_{letter}{dimensions(values)}"
        return "" if values[0] == usual else f"_{letter}{dimensions(values[:1])}"

    pads = tuple(pad for axis in axes for pad in (axis.pad_before, axis.pad_after))
    return (
        part("k", tuple(axis.kernel for axis in axes), 0)
        + part("s", tuple(axis.stride for axis in axes), 1)
        + part("p", pads, 0)
        + part("d", tuple(axis.dilation for axis in axes), 1)
    )[1:]


def taps(x: Array, axes: tuple[Axis, ...], fill: float) -> Iterator[tuple[Shape, Array]]:
    """Each position in the window, with the channels-last input that every output sees there."""
    pads = [(0, 0), *((axis.pad_before, axis.pad_after) for axis in axes), (0, 0)]
    padded = np.pad(x.astype(np.float64), pads, constant_values=fill)
    for tap in np.ndindex(*(axis.kernel for axis in axes)):
        cuts = (
            slice(at * axis.dilation, at * axis.dilation + axis.output * axis.stride, axis.stride)
            for at, axis in zip(tap, axes, strict=True)
        )
        yield tap, padded[(slice(None), *cuts)]


@dataclass(frozen=True)
class Conv(Task):
    """`y[batch, *out, co] = epilogue(x[batch, *size, ci] * weight[co, ci / groups, *kernel])`."""

    kind: ClassVar[str] = "conv"
    batch: Size
    axes: tuple[Axis, ...]
    in_channels: int
    out_channels: int
    groups: int = 1
    epilogue: Epilogue = field(default_factory=Epilogue)
    planar_input: bool = False
    """`x` is `[batch, ci, *size]`, as a model's image arrives. Only with one group."""
    dtype: str = "float32"
    exact: bool = False
    """Its result reaches a comparison or a rounding, so only the direct sum may compute it."""

    @property
    def depthwise(self) -> bool:
        return self.groups == self.in_channels == self.out_channels > 1

    @property
    def pointwise(self) -> bool:
        """Whether it is a matmul of its pixels."""
        return self.groups == 1 and all(axis == Axis(axis.size) for axis in self.axes)

    @property
    def sizes(self) -> Shape:
        return tuple(axis.size for axis in self.axes)

    @property
    def kernel(self) -> Shape:
        return tuple(axis.kernel for axis in self.axes)

    @cached_property
    def output_shape(self) -> Shape:
        return (self.batch, *(axis.output for axis in self.axes), self.out_channels)

    @cached_property
    def depth(self) -> int:
        """The products that are summed into one output."""
        return math.prod(self.kernel) * self.in_channels // self.groups

    @property
    def name(self) -> str:
        return join_name(
            f"conv{len(self.axes)}d",
            f"n{dimensions((self.batch,))}" * (self.batch != 1),
            dimensions((*self.sizes, self.in_channels)),
            f"to{self.out_channels}",
            window_name(self.axes),
            f"g{self.groups}" * (self.groups != 1),
            "planar" * self.planar_input,
            self.epilogue.name,
            "exact" * self.exact,
            digest(self) if self.symbols else "",
            dtype=self.dtype,
        )

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.output_shape) * self.depth

    @cached_property
    def inputs(self) -> tuple[Operand, ...]:
        channels = (self.in_channels,)
        image = channels + self.sizes if self.planar_input else self.sizes + channels
        weight = (self.out_channels, self.in_channels // self.groups, *self.kernel)
        return (
            Operand("x", (self.batch, *image), self.dtype),
            Operand("weight", weight, self.dtype, constant=True),
            *self.epilogue.operands(self.output_shape, self.dtype),
        )

    @cached_property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("y", self.output_shape, self.dtype),)

    def deviation(self, operand: Operand) -> float:
        return self.depth**-0.5 if operand.name == "weight" else 1.0

    def reference(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        x = np.moveaxis(inputs["x"], 1, -1) if self.planar_input else inputs["x"]
        pixels, width = math.prod(self.output_shape[:-1]), self.in_channels // self.groups
        total = np.zeros((pixels, self.groups, self.out_channels // self.groups))
        for tap, seen in taps(x, self.axes, 0.0):
            weight = np.moveaxis(inputs["weight"], (0, 1), (-2, -1))[tap].astype(np.float64)
            weight = weight.reshape(self.groups, -1, width)
            grouped = seen.reshape(pixels, self.groups, width)
            if width == 1:
                total += grouped * weight[:, :, 0]
            else:
                total += (grouped.swapaxes(0, 1) @ weight.swapaxes(1, 2)).swapaxes(0, 1)
        return {"y": self.epilogue.reference(total.reshape(self.output_shape), inputs)}
