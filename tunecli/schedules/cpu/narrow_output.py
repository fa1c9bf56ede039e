"""A narrow task's output: sums are scaled, finished in float32, and stored narrow or wide."""

from dataclasses import dataclass, replace

from tunecli.ir.half import from_bfloat16_bits
from tunecli.ir.types import Type
from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.narrow import Narrow
from tunecli.ops.quantisation import TOPS
from tunecli.schedules.cpu.blocks import edge_mask
from tunecli.schedules.cpu.narrow_input import NarrowInput, stored_as
from tunecli.schedules.cpu.output import activation_cost
from tunecli.schedules.cpu.tile import Tile
from tunecli.schedules.narrow_epilogue import NarrowEpilogue
from tunecli.targets.cpu.kernel import CpuKernel

_LINE_BYTES = 64


@dataclass(frozen=True)
class NarrowOutput:
    """Stands in for `Output`, for sums over the whole depth. They may be int32 or float32."""

    k: CpuKernel
    task: Narrow
    source: NarrowInput
    row: Index = 0
    column: Index = 0

    def at(self, row: Index, column: Index) -> "NarrowOutput":
        return replace(self, row=self.row + row, column=self.column + column)

    def element(self, name: str, row: Index) -> Pointer:
        """The corner's column in a row of `y` or of the residual."""
        offset = (self.row + row) * self.task.channels[1] + self.column
        return stored_as(self.k.operands[name]) + offset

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
            for vector in range(tile.vectors):
                channels = _Channels(self.at(0, vector * lanes), columns - vector * lanes)
                for row, sums in enumerate(tile.sums):
                    channels.write(row, sums[vector].get())
            return
        held = k.local(tile.dot.sums, tile.rows * tile.vectors * lanes)
        tile.store(held, tile.vectors * lanes)
        self.finish_stored(held, tile.vectors * lanes, tile.rows, columns)

    def finish_stored(self, sums: Pointer, pitch: int, rows: Index, columns: int) -> None:
        """The same as a loop over sums in memory, which keeps a long activation's code small."""
        k, lanes = self.k, self.k.target.lanes
        starts = range(0, columns, lanes)
        vectors = [_Channels(self.at(0, start), columns - start) for start in starts]
        with k.loop(rows) as row:
            for start, channels in zip(starts, vectors, strict=True):
                channels.write(row, k.load(sums + (row * pitch + start), lanes))


class _Channels:
    """One vector of an output's channels, of which `count` exist."""

    def __init__(self, output: NarrowOutput, count: int) -> None:
        k, scale = output.k, output.source.scale
        self.k, self.output, self.mask = k, output, edge_mask(k, count)
        self.epilogue = NarrowEpilogue(
            k,
            output.task,
            k.operands,
            lambda first: k.load(first + output.column, k.target.lanes, self.mask),
            scale if isinstance(scale, Value) else None,
        )

    def write(self, row: Index, accumulator: Value) -> None:
        k, output = self.k, self.output
        scales, dtype = output.source.scale, output.task.formats.y
        row_scale = k.load(scales + (output.row + row)) if isinstance(scales, Pointer) else None
        value = self.epilogue.scaled(accumulator, self._residual(row), row_scale)
        if dtype in TOPS:
            value = self.epilogue.levels(value)
        elif dtype == "bfloat16":
            value = k.to_bfloat16(value)
        k.store(output.element("y", row), value, self.mask)

    def _residual(self, row: Index) -> Value | None:
        k = self.k
        if "residual" not in k.operands:
            return None
        stored = k.load(self.output.element("residual", row), k.target.lanes, self.mask)
        if self.output.task.formats.residual == "bfloat16":
            return from_bfloat16_bits(k, stored)
        return k.cast(stored, "float32")
