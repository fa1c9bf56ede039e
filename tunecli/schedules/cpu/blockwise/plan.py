"""What a config of the blockwise template makes of a task: its blocks and their cost."""

from tunecli.ops.blockwise import LARGEST_INPUT, BlockwiseMatmul, RotatedMatmul
from tunecli.schedules.cpu.blocks import Split
from tunecli.schedules.cpu.blockwise.accumulators import prepared_words
from tunecli.schedules.cpu.blockwise.weights import ROTATED_VECTORS
from tunecli.schedules.cpu.cost import Demand, spilled, step_cycles
from tunecli.schedules.cpu.output import activation_cost
from tunecli.schedules.cpu.tile import tile_choices, tile_shape
from tunecli.schedules.indexing import ceil_div
from tunecli.schedules.template import Config, Features
from tunecli.targets.cpu.dots import FMA, Dot, dot_named, dots_for
from tunecli.targets.target import CpuTarget

_MOST_FLOAT_ROWS = 4
_MOST_ROUNDED_ROWS = 6
_MOST_VECTORS = 4
_PAIRED_ROWS = (4, 5)
_FEW_PAIRED_ROWS = 9
_BEST_PREFETCH = 4096
_UNPACKING = {4: 1.5, 5: 2.9, 6: 2.75, 8: 0}
"""By bits, the instructions that turn packed words into one vector of bytes."""


def dots_of(task: BlockwiseMatmul, target: CpuTarget) -> tuple[Dot, ...]:
    # Products of codes below 8 bits are as far from saturating as those of short weights are.
    return dots_for("int8", target, short_weights=task.bits < 8) if task.rounds_input else (FMA,)


def takes_pairs(task: BlockwiseMatmul, dot: Dot) -> bool:
    """Whether a call of many rows runs as `pairs.py` has it."""
    return isinstance(task, RotatedMatmul) and dot.name in ("pmaddubsw", "pmaddwd")


def tiles_of(task: BlockwiseMatmul, target: CpuTarget) -> tuple[str, ...]:
    """The same for any number of rows, so that one packing serves them all."""
    widest = min(ceil_div(task.n, target.lanes), _MOST_VECTORS)
    if not task.rounds_input:
        return tile_choices(target, 1 << 12, widest * target.lanes)
    if takes_pairs(task, dots_of(task, target)[0]):
        return tuple(f"{rows}x{ROTATED_VECTORS}" for rows in _PAIRED_ROWS)
    choices = []
    rotated = isinstance(task, RotatedMatmul)
    for vectors in (ROTATED_VECTORS,) if rotated else range(min(widest, 2), widest + 1):
        tallest = min(rows_in_registers(vectors, target) + 1, _MOST_ROUNDED_ROWS)
        choices += [f"{rows}x{vectors}" for rows in (tallest - 1, tallest)]
    return tuple(choices)


