"""What one config of attention comes to: its tiles, its resources and its time."""

import math
from dataclasses import replace

from tunecli.ir.gpu.launch import WARP
from tunecli.ops.attention import Attention
from tunecli.ops.task import Shape
from tunecli.schedules.cuda.occupancy import (
    BARRIER_LATENCY,
    L2_BYTES_PER_CYCLE,
    MEMORY_LATENCY,
    SCHEDULERS,
    Occupancy,
    overlapped,
    sizes_up_to,
)
from tunecli.schedules.cuda.sources import Strided
from tunecli.schedules.cuda.staging import VECTOR_BYTES, Staging, Tile
from tunecli.schedules.cuda.warp_tiles import FloatTile, WarpTile
from tunecli.schedules.indexing import ceil_div
from tunecli.schedules.template import Config, Features
from tunecli.sizes import typical
from tunecli.targets.cuda.architectures import architecture
from tunecli.targets.target import CudaTarget

_DEPTHS = (16, 32, 64, 128)
"""Deeper keys are multiplied in chunks, and deeper values are shared among blocks."""
_INDEX_REGISTERS = 40
_SOFTMAX_INSTRUCTIONS = 10


class AttentionPlan:
    """A block takes some queries of one head. Each warp has whole rows of the scores."""

    def __init__(
        self, task: Attention, config: Config, target: CudaTarget, warp_tile: type[WarpTile]
    ) -> None:
        self.task, self.warp_tile = task, warp_tile
        self.warps: int = config["warps"]
        self.warp_queries: int = config["warp_queries"]
        self.keys: int = config["keys"]
        self.threads = self.warps * WARP
        self.queries = self.warps * self.warp_queries
        self.key_depth = sizes_up_to(typical(task.key_depth), _DEPTHS)[-1]
        self.value_depth = sizes_up_to(typical(task.value_depth), _DEPTHS)[-1]
        self.chunks = ceil_div(task.key_depth, self.key_depth)
        self.parts = ceil_div(task.value_depth, self.value_depth)
        self.grid = (task.batch, task.heads, ceil_div(task.queries, self.queries))
        self.blocks = math.prod(self.grid)

        def shared_heads(strides: Shape) -> tuple[Shape, Shape]:
            return (task.batch, task.key_heads, task.heads_per_key), (*strides[:2], 0)

        own_heads = (self.grid[:2], task.q_strides[:2])
        key_heads, value_heads = shared_heads(task.k_strides), shared_heads(task.v_strides)
        q = Strided("q", task.queries, task.key_depth, task.q_strides[2], 1, *own_heads, True)
        k = Strided("k", task.keys, task.key_depth, task.k_strides[2], 1, *key_heads, True)
        v = Strided("v", task.value_depth, task.keys, 1, task.v_strides[2], *value_heads, False)
        self.q = Staging.of(q, self.queries, self.key_depth, task.dtype, self.threads, target)
        self.k = Staging.of(k, self.keys, self.key_depth, task.dtype, self.threads, target)
        self.v = Staging.of(v, self.value_depth, self.keys, task.dtype, self.threads, target)
        self.stagings = (self.q, self.k, self.v)
        # A warp stores four rows of eight weights at once.
        self.weights = Tile(self.queries, self.keys, True, task.dtype, 2 * VECTOR_BYTES)
        """In shared memory only for the float32 units."""

        self._scoring, self._summing = (
            warp_tile.cost(self.warp_queries, columns, self.q.tile.itemsize, architecture(target))
            for columns in (self.keys, self.value_depth)
        )
        users = (self._scoring, self._summing, self.k, self.v)
        registers = _INDEX_REGISTERS + sum(one.registers for one in users)
        shared_bytes = sum(one.tile.nbytes for one in self.stagings)
        shared_bytes += self.weights.nbytes * (warp_tile is FloatTile)
        blocks = typical(self.blocks * self.parts)
        self.occupancy = Occupancy(target, blocks, self.threads, registers, shared_bytes)

    def features(self) -> Features:
        task, warps, steps = self.task, self.warps, ceil_div(self.task.keys, self.keys)
        products = ((self._scoring, task.key_depth), (self._summing, self.keys))
        instructions = (
            sum(cost.instructions * depth for cost, depth in products)
            + _SOFTMAX_INSTRUCTIONS * self.warp_queries * (self.keys + 32) / WARP
            + 6 * (self.k.copies * self.chunks + self.v.copies)
        )
        arithmetic = sum(cost.unit_cycles * depth for cost, depth in products)
        loaded = self.k.tile.nbytes * self.chunks + self.v.tile.nbytes
        busy = overlapped(
            warps * max(instructions / SCHEDULERS, arithmetic),
            warps * sum(cost.shared_cycles * depth for cost, depth in products),
            loaded / L2_BYTES_PER_CYCLE,
        )
        # The values load under the first product, and the next keys under the second.
        latency = overlapped(max(busy, 1.5 * instructions), 2 * MEMORY_LATENCY)
        latency += 2 * self.chunks * BARRIER_LATENCY + (self.chunks - 1) * MEMORY_LATENCY
        visits = self.occupancy.blocks * steps
        done = visits * self.queries * self.keys * (task.key_depth + self.value_depth)
        return replace(
            self.occupancy.features(task, steps * busy, steps * latency + MEMORY_LATENCY),
            work=2 * done / task.flops,
            loads_per_fma=self._scoring.shared_cycles * WARP / (self.warp_queries * self.keys),
            inner_steps=self.warp_queries * self.keys * task.key_depth / WARP,
            l2_traffic=visits * loaded / task.flops,
        )
