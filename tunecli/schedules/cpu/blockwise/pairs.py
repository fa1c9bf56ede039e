"""Many rows by rotated block weights, on x86 without VNNI.

A panel is unpacked once for all of an item's rows, to signed codes. `pmaddubsw` multiplies those by
`x + 128`, and its int16 sums may wrap around: they start from `-128 * sum(codes)`, and what they
come to after a span of K fits in 16 bits. So with 4 bits a whole block needs one widening. Codes of
8 bits would saturate that instruction, and go through `pmaddwd` as int16.
"""

from dataclasses import dataclass

from tunecli.ir.types import Type
from tunecli.ir.values import Index, Pointer, Value
from tunecli.schedules.cpu.blocks import Remembered, edge_mask, unravel
from tunecli.schedules.cpu.blockwise.inputs import round_block
from tunecli.schedules.cpu.blockwise.plan import BlockwisePlan
from tunecli.schedules.cpu.blockwise.weights import PackedWeights, as_bytes
from tunecli.schedules.cpu.output import Output
from tunecli.schedules.cpu.panels import panel_cases
from tunecli.schedules.cpu.tile import Tile
from tunecli.targets.cpu.dots import byte_pairs, joined_pairs, word_pairs
from tunecli.targets.cpu.kernel import CpuKernel

_SIGN_BITS = -0x7F7F7F80
"""The top bit of each byte of an int32."""


