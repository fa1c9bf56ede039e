"""Depthwise convolution, and groups so narrow that several lie side by side in one vector."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.conv import Axis, Conv
from tunecli.ops.strided import dense_strides
from tunecli.ops.task import Array, Task
from tunecli.schedules.cpu.blocks import Split, doublings, edge_mask, unravel, within
from tunecli.schedules.cpu.cost import Demand, spilled
from tunecli.schedules.cpu.output import Output, activation_cost
from tunecli.schedules.cpu.panels import panel_cases, to_panels
from tunecli.schedules.cpu.tile import Tile, TileShape
from tunecli.schedules.indexing import ceil_div, dot
from tunecli.schedules.template import Config, Features, Knobs, Packer, Template
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.target import CpuTarget

_MOST_EDGE_KINDS = 4
_TAPS_HELD = 8
"""The weights of a line that are in registers together."""


def fits_in_a_vector(conv: Conv, target: CpuTarget) -> bool:
    width = conv.in_channels // conv.groups
    square = conv.groups > 1 and conv.in_channels == conv.out_channels
    return square and width < target.lanes and target.lanes % width == 0


@dataclass(frozen=True)
class VectorWeights:
    """Packs a weight as `[vector, *outer taps, input of the group, tap of a line, lane]`."""

    lanes: int

    def __call__(self, weight: Array) -> Array:
        return to_panels(np.moveaxis(weight, (1, 0), (-3, -1)), self.lanes)


@dataclass(frozen=True)
class Strip:
    """Neighbouring outputs of a line, and which of the inputs that they cover are not padding."""

    outputs: int
    present: range | None
    """None where that is only known at run time."""


def strips_of(axis: Axis, tiles: Split) -> list[Strip]:
    """The kind of each tile along a line."""
    strips, start = [], -axis.pad_before
    for tile in range(tiles.parts):
        outputs = tiles.total // tiles.parts + (tile < tiles.total % tiles.parts)
        present = range(max(-start, 0), min(axis.covered(outputs), axis.size - start))
        strips.append(Strip(outputs, present))
        start += outputs * axis.stride
    if len(set(strips)) > _MOST_EDGE_KINDS:
        return [
            strip
            if len(strip.present or ()) == axis.covered(strip.outputs)
            else Strip(strip.outputs, None)
            for strip in strips
        ]
    return strips


LineSource = Callable[[Value], Iterator[Pointer]]
"""Given an outer tap's number, emits a `for` body with its input line, unless that is padding."""


class LineWriter:
    """Emits the depthwise sums of one output line, from input lines that may lie anywhere."""

    def __init__(self, k: CpuKernel, conv: Conv, pixels: int, pitch: int) -> None:
        """`pixels` outputs are summed at once. Input pixels lie `pitch` floats apart."""
        self.k, self.conv, self.pitch = k, conv, pitch
        self.axis = conv.axes[-1]
        self.tiles = Split.at_most(self.axis.output, pixels)
        strips = strips_of(self.axis, self.tiles)
        self.kinds = list(dict.fromkeys(strips))
        self._kind_of_tile = k.table([self.kinds.index(strip) for strip in strips], "int8")

    def strips(self, tile: Value) -> Iterator[Strip]:
        """Specialises a `for` body to the kind of a tile."""
        kind = self.k.load(self._kind_of_tile + tile)
        yield from (self.kinds[number] for number in self.k.cases(kind, range(len(self.kinds))))

    def write(
        self,
        tile: Value,
        strip: Strip,
        lines: LineSource,
        weights: Pointer,
        output: Output,
        channels: int,
    ) -> None:
        """One tile of one channel vector. `output` is at that vector in the line's first pixel."""
        k, conv, axis, lanes = self.k, self.conv, self.axis, self.k.target.lanes
        width, first = conv.in_channels // conv.groups, self.tiles.begin(k, tile)
        sums, output = Tile(k, strip.outputs, 1), output.at(first, 0)
        output.start(sums, channels)
        start = first * axis.stride - axis.pad_before
        with k.loop(math.prod(conv.kernel[:-1])) as outer_tap:
            for line in lines(outer_tap):
                with k.loop(width) as member:
                    taps = weights + (outer_tap * width + member) * (axis.kernel * lanes)
                    for tap in range(0, axis.kernel, _TAPS_HELD):
                        held = range(tap, min(tap + _TAPS_HELD, axis.kernel))
                        inputs = _Inputs(
                            k, self, line, start, strip, member, edge_mask(k, channels)
                        )
                        self._accumulate(sums, inputs, {one: taps + one * lanes for one in held})
        output.finish(sums, channels)

    def _accumulate(self, sums: Tile, inputs: "_Inputs", taps: dict[int, Pointer]) -> None:
        """Load each input once, and add it to every output that it reaches."""
        k, axis = self.k, self.axis
        weights = {tap: k.load(at, sums.lanes) for tap, at in taps.items()}
        uses: dict[int, list[tuple[int, int]]] = {}
        for pixel in range(sums.rows):
            for tap in taps:
                uses.setdefault(pixel * axis.stride + tap * axis.dilation, []).append((pixel, tap))
        for position in sorted(uses):
            if (value := inputs.load(position)) is not None:
                for pixel, tap in uses[position]:
                    total = sums.sums[pixel][0]
                    total.set(k.fma(value, weights[tap], total.get()))


