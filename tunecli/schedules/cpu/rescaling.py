"""The guard of calibrated scales: a kernel notes what it rounds, and rounds again if it must.

`ops/rescaling.py` has the rules. In a usual call the guard costs an instruction or two for each
vector that is stored, and the threads agree that all is well at the barrier that they pass anyway.
"""

import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tunecli.ir.math import any_lane, ceil
from tunecli.ir.types import Type
from tunecli.ir.values import Pointer, Value
from tunecli.ops.conv import Conv
from tunecli.ops.narrow import Narrow
from tunecli.ops.quantisation import TOPS
from tunecli.ops.rescaling import (
    CLIPPED_WEIGHT,
    LEAST_FACTOR,
    LEAST_USED,
    MOST_STEPS,
    SPARE_LEVELS,
)
from tunecli.schedules.cpu.blocks import unravel, within
from tunecli.schedules.narrow_epilogue import Encoding
from tunecli.sizes import Size
from tunecli.targets.cpu.kernel import CpuKernel

_LOW, _HIGH, _LOST = range(3)


class Extremes:
    """The least and the greatest steps that this thread has rounded, and whether it met a NaN."""

    def __init__(self, k: CpuKernel, dtype: str, *, in_registers: bool) -> None:
        self.k, self.dtype, self._lanes = k, dtype, k.target.lanes
        size = 3 * self._lanes
        self._vectors = k.local("float32", size) if in_registers else k.thread_scratch(size)
        for which in (_LOW, _HIGH, _LOST):
            self._update(which, k.constant(0, Type("float32", self._lanes)))

    def note(self, low: Value | None, high: Value) -> None:
        if low is not None:
            self._update(_LOW, self.k.minimum(self._load(_LOW, low.type.lanes), low))
        self._update(_HIGH, self.k.maximum(self._load(_HIGH, high.type.lanes), high))

    def without_lost(self, steps: Value) -> tuple[Value, Value]:
        """The steps with zero in place of each that has no level, and the mask of those."""
        k = self.k
        lost = ~(k.intrinsic("fabs", steps) < MOST_STEPS)
        with k.when(any_lane(k, lost)):
            self.note_lost()
        return k.select(lost, 0.0, steps), lost

    def note_lost(self) -> None:
        self._update(_LOST, self.k.constant(1, Type("float32", self._lanes)))

    def votes(self, zero: Value) -> tuple[Value, Value]:
        """Whether these steps spread widely enough, and whether any of them did not fit."""
        k, (low, high, lost) = self.k, map(self._load, (_LOW, _HIGH, _LOST))
        unfit = (k.maximum(*self.overshoots(low, high, zero)) > 0.5) | (lost > 0)
        return any_lane(k, high - low >= LEAST_USED[self.dtype]), any_lane(k, unfit)

    def overshoots(self, low: Value, high: Value, zero: Value) -> tuple[Value, Value]:
        offset = self.k.cast(zero, "float32")
        return -low - offset, high + offset - TOPS[self.dtype]

    def of_team(self) -> tuple[Value, Value, Value]:
        """The least and the greatest steps of all threads, and whether any met a NaN."""
        k, own = self.k, self.k.constant(0, Type("float32", 4))
        for lane, vector in enumerate((-self._load(_LOW), self._load(_HIGH), self._load(_LOST))):
            own = k.insert(own, lane, k.fold_lanes(vector, k.maximum))
        found = k.over_team(own, k.maximum)
        return -k.extract(found, _LOW), k.extract(found, _HIGH), k.extract(found, _LOST) > 0

    def _load(self, which: int, lanes: int | None = None) -> Value:
        return self.k.load(self._vectors + which * self._lanes, lanes or self._lanes)

    def _update(self, which: int, vector: Value) -> None:
        self.k.store(self._vectors + which * self._lanes, vector)


@dataclass(frozen=True)
class Stored:
    """Levels in memory."""

    first: Pointer
    size: Size


