"""Matmul and direct convolution: register tiles over packed weight panels."""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.conv import Conv
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.matmul import Matmul
from tunecli.ops.task import Task
from tunecli.schedules.cpu.blocks import doublings, unravel, vector_steps
from tunecli.schedules.cpu.depthwise.template import fits_in_a_vector
from tunecli.schedules.cpu.floats import converts_float16
from tunecli.schedules.cpu.gemm.plan import MOST_SPLIT_ROWS, Blocking, demand_of
from tunecli.schedules.cpu.output import Output, TileOutput
from tunecli.schedules.cpu.panels import WeightPanels, panel_cases
from tunecli.schedules.cpu.tile import Lookahead, Tile, share_of, tile_choices, tile_shape
from tunecli.schedules.cpu.windows import Reader, WindowReader, Windows, windows_of
from tunecli.schedules.indexing import ceil_div
from tunecli.schedules.template import Config, Features, Knobs, Packer, Template
from tunecli.sizes import minimum
from tunecli.targets.cpu.dots import FMA, Dot
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.target import CpuTarget


class Direct(Template[Conv | Matmul, CpuTarget]):
    """A parallel item is `tiles` register tiles high and `panels` wide, summed `depth` at a time.

    `order` is the outermost loop, which is also what the threads divide: `rows` keeps each thread
    on the rows that it wrote before, and `columns` has each read only its own weights. `depth`
    is `columns` once for each depth block, so that a large input stays in the cache. `split`
    is split-K: threads also divide the depth blocks, and their partial results are then added.
    """

    name = "direct"
    open_sizes = True
    widens = True

    def supports(self, task: Task, target: CpuTarget) -> bool:
        if isinstance(task, Conv) and fits_in_a_vector(task, target):
            return False
        if isinstance(task, Matmul) and task.storage == "float16" and not converts_float16(target):
            return False
        return isinstance(task, Conv | Matmul) and task.dtype == "float32"

    def knobs(self, task: Conv | Matmul, target: CpuTarget) -> Knobs:
        return product_knobs(task, target)

    def rejects(self, task: Conv | Matmul, config: Config, target: CpuTarget) -> str | None:
        blocking = Blocking(task, config, target)
        if config["tiles"] >= 2 * blocking.tiles.parts:
            return "a smaller row block is the same"
        if config["panels"] >= 2 * blocking.column_blocks.total:
            return "a smaller column block is the same"
        if config["order"] in ("depth", "split") and not 1 < blocking.depth_blocks <= 16:
            return "passes over the depth, and split-K, need a few depth blocks"
        if blocking.rows_first and blocking.row_blocks.parts == 1:
            return "one row block has no order"
        return None

    def packers(
        self, task: Conv | Matmul, config: Config, target: CpuTarget
    ) -> Mapping[str, Packer]:
        windows = windows_of(task)
        order = (0, 1) if isinstance(task, Matmul) else Windows(task).weight_order
        width = tile_shape(config["tile"]).vectors * target.lanes
        return {"weight": WeightPanels(width, order, windows.conv.groups, target.lanes)}

    def emit(self, k: CpuKernel, task: Conv | Matmul, config: Config, target: CpuTarget) -> None:
        blocking = Blocking(task, config, target)
        reader = WindowReader(k, blocking.windows, k.operands["x"])
        output = Output.of(k, task.epilogue, blocking.windows.conv.out_channels)
        emit_product(k, blocking, reader, output, config["prefetch"])

    def features(self, task: Conv | Matmul, config: Config, target: CpuTarget) -> Features:
        blocking = Blocking(task, config, target)
        prefetch = ("none", "output", "weights", "both").index(config["prefetch"])
        demand = demand_of(blocking, config["prefetch"], target, task.outputs[0].nbytes)
        return demand.features(task.flops, target, blocking.shape, blocking.unroll, prefetch)


