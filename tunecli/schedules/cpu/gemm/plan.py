"""What a config of the direct template makes of a task: its blocks and their cost."""

from dataclasses import replace

from tunecli.ops.conv import Conv
from tunecli.ops.matmul import Matmul
from tunecli.schedules.cpu.blocks import Split
from tunecli.schedules.cpu.cost import CORES_TO_FILL_MEMORY, Demand, spilled, step_cycles
from tunecli.schedules.cpu.output import activation_cost
from tunecli.schedules.cpu.tile import tile_shape
from tunecli.schedules.cpu.windows import windows_of
from tunecli.schedules.indexing import ceil_div, round_up
from tunecli.schedules.template import Config
from tunecli.sizes import Size, maximum, minimum
from tunecli.targets.target import CpuTarget

_LEAST_ITEMS = 6
_SMALL_WEIGHT = 4096
"""Elements. It stays in the first cache, so rows can be divided at no cost."""
MOST_SPLIT_ROWS = 64
"""A call with more rows has work items enough without splitting K."""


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
        if task.symbols:
            # A call with few rows still needs work for every thread.
            items = _LEAST_ITEMS * target.threads
            if self.depth * windows.conv.out_channels <= _SMALL_WEIGHT:
                self.row_blocks = _in_at_least(self.row_blocks, items)
            wanted = ceil_div(items, maximum(self.row_blocks.parts, 1))
            self.column_blocks = _in_at_least(self.column_blocks, wanted)
        # A depth block is some whole segments, or one piece of a segment's run.
        self.segments = Split.at_most(len(windows.offsets), max(config["depth"] // windows.run, 1))
        even_piece = Split.at_most(windows.run, config["depth"]).largest
        self.piece = min(round_up(even_piece, self.unroll), windows.run)
        self.pieces = ceil_div(windows.run, self.piece)
        self.depth_blocks = self.segments.parts * self.pieces
        self.block_depth = self.segments.largest * self.piece
        self.rows_first: bool = config["order"] == "rows"
        self.passes = self.depth_blocks if config["order"] == "depth" else 1
        self.splits_depth: bool = config["order"] == "split"


def _in_at_least(split: Split, parts: Size) -> Split:
    return replace(split, parts=minimum(maximum(split.parts, parts), split.total))


def demand_of(blocking: Blocking, prefetch: str, target: CpuTarget, y: int) -> Demand:
    """`y` is the output's bytes."""
    windows, conv = blocking.windows, blocking.windows.conv
    rows, columns = blocking.row_blocks, blocking.column_blocks
    splits = blocking.depth_blocks if blocking.splits_depth else 1
    items = rows.parts * columns.parts * splits
    threads = min(target.threads, items)
    height = windows.pixels / blocking.tiles.parts
    vectors = ceil_div(blocking.group_columns, target.lanes) / blocking.group_panels
    tiles = rows.total * columns.total
    per_step = step_cycles(height, vectors, blocking.unroll)
    per_block = 10 + height * vectors * (5 if prefetch in ("output", "both") else 4)
    per_segment = 6 + (2 * height if windows.checked else 0)
    if windows.checked or not windows.evenly_spaced(blocking.tiles):
        per_block += 6 * height
    if prefetch in ("weights", "both"):
        sharing = rows.largest if blocking.rows_first else rows.total
        per_step += 0.4 * max(vectors / sharing, 1 / blocking.unroll)
    cycles = tiles * (
        blocking.depth * per_step
        + blocking.depth_blocks * per_block
        + len(windows.offsets) * blocking.pieces * per_segment
        + height * vectors * activation_cost(conv.epilogue) / 2
    )

    x = conv.inputs[0].nbytes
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
        far += 0.1 * weights * passes + 0.2 * x * (columns.parts - 1) * near
        far += 0.35 * (x + y) * spilled((x + y) / threads + weights, target.l2_bytes)
        cold = weights * (1 + min(rows.parts, threads)) / 2
    else:
        l2_footprint = (x + 2 * weights / columns.parts) / blocking.passes + y / columns.parts
        near = spilled(l2_footprint, target.l2_bytes)
        sharers = min(columns.parts, threads, CORES_TO_FILL_MEMORY)
        # Rows that other cores wrote, or will read next, have to cross between their caches.
        far += 0.3 * x * (columns.parts - sharers) * near
        far += (0.5 * x * (sharers - 1) + y) * (threads > 1) + 0.7 * y * (blocking.passes - 1)
        far += (
            0.25
            * y
            * (blocking.passes - 0.5)
            * spilled(l2_footprint + y / threads, target.l2_bytes)
        )
        far += weights * (rows.parts - 1) * spilled(2 * weights / columns.parts, target.l2_bytes)
        cold = weights * max(threads / (columns.parts * splits), 1)
    far += 2 * y * (splits - 1)
    if conv.epilogue.residual != "none":
        far += y * spilled(2 * y / threads, target.l2_bytes)
    first_block = block * (1 if blocking.rows_first or rows.parts == 1 else columns.largest)
    first_blocks = first_block * min(threads, CORES_TO_FILL_MEMORY)
    return Demand(
        cycles=cycles,
        multiplies=tiles * blocking.depth * height * vectors * target.lanes,
        items=items,
        barriers=blocking.passes + windows.copied + blocking.splits_depth,
        l2_bytes=l2_bytes,
        far_bytes=far * (0.9 if prefetch in ("output", "both") else 1),
        cold_bytes=cold,
        exposed=min(first_blocks / cold, 1) if prefetch in ("weights", "both") else 1,
        copied_bytes=x * windows.copied,
        l1_footprint=l1_footprint,
        l2_footprint=l2_footprint,
        inner_steps=blocking.piece,
    )
