"""One output line of a depthwise convolution, with the channels across the lanes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tunecli.ir.half import from_bfloat16_bits
from tunecli.ir.types import Type
from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.conv import Axis, Conv
from tunecli.schedules.cpu.blocks import Split, edge_mask, within
from tunecli.schedules.cpu.output import TileOutput
from tunecli.schedules.cpu.panels import panel_cases
from tunecli.schedules.cpu.tile import Tile
from tunecli.schedules.indexing import ceil_div, round_up
from tunecli.sizes import Size, bounds, symbols_in
from tunecli.targets.cpu.dots import FMA, Dot
from tunecli.targets.cpu.kernel import CpuKernel

TAPS_HELD = 8
"""The weights of a line that are in registers together."""
_MOST_EDGE_KINDS = 4
_STRIP_OVERHEAD = 3
"""What starting a strip costs, counted in outputs."""


@dataclass(frozen=True)
class Strip:
    """Neighbouring outputs of a line, and which of the inputs that they cover are not padding."""

    outputs: int
    present: range
    checked: bool = False
    """Whether the other inputs are tested at run time. If not, they are padding."""

    @classmethod
    def anywhere(cls, axis: Axis, outputs: int) -> "Strip":
        before, after = bounds(axis.pad_before)[1], bounds(axis.pad_after)[1]
        return cls(outputs, range(before, axis.covered(outputs) - after), checked=True)


def _fixed_strips(k: CpuKernel, axis: Axis, pixels: int) -> Iterator[tuple[Index, Strip]]:
    """Emits a `for` body for each strip of a line, with its first output."""
    tiles, strips, start = Split.at_most(axis.output, pixels), [], -axis.pad_before
    for tile in range(tiles.parts):
        outputs = tiles.total // tiles.parts + (tile < tiles.total % tiles.parts)
        present = range(max(-start, 0), min(axis.covered(outputs), axis.size - start))
        strips.append(Strip(outputs, present))
        start += outputs * axis.stride
    if len(set(strips)) > _MOST_EDGE_KINDS:
        strips = [Strip.anywhere(axis, strip.outputs) for strip in strips]
    kinds = list(dict.fromkeys(strips))
    kind_of_tile = k.table([kinds.index(strip) for strip in strips], "int8")
    with k.loop(tiles.parts) as number:
        for kind in k.cases(k.load(kind_of_tile + number), range(len(kinds))):
            yield tiles.begin(k, number), kinds[kind]


def _open_strips(k: CpuKernel, axis: Axis, pixels: int) -> Iterator[tuple[Index, Strip]]:
    """The same for an open line, in strips of one of a few lengths. The last overlaps to fit."""
    lengths = sorted({ceil_div(pixels * eighths, 8) for eighths in (8, 6, 4, 2)} | {1})
    best, least = k.constant(1), k.size(axis.output * (1 + _STRIP_OVERHEAD))
    for length in lengths[1:]:
        cost = ceil_div(axis.output, length) * (length + _STRIP_OVERHEAD)
        better = k.compare(">=", axis.output, length) & k.compare("<=", cost, least)
        best, least = k.select(better, length, best), k.select(better, cost, least)
    for length in k.cases(best, lengths):
        with k.loop(0, axis.output, length) as first:
            yield k.minimum(first, axis.output - length), Strip.anywhere(axis, length)


def tap_words(kernel: int, group: int) -> list[int]:
    """The last tap of each word of `group` neighbouring taps. The last word may overlap."""
    return [*range(group - 1, kernel - 1, group), kernel - 1]


@dataclass(frozen=True)
class Inputs:
    """How a line's inputs are stored and multiplied."""

    pitch: Size
    """From one pixel to the next."""
    dtype: str = "float32"
    """Bfloat16 is uint16, and differs from integers in having no `zero`."""
    dot: Dot = FMA
    zero: Value | None = None


