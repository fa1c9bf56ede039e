"""Attention with no stored score matrix: a running softmax over tiles of keys."""

import math
from typing import ClassVar

from tunecli.ir.gpu.kernel import GpuKernel, Position
from tunecli.ir.values import Index, Value
from tunecli.ops.attention import Attention
from tunecli.ops.task import Task
from tunecli.schedules.cuda.attention_plan import AttentionPlan
from tunecli.schedules.cuda.occupancy import sizes_up_to
from tunecli.schedules.cuda.output import Output, Piece
from tunecli.schedules.cuda.softmax import LOG2_E, finite_peak, unless_empty, with_mask
from tunecli.schedules.cuda.sources import unravel
from tunecli.schedules.cuda.split_attention import beyond_few_queries
from tunecli.schedules.cuda.staging import Copier
from tunecli.schedules.cuda.tensor_tile import TensorTile
from tunecli.schedules.cuda.warp_tiles import FloatTile, WarpTile
from tunecli.schedules.template import Config, Features, Knobs, Template
from tunecli.sizes import bounds
from tunecli.targets.target import CudaTarget

_MOST_COPIES = 32


class FusedAttention(Template[Attention, CudaTarget]):
    """On the float32 units."""

    name = "cuda_attention"
    target_kind = "cuda"
    open_sizes = True
    dtype: ClassVar[str] = "float32"
    warp_tile: ClassVar[type[WarpTile]] = FloatTile
    warp_queries: ClassVar[tuple[int, ...]] = (4, 8, 16, 32)

    def supports(self, task: Task, target: CudaTarget) -> bool:
        return isinstance(task, Attention) and task.dtype == self.dtype and not task.storage

    def knobs(self, task: Attention, target: CudaTarget) -> Knobs:
        return {
            "warps": (1, 2, 4, 8),
            "warp_queries": sizes_up_to(task.queries, self.warp_queries),
            "keys": sizes_up_to(task.keys, (16, 32, 64)),
        }

    def rejects(self, task: Attention, config: Config, target: CudaTarget) -> str | None:
        plan = AttentionPlan(task, config, target, self.warp_tile)
        if max(staging.copies for staging in plan.stagings) > _MOST_COPIES:
            return "too few threads to copy the tiles"
        return plan.occupancy.rejects()

    def features(self, task: Attention, config: Config, target: CudaTarget) -> Features:
        return AttentionPlan(task, config, target, self.warp_tile).features()

    def emit(self, k: GpuKernel, task: Attention, config: Config, target: CudaTarget) -> None:
        plan = AttentionPlan(task, config, target, self.warp_tile)
        resident = plan.occupancy.resident
        with (
            beyond_few_queries(k, task, target),
            k.launch(plan.blocks, plan.threads, parts=plan.parts, resident=resident) as at,
        ):
            _Block(k, task, plan, at).run()


class TensorAttention(FusedAttention):
    """On the tensor cores. Scores and sums are float32, and weights never leave the registers."""

    name = "cuda_tensor_attention"
    dtype = "float16"
    warp_tile = TensorTile
    warp_queries = (16, 32)