@dataclass(frozen=True)
class _Inputs:
    k: CpuKernel
    writer: LineWriter
    line: Pointer
    start: Index
    strip: Strip
    member: Value
    mask: Value | None

    def load(self, position: int) -> Value | None:
        """In each lane, the group's input number `member`. None for padding."""
        k, writer, lanes = self.k, self.writer, self.k.target.lanes
        if self.strip.present is not None and position not in self.strip.present:
            return None
        at, inside = self.start + position, None
        if self.strip.present is None:
            inside = within(k, at, writer.axis.size)
            at = k.select(inside, at, 0)
        value = k.load(self.line + at * writer.pitch, lanes, self.mask)
        if inside is not None:
            value = k.select(inside, value, 0.0)
        width = writer.conv.in_channels // writer.conv.groups
        if width == 1:
            return value
        firsts = k.vector([lane - lane % width for lane in range(lanes)], "int32")
        return k.permute(value, firsts + k.cast(self.member, "int32"))


def pixel_choices(conv: Conv, target: CpuTarget) -> tuple[int, ...]:
    """Outputs in registers, beside a line of weights and an input."""
    axis = conv.axes[-1]
    most = min(target.registers - min(axis.kernel, _TAPS_HELD) - 3, 20)
    return tuple(sorted({Split.at_most(axis.output, size).largest for size in range(4, most + 1)}))


def line_cycles(conv: Conv, pixels: int, target: CpuTarget) -> float:
    """The cycles for one output line of one channel vector."""
    axis, width = conv.axes[-1], conv.in_channels // conv.groups
    tiles = ceil_div(axis.output, pixels)
    outputs = axis.output / tiles
    inputs = min(axis.covered(pixels), pixels * axis.kernel)
    arithmetic = outputs * axis.kernel + inputs * (width > 1)
    per_line = max(arithmetic / 2, (inputs + axis.kernel) / 2, 4 * axis.kernel) + 4
    per_tile = 20 + outputs * (1 + activation_cost(conv.epilogue) / 2)
    return tiles * (math.prod(conv.kernel[:-1]) * width * per_line + per_tile)


