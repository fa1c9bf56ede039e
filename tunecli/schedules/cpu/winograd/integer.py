"""Winograd's F(2, 3) and F(4, 3) in integers, which give a direct int8 convolution's sums exactly.

With the points 0, 1, -1, 2, -2 and infinity, transformed bytes fit in int16. The transforms'
fractions are multiplied out, so the result is a multiple of the sum. Its int32 arithmetic wraps
around, which loses nothing of a sum that is small enough: an odd factor has an inverse modulo 2^32,
and each factor of two costs one of the highest bits. So the channels are taken in chunks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.task import Array
from tunecli.schedules.cpu.blocks import within
from tunecli.schedules.cpu.narrow_input import NarrowInput
from tunecli.schedules.cpu.narrow_output import NarrowOutput, OutputPanel
from tunecli.schedules.cpu.panels import panel_cases, to_panels
from tunecli.schedules.cpu.tile import Tile
from tunecli.schedules.cpu.winograd.patches import PatchNest
from tunecli.schedules.cpu.winograd.plan import Plan
from tunecli.schedules.indexing import ceil_div
from tunecli.targets.cpu.dots import dots_for
from tunecli.targets.cpu.kernel import CpuKernel

_CENTRE = 128
"""Taken off each input, which halves the largest sum."""
_WEIGHT_MATRICES = {
    2: ((2, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 2)),
    4: ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 6)),
}
_MULTIPLES = {2: (1, 2), 4: (9, 6)}
"""What both axes together multiply a sum by: an odd factor, and the exponent of a power of two."""


def most_channels(outputs: int, largest_weight: int) -> int:
    """In a chunk."""
    return (2 ** (31 - _MULTIPLES[outputs][1]) - 1) // (9 * _CENTRE * largest_weight)


def _evaluated(x: Sequence[Value]) -> list[Value]:
    if len(x) == 4:
        return [x[0] - x[2], x[1] + x[2], x[2] - x[1], x[3] - x[1]]
    even, odd = x[4] - x[2], x[3] - x[1]
    near_even, near_odd, far_odd = x[4] - (x[2] << 2), x[3] - (x[1] << 2), odd + odd
    first, last = even + ((x[0] - x[2]) << 2), x[5] - x[3] - (odd << 2)
    return [first, near_even + near_odd, near_even - near_odd, even + far_odd, even - far_odd, last]


def _interpolated(products: Sequence[Value]) -> list[Value]:
    first, *paired, last = products
    even, odd = paired[0] + paired[1], paired[0] - paired[1]
    if len(paired) == 2:
        return [first + even, odd + last]
    far_even, far_odd = paired[2] + paired[3], (paired[2] - paired[3]) << 1
    return [
        first + even + far_even,
        odd + far_odd,
        even + (far_even << 2),
        odd + ((far_odd + last) << 2),
    ]


@dataclass(frozen=True)
class IntegerWeights:
    """Packs `[panel, chunk, point, pair of channels, width]`, as words of two int16."""

    outputs: int
    chunk: int
    width: int

    def __call__(self, weight: Array) -> Array:
        matrix = np.array(_WEIGHT_MATRICES[self.outputs], np.float32)
        columns, channels = weight.shape[:2]
        taps = weight.reshape(columns, channels // 2, 2, 9).transpose(3, 1, 0, 2)
        # Floats hold these sums exactly, and numpy multiplies them far faster than integers.
        values = np.kron(matrix, matrix) @ np.ascontiguousarray(taps, np.float32).reshape(9, -1)
        words = values.astype(np.int16).view(np.float32)
        by_chunk = words.reshape(len(words), -1, self.chunk // 2, columns).swapaxes(0, 1)
        return to_panels(by_chunk, self.width)


class IntegerNest(PatchNest):
    """`plan` is that of one chunk, with a pair of channels as one."""

    def __init__(self, k: CpuKernel, plan: Plan, chunks: int, source: NarrowInput) -> None:
        super().__init__(k, plan, dots_for("int16", k.target)[0], chunks * plan.block_floats)
        assert isinstance(source.zero, Value)
        self._x = source.words.as_dtype("uint8")
        self._chunks, self._chunk = chunks, 2 * plan.conv.in_channels
        self._side = plan.rows.transform.outputs
        self._sums = k.thread_scratch(plan.blocks.largest * self._side**2 * plan.width, "int32")
        self._padding = k.thread_scratch(chunks * self._chunk, "uint8")
        with k.loop(0, chunks * self._chunk, 2 * self.lanes) as channel:
            zeros = k.broadcast(k.cast(source.zero, "uint8"), 2 * self.lanes)
            k.store(self._padding + channel, zeros)

    def transform(self, inputs: Pointer, first: Index, member: Index) -> None:
        k, plan, side, lanes = self.k, self.plan, self._side + 2, 2 * self.lanes
        sources = [
            k.select(exists, self._x + pixel * (self._chunks * self._chunk), self._padding)
            for pixel, exists in self._pixels(first + member, reading=True)
        ]
        with k.loop(self._chunks) as chunk, k.loop(0, self._chunk, lanes) as start:
            channel = chunk * self._chunk + start
            x = [k.cast(k.load(pixel + channel, lanes), "int16") for pixel in sources]
            columns = [_evaluated(x[at::side]) for at in range(side)]
            values = [value for row in zip(*columns, strict=True) for value in _evaluated(row)]
            # Only the point 1 sees what is common to all inputs.
            values[side + 1] -= _CENTRE * {4: 4, 6: 36}[side]
            destination = inputs + (chunk * plan.block_floats + member * plan.input_pitch)
            for point, value in enumerate(values):
                k.store((destination + point * plan.input_plane).as_dtype("int16") + start, value)

    def convolve(
        self, output: NarrowOutput, inputs: Pointer, first: Index, count: Index, panel: Index
    ) -> None:
        """One panel of a block's outputs."""
        k, plan = self.k, self.plan
        output = output.at(0, panel * plan.width)
        for columns in panel_cases(k, panel, plan.conv.out_channels, plan.width):
            with k.loop(self._chunks) as chunk:
                weights = k.operands["weight"].as_dtype("float32")
                weights += (panel * self._chunks + chunk) * plan.panel_floats
                own = inputs + chunk * plan.block_floats
                with k.loop(plan.points) as point:
                    self._multiply_point(own, weights, point, k.constant(0), count, columns)
                with k.loop(count) as member, k.loop(0, columns, self.lanes) as column:
                    self._restore(member, column, chunk)
            start = Tile(
                k, 1, ceil_div(columns, self.lanes), replace(self.dot, left_offset=_CENTRE)
            )
            output.start(start, columns)
            with output.panel(columns) as written, k.loop(count) as member:
                self._write(written, [total.get() for total in start.sums[0]], first, member)

    def _restore(self, member: Value, column: Value, chunk: Value) -> None:
        k, plan, side = self.k, self.plan, self._side + 2
        start = (self.products + (member * plan.width + column)).as_dtype("int32")
        columns = [
            _interpolated(
                [k.load(start + point * plan.product_plane, self.lanes) for point in points]
            )
            for points in (range(at, plan.points, side) for at in range(side))
        ]
        values = (value for row in zip(*columns, strict=True) for value in _interpolated(row))
        odd, twos = _MULTIPLES[self._side]
        earlier = k.broadcast(-k.cast(chunk > 0, "int32"), self.lanes)
        for place, multiple in enumerate(values):
            total = self._sums + ((member * self._side**2 + place) * plan.width + column)
            value = multiple * pow(odd, -1, 2**32) >> twos
            if self._chunks > 1:
                value += k.load(total, self.lanes) & earlier
            k.store(total, value)

    def _write(self, panel: OutputPanel, starts: list[Value], first: Index, member: Value) -> None:
        k, plan, side = self.k, self.plan, self._side
        image, top, left = plan.corner(k, first + member)
        height, width = plan.rows.axis.output, plan.columns.axis.output
        with k.loop(side) as down, k.loop(side) as along:
            y, x = down * plan.rows.spacing + top, along * plan.columns.spacing + left
            with k.when(within(k, y, height) & within(k, x, width)):
                sums = self._sums + ((member * side + down) * side + along) * plan.width
                totals = [
                    k.load(sums + vector * self.lanes, self.lanes) + start
                    for vector, start in enumerate(starts)
                ]
                panel.write([(image * height + y) * width + x], [totals])
