"""The rows of `x` as the products take them: normalised, rotated and rounded, as the task says."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

from tunecli.ir.gpu.kernel import GpuKernel, Position
from tunecli.ir.gpu.launch import WARP
from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.blockwise import LARGEST_INPUT, LEAST_MAGNITUDE, BlockwiseMatmul, RotatedMatmul
from tunecli.ops.fused_matmul import Linear
from tunecli.schedules.cuda.floats import as_stored, load_floats, rounded
from tunecli.schedules.cuda.generic import row_by_block
from tunecli.schedules.cuda.matvec.parts import Parts
from tunecli.schedules.cuda.matvec.weights import HALF, padded_depth
from tunecli.schedules.narrow_epilogue import ROUNDER

PIECE = 4
"""The fewest neighbouring values that a thread prepares at once. As bytes they fill a word."""

Allocate: TypeAlias = Callable[[int, str], Pointer]


def input_dtype(task: Linear) -> str:
    """What the product reads. All but float32 go to the tensor cores."""
    if not isinstance(task, BlockwiseMatmul):
        return task.inputs[1].dtype
    # One instruction sums a whole half, so it cannot hold two blocks.
    return "int8" if task.rounds_input and task.block >= HALF else "float32"


def piece_of(task: Linear) -> int:
    """A block that is rounded must lie within one warp."""
    return max(PIECE, task.block // WARP) if isinstance(task, BlockwiseMatmul) else PIECE


def preparing(parts: Parts) -> int:
    """How many of the products need rows of their own. Each rotated one has its own gain."""
    return len(parts.products) if isinstance(parts.first, RotatedMatmul) else 1


@dataclass(frozen=True)
class Rows:
    """Values as `[group, half, row, HALF]`, so that a warp reads one stretch for a group's rows.

    The scales of int8 values are `[group, block, row]`.
    """

    task: Linear
    group: int
    values: Pointer
    scales: Pointer | None

    @classmethod
    def allocated(cls, task: Linear, group: int, count: int, allocate: Allocate) -> "Rows":
        size, dtype = count * padded_depth(task), input_dtype(task)
        values, scales = as_stored(allocate(size, dtype)), None
        if isinstance(task, BlockwiseMatmul) and dtype == "int8":
            scales = allocate(count * (padded_depth(task) // task.block), "float32")
        return cls(task, group, values, scales)

    def at(self, row: Value, depth: Value) -> Pointer:
        first = self._place(row, depth // HALF, padded_depth(self.task) // HALF)
        return self.values + (first * HALF + depth % HALF)

    def scale_at(self, row: Value, depth: Value) -> Pointer:
        task = self.task
        assert self.scales is not None and isinstance(task, BlockwiseMatmul)
        return self.scales + self._place(row, depth // task.block, padded_depth(task) // task.block)

    def _place(self, row: Value, item: Value, items: int) -> Value:
        return (row // self.group * items + item) * self.group + row % self.group


def prepare_row(
    k: GpuKernel,
    parts: Parts,
    at: Position,
    threads: int,
    row: Value,
    destinations: Sequence[Rows],
    own_row: Value,
) -> None:
    """The whole block makes one row of `x` into the row `own_row` of each destination."""
    task = parts.first
    piece, depth = piece_of(task), padded_depth(task)

    def stored(source: Pointer, column: Value) -> list[Value]:
        if task.k % piece:
            return _inside(k, task, column, lambda own: load_floats(k, source + own, 1))
        loaded = load_floats(k, source + k.minimum(column, task.k - piece), piece)
        return k.lanes(k.select(column < task.k, loaded, 0.0))

    normalised = None
    if parts.norm:
        normalised = row_by_block(k, parts.norm, k.named(parts.norm_names), at.thread, threads, row)
    # Whole warps go round together, as they shuffle.
    with k.loop(at.warp * (WARP * piece), depth, threads * piece) as start:
        column = start + at.lane * piece
        if normalised:
            x = _inside(k, task, column, normalised)
        else:
            x = stored(k.operands["x"] + row * task.k, column)
        for number, rows in enumerate(destinations):
            values = x
            if isinstance(task, RotatedMatmul):
                own: Mapping[str, Pointer] = k.named(parts.names(number))
                terms = zip(
                    x, stored(own["x_mean"], column), stored(own["x_gain"], column), strict=True
                )
                smoothed = [(value - mean) * gain for value, mean, gain in terms]
                values = hadamard(k, smoothed, at.lane, task.block)
            _store(k, rows, own_row, column, values)


def hadamard(k: GpuKernel, values: list[Value], lane: Value, block: int) -> list[Value]:
    """Of blocks that neighbouring lanes share, with the reference's sums in the same order."""
    for apart in _doublings(len(values)):
        values = [
            values[at ^ apart] - value if at & apart else value + values[at ^ apart]
            for at, value in enumerate(values)
        ]
    for apart in _doublings(block // len(values)):
        sign = k.select((lane & apart).eq(0), 1.0, -1.0)
        values = [k.fma(value, sign, k.swap(value, apart)) for value in values]
    return values


def _inside(
    k: GpuKernel, task: Linear, column: Value, value_at: Callable[[Value], Value]
) -> list[Value]:
    """A piece that is read one value at a time. Past the row's end it holds zeros."""
    columns: list[Index] = [column + at for at in range(piece_of(task))]
    return [
        k.select(k.compare("<", own, task.k), value_at(k.minimum(own, task.k - 1)), 0.0)
        for own in columns
    ]


def _store(k: GpuKernel, rows: Rows, row: Value, column: Value, values: list[Value]) -> None:
    task, vector, scale = rows.task, k.joined(values), None
    if isinstance(task, BlockwiseMatmul) and task.rounds_input:
        # As integers, magnitudes keep their order and a NaN is the largest, so it reaches the sum.
        magnitude = reduce(k.maximum, k.lanes(k.bitcast(vector, "int32") & 0x7FFFFFFF))
        for apart in _doublings(task.block // len(values)):
            magnitude = k.maximum(magnitude, k.swap(magnitude, apart))
        largest = k.maximum(k.bitcast(magnitude, "float32"), LEAST_MAGNITUDE)
        raised, scale = vector * (LARGEST_INPUT / largest) + ROUNDER, largest * (1 / LARGEST_INPUT)
        vector = (
            k.cast(k.bitcast(raised, "int32"), "int8")
            if rows.scales
            else (raised - ROUNDER) * scale
        )
    else:
        vector = rounded(k, vector, input_dtype(task))
    with k.when(column < padded_depth(task)):
        k.store(rows.at(row, column), vector)
        if rows.scales and scale is not None and isinstance(task, BlockwiseMatmul):
            k.store(rows.scale_at(row, column), scale, (column % task.block).eq(0))


def _doublings(count: int) -> list[int]:
    return [1 << stage for stage in range(count.bit_length() - 1)]