@contextmanager
def attempts(
    k: CpuKernel, extremes: Extremes, zero: Value, clippable: Stored | None = None
) -> Iterator[Encoding]:
    """Run a body that rounds a tensor, and once more if the calibrated scale did not suit it.

    The body ends with a parallel loop, and tells `extremes` of its steps. Afterwards the encoding
    is the one that was kept. Only a tensor that is given as `clippable` may stay slightly clipped.
    """
    top, false = TOPS[extremes.dtype], k.constant(False, Type("bool"))
    factor, new_zero = k.variable(1.0), k.variable(zero)
    marked, again = k.variable(false), k.variable(false)
    with k.forever() as attempt:
        k.ballot = lambda: extremes.votes(zero)
        yield Encoding(new_zero.get(), factor.get(), marked.get(), 1 / factor.get())
        k.ballot = None
        wide_enough, unfit = k.tally()
        attempt.leave_if(again.get() | (wide_enough & ~unfit))
        low, high, lost = extremes.of_team()
        under, over = (k.maximum(end, 0) for end in extremes.overshoots(low, high, zero))
        too_wide = k.maximum(under, over) > 0.5
        if clippable:
            at_bottom, at_top = _count_ends(k, clippable, top)
            # A value beyond int32 may have been stored as the lowest level.
            at_top = k.maximum(at_top, 1)
            clipped = at_bottom * under * under + at_top * over * over
            too_wide &= clipped * CLIPPED_WEIGHT > clippable.size
        spread = high - low
        too_narrow = (spread > 0) & (spread < LEAST_USED[extremes.dtype])
        attempt.leave_if(~(lost | too_wide | too_narrow))
        factor.set(k.maximum(spread / (top - SPARE_LEVELS), LEAST_FACTOR))
        new_zero.set(k.cast(ceil(k, -low / factor.get()), "int32"))
        marked.set(lost)
        again.set(True)


def _count_ends(k: CpuKernel, stored: Stored, top: int) -> tuple[Value, Value]:
    """How many levels are 0, and how many are `top`."""
    lanes = 4 * k.target.lanes // Type(stored.first.dtype).itemsize
    counts = [k.variable(0) for _ in range(2)]
    with k.evenly((stored.size + lanes - 1) // lanes) as vector:
        levels = k.variable(1, Type(stored.first.dtype, lanes))
        whole = (vector + 1) * lanes <= stored.size
        with k.when(whole):
            levels.set(k.load(stored.first + vector * lanes, lanes))
        with k.when(~whole), k.loop(stored.size - vector * lanes) as lane:
            level = k.load(stored.first + (vector * lanes + lane))
            levels.set(k.insert(levels.get(), lane, level))
        for count, end in zip(counts, (0, top), strict=True):
            bits = k.bitcast(levels.get().eq(end), f"uint{lanes}")
            count.set(count.get() + k.cast(k.intrinsic("ctpop", bits), "int64"))
    own = k.constant(0, Type("int64", 2))
    for which, count in enumerate(counts):
        own = k.insert(own, which, count.get())
    totals = k.cast(k.over_team(own, operator.add), "float32")
    return k.extract(totals, 0), k.extract(totals, 1)


def store_range(k: CpuKernel, destination: Pointer, encoding: Encoding) -> None:
    """Before the kernel's last barrier. Leaving equal words alone keeps them in others' caches."""
    with k.when(k.thread.eq(0)):
        for word, value in enumerate(encoding.as_range(k)):
            k.store(destination + word, value, mask=k.load(destination + word).ne(value))


def pass_on_nans(
    k: CpuKernel, task: Narrow, x: Pointer, pitch: int, marks: dict[str, Value]
) -> None:
    """Write NaN to the outputs that a marked level of `x` or of the residual reaches.

    An integer sum cannot carry a NaN, so this follows it. `marks` says, for either of those two,
    whether its top level is a mark. `x` is channels last, with `pitch` from pixel to pixel.
    """
    formats, (inputs, outputs) = task.formats, task.channels
    groups = task.groups if isinstance(task, Conv) else 1
    y = k.operands["y"].as_dtype("uint16" if formats.y == "bfloat16" else formats.y)
    nan = {"float32": math.nan, "bfloat16": 0x7FC0, **TOPS}[formats.y]
    with k.evenly(task.outputs[0].size // outputs) as pixel, k.loop(groups) as group:
        reached = k.variable(False, Type("bool"))
        if "x" in marks and isinstance(task, Conv):
            with _window(k, task, pixel) as source, k.loop(inputs // groups) as channel:
                level = k.load(x + (source * pitch + group * (inputs // groups) + channel))
                reached.set(reached.get() | (level.eq(TOPS[formats.levels]) & marks["x"]))
        with k.loop(outputs // groups) as channel:
            offset, lost = pixel * outputs + group * (outputs // groups) + channel, reached.get()
            if "residual" in marks:
                level = k.load(k.operands["residual"] + offset)
                lost |= level.eq(TOPS[formats.residual]) & marks["residual"]
            k.store(y + offset, nan, mask=lost)


@contextmanager
def _window(k: CpuKernel, conv: Conv, output: Value) -> Iterator[Value]:
    """A loop over the input pixels that an output pixel reads."""
    image, *position = unravel(output, conv.output_shape[:-1])
    (source,) = k.unify(image)
    with k.loop(math.prod(conv.kernel)) as tap:
        inside = k.constant(True, Type("bool"))
        for axis, at, step in zip(conv.axes, position, unravel(tap, conv.kernel), strict=True):
            place = at * axis.stride + step * axis.dilation - axis.pad_before
            source, inside = source * axis.size + place, inside & within(k, place, axis.size)
        with k.when(inside):
            yield source
