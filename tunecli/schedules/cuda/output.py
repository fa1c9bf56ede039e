"""Finished sums go through the fused epilogue and out to global memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tunecli.ir.gpu.kernel import GpuKernel
from tunecli.ir.values import Value
from tunecli.ops.epilogue import Epilogue
from tunecli.schedules.cuda.sources import aligned_run, every
from tunecli.schedules.epilogue import apply_epilogue


class Piece(NamedTuple):
    """Sums for neighbouring columns, the first of which is a multiple of their number."""

    row: Value
    column: Value
    sums: Value


Finish: TypeAlias = Callable[[Value, Value, Value, Value], Value]
"""From sums and their row, their first channel and their offset in `y`, to what belongs there."""


@dataclass(frozen=True)
class Output:
    """The operand `y` as a batch of matrices."""

    rows: int
    columns: int
    row_stride: int
    epilogue: Epilogue = field(default_factory=Epilogue)
    batch_stride: int = 0
    bias_stride: int = 0

    def store(
        self,
        k: GpuKernel,
        batch: Value,
        pieces: Sequence[Piece],
        tile: tuple[int, int],
        finishing: Finish | None = None,
    ) -> None:
        """Write what lies inside the matrix, of pieces that come from tiles of this shape."""
        finished = []
        for row, column, sums in self._aligned(k, pieces):
            inside = every(
                row < self.rows if self.rows % tile[0] else None,
                column < self.columns if self.columns % tile[1] else None,
            )
            # Reading from a clamped place needs no branch, so all reads can be under way at once.
            if self.rows % tile[0]:
                row = k.minimum(row, self.rows - 1)
            if self.columns % tile[1]:
                column = k.minimum(column, self.columns - sums.type.lanes)
            offset = batch * self.batch_stride + row * self.row_stride + column
            channel = batch * self.bias_stride + column
            if finishing is None:
                result = finish(k, self.epilogue, sums, offset, channel)
            else:
                result = finishing(sums, row, channel, offset)
            k.pin(result)
            finished.append((offset, result, inside))
        for offset, result, inside in finished:
            k.store((k.operands["y"] + offset).as_dtype(result.type.dtype), result, inside)

    def _aligned(self, k: GpuKernel, pieces: Sequence[Piece]) -> list[Piece]:
        run = aligned_run(self.columns, self.row_stride, self.batch_stride)
        return [
            Piece(row, column + start, k.shuffle(sums, sums, range(sums.type.lanes)[start:][:run]))
            for row, column, sums in pieces
            for start in range(0, sums.type.lanes, run)
        ]


def finish(k: GpuKernel, epilogue: Epilogue, sums: Value, offset: Value, channel: Value) -> Value:
    """What belongs at `offset` in `y`, in its dtype."""

    def read(name: str, at: Value) -> Value:
        return k.cast(k.load(k.operands[name] + at, sums.type.lanes), "float32")

    if epilogue.bias:
        sums += read("bias", channel)
    residual = None if epilogue.residual == "none" else read("residual", offset)
    return k.cast(apply_epilogue(k, epilogue, sums, residual), k.operands["y"].dtype)
