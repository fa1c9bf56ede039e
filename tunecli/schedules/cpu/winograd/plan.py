"""What a Winograd config makes of a convolution: its blocks, its packed weights and its cost."""

import math
from dataclasses import dataclass, replace

import numpy as np

from tunecli.ir.values import Index
from tunecli.ops.conv import Axis, Conv
from tunecli.ops.task import Array
from tunecli.schedules.cpu.blocks import Split, unravel
from tunecli.schedules.cpu.cost import Demand, loop_cycles, spilled, step_cycles
from tunecli.schedules.cpu.output import activation_cost
from tunecli.schedules.cpu.panels import to_panels
from tunecli.schedules.cpu.tile import LINE_FLOATS, TileShape, tile_shape
from tunecli.schedules.cpu.winograd.algebra import Transform
from tunecli.schedules.indexing import ceil_div, round_up
from tunecli.schedules.template import Config
from tunecli.sizes import Size, minimum, typical
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.target import CpuTarget


@dataclass(frozen=True)
class PatchAxis:
    """Patches along one axis. A dilated axis is several interleaved undilated ones.

    A long kernel is cut into groups of taps that lie one patch apart, so each group reads what has
    been transformed for a later patch.
    """

    axis: Axis
    transform: Transform

    @classmethod
    def of(cls, axis: Axis, outputs: int) -> "PatchAxis":
        if axis.kernel == 1:
            return cls(axis, Transform(1, 1))
        return cls(
            axis,
            Transform(outputs, axis.kernel if axis.kernel <= 5 else 4 + (axis.kernel % 4 == 1)),
        )

    @property
    def spacing(self) -> int:
        return self.axis.dilation if self.axis.kernel > 1 else 1

    @property
    def groups(self) -> int:
        return 1 + ceil_div(self.axis.kernel - self.transform.taps, self.transform.outputs)

    @property
    def overhang(self) -> int:
        """The further patches that a patch's last group reaches."""
        return (self.groups - 1) * self.spacing

    @property
    def patches(self) -> Size:
        whole, rest = divmod(self.axis.output, self.transform.outputs * self.spacing)
        if self.spacing == 1:
            return ceil_div(self.axis.output, self.transform.outputs) + self.overhang
        return whole * self.spacing + minimum(rest, self.spacing) + self.overhang

    def first_output(self, patch: Index) -> Index:
        spacing = self.spacing
        return patch // spacing * (spacing * self.transform.outputs) + patch % spacing

    def weight_matrix(self, evaluated: bool) -> Array:
        """`[point, group, tap of the kernel]`. Where two groups overlap, the later has the tap."""
        own, shift = self.transform.weight_matrix(evaluated), self.transform.outputs
        matrix = np.zeros((len(own), self.groups, self.axis.kernel))
        for group in range(self.groups):
            taps = shift if group < self.groups - 1 else self.axis.kernel - group * shift
            matrix[:, group, group * shift : group * shift + taps] = own[:, :taps]
        return matrix


def patch_axes(conv: Conv, outputs: int) -> tuple[PatchAxis, PatchAxis]:
    rows, columns = (Axis(1), *conv.axes)[-2:]
    return PatchAxis.of(rows, outputs), PatchAxis.of(columns, outputs)


def _odd_lines(floats: int) -> int:
    """A pitch that spreads rows over all sets of a cache."""
    return (ceil_div(floats, LINE_FLOATS) | 1) * LINE_FLOATS