class LineWriter:
    """Emits the depthwise sums of one output line, from input lines that may lie anywhere.

    A dot instruction takes neighbouring taps together: each input is shifted into a word that
    holds the ones before it.
    """

    def __init__(self, k: CpuKernel, conv: Conv, pixels: int, inputs: Inputs) -> None:
        """`pixels` outputs are summed at once."""
        self.k, self.conv, self.pixels, self.inputs = k, conv, pixels, inputs
        self.axis, self.width = conv.axes[-1], conv.in_channels // conv.groups
        self.words, lanes = tap_words(self.axis.kernel, inputs.dot.group), k.target.lanes
        self.outer_taps = math.prod(conv.kernel[:-1])
        self._lines, self._taps = (k.local("int64", self.outer_taps) for _ in range(2))
        self._count = k.variable(0)
        size: Size = lanes
        self._zero = k.constant(0, Type(inputs.dtype, lanes))
        if inputs.zero is not None:
            self._zero = k.broadcast(k.cast(inputs.zero, inputs.dtype), lanes)
            size += self.axis.size * inputs.pitch * (len(conv.axes) > 1)
        self._padding = k.thread_scratch(round_up(size, lanes), inputs.dtype)
        with k.loop(0, size, lanes) as start:
            k.store(self._padding + start, self._zero)

    def forget_lines(self) -> None:
        self._count.set(0)

    def add_line(self, outer_tap: Value, line: Pointer) -> None:
        """Name the input line of a tap of the other axes."""
        k, count = self.k, self._count.get()
        k.store_pointer(self._lines + count, line)
        k.store(self._taps + count, outer_tap)
        self._count.set(count + 1)

    def add_padding(self, outer_tap: Value) -> None:
        """A tap in the padding reads zero points, unless those add nothing."""
        if self.inputs.zero is not None:
            with self.k.when(self.inputs.zero.ne(self.inputs.dot.left_offset)):
                self.add_line(outer_tap, self._padding)

    def write(
        self, weights: Pointer, output: TileOutput, first_vector: Index, vectors: Index
    ) -> None:
        """Some channel vectors of the line. `output` is at its first pixel and channel."""
        k, conv, lanes = self.k, self.conv, self.k.target.lanes
        strips = _open_strips if symbols_in(self.axis) else _fixed_strips
        vector_words = self.outer_taps * self.width * len(self.words) * lanes
        for first, strip in strips(k, self.axis, self.pixels):
            with k.loop(first_vector, first_vector + vectors) as vector:
                own = weights.as_dtype("float32") + vector * vector_words
                corner = output.at(first, vector * lanes)
                for channels in panel_cases(k, vector, conv.out_channels, lanes):
                    sums = Tile(k, strip.outputs, 1, self.inputs.dot)
                    corner.start(sums, channels)
                    self._sum(sums, strip, first, vector * lanes, own, edge_mask(k, channels))
                    corner.finish(sums, channels)

    def _sum(
        self,
        sums: Tile,
        strip: Strip,
        first: Index,
        channel: Index,
        weights: Pointer,
        mask: Value | None,
    ) -> None:
        """Load each input once, and add it to every output that it reaches."""
        k, axis, lanes, inputs = self.k, self.axis, sums.lanes, self.inputs
        start, group = first * axis.stride - axis.pad_before, inputs.dot.group
        with k.loop(self._count.get()) as number, k.loop(self.width) as member:
            line = k.load_pointer(self._lines + number, inputs.dtype)
            line += start * inputs.pitch + channel
            row = weights + (k.load(self._taps + number) * self.width + member) * (
                len(self.words) * lanes
            )
            for lowest in range(0, len(self.words), TAPS_HELD):
                ends = self.words[lowest : lowest + TAPS_HELD]
                held = {
                    tap: k.load(row + (lowest + at) * lanes, lanes) for at, tap in enumerate(ends)
                }
                taps = range(max(ends[0] - group + 1, 0), ends[-1] + 1)
                words: dict[int, Value] = {}
                for position, uses in _uses(axis, strip.outputs, taps):
                    source = line + position * inputs.pitch
                    if position in strip.present:
                        stored = k.load(source, lanes, mask)
                    elif strip.checked:
                        inside = within(k, start + position, axis.size)
                        stored = k.load(k.select(inside, source, self._padding), lanes, mask)
                    elif group == 1 and inputs.zero is None:
                        continue
                    else:
                        stored = self._zero
                    word = self._word(stored, member, words.get(position - axis.dilation))
                    words[position] = word
                    for pixel, tap in uses:
                        if tap in held:
                            total = sums.sums[pixel][0]
                            total.set(inputs.dot.add(k, total.get(), word, held[tap]))

    def _word(self, stored: Value, member: Value, before: Value | None) -> Value:
        """The left operand of the tap that ends at an input, given that of the input before."""
        k, inputs = self.k, self.inputs
        if inputs.dtype == "float32":
            return self._of_group(stored, member)
        if inputs.dot.group == 1:
            if inputs.zero is None:
                return self._of_group(from_bfloat16_bits(k, stored), member)
            return self._of_group(k.cast(k.cast(stored, "int32"), "float32"), member)
        value = self._of_group(k.bitcast(k.cast(stored, "int32"), "float32"), member)
        earlier = 0 if before is None else k.bitcast(before, "int32")
        shifted = k.intrinsic("fshr", k.bitcast(value, "int32"), earlier, 32 // inputs.dot.group)
        return k.bitcast(shifted, "float32")

    def _of_group(self, value: Value, member: Value) -> Value:
        """In each lane, the input number `member` of that lane's group."""
        k, width = self.k, self.width
        if width == 1:
            return value
        firsts = k.vector([lane - lane % width for lane in range(k.target.lanes)], "int32")
        return k.permute(value, firsts + k.cast(member, "int32"))


def _uses(axis: Axis, outputs: int, taps: range) -> list[tuple[int, list[tuple[int, int]]]]:
    """Each input of a strip in order, with the outputs and taps that read it."""
    uses: dict[int, list[tuple[int, int]]] = {}
    for pixel in range(outputs):
        for tap in taps:
            uses.setdefault(pixel * axis.stride + tap * axis.dilation, []).append((pixel, tap))
    return sorted(uses.items())
