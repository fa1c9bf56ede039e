"""A fixed piece of work, whose time shows how fast the machine is at that moment.

Logs of different releases are compared by it, so it uses no template and must never change.
"""

import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from tunecli.ops.task import Array, Operand
from tunecli.targets.cpu.compile import compile_object
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.cpu.loader import LoadedCode
from tunecli.targets.cpu.pool import Pool, StepTable, pool_object
from tunecli.targets.memory import aligned_zeros
from tunecli.targets.target import CpuTarget

_ROWS, _VECTORS, _DEPTH = 4, 2, 1024
_TILES_A_THREAD = 32
_STEPS = 8
_SPIN_S = 1e-3
"""By then the pool's threads have gone to sleep, and leave the cores to what is timed next."""


class Yardstick:
    """Like a model, it is a row of small matrix products on every thread, with barriers between."""

    def __init__(self, target: CpuTarget) -> None:
        lanes, tiles = target.lanes, _TILES_A_THREAD * target.threads
        width = _VECTORS * lanes
        shapes = {"x": (_DEPTH, _ROWS), "weight": (_DEPTH, width), "y": (tiles, _ROWS, width)}
        operands = [Operand(name, shape, "float32") for name, shape in shapes.items()]
        k = CpuKernel(operands, target)
        x, weight, y = (k.operands[name] for name in shapes)
        with k.parallel(tiles) as tile:
            places = [y + (tile * _ROWS * width + at) for at in range(0, _ROWS * width, lanes)]
            sums = [k.variable(k.load(place, lanes)) for place in places]
            with k.loop(_DEPTH) as step:
                for at, total in enumerate(sums):
                    row, vector = divmod(at, _VECTORS)
                    weights = k.load(weight + (step * width + vector * lanes), lanes)
                    total.set(k.fma(k.load(x + (step * _ROWS + row)), weights, total.get()))
            for place, total in zip(places, sums, strict=True):
                k.store(place, total.get())
        self._code = LoadedCode([compile_object(target, k.module_text("yardstick"))], ["yardstick"])
        self._arrays = [aligned_zeros(operand.nbytes) for operand in operands]
        for array in self._arrays:
            # Pages that were never written are all one page of zeros.
            array.view(np.float32).fill(1)
        addresses = [array.ctypes.data for array in self._arrays]
        self._steps = StepTable([(self._code["yardstick"], [*addresses, 0])] * _STEPS)
        self._pool = Pool(pool_object(target), target.threads)

    def sample(self) -> Array:
        """Each step's seconds, after an untimed pass that wakes the threads."""
        times_s = self._pool.time(self._steps, 2)[1]
        time.sleep(_SPIN_S)
        return times_s

    def close(self) -> None:
        self._pool.close()
        self._code.close()


def waited_s() -> float:
    """How long this process's threads have been ready to run without a core. Only Linux says."""
    nanoseconds = 0
    for statistics in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):
            nanoseconds += int(statistics.read_text().split()[1])
    return nanoseconds * 1e-9
