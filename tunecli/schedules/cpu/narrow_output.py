"""A narrow task's output: sums are scaled, finished in float32, and stored narrow or wide."""

from dataclasses import dataclass, replace

from tunecli.ir.half import from_bfloat16_bits
from tunecli.ir.types import Type
from tunecli.ir.values import Index, Pointer, Scalar, Value
from tunecli.ops.narrow import Narrow
from tunecli.ops.quantisation import TOPS
from tunecli.schedules.cpu.blocks import edge_mask
from tunecli.schedules.cpu.narrow_input import ROUNDER, NarrowInput, stored_as, to_levels
from tunecli.schedules.cpu.output import activation_cost
from tunecli.schedules.cpu.tile import Tile
from tunecli.schedules.epilogue import apply_epilogue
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
            for row in range(rows * (name in self.k.operands)):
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
    """The constants of one vector of channels, multiplied out so that each row costs little."""

    def __init__(self, output: NarrowOutput, count: int) -> None:
        self.k, self.output = output.k, output
        self.mask = edge_mask(output.k, count)
        k, formats, epilogue = output.k, output.task.formats, output.task.epilogue
        self.gain = self._vector("y_gain", 1.0)
        # A positive gain passes through these, and their bounds merge with the dtype's.
        self.early = (
            formats.y in TOPS
            and epilogue.activation in ("none", "relu", "clip")
            and epilogue.residual in ("none", "before")
        )
        scale, bias = self._vector("scale", 1.0), self._vector("bias", 0.0)
        if isinstance(output.source.scale, Value):
            scale *= output.source.scale
        if formats.rounded_sum:
            gain = k.load(k.operands["sum_gain"])
            self.sum_line, self.sum_low = (scale * gain, bias * gain), -self._zero("sum")
            scale, bias = k.broadcast(1 / gain, k.target.lanes), self._vector("", 0.0)
        self.residual_scale = self._vector("residual_scale", 1.0)
        self.residual_zero = self._zero("residual")
        if epilogue.residual == "before" and formats.residual in TOPS:
            bias -= self.residual_scale * self.residual_zero
        if self.early:
            scale, bias = scale * self.gain, bias * self.gain
            self.residual_scale *= self.gain
        self.scale, self.bias = scale, bias
        if formats.y in TOPS:
            self.bounds, self.zero = self._bounds(), k.load(k.operands["y_zero"])

    def _vector(self, name: str, otherwise: float) -> Value:
        k, lanes = self.k, self.k.target.lanes
        if name not in k.operands:
            return k.constant(otherwise, Type("float32", lanes))
        return k.load(k.operands[name] + self.output.column, lanes, self.mask)

    def _zero(self, role: str) -> Value:
        k, name = self.k, f"{role}_zero"
        if name not in k.operands:
            return k.constant(0, Type("float32"))
        return k.cast(k.load(k.operands[name]), "float32")

    def _bounds(self) -> tuple[Scalar, Scalar]:
        k, epilogue = self.k, self.output.task.epilogue
        low = -self._zero("y")
        high = low + TOPS[self.output.task.formats.y]
        if not self.early or epilogue.activation == "none":
            return low, high
        if epilogue.activation == "relu":
            return 0.0, high
        first, last = (k.maximum(self.gain * end, low) for end in epilogue.parameters)
        return k.minimum(first, high), k.minimum(last, high)

    def write(self, row: Index, sums: Value) -> None:
        k, output = self.k, self.output
        formats, epilogue = output.task.formats, output.task.epilogue
        value = k.cast(sums, "float32")
        if isinstance(output.source.scale, Pointer):
            value *= k.load(output.source.scale + (output.row + row))
        if formats.rounded_sum:
            value = k.maximum(k.fma(value, *self.sum_line), self.sum_low)
            value = k.minimum(value, self.sum_low + 255) + ROUNDER - ROUNDER
        value = k.fma(value, self.scale, self.bias)
        if epilogue.residual == "before":
            value = k.fma(self._residual(row), self.residual_scale, value)
        if not self.early:
            value = apply_epilogue(k, epilogue, value, None)
        if epilogue.residual == "after":
            value = k.fma(self._residual(row) - self.residual_zero, self.residual_scale, value)
        if epilogue.residual == "times":
            value *= (self._residual(row) - self.residual_zero) * self.residual_scale
        if formats.y in TOPS:
            scaled = value if self.early else value * self.gain
            value = to_levels(k, scaled, *self.bounds, self.zero, formats.y)
        elif formats.y == "bfloat16":
            value = k.to_bfloat16(value)
        k.store(output.element("y", row), value, self.mask)

    def _residual(self, row: Index) -> Value:
        k = self.k
        stored = k.load(self.output.element("residual", row), k.target.lanes, self.mask)
        if self.output.task.formats.residual == "bfloat16":
            return from_bfloat16_bits(k, stored)
        return k.cast(stored, "float32")
