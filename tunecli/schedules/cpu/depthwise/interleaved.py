"""Depthwise convolution from integers to integers, a whole vector of them at a time.

A word holds one channel of the pixels in a column of the window, so a dot instruction takes a
column at once. A line is walked from left to right, and each column is added to all the outputs
that it reaches.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

import numpy as np

from tunecli.ir.values import Pointer, Value
from tunecli.ops.narrow import NarrowConv
from tunecli.ops.task import Array, Task
from tunecli.schedules.cpu.blocks import Split, doublings, unravel, within
from tunecli.schedules.cpu.cost import Demand
from tunecli.schedules.cpu.narrow_input import stored_input
from tunecli.schedules.cpu.narrow_output import NarrowOutput, PackedLevels, narrow_output
from tunecli.schedules.cpu.output import activation_cost
from tunecli.schedules.cpu.panels import panel_cases
from tunecli.schedules.cpu.tile import TileShape
from tunecli.schedules.indexing import ceil_div
from tunecli.schedules.template import Config, Features, Knobs, Packer, Template
from tunecli.targets.cpu.dots import GROUPS, Dot, dot_named, dots_for
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.cpu.packs import PART_WORDS, has_packs, interleaved
from tunecli.targets.target import CpuTarget

_STORED = {"int8": "uint8", "int16": "uint16"}
_BY_CHANNEL = ("bias", "scale", "weight_sums", "y_gain")
_LARGEST_KERNEL = 7


@dataclass(frozen=True)
class InWordOrder:
    """Packs `[channel, ...]` as `[block, ..., vector of words, lane]`."""

    lanes: int
    group: int

    def __call__(self, array: Array) -> Array:
        padding = [(0, -len(array) % (self.lanes * self.group))] + [(0, 0)] * (array.ndim - 1)
        parts = (-1, self.lanes // PART_WORDS, self.group, PART_WORDS, *array.shape[1:])
        split = np.pad(array, padding).reshape(parts)
        return np.ascontiguousarray(np.moveaxis(split, (2, 1, 3), (-3, -2, -1)))


@dataclass(frozen=True)
class ColumnWeights:
    """Packs a weight as `[block, column, word of the column, vector of words, lane]`.

    If `widened`, a word becomes two of int16: its even bytes, and its odd ones.
    """

    order: InWordOrder
    widened: bool

    def __call__(self, weight: Array) -> Array:
        columns = weight[:, 0].swapaxes(1, 2)
        padded = np.pad(columns, [(0, 0), (0, 0), (0, -columns.shape[2] % self.order.group)])
        if self.widened:
            by_word = padded.reshape(*padded.shape[:2], -1, 2, 2).swapaxes(-1, -2)
            padded = by_word.reshape(padded.shape).astype(np.int16)
        return self.order(np.ascontiguousarray(padded).view(np.int32))


class InterleavedDepthwise(Template[NarrowConv, CpuTarget]):
    """A parallel item is `lines` output lines of `blocks` whole vectors of channels."""

    name = "interleaved_depthwise"
    precisions = ("int16", "int8")
    open_sizes = True
    rescales = True

    def supports(self, task: Task, target: CpuTarget) -> bool:
        return (
            isinstance(task, NarrowConv)
            and has_packs(target)
            and task.depthwise
            and task.formats.x == task.formats.y == _STORED[task.precision]
            and task.epilogue.residual == "none"
            and not task.formats.rounded_sum
            and len(task.axes) == 2
            and max(task.kernel) <= _LARGEST_KERNEL
            and task.axes[1].dilation == 1
        )

    def knobs(self, task: NarrowConv, target: CpuTarget) -> Knobs:
        return {
            "lines": doublings(min(task.batch * task.axes[0].output, 16)),
            "blocks": doublings(ceil_div(task.out_channels, target.lanes * GROUPS[task.precision])),
        }

    def packers(self, task: NarrowConv, config: Config, target: CpuTarget) -> Mapping[str, Packer]:
        order = InWordOrder(target.lanes, GROUPS[task.precision])
        by_channel = {one.name: order for one in task.inputs if one.name in _BY_CHANNEL}
        return {**by_channel, "weight": ColumnWeights(order, _is_widened(_dot(task, target)))}

    def emit(self, k: CpuKernel, task: NarrowConv, config: Config, target: CpuTarget) -> None:
        lines, blocks = _splits(task, config, target)
        dot = _dot(task, target)
        width, padding = target.lanes * dot.group, k.local(task.formats.x, target.lanes * dot.group)
        source = stored_input(k)
        assert isinstance(source.zero, Value)
        k.store(padding, k.broadcast(k.cast(source.zero, padding.dtype), width))
        with (
            narrow_output(k, task, source) as output,
            k.parallel(lines.parts * blocks.parts) as item,
        ):
            line_part, block_part = unravel(item, (lines.parts, blocks.parts))
            with blocks.loop(k, block_part) as number:
                for channels in panel_cases(k, number, task.out_channels, width):
                    block = _Block(output.at(0, number * width), task, dot, channels, padding)
                    with lines.loop(k, line_part) as line:
                        block.write_line(line)
                    output.note(block.vectors)

    def features(self, task: NarrowConv, config: Config, target: CpuTarget) -> Features:
        (lines, blocks), dot, (rows, columns) = (
            _splits(task, config, target),
            _dot(task, target),
            task.axes,
        )
        words, reach = ceil_div(rows.kernel, dot.group), ceil_div(columns.kernel, columns.stride)
        per_column = words * dot.group // 2 * min(columns.stride, columns.kernel)
        summing = per_column + words * columns.kernel * dot.group / dot.rate
        # A large window's weights and unfinished sums no longer fit in the registers.
        crowded = 1.3 if words * columns.kernel * dot.group > target.registers else 1
        per_line = (columns.output + reach - 1) * summing * crowded + 15
        per_line += columns.output * (5 + activation_cost(task.epilogue))
        vectors = ceil_div(task.out_channels, target.lanes)
        maps = task.inputs[0].nbytes + task.outputs[0].nbytes
        demand = Demand(
            cycles=vectors * (lines.total * per_line + lines.parts * 20) / 2,
            multiplies=lines.total * columns.output * vectors * target.lanes * task.depth,
            items=lines.parts * blocks.parts,
            l2_bytes=maps * (1 + 1 / lines.largest),
            far_bytes=maps * 0.1 * (1 + (blocks.parts > 1) * (1 + 1 / blocks.largest)),
            cold_bytes=task.inputs[1].nbytes,
            inner_steps=columns.output * columns.kernel,
        )
        return demand.features(task.flops, target, TileShape(reach, dot.group), 1, 0)


def _dot(conv: NarrowConv, target: CpuTarget) -> Dot:
    return dots_for(conv.precision, target, conv.formats.short_weights)[0]


def _is_widened(dot: Dot) -> bool:
    """Whether it multiplies bytes as int16, so that the weights are better packed as those."""
    return dot is dot_named("int8", "pmaddwd")


def _splits(conv: NarrowConv, config: Config, target: CpuTarget) -> tuple[Split, Split]:
    blocks = ceil_div(conv.out_channels, target.lanes * GROUPS[conv.precision])
    lines = conv.batch * conv.axes[0].output
    return Split.at_most(lines, config["lines"]), Split.at_most(blocks, config["blocks"])


class _Block:
    """One vector of stored channels, with its constants. The last may be a shorter vector."""

    def __init__(
        self,
        output: NarrowOutput,
        conv: NarrowConv,
        dot: Dot,
        channels: int,
        padding: Pointer,
    ) -> None:
        k, first, x_zero = output.k, output.column, output.source.zero
        assert isinstance(x_zero, Value)
        self.k, self.conv, self.dot, self.first, self.padding = k, conv, dot, first, padding
        self.lanes = doublings(ceil_div(channels, dot.group), PART_WORDS)[-1]
        self.width = self.lanes * dot.group
        self.mask = k.lane_mask(channels, self.width) if channels < self.width else None
        self.column_words = ceil_div(conv.kernel[0], dot.group)
        weight_sums = self._vectors(k.operands["weight_sums"] + first)
        self.first_sums = [sums * -x_zero for sums in weight_sums]
        self.vectors = [output.vector(at * k.target.lanes, self.lanes) for at in range(dot.group)]
        self.packed = PackedLevels(k, self.vectors, self.lanes)

    def _vectors(self, start: Pointer) -> list[Value]:
        k = self.k
        return [k.load(start + at * k.target.lanes, self.lanes) for at in range(self.dot.group)]

    def write_line(self, line: Value) -> None:
        k, conv, (rows, columns) = self.k, self.conv, self.conv.axes
        image, row = unravel(line, (conv.batch, rows.output))
        sources = []
        for tap in range(rows.kernel):
            at = row * rows.stride + tap * rows.dilation - rows.pad_before
            start = (image * rows.size + at) * (columns.size * conv.in_channels) + self.first
            # A line in the padding has no pixels.
            size = k.select(within(k, at, rows.size), columns.size, 0)
            sources.append((k.operands["x"] + start, k.cast(size, "uint64")))
        y = k.operands["y"] + (line * (columns.output * conv.out_channels) + self.first)
        reach = ceil_div(columns.kernel, columns.stride)
        begun = [[k.variable(one) for one in self.first_sums] for _ in range(reach - 1)]
        with k.loop(1 - reach, columns.output) as pixel:
            sums = [*([one.get() for one in output] for output in begun), list(self.first_sums)]
            for tap in range(max(columns.kernel - columns.stride, 0), columns.kernel):
                column = pixel * columns.stride + (tap - columns.pad_before)
                self._add_column(sums, sources, column, tap)
            for output, values in zip(begun, sums[1:], strict=True):
                for variable, value in zip(output, values, strict=True):
                    variable.set(value)
            with k.when(pixel >= 0):
                k.store(y + pixel * conv.out_channels, self._finished(sums[0]), self.mask)

    def _add_column(
        self, sums: list[list[Value]], lines: list[tuple[Pointer, Value]], column: Value, tap: int
    ) -> None:
        """Add a column that is this tap of the first output, and an earlier one of the others."""
        k, conv, group = self.k, self.conv, self.dot.group
        offset, position = column * conv.in_channels, k.cast(column, "uint64")
        parts = 1 + _is_widened(self.dot)
        words = conv.kernel[1] * self.column_words * parts
        weights = k.operands["weight"].as_dtype("float32") + self.first * words
        for word in range(self.column_words):
            pixels = [
                k.load(
                    k.select(position < size, line + offset, self.padding), self.width, self.mask
                )
                for line, size in lines[word * group : (word + 1) * group]
            ]
            # Weights are zero where a word has no pixel.
            left = interleaved(k, pixels + pixels[-1:] * (group - len(pixels)))
            dot, lefts = self.dot, [left]
            if parts == 2:
                pairs, dot = (
                    [k.bitcast(one, "uint16") for one in left],
                    dot_named("int16", "pmaddwd"),
                )
                lefts = [[pair & 255 for pair in pairs], [pair >> 8 for pair in pairs]]
            outputs = zip(sums, range(tap, -1, -conv.axes[1].stride), strict=False)
            for (output, own_tap), (part, values) in product(outputs, enumerate(lefts)):
                at = ((own_tap * self.column_words + word) * parts + part) * group * k.target.lanes
                for vector, right in enumerate(self._vectors(weights + at)):
                    output[vector] = dot.add(k, output[vector], values[vector], right)

    def _finished(self, sums: list[Value]) -> Value:
        pairs = zip(self.vectors, sums, strict=True)
        return self.packed(
            self.k.side_by_side(vector.epilogue.scaled(total) for vector, total in pairs)
        )
