"""Depthwise convolution: a thread takes a vector of channels along a short strip of pixels."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from tunecli.ir.gpu.kernel import GpuKernel
from tunecli.ir.gpu.launch import WARP
from tunecli.ir.types import Type
from tunecli.ir.values import Value
from tunecli.ops.conv import Conv
from tunecli.ops.strided import dense_strides
from tunecli.ops.task import Array, Task
from tunecli.schedules.cuda.occupancy import (
    L2_BYTES_PER_CYCLE,
    MEMORY_LATENCY,
    SCHEDULERS,
    Occupancy,
    overlapped,
    sizes_up_to,
)
from tunecli.schedules.cuda.output import finish
from tunecli.schedules.cuda.sources import every, unravel
from tunecli.schedules.cuda.staging import VECTOR_BYTES
from tunecli.schedules.indexing import ceil_div, dot
from tunecli.schedules.template import Config, Features, Knobs, Packer, Template
from tunecli.sizes import typical
from tunecli.targets.target import CudaTarget

_MOST_UNROLLED_TAPS = 11


def taps_first(weight: Array) -> Array:
    return np.ascontiguousarray(weight.reshape(len(weight), -1).T)


class Strip:
    """One thread's work. The taps along a row are unrolled, so each input is loaded once."""

    def __init__(self, task: Conv, config: Config, target: CudaTarget) -> None:
        self.lanes: int = config["channels"]
        self.pixels: int = config["pixels"]
        last, taps = task.axes[-1], math.prod(task.kernel)
        self.row_taps = last.kernel if last.kernel <= _MOST_UNROLLED_TAPS else 1
        self.rows = taps // self.row_taps
        self.rows_at_once = self.rows if taps <= _MOST_UNROLLED_TAPS else 1
        self.steps = [
            [pixel * last.stride + tap * last.dilation for tap in range(self.row_taps)]
            for pixel in range(self.pixels)
        ]
        self.inputs = sorted({step for steps in self.steps for step in steps})
        strips = ceil_div(last.output, self.pixels)
        self.grid = (*task.output_shape[:-2], strips, task.out_channels // self.lanes)
        self.count = math.prod(self.grid)
        registers = 32 + self.lanes * (self.pixels + len(self.inputs) + self.row_taps)
        threads = config["threads"]
        self.blocks = ceil_div(self.count, threads)
        self.occupancy = Occupancy(target, typical(self.blocks), threads, registers)


class Depthwise(Template[Conv, CudaTarget]):
    name = "cuda_depthwise"
    target_kind = "cuda"
    open_sizes = True

    def supports(self, task: Task, target: CudaTarget) -> bool:
        return isinstance(task, Conv) and task.depthwise and task.dtype in ("float32", "float16")

    def knobs(self, task: Conv, target: CudaTarget) -> Knobs:
        widest = math.gcd(task.out_channels, VECTOR_BYTES // Type(task.dtype).itemsize)
        return {
            "channels": sizes_up_to(widest, (1, 2, 4, 8)),
            "pixels": sizes_up_to(task.axes[-1].output, (1, 2, 3, 4, 7, 8)),
            "threads": (64, 128, 256),
        }

    def packers(self, task: Conv, config: Config, target: CudaTarget) -> Mapping[str, Packer]:
        return {"weight": taps_first}

    def features(self, task: Conv, config: Config, target: CudaTarget) -> Features:
        strip = Strip(task, config, target)
        loads = strip.rows * (len(strip.inputs) + strip.row_taps)
        products = strip.rows * strip.row_taps * strip.pixels * strip.lanes
        instructions = 60 + products + loads * (4 + strip.lanes)
        vector_bytes = strip.lanes * Type(task.dtype).itemsize
        # The first cache serves most of what neighbouring threads read again.
        traffic = config["threads"] * loads * vector_bytes / (4 * L2_BYTES_PER_CYCLE)
        features = strip.occupancy.features(
            task,
            busy=overlapped(config["threads"] / WARP * instructions / SCHEDULERS, traffic),
            latency=2 * instructions + MEMORY_LATENCY * (1 + strip.rows / strip.rows_at_once),
        )
        return replace(
            features,
            work=2 * strip.count * products / task.flops,
            loads_per_fma=loads / products,
            inner_steps=products,
            unrolled_steps=products * strip.rows_at_once / strip.rows,
            l2_traffic=strip.count * loads * vector_bytes / task.flops,
        )

    def emit(self, k: GpuKernel, task: Conv, config: Config, target: CudaTarget) -> None:
        strip = Strip(task, config, target)
        grid, last = strip.occupancy, task.axes[-1]
        with k.launch(strip.blocks, grid.threads, resident=grid.resident) as at:
            item = at.block * grid.threads + at.thread
            with k.when(item < strip.count):
                *place, channel = unravel(item, strip.grid)
                place[-1] *= strip.pixels
                channel *= strip.lanes
                sums = [k.variable(0.0, Type("float32", strip.lanes)) for _ in strip.steps]
                with k.loop(k.constant(0, k.index), strip.rows, strip.rows_at_once) as first:
                    for row in range(strip.rows_at_once):
                        tap = (first + row) * strip.row_taps
                        seen = dict(_inputs(k, task, strip, place, channel, tap))
                        for along in range(strip.row_taps):
                            at_tap = k.operands["weight"] + (tap * task.out_channels + channel)
                            weight = k.load(at_tap + along * task.out_channels, strip.lanes)
                            weight = k.cast(weight, "float32")
                            for total, steps in zip(sums, strip.steps, strict=True):
                                total.set(k.fma(seen[steps[along]], weight, total.get()))
                for total in sums:
                    k.pin(total.get())
                start = channel + dot(place, dense_strides(task.output_shape)[:-1])
                for pixel, total in enumerate(sums):
                    ragged = pixel and last.output % strip.pixels
                    with k.when(place[-1] + pixel < last.output if ragged else True):
                        offset = start + pixel * task.out_channels
                        result = finish(k, task.epilogue, total.get(), offset, channel)
                        k.store(k.operands["y"] + offset, result)


def _inputs(
    k: GpuKernel, task: Conv, strip: Strip, place: list[Value], channel: Value, tap: Value
) -> Iterator[tuple[int, Value]]:
    """What a strip sees of one row of the input, by its distance from the first tap."""
    image, *pixel = place
    *outer, column = coordinates = [
        at * axis.stride + within * axis.dilation - axis.pad_before
        for at, within, axis in zip(pixel, unravel(tap, task.kernel), task.axes, strict=True)
    ]
    row_inside = every(
        *(at < axis.size for at, axis in zip(outer, task.axes, strict=False) if axis.padded)
    )
    start = channel + dot([image, *coordinates], dense_strides(task.inputs[0].shape)[:-1])
    for step in strip.inputs:
        inside = column + step < task.axes[-1].size
        inside = inside if row_inside is None else inside & row_inside
        # Padding reads a place that exists, so that no branch keeps the loads apart.
        offset = k.select(inside, start + step * task.in_channels, 0)
        loaded = k.select(inside, k.load(k.operands["x"] + offset, strip.lanes), 0)
        yield step, k.cast(loaded, "float32")
