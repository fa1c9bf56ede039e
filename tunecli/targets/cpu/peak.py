"""The measured peak of a CPU: nothing but multiply-adds, on every thread."""

import numpy as np

from tunecli.ops.task import Operand
from tunecli.targets.cpu.compile import compile_object
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.cpu.loader import LoadedCode
from tunecli.targets.cpu.pool import Pool, StepTable, pool_object
from tunecli.targets.target import CpuTarget

_ITEMS_PER_THREAD = 16
_STEPS = 4096
_REPEATS = 40


def measure_peak_flops(target: CpuTarget) -> float:
    """Float32 FLOP/s, the best of a few runs of about a millisecond. The target must run here."""
    lanes, chains = target.lanes, target.registers * 3 // 4
    items = _ITEMS_PER_THREAD * target.threads
    data = np.zeros((items, chains, lanes), np.float32)
    k = CpuKernel([Operand("data", data.shape, "float32")], target)
    with k.parallel(items) as item:
        rows = [k.operands["data"] + (item * chains + chain) * lanes for chain in range(chains)]
        sums = [k.variable(k.load(row, lanes)) for row in rows]
        factor = k.load(rows[0], lanes)
        with k.loop(_STEPS):
            for total in sums:
                total.set(k.fma(total.get(), factor, factor))
        for row, total in zip(rows, sums, strict=True):
            k.store(row, total.get())
    library = LoadedCode([compile_object(target, k.module_text("peak"))], ["peak"])
    pool = Pool(pool_object(target), target.threads)
    seconds = pool.time(StepTable([(library["peak"], [data.ctypes.data, 0])]), _REPEATS)
    pool.close()
    return 2 * data.size * _STEPS / float(seconds.min())
