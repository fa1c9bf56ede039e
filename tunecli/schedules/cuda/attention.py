"""Attention with no stored score matrix: a running softmax over tiles of keys."""

import math as numbers
from dataclasses import replace

from tunecli.ir import math
from tunecli.ir.gpu.kernel import GpuKernel, Position
from tunecli.ir.gpu.launch import WARP
from tunecli.ir.values import Value
from tunecli.ops.attention import DROPPING, Attention
from tunecli.ops.task import Shape, Task
from tunecli.schedules.cuda.occupancy import (
    BARRIER_LATENCY,
    L2_BYTES_PER_CYCLE,
    MEMORY_LATENCY,
    SCHEDULERS,
    Occupancy,
    overlapped,
    sizes_up_to,
)
from tunecli.schedules.cuda.output import Output, Piece
from tunecli.schedules.cuda.sources import Strided, unravel
from tunecli.schedules.cuda.staging import VECTOR_BYTES, Copier, Staging, Tile
from tunecli.schedules.cuda.warp_tiles import ROW_NEIGHBOURS, FloatTile, joined
from tunecli.schedules.indexing import ceil_div, dot
from tunecli.schedules.template import Config, Features, Knobs, Template
from tunecli.targets.cuda.architectures import architecture
from tunecli.targets.target import CudaTarget

_DEPTHS = (16, 32, 64, 128)
"""Deeper keys are multiplied in chunks, and deeper values are shared among blocks."""
_MOST_COPIES = 32
_SOFTMAX_INSTRUCTIONS = 24


