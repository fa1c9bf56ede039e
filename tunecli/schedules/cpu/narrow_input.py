"""A narrow task's input as the 32-bit words that a register tile reads, channels last."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tunecli.ir.types import Type
from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.conv import Conv
from tunecli.ops.narrow import Narrow
from tunecli.ops.quantisation import LEAST_SPREAD, MIXED_SPACING, ROW_NORM, ROW_STEPS, TOPS
from tunecli.schedules.cpu.blocks import Split, edge_mask, unravel, vector_steps
from tunecli.schedules.cpu.rescaling import Extremes, attempts
from tunecli.schedules.indexing import ceil_div, round_up
from tunecli.schedules.narrow_epilogue import ROUNDER, Encoding, to_levels
from tunecli.sizes import Size
from tunecli.targets.cpu.dots import GROUPS
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.cpu.packs import has_packs, in_order, packed_bytes

_ELEMENTS_PER_ITEM = 4096


@dataclass(frozen=True)
class NarrowInput:
    words: Pointer
    zero: Value | Pointer | None = None
    """The int32 zero point, or each row's."""
    scale: Value | Pointer | None = None
    """The scale that was found at run time, or each row's."""
    marked: Value | None = None
    """Of an input that is rescaled, whether its top level stands for NaN."""


def stored_input(k: CpuKernel) -> NarrowInput:
    """`x` as it lies in memory."""
    words = k.operands["x"].as_dtype("float32")
    if "x_range" in k.operands:
        encoding = Encoding.from_range(k, k.operands["x_range"])
        return NarrowInput(words, encoding.zero, encoding.factor, encoding.marked)
    return NarrowInput(words, k.load(k.operands["x_zero"]) if "x_zero" in k.operands else None)


def narrow_input(k: CpuKernel, task: Narrow) -> NarrowInput:
    """Converts `x` in a parallel loop of its own, unless it can be read where it lies."""
    formats, source = task.formats, stored_input(k)
    if not is_converted(task):
        return source
    conversion, zero, scale = _Conversion(k, task), source.zero, source.scale
    assert not isinstance(zero, Pointer) and not isinstance(scale, Pointer)
    if formats.integer and formats.scaling == "rows":
        return conversion.by_rows()
    if zero is not None and formats.x == "float32" and "x" in formats.rescaled:
        return conversion.calibrated(zero)
    if formats.integer and formats.scaling == "tensor":
        scale, zero = conversion.tensor_range()

    def rounded(x: Value, gain: Value | None) -> Value:
        if formats.x != "float32":
            return x
        if zero is None:
            return k.to_bfloat16(x)
        scaled = x * gain if gain is not None else x / (1.0 if scale is None else scale)
        low = -k.cast(zero, "float32")
        return to_levels(k, scaled, low, low + TOPS[formats.levels], zero, formats.levels)

    conversion.fill(rounded)
    return replace(source, words=conversion.result.as_dtype("float32"), zero=zero, scale=scale)


def is_converted(task: Narrow) -> bool:
    group = GROUPS[task.precision]
    planar = isinstance(task, Conv) and task.planar_input
    return planar or Type(task.formats.x).itemsize * group != 4 or task.channels[0] % group != 0


def stored_as(pointer: Pointer) -> Pointer:
    """Kernels handle bfloat16 as its bits."""
    return pointer.as_dtype("uint16") if pointer.dtype == "bfloat16" else pointer


