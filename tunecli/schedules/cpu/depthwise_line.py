"""One output line of a depthwise convolution, with the channels across the lanes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.conv import Axis, Conv
from tunecli.schedules.cpu.blocks import Split, edge_mask, within
from tunecli.schedules.cpu.output import Output
from tunecli.schedules.cpu.panels import panel_cases
from tunecli.schedules.cpu.tile import Tile
from tunecli.schedules.indexing import ceil_div
from tunecli.sizes import Size, bounds, symbols_in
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
    with k.loop(tiles.parts) as tile:
        for kind in k.cases(k.load(kind_of_tile + tile), range(len(kinds))):
            yield tiles.begin(k, tile), kinds[kind]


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


class LineWriter:
    """Emits the depthwise sums of one output line, from input lines that may lie anywhere."""

    def __init__(self, k: CpuKernel, conv: Conv, pixels: int, pitch: Size) -> None:
        """`pixels` outputs are summed at once. Input pixels lie `pitch` floats apart."""
        self.k, self.conv, self.pixels, self.pitch = k, conv, pixels, pitch
        self.axis, self.width = conv.axes[-1], conv.in_channels // conv.groups
        self._lines, self._taps = (k.local("int64", math.prod(conv.kernel[:-1])) for _ in range(2))
        self._count = k.variable(0)
        self._zeros = k.table([0] * k.target.lanes, "float32")

    def forget_lines(self) -> None:
        self._count.set(0)

    def add_line(self, outer_tap: Value, line: Pointer) -> None:
        """Name the input line of a tap of the other axes. A tap in the padding has none."""
        k, count = self.k, self._count.get()
        k.store_pointer(self._lines + count, line)
        k.store(self._taps + count, outer_tap)
        self._count.set(count + 1)

    def write(self, weights: Pointer, output: Output, first_vector: Index, vectors: Index) -> None:
        """Some channel vectors of the line. `output` is at its first pixel and channel."""
        k, conv, lanes = self.k, self.conv, self.k.target.lanes
        strips = _open_strips if symbols_in(self.axis) else _fixed_strips
        for first, strip in strips(k, self.axis, self.pixels):
            with k.loop(first_vector, first_vector + vectors) as vector:
                own = weights + vector * (conv.depth * lanes)
                corner = output.at(first, vector * lanes)
                for channels in panel_cases(k, vector, conv.out_channels, lanes):
                    sums = Tile(k, strip.outputs, 1)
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
        k, axis, lanes = self.k, self.axis, sums.lanes
        start = first * axis.stride - axis.pad_before
        with k.loop(self._count.get()) as number, k.loop(self.width) as member:
            line = k.load_pointer(self._lines + number, "float32") + (start * self.pitch + channel)
            row = k.load(self._taps + number) * self.width + member
            for lowest in range(0, axis.kernel, TAPS_HELD):
                taps = range(lowest, min(lowest + TAPS_HELD, axis.kernel))
                held = {
                    tap: k.load(weights + (row * axis.kernel + tap) * lanes, lanes) for tap in taps
                }
                for position, uses in _uses(axis, strip.outputs, taps):
                    source = line + position * self.pitch
                    if position not in strip.present:
                        if not strip.checked:
                            continue
                        inside = within(k, start + position, axis.size)
                        source = k.select(inside, source, self._zeros)
                    value = self._of_group(k.load(source, lanes, mask), member)
                    for pixel, tap in uses:
                        total = sums.sums[pixel][0]
                        total.set(k.fma(value, held[tap], total.get()))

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