class Plan:
    def __init__(self, conv: Conv, config: Config, target: CpuTarget) -> None:
        self.conv, self.target = conv, target
        self.rows, self.columns = patch_axes(conv, config["outputs"])
        self.points = self.rows.transform.points * self.columns.transform.points
        self.patches = conv.batch * self.rows.patches * self.columns.patches
        stored_as = config.get("weights", "transformed")
        self.evaluated = (stored_as != "raw", stored_as == "transformed")
        """Whether the weights are stored transformed down the rows, and along them."""
        if self.evaluated[1]:
            self.shape = tile_shape(config["tile"])
        else:
            # All the points of a row are summed together, beside the taps and their values.
            self.shape = TileShape((target.registers - 8) // self.columns.transform.points, 1)
        self.width = self.shape.vectors * target.lanes
        self.panels = ceil_div(conv.out_channels, self.width)
        self.blocks = Split.at_most(self.patches, config["tiles"] * self.shape.rows)
        self.depths = Split.at_most(conv.in_channels, config["depth"])
        self.shared: bool = config["input"] == "shared"
        self.typical_blocks = Split.at_most(typical(self.patches), self.blocks.largest)
        # The order of one block says nothing, and a larger call must not transform its many again.
        outgrows = self.typical_blocks.parts == 1 != self.blocks.parts
        self.rows_first: bool = config["order"] == "rows" or outgrows
        self.prefetch: bool = config["prefetch"]
        self.unroll: int = config["unroll"]
        self.transformed = self.blocks.largest + self.columns.overhang
        """The patches of a block's input."""
        self.depth = conv.in_channels * self.columns.groups
        self.input_pitch = _odd_lines(conv.in_channels)
        self.input_plane = _odd_lines(self.transformed * self.input_pitch)
        self.product_plane = _odd_lines(self.blocks.largest * self.width)
        stored = [
            one.transform.points if evaluated else one.axis.kernel
            for one, evaluated in zip((self.rows, self.columns), self.evaluated, strict=True)
        ]
        self.panel_floats = math.prod(stored) * self.depth * self.width
        self.taps_offset = self.panels * self.panel_floats if self.evaluated[0] else 0
        """Where the untransformed weights start."""
        self.measures_offset = self.points * self.input_plane
        """Where the guard's two floats for each patch follow a block's transformed inputs."""
        self.block_floats = self.measures_offset + round_up(2 * self.transformed, LINE_FLOATS)

    def corner(self, k: CpuKernel, patch: Index) -> tuple[Index, Index, Index]:
        """A patch's image, and the row and column of its first output."""
        counts = (self.conv.batch, self.rows.patches, self.columns.patches)
        image, row, column = unravel(k.unify(patch)[0], counts)
        return image, self.rows.first_output(row), self.columns.first_output(column)

    @property
    def tile_rows(self) -> tuple[int, ...]:
        """The heights that register tiles have, over all blocks."""
        splits = (Split.at_most(size, self.shape.rows) for size in self.blocks.sizes)
        return tuple(dict.fromkeys(rows for split in splits for rows in split.sizes))

    @property
    def packer(self) -> "WinogradWeights":
        # Sizes are left out, so that layers that differ only in them share their packed weights.
        rows, columns = (
            replace(one, axis=Axis(1, one.axis.kernel)) for one in (self.rows, self.columns)
        )
        return WinogradWeights((rows, columns), self.evaluated, self.width, self.target.lanes)

    def demand(self) -> Demand:
        conv, target, threads, lanes = (
            self.conv,
            self.target,
            self.target.threads,
            self.target.lanes,
        )
        blocks, across = self.blocks, self.columns.transform.points
        high = ceil_div(blocks.largest, self.shape.rows)
        height = self.patches / blocks.parts / high
        in_vectors, out_vectors = (
            ceil_div(c, lanes) for c in (conv.in_channels, conv.out_channels)
        )
        vectors = out_vectors / self.panels
        if self.evaluated[1]:
            tiles, per_step = self.points, step_cycles(height, vectors, self.unroll)
            sums, loaded = height * vectors, float(self.width)
        else:
            tiles, sums = self.rows.transform.points, height * across
            loaded = self.panel_floats / conv.in_channels / (tiles if self.evaluated[0] else 1.3)
            unevaluated = 0 if self.evaluated[0] else 4
            per_step = loop_cycles(sums + across + unevaluated, sums + 3 + unevaluated, 1)
        tiles *= blocks.parts * high * self.panels
        items = blocks.parts * self.panels
        repeats = 1.0 if self.shared else min(threads, self.panels)
        if not self.shared and self.rows_first:
            repeats = min(1 + (threads - 1) / blocks.parts, repeats)
        elif not self.shared and blocks.parts > 1:
            repeats = self.panels
        outputs = self.rows.transform.outputs * self.columns.transform.outputs
        cycles = (
            tiles * (self.depth * per_step + self.depths.parts * (10 + sums))
            + repeats
            * (self.patches + blocks.parts * self.columns.overhang)
            * self.points
            * (in_vectors * 10 + 2)
            + self.patches
            * out_vectors
            * (self.points * 2 + outputs * activation_cost(conv.epilogue))
            + self.patches * self.panels * outputs * 2
        )
        x, y = conv.inputs[0].nbytes, conv.outputs[0].nbytes
        inputs = 4 * self.points * self.input_plane
        products, panel = 4 * self.points * self.product_plane, 4 * self.panel_floats
        weights = panel * self.panels
        l1_footprint = 4 * self.depths.largest * (loaded * self.columns.groups + blocks.largest)
        reloads = 1 + (high - 1) * spilled(l1_footprint, target.l1_bytes)
        if not self.evaluated[0]:
            reloads += 3 * spilled(l1_footprint, target.l1_bytes)
        l2_bytes = items * (panel * reloads + inputs + 2 * products * self.depths.parts)
        l2_bytes += repeats * blocks.parts * inputs * 2
        far = (x + y * (1 + (conv.epilogue.residual != "none"))) * 0.35
        far += items * inputs * spilled(inputs + products + panel / 2, target.l2_bytes)
        if self.shared:
            far += blocks.parts * inputs * 2.5
        if self.rows_first:
            l2_footprint = weights + inputs + products + (x + y) / blocks.parts
            far += (
                0.15
                * weights
                * max(blocks.parts - threads, 0)
                * spilled(l2_footprint, target.l2_bytes)
            )
            cold = weights * (1 + min(blocks.parts, threads)) / 2
        else:
            l2_footprint = panel + inputs * (blocks.parts if self.shared else 1) + products
            missed = spilled(l2_footprint, target.l2_bytes) * (blocks.parts > 1)
            far += 0.25 * (weights * (blocks.parts - 1) + items * inputs) * missed
            far += 0.1 * (x + y)
            cold = weights
        hidden = self.prefetch and (self.rows_first or blocks.parts == 1)
        return Demand(
            cycles=cycles,
            multiplies=self.points * self.patches * self.depth * out_vectors * lanes,
            items=items,
            barriers=1 + self.shared,
            l2_bytes=l2_bytes,
            far_bytes=far,
            cold_bytes=cold,
            exposed=0.2 if hidden else 0.6 if self.prefetch else 1,
            copied_bytes=repeats * blocks.parts * inputs,
            l1_footprint=l1_footprint,
            l2_footprint=l2_footprint,
            inner_steps=self.depths.largest,
        )


@dataclass(frozen=True)
class WinogradWeights:
    """Packs panels whose rows are in the order that the kernel reads them.

    transformed  [panel, row point, column point, channel, group, width]
    half         [panel, row point, channel, column tap, width]
    raw          [panel, channel, row tap, column tap, width]

    The first two are followed by `[vector, channel, tap, lane]`, which only the guard reads.
    """

    axes: tuple[PatchAxis, PatchAxis]
    evaluated: tuple[bool, bool]
    width: int
    lanes: int

    @property
    def tap_factors(self) -> list[float]:
        """What makes each untransformed tap the model's again: raw weights are stored scaled."""
        if self.evaluated[0]:
            return [1.0] * math.prod(along.axis.kernel for along in self.axes)
        scales = (along.transform.weight_matrix(False).diagonal() for along in self.axes)
        return [float(1 / scale) for scale in np.kron(*scales)]

    def __call__(self, weight: Array) -> Array:
        pairs = zip(self.axes, self.evaluated, strict=True)
        down, along = (axis.weight_matrix(evaluated) for axis, evaluated in pairs)
        out_channels, in_channels = weight.shape[:2]
        by_channel = weight.reshape(out_channels, in_channels, -1)
        taps = to_panels(by_channel.transpose(1, 2, 0), self.width)
        both = np.kron(down[:, 0], along.reshape(-1, along.shape[-1])).astype(np.float32)
        guarded = np.empty(0)
        if self.evaluated[0]:
            guarded = to_panels(by_channel.transpose(1, 2, 0), self.lanes)
        size = len(taps) * in_channels * len(both) * self.width
        packed = np.empty(size + guarded.size, np.float32)
        packed[size:] = guarded.ravel()
        channel_axis = 2 if self.evaluated[1] else 1 if self.evaluated[0] else 0
        # A panel stays in the cache, and a channel's product is too small to wake BLAS's threads.
        for panel, own in zip(packed[:size].reshape(len(taps), -1), taps, strict=True):
            values = (both @ own).reshape(in_channels, len(down), *along.shape[:2], self.width)
            values = np.moveaxis(values, 0, channel_axis)
            panel.reshape(values.shape)[...] = values
        return packed
