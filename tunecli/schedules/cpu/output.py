"""A task's output: where sums start from their bias and end in their epilogue."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol, Self

from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.epilogue import Epilogue
from tunecli.schedules.cpu.blocks import edge_mask
from tunecli.schedules.cpu.tile import LINE_FLOATS, Tile
from tunecli.schedules.epilogue import apply_epilogue
from tunecli.targets.cpu.kernel import CpuKernel

_CHEAP_ACTIVATIONS = ("none", "relu", "clip", "leaky_relu")


def activation_cost(epilogue: Epilogue) -> int:
    """Roughly the vector instructions for each vector of output."""
    return 1 if epilogue.activation in _CHEAP_ACTIVATIONS else 16


class TileOutput(Protocol):
    """Where a register tile's sums start from, and where they go."""

    def at(self, row: Index, column: Index) -> Self: ...
    def prefetch(self, rows: int, columns: int) -> None: ...
    def start(self, tile: Tile, columns: int, first: Value | bool = True) -> None: ...
    def finish(self, tile: Tile, columns: int, last: Value | bool = True) -> None: ...


@dataclass(frozen=True)
class Output:
    """Rows of `pitch` channels, with the bias and the residual that go with them."""

    k: CpuKernel
    epilogue: Epilogue
    pitch: int
    y: Pointer
    bias: Pointer | None
    residual: Pointer | None

    @classmethod
    def of(cls, k: CpuKernel, epilogue: Epilogue, pitch: int) -> "Output":
        given = k.operands
        return cls(k, epilogue, pitch, given["y"], given.get("bias"), given.get("residual"))

    def at(self, row: Index, column: Index) -> "Output":
        """The same output, seen from another corner."""
        offset = row * self.pitch + column
        return Output(
            self.k,
            self.epilogue,
            self.pitch,
            self.y + offset,
            self.bias and self.bias + column,
            self.residual and self.residual + offset,
        )

    def bias_vector(self, mask: Value | None) -> Value | float:
        return self.k.load(self.bias, self.k.target.lanes, mask) if self.bias else 0.0

    def write(self, offset: Index, biased: Value, mask: Value | None) -> None:
        """Finish and store one vector."""
        k = self.k
        residual = k.load(self.residual + offset, k.target.lanes, mask) if self.residual else None
        k.store(self.y + offset, apply_epilogue(k, self.epilogue, biased, residual), mask)

    def prefetch(self, rows: int, columns: int) -> None:
        """Have a tile's lines arrive while it is being computed."""
        for row in range(rows):
            for column in range(0, columns, LINE_FLOATS):
                self.k.prefetch(self.y + (row * self.pitch + column), level=2)
                if self.residual:
                    self.k.prefetch(self.residual + (row * self.pitch + column), level=2)

    def start(self, tile: Tile, columns: int, first: Value | bool = True) -> None:
        """Start from the bias, or from the partial sums that an earlier depth block stored."""
        k = self.k
        with k.when(first):
            for vector, column, mask in self._vectors(columns):
                bias = self.at(0, column).bias_vector(mask)
                for sums in tile.sums:
                    sums[vector].set(bias)
        if isinstance(first, Value):
            with k.when(~first):
                for row, vector, offset, mask in self._cells(tile.rows, columns):
                    tile.sums[row][vector].set(k.load(self.y + offset, tile.lanes, mask))

    def finish(self, tile: Tile, columns: int, last: Value | bool = True) -> None:
        """Store a tile: through the epilogue after the last depth block, as it is before."""
        k = self.k
        in_registers = last is True and activation_cost(self.epilogue) == 1
        for row, vector, offset, mask in self._cells(tile.rows, columns):
            if in_registers:
                self.write(offset, tile.sums[row][vector].get(), mask)
            else:
                k.store(self.y + offset, tile.sums[row][vector].get(), mask)
        if not in_registers:
            with k.when(last):
                self.finish_stored(tile.rows, columns)

    def finish_stored(self, rows: Index, columns: int) -> None:
        """The epilogue as a loop over biased sums that were just stored. It keeps code small."""
        k = self.k
        if self.residual is None and self.epilogue.activation == "none":
            return
        with k.loop(rows) as row:
            line = self.at(row, 0)
            for _, column, mask in self._vectors(columns):
                line.write(column, k.load(line.y + column, k.target.lanes, mask), mask)

    def _vectors(self, columns: int) -> Iterator[tuple[int, int, Value | None]]:
        for vector, column in enumerate(range(0, columns, self.k.target.lanes)):
            yield vector, column, edge_mask(self.k, columns - column)

    def _cells(self, rows: int, columns: int) -> Iterator[tuple[int, int, int, Value | None]]:
        for row in range(rows):
            for vector, column, mask in self._vectors(columns):
                yield row, vector, row * self.pitch + column, mask
