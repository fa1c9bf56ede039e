"""Depthwise convolution, and groups so narrow that several lie side by side in one vector."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tunecli.ir.values import Value
from tunecli.ops.conv import Conv
from tunecli.ops.strided import dense_strides
from tunecli.ops.task import Array, Task
from tunecli.schedules.cpu.blocks import Split, doublings, unravel, within
from tunecli.schedules.cpu.cost import Demand, spilled
from tunecli.schedules.cpu.depthwise_line import TAPS_HELD, LineWriter
from tunecli.schedules.cpu.output import Output, activation_cost
from tunecli.schedules.cpu.panels import to_panels
from tunecli.schedules.cpu.tile import TileShape
from tunecli.schedules.indexing import ceil_div, dot
from tunecli.schedules.template import Config, Features, Knobs, Packer, Template
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.target import CpuTarget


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


def pixel_choices(conv: Conv, target: CpuTarget) -> tuple[int, ...]:
    """Outputs in registers, beside a line of weights and an input."""
    axis = conv.axes[-1]
    most = min(target.registers - min(axis.kernel, TAPS_HELD) - 3, 20)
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
    open_sizes = True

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
        channels = task.out_channels
        line_blocks, channel_blocks = _blocks(task, config, target)
        writer = LineWriter(k, task, config["pixels"], channels)
        output = Output.of(k, task.epilogue, channels)
        with k.parallel(line_blocks.parts * channel_blocks.parts) as item:
            if config["order"] == "lines":
                line_block, channel_block = unravel(item, (line_blocks.parts, channel_blocks.parts))
            else:
                channel_block, line_block = unravel(item, (channel_blocks.parts, line_blocks.parts))
            with line_blocks.loop(k, line_block) as line:
                _find_lines(k, task, writer, line)
                vectors = (
                    channel_blocks.begin(k, channel_block),
                    channel_blocks.size(k, channel_block),
                )
                writer.write(
                    k.operands["weight"], output.at(line * task.axes[-1].output, 0), *vectors
                )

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


def _find_lines(k: CpuKernel, conv: Conv, writer: LineWriter, line: Value) -> None:
    image, *position = unravel(line, conv.output_shape[:-2])
    pitches = dense_strides(conv.inputs[0].shape)[:-2]
    writer.forget_lines()
    with k.loop(math.prod(conv.kernel[:-1])) as outer_tap:
        source, inside = [image], k.compare("==", 0, 0)
        tap = unravel(outer_tap, conv.kernel[:-1])
        for axis, at, step in zip(conv.axes, position, tap, strict=False):
            source.append(at * axis.stride + step * axis.dilation - axis.pad_before)
            inside &= within(k, source[-1], axis.size)
        with k.when(inside):
            writer.add_line(outer_tap, k.operands["x"] + dot(source, pitches))
