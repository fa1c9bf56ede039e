"""Finds the patches that Winograd would get wrong, and convolves those directly.

The transforms mix all of a patch's inputs into every output, and count on the inputs outside an
output's window to cancel. Their rounding error stays, and so does a NaN. That matters where the
patch holds far more than a window does: beside a no-data value, or at the edge of a field of zeros.

So the sum of squares of the whole patch is compared with that of a few probes, which are pixels
so placed that every window holds one of them.
"""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from itertools import product

from tunecli.ir.types import Type
from tunecli.ir.values import Index, Pointer, Value
from tunecli.schedules.cpu.blocks import unravel, vector_steps, within
from tunecli.schedules.cpu.output import Output
from tunecli.schedules.cpu.tile import Tile
from tunecli.schedules.cpu.winograd.plan import PatchAxis, Plan
from tunecli.sizes import at_most
from tunecli.targets.cpu.kernel import CpuKernel

_MOST_CONTRAST = 2.0**15
"""Of a patch's sum of squares over a probe's. The error is then about 1e-4 of an output's size."""
_DIRECT_ROWS = 8
"""Outputs that are summed together, which hides a multiply-add's latency."""


class PatchGuard:
    """Each transformed patch has two floats of `measures`: its own sum, and its least probe's."""

    def __init__(self, k: CpuKernel, plan: Plan, zeros: Pointer) -> None:
        self.k, self.plan, self.zeros, self.lanes = k, plan, zeros, k.target.lanes

    def measure(self, measures: Pointer, patch: Index, squares: Value) -> None:
        """`squares` is a vector that the transform has summed the patch's squares in."""
        k, plan = self.k, self.plan
        image, top, left = plan.corner(k, patch)
        places = product(_probes(k, plan.rows, top), _probes(k, plan.columns, left))
        probes = [self._input(image, y, x) for y, x in places]
        totals = [k.variable(0, Type("float32", self.lanes)) for _ in probes]
        for start, mask in vector_steps(k, plan.conv.in_channels):
            for probe, total in zip(probes, totals, strict=True):
                value = k.load(probe + start, self.lanes, mask)
                total.set(k.fma(value, value, total.get()))
        k.store(measures, k.fold_lanes(squares, operator.add))
        k.store(measures + 1, reduce(k.minimum, _lane_sums(k, [total.get() for total in totals])))

    def is_safe(self, measures: Pointer) -> Value:
        """A long kernel's later groups of taps read later patches, which count too."""
        k, columns = self.k, self.plan.columns
        sums = (k.load(measures + 2 * group * columns.spacing) for group in range(columns.groups))
        total = reduce(operator.add, sums)
        return (total <= k.load(measures + 1) * _MOST_CONTRAST) & (total < math.inf)

    def convolve(self, patch: Index, panel: Index) -> None:
        """One panel of one patch's outputs, from the weights as the model gave them."""
        k, plan, lanes, conv = self.k, self.plan, self.lanes, self.plan.conv
        rows, columns = plan.rows, plan.columns
        image, top, left = plan.corner(k, patch)
        shape = rows.transform.outputs, columns.transform.outputs
        count = math.prod(shape)
        together, sums = min(count, _DIRECT_ROWS), k.local("float32", count * lanes)

        def position(output: Value) -> tuple[Index, Index]:
            down, along = unravel(output, shape)
            return top + down * rows.spacing, left + along * columns.spacing

        first = panel * plan.width
        with k.loop(first, k.minimum(first + plan.width, conv.out_channels), lanes) as channel:
            with k.loop(0, count, together) as output:
                positions = [position(output + row) for row in range(together)]
                self._sum(image, positions, channel).store(sums + output * lanes, lanes)
            mask = k.lane_mask(conv.out_channels - channel, lanes)
            corner = Output.of(k, conv.epilogue, conv.out_channels).at(0, channel)
            with k.loop(count) as output:
                y, x = position(output)
                with k.when(within(k, y, rows.axis.output) & within(k, x, columns.axis.output)):
                    pixel = (image * rows.axis.output + y) * columns.axis.output + x
                    biased = k.load(sums + output * lanes, lanes) + corner.bias_vector(mask)
                    corner.write(pixel * conv.out_channels, biased, mask)

    def _sum(self, image: Index, outputs: Sequence[tuple[Index, Index]], channel: Value) -> Tile:
        k, plan, lanes = self.k, self.plan, self.lanes
        rows, columns, depth = plan.rows.axis, plan.columns.axis, plan.conv.in_channels
        taps = rows.kernel * columns.kernel
        weights = k.operands["weight"] + (plan.taps_offset + channel * (depth * taps))
        tile = Tile(k, len(outputs), 1)
        with k.loop(taps) as tap:
            down, along = unravel(tap, (rows.kernel, columns.kernel))
            down = down * rows.dilation - rows.pad_before
            along = along * columns.dilation - columns.pad_before
            inputs = [self._input(image, y + down, x + along) for y, x in outputs]
            part = Tile(k, len(outputs), 1)
            part.multiply(inputs, weights + tap * lanes, depth, right_step=taps * lanes)
            factor = k.extract(k.vector(plan.packer.tap_factors, "float32"), tap)
            for (total,), (own,) in zip(tile.sums, part.sums, strict=True):
                total.set(k.fma(own.get(), factor, total.get()))
        return tile

    def _input(self, image: Index, y: Index, x: Index) -> Pointer:
        """A pixel's channels, or zeros where it lies in the padding."""
        k, height, width = self.k, self.plan.rows.axis.size, self.plan.columns.axis.size
        pixel = k.operands["x"] + ((image * height + y) * width + x) * self.plan.conv.in_channels
        return k.select(within(k, y, height) & within(k, x, width), pixel, self.zeros)


def _probes(k: CpuKernel, along: PatchAxis, first_output: Index) -> list[Index]:
    """The last window's first tap and, if the first window ends before that, its last tap."""
    axis, outputs, spacing = along.axis, along.transform.outputs, along.spacing
    taps = sorted({outputs - 1, min(axis.kernel, outputs) - 1})
    probes = [first_output + (tap * spacing - axis.pad_before) for tap in taps]
    if not all(at_most(pad, axis.reach - 1) for pad in (axis.pad_before, axis.pad_after)):
        return probes
    # Every window reaches the image, so one that holds padding also holds the pixel nearest to it.
    first = (first_output + axis.pad_before * (spacing - 1)) % spacing
    last = first + (axis.size - 1 - first) // spacing * spacing
    return [k.minimum(k.maximum(probe, first), last) for probe in probes]


def _lane_sums(k: CpuKernel, vectors: list[Value]) -> list[Value]:
    """The sum of each of one, two or four vectors' lanes. They share their shuffles."""
    count = len(vectors)
    joined = reduce(operator.add, k.transpose(vectors))
    while (lanes := joined.type.lanes) > count:
        halves = range(lanes // 2), range(lanes // 2, lanes)
        joined = reduce(operator.add, (k.shuffle(joined, joined, half) for half in halves))
    return [k.extract(joined, lane) for lane in range(count)]
