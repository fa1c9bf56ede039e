"""Attention for a decoder's token: few queries, whose keys are split among blocks."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from operator import add
from typing import NamedTuple

from tunecli.ir.gpu.kernel import GpuKernel, Position
from tunecli.ir.gpu.launch import WARP
from tunecli.ir.types import Type
from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.attention import Attention
from tunecli.ops.task import Task
from tunecli.schedules.cuda.matvec.parts import FEW_ROWS, may_have_few_rows
from tunecli.schedules.cuda.occupancy import (
    L2_BYTES_PER_CYCLE,
    LAUNCH_S,
    MEMORY_LATENCY,
    SCHEDULERS,
    Occupancy,
    overlapped,
    sizes_up_to,
)
from tunecli.schedules.cuda.softmax import LOG2_E, finite_peak, unless_empty, with_mask
from tunecli.schedules.cuda.sources import aligned_run, unravel
from tunecli.schedules.cuda.staging import VECTOR_BYTES
from tunecli.schedules.indexing import ceil_div, dot
from tunecli.schedules.template import Config, Features, Knobs, Template
from tunecli.sizes import bounds, maximum, minimum, symbols_in, typical
from tunecli.targets.cuda.architectures import architecture
from tunecli.targets.target import CudaTarget

_MOST_HEADS = 4
_MOST_PER_LANE = 8
"""Of a key's or a value's elements."""
_MERGING_THREADS = 64
_MERGED_AT_ONCE = 8
"""Records whose loads are in flight together."""
_INDEX_REGISTERS = 40
_UNTUNED = {"warps": 4, "unroll": 4, "keys": 64, "split": 32}


class SplitAttention(Template[Attention, CudaTarget]):
    """A few lanes share each key, and read it once for several query heads.

    | Knob   | Meaning                                                                  |
    | warps  | In a block                                                               |
    | unroll | Keys that a lane has in flight                                           |
    | keys   | The fewest for which a block is started                                  |
    | split  | The most blocks that share a query's keys. A second launch merges them.  |
    """

    name = "cuda_split_attention"
    target_kind = "cuda"
    open_sizes = True

    def supports(self, task: Task, target: CudaTarget) -> bool:
        return isinstance(task, Attention) and _decodes(task)

    def knobs(self, task: Attention, target: CudaTarget) -> Knobs:
        return {
            "warps": (2, 4, 8),
            "unroll": (1, 2, 4),
            "keys": (32, 64, 128, 256, 512),
            "split": (1, 4, 8, 16, 32, 64),
        }

    def features(self, task: Attention, config: Config, target: CudaTarget) -> Features:
        return _Plan(task, config, target).features()

    def emit(self, k: GpuKernel, task: Attention, config: Config, target: CudaTarget) -> None:
        _emit(k, _Plan(task, config, target))


@contextmanager
def beyond_few_queries(k: GpuKernel, task: Attention, target: CudaTarget) -> Iterator[None]:
    """The body's launches serve an open task's prompts, and split keys serve its tokens."""
    if isinstance(task.queries, int) or not _decodes(task):
        yield
        return
    many = minimum(task.queries // (FEW_ROWS + 1), 1)
    with k.only_if(1 - many):
        _emit(k, _Plan(task, _UNTUNED, target))
    with k.only_if(many):
        yield


def _decodes(task: Attention) -> bool:
    depths = task.key_depth, task.value_depth
    return (
        may_have_few_rows(task.queries)
        and task.keys != task.queries
        and not task.storage
        and not symbols_in((depths, task.heads))
        and min(depths) > 0
        and max(depths) <= WARP * _MOST_PER_LANE
    )


class _Plan:
    def __init__(self, task: Attention, config: Config, target: CudaTarget) -> None:
        self.task, self.target = task, target
        self.warps: int = config["warps"]
        self.unroll: int = config["unroll"]
        self.threads = self.warps * WARP
        self.heads = max(n for n in range(1, _MOST_HEADS + 1) if task.heads_per_key % n == 0)
        """The query heads of one block."""
        depths, widest = (
            (task.key_depth, task.value_depth),
            VECTOR_BYTES // Type(task.dtype).itemsize,
        )
        self.run = aligned_run(widest, *depths, *task.q_strides, *task.k_strides, *task.v_strides)
        self.team = sizes_up_to(max(depths) // self.run, (1, 2, 4, 8, 16, WARP))[-1]
        """The lanes that share a key."""
        self.stride = self.threads // self.team * self.unroll
        """The keys that a block takes in one round."""
        self.grid = task.batch, task.queries, task.heads // self.heads
        self.parts = maximum(minimum(ceil_div(task.keys, config["keys"]), config["split"]), 1)
        self.splitting = minimum(self.parts - 1, 1)
        self.record = task.value_depth + 2
        """A partial result in memory: its weighted values, its peak and its total weight."""

    def features(self) -> Features:
        task, per_lane = self.task, ceil_div(self.task.key_depth, self.team)
        rounds = ceil_div(ceil_div(task.keys, self.parts), self.stride)
        each_head = 2 * per_lane + 2 * math.log2(self.team) + 8
        instructions = self.unroll * (2 * per_lane + 10 + self.heads * each_head)
        merging = (
            self.heads * (per_lane + 10) * (math.log2(WARP // self.team) + 2) + 10 * self.warps
        )
        loaded = self.stride * (task.key_depth + task.value_depth) * Type(task.dtype).itemsize
        busy = overlapped(self.warps * instructions / SCHEDULERS, loaded / L2_BYTES_PER_CYCLE)
        registers = _INDEX_REGISTERS + per_lane * (2 * self.heads + 2 * self.unroll)
        blocks = typical(math.prod(self.grid) * self.parts)
        merging_cycles = MEMORY_LATENCY * (1 + ceil_div(self.parts, _MERGED_AT_ONCE))
        merging_s = LAUNCH_S + merging_cycles / architecture(self.target).cycles_per_s
        features = Occupancy(self.target, blocks, self.threads, registers).features(
            task,
            busy=rounds * busy + merging,
            latency=rounds * (max(busy, 2 * instructions) + MEMORY_LATENCY) + 4 * merging,
            extra_s=self.splitting * merging_s,
        )
        return replace(features, inner_steps=rounds, unrolled_steps=self.unroll)


class _Partial(NamedTuple):
    """A softmax over some keys. The weights are taken against the peak."""

    peak: Value
    total: Value
    values: Value


def _emit(k: GpuKernel, plan: _Plan) -> None:
    task, depth = plan.task, plan.task.value_depth
    rows = task.batch * task.queries * task.heads
    records = k.scratch(rows * plan.parts * plan.splitting * plan.record)
    with k.launch(math.prod(plan.grid), plan.threads, parts=plan.parts) as at:
        warps = _by_warps(k, plan, at)
        with k.loop(at.thread, plan.heads * depth, plan.threads) as place:
            head, column = place // depth, place % depth
            first, row = warps + head * (plan.warps * plan.record), at.block * plan.heads + head
            merged = _merged(k, plan, first, plan.warps, column)
            for splitting in k.cases(plan.splitting, (0, 1)):
                if not splitting:
                    _finish(k, task, merged, row * depth + column)
                    continue
                record = records + (row * plan.parts + at.part) * plan.record
                k.store(record + column, merged.values)
                _store_weights(k, plan, record, merged, column.eq(0))
    with (
        k.launch(rows * plan.splitting, _MERGING_THREADS) as at,
        k.loop(at.thread, depth, _MERGING_THREADS) as column,
    ):
        first = records + at.block * (plan.parts * plan.record)
        _finish(k, task, _merged(k, plan, first, plan.parts, column), at.block * depth + column)


def _by_warps(k: GpuKernel, plan: _Plan, at: Position) -> Pointer:
    """Shared memory with a record for each of the block's heads and warps."""
    task = plan.task
    batch, query, group = unravel(at.block, plan.grid)
    heads = [group * plan.heads + number for number in range(plan.heads)]
    key_head = heads[0] // task.heads_per_key
    member, team = at.lane % plan.team, at.lane // plan.team

    def row(name: str, offset: Index, depth: int, wanted: Value | bool = True) -> Value:
        """A lane's runs of a row, with zeros past its end."""
        elements = []
        for first in range(0, depth, plan.team * plan.run):
            column = member * plan.run + first
            loaded = k.load(
                k.operands[name] + (column + offset), plan.run, (column < depth) & wanted
            )
            elements += k.lanes(k.cast(loaded, "float32"))
        return k.joined(elements)

    queries = [
        row("q", dot((batch, head, query), task.q_strides), task.key_depth) for head in heads
    ]
    seen = query + (1 + task.keys - task.queries) if task.causal else k.coerce(task.keys, k.index)
    share = ceil_div(task.keys, plan.parts)
    end = k.minimum(seen, (at.part + 1) * share)
    held = Type("float32", ceil_div(task.value_depth, plan.team * plan.run) * plan.run)
    states = [(k.variable(-math.inf), k.variable(0.0), k.variable(0.0, held)) for _ in heads]
    teams = plan.threads // plan.team
    # Whole warps go round together, as they shuffle.
    with k.loop(at.part * share + at.warp * (WARP // plan.team), end, plan.stride) as start:
        places = [start + team + turn * teams for turn in range(plan.unroll)]
        keys, values = (
            [
                row(name, dot((batch, key_head, place), strides), depth, place < end)
                for place in places
            ]
            for name, strides, depth in (
                ("k", task.k_strides, task.key_depth),
                ("v", task.v_strides, task.value_depth),
            )
        )
        for head, own, (peak, total, sums) in zip(heads, queries, states, strict=True):
            scores = []
            for place, key in zip(places, keys, strict=True):
                score = _dot(k, plan, own, key) * task.scale
                score = with_mask(k, task, score, (batch, head, query, k.minimum(place, end - 1)))
                scores.append(k.select(place < end, score, -math.inf))
            highest = reduce(k.maximum, scores, peak.get())
            decay, *weights = map(_weigher(k, highest), (peak.get(), *scores))
            weighted = sums.get() * decay
            for weight, value in zip(weights, values, strict=True):
                weighted = k.fma(value, weight, weighted)
            sums.set(weighted)
            total.set(k.fma(total.get(), decay, reduce(add, weights)))
            peak.set(highest)
    records = k.shared(plan.heads * plan.warps * plan.record)
    for number, state in enumerate(states):
        merged = _across_teams(k, plan, _Partial(*(variable.get() for variable in state)))
        record = records + (at.warp + number * plan.warps) * plan.record
        for element, value in enumerate(k.lanes(merged.values)):
            runs, within = divmod(element, plan.run)
            column = member * plan.run + (runs * plan.team * plan.run + within)
            k.store(record + column, value, team.eq(0) & (column < task.value_depth))
        _store_weights(k, plan, record, merged, at.lane.eq(0))
    k.barrier()
    return records


def _dot(k: GpuKernel, plan: _Plan, query: Value, key: Value) -> Value:
    total = k.constant(0.0, Type("float32"))
    for left, right in zip(k.lanes(query), k.lanes(key), strict=True):
        total = k.fma(left, right, total)
    for stage in range(plan.team.bit_length() - 1):
        total += k.swap(total, 1 << stage)
    return total


def _weigher(k: GpuKernel, peak: Value) -> Callable[[Value], Value]:
    shift = finite_peak(k, peak)
    return lambda score: k.exp2((score - shift) * LOG2_E)


def _across_teams(k: GpuKernel, plan: _Plan, own: _Partial) -> _Partial:
    distances = [1 << bit for bit in range(plan.team.bit_length() - 1, WARP.bit_length() - 1)]
    peak = own.peak
    for distance in distances:
        peak = k.maximum(peak, k.swap(peak, distance))
    decay = _weigher(k, peak)(own.peak)
    sums = [term * decay for term in (own.total, *k.lanes(own.values))]
    for distance in distances:
        sums = [term + k.swap(term, distance) for term in sums]
    return _Partial(peak, sums[0], k.joined(sums[1:]))


def _store_weights(k: GpuKernel, plan: _Plan, record: Pointer, own: _Partial, owner: Value) -> None:
    with k.when(owner):
        k.store(record + plan.task.value_depth, own.peak)
        k.store(record + (plan.task.value_depth + 1), own.total)


def _merged(k: GpuKernel, plan: _Plan, first: Pointer, count: int, column: Value) -> _Partial:
    """One column of some records, which are taken in a fixed order so that results repeat."""
    peak, total, value = k.variable(-math.inf), k.variable(0.0), k.variable(0.0)
    depth, together = plan.task.value_depth, min(bounds(count)[1], _MERGED_AT_ONCE)
    with k.loop(0, count, together) as start:
        parts = []
        for number in (start + turn for turn in range(together)):
            record = first + k.minimum(number, count - 1) * plan.record
            own = k.select(number < count, k.load(record + depth), -math.inf)
            parts.append(_Partial(own, k.load(record + (depth + 1)), k.load(record + column)))
        highest = reduce(k.maximum, (part.peak for part in parts), peak.get())
        weight_of = _weigher(k, highest)
        sums = k.joined([total.get(), value.get()]) * weight_of(peak.get())
        for turn, part in enumerate(parts):
            added = k.fma(k.joined([part.total, part.values]), weight_of(part.peak), sums)
            sums = k.select(start + turn < count, added, sums)
        for variable, result in zip((peak, total, value), (highest, *k.lanes(sums)), strict=True):
            variable.set(result)
    return _Partial(peak.get(), total.get(), value.get())


def _finish(k: GpuKernel, task: Attention, merged: _Partial, offset: Value) -> None:
    result = unless_empty(k, task, merged.values / merged.total, merged.total)
    k.store(k.operands["y"] + offset, k.cast(result, task.dtype))
