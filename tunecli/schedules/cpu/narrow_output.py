"""A narrow task's output: sums are scaled, finished in float32, and stored narrow or wide."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product

from tunecli.ir.half import from_bfloat16_bits
from tunecli.ir.types import Type
from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.narrow import Narrow
from tunecli.ops.quantisation import TOPS
from tunecli.schedules.cpu.blocks import edge_mask
from tunecli.schedules.cpu.narrow_input import NarrowInput, stored_as
from tunecli.schedules.cpu.output import activation_cost
from tunecli.schedules.cpu.rescaling import Extremes, Stored, attempts, pass_on_nans, store_range
from tunecli.schedules.cpu.tile import Tile
from tunecli.schedules.indexing import round_up
from tunecli.schedules.narrow_epilogue import Encoding, NarrowEpilogue
from tunecli.targets.cpu.dots import GROUPS, fenced
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.cpu.packs import has_packs, in_order, packed_bytes

_LINE_BYTES = 64
_VECTORS_TOGETHER = 6


@contextmanager
def narrow_output(k: CpuKernel, task: Narrow, source: NarrowInput) -> Iterator["NarrowOutput"]:
    """Around the parallel loop that writes `y`, which runs again if `y` has to be rescaled."""
    formats, encodings = task.formats, {}
    marks = {} if source.marked is None else {"x": source.marked}
    if "residual" in task.ranges_read:
        encodings["residual"] = Encoding.from_range(k, k.operands["residual_range"])
        marks["residual"] = encodings["residual"].marked
    marked = reduce(operator.or_, marks.values(), k.constant(False, Type("bool")))
    if "y" in formats.rescaled:
        extremes = Extremes(k, formats.y, in_registers=False)
        y = Stored(k.operands["y"], task.outputs[0].size)
        with k.when(marked):
            extremes.note_lost()
        with attempts(k, extremes, k.load(k.operands["y_zero"]), y) as encoding:
            store_range(k, k.operands["y_range"], encoding)
            yield NarrowOutput(k, task, source, {**encodings, "y": encoding}, extremes)
    else:
        yield NarrowOutput(k, task, source, encodings)
    # A model's own QuantizeLinear has no level for NaN.
    if marks and (formats.y not in TOPS or "y" in formats.rescaled):
        x, pitch = k.operands["x"], task.channels[0]
        if formats.x == "float32":
            x, pitch = (
                source.words.as_dtype(formats.levels),
                round_up(pitch, GROUPS[task.precision]),
            )
        with k.when(marked):
            pass_on_nans(k, task, x, pitch, marks)


@dataclass(frozen=True)
class NarrowOutput:
    """Stands in for `Output`, for sums over the whole depth. They may be int32 or float32."""

    k: CpuKernel
    task: Narrow
    source: NarrowInput
    encodings: Mapping[str, Encoding]
    """Of the residual and of `y`, where they are rescaled."""
    extremes: Extremes | None = None
    row: Index = 0
    column: Index = 0

    def at(self, row: Index, column: Index) -> "NarrowOutput":
        return replace(self, row=self.row + row, column=self.column + column)

    def element(self, name: str, row: Index) -> Pointer:
        """The corner's column in a row of `y` or of the residual."""
        offset = (self.row + row) * self.task.channels[1] + self.column
        return stored_as(self.k.operands[name]) + offset

    def vector(self, offset: Index, lanes: int, mask: Value | None = None) -> "ChannelVector":
        """The vector of channels whose constants lie this far past the corner's."""
        k, scale = self.k, self.source.scale
        epilogue = NarrowEpilogue(
            k,
            self.task,
            k.operands,
            lambda first: k.load(first + (self.column + offset), lanes, mask),
            scale if isinstance(scale, Value) else None,
            self.encodings,
        )
        return ChannelVector(k, epilogue, lanes)

    def note(self, vectors: Sequence["ChannelVector"]) -> None:
        """Tell the guard, if there is one, of all that these have scaled."""
        if self.extremes:
            k, (lows, highs) = self.k, zip(*(vector.ends() for vector in vectors), strict=True)
            signed = vectors[0].epilogue.may_be_negative
            self.extremes.note(
                reduce(k.minimum, lows) if signed else None, reduce(k.maximum, highs)
            )

    def prefetch(self, rows: int, columns: int) -> None:
        for name in ("y", "residual"):
            if name not in self.k.operands:
                continue
            for row in range(rows):
                start = self.element(name, row)
                for column in range(0, columns, _LINE_BYTES // Type(start.dtype).itemsize):
                    self.k.prefetch(start + column, level=2)

    def start(self, tile: Tile, columns: int, first: Value | bool = True) -> None:
        """Start from what the zero point adds to every sum, taken away."""
        k, zero = self.k, self.source.zero
        if zero is None:
            return
        for vector in range(tile.vectors):
            at = k.operands["weight_sums"] + (self.column + vector * tile.lanes)
            weights = k.load(at, tile.lanes, edge_mask(k, columns - vector * tile.lanes))
            for row, sums in enumerate(tile.sums):
                own = k.load(zero + (self.row + row)) if isinstance(zero, Pointer) else zero
                sums[vector].set(k.cast(weights * (tile.dot.left_offset - own), tile.dot.sums))

    def finish(self, tile: Tile, columns: int, last: Value | bool = True) -> None:
        k, lanes = self.k, tile.lanes
        if activation_cost(self.task.epilogue) == 1:
            with self.panel(columns) as panel:
                for row, sums in enumerate(tile.sums):
                    panel.write([row], [[total.get() for total in sums]])
            return
        held = k.local(tile.dot.sums, tile.rows * tile.vectors * lanes)
        tile.store(held, tile.vectors * lanes)
        self.finish_stored(held, tile.vectors * lanes, tile.rows, columns)

    def finish_stored(self, sums: Pointer, pitch: int, rows: Index, columns: int) -> None:
        """The same as a loop over sums in memory, which keeps a long activation's code small."""
        with self.panel(columns) as panel:
            panel.write_stored(0, rows, sums, pitch)

    @contextmanager
    def panel(self, columns: int) -> Iterator["OutputPanel"]:
        """The columns from the corner on, for any number of rows."""
        panel = OutputPanel(self, columns)
        yield panel
        self.note(panel.vectors)


class ChannelVector:
    """A vector's epilogue, which keeps its least and greatest results if the output is guarded.

    An activation's bounds are applied to those two only at the end, and not to every result.
    """

    def __init__(self, k: CpuKernel, epilogue: NarrowEpilogue, lanes: int) -> None:
        self.k, self.epilogue = k, epilogue
        self.guarded = "y" in epilogue.formats.rescaled
        self._low, self._high = (k.variable(0, Type("float32", lanes)) for _ in range(2))

    def seen(self, scaled: Value) -> Value:
        if self.guarded:
            self._high.set(self.k.maximum(self._high.get(), scaled))
        if self.guarded and self.epilogue.may_be_negative:
            self._low.set(self.k.minimum(self._low.get(), scaled))
        return scaled

    def ends(self) -> tuple[Value, Value]:
        return self.epilogue.bounded(self._low.get()), self.epilogue.bounded(self._high.get())


class PackedLevels:
    """Turns four vectors of results into one of uint8, or two into one of uint16, in word order."""

    def __init__(self, k: CpuKernel, vectors: Sequence[ChannelVector], lanes: int) -> None:
        epilogue = vectors[0].epilogue
        self._k, self._vectors, self._dtype = k, vectors, epilogue.formats.y
        self._zero = fenced(k, k.broadcast(k.cast(epilogue.zero, "int16"), 2 * lanes))
        bounds = [vector.epilogue.pending_bounds for vector in vectors]
        # The lower bound takes fewer instructions once the results are packed.
        floors = [_below_overflow(k, reduce(k.minimum, own)) for own in bounds if own]
        self._floor = self._packed(floors) if floors else None
        self._ceilings = [_below_overflow(k, own[1]) if own[1:] else None for own in bounds]

    def __call__(self, scaled: Sequence[Value]) -> Value:
        k, capped = self._k, []
        for vector, value, ceiling in zip(self._vectors, scaled, self._ceilings, strict=True):
            vector.seen(value)
            if ceiling is not None:
                capped.append(k.minimum(value, ceiling))
            else:
                # A guard rescales whatever is large enough to overflow.
                capped.append(value if vector.guarded else _below_overflow(k, value))
        levels = self._packed(capped)
        return levels if self._floor is None else k.maximum(levels, self._floor)

    def _packed(self, scaled: Sequence[Value]) -> Value:
        k, dtype = self._k, self._dtype
        levels = packed_bytes(k, (4 * [*scaled])[: _packed_vectors(dtype)], self._zero)
        if dtype == "uint8":
            return levels
        return k.cast(k.minimum(k.maximum(levels, 0), TOPS[dtype]), dtype)


def _below_overflow(k: CpuKernel, scaled: Value) -> Value:
    return k.minimum(scaled, 32767.0)


def _packed_vectors(dtype: str) -> int:
    return 4 // Type(dtype).itemsize


class OutputPanel:
    """Some of an output's columns, with their constants."""

    def __init__(self, output: NarrowOutput, columns: int) -> None:
        k, dtype = output.k, output.task.formats.y
        self._k, self._output, self._columns = k, output, columns
        self._starts = range(0, columns, k.target.lanes)
        self._masks = [edge_mask(k, columns - start) for start in self._starts]
        self.vectors = [
            output.vector(start, k.target.lanes, mask)
            for start, mask in zip(self._starts, self._masks, strict=True)
        ]
        self._marks_nans = output.extremes is not None and _may_meet_nan(output.task)
        self._packs: dict[int, PackedLevels] = {}
        """By their first vector."""
        if dtype in TOPS and has_packs(k.target) and not self._marks_nans:
            count = _packed_vectors(dtype)
            for first in range(0, len(self.vectors), count):
                vectors = self.vectors[first : first + count]
                self._packs[first] = PackedLevels(k, vectors, k.target.lanes)

    def write_stored(self, first_row: Index, rows: Index, sums: Pointer, pitch: int) -> None:
        k, lanes = self._k, self._k.target.lanes
        together = max(_VECTORS_TOGETHER // len(self.vectors), 1)
        with k.loop(0, rows, together) as first:
            # At the end, the last row may be written more than once.
            group = [first, *(k.minimum(first + more, rows - 1) for more in range(1, together))]
            self.write(
                [row + first_row for row in group],
                [
                    [k.load(sums + (row * pitch + start), lanes) for start in self._starts]
                    for row in group
                ],
            )

    def write(self, rows: Sequence[Index], accumulators: Sequence[Sequence[Value]]) -> None:
        """Some rows, whose arithmetic overlaps."""
        k, vectors = self._k, range(len(self.vectors))
        results = [total for totals in accumulators for total in totals]
        if self._output.task.formats.y != "int32":
            results = k.side_by_side(
                self._scaled(row, vector, total)
                for (row, vector), total in zip(product(rows, vectors), results, strict=True)
            )
        for at, row in enumerate(rows):
            self._store(row, results[at * len(vectors) : (at + 1) * len(vectors)])

    def _scaled(self, row: Index, vector: int, total: Value) -> Value:
        k, output, scales = self._k, self._output, self._output.source.scale
        row_scale = k.load(scales + (output.row + row)) if isinstance(scales, Pointer) else None
        return self.vectors[vector].epilogue.scaled(total, self._residual(row, vector), row_scale)

    def _store(self, row: Index, scaled: Sequence[Value]) -> None:
        k, y, lanes = self._k, self._output.element("y", row), self._k.target.lanes
        if not self._packs:
            for at, value in enumerate(scaled):
                k.store(y + at * lanes, self._stored(self.vectors[at], value), self._masks[at])
            return
        count = _packed_vectors(y.dtype)
        for first, pack in self._packs.items():
            levels = in_order(k, pack(scaled[first : first + count]))
            present = range(min(self._columns - first * lanes, count * lanes))
            k.store(y + first * lanes, k.shuffle(levels, levels, present))

    def _stored(self, vector: ChannelVector, scaled: Value) -> Value:
        k, extremes, epilogue = self._k, self._output.extremes, vector.epilogue
        dtype = epilogue.formats.y
        if extremes and self._marks_nans:
            scaled, lost = extremes.without_lost(epilogue.bounded(scaled))
            return k.select(lost, TOPS[dtype], epilogue.levels(vector.seen(scaled)))
        if dtype in TOPS:
            return epilogue.levels(vector.seen(scaled))
        return k.to_bfloat16(scaled) if dtype == "bfloat16" else scaled

    def _residual(self, row: Index, vector: int) -> Value | None:
        k, output = self._k, self._output
        if "residual" not in k.operands:
            return None
        start = output.element("residual", row) + self._starts[vector]
        stored = k.load(start, k.target.lanes, self._masks[vector])
        if output.task.formats.residual == "bfloat16":
            return from_bfloat16_bits(k, stored)
        return k.cast(stored, "float32")


def _may_meet_nan(task: Narrow) -> bool:
    """Whether a float reaches the epilogue, and not just integers with their calibrated scales."""
    formats = task.formats
    float_residual = task.epilogue.residual != "none" and formats.residual not in TOPS
    return float_residual or not formats.integer or formats.scaling != "fixed"
