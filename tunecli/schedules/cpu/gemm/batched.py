"""Products of two activations. The right one is packed at run time, a panel at a time."""

import math
from collections.abc import Iterator

from tunecli.ir.types import Type
from tunecli.ir.values import Index, Pointer
from tunecli.ops.matmul import BatchMatmul
from tunecli.ops.task import Task
from tunecli.schedules.cpu.blocks import Remembered, Split, doublings, unravel
from tunecli.schedules.cpu.cost import Demand, spilled, step_cycles
from tunecli.schedules.cpu.output import Output
from tunecli.schedules.cpu.packing import pack_panel, panel_rows
from tunecli.schedules.cpu.panels import panel_cases
from tunecli.schedules.cpu.tile import Tile, tile_choices, tile_shape
from tunecli.schedules.indexing import ceil_div, dot, round_up
from tunecli.schedules.template import Config, Features, Knobs, Template
from tunecli.sizes import Size, Symbolic
from tunecli.targets.cpu.dots import WHOLE_WORDS, Dot, dots_for
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.target import CpuTarget


class PackedBatchMatmul(Template[BatchMatmul, CpuTarget]):
    """A parallel item is `tiles` register tiles of one panel of one matrix."""

    name = "batch_matmul"
    open_sizes = True

    def supports(self, task: Task, target: CpuTarget) -> bool:
        return isinstance(task, BatchMatmul) and task.dtype in WHOLE_WORDS

    def knobs(self, task: BatchMatmul, target: CpuTarget) -> Knobs:
        return {
            "tile": _tile_choices(task, target),
            "tiles": doublings(ceil_div(task.m, 6)),
            "unroll": (1, 2, 4),
        }

    def emit(self, k: CpuKernel, task: BatchMatmul, config: Config, target: CpuTarget) -> None:
        tiles, row_blocks, width = _blocks(task, config, target)
        matrices, panels = math.prod(task.batch), ceil_div(task.n, width)
        *a_batch, a_row, a_step = task.a_strides
        *b_batch, b_step, b_column = task.b_strides
        instruction = _instruction(task, target)
        word, scratch = instruction.word, Remembered(k)
        packed = k.thread_scratch(panel_rows(k, task.k) * width, word)
        output = Output.of(k, task.epilogue, task.n)

        def multiply(tile: Tile, left: Pointer, right: Pointer, step: Index = width) -> None:
            tile.multiply(
                [left + row * a_row for row in range(tile.rows)],
                right,
                k.size(task.k),
                left_step=a_step,
                right_step=step,
                unroll=1 if isinstance(task.k, Symbolic) else config["unroll"],
            )

        with k.parallel(matrices * panels * row_blocks.parts) as item:
            matrix, panel, row_block = unravel(item, (matrices, panels, row_blocks.parts))
            position = unravel(k.unify(matrix)[0], task.batch)
            a = k.operands["a"].as_dtype(word) + dot(position, a_batch)
            b = k.operands["b"].as_dtype(word) + dot(position, b_batch)
            b += panel * (width * b_column)
            for columns in _columns(k, panel, task.n, width):
                # A whole panel that only one tile reads is not worth packing.
                whole = b_column == 1 and isinstance(columns, int) and columns % target.lanes == 0
                packs = k.compare(">", tiles.parts, 1) if whole else k.constant(True, Type("bool"))
                right, step = k.select(packs, packed, b), k.select(packs, width, b_step)
                with k.when(packs), scratch.unless_holding(matrix * panels + panel):
                    pack_panel(
                        k, packed, width, b, (task.k, columns), (b_step, b_column), prefetch=True
                    )
                with row_blocks.loop(k, row_block) as number:
                    first = tiles.begin(k, number)
                    corner = output.at(matrix * task.m + first, panel * width)
                    for rows in k.cases(tiles.size(k, number), tiles.sizes):
                        if isinstance(columns, int):
                            tile = Tile(k, rows, ceil_div(columns, target.lanes), instruction)
                            corner.start(tile, columns)
                            multiply(tile, a + first * a_row, right, step)
                            corner.finish(tile, columns)
                            continue
                        with k.loop(0, columns, target.lanes) as column:
                            tile = Tile(k, rows, 1, instruction)
                            multiply(tile, a + first * a_row, packed + column)
                            _finish_vector(k, tile, corner.at(0, column), columns - column)

    def features(self, task: BatchMatmul, config: Config, target: CpuTarget) -> Features:
        tiles, row_blocks, width = _blocks(task, config, target)
        panels = math.prod(task.batch) * ceil_div(task.n, width)
        height = task.m / tiles.parts
        itemsize = Type(task.dtype).itemsize
        vectors = ceil_div(task.n, target.lanes) / ceil_div(task.n, width) * itemsize / 4
        per_tile = task.k * step_cycles(height, vectors, config["unroll"]) + 30 + height * vectors
        panel_bytes, left_bytes = itemsize * task.k * width, itemsize * task.m * task.k
        packings = max(panels, min(target.threads, panels * row_blocks.parts))
        reloads = tiles.parts * spilled(panel_bytes, target.l1_bytes)
        l2_footprint = panel_bytes + left_bytes
        demand = Demand(
            cycles=panels * tiles.parts * per_tile + packings * task.k * vectors * 3,
            multiplies=panels * task.m * task.k * vectors * target.lanes,
            items=panels * row_blocks.parts,
            l2_bytes=panels * (left_bytes + panel_bytes * (1 + reloads)),
            far_bytes=task.nbytes / 2
            + panels * left_bytes * spilled(l2_footprint, target.l2_bytes),
            copied_bytes=packings * panel_bytes,
            l1_footprint=panel_bytes,
            l2_footprint=l2_footprint,
            inner_steps=task.k,
        )
        return demand.features(task.flops, target, tile_shape(config["tile"]), config["unroll"], 0)


def _instruction(task: BatchMatmul, target: CpuTarget) -> Dot:
    return dots_for("int16", target)[0] if task.paired else WHOLE_WORDS[task.dtype]


def _tile_choices(task: BatchMatmul, target: CpuTarget) -> tuple[str, ...]:
    """A vector of a 64-bit type takes two registers, so a tile has half as many."""
    spare, registers = _instruction(task, target).spare, Type(task.dtype).itemsize // 4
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


def _finish_vector(k: CpuKernel, tile: Tile, corner: Output, columns: Index) -> None:
    """Write a tile one vector wide, of which only the call tells how many columns exist."""
    sums, mask = k.local(tile.dot.sums, tile.rows * tile.lanes), k.lane_mask(columns, tile.lanes)
    tile.store(sums, tile.lanes)
    with k.loop(tile.rows) as row:
        biased = k.load(sums + row * tile.lanes, tile.lanes) + corner.bias_vector(mask)
        corner.write(row * corner.pitch, biased, mask)


def _blocks(task: BatchMatmul, config: Config, target: CpuTarget) -> tuple[Split, Split, int]:
    shape = tile_shape(config["tile"])
    tiles = Split.at_most(task.m, shape.rows)
    return tiles, Split.at_most(tiles.parts, config["tiles"]), shape.vectors * target.lanes