def by_pairs(k: CpuKernel, plan: BlockwisePlan, weights: PackedWeights, output: Output) -> None:
    task, height, row_blocks = plan.task, plan.shape.rows, plan.whole_tiles
    item, remembered = _Item.of(k, plan, weights, row_blocks.largest), Remembered(k)
    with k.parallel(row_blocks.parts * plan.panels) as number:
        row_block, panel = unravel(number, (row_blocks.parts, plan.panels))
        top = row_blocks.begin(k, row_block) * height
        rows = k.minimum(task.m - top, row_blocks.size(k, row_block) * height)
        with remembered.unless_holding(row_block):
            item.round_rows(top, rows)
        item.unpack(panel)
        with k.loop(0, rows, height) as row:
            corner = output.at(row + top, panel * weights.width)
            corner.prefetch(height, weights.width)
            item.multiply(row // height)
            for columns in panel_cases(k, panel, task.n, weights.width):
                item.finish(corner, k.minimum(rows - row, height), columns)


@dataclass(frozen=True)
class _Item:
    """A thread's operands. A step is one word along K."""

    k: CpuKernel
    plan: BlockwisePlan
    weights: PackedWeights
    left: Pointer
    """`[tile, block, row, step]`. The last tile's spare rows hold anything, and are dropped."""
    left_scales: Pointer
    right: Pointer
    """`[block, step, column]`."""
    right_scales: Pointer
    starts: Pointer
    """`[block, span, column]`."""
    totals: Pointer
    """A tile's, in float32. The registers are all taken by integers."""

    @classmethod
    def of(cls, k: CpuKernel, plan: BlockwisePlan, weights: PackedWeights, tiles: int) -> "_Item":
        blocks, steps, width = plan.task.blocks, plan.pair_steps, weights.width
        lines = tiles * blocks * plan.shape.rows
        return cls(
            k,
            plan,
            weights,
            k.thread_scratch(lines * steps, "int32"),
            k.thread_scratch(lines),
            k.thread_scratch(blocks * steps * width, "int32"),
            k.thread_scratch(blocks * width),
            k.thread_scratch(blocks * steps // plan.span * width, "int32"),
            k.thread_scratch(plan.shape.rows * width),
        )

    def round_rows(self, top: Index, rows: Value) -> None:
        k, plan, task = self.k, self.plan, self.plan.task
        height, words = plan.shape.rows, task.block // 4
        with k.loop(rows) as row, k.loop(task.blocks) as block:
            line = (row // height * task.blocks + block) * height + row % height
            x, codes = k.operands["x"] + (row + top) * task.k, self.left + line * plan.pair_steps
            scale, _ = round_block(k, task, x, block * task.block, codes.as_dtype("int8"))
            k.store(self.left_scales + line, scale)
            signed = k.load(codes, words)
            forms = [signed ^ _SIGN_BITS] if plan.dot.short_weights else _as_int16(k, signed)
            for place, form in enumerate(forms):
                k.store(codes + place * words, form)

    def unpack(self, panel: Index) -> None:
        k, plan, task, weights = self.k, self.plan, self.plan.task, self.weights
        lanes, width = k.target.lanes, weights.width
        with k.loop(task.blocks) as block:
            right = self.right + block * (plan.pair_steps * width)
            for vector, scales in enumerate(weights.scales(panel, block)):
                k.store(self.right_scales + (block * width + vector * lanes), scales)
            for first, rows in weights.runs(panel, block):
                for step, words in enumerate(as_bytes(rows, task.bits)):
                    for vector, word in enumerate(words):
                        signed = k.bitcast(k.bitcast(word, "uint8") - task.middle, "int32")
                        forms = [signed] if plan.dot.short_weights else _as_int16(k, signed)
                        for place, form in enumerate(forms):
                            line = first // 4 + (step + place * task.block // 4)
                            k.store(right + (line * width + vector * lanes), form)
        if plan.dot.short_weights:
            self._find_starts()

    def _find_starts(self) -> None:
        k, plan, lanes, width = self.k, self.plan, self.k.target.lanes, self.weights.width
        offsets = k.constant(_SIGN_BITS, Type("int32", lanes))
        with k.loop(plan.task.blocks * plan.pair_steps // plan.span) as span:
            for column in range(0, width, lanes):
                codes = self.right + (span * (plan.span * width) + column)
                # Bytes cannot overflow here, for the same reason that int16 cannot in a span.
                first, *others = (
                    k.bitcast(k.load(codes + step * width, lanes), "int8")
                    for step in range(plan.span)
                )
                start = -byte_pairs(k, offsets, k.bitcast(sum(others, first), "int32"))
                k.store(self.starts + (span * width + column), k.bitcast(start, "int32"))

    def multiply(self, tile: Value) -> None:
        k, plan, task = self.k, self.plan, self.plan.task
        lanes, width = k.target.lanes, self.weights.width
        cleared = Tile(k, plan.shape.rows, self.weights.vectors)
        cleared.store(self.totals, width)
        with k.loop(task.blocks) as block:
            line = (tile * task.blocks + block) * plan.shape.rows
            sums = self._block_sums(self.left + line * plan.pair_steps, block)
            left_scales, right_scales = self.left_scales + line, self.right_scales + block * width
            scales = [k.load(right_scales + column, lanes) for column in range(0, width, lanes)]
            for row, vector in cleared.cells():
                total = self.totals + (row * width + vector * lanes)
                value = k.cast(sums[row, vector], "float32") * k.load(left_scales + row)
                k.store(total, k.fma(value, scales[vector], k.load(total, lanes)))

    def _block_sums(self, left: Pointer, block: Value) -> dict[tuple[int, int], Value]:
        """In int32, by row and vector."""
        k, plan, lanes, width = self.k, self.plan, self.k.target.lanes, self.weights.width
        steps, columns = plan.pair_steps, range(0, width, lanes)
        right = self.right + block * (steps * width)
        starts = self.starts + block * (steps // plan.span * width)
        pairs = byte_pairs if plan.dot.short_weights else word_pairs
        exact: dict[tuple[int, int], Value] = {}
        for span in range(steps // plan.span):
            sums: dict[tuple[int, int], Value] = {}
            for vector, column in enumerate(columns if plan.dot.short_weights else ()):
                start = k.bitcast(k.load(starts + (span * width + column), lanes), "int16")
                sums |= {(row, vector): start for row in range(plan.shape.rows)}
            for step in range(span * plan.span, (span + 1) * plan.span):
                codes = [k.load(right + (step * width + column), lanes) for column in columns]
                for row in range(plan.shape.rows):
                    x = k.broadcast(k.load(left + (row * steps + step)), lanes)
                    for vector, code in enumerate(codes):
                        sums[row, vector] = _in_order(
                            k, pairs(k, x, code) + sums.get((row, vector), 0)
                        )
            for cell, total in sums.items():
                wide = joined_pairs(k, total) if plan.dot.short_weights else total
                exact[cell] = _in_order(k, wide + exact.get(cell, 0))
        return exact

    def finish(self, output: Output, rows: Value, columns: int) -> None:
        k, lanes = self.k, self.k.target.lanes
        with k.loop(rows) as row:
            for column in range(0, columns, lanes):
                mask = edge_mask(k, columns - column)
                cell = output.at(row, column)
                total = k.load(self.totals + (row * self.weights.width + column), lanes)
                cell.write(0, total + cell.bias_vector(mask), mask)


def _as_int16(k: CpuKernel, words: Value) -> list[Value]:
    """The even and the odd of their signed bytes."""
    halves = k.bitcast(words, "int16")
    return [k.bitcast(part, "int32") for part in ((halves << 8) >> 8, halves >> 8)]


def _in_order(k: CpuKernel, total: Value) -> Value:
    """The same sum. LLVM would otherwise regroup a chain of them into a tree, which spills."""
    fenced = k.intrinsic("arithmetic.fence", k.bitcast(total, "float32"))
    return k.bitcast(fenced, total.type.dtype)
