"""Products of two activations. The right one is packed at run time, a panel at a time."""

import math
from collections.abc import Iterator
from dataclasses import replace

from tunecli.ir.types import Type
from tunecli.ir.values import Index, Value
from tunecli.ops.matmul import BatchMatmul
from tunecli.ops.task import Task
from tunecli.schedules.cpu.blocks import Split, doublings, unravel
from tunecli.schedules.cpu.cost import Demand, spilled, step_cycles
from tunecli.schedules.cpu.gemm.operands import Blocks, ByteOperands, Operands
from tunecli.schedules.cpu.output import Output
from tunecli.schedules.cpu.panels import panel_cases
from tunecli.schedules.cpu.tile import LINE_FLOATS, Tile, tile_choices, tile_shape
from tunecli.schedules.indexing import ceil_div, dot, round_up
from tunecli.schedules.template import Config, Features, Knobs, Template
from tunecli.sizes import Size, Symbolic, at_most, maximum, typical
from tunecli.targets.cpu.dots import WHOLE_WORDS, Dot, dots_for
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.target import CpuTarget

_PANEL_BYTES = 512 << 10
"""A deeper panel would leave the second cache, so it is packed and multiplied in blocks."""
_SHALLOW = 128
"""Up to this depth a tile would wait for its output's lines, so the tile before asks for them."""


class PackedBatchMatmul(Template[BatchMatmul, CpuTarget]):
    """A parallel item is `tiles` register tiles of one panel of one matrix."""

    name = "batch_matmul"
    open_sizes = True

    def supports(self, task: Task, target: CpuTarget) -> bool:
        return isinstance(task, BatchMatmul) and task.dtype in (*WHOLE_WORDS, "int8")

    def knobs(self, task: BatchMatmul, target: CpuTarget) -> Knobs:
        return {
            "tile": _tile_choices(task, target),
            "tiles": doublings(ceil_div(task.m, 6)),
            "unroll": (1, 2, 4),
        }

    def emit(self, k: CpuKernel, task: BatchMatmul, config: Config, target: CpuTarget) -> None:
        blocks = _blocks(task, config, target)
        tiles, row_blocks, depths, width = (
            blocks.tiles,
            blocks.row_blocks,
            blocks.depths,
            blocks.width,
        )
        matrices, panels = math.prod(task.batch), ceil_div(task.n, width)
        *a_batch, a_row, a_step = task.a_strides
        *b_batch, b_step, b_column = task.b_strides
        operands = (ByteOperands if task.dtype == "int8" else Operands)(k, task, blocks)
        output = Output.of(k, task.epilogue, task.n)
        with k.parallel(matrices * panels * row_blocks.parts) as item:
            matrix, panel, row_block = unravel(item, (matrices, panels, row_blocks.parts))
            position = unravel(k.unify(matrix)[0], task.batch)
            for block, starts, ends in _passes(k, depths.parts):
                top, depth = depths.begin(k, block), k.size(depths.size(k, block))
                a = k.operands["a"] + dot(position, a_batch) + top * a_step
                b = k.operands["b"] + dot(position, b_batch) + top * b_step
                b += panel * (width * b_column)
                held = (matrix * panels + panel) * depths.parts + block
                for columns in _columns(k, panel, task.n, width):
                    operands.hold(held, b, depth, columns)
                    with row_blocks.loop(k, row_block) as number:
                        first = tiles.begin(k, number)
                        corner = output.at(matrix * task.m + first, panel * width)
                        for rows in k.cases(tiles.size(k, number), tiles.sizes):
                            if isinstance(columns, int):
                                tile = Tile(k, rows, ceil_div(columns, target.lanes), blocks.dot)
                                corner.start(tile, columns, starts)
                                if typical(task.k) <= _SHALLOW:
                                    corner.at(rows, 0).prefetch(rows, columns + LINE_FLOATS - 1)
                                operands.multiply(tile, a + first * a_row, 0)
                                corner.finish(tile, columns, ends)
                                continue
                            with k.loop(0, columns, target.lanes) as column:
                                tile = Tile(k, rows, 1, blocks.dot)
                                operands.multiply(tile, a + first * a_row, column)
                                _finish_vector(
                                    k, tile, corner.at(0, column), columns - column, starts, ends
                                )

    def features(self, task: BatchMatmul, config: Config, target: CpuTarget) -> Features:
        blocks = _blocks(task, config, target)
        tiles, row_blocks, width = blocks.tiles, blocks.row_blocks, blocks.width
        panels = math.prod(task.batch) * ceil_div(task.n, width)
        height = task.m / tiles.parts
        itemsize, words = Type(blocks.dot.word).itemsize, ceil_div(task.k, blocks.dot.group)
        vectors = ceil_div(task.n, target.lanes) / ceil_div(task.n, width) * itemsize / 4
        per_tile = words * step_cycles(height, vectors, config["unroll"]) + 30 + height * vectors
        panel_bytes, left_bytes = itemsize * words * width, itemsize * task.m * words
        items, depths = panels * row_blocks.parts, blocks.depths.parts
        packings = items if depths > 1 else max(panels, min(target.threads, items))
        reloads = tiles.parts * spilled(panel_bytes, target.l1_bytes)
        l2_footprint = panel_bytes / depths + left_bytes
        demand = Demand(
            cycles=panels * tiles.parts * per_tile + packings * task.k * vectors * 3,
            multiplies=panels * task.m * task.k * vectors * target.lanes,
            items=items,
            l2_bytes=panels * (left_bytes + panel_bytes * (1 + reloads)),
            far_bytes=task.nbytes / 2
            + panels * left_bytes * spilled(l2_footprint, target.l2_bytes)
            + (packings - panels) * panel_bytes * (depths > 1),
            copied_bytes=packings * panel_bytes,
            l1_footprint=panel_bytes,
            l2_footprint=l2_footprint,
            inner_steps=words,
        )
        return demand.features(task.flops, target, tile_shape(config["tile"]), config["unroll"], 0)


