"""A narrow task's input as the tensor cores take it: rounded, channels last, and in whole words.

Launches of their own convert it into scratch, unless it can be read where it lies.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tunecli.ir.gpu.kernel import GpuKernel, Position
from tunecli.ir.gpu.launch import WARP
from tunecli.ir.values import Pointer, Value
from tunecli.ops.conv import Conv
from tunecli.ops.narrow import Narrow
from tunecli.ops.quantisation import LEAST_SPREAD, ROW_STEPS, TOPS
from tunecli.ops.rescaling import LEAST_FACTOR, LEAST_USED, MOST_STEPS, SPARE_LEVELS
from tunecli.ops.task import Array
from tunecli.schedules.cuda.floats import load_floats, rounded
from tunecli.schedules.cuda.sources import Windows, unravel
from tunecli.schedules.cuda.staging import VECTOR_BYTES
from tunecli.schedules.indexing import ceil_div, round_up
from tunecli.sizes import maximum, minimum

_RUN = 4
"""The channels that a thread converts at once. Even as bytes they fill a word."""
_THREADS = 128
_WARPS = _THREADS // WARP
_MOST_RANGE_BLOCKS = 256
_PADDING = VECTOR_BYTES // 4
_EVERY_BYTE = 0x01010101


@dataclass(frozen=True)
class NarrowInput:
    elements: Pointer
    zero: Pointer | None = None
    """The int32 zero point, or each row's."""
    scale: Pointer | None = None
    """The scale that was found at run time, or each row's."""
    padded: bool = False
    """The zero point is laid out by `with_padding`."""
    lost: Pointer | None = None
    """An int32 that is set if `x` had a value with no level. In that case it is followed by one
    for each output pixel and group, which is set if its window has such a value."""

    def padding(self) -> Pointer | None:
        """What windows read outside the image, if not zeros."""
        return (self.zero + _PADDING).as_dtype("uint8") if self.zero and self.padded else None


def dtype(task: Narrow) -> str:
    """What the product reads. It rounds a float32 to tf32 itself."""
    return task.formats.levels if task.formats.integer else task.formats.weight


def channels(task: Narrow) -> tuple[int, int, int]:
    """The groups, and the channels of each before and after they are padded."""
    groups = task.groups if isinstance(task, Conv) else 1
    own = task.channels[0] // groups
    return groups, own, round_up(own, _RUN)


def launches(task: Narrow) -> int:
    """How many come before the product."""
    _, own, padded = channels(task)
    if task.formats.x == dtype(task) and own == padded and not _is_planar(task):
        return 0
    finds_range = task.formats.scaling == "tensor" or "x" in task.formats.rescaled
    return 2 if task.formats.integer and finds_range else 1


def only_rounds(task: Narrow) -> bool:
    """Whether all that its input needs is rounding to 16 bits, which a product can do itself."""
    _, own, padded = channels(task)
    is_half = dtype(task) in ("float16", "bfloat16")
    return is_half and task.formats.x == "float32" and own == padded and not _is_planar(task)


def with_padding(zero: Array) -> Array:
    """The int32, and from `_PADDING` on a vector of it as bytes."""
    return np.append(
        np.repeat(zero, _PADDING), np.full(VECTOR_BYTES, zero, np.uint8).view(np.int32)
    )


def emit(k: GpuKernel, task: Narrow) -> NarrowInput:
    known = k.operands.get("x_zero")
    elements = _Conversion(k, task) if launches(task) else None
    if elements and "x" in task.formats.rescaled:
        return elements.by_calibration()
    if elements and task.formats.integer and known is None:
        return elements.by_rows() if task.formats.scaling == "rows" else elements.by_tensor()
    source = elements.by_constants() if elements else k.operands["x"]
    return NarrowInput(source, known, padded=True)


def to_levels(k: GpuKernel, scaled: Value, zero: Value, dtype: str) -> Value:
    """`round(scaled) + zero`, as int32 within what an unsigned dtype stores."""
    steps = k.intrinsic("roundeven", scaled) + k.cast(zero, "float32")
    return k.cast(k.minimum(k.maximum(steps, 0), TOPS[dtype]), "int32")