class AttentionPlan:
    """A block takes some queries of one head. Each warp has whole rows of the scores."""

    def __init__(self, task: Attention, config: Config, target: CudaTarget) -> None:
        self.warp_queries: int = config["warp_queries"]
        self.keys: int = config["keys"]
        self.threads = config["warps"] * WARP
        self.queries = config["warps"] * self.warp_queries
        self.key_depth = sizes_up_to(task.key_depth, _DEPTHS)[-1]
        self.value_depth = sizes_up_to(task.value_depth, _DEPTHS)[-1]
        self.chunks = ceil_div(task.key_depth, self.key_depth)
        self.parts = ceil_div(task.value_depth, self.value_depth)
        self.grid = (task.batch, task.heads, ceil_div(task.queries, self.queries))

        heads = (task.batch, task.heads // task.heads_per_key, task.heads_per_key)

        def shared_heads(strides: Shape) -> tuple[Shape, Shape]:
            return heads, (*strides[:2], 0)

        q = Strided(
            "q",
            task.queries,
            task.key_depth,
            task.q_strides[2],
            1,
            self.grid[:2],
            task.q_strides[:2],
            True,
        )
        k = Strided(
            "k",
            task.keys,
            task.key_depth,
            task.k_strides[2],
            1,
            *shared_heads(task.k_strides),
            True,
        )
        v = Strided(
            "v",
            task.value_depth,
            task.keys,
            1,
            task.v_strides[2],
            *shared_heads(task.v_strides),
            False,
        )
        self.q = Staging.of(q, self.queries, self.key_depth, task.dtype, self.threads, target)
        self.k = Staging.of(k, self.keys, self.key_depth, task.dtype, self.threads, target)
        self.v = Staging.of(v, self.value_depth, self.keys, task.dtype, self.threads, target)
        self.stagings = (self.q, self.k, self.v)
        # A warp stores four rows of eight weights at once.
        self.weights = Tile(self.queries, self.keys, True, "float32", 2 * VECTOR_BYTES)

        self.scoring = FloatTile.cost(self.warp_queries, self.keys, architecture(target))
        self.summing = FloatTile.cost(self.warp_queries, self.value_depth, architecture(target))
        registers = (
            40
            + self.scoring.registers
            + self.summing.registers
            + self.k.registers
            + self.v.registers
        )
        shared_bytes = self.weights.nbytes + sum(one.tile.nbytes for one in self.stagings)
        blocks = numbers.prod(self.grid) * self.parts
        self.occupancy = Occupancy(target, blocks, self.threads, registers, shared_bytes)


class FusedAttention(Template[Attention, CudaTarget]):
    name = "cuda_attention"
    target_kind = "cuda"

    def supports(self, task: Task, target: CudaTarget) -> bool:
        return (
            isinstance(task, Attention)
            and task.dtype in ("float32", "float16")
            and task.cache is None
        )

    def knobs(self, task: Attention, target: CudaTarget) -> Knobs:
        return {
            "warps": (1, 2, 4, 8),
            "warp_queries": sizes_up_to(task.queries, (4, 8, 16, 32)),
            "keys": sizes_up_to(task.keys, (16, 32, 64)),
        }

    def rejects(self, task: Attention, config: Config, target: CudaTarget) -> str | None:
        plan = AttentionPlan(task, config, target)
        if max(staging.copies for staging in plan.stagings) > _MOST_COPIES:
            return "too few threads to copy the tiles"
        return plan.occupancy.rejects()

    def features(self, task: Attention, config: Config, target: CudaTarget) -> Features:
        plan = AttentionPlan(task, config, target)
        warps, steps = config["warps"], ceil_div(task.keys, plan.keys)
        products = ((plan.scoring, task.key_depth), (plan.summing, plan.keys))
        instructions = (
            sum(cost.instructions * depth for cost, depth in products)
            + _SOFTMAX_INSTRUCTIONS * plan.warp_queries * (plan.keys + 16) / WARP
            + 6 * (plan.k.copies * plan.chunks + plan.v.copies)
        )
        loaded = plan.k.tile.nbytes * plan.chunks + plan.v.tile.nbytes
        busy = overlapped(
            warps
            * max(
                instructions / SCHEDULERS, sum(cost.unit_cycles * depth for cost, depth in products)
            ),
            warps * sum(cost.shared_cycles * depth for cost, depth in products),
            loaded / L2_BYTES_PER_CYCLE,
        )
        waiting = plan.chunks * (MEMORY_LATENCY + 2 * BARRIER_LATENCY)
        latency = max(busy, 1.5 * instructions) + waiting
        done = (
            plan.occupancy.blocks
            * steps
            * plan.queries
            * plan.keys
            * (task.key_depth + plan.value_depth)
        )
        return replace(
            plan.occupancy.features(task, steps * busy, steps * latency + MEMORY_LATENCY),
            work=2 * done / task.flops,
            loads_per_fma=plan.scoring.shared_cycles * WARP / (plan.warp_queries * plan.keys),
            inner_steps=plan.warp_queries * plan.keys * task.key_depth / WARP,
            l2_traffic=plan.occupancy.blocks * steps * loaded / task.flops,
        )

    def emit(self, k: GpuKernel, task: Attention, config: Config, target: CudaTarget) -> None:
        plan = AttentionPlan(task, config, target)
        blocks, resident = numbers.prod(plan.grid), plan.occupancy.resident
        with k.launch(blocks, plan.threads, parts=plan.parts, resident=resident) as at:
            _Block(k, task, plan, at).run()


class _Block:
    def __init__(self, k: GpuKernel, task: Attention, plan: AttentionPlan, at: Position) -> None:
        self.k, self.task, self.plan, self.at = k, task, plan, at
        self.batch, self.head, tile = unravel(at.block, plan.grid)
        self.top, self.left = tile * plan.queries, at.part * plan.value_depth
        self.tiles = [k.shared(staging.tile.size, task.dtype) for staging in plan.stagings]
        self.weights = k.shared(plan.weights.size)
        head = at.block // plan.grid[2]
        self.copiers = [Copier(k, staging, at.thread, head) for staging in plan.stagings]
        self.corner = (at.warp * plan.warp_queries, 0)
        shape = (plan.warp_queries, plan.value_depth)
        self.result = FloatTile(k, plan.weights, plan.v.tile, shape, at.lane, self.corner)
        self.peaks = [k.variable(-numbers.inf) for _ in self.result.sums]
        self.totals = [k.variable(0.0) for _ in self.result.sums]
        """Each thread's own part of its rows' sums of weights."""

    def run(self) -> None:
        k, task, plan = self.k, self.task, self.plan
        if plan.chunks == 1:
            self.copiers[0].copy(self.tiles[0], self.top, 0)
        end = k.constant(task.keys, k.index)
        if task.causal:
            end = k.minimum(end, self.top + (plan.queries + task.keys - task.queries))
        with k.loop(0, end, plan.keys) as first:
            self.copiers[2].copy(self.tiles[2], self.left, first)
            self._weigh(self._scores(first), first)
            k.warp_barrier()
            self.result.multiply(self.weights, self.tiles[2], plan.keys)
            k.barrier()
        self._store()

    def _scores(self, first: Value) -> FloatTile:
        k, plan, (q, keys, _) = self.k, self.plan, self.tiles
        shape = (plan.warp_queries, plan.keys)
        scores = FloatTile(k, plan.q.tile, plan.k.tile, shape, self.at.lane, self.corner)
        with k.loop(0, self.task.key_depth, plan.key_depth) as depth:
            depth = k.cast(depth, k.index.dtype)
            if plan.chunks > 1:
                k.barrier()
                self.copiers[0].copy(q, self.top, depth)
            self.copiers[1].copy(keys, first, depth)
            if any(staging.asynchronous for staging in plan.stagings):
                k.commit_copies()
                k.await_copies(but=0)
            k.barrier()
            scores.multiply(q, keys, min(plan.key_depth, self.task.key_depth))
        return scores

    def _weigh(self, scores: FloatTile, first: Value) -> None:
        """Turn scores into weights against each row's peak so far, and rescale what came before."""
        k = self.k
        for number, (peak, total, result) in enumerate(
            zip(self.peaks, self.totals, self.result.sums, strict=True)
        ):
            row, raw = scores.row(number), scores.sums[number].get() * self.task.scale
            columns = [scores.column(at) for at in range(raw.type.lanes)]
            masked = joined(
                k,
                [
                    self._masked(k.extract(raw, at), self.top + row, first + column)
                    for at, column in enumerate(columns)
                ],
            )
            highest = k.maximum(peak.get(), k.fold_lanes(masked, k.maximum))
            for distance in ROW_NEIGHBOURS:
                highest = k.maximum(highest, k.swap(highest, distance))
            # While a row is all minus infinity, subtracting its peak would give NaN.
            shift = k.select(highest.eq(-numbers.inf), 0.0, highest)
            weights, decay = math.exp(k, masked - shift), math.exp(k, peak.get() - shift)
            peak.set(highest)
            total.set(k.fma(total.get(), decay, k.fold_lanes(weights, Value.__add__)))
            result.set(result.get() * decay)
            for at, column in enumerate(columns):
                k.store(
                    self.weights + self.plan.weights.offset(row, column), k.extract(weights, at)
                )

    def _masked(self, score: Value, query: Value, key: Value) -> Value:
        k, task = self.k, self.task
        if task.mask_strides is not None:
            place = (
                self.batch,
                self.head,
                k.minimum(query, task.queries - 1),
                k.minimum(key, task.keys - 1),
            )
            mask = k.cast(k.load(k.operands["mask"] + dot(place, task.mask_strides)), "float32")
            score += mask
            if task.mask_drops:
                score = k.select(mask <= DROPPING, mask, score)
        if task.causal:
            score = k.select(key <= query + (task.keys - task.queries), score, -numbers.inf)
        return (
            k.select(key < task.keys, score, -numbers.inf) if task.keys % self.plan.keys else score
        )

    def _store(self) -> None:
        k, task, plan = self.k, self.task, self.plan
        for total, result in zip(self.totals, self.result.sums, strict=True):
            whole = total.get()
            for distance in ROW_NEIGHBOURS:
                whole += k.swap(whole, distance)
            normalised = result.get() * (1.0 / whole)
            result.set(
                k.select(whole.eq(0), 0.0, normalised) if task.zero_masked_rows else normalised
            )
        # A head's results start a whole number of value depths into `y`.
        output = Output(
            task.queries,
            task.value_depth,
            task.heads * task.value_depth,
            batch_stride=task.value_depth,
        )
        pieces = [
            Piece(self.top + row, self.left + column, sums)
            for row, column, sums in self.result.pieces()
        ]
        start = self.batch * (task.queries * task.heads) + self.head
        output.store(k, start, pieces, (plan.queries, plan.value_depth))
