"""Matmul with rotated block weights, on AMX's tile registers once a call has enough rows."""

from dataclasses import dataclass

from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.blockwise import BlockwiseMatmul, RotatedMatmul
from tunecli.ops.task import Task
from tunecli.schedules.cpu.blocks import Remembered, Split, doublings, edge_mask, unravel
from tunecli.schedules.cpu.blockwise.inputs import round_block
from tunecli.schedules.cpu.blockwise.plan import BlockwisePlan
from tunecli.schedules.cpu.blockwise.template import Blockwise, Nest
from tunecli.schedules.cpu.blockwise.weights import ROTATED_VECTORS, as_bytes
from tunecli.schedules.cpu.cost import Demand, spilled
from tunecli.schedules.cpu.output import Output, activation_cost
from tunecli.schedules.cpu.panels import panel_cases
from tunecli.schedules.cpu.tile import Tile, TileShape
from tunecli.schedules.indexing import ceil_div
from tunecli.schedules.template import Config, Features, Knobs
from tunecli.sizes import bounds
from tunecli.targets.cpu.amx import SIDE, TileRegisters, tile_registers
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.target import CpuTarget

_FEW_ROWS = 12
"""Up to this many, dot instructions on the packed codes are faster."""
_TILE_WORDS = SIDE * SIDE
_IN_FLIGHT = 4
"""Products under way at once. Tile registers are not renamed, so each needs one of its own."""
_LAG = 2
"""The steps from the start of a product to the use of its sums."""
_PRODUCT_CYCLES, _ROUNDING_CYCLES = 90, 55


