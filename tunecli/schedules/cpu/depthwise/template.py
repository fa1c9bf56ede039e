"""Depthwise convolution, and groups so narrow that several lie side by side in one vector."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np

from tunecli.ir.values import Pointer, Value
from tunecli.ops.conv import Conv
from tunecli.ops.narrow import NarrowConv
from tunecli.ops.strided import dense_strides
from tunecli.ops.task import Array, Task, numpy_type
from tunecli.schedules.cpu.blocks import Split, doublings, unravel, within
from tunecli.schedules.cpu.cost import Demand, spilled
from tunecli.schedules.cpu.depthwise.line import TAPS_HELD, Inputs, LineWriter, tap_words
from tunecli.schedules.cpu.narrow_input import NarrowInput, narrow_input, stored_as, stored_input
from tunecli.schedules.cpu.narrow_output import narrow_output
from tunecli.schedules.cpu.output import Output, TileOutput, activation_cost
from tunecli.schedules.cpu.panels import to_panels
from tunecli.schedules.cpu.tile import TileShape
from tunecli.schedules.indexing import ceil_div, dot, round_up
from tunecli.schedules.template import Config, Features, Knobs, Packer, Template
from tunecli.targets.cpu.dots import FMA, GROUPS, Dot, dots_for
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.target import CpuTarget


def fits_in_a_vector(conv: Conv, target: CpuTarget) -> bool:
    width = conv.in_channels // conv.groups
    square = conv.groups > 1 and conv.in_channels == conv.out_channels
    return square and width < target.lanes and target.lanes % width == 0


@dataclass(frozen=True)
class VectorWeights:
    """Packs a weight as `[vector, *outer taps, input of the group, word of a line, lane]`."""

    lanes: int
    dot: Dot = FMA

    def __call__(self, weight: Array) -> Array:
        group, ends = self.dot.group, tap_words(weight.shape[-1], self.dot.group)
        words = np.zeros((*weight.shape[:-1], len(ends), group), numpy_type(self.dot.precision))
        for number, end in enumerate(ends):
            taps = weight[..., number * group : end + 1]
            words[..., number, group - taps.shape[-1] :] = taps
        joined = words.view(np.float32)[..., 0]
        return to_panels(np.moveaxis(joined, (1, 0), (-3, -1)), self.lanes)


def pixel_choices(conv: Conv, target: CpuTarget) -> tuple[int, ...]:
    """Outputs in registers, beside a line of weights and an input."""
    axis, spare = conv.axes[-1], 3 if conv.precision == "float32" else 5
    most = max(min(target.registers - min(axis.kernel, TAPS_HELD) - spare, 20), 4)
    return tuple(sorted({Split.at_most(axis.output, size).largest for size in range(4, most + 1)}))


def line_cycles(conv: Conv, pixels: int, target: CpuTarget, instruction: Dot = FMA) -> float:
    """The cycles for one output line of one channel vector."""
    axis, width = conv.axes[-1], conv.in_channels // conv.groups
    tiles, words = ceil_div(axis.output, pixels), len(tap_words(axis.kernel, instruction.group))
    outputs, narrow = axis.output / tiles, conv.precision != "float32"
    inputs = min(axis.covered(pixels), pixels * axis.kernel)
    arithmetic = outputs * words * instruction.group / instruction.rate + inputs * (
        (width > 1) + narrow
    )
    per_line = max(arithmetic / 2, (inputs + words) / 2, 4 * words) + 4
    per_tile = 20 + outputs * (1 + 2 * narrow + activation_cost(conv.epilogue) / 2)
    return tiles * (math.prod(conv.kernel[:-1]) * width * per_line + per_tile)


class Depthwise(Template[Conv, CpuTarget]):
    """A parallel item is `lines` output lines of `vectors` channel vectors, `pixels` at a time.

    A narrow task's `words` is the format in which it is multiplied. A wider one is as exact.
    """

    name = "depthwise"
    precisions = ("float32", "bfloat16", "int16", "int8")
    open_sizes = True
    rescales = True

    def supports(self, task: Task, target: CpuTarget) -> bool:
        return isinstance(task, Conv) and task.dtype == "float32" and fits_in_a_vector(task, target)

    def knobs(self, task: Conv, target: CpuTarget) -> Knobs:
        return {
            "pixels": pixel_choices(task, target),
            "lines": doublings(min(math.prod(task.output_shape[:-2]), 64)),
            "vectors": doublings(ceil_div(task.out_channels, target.lanes)),
            "order": ("lines", "channels"),
            **({"words": _word_formats(task)} if isinstance(task, NarrowConv) else {}),
        }

    def packers(self, task: Conv, config: Config, target: CpuTarget) -> Mapping[str, Packer]:
        return {"weight": VectorWeights(target.lanes, _dot(config, target))}

    def emit(self, k: CpuKernel, task: Conv, config: Config, target: CpuTarget) -> None:
        channels = task.out_channels
        line_blocks, channel_blocks = _blocks(task, config, target)
        ends: AbstractContextManager[TileOutput]
        if isinstance(task, NarrowConv):
            x, inputs, source = _narrow_source(k, task, _dot(config, target))
            ends = narrow_output(k, task, source)
        else:
            x, inputs = k.operands["x"], Inputs(channels)
            ends = nullcontext(Output.of(k, task.epilogue, channels))
        writer = LineWriter(k, task, config["pixels"], inputs)
        with ends as output, k.parallel(line_blocks.parts * channel_blocks.parts) as item:
            if config["order"] == "lines":
                line_block, channel_block = unravel(item, (line_blocks.parts, channel_blocks.parts))
            else:
                channel_block, line_block = unravel(item, (channel_blocks.parts, line_blocks.parts))
            with line_blocks.loop(k, line_block) as line:
                _find_lines(k, x, writer, line)
                writer.write(
                    k.operands["weight"],
                    output.at(line * task.axes[-1].output, 0),
                    channel_blocks.begin(k, channel_block),
                    channel_blocks.size(k, channel_block),
                )

    def features(self, task: Conv, config: Config, target: CpuTarget) -> Features:
        lines, channels = _blocks(task, config, target)
        x, y = task.inputs[0].nbytes, task.outputs[0].nbytes
        outer_taps, axis = math.prod(task.kernel[:-1]), task.axes[-1]
        vector_bytes = numpy_type(task.inputs[0].dtype).itemsize * target.lanes
        per_line = line_cycles(task, config["pixels"], target, _dot(config, target))
        window = (
            (outer_taps * axis.size + axis.output + task.depth) * channels.largest * vector_bytes
        )
        rereads = outer_taps * lines.total * axis.size * channels.total * vector_bytes - x
        missed = max(spilled(window, target.l1_bytes), 1 / lines.largest)
        # Taking a few channels of each pixel defeats the hardware's prefetcher.
        scattered = 1 + (channels.parts > 1) * (1 + 4 / channels.largest)
        far = (x + y) * max(spilled((x + y) / target.threads, target.l2_bytes), 0.1)
        demand = Demand(
            cycles=lines.total * channels.total * per_line,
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


def _word_formats(conv: NarrowConv) -> tuple[str, ...]:
    if conv.precision == "bfloat16":
        # A word of one tap would hold its neighbour too, and a NaN there would spread.
        return ("bfloat16", "float32")[conv.kernel[-1] == 1 :]
    return ("int8", "int16", "float32")[conv.precision == "int16" :]


def _dot(config: Config, target: CpuTarget) -> Dot:
    return dots_for(config.get("words", "float32"), target)[0]


def _narrow_source(
    k: CpuKernel, conv: NarrowConv, instruction: Dot
) -> tuple[Pointer, Inputs, NarrowInput]:
    x, pitch = stored_as(k.operands["x"]), conv.in_channels
    if x.dtype == "float32":
        source, group = narrow_input(k, conv), GROUPS[conv.precision]
        x, pitch = source.words.as_dtype(f"uint{32 // group}"), round_up(pitch, group)
    else:
        source = stored_input(k)
    assert not isinstance(source.zero, Pointer), "a convolution has no scale for each row"
    return x, Inputs(pitch, x.dtype, instruction, source.zero), source


def _find_lines(k: CpuKernel, x: Pointer, writer: LineWriter, line: Value) -> None:
    conv = writer.conv
    image, *position = unravel(line, conv.output_shape[:-2])
    pitches = dense_strides((conv.batch, *conv.sizes, writer.inputs.pitch))[:-2]
    writer.forget_lines()
    with k.loop(writer.outer_taps) as outer_tap:
        source, inside = [image], k.compare("==", 0, 0)
        tap = unravel(outer_tap, conv.kernel[:-1])
        for axis, at, step in zip(conv.axes, position, tap, strict=False):
            source.append(at * axis.stride + step * axis.dilation - axis.pad_before)
            inside &= within(k, source[-1], axis.size)
        with k.when(inside):
            writer.add_line(outer_tap, x + dot(source, pitches))
        with k.when(~inside):
            writer.add_padding(outer_tap)
