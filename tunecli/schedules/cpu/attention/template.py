"""Attention as one kernel that never stores the score matrix."""

from dataclasses import replace

from tunecli.ir.values import Value
from tunecli.ops.attention import Attention
from tunecli.ops.task import Task
from tunecli.schedules.cpu.attention.decoding import FEW_QUERIES, USUAL_CHUNK, Decoding
from tunecli.schedules.cpu.attention.float import FloatNest
from tunecli.schedules.cpu.attention.narrow import NarrowNest
from tunecli.schedules.cpu.attention.nest import Blocking
from tunecli.schedules.cpu.attention.rows import KeyRows
from tunecli.schedules.cpu.blocks import doublings
from tunecli.schedules.cpu.cost import Demand, spilled, step_cycles
from tunecli.schedules.cpu.tile import TileShape, tile_choices
from tunecli.schedules.indexing import ceil_div
from tunecli.schedules.template import Config, Features, Knobs, Template
from tunecli.sizes import Symbolic, at_most
from tunecli.targets.cpu.dots import dots_for
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.target import CpuTarget


class FusedAttention(Template[Attention, CpuTarget]):
    """`tile` is keys by queries, `value_tile` queries by channels, `key_tiles` a float32 key block.

    Where the number of queries is open, a call with few of them goes the way of decoding.
    """

    name = "attention"
    open_sizes = True
    any_softmax = True
    widens = True
    precisions = ("float32", "bfloat16", "int16", "int8")

    def supports(self, task: Task, target: CpuTarget) -> bool:
        return (
            isinstance(task, Attention)
            and task.dtype == "float32"
            and (task.precision == "float32" or (task.has_plain_softmax and not task.storage))
        )

    def knobs(self, task: Attention, target: CpuTarget) -> Knobs:
        queries, keys = max(task.queries, 1), max(task.keys, 1)
        spare, blocks = dots_for(task.precision, target)[0].spare, min(ceil_div(keys, 6), 128)
        return {
            "tile": tile_choices(target, keys, queries, spare),
            "value_tile": tile_choices(target, min(queries, 48), task.value_depth, spare),
            **({"key_tiles": doublings(blocks, 4)} if task.precision == "float32" else {}),
            "unroll": (1, 2, 4),
        }

    def emit(self, k: CpuKernel, task: Attention, config: Config, target: CpuTarget) -> None:
        rows, blocking = KeyRows(k, task), Blocking(task, config, target)
        if task.precision != "float32":
            NarrowNest(k, task, rows, blocking).emit()
            return
        many: Value | bool = True
        if isinstance(task.queries, Symbolic) and task.keys != task.queries:
            many = k.compare(">", task.queries, FEW_QUERIES)
            with k.when(~many):
                Decoding(k, task, rows, USUAL_CHUNK).emit()
        with k.when(many):
            FloatNest(k, task, rows, blocking).emit()

    def features(self, task: Attention, config: Config, target: CpuTarget) -> Features:
        task = _not_empty(task)
        blocking, unroll = Blocking(task, config, target), config["unroll"]
        scores, values = blocking.scores, blocking.values
        heads, share = task.batch * task.heads, 1 - task.causal * task.queries / task.keys / 2
        blocks = blocking.query_vectors
        items, vectors = heads * blocks.parts, blocks.total / blocks.parts
        score_tiles = share * blocking.keys / scores.rows
        key_blocks = max(share * ceil_div(blocking.keys, blocking.key_block), 1)
        high = ceil_div(min(blocking.width, task.queries), values.rows) * vectors / blocks.largest
        value_tiles = high * blocking.value_pitch / blocking.value_width
        rate = blocking.dot.rate
        per_value_tile = share * task.keys * step_cycles(values.rows, values.vectors, 2) / rate
        cycles = (
            score_tiles * (task.key_depth * step_cycles(scores.rows, vectors, unroll) / rate + 30)
            + score_tiles * scores.rows * vectors * 9
            + value_tiles * (per_value_tile + key_blocks * 60)
            + vectors * (task.key_depth * 5 + key_blocks * 20)
        )
        head_bytes = (
            4 // blocking.dot.group * blocking.keys * (task.key_depth + blocking.value_pitch)
        )
        block_bytes = 4 * blocking.key_block * (blocking.width + blocking.value_width)
        rereads = value_tiles * share * head_bytes / 2 * spilled(block_bytes, target.l1_bytes)
        demand = Demand(
            cycles=items * cycles,
            multiplies=items * share * blocking.keys * vectors * target.lanes * task.key_depth
            + items * share * task.keys * value_tiles * values.rows * blocking.value_width,
            items=items,
            l2_bytes=items * (share * head_bytes + rereads),
            far_bytes=task.nbytes / 2 + items * head_bytes * spilled(head_bytes, target.l2_bytes),
            copied_bytes=heads * head_bytes,
            l1_footprint=block_bytes,
            l2_footprint=head_bytes,
            inner_steps=task.key_depth,
        )
        return demand.features(task.flops, target, scores, unroll, 0)


class DecodingAttention(Template[Attention, CpuTarget]):
    """For a few queries. A parallel item is at most `chunk` keys of one key head."""

    name = "decoding_attention"
    open_sizes = True
    any_softmax = True
    widens = True

    def supports(self, task: Task, target: CpuTarget) -> bool:
        return (
            isinstance(task, Attention)
            and task.dtype == "float32"
            and at_most(task.queries, FEW_QUERIES)
        )

    def knobs(self, task: Attention, target: CpuTarget) -> Knobs:
        return {"chunk": doublings(min(task.keys, 512), 32)}

    def emit(self, k: CpuKernel, task: Attention, config: Config, target: CpuTarget) -> None:
        Decoding(k, task, KeyRows(k, task), config["chunk"]).emit()

    def features(self, task: Attention, config: Config, target: CpuTarget) -> Features:
        task, chunk = _not_empty(task), config["chunk"]
        items = task.batch * task.key_heads * ceil_div(task.keys, chunk)
        rows, depth = task.batch * task.heads * task.queries, task.key_depth + task.value_depth
        chunk_bytes = 4 * chunk * depth
        demand = Demand(
            cycles=rows * (task.keys * (depth / target.lanes + 3) + task.keys / chunk * 150),
            multiplies=task.flops / 2,
            items=items,
            barriers=2,
            l2_bytes=task.nbytes * (1 + spilled(chunk_bytes / 2, target.l1_bytes)),
            far_bytes=task.nbytes / 2,
            l1_footprint=chunk_bytes,
            inner_steps=chunk,
        )
        return demand.features(task.flops, target, TileShape(task.heads_per_key, 1), 1, 0)


def _not_empty(task: Attention) -> Attention:
    batch, queries, keys = (max(size, 1) for size in (task.batch, task.queries, task.keys))
    return replace(task, batch=batch, queries=queries, keys=keys)