class BlockwiseAmx(Blockwise):
    """A parallel item is `tiles` AMX tiles high and one panel wide.

    One AMX product covers one block of K, for 16 rows and 16 columns. Its integer sums go through
    memory to the vector unit, which scales and adds them while later products are under way. A call
    with few rows runs as in `blockwise`.
    """

    name = "blockwise_amx"

    def supports(self, task: Task, target: CpuTarget) -> bool:
        return (
            isinstance(task, RotatedMatmul)
            and super().supports(task, target)
            and (task.block, target.lanes) == (4 * SIDE, SIDE)
            and bounds(task.m)[1] > _FEW_ROWS
            and {"amx-tile", "amx-int8"} <= set(target.features)
        )

    def knobs(self, task: BlockwiseMatmul, target: CpuTarget) -> Knobs:
        return {**super().knobs(task, target), "tiles": doublings(32, 2)}

    def emit(self, k: CpuKernel, task: BlockwiseMatmul, config: Config, target: CpuTarget) -> None:
        nest = Nest.of(k, task, config, target)
        if bounds(task.m)[0] > _FEW_ROWS:
            _by_tiles(nest, config)
            return
        for few in k.cases(k.select(k.compare("<=", task.m, _FEW_ROWS), 1, 0), (1, 0)):
            if few:
                nest.by_codes()
            else:
                _by_tiles(nest, config)

    def features(self, task: BlockwiseMatmul, config: Config, target: CpuTarget) -> Features:
        plan = BlockwisePlan(task, config, target)
        if task.m <= _FEW_ROWS:
            return plan.features()
        row_blocks = _row_blocks(task, config)
        items, width = row_blocks.parts * plan.panels, ROTATED_VECTORS * SIDE
        products = row_blocks.total * task.blocks * plan.panels * ROTATED_VECTORS
        # Threads that share a block of rows each round it.
        sharing = -row_blocks.parts % target.threads / row_blocks.parts
        rounded = task.m * task.blocks * (1 + sharing)
        finishing = task.m * task.n / SIDE * (2 + activation_cost(task.epilogue) / 2)
        unpacking = items * task.blocks * width * 2
        packed = width * task.blocks * (task.block * task.bits // 8 + 2)
        l2_footprint = row_blocks.largest * SIDE * task.blocks * task.block + packed
        demand = Demand(
            cycles=products * _PRODUCT_CYCLES + rounded * _ROUNDING_CYCLES + finishing + unpacking,
            multiplies=products * _TILE_WORDS * task.block,
            items=items,
            l2_bytes=products * 4 * _TILE_WORDS,
            far_bytes=packed * items * (0.3 + spilled(l2_footprint, target.l2_bytes)),
            cold_bytes=packed * plan.panels,
            exposed=plan.exposed,
            copied_bytes=rounded * task.block,
            l2_footprint=l2_footprint,
            inner_steps=task.block,
        )
        return demand.features(task.flops, target, TileShape(SIDE, 1), 1, config["prefetch"])


def _row_blocks(task: BlockwiseMatmul, config: Config) -> Split:
    return Split.at_most(ceil_div(task.m, SIDE), config["tiles"])


def _by_tiles(nest: Nest, config: Config) -> None:
    k, plan, task = nest.k, nest.plan, nest.plan.task
    row_blocks, remembered = _row_blocks(task, config), Remembered(k)
    with tile_registers(k) as registers:
        item = _Item.of(nest, registers, row_blocks.largest)
        with k.parallel(row_blocks.parts * plan.panels) as number:
            row_block, panel = unravel(number, (row_blocks.parts, plan.panels))
            top = row_blocks.begin(k, row_block) * SIDE
            height = k.minimum(task.m - top, row_blocks.size(k, row_block) * SIDE)
            with remembered.unless_holding(row_block):
                item.round_rows(top, height)
            item.unpack(panel)
            first = panel * (ROTATED_VECTORS * SIDE)
            with k.loop(k.minimum(ROTATED_VECTORS, (task.n + (SIDE - 1) - first) // SIDE)) as half:
                item.multiply(top, height, panel * ROTATED_VECTORS + half, half)


@dataclass(frozen=True)
class _Item:
    """A thread's operands as whole tiles. A step is one tile of rows in one block of K."""

    nest: Nest
    registers: TileRegisters
    left: Pointer
    """By step."""
    left_scales: Pointer
    right: Pointer
    """By the panel's half, and then by block."""
    right_scales: Pointer
    sums: Pointer
    """A ring of the products under way."""

    @classmethod
    def of(cls, nest: Nest, registers: TileRegisters, row_tiles: int) -> "_Item":
        k, blocks = nest.k, nest.plan.task.blocks
        # The last products run past the rows, and are dropped.
        steps = row_tiles * blocks + _LAG
        return cls(
            nest,
            registers,
            k.thread_scratch(steps * _TILE_WORDS),
            k.thread_scratch(steps * SIDE),
            k.thread_scratch(ROTATED_VECTORS * blocks * _TILE_WORDS, "uint32"),
            k.thread_scratch(ROTATED_VECTORS * blocks * SIDE),
            k.thread_scratch(_IN_FLIGHT * _TILE_WORDS, "int32"),
        )

    def round_rows(self, top: Index, height: Value) -> None:
        k, task = self.nest.k, self.nest.plan.task
        with k.loop(height) as row, k.loop(task.blocks) as block:
            line = (row // SIDE * task.blocks + block) * SIDE + row % SIDE
            x, codes = k.operands["x"] + (row + top) * task.k, self.left + line * SIDE
            scale, _ = round_block(k, task, x, block * task.block, codes.as_dtype("int8"))
            k.store(self.left_scales + line, scale)

    def unpack(self, panel: Index) -> None:
        """As signed bytes, so that the sums need no correction."""
        k, task, weights = self.nest.k, self.nest.plan.task, self.nest.weights
        with k.loop(task.blocks) as block:
            for half, scales in enumerate(weights.scales(panel, block)):
                k.store(self.right_scales + (block + half * task.blocks) * SIDE, scales)
            for first, rows in weights.runs(panel, block):
                for step, words in enumerate(as_bytes(rows, task.bits)):
                    for half, word in enumerate(words):
                        line = (block + half * task.blocks) * SIDE + (first // 4 + step)
                        signed = k.bitcast(word, "uint8") - task.middle
                        k.store(self.right + line * SIDE, k.bitcast(signed, "uint32"))

    def multiply(self, top: Index, height: Value, strip: Value, half: Value) -> None:
        """All of the item's rows by one strip of 16 columns."""
        k, task = self.nest.k, self.nest.plan.task
        right = self.right + half * (task.blocks * _TILE_WORDS)
        for early in range(_LAG):
            self._start(early, early, right + early % task.blocks * _TILE_WORDS)
        with k.loop(0, height, SIDE) as row:
            tile, output = Tile(k, SIDE, 1), self.nest.output.at(row + top, strip * SIDE)
            for columns in panel_cases(k, strip, task.n, SIDE):
                output.start(tile, columns)
            with k.loop(task.blocks) as block:
                step, coming = row // SIDE * task.blocks + block, block + _LAG % task.blocks
                coming = k.select(coming < task.blocks, coming, coming - task.blocks)
                for slot in k.cases((step + _LAG) & (_IN_FLIGHT - 1), range(_IN_FLIGHT)):
                    self._start(slot, step + _LAG, right + coming * _TILE_WORDS)
                self._add(tile, step, self.right_scales + (half * task.blocks + block) * SIDE)
            for columns in panel_cases(k, strip, task.n, SIDE):
                self._finish(output, tile, k.minimum(height - row, SIDE), columns)

    def _finish(self, output: Output, tile: Tile, rows: Value, columns: int) -> None:
        """Rows past `rows` were computed from stale codes, and are dropped."""
        k = self.nest.k
        held, mask = k.local("float32", _TILE_WORDS), edge_mask(k, columns)
        tile.store(held, SIDE)
        with k.loop(rows) as row:
            output.write(row * output.pitch, k.load(held + row * SIDE, SIDE), mask)

    def _start(self, slot: int, step: Index, right: Pointer) -> None:
        registers = self.registers
        left_tile, right_tile = _IN_FLIGHT + slot % 2, _IN_FLIGHT + 2 + slot % 2
        registers.zero(slot)
        registers.load(left_tile, self.left + step * _TILE_WORDS, SIDE)
        registers.load(right_tile, right, SIDE)
        registers.multiply_signed(slot, left_tile, right_tile)
        registers.store(slot, self.sums + slot * _TILE_WORDS, SIDE)

    def _add(self, tile: Tile, step: Value, right_scales: Pointer) -> None:
        k = self.nest.k
        sums, scales = (
            self.sums + (step & (_IN_FLIGHT - 1)) * _TILE_WORDS,
            k.load(right_scales, SIDE),
        )
        for row, (total,) in enumerate(tile.sums):
            value = k.cast(k.load(sums + row * SIDE, SIDE), "float32")
            value *= k.load(self.left_scales + (step * SIDE + row))
            total.set(k.fma(value, scales, total.get()))