def product_knobs(task: Conv | Matmul, target: CpuTarget, spare: int = 0) -> Knobs:
    windows = windows_of(task)
    conv = windows.conv
    columns = conv.out_channels // conv.groups
    tiles = tile_choices(target, windows.pixels, columns, spare)
    shapes = [tile_shape(tile) for tile in tiles]
    narrowest = min(shape.vectors for shape in shapes) * target.lanes
    widest = max(shape.vectors for shape in shapes) * target.lanes
    fewest = ceil_div(columns, widest) * conv.groups * ceil_div(windows.pixels, shapes[0].rows)
    starved = windows.pixels <= MOST_SPLIT_ROWS and fewest < target.threads
    return {
        "tile": tiles,
        "tiles": doublings(ceil_div(windows.pixels, min(shape.rows for shape in shapes))),
        "panels": doublings(min(ceil_div(columns, narrowest) * conv.groups, 64)),
        "depth": doublings(conv.depth, 64),
        "order": ("rows", "columns", "depth", "split") if starved else ("rows", "columns", "depth"),
        "unroll": (1, windows.run) if 1 < windows.run <= 7 else (1, 2, 4),
        "prefetch": ("none", "weights", "output", "both"),
    }


def emit_product(
    k: CpuKernel,
    blocking: Blocking,
    reader: Reader[Any],
    output: TileOutput,
    prefetch: str,
    dot: Dot = FMA,
) -> None:
    nest = _Nest(k, blocking, reader, output, prefetch, dot)
    if not blocking.splits_depth:
        _emit_blocks(nest)
        return
    many = minimum(blocking.windows.pixels // (MOST_SPLIT_ROWS + 1), 1)
    for case in k.cases(many, (0, 1)):
        (_emit_blocks if case else _emit_split)(nest)


def _emit_split(nest: "_Nest") -> None:
    k, blocking, output = nest.k, nest.blocking, nest.output
    assert isinstance(output, Output)
    rows, columns, pixels = blocking.row_blocks, blocking.column_blocks, blocking.windows.pixels
    plane = minimum(pixels, MOST_SPLIT_ROWS) * output.pitch
    partials = k.shared_scratch(blocking.depth_blocks * plane)
    counts = (blocking.depth_blocks, columns.parts, rows.parts)
    with k.parallel(math.prod(counts)) as item:
        depth_block, column_block, row_block = unravel(item, counts)
        own = Output(k, Epilogue(), output.pitch, partials + depth_block * plane, None, None)
        with columns.loop(k, column_block) as panel, rows.loop(k, row_block) as tile:
            place = _Place(row_block, column_block, k.unify(depth_block)[0], panel, tile)
            replace(nest, output=own).tile(place, whole=True)
    with k.parallel(pixels) as row:
        for column, mask in vector_steps(k, output.pitch):
            parts = (
                partials + (block * plane + row * output.pitch + column)
                for block in range(blocking.depth_blocks)
            )
            here = output.at(row, column)
            total = reduce(operator.add, (k.load(part, k.target.lanes, mask) for part in parts))
            here.write(0, total + here.bias_vector(mask), mask)


def _emit_blocks(nest: "_Nest") -> None:
    k, blocking = nest.k, nest.blocking
    rows, columns = blocking.row_blocks, blocking.column_blocks
    with k.loop(blocking.passes) as turn, k.parallel(rows.parts * columns.parts) as item:
        if blocking.rows_first:
            row_block, column_block = unravel(item, (rows.parts, columns.parts))
        else:
            column_block, row_block = unravel(item, (columns.parts, rows.parts))
        with (
            k.loop(blocking.depth_blocks // blocking.passes) as depth_block,
            columns.loop(k, column_block) as panel,
            rows.loop(k, row_block) as tile,
        ):
            nest.tile(_Place(row_block, column_block, turn + depth_block, panel, tile))


@dataclass(frozen=True)
class _Place:
    row_block: Index
    column_block: Index
    depth_block: Value
    panel: Value
    tile: Value


@dataclass(frozen=True)
class _Nest:
    k: CpuKernel
    blocking: Blocking
    reader: Reader[Any]
    output: TileOutput
    prefetch: str
    dot: Dot

    def tile(self, place: _Place, whole: bool = False) -> None:
        """One register tile, over one depth block. A `whole` one is a result of its own."""
        k, blocking = self.k, self.blocking
        group, panel = unravel(place.panel, (blocking.windows.conv.groups, blocking.group_panels))
        first_row = blocking.tiles.begin(k, place.tile)
        output = self.output.at(first_row, group * blocking.group_columns + panel * blocking.width)
        ahead = self._lookahead(place) if self.prefetch in ("weights", "both") else None
        whole = whole or blocking.depth_blocks == 1
        first = whole or place.depth_block.eq(0)
        last = whole or place.depth_block.eq(blocking.depth_blocks - 1)
        for columns in panel_cases(k, panel, blocking.group_columns, blocking.width):
            for rows in k.cases(blocking.tiles.size(k, place.tile), blocking.tiles.sizes):
                tile = Tile(k, rows, ceil_div(columns, k.target.lanes), self.dot)
                output.start(tile, columns, first)
                if self.prefetch in ("output", "both"):
                    output.prefetch(rows, columns)
                # A tile of half the height or less is the only one, and prefetches a whole panel.
                alone = ahead and 2 * rows <= blocking.tiles.largest
                own = replace(ahead, reach=blocking.width) if ahead and alone else ahead
                self._multiply(tile, place, first_row, group, own)
                output.finish(tile, columns, last)

    def _multiply(
        self, tile: Tile, place: _Place, first_row: Index, group: Index, ahead: Lookahead | None
    ) -> None:
        k, blocking, windows = self.k, self.blocking, self.blocking.windows
        segments, piece = unravel(place.depth_block, (blocking.segments.parts, blocking.pieces))
        in_one_line = windows.evenly_spaced(blocking.tiles)
        corners = self.reader.corners(first_row, tile.rows, in_one_line=in_one_line, group=group)
        weights = self._weights(place.panel, place.depth_block)
        start = piece * blocking.piece
        with (
            k.loop(blocking.segments.size(k, segments)) as number,
            self.reader.segment(corners, number + blocking.segments.begin(k, segments)) as runs,
        ):

            def multiply(skipped: Index, depth: Index) -> None:
                done = number * windows.run + skipped
                tile.multiply(
                    [run + (start + skipped) * windows.step for run in runs],
                    weights + done * blocking.width,
                    depth,
                    left_step=windows.step,
                    right_step=blocking.width,
                    unroll=blocking.unroll,
                    ahead=ahead and ahead.moved(done),
                )

            if windows.run % blocking.piece == 0:
                multiply(0, blocking.piece)
                return
            rest = windows.run % blocking.unroll
            depth = k.minimum(windows.run - rest - start, blocking.piece)
            multiply(0, depth)
            if rest:
                with k.when(k.compare("==", piece, blocking.pieces - 1)):
                    multiply(depth, rest)

    def _weights(self, panel: Index, depth_block: Value) -> Pointer:
        k, blocking = self.k, self.blocking
        segments, piece = unravel(depth_block, (blocking.segments.parts, blocking.pieces))
        row = blocking.segments.begin(k, segments) * blocking.windows.run + piece * blocking.piece
        # A narrow product's weights are words that hold several. Otherwise each is one float.
        words = (
            k.operands["weight"] if self.dot is FMA else k.operands["weight"].as_dtype("float32")
        )
        return words + (panel * blocking.depth + row) * blocking.width

    def _lookahead(self, place: _Place) -> Lookahead:
        """The weights that this thread needs next, shared out over the tiles that come before."""
        k, blocking = self.k, self.blocking
        rows, columns = blocking.row_blocks, blocking.column_blocks
        if rows.parts != 1 and not blocking.rows_first:
            panel = place.panel + columns.size(k, place.column_block)
            block = self._weights(panel, place.depth_block)
            return share_of(block, blocking.block_depth, blocking.width, place.tile, rows.total)
        panel, depth_block = place.panel + 1, place.depth_block
        if blocking.passes < blocking.depth_blocks:
            begin = columns.begin(k, place.column_block)
            turning = panel.eq(begin + columns.size(k, place.column_block))
            deeper = depth_block + 1 < blocking.depth_blocks
            panel = k.select(turning & deeper, begin, panel)
            depth_block = k.select(turning, k.select(deeper, depth_block + 1, 0), depth_block)
        if rows.parts != 1:
            panel = k.select((panel < columns.total) | k.compare("==", rows.parts, 1), panel, 0)
        tile = place.tile - rows.begin(k, place.row_block)
        block = self._weights(panel, depth_block)
        fewest = rows.total // rows.parts
        return share_of(block, blocking.block_depth, blocking.width, tile, fewest)