class _Block:
    def __init__(self, k: GpuKernel, task: Attention, plan: AttentionPlan, at: Position) -> None:
        self.k, self.task, self.plan, self.at = k, task, plan, at
        self.batch, self.head, tile = unravel(at.block, plan.grid)
        self.top, self.left = tile * plan.queries, at.part * plan.value_depth
        self.q, self.keys, self.values = (
            k.shared(staging.tile.size, task.dtype) for staging in plan.stagings
        )
        head = at.block // plan.grid[2]
        self.q_copier, self.key_copier, self.value_copier = (
            Copier(k, staging, at.thread, head) for staging in plan.stagings
        )
        self.corner = (at.warp * plan.warp_queries, 0)
        shape = (plan.warp_queries, plan.value_depth)
        self.result = plan.warp_tile(k, plan.weights, plan.v.tile, shape, at.lane, self.corner)
        self.peaks = [k.variable(-math.inf) for _ in self.result.rows()]
        self.totals = [k.variable(0.0) for _ in self.peaks]
        """Each thread's own part of its rows' sums of weights."""
        # Scores go to base 2 with their scale, unless a mask's lowest float would overflow there.
        self.unit = LOG2_E if task.mask_strides is None else 1.0

    def run(self) -> None:
        """The values load while the keys are in use, and the next keys while the values are."""
        k, task, plan = self.k, self.task, self.plan
        end = k.coerce(task.keys, k.index)
        if task.causal:
            end = k.minimum(end, self.top + (plan.queries + task.keys - task.queries))
        with k.when(end > 0):
            self._copy_chunk(0, 0)
        with k.loop(0, end, plan.keys) as first:
            self._await_tiles()
            self.value_copier.fetch(self.values, self.left, first)
            scores = self._scores(first)
            self.value_copier.deposit(self.values)
            self._await_tiles()
            with k.when(first + plan.keys < end):
                self.key_copier.fetch(self.keys, first + plan.keys, 0)
                if plan.chunks != 1:
                    self.q_copier.copy(self.q, self.top, 0)
            self._add_values(scores, self._weights(scores, first))
            self.key_copier.deposit(self.keys)
        self._store()

    def _copy_chunk(self, first: Index, depth: Index) -> None:
        self.q_copier.copy(self.q, self.top, depth)
        self.key_copier.copy(self.keys, first, depth)

    def _await_tiles(self) -> None:
        """Afterwards all that was fetched can be read, and what was read can be overwritten."""
        if any(staging.asynchronous for staging in self.plan.stagings):
            self.k.commit_copies()
            self.k.await_copies(but=0)
        self.k.barrier()

    def _scores(self, first: Value) -> WarpTile:
        k, plan = self.k, self.plan
        shape = (plan.warp_queries, plan.keys)
        scores = plan.warp_tile(k, plan.q.tile, plan.k.tile, shape, self.at.lane, self.corner)
        if plan.chunks == 1:
            scores.multiply(self.q, self.keys, bounds(self.task.key_depth)[1])
            return scores
        with k.loop(k.constant(0, k.index), self.task.key_depth, plan.key_depth) as depth:
            with k.when(depth > 0):
                k.barrier()
                self._copy_chunk(first, depth)
                self._await_tiles()
            scores.multiply(self.q, self.keys, plan.key_depth)
        return scores

    def _weights(self, scores: WarpTile, first: Value) -> list[Value]:
        """Weights against each row's peak so far. What came before is scaled to match."""
        k, weights, decays = self.k, [], []
        for number, raw in enumerate(scores.rows()):
            peak, total = self.peaks[number], self.totals[number]
            query, scaled = self.top + scores.row(number), raw * (self.task.scale * self.unit)
            masked = k.joined(
                [
                    self._masked(score, query, first + scores.column(at))
                    for at, score in enumerate(k.lanes(scaled))
                ]
            )
            highest = k.maximum(peak.get(), k.fold_lanes(masked, k.maximum))
            for distance in scores.ROW_NEIGHBOURS:
                highest = k.maximum(highest, k.swap(highest, distance))
            shift = finite_peak(k, highest)
            weights.append(k.exp2((masked - shift) * (LOG2_E / self.unit)))
            decays.append(k.exp2((peak.get() - shift) * (LOG2_E / self.unit)))
            peak.set(highest)
            total.set(k.fma(total.get(), decays[-1], k.fold_lanes(weights[-1], Value.__add__)))
        self.result.scale_rows(decays)
        return weights

    def _add_values(self, scores: WarpTile, weights: list[Value]) -> None:
        if isinstance(self.result, TensorTile):
            self.result.multiply_rows(weights, self.values)
            return
        k, tile = self.k, self.plan.weights
        memory = k.shared(tile.size)
        for number, row in enumerate(weights):
            for at, weight in enumerate(k.lanes(row)):
                k.store(memory + tile.offset(scores.row(number), scores.column(at)), weight)
        k.warp_barrier()
        self.result.multiply(memory, self.values, self.plan.keys)

    def _masked(self, score: Value, query: Value, key: Value) -> Value:
        k, task = self.k, self.task
        inside = k.minimum(query, task.queries - 1), k.minimum(key, task.keys - 1)
        score = with_mask(k, task, score, (self.batch, self.head, *inside))
        if task.causal:
            score = k.select(key <= query + (task.keys - task.queries), score, -math.inf)
        return k.select(key < task.keys, score, -math.inf) if task.keys % self.plan.keys else score

    def _store(self) -> None:
        k, task, plan = self.k, self.task, self.plan
        wholes = [total.get() for total in self.totals]
        for distance in self.result.ROW_NEIGHBOURS:
            wholes = [whole + k.swap(whole, distance) for whole in wholes]
        self.result.scale_rows([1.0 / whole for whole in wholes])
        # A head's results start a whole number of value depths into `y`.
        output = Output(
            task.queries,
            task.value_depth,
            task.heads * task.value_depth,
            batch_stride=task.value_depth,
        )
        pieces = self.result.pieces()
        for at, (row, column, sums) in enumerate(pieces):
            sums = unless_empty(k, task, sums, wholes[at * len(wholes) // len(pieces)])
            pieces[at] = Piece(self.top + row, self.left + column, sums)
        start = self.batch * (task.queries * task.heads) + self.head
        output.store(k, start, pieces, (plan.queries, plan.value_depth))
