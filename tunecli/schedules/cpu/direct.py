"""Matmul and direct convolution: register tiles over packed weight panels."""

from collections.abc import Mapping
from dataclasses import dataclass

from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.conv import Conv
from tunecli.ops.matmul import Matmul
from tunecli.ops.task import Task
from tunecli.schedules.cpu.blocks import Split, ceil_div, doublings, round_up, unravel
from tunecli.schedules.cpu.cost import Demand, spilled, step_cycles
from tunecli.schedules.cpu.depthwise import fits_in_a_vector
from tunecli.schedules.cpu.output import Output, activation_cost
from tunecli.schedules.cpu.panels import WeightPanels, panel_cases
from tunecli.schedules.cpu.tile import Lookahead, Tile, share_of, tile_choices, tile_shape
from tunecli.schedules.cpu.windows import WindowReader, Windows, windows_of
from tunecli.schedules.template import Config, Features, Knobs, Packer, Template
from tunecli.targets.target import CpuTarget
from tunecli.targets.team import CpuKernel


class Blocking:
    """What a config makes of a task: tiles in row blocks, panels in column blocks, depth blocks."""

    def __init__(self, task: Conv | Matmul, config: Config, target: CpuTarget) -> None:
        self.windows = windows = windows_of(task)
        self.shape = tile_shape(config["tile"])
        self.unroll: int = min(config["unroll"], windows.run)
        self.width = self.shape.vectors * target.lanes
        self.group_columns = windows.conv.out_channels // windows.conv.groups
        self.group_panels = ceil_div(self.group_columns, self.width)
        self.tiles = Split.at_most(windows.pixels, self.shape.rows)
        self.row_blocks = Split.at_most(self.tiles.parts, config["tiles"])
        self.column_blocks = Split.at_most(
            self.group_panels * windows.conv.groups, config["panels"]
        )
        self.depth = len(windows.offsets) * windows.run
        # A depth block is some whole segments, or one piece of a segment's run.
        self.segments = Split.at_most(len(windows.offsets), max(config["depth"] // windows.run, 1))
        even_piece = Split.at_most(windows.run, config["depth"]).largest
        self.piece = min(round_up(even_piece, self.unroll), windows.run)
        self.pieces = ceil_div(windows.run, self.piece)
        self.depth_blocks = self.segments.parts * self.pieces
        self.block_depth = self.segments.largest * self.piece
        self.rows_first: bool = config["order"] == "rows"
        self.passes = self.depth_blocks if config["order"] == "depth" else 1


class Direct(Template[Conv | Matmul, CpuTarget]):
    """A parallel item is `tiles` register tiles high and `panels` wide, summed `depth` at a time.

    `order` is the outermost loop, which is also what the threads divide: `rows` keeps each thread
    on the rows that it wrote before, and `columns` has each read only its own weights. `depth`
    is `columns` once for each depth block, so that a large input stays in the cache.
    """

    name = "direct"

    def supports(self, task: Task, target: CpuTarget) -> bool:
        if isinstance(task, Conv) and fits_in_a_vector(task, target):
            return False
        return isinstance(task, Conv | Matmul) and task.dtype == "float32"

    def knobs(self, task: Conv | Matmul, target: CpuTarget) -> Knobs:
        windows = windows_of(task)
        conv = windows.conv
        columns = conv.out_channels // conv.groups
        tiles = tile_choices(target, windows.pixels, columns)
        shapes = [tile_shape(tile) for tile in tiles]
        narrowest = min(shape.vectors for shape in shapes) * target.lanes
        return {
            "tile": tiles,
            "tiles": doublings(ceil_div(windows.pixels, min(shape.rows for shape in shapes))),
            "panels": doublings(min(ceil_div(columns, narrowest) * conv.groups, 64)),
            "depth": doublings(conv.depth, 64),
            "order": ("rows", "columns", "depth"),
            "unroll": (1, windows.run) if 1 < windows.run <= 7 else (1, 2, 4),
            "prefetch": ("none", "weights", "output", "both"),
        }

    def rejects(self, task: Conv | Matmul, config: Config, target: CpuTarget) -> str | None:
        blocking = Blocking(task, config, target)
        if config["tiles"] >= 2 * blocking.tiles.parts:
            return "a smaller row block is the same"
        if config["panels"] >= 2 * blocking.column_blocks.total:
            return "a smaller column block is the same"
        if config["order"] == "depth" and not 1 < blocking.depth_blocks <= 16:
            return "passes over the depth need a few depth blocks"
        if blocking.rows_first and blocking.row_blocks.parts == 1:
            return "one row block has no order"
        return None

    def packers(
        self, task: Conv | Matmul, config: Config, target: CpuTarget
    ) -> Mapping[str, Packer]:
        windows = windows_of(task)
        order = (0, 1) if isinstance(task, Matmul) else Windows(task).weight_order
        width = tile_shape(config["tile"]).vectors * target.lanes
        return {"weight": WeightPanels(width, order, windows.conv.groups)}

    def emit(self, k: CpuKernel, task: Conv | Matmul, config: Config, target: CpuTarget) -> None:
        blocking = Blocking(task, config, target)
        nest = _Nest(
            k,
            blocking,
            WindowReader(k, blocking.windows, k.operands["x"]),
            Output.of(k, task.epilogue, blocking.windows.conv.out_channels),
            config["prefetch"],
        )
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

    def features(self, task: Conv | Matmul, config: Config, target: CpuTarget) -> Features:
        blocking = Blocking(task, config, target)
        prefetch = ("none", "output", "weights", "both").index(config["prefetch"])
        demand = _demand(blocking, config["prefetch"], target)
        return demand.features(task.flops, target, blocking.shape, blocking.unroll, prefetch)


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
    reader: WindowReader
    output: Output
    prefetch: str

    def tile(self, place: _Place) -> None:
        """One register tile, over one depth block."""
        k, blocking = self.k, self.blocking
        group, panel = unravel(place.panel, (blocking.windows.conv.groups, blocking.group_panels))
        first_row = blocking.tiles.begin(k, place.tile)
        output = self.output.at(first_row, group * blocking.group_columns + panel * blocking.width)
        ahead = self._lookahead(place) if self.prefetch in ("weights", "both") else None
        whole = blocking.depth_blocks == 1
        first = whole or place.depth_block.eq(0)
        last = whole or place.depth_block.eq(blocking.depth_blocks - 1)
        for columns in panel_cases(k, panel, blocking.group_columns, blocking.width):
            for rows in k.cases(blocking.tiles.size(k, place.tile), blocking.tiles.sizes):
                tile = Tile(k, rows, ceil_div(columns, k.target.lanes))
                output.start(tile, columns, first)
                if self.prefetch in ("output", "both"):
                    output.prefetch(rows, columns)
                self._multiply(tile, place, first_row, group, ahead)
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
        return k.operands["weight"] + (panel * blocking.depth + row) * blocking.width

    def _lookahead(self, place: _Place) -> Lookahead:
        """The weights that this thread needs next, shared out over the tiles that come before."""
        k, blocking = self.k, self.blocking
        rows, columns = blocking.row_blocks, blocking.column_blocks
        if rows.parts > 1 and not blocking.rows_first:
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
        if rows.parts > 1:
            panel = k.select(panel < columns.total, panel, 0)
        tile = place.tile - rows.begin(k, place.row_block)
        block = self._weights(panel, depth_block)
        return share_of(block, blocking.block_depth, blocking.width, tile, min(rows.sizes))


def _demand(blocking: Blocking, prefetch: str, target: CpuTarget) -> Demand:
    windows, conv, threads = blocking.windows, blocking.windows.conv, target.threads
    rows, columns = blocking.row_blocks, blocking.column_blocks
    height = windows.pixels / blocking.tiles.parts
    vectors = ceil_div(blocking.group_columns, target.lanes) / blocking.group_panels
    tiles = rows.total * columns.total
    per_step = step_cycles(height, vectors, blocking.unroll)
    per_block = 30 + height * vectors * (2 if prefetch in ("output", "both") else 1.5)
    per_segment = 6 + (2 * height if windows.checked else 0)
    if windows.checked or not windows.evenly_spaced(blocking.tiles):
        per_block += 6 * height
        per_step += max(height - 9, 0) * 0.5  # The address registers run out.
    if prefetch in ("weights", "both"):
        sharing = rows.largest if blocking.rows_first else rows.total
        per_step += 0.15 * max(vectors / sharing, 1 / blocking.unroll)
    cycles = tiles * (
        blocking.depth * per_step
        + blocking.depth_blocks * per_block
        + len(windows.offsets) * blocking.pieces * per_segment
        + height * vectors * activation_cost(conv.epilogue) / 2
    )

    x, y = conv.inputs[0].nbytes, 4 * windows.pixels * conv.out_channels
    weights = 4 * blocking.depth * blocking.width * columns.total
    block = 4 * blocking.block_depth * blocking.width
    left = 4 * blocking.block_depth * height
    l1_footprint = block + left if rows.largest > 1 else left
    reloads = 1 + (rows.largest - 1) * spilled(l1_footprint, target.l1_bytes)
    l2_bytes = weights * rows.parts * reloads + tiles * blocking.depth_blocks * left
    l2_bytes += y * (2 * blocking.depth_blocks - 1)

    # What one item reads again and again, and what the next item would like to find.
    item_x, item_y = x / rows.parts, y / rows.parts / columns.parts
    held = 2 * block + item_x / blocking.depth_blocks + item_y * (blocking.depth_blocks > 1)
    missed = spilled(held, target.l2_bytes)
    far = missed * (x * columns.total + weights * rows.total * spilled(2 * block, target.l2_bytes))
    if blocking.rows_first:
        l2_footprint = weights + item_x + item_y
        passes = max(rows.parts - threads, 0) * spilled(l2_footprint, target.l2_bytes)
        near = spilled(item_x + 2 * weights / columns.parts, target.l2_bytes)
        far += weights * passes + x * (columns.parts - 1) * near
        far += (x + y) * spilled((x + y) / threads + weights, target.l2_bytes)
        cold = weights * min(rows.parts, threads)
    else:
        l2_footprint = (x + 2 * weights / columns.parts) / blocking.passes + y / columns.parts
        near = spilled(l2_footprint, target.l2_bytes)
        sharers = min(columns.parts, threads)
        far += x * (sharers - 0.5 + (columns.parts - sharers) * near) + y * 0.5
        far += y * (blocking.passes - 0.5) * spilled(l2_footprint + y / threads, target.l2_bytes)
        far += weights * (rows.parts - 1) * spilled(2 * weights / columns.parts, target.l2_bytes)
        cold = weights * max(threads / columns.parts, 1)
    if conv.epilogue.residual != "none":
        far += y * spilled(2 * y / threads, target.l2_bytes)
    first_block = block * (1 if blocking.rows_first or rows.parts == 1 else columns.largest)
    return Demand(
        cycles=cycles,
        multiplies=tiles * blocking.depth * height * vectors * target.lanes,
        items=rows.parts * columns.parts,
        barriers=blocking.passes + windows.copied,
        l2_bytes=l2_bytes,
        far_bytes=far * (0.8 if prefetch in ("output", "both") else 1),
        cold_bytes=cold,
        exposed=min(first_block * threads / cold, 1) if prefetch in ("weights", "both") else 1,
        copied_bytes=x * windows.copied,
        l1_footprint=l1_footprint,
        l2_footprint=l2_footprint,
        inner_steps=blocking.piece,
    )