class _Conversion:
    def __init__(self, k: GpuKernel, task: Narrow) -> None:
        self.k, self.task = k, task
        self.groups, self.own, self.padded = channels(task)
        self.rows = task.inputs[0].size // task.channels[0]
        self.per_row = self.groups * self.padded // _RUN
        self.runs = self.rows * self.per_row
        self.result = k.scratch(self.runs * _RUN, dtype(task))

    def by_constants(self) -> Pointer:
        k = self.k
        with k.launch(ceil_div(self.runs, _THREADS), _THREADS, prepares=True) as at:
            run = at.block * _THREADS + at.thread
            with k.when(run < self.runs):
                x = self._x(run)
                if "x_gain" in k.operands:
                    scaled = x * self._of_channels("x_gain", run)
                    x = to_levels(k, scaled, k.load(k.operands["x_zero"]), dtype(self.task))
                self._store(run, x)
        return self.result

    def by_rows(self) -> NarrowInput:
        """A warp takes each row."""
        k = self.k
        zeros, scales = k.scratch(self.rows, "int32"), k.scratch(self.rows)

        def smoothed(run: Value) -> Value:
            centred = self._x(run) - self._of_channels("x_mean", run)
            return centred * self._of_channels("x_gain", run)

        with k.launch(ceil_div(self.rows, _WARPS), _THREADS, prepares=True) as at:
            row = at.block * _WARPS + at.warp
            with k.when(row < self.rows):
                runs = (row * self.per_row + at.lane, (row + 1) * self.per_row, WARP)
                low, high = self._range(smoothed, *runs)
                gain = ROW_STEPS / k.maximum(high - low, LEAST_SPREAD)
                zero = to_levels(k, -low * gain, k.constant(0), "uint8")
                with k.when(at.lane.eq(0)):
                    k.store(zeros + row, zero)
                    k.store(scales + row, 1 / gain)
                with k.loop(*runs) as run:
                    self._store(run, to_levels(k, smoothed(run) * gain, zero, "uint8"))
        return NarrowInput(self.result, zeros, scales)

    def by_tensor(self) -> NarrowInput:
        """As DynamicQuantizeLinear."""
        k = self.k
        zeros, scales = k.scratch(2 * _PADDING, "int32"), k.scratch(1)
        for at, low, high in self._with_range(self._x):
            scale = (high - low) / TOPS["uint8"]
            scale = k.select(scale.eq(0), 1.0, scale)
            zero = to_levels(k, -low / scale, k.constant(0), "uint8")
            self._publish(at, zeros, zero, scales, scale)
            with self._shared_out(at, self.runs) as run:
                self._store(run, to_levels(k, self._x(run) / scale, zero, "uint8"))
        return NarrowInput(self.result, zeros, scales, padded=True)

    def by_calibration(self) -> NarrowInput:
        """With the calibrated scale where it suits the call, by the rules of `ops/rescaling.py`."""
        k, task, top = self.k, self.task, TOPS["uint8"]
        assert isinstance(task, Conv)
        windows = Windows(task)
        zeros, scales = k.scratch(2 * _PADDING, "int32"), k.scratch(1)
        lost = k.scratch(1 + windows.edge * self.groups, "int32")

        def steps(run: Value) -> Value:
            return self._x(run) * self._of_channels("x_gain", run)

        def is_kept(values: Value) -> Value:
            return k.intrinsic("fabs", values) < MOST_STEPS

        def kept_steps(run: Value) -> Value:
            values = steps(run)
            return k.select(is_kept(values), values, 0.0)

        def count_of_lost(run: Value) -> Value:
            return k.select(is_kept(steps(run)), 0.0, 1.0)

        for at, low, high, _, most_lost in self._with_range(kept_steps, count_of_lost):
            calibrated, any_lost = k.load(k.operands["x_zero"]), most_lost > 0
            low, high, offset = (k.cast(own, "float64") for own in (low, high, calibrated))
            too_wide = k.maximum(-low - offset, high + offset - top) > 0.5
            too_narrow = (high > low) & (high - low < LEAST_USED["uint8"])
            unfit = any_lost | too_wide | too_narrow
            factor = k.maximum((high - low) / (top - SPARE_LEVELS), LEAST_FACTOR)
            zero = k.select(unfit, k.cast(k.intrinsic("ceil", -low / factor), "int32"), calibrated)
            scale = k.select(unfit, k.cast(factor, "float32"), 1.0)
            self._publish(at, zeros, zero, scales, scale)
            k.store(lost, k.cast(any_lost, "int32"), (at.block | at.thread).eq(0))
            with self._shared_out(at, self.runs) as run:
                self._store(run, to_levels(k, kept_steps(run) / scale, zero, "uint8"))
            # An integer sum cannot carry a NaN, so this finds the outputs that one reaches.
            with k.when(any_lost), self._shared_out(at, windows.edge * self.groups) as item:
                pixel, group = unravel(item, (windows.edge, self.groups))
                reached = k.variable(False, any_lost.type)
                with k.loop(k.constant(0, k.index), windows.depth) as depth:
                    place, inside = windows.locate(group, pixel, depth)
                    gain = k.load(k.operands["x_gain"] + (group * self.own + depth % self.own))
                    x = k.load(k.operands["x"] + place, mask=inside)
                    reached.set(reached.get() | ~is_kept(x * gain))
                k.store(lost + (item + 1), k.cast(reached.get(), "int32"))
        return NarrowInput(self.result, zeros, scales, padded=True, lost=lost)

    def _with_range(self, *sources: Callable[[Value], Value]) -> Iterator[tuple[Any, ...]]:
        """Emits a `for` body as a launch that has its position, and both ends of each source.

        Warps first find the ranges of their shares, in a launch before it.
        """
        k, count = self.k, len(sources)
        ends = k.scratch(2 * count * _WARPS * _MOST_RANGE_BLOCKS)
        with k.launch(self._blocks, _THREADS, prepares=True) as at:
            shares = at.block * _THREADS + at.thread, self.runs, self._blocks * _THREADS
            for number, source in enumerate(sources):
                found, warp = k.joined(self._range(source, *shares)), at.block * _WARPS + at.warp
                k.store(ends + 2 * (warp * count + number), found, at.lane.eq(0))
        # An empty image may still have padding to read.
        with k.launch(maximum(self._blocks, 1), _THREADS, prepares=True) as at:
            ranges: list[Value] = []
            for number in range(count):
                pairs = partial(_pair_of_warp, k, ends + 2 * number, count)
                ranges += self._range(pairs, at.lane, self._blocks * _WARPS, WARP)
            yield at, *ranges

    @property
    def _blocks(self) -> int:
        return minimum(ceil_div(self.runs, _THREADS), _MOST_RANGE_BLOCKS)

    def _shared_out(self, at: Position, count: int) -> AbstractContextManager[Value]:
        return self.k.loop(
            at.block * _THREADS + at.thread, count, maximum(self._blocks, 1) * _THREADS
        )

    def _publish(
        self, at: Position, zeros: Pointer, zero: Value, scales: Pointer, scale: Value
    ) -> None:
        k = self.k
        with k.when((at.block | at.thread).eq(0)):
            k.store(zeros, zero)
            k.store(zeros + _PADDING, k.broadcast(zero * _EVERY_BYTE, _PADDING))
            k.store(scales, scale)

    def _range(
        self, values: Callable[[Value], Value], first: Value, end: Value | int, step: int
    ) -> tuple[Value, Value]:
        """The least and the greatest of zero and a warp's values. The latter is NaN if any is."""
        k = self.k
        least, greatest, lost = (k.variable(0.0) for _ in range(3))
        with k.loop(first, end, step) as at:
            for value in k.lanes(values(at)):
                least.set(k.minimum(least.get(), value))
                greatest.set(k.maximum(greatest.get(), value))
                lost.set(k.fma(value, 0.0, lost.get()))
        low, high = least.get(), greatest.get() + lost.get()
        for distance in (1, 2, 4, 8, 16):
            low, other = k.minimum(low, k.swap(low, distance)), k.swap(high, distance)
            high = k.select(other.ne(other), other, k.maximum(high, other))
        return low, high

    def _x(self, run: Value) -> Value:
        task, x, row = self.task, self.k.operands["x"], run // self.per_row
        if not (isinstance(task, Conv) and task.planar_input):
            return self._read(x + row * task.channels[0], run, 1)
        pixels = math.prod(task.sizes)
        image, pixel = unravel(row, (task.batch, pixels))
        return self._read(x + (image * (self.own * pixels) + pixel), run, pixels)

    def _of_channels(self, name: str, run: Value) -> Value:
        return self._read(self.k.operands[name], run, 1)

    def _read(self, row: Pointer, run: Value, stride: int) -> Value:
        """A run's channels as float32. Those that pad a group are zero."""
        k = self.k
        group, first = unravel(run % self.per_row * _RUN, (self.groups, self.padded))
        if stride == 1 and self.own == self.padded:
            return load_floats(k, row + (group * self.own + first), _RUN)
        values = []
        for channel in (first + lane for lane in range(_RUN)):
            place = (group * self.own + k.minimum(channel, self.own - 1)) * stride
            values.append(k.select(channel < self.own, load_floats(k, row + place, 1), 0.0))
        return k.joined(values)

    def _store(self, run: Value, values: Value) -> None:
        stored = rounded(self.k, values, self.result.dtype)
        self.k.store((self.result + run * _RUN).as_dtype(stored.type.dtype), stored)


def _pair_of_warp(k: GpuKernel, first: Pointer, pairs: int, warp: Value) -> Value:
    return k.load(first + 2 * pairs * warp, 2)


def _is_planar(task: Narrow) -> bool:
    return isinstance(task, Conv) and task.planar_input