def _instruction(task: BatchMatmul, target: CpuTarget) -> Dot:
    if task.dtype != "int8":
        return WHOLE_WORDS[task.dtype]
    # Bytes are widened as they are packed, where that multiplies faster.
    return max((dots_for(one, target)[0] for one in ("int8", "int16")), key=lambda one: one.rate)


def _tile_choices(task: BatchMatmul, target: CpuTarget) -> tuple[str, ...]:
    """A vector of a 64-bit type takes two registers, so a tile has half as many."""
    instruction = _instruction(task, target)
    spare, registers = instruction.spare, Type(instruction.word).itemsize // 4
    columns = round_up(task.n, target.lanes) * registers
    shapes = map(tile_shape, tile_choices(target, task.m, columns, spare))
    return tuple(dict.fromkeys(f"{shape.rows}x{shape.vectors // registers}" for shape in shapes))


def _columns(k: CpuKernel, panel: Index, total: Size, width: int) -> Iterator[Index]:
    """Specialises a `for` body to a panel's columns. The last of an open total has a value."""
    if not isinstance(total, Symbolic):
        yield from panel_cases(k, panel, total, width)
        return
    columns = k.minimum(total - panel * width, width)
    yield from (known or columns for known in k.cases(columns, (width, 0)))


def _passes(k: CpuKernel, count: Size) -> Iterator[tuple[Index, Value | bool, Value | bool]]:
    """Emits a `for` body for each depth block, with whether it is the first and the last."""
    if count == 1:
        yield 0, True, True
        return
    with k.loop(count) as block:
        yield block, block.eq(0), block.eq(k.size(count) - 1)


def _finish_vector(
    k: CpuKernel,
    tile: Tile,
    corner: Output,
    columns: Index,
    first: Value | bool,
    last: Value | bool,
) -> None:
    """Write a tile one vector wide, of which only the call tells how many columns exist."""
    sums, mask = k.local(tile.dot.sums, tile.rows * tile.lanes), k.lane_mask(columns, tile.lanes)
    tile.store(sums, tile.lanes)
    with k.loop(tile.rows) as row:
        line = corner.at(row, 0)
        total = k.variable(k.load(sums + row * tile.lanes, tile.lanes))
        with k.when(first):
            total.set(total.get() + corner.bias_vector(mask))
        if isinstance(first, Value):
            with k.when(~first):
                total.set(total.get() + k.load(line.y, tile.lanes, mask))
            k.store(line.y, total.get(), mask)
        with k.when(last):
            line.write(0, total.get(), mask)


def _blocks(task: BatchMatmul, config: Config, target: CpuTarget) -> Blocks:
    shape, instruction = tile_shape(config["tile"]), _instruction(task, target)
    tiles, width = Split.at_most(task.m, shape.rows), shape.vectors * target.lanes
    most = _PANEL_BYTES // (Type(instruction.word).itemsize * width) * instruction.group
    depths = Split.at_most(task.k, most)
    # There is one depth block even at no depth, which writes the output.
    depths = replace(depths, parts=1 if at_most(task.k, most) else maximum(depths.parts, 1))
    row_blocks = Split.at_most(tiles.parts, config["tiles"])
    return Blocks(instruction, tiles, row_blocks, depths, width, config["unroll"])
