"""What one config of the tiled matrix product comes to: its sizes, its resources and its time."""

from dataclasses import replace

from tunecli.ir.gpu.launch import WARP
from tunecli.ir.types import Type
from tunecli.schedules.cuda.occupancy import (
    BARRIER_LATENCY,
    L2_BYTES_PER_CYCLE,
    LAUNCH_S,
    MEMORY_LATENCY,
    SCHEDULERS,
    Occupancy,
    overlapped,
)
from tunecli.schedules.cuda.product import Product, ProductTask
from tunecli.schedules.cuda.staging import Staging
from tunecli.schedules.cuda.warp_tiles import WarpTile
from tunecli.schedules.indexing import ceil_div
from tunecli.schedules.template import Config, Features
from tunecli.sizes import minimum, typical
from tunecli.targets.cuda.architectures import architecture
from tunecli.targets.target import CudaTarget

SUMS_PER_THREAD = 4
"""In the launch that adds the splits up."""
MOST_PARTIAL_SUMS = 1 << 22
_ADDING_THREADS = 128
_INDEX_REGISTERS = 24
_SHARED_BYTES_PER_CYCLE = 128


class GemmPlan:
    def __init__(
        self,
        task: ProductTask,
        product: Product,
        config: Config,
        target: CudaTarget,
        warp_tile: type[WarpTile],
    ) -> None:
        self.task, self.target, self.warp_tile = task, target, warp_tile
        self.product = product
        warps_down, self.warps_across = map(int, config["warps"].split("x"))
        self.warps = warps_down * self.warps_across
        self.threads = self.warps * WARP
        self.warp_rows: int = config["warp_rows"]
        self.warp_columns: int = config["warp_columns"]
        self.rows = warps_down * self.warp_rows
        self.columns = self.warps_across * self.warp_columns
        self.depth: int = config["depth"]
        self.tile_size = self.rows * self.columns
        self.row_tiles = ceil_div(product.output.rows, self.rows)
        self.column_tiles = ceil_div(product.output.columns, self.columns)
        self.tiles = product.batch * self.row_tiles * self.column_tiles

        depth, self.split = product.a.depth, config["split"]
        self.steps = ceil_div(depth, self.depth * self.split)
        self.span = self.steps * self.depth
        """The depth that one block sums."""
        if isinstance(depth, int):
            self.split = ceil_div(depth, self.span)
        self.splitting = int(self.split > 1)
        """1 or 0. An open output may outgrow the need to split, and the room to."""
        if self.splitting and not isinstance(size := task.outputs[0].size, int):
            self.splitting = minimum(MOST_PARTIAL_SUMS // (self.split * size), 1)
            self.span += (depth - self.span) * (1 - self.splitting)
        self.parts = 1 + (self.split - 1) * self.splitting
        self.partial_sums = self.tiles * self.split * self.tile_size * self.splitting
        self.adding_threads = min(_ADDING_THREADS, self.tile_size // SUMS_PER_THREAD)

        self.a = Staging.of(
            product.a,
            self.rows,
            self.depth,
            product.dtypes[0],
            self.threads,
            target,
            product.rounds_a,
        )
        self.b = Staging.of(
            product.b, self.columns, self.depth, product.dtypes[1], self.threads, target
        )
        self.stage_size = self.a.tile.size + self.b.tile.size
        self.spare_floats = warp_tile.spare_floats(self.warp_columns)
        stage_bytes = self.stage_size * self.a.tile.itemsize
        self.stages: int = max(2, min(config["stages"], target.shared_bytes // stage_bytes))
        """As many of those asked for as fit."""
        # The results pass through the memory that the stages are done with.
        self.shared_bytes = max(self.stages * stage_bytes, 4 * self.warps * self.spare_floats)

        self._cost = warp_tile.cost(
            self.warp_rows, self.warp_columns, self.a.tile.itemsize, architecture(target)
        )
        registers = self._cost.registers + self.a.registers + self.b.registers + _INDEX_REGISTERS
        self.occupancy = Occupancy(
            target,
            typical(self.tiles * self.parts),
            self.threads,
            registers,
            self.shared_bytes,
            config["tight"],
        )

    def features(self) -> Features:
        cost, stagings, itemsize = self._cost, (self.a, self.b), self.a.tile.itemsize
        loaded = (self.rows + self.columns) * self.depth * itemsize
        copying = sum(one.copies * (2 + 3 * one.source.coordinates) for one in stagings)
        instructions = self.depth * cost.instructions + copying + 20
        arithmetic = self.depth * cost.unit_cycles
        # Short lines use only a part of each cache line's worth of a request.
        requests = sum(
            one.tile.lines * max(one.tile.length * itemsize, 2 * L2_BYTES_PER_CYCLE)
            for one in stagings
        )
        if self.a.rounds:
            requests += self.a.tile.lines * self.a.tile.length * itemsize
            instructions += self.a.copies * self.a.lanes
        step_busy = overlapped(
            self.warps * max(arithmetic, instructions / SCHEDULERS),
            self.warps * self.depth * cost.shared_cycles + loaded / _SHARED_BYTES_PER_CYCLE,
            requests / L2_BYTES_PER_CYCLE,
        )
        alone = max(step_busy, SCHEDULERS * arithmetic, 1.5 * instructions) + BARRIER_LATENCY
        ahead = self.stages - 1 if self.a.asynchronous else 1
        step_latency = max(alone, MEMORY_LATENCY / ahead)
        result_bytes = 4 if self.split > 1 else Type(self.task.outputs[0].dtype).itemsize
        stored = self.tile_size * result_bytes / L2_BYTES_PER_CYCLE
        features = self.occupancy.features(
            self.task,
            busy=self.steps * step_busy + stored,
            latency=self.steps * step_latency + stored + 2 * MEMORY_LATENCY,
            extra_s=self._adding_s() if self.split > 1 else 0.0,
        )
        blocks, per_thread = self.occupancy.blocks, self.tile_size // self.threads
        return replace(
            features,
            work=2 * blocks * self.tile_size * self.span / self.task.flops,
            loads_per_fma=cost.shared_cycles / per_thread,
            inner_steps=per_thread * self.span,
            unrolled_steps=per_thread * self.depth,
            l2_traffic=blocks * self.steps * loaded / self.task.flops,
            copy_traffic=8 * self.partial_sums / self.task.flops,
            prefetch=(self.stages - 1) * self.depth,
        )

    def _adding_s(self) -> float:
        traffic = 4 * self.partial_sums / (L2_BYTES_PER_CYCLE * self.target.multiprocessors)
        cycles = traffic + MEMORY_LATENCY * (1 + self.split / 16)
        return LAUNCH_S + cycles / architecture(self.target).cycles_per_s
