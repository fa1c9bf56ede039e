"""The measured peaks of a CPU, on every thread: nothing but multiply-adds, or nothing but loads."""

from collections.abc import Callable
from contextlib import closing
from functools import partial

import numpy as np

from tunecli.ir.values import Pointer
from tunecli.ops.task import Operand
from tunecli.targets.cpu.compile import compile_object
from tunecli.targets.cpu.cores import threads_kept_apart
from tunecli.targets.cpu.dots import DOTS, FMA, Dot, dots_for
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.cpu.loader import LoadedCode
from tunecli.targets.cpu.pool import Pool, StepTable, pool_object
from tunecli.targets.memory import aligned_zeros
from tunecli.targets.target import CpuTarget

_ITEMS_PER_THREAD = 16
_STEPS = 4096
_REPEATS, _READ_REPEATS = 40, 12
_STREAMS = 8
"""A core has more loads in flight when they lie far apart."""
_LARGEST_READ = 128 << 20


def measure_peaks(target: CpuTarget) -> tuple[dict[str, float], list[tuple[int, float]]]:
    """FLOP/s by format, and bytes/s by the size read: half of L2, half of L3, and far more."""
    formats = dict.fromkeys(dot.precision for dot in DOTS)
    fastest = {name: dots_for(name, target, short_weights=True)[0] for name in formats}
    sizes = target.l2_bytes * target.threads // 2, target.l3_bytes // 2, 4 * target.l3_bytes
    with closing(Pool(pool_object(target), target.threads)) as pool:
        with threads_kept_apart(target.threads):
            _read_rate(target, pool, 0)
        flops = {name: _arithmetic_rate(target, pool, dot) for name, dot in fastest.items()}
        footprints = sorted({min(size, _LARGEST_READ) for size in sizes})
        return flops, [(size, _read_rate(target, pool, size)) for size in footprints]


def measure_peak_flops(target: CpuTarget) -> float:
    """Float32 FLOP/s, the best of a few runs of about a millisecond. The target must run here."""
    with closing(Pool(pool_object(target), target.threads)) as pool:
        return _arithmetic_rate(target, pool, FMA)


def _arithmetic_rate(target: CpuTarget, pool: Pool, dot: Dot) -> float:
    lanes = target.lanes
    chains = min(target.registers * 3 // 4, target.registers - 1 - dot.spare)
    shape = _ITEMS_PER_THREAD * target.threads, chains, lanes

    def multiply(k: CpuKernel, rows: list[Pointer]) -> None:
        accumulators = [k.variable(k.load(row, lanes)) for row in rows]
        factor = k.load(rows[0], lanes)
        with k.loop(_STEPS):
            for accumulator in accumulators:
                # A product of constants would be moved out of the loop.
                accumulator.set(dot.add(k, accumulator.get(), accumulator.get(), factor))
        for row, accumulator in zip(rows, accumulators, strict=True):
            k.store(row, accumulator.get())

    seconds = _best_time(target, pool, Operand("data", shape, dot.sums), multiply, _REPEATS)
    return 2 * dot.group * _STEPS * float(np.prod(shape)) / seconds


def _read_rate(target: CpuTarget, pool: Pool, size: int) -> float:
    lanes, items = target.lanes, target.threads
    vectors = max(size // (4 * lanes * items * _STREAMS), 1)
    data = Operand("data", (items, _STREAMS, vectors * lanes), "int32")
    read = partial(_read, lanes=lanes, vectors=vectors)
    return data.nbytes / _best_time(target, pool, data, read, _READ_REPEATS)


def _read(k: CpuKernel, rows: list[Pointer], lanes: int, vectors: int) -> None:
    totals = [k.variable(k.load(row, lanes)) for row in rows]
    with k.loop(vectors) as vector:
        for row, total in zip(rows, totals, strict=True):
            total.set(total.get() ^ k.load(row + vector * lanes, lanes))
    for row, total in zip(rows, totals, strict=True):
        k.store(row, total.get())


def _best_time(
    target: CpuTarget,
    pool: Pool,
    data: Operand,
    emit: Callable[[CpuKernel, list[Pointer]], None],
    repeats: int,
) -> float:
    """`emit` is given the rows of one item of the data, which is zeros."""
    items, rows, width = data.shape
    k = CpuKernel([data], target)
    with k.parallel(items) as item:
        emit(k, [k.operands[data.name] + (item * rows + row) * width for row in range(rows)])
    array = aligned_zeros(data.nbytes)
    # Pages that were never written are all one page of zeros.
    array.fill(0)
    with closing(LoadedCode([compile_object(target, k.module_text("peak"))], ["peak"])) as code:
        return float(pool.time(StepTable([(code["peak"], [array.ctypes.data, 0])]), repeats).min())