def rows_in_registers(vectors: int, target: CpuTarget) -> int:
    """Where each cell has a block's sum beside its total, and a row of words is being unpacked."""
    return max((target.registers - 2 - vectors) // (2 * vectors), 1)


class BlockwisePlan:
    def __init__(self, task: BlockwiseMatmul, config: Config, target: CpuTarget) -> None:
        self.task, self._config, self._target = task, config, target
        self.dot = dot_named("int8", config["dot"]) if task.rounds_input else FMA
        self.shape = tile_shape(config["tile"])
        self.panels = ceil_div(task.n, self.shape.vectors * target.lanes)
        self._code_rows = self.shape.rows
        if not task.rounds_input:
            self._code_rows = min(rows_in_registers(self.shape.vectors, target), _MOST_FLOAT_ROWS)
        self.few_rows = max(self._code_rows**2, 3)
        """Up to this many float rows, unpacking a panel costs more than it saves."""
        self.paired = takes_pairs(task, self.dot)
        if self.paired:
            self._code_rows = min(rows_in_registers(self.shape.vectors, target), self.shape.rows)
            self.few_rows = _FEW_PAIRED_ROWS
        self.depths = Split.at_most(task.blocks, ceil_div(config["depth"], task.block))

    @property
    def exposed(self) -> float:
        """The share of the wait for weights that prefetching does not hide."""
        return 0.2 + 0.1 * abs(self._config["prefetch"] - _BEST_PREFETCH) / _BEST_PREFETCH

    @property
    def pair_steps(self) -> int:
        """The words of one block, in bytes or in int16."""
        return self.task.block // (4 if self.dot.short_weights else 2)

    @property
    def span(self) -> int:
        """The steps whose sum is sure to fit its lanes."""
        if not self.dot.short_weights:
            return self.pair_steps
        return 32767 // (2 * self.task.middle * LARGEST_INPUT)

    @property
    def whole_tiles(self) -> Split:
        """Tiles of the full height, in row blocks."""
        return Split.at_most(ceil_div(self.task.m, self.shape.rows), self._config["tiles"])

    def row_splits(self, by_codes: bool) -> tuple[Split, Split]:
        """The rows in tiles, and the tiles in row blocks."""
        tiles = Split.at_most(self.task.m, self._code_rows if by_codes else self.shape.rows)
        return tiles, Split.at_most(tiles.parts, self._config["tiles"])

    def features(self) -> Features:
        task, config, target = self.task, self._config, self._target
        if self.paired and task.m > self.few_rows:
            return self._paired_features()
        vectors, width = self.shape.vectors, self.shape.vectors * target.lanes
        by_codes = task.rounds_input or task.m <= self.few_rows
        tiles, row_blocks = self.row_splits(by_codes)
        height, block_rows = task.m / tiles.parts, task.m / row_blocks.parts
        items, depth = row_blocks.parts * self.panels, task.blocks * task.block
        packed = width * (depth * task.bits // 8 + 4 * task.blocks)
        if by_codes:
            row_bytes, right, turns = 4 * task.blocks * prepared_words(task), packed, 1
            per_tile = task.blocks * self._block_cycles(height)
            preparations = row_blocks.parts + target.threads - 1
            setup = preparations * block_rows * (12 * task.blocks + 2 * depth / target.lanes)
        else:
            turns = self.depths.parts
            row_bytes, right = 4 * task.k, 4 * width * depth // turns
            per_tile = task.k * step_cycles(height, vectors, 4)
            setup = items * depth * vectors * 2.5
        per_tile += turns * (10 + 5 * height * vectors)
        per_tile += height * vectors * activation_cost(task.epilogue) / 2
        l1_footprint = right + height * row_bytes / turns
        l2_footprint = block_rows * row_bytes + right + packed
        reread = spilled(l1_footprint, target.l1_bytes) * right * turns + height * row_bytes
        left = task.m * row_bytes * (1 + self.panels * spilled(l2_footprint, target.l2_bytes))
        demand = Demand(
            # An unproven instruction must never come out best.
            cycles=(tiles.parts * self.panels * per_tile + setup) * (1 if self.dot.proven else 2),
            multiplies=task.m * depth * self.panels * width,
            items=items,
            l2_bytes=tiles.parts * self.panels * reread + 4 * task.m * task.n * (2 * turns - 1),
            far_bytes=0.2 * left + 0.3 * packed * (items - self.panels),
            cold_bytes=packed * self.panels,
            exposed=self.exposed,
            copied_bytes=task.m * row_bytes if by_codes else items * right * turns,
            l1_footprint=l1_footprint,
            l2_footprint=l2_footprint,
            inner_steps=task.block if by_codes else depth / turns,
        )
        return demand.features(task.flops, target, self.shape, 1, config["prefetch"])

    def _paired_features(self) -> Features:
        task, target, row_blocks = self.task, self._target, self.whole_tiles
        height, vectors, steps = self.shape.rows, self.shape.vectors, self.pair_steps
        items, width = row_blocks.parts * self.panels, vectors * target.lanes
        products = row_blocks.total * self.panels * task.blocks
        per_cell = (2 * steps + 2 * steps // self.span + 3) / 3.2
        # Threads that share a block of rows each round it.
        rounded = task.m * task.blocks * (1 + -row_blocks.parts % target.threads / row_blocks.parts)
        unpacking = items * task.blocks * steps * vectors * (1.2 + _UNPACKING[task.bits] / 3)
        finishing = task.m * self.panels * vectors * (2 + activation_cost(task.epilogue) / 2)
        packed = width * task.blocks * (task.block * task.bits // 8 + 2)
        line_bytes = 4 * steps * task.blocks
        l1_footprint = line_bytes * (width + height)
        l2_footprint = line_bytes * (width + row_blocks.largest * height) + packed
        reread = height + width * spilled(l1_footprint, target.l1_bytes)
        left = task.m * line_bytes * self.panels * spilled(l2_footprint, target.l2_bytes)
        demand = Demand(
            cycles=products * height * vectors * per_cell + 120 * rounded + unpacking + finishing,
            multiplies=products * height * width * task.block,
            items=items,
            l2_bytes=products * 4 * steps * reread + 4 * task.m * task.n,
            far_bytes=0.2 * left + 0.3 * packed * (items - self.panels),
            cold_bytes=packed * self.panels,
            exposed=self.exposed,
            copied_bytes=4 * steps * (rounded + items * task.blocks * width),
            l1_footprint=l1_footprint,
            l2_footprint=l2_footprint,
            inner_steps=steps,
        )
        return demand.features(task.flops, target, self.shape, 1, self._config["prefetch"])

    def _block_cycles(self, height: float) -> float:
        """One tile's time for one block, with two vector instructions in each cycle."""
        task, vectors = self.task, self.shape.vectors
        steps = task.block / self.dot.group
        unpacking = _UNPACKING[task.bits] if task.rounds_input else 2
        cell = task.block / self.dot.rate + 2 + task.rounds_input + (task.zero_points != "none")
        spills = max(height - rows_in_registers(vectors, self._target), 0) * vectors
        loads = (steps + 2) * height + vectors * task.block * task.bits / 32 + 2 * spills
        return vectors * (height * cell + steps * unpacking) / 2 + 0.25 * loads
