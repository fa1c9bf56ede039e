"""Matmul and convolution in int8 and bfloat16 on AMX's tile registers."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tunecli.ir.types import INT32, Type
from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.conv import Conv
from tunecli.ops.narrow import Narrow
from tunecli.ops.task import Array, Task
from tunecli.schedules.cpu.blocks import Remembered, Split, copy, doublings, fill, unravel
from tunecli.schedules.cpu.cost import Demand, spilled
from tunecli.schedules.cpu.gemm.narrow import WordWeights, in_words
from tunecli.schedules.cpu.narrow_input import is_converted, narrow_input
from tunecli.schedules.cpu.narrow_output import NarrowOutput, narrow_output
from tunecli.schedules.cpu.output import activation_cost
from tunecli.schedules.cpu.panels import panel_cases, to_panels
from tunecli.schedules.cpu.tile import Tile, TileShape
from tunecli.schedules.cpu.windows import Padding, WindowReader, Windows, windows_of
from tunecli.schedules.indexing import ceil_div, round_up
from tunecli.schedules.template import Config, Features, Knobs, Packer, Template
from tunecli.targets.cpu.amx import PRODUCTS, SIDE, TileRegisters, tile_registers
from tunecli.targets.cpu.dots import dot_named, repeated
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.target import CpuTarget

_BLOCK = 2 * SIDE
"""Sums are two tiles by two, which leaves two tiles for each operand."""
_SUMS, _LEFT, _RIGHT = ((0, 1), (2, 3)), (4, 5), (6, 7)
_PRODUCT_CYCLES = 16


class Amx(Template[Narrow, CpuTarget]):
    """A parallel item is `blocks` blocks of sums high and `panels` wide.

    A tile is loaded whole, from evenly spaced rows. So a thread first copies its item's windows
    into a padded matrix, which also serves its next items on the same rows.
    """

    name = "amx"
    precisions = tuple(PRODUCTS)
    open_sizes = True
    rescales = True
    stores_accumulators = True

    def supports(self, task: Task, target: CpuTarget) -> bool:
        return (
            isinstance(task, Narrow)
            and not (isinstance(task, Conv) and task.groups > 1)
            and {"amx-tile", PRODUCTS[task.precision][0]} <= set(target.features)
        )

    def knobs(self, task: Narrow, target: CpuTarget) -> Knobs:
        plan = _Plan(task, {"blocks": 1, "panels": 1})
        return {
            "blocks": doublings(min(plan.row_blocks.total, 16)),
            "panels": doublings(min(plan.column_blocks.total, 16)),
        }

    def packers(self, task: Narrow, config: Config, target: CpuTarget) -> Mapping[str, Packer]:
        words = in_words(task)
        if isinstance(words, Conv):
            return {"weight": WordWeights(1, TilePanels(Windows(words).weight_order))}
        return {"weight": WordWeights(0, TilePanels((0, 1)))}

    def emit(self, k: CpuKernel, task: Narrow, config: Config, target: CpuTarget) -> None:
        plan, source = _Plan(task, config), narrow_input(k, task)
        rows, columns = plan.row_blocks, plan.column_blocks
        zero = source.zero if isinstance(source.zero, Value) else k.constant(0, INT32)
        # The copy needs every run, even one that lies in the padding.
        padding = Padding(repeated(k, zero), counts=k.constant(True, Type("bool")))
        reader = WindowReader(k, plan.windows, source.words, padding)
        left, remembered = k.thread_scratch(rows.largest * _BLOCK * plan.pitch), Remembered(k)
        with (
            tile_registers(k) as tiles,
            narrow_output(k, task, source) as output,
            k.parallel(rows.parts * columns.parts) as item,
        ):
            nest = _Nest(k, plan, tiles, output)
            row_block, column_block = unravel(item, (rows.parts, columns.parts))
            top = rows.begin(k, row_block) * _BLOCK
            height = k.minimum(plan.windows.pixels - top, rows.size(k, row_block) * _BLOCK)
            with remembered.unless_holding(row_block), k.loop(height) as row:
                nest.gather(reader, row + top, left + row * plan.pitch)
            with columns.loop(k, column_block) as panel, k.loop(0, height, _BLOCK) as row:
                count = k.minimum(height - row, _BLOCK)
                nest.block(left + row * plan.pitch, row + top, count, panel)

    def features(self, task: Narrow, config: Config, target: CpuTarget) -> Features:
        plan = _Plan(task, config)
        rows, columns, pixels = plan.row_blocks, plan.column_blocks, plan.windows.pixels
        products = ceil_div(pixels, SIDE) * 2 * columns.total * plan.depth // SIDE
        copied = 4 * pixels * plan.depth * (1 + (target.threads - 1) / rows.parts)
        y, weights = task.outputs[0], 4 * plan.depth * _BLOCK * columns.total
        finishing = y.size / target.lanes * (3 + activation_cost(task.epilogue) / 2)
        l2_footprint = 4 * rows.largest * _BLOCK * plan.pitch + weights
        demand = Demand(
            cycles=products * _PRODUCT_CYCLES + copied / 32 + finishing,
            multiplies=products * SIDE**3 * dot_named(task.precision, "portable").group,
            items=rows.parts * columns.parts,
            barriers=1 + is_converted(task),
            l2_bytes=products * 4 * SIDE**2,
            far_bytes=y.nbytes + weights * rows.parts * spilled(l2_footprint, target.l2_bytes),
            cold_bytes=weights,
            copied_bytes=copied,
            l2_footprint=l2_footprint,
            inner_steps=plan.depth,
        )
        return demand.features(task.flops, target, TileShape(2, 2), 1, 0)


@dataclass(frozen=True)
class TilePanels:
    """Packs a weight of words as `[panel, depth, SIDE]`, padded to whole blocks of tiles."""

    order: tuple[int, ...]

    def __call__(self, weight: Array) -> Array:
        matrix = weight.transpose(self.order).reshape(-1, weight.shape[self.order[-1]])
        depth, columns = matrix.shape
        return to_panels(np.pad(matrix, ((0, -depth % SIDE), (0, -columns % _BLOCK))), SIDE)


class _Plan:
    def __init__(self, task: Narrow, config: Config) -> None:
        self.task, self.windows = task, windows_of(in_words(task))
        self.words = len(self.windows.offsets) * self.windows.run
        self.depth = round_up(self.words, SIDE)
        # An odd number of cache lines keeps a tile's rows in different sets of the cache.
        self.pitch = (self.depth // SIDE | 1) * SIDE
        self.row_blocks = Split.at_most(ceil_div(self.windows.pixels, _BLOCK), config["blocks"])
        self.column_blocks = Split.at_most(ceil_div(task.channels[1], _BLOCK), config["panels"])


@dataclass(frozen=True)
class _Nest:
    k: CpuKernel
    plan: _Plan
    tiles: TileRegisters
    output: NarrowOutput

    def gather(self, reader: WindowReader, pixel: Value, row: Pointer) -> None:
        k, plan, windows = self.k, self.plan, self.plan.windows
        corners = reader.corners(pixel, 1, in_one_line=True)
        with k.loop(len(windows.offsets)) as number, reader.segment(corners, number) as (run,):
            copy(k, row + number * windows.run, run, windows.run)
        # The weights there are zero, which would not cancel a stale NaN.
        fill(k, row + plan.words, plan.depth - plan.words)

    def block(self, left: Pointer, row: Value, rows: Value, panel: Value) -> None:
        """One block of sums. Rows past `rows` are computed from stale words, and dropped."""
        k, task = self.k, self.plan.task
        sums = k.local(dot_named(task.precision, "portable").sums, _BLOCK * _BLOCK)
        for height in k.cases((rows + (SIDE - 1)) // SIDE, (2, 1)):
            self._multiply(left, height, panel, sums)
        output = self.output.at(row, panel * _BLOCK)
        for columns in panel_cases(k, panel, task.channels[1], _BLOCK):
            if output.source.zero is not None:
                self._take_off_zero_points(output, sums, rows, columns)
            output.finish_stored(sums, _BLOCK, rows, columns)

    def _multiply(self, left: Pointer, height: int, panel: Value, sums: Pointer) -> None:
        k, plan, tiles = self.k, self.plan, self.tiles
        right = k.operands["weight"].as_dtype("float32") + panel * (_BLOCK * plan.depth)
        cells = [(row, column) for row in range(height) for column in range(2)]
        for row, column in cells:
            tiles.zero(_SUMS[row][column])
        with k.loop(0, plan.depth, SIDE) as step:
            # Each tile is loaded just before its first product, so the loads overlap the others.
            for row, column in cells:
                if column == 0:
                    tiles.load(_LEFT[row], left + (step + row * SIDE * plan.pitch), plan.pitch)
                if row == 0:
                    tiles.load(_RIGHT[column], right + (step + column * plan.depth) * SIDE, SIDE)
                tiles.multiply(plan.task.precision, _SUMS[row][column], _LEFT[row], _RIGHT[column])
        for row, column in cells:
            tiles.store(_SUMS[row][column], sums + (row * _BLOCK + column) * SIDE, _BLOCK)

    def _take_off_zero_points(
        self, output: NarrowOutput, sums: Pointer, rows: Index, columns: int
    ) -> None:
        k, lanes = self.k, self.k.target.lanes
        with k.loop(rows) as row:
            start = Tile(k, 1, ceil_div(columns, lanes), dot_named("int8", "portable"))
            output.at(row, 0).start(start, columns)
            for vector, correction in enumerate(start.sums[0]):
                at = sums + (row * _BLOCK + vector * lanes)
                k.store(at, k.load(at, lanes) + correction.get())
