"""Matmul with block-wise weights, which are unpacked as they are loaded."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tunecli.ir.values import Index, Value
from tunecli.ops.blockwise import BlockwiseMatmul, RotatedMatmul
from tunecli.ops.formats import BLOCK_FORMATS
from tunecli.ops.task import Task
from tunecli.schedules.cpu.blocks import Remembered, Split, doublings, unravel
from tunecli.schedules.cpu.blockwise.accumulators import PreparedRows
from tunecli.schedules.cpu.blockwise.pairs import by_pairs
from tunecli.schedules.cpu.blockwise.plan import BlockwisePlan, dots_of, tiles_of
from tunecli.schedules.cpu.blockwise.weights import PackedWeights, weight_packers
from tunecli.schedules.cpu.output import Output
from tunecli.schedules.cpu.panels import panel_cases
from tunecli.schedules.cpu.tile import Tile, tile_shape
from tunecli.schedules.template import Config, Features, Knobs, Packer, Template
from tunecli.sizes import bounds
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.target import CpuTarget


class Blockwise(Template[BlockwiseMatmul, CpuTarget]):
    """A parallel item is `tiles` register tiles high and one panel wide.

    Rows that are rounded to int8, and float rows when a call has only a few, multiply the codes as
    they are loaded. For more float rows, `depth` rows of the panel are first unpacked to float32.
    On x86 without VNNI, many rows by rotated weights have a panel unpacked to integers.
    """

    name = "blockwise"
    precisions = BLOCK_FORMATS
    open_sizes = True

    def supports(self, task: Task, target: CpuTarget) -> bool:
        if not isinstance(task, BlockwiseMatmul) or task.dtype != "float32":
            return False
        if isinstance(task, RotatedMatmul):
            return task.rounds_input
        return task.bits in (4, 8)

    def knobs(self, task: BlockwiseMatmul, target: CpuTarget) -> Knobs:
        tiles = tiles_of(task, target)
        return {
            "dot": tuple(dot.name for dot in dots_of(task, target)),
            "tile": tiles,
            "tiles": doublings(64, 4),
            "depth": (task.k,) if task.rounds_input else doublings(task.k, max(task.block, 64)),
            "prefetch": (0, 1024, 2048, 4096, 8192),
        }

    def packers(
        self, task: BlockwiseMatmul, config: Config, target: CpuTarget
    ) -> Mapping[str, Packer]:
        return weight_packers(task, tile_shape(config["tile"]).vectors * target.lanes)

    def emit(self, k: CpuKernel, task: BlockwiseMatmul, config: Config, target: CpuTarget) -> None:
        nest = Nest.of(k, task, config, target)
        plan, (least, most) = nest.plan, bounds(task.m)
        many = nest.by_pairs if plan.paired else nest.by_floats
        if (task.rounds_input and not plan.paired) or most <= plan.few_rows:
            nest.by_codes()
        elif least > plan.few_rows:
            many()
        else:
            for few in k.cases(k.select(k.compare("<=", task.m, plan.few_rows), 1, 0), (1, 0)):
                (nest.by_codes if few else many)()

    def features(self, task: BlockwiseMatmul, config: Config, target: CpuTarget) -> Features:
        return BlockwisePlan(task, config, target).features()


@dataclass(frozen=True)
class Nest:
    k: CpuKernel
    plan: BlockwisePlan
    weights: PackedWeights
    output: Output

    @classmethod
    def of(cls, k: CpuKernel, task: BlockwiseMatmul, config: Config, target: CpuTarget) -> "Nest":
        plan = BlockwisePlan(task, config, target)
        weights = PackedWeights(k, task, plan.shape.vectors, config["prefetch"])
        return cls(k, plan, weights, Output.of(k, task.epilogue, task.n))

    def by_codes(self) -> None:
        k, plan, task = self.k, self.plan, self.plan.task
        tiles, row_blocks = plan.row_splits(by_codes=True)
        prepared = PreparedRows(k, task, plan.dot, row_blocks.largest * tiles.largest)
        remembered = Remembered(k)
        with k.parallel(row_blocks.parts * plan.panels) as item:
            row_block, panel = unravel(item, (row_blocks.parts, plan.panels))
            first_tile = row_blocks.begin(k, row_block)
            top = tiles.begin(k, first_tile)
            with remembered.unless_holding(row_block):
                bottom = tiles.begin(k, first_tile + row_blocks.size(k, row_block))
                prepared.prepare(k.operands["x"] + top * task.k, bottom - top)
            with row_blocks.loop(k, row_block) as number:
                row = tiles.begin(k, number)
                for height in k.cases(tiles.size(k, number), tiles.sizes):
                    for tile in self._tile(row, height, panel, True, True):
                        prepared.multiply(tile, row - top, self.weights, panel)

    def by_pairs(self) -> None:
        by_pairs(self.k, self.plan, self.weights, self.output)

    def by_floats(self) -> None:
        k, plan, task, width = self.k, self.plan, self.plan.task, self.weights.width
        (tiles, row_blocks), depths = plan.row_splits(by_codes=False), plan.depths
        unpacked = k.thread_scratch(depths.largest * task.block * width)
        # Lower tiles come only from the calls of few rows, so they need no code here.
        counts = range(plan.few_rows + 1, plan.few_rows + 1 + plan.shape.rows)
        lowest = min(min(Split.at_most(rows, plan.shape.rows).sizes) for rows in counts)
        heights = [height for height in tiles.sizes if height >= lowest]
        with k.parallel(row_blocks.parts * plan.panels) as item, k.loop(depths.parts) as turn:
            row_block, panel = unravel(item, (row_blocks.parts, plan.panels))
            begin, blocks = depths.begin(k, turn), depths.size(k, turn)
            with k.loop(blocks) as block:
                self.weights.unpack(panel, block + begin, unpacked + block * (task.block * width))
            start = begin * task.block
            depth = k.minimum(task.k - start, blocks * task.block)
            first = depths.parts == 1 or turn.eq(0)
            last = depths.parts == 1 or turn.eq(depths.parts - 1)
            with row_blocks.loop(k, row_block) as number:
                row = tiles.begin(k, number)
                x = k.operands["x"] + (row * task.k + start)
                for height in k.cases(tiles.size(k, number), heights):
                    for tile in self._tile(row, height, panel, first, last):
                        left = [x + line * task.k for line in range(height)]
                        unroll = math.gcd(task.k, 4)
                        tile.multiply(left, unpacked, depth, right_step=width, unroll=unroll)

    def _tile(
        self, row: Index, height: int, panel: Index, first: Value | bool, last: Value | bool
    ) -> Iterator[Tile]:
        """Emits a `for` body between a tile's start and its finish."""
        k, n, width = self.k, self.plan.task.n, self.weights.width
        output = self.output.at(row, panel * width)
        tile = Tile(k, height, self.weights.vectors)
        for columns in panel_cases(k, panel, n, width):
            output.start(tile, columns, first)
            output.prefetch(height, columns)
        yield tile
        for columns in panel_cases(k, panel, n, width):
            output.finish(tile, columns, last)