class _Conversion:
    def __init__(self, k: CpuKernel, task: Narrow) -> None:
        self.k, self.task, self.lanes = k, task, k.target.lanes
        self.group, self.channels = GROUPS[task.precision], task.channels[0]
        self.pitch = round_up(self.channels, self.group)
        self.rows: Size = task.inputs[0].size // self.channels
        self.x = stored_as(k.operands["x"])
        self.result = k.shared_scratch(self.rows * self.pitch, f"uint{32 // self.group}")

    @contextmanager
    def _each_row(self) -> Iterator[Value]:
        k, blocks = self.k, Split.at_most(self.rows, max(_ELEMENTS_PER_ITEM // self.channels, 1))
        with k.parallel(blocks.parts) as block, blocks.loop(k, block) as row:
            yield row
            for padding in range(self.channels, self.pitch):
                k.store(self.result + (row * self.pitch + padding), 0)

    def _store(self, row: Value, column: Index, value: Value, mask: Value | None) -> None:
        narrow = self.k.cast(value, self.result.dtype)
        self.k.store(self.result + (row * self.pitch + column), narrow, mask)

    def fill(self, rounded: Callable[[Value, Value | None], Value]) -> None:
        """`rounded` is given a vector of `x`, with its gains if there are any."""
        if isinstance(self.task, Conv) and self.task.planar_input:
            self._from_planes(self.task, rounded)
        else:
            self._from_rows(rounded)

    def calibrated(self, zero: Value) -> NarrowInput:
        k, dtype = self.k, self.task.formats.levels
        extremes = Extremes(k, dtype, in_registers=True)
        with attempts(k, extremes, zero) as encoding:
            low = -k.cast(encoding.zero, "float32")

            def rounded(x: Value, gain: Value | None) -> Value:
                assert gain is not None
                steps, lost = extremes.without_lost(x * gain)
                extremes.note(steps, steps)
                scaled = steps * encoding.inverse
                levels = to_levels(k, scaled, low, low + TOPS[dtype], encoding.zero, dtype)
                return k.select(lost, TOPS[dtype], levels)

            self.fill(rounded)
        words = self.result.as_dtype("float32")
        return NarrowInput(words, encoding.zero, encoding.factor, encoding.marked)

    def _from_rows(self, rounded: Callable[[Value, Value | None], Value]) -> None:
        k, gains = self.k, self.k.operands.get("x_gain")
        with self._each_row() as row:
            for column, mask in vector_steps(k, self.channels):
                x = k.load(self.x + (row * self.channels + column), self.lanes, mask)
                gain = k.load(gains + column, self.lanes, mask) if gains else None
                self._store(row, column, rounded(x, gain), mask)

    def _from_planes(self, conv: Conv, rounded: Callable[[Value, Value | None], Value]) -> None:
        """Pixels lie across the lanes, and their few channels are shifted into words."""
        k, gains, lanes = self.k, self.k.operands.get("x_gain"), self.lanes
        pixels, words = math.prod(conv.sizes), self.pitch // self.group
        pieces = ceil_div(pixels, _ELEMENTS_PER_ITEM)
        with k.parallel(conv.batch * pieces) as item:
            image, piece = unravel(item, (conv.batch, pieces))
            first = piece * _ELEMENTS_PER_ITEM
            with k.loop(first, k.minimum(first + _ELEMENTS_PER_ITEM, pixels), lanes) as pixel:
                left, packed = pixels - pixel, [k.vector([0] * lanes, "uint32")] * words
                for channel in range(self.channels):
                    source = self.x + ((image * self.channels + channel) * pixels + pixel)
                    x = k.load(source, lanes, edge_mask(k, left))
                    gain = k.load(gains + channel) if gains else None
                    value = k.cast(rounded(x, gain), "uint32")
                    word, place = divmod(channel, self.group)
                    packed[word] |= value << (place * 32 // self.group)
                destination = self.result.as_dtype("uint32") + (image * pixels + pixel) * words
                for at, value in enumerate(k.transpose(packed)):
                    mask = edge_mask(k, left * words - at * lanes)
                    k.store(destination + at * lanes, value, mask)

    def tensor_range(self) -> tuple[Value, Value]:
        """The scale and zero point that DynamicQuantizeLinear gives."""
        k, size, top = self.k, self.rows * self.channels, TOPS[self.task.formats.levels]
        pieces = ceil_div(size, 4 * _ELEMENTS_PER_ITEM)
        ends = k.shared_scratch(2 * pieces)
        with k.parallel(pieces) as piece:
            first = piece * (4 * _ELEMENTS_PER_ITEM)
            count = k.minimum(size - first, 4 * _ELEMENTS_PER_ITEM)
            found = self._range(
                k.load(self.x + (first + at), self.lanes, mask)
                for at, mask in vector_steps(k, count)
            )
            for at, end in enumerate(found):
                k.store(ends + (2 * piece + at), end)
        low, high = k.variable(0.0), k.variable(0.0)
        with k.loop(pieces) as piece:
            low.set(k.minimum(low.get(), k.load(ends + 2 * piece)))
            # A maximum keeps a NaN only on its left.
            end = k.load(ends + (2 * piece + 1))
            high.set(k.select(end.ne(end), end, k.maximum(high.get(), end)))
        scale = (high.get() - low.get()) / top
        scale = k.select(scale.eq(0), 1.0, scale)
        zero = to_levels(k, -low.get() / scale, 0, top, k.constant(0, Type("int32")), "uint16")
        return scale, k.cast(zero, "int32")

    def by_rows(self) -> NarrowInput:
        k, lanes, wide = self.k, self.lanes, self.task.precision == "int16"
        scales = k.shared_scratch(self.rows)
        zeros = None if wide else k.shared_scratch(self.rows, "int32")
        held = k.thread_scratch(round_up(self.channels, lanes))
        with self._each_row() as row:
            if wide:
                low, spread = k.constant(0, Type("float32")), self._norm(self._smoothed(row, held))
            else:
                low, high = self._range(self._smoothed(row, held))
                spread = high - low
            gain = (ROW_NORM if wide else ROW_STEPS) / k.maximum(spread, LEAST_SPREAD)
            # An infinite row has no levels, so its scale is NaN.
            k.store(scales + row, 1 / gain + spread * 0.0)
            zero = k.bitcast(-low * gain + ROUNDER, "int32") & 255
            if zeros:
                k.store(zeros + row, zero)
            self._round_row(row, held, gain, k.constant(0, zero.type) if wide else zero)
        return NarrowInput(self.result.as_dtype("float32"), zeros, scales)

    def _round_row(self, row: Value, held: Pointer, gain: Value, zero: Value) -> None:
        k, lanes, step = self.k, self.lanes, self.group * self.lanes
        packed = self.channels // step * step if has_packs(k.target) else 0
        offset = k.broadcast(k.cast(zero, "int16"), 2 * lanes)
        with k.loop(0, packed, step) as column:
            steps = [k.load(held + (column + at), lanes) * gain for at in range(0, step, lanes)]
            self._store(row, column, in_order(k, packed_bytes(k, steps, offset)), None)
        for start, mask in vector_steps(k, self.channels - packed):
            rounded = k.bitcast(k.load(held + (start + packed), lanes) * gain + ROUNDER, "int32")
            self._store(row, start + packed, rounded + zero, mask)

    def _smoothed(self, row: Value, held: Pointer) -> Iterator[Value]:
        """Emits a `for` body with each vector of a row as it is to be rounded, and holds it."""
        k, lanes, count = self.k, self.lanes, self.task.formats.mixed
        sources = self.x + row * self.channels, k.operands["x_mean"], k.operands["x_gain"]

        def smoothed(column: Index, mask: Value | None) -> Value:
            x, mean, gain = (k.load(pointer + column, lanes, mask) for pointer in sources)
            return (x - mean) * gain

        if count == 1:
            for column, mask in vector_steps(k, self.channels):
                k.store(held + column, value := smoothed(column, mask))
                yield value
            return
        with (
            k.loop(0, self.channels, count * MIXED_SPACING) as block,
            k.loop(0, MIXED_SPACING, lanes) as lane,
        ):
            columns = [block + lane + at * MIXED_SPACING for at in range(count)]
            values = [smoothed(column, None) for column in columns]
            for apart in (1 << stage for stage in range(count.bit_length() - 1)):
                values = [
                    values[at ^ apart] - value if at & apart else value + values[at ^ apart]
                    for at, value in enumerate(values)
                ]
            for column, value in zip(columns, values, strict=True):
                k.store(held + column, value)
                yield value

    def _range(self, elements: Iterable[Value]) -> tuple[Value, Value]:
        """The least and the greatest of zero and the elements. The latter is NaN if any is."""
        k = self.k
        low, high, total = (k.variable(0, Type("float32", self.lanes)) for _ in range(3))
        for x in elements:
            low.set(k.minimum(low.get(), x))
            high.set(k.maximum(high.get(), x))
            total.set(total.get() + x)
        lost = k.fold_lanes(total.get() * 0.0, lambda a, b: a + b)
        return k.fold_lanes(low.get(), k.minimum), k.fold_lanes(high.get(), k.maximum) + lost

    def _norm(self, elements: Iterable[Value]) -> Value:
        k = self.k
        total = k.variable(0, Type("float32", self.lanes))
        for x in elements:
            total.set(total.get() + x * x)
        return k.intrinsic("sqrt", k.fold_lanes(total.get(), lambda a, b: a + b))
