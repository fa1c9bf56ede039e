"""One block of a row of `x`: loading it, rotating it, and rounding it to int8."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from tunecli.ir.types import Type
from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.blockwise import LARGEST_INPUT, LEAST_MAGNITUDE, BlockwiseMatmul, RotatedMatmul
from tunecli.schedules.narrow_epilogue import ROUNDER
from tunecli.targets.cpu.kernel import CpuKernel

PIECE = 16
"""The values of `x` that are prepared at a time: the smallest block."""
_ROUNDER_BITS = int(np.float32(ROUNDER).view(np.int32))


def piece_mask(k: CpuKernel, task: BlockwiseMatmul, start: Index) -> Value | None:
    """The lanes of a piece that lie inside the row."""
    return k.lane_mask(task.k - start, PIECE) if task.k % task.block else None


def pieces(
    k: CpuKernel, task: BlockwiseMatmul, row: Pointer, start: Value
) -> Iterator[tuple[Index, Value]]:
    """Emits a `for` body for the vectors of a block. Past the row's end they hold zeros."""
    with k.loop(0, task.block, PIECE) as at:
        yield at, k.load(row + (start + at), PIECE, piece_mask(k, task, start + at))


def hadamard(k: CpuKernel, vectors: list[Value]) -> list[Value]:
    """The transform of pieces laid end to end, with its reference's sums in the same order."""
    for apart in (1 << stage for stage in range(PIECE.bit_length() - 1)):
        partners = [lane ^ apart for lane in range(PIECE)]
        signs = k.vector([-1.0 if lane & apart else 1.0 for lane in range(PIECE)], "float32")
        vectors = [k.fma(piece, signs, k.shuffle(piece, piece, partners)) for piece in vectors]
    for apart in (1 << stage for stage in range(len(vectors).bit_length() - 1)):
        vectors = [
            vectors[at ^ apart] - piece if at & apart else piece + vectors[at ^ apart]
            for at, piece in enumerate(vectors)
        ]
    return vectors


def round_block(
    k: CpuKernel, task: BlockwiseMatmul, row: Pointer, start: Value, codes: Pointer
) -> tuple[Value, Value]:
    """Store a block's int8 codes, and return their scale and their int32 sum."""
    block: Callable[[], Iterable[tuple[Index, Value]]] = partial(pieces, k, task, row, start)
    if isinstance(task, RotatedMatmul):
        block = _rotated(k, task, row, start).items
    # As integers, magnitudes keep their order and a NaN is the largest, so it reaches the sum.
    magnitudes = k.variable(0, Type("int32", PIECE))
    for _, values in block():
        magnitudes.set(k.maximum(magnitudes.get(), k.bitcast(values, "int32") & 0x7FFFFFFF))
    largest = k.bitcast(k.fold_lanes(magnitudes.get(), k.maximum), "float32")
    largest = k.maximum(largest, LEAST_MAGNITUDE)
    factor, sums = LARGEST_INPUT / largest, k.variable(0, magnitudes.type)
    for at, values in block():
        steps = k.bitcast(values * factor + ROUNDER, "int32") - _ROUNDER_BITS
        sums.set(sums.get() + steps)
        k.store(codes + at, k.cast(steps, "int8"))
    return largest * (1 / LARGEST_INPUT), k.fold_lanes(sums.get(), Value.__add__)


def _rotated(k: CpuKernel, task: RotatedMatmul, row: Pointer, start: Value) -> dict[int, Value]:
    places, smoothed = range(0, task.block, PIECE), []
    for at in places:
        mask = piece_mask(k, task, start + at)
        x, mean, gain = (
            k.load(source + (start + at), PIECE, mask)
            for source in (row, k.operands["x_mean"], k.operands["x_gain"])
        )
        smoothed.append((x - mean) * gain)
    return dict(zip(places, hadamard(k, smoothed), strict=True))