class Depthwise(Template[Conv, CpuTarget]):
    """A parallel item is `lines` output lines of `vectors` channel vectors, `pixels` at a time."""

    name = "depthwise"

    def supports(self, task: Task, target: CpuTarget) -> bool:
        return isinstance(task, Conv) and task.dtype == "float32" and fits_in_a_vector(task, target)

    def knobs(self, task: Conv, target: CpuTarget) -> Knobs:
        return {
            "pixels": pixel_choices(task, target),
            "lines": doublings(min(math.prod(task.output_shape[:-2]), 64)),
            "vectors": doublings(ceil_div(task.out_channels, target.lanes)),
            "order": ("lines", "channels"),
        }

    def packers(self, task: Conv, config: Config, target: CpuTarget) -> Mapping[str, Packer]:
        return {"weight": VectorWeights(target.lanes)}

    def emit(self, k: CpuKernel, task: Conv, config: Config, target: CpuTarget) -> None:
        lanes, channels = target.lanes, task.out_channels
        line_blocks, channel_blocks = _blocks(task, config, target)
        writer = LineWriter(k, task, config["pixels"], channels)
        output = Output.of(k, task.epilogue, channels)
        with k.parallel(line_blocks.parts * channel_blocks.parts) as item:
            if config["order"] == "lines":
                line_block, channel_block = unravel(item, (line_blocks.parts, channel_blocks.parts))
            else:
                channel_block, line_block = unravel(item, (channel_blocks.parts, line_blocks.parts))
            with line_blocks.loop(k, line_block) as line, k.loop(writer.tiles.parts) as tile:
                for strip in writer.strips(tile):
                    with channel_blocks.loop(k, channel_block) as vector:
                        lines = _input_lines(k, task, k.operands["x"] + vector * lanes, line)
                        weights = k.operands["weight"] + vector * (task.depth * lanes)
                        corner = output.at(line * task.axes[-1].output, vector * lanes)
                        for present in panel_cases(k, vector, channels, lanes):
                            writer.write(tile, strip, lines, weights, corner, present)

    def features(self, task: Conv, config: Config, target: CpuTarget) -> Features:
        lines, channels = _blocks(task, config, target)
        x, y = task.inputs[0].nbytes, task.outputs[0].nbytes
        outer_taps, axis = math.prod(task.kernel[:-1]), task.axes[-1]
        vector_bytes = 4 * target.lanes
        window = (
            (outer_taps * axis.size + axis.output + task.depth) * channels.largest * vector_bytes
        )
        rereads = outer_taps * lines.total * axis.size * channels.total * vector_bytes - x
        missed = max(spilled(window, target.l1_bytes), 1 / lines.largest)
        # Taking a few channels of each pixel defeats the hardware's prefetcher.
        scattered = 1 + (channels.parts > 1) * (1 + 4 / channels.largest)
        far = (x + y) * max(spilled((x + y) / target.threads, target.l2_bytes), 0.1)
        demand = Demand(
            cycles=lines.total * channels.total * line_cycles(task, config["pixels"], target),
            multiplies=lines.total * axis.output * channels.total * target.lanes * task.depth,
            items=lines.parts * channels.parts,
            l2_bytes=x + y + max(rereads, 0) * missed,
            far_bytes=far * scattered + (x / 2) * (config["order"] == "channels"),
            cold_bytes=task.inputs[1].nbytes,
            l1_footprint=window,
            l2_footprint=(x + y) / target.threads,
            inner_steps=task.depth,
        )
        return demand.features(task.flops, target, TileShape(config["pixels"], 1), axis.kernel, 0)


def _blocks(conv: Conv, config: Config, target: CpuTarget) -> tuple[Split, Split]:
    return (
        Split.at_most(math.prod(conv.output_shape[:-2]), config["lines"]),
        Split.at_most(ceil_div(conv.out_channels, target.lanes), config["vectors"]),
    )


def _input_lines(k: CpuKernel, conv: Conv, x: Pointer, line: Value) -> LineSource:
    image, *position = unravel(line, conv.output_shape[:-2])
    pitches = dense_strides(conv.inputs[0].shape)[:-2]

    def lines(outer_tap: Value) -> Iterator[Pointer]:
        source, inside = [image], k.compare("==", 0, 0)
        tap = unravel(outer_tap, conv.kernel[:-1])
        for axis, at, step in zip(conv.axes, position, tap, strict=False):
            source.append(at * axis.stride + step * axis.dilation - axis.pad_before)
            inside &= within(k, source[-1], axis.size)
        with k.when(inside):
            yield x + dot(source, pitches)

    return lines
