"""This machine's CPU as a device."""

from collections.abc import Mapping
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np

from tunecli.measure.buffers import GuardedBuffer
from tunecli.measure.device import WrongAnswerError
from tunecli.measure.open_sizes import typical_sizes
from tunecli.measure.protocol import Checker
from tunecli.ops.task import Array, Task
from tunecli.schedules.backend import Binary
from tunecli.sizes import substitute
from tunecli.targets.cpu.cache_code import FLUSH, REWRITE, SWEEP, cache_modules
from tunecli.targets.cpu.compile import compile_object
from tunecli.targets.cpu.cores import threads_kept_apart
from tunecli.targets.cpu.host import host_target
from tunecli.targets.cpu.loader import LoadedCode
from tunecli.targets.cpu.pool import Pool, StepTable, pool_object
from tunecli.targets.memory import aligned_zeros
from tunecli.targets.target import CpuTarget

KernelCall: TypeAlias = tuple[int, list[int]]
Residence: TypeAlias = Literal["as_left", "last_level", "memory"]

_SAMPLE_S = 4e-4
_MOST_REPEATS = 200
_SHORTEST_S = 1e-9


def open_cpu(target: CpuTarget, index: int, emulate: bool) -> "CpuDevice":
    return CpuDevice(target)


def weights_residence(task: Task, weight_bytes: int, target: CpuTarget) -> Residence:
    """Where a kernel finds its constants, when the whole model has run since it last did."""
    own_bytes = sum(operand.nbytes for operand in task.inputs if operand.constant)
    # A lone operator is met just as a timing loop leaves it. Activations need room too, so weights
    # count as fitting a cache only if they fill no more than half.
    if weight_bytes <= max(own_bytes, target.l2_bytes * target.threads // 2):
        return "as_left"
    return "last_level" if weight_bytes <= target.l3_bytes // 2 else "memory"


class CpuDevice:
    checker: Checker = "native"

    def __init__(self, target: CpuTarget) -> None:
        self._target = target
        host = host_target(target.threads)
        self._pool = Pool(pool_object(host), target.threads)
        self._cache = LoadedCode(
            [compile_object(host, *cache_modules(host))], [FLUSH, SWEEP, REWRITE]
        )
        # This proves that generated code can run here at all, before any trial is blamed.
        probe = GuardedBuffer((1,), "uint8", writable=True)
        with threads_kept_apart(target.threads):
            self._pool.run(StepTable([(self._cache[FLUSH], [probe.address, probe.nbytes, 0])]))

    def bind(
        self, binary: Binary, task: Task, buffers: Mapping[str, GuardedBuffer], weight_bytes: int
    ) -> "_Kernel":
        operands = [buffers[operand.name] for operand in task.inputs + task.outputs]
        residence = weights_residence(task.typical, weight_bytes, self._target)
        before = self._steps_before(task, buffers, residence)
        return _Kernel(self._pool, binary, operands, typical_sizes(task), before)

    def note_pass(self, task: Task, binary: Binary) -> None:
        """A CPU's kernels are not checked on first use."""

    def _steps_before(
        self, task: Task, buffers: Mapping[str, GuardedBuffer], residence: Residence
    ) -> list[KernelCall]:
        """Untimed steps that do to the caches what the rest of the model would."""

        def steps(symbol: str, constant: bool) -> list[KernelCall]:
            # The first input goes last: it is the one that the previous kernel wrote.
            chosen = [buffers[one.name] for one in task.inputs[::-1] if one.constant == constant]
            return [(self._cache[symbol], [one.address, one.nbytes, 0]) for one in chosen]

        if residence == "as_left":
            return []
        if residence == "memory":
            return steps(FLUSH, constant=True) + steps(REWRITE, constant=False)
        sweep = self._cache[SWEEP], [self._ballast.ctypes.data, self._ballast.size, 0]
        return [sweep, *steps(REWRITE, constant=False)]

    @cached_property
    def _ballast(self) -> Array:
        ballast = aligned_zeros(2 * self._target.l2_bytes)
        # Pages that were never written are all one page of zeros.
        ballast.fill(1)
        return ballast


class _Kernel:
    def __init__(
        self,
        pool: Pool,
        binary: Binary,
        operands: list[GuardedBuffer],
        sizes: Mapping[str, int],
        before: list[KernelCall],
    ) -> None:
        symbol, scratch_bytes = binary.launch
        self._pool, self._operands = pool, operands
        self._library = LoadedCode([binary.code], [symbol])
        self._scratch = GuardedBuffer((substitute(scratch_bytes, sizes),), "uint8", writable=True)
        self._sizes = np.array(list(sizes.values()), np.int64)
        addresses = [buffer.address for buffer in (*operands, self._scratch)]
        step = self._library[symbol], [*addresses, self._sizes.ctypes.data]
        self._alone, self._in_model = StepTable([step]), StepTable([*before, step])
        self._repeat_s = _SAMPLE_S

    def run(self) -> bool:
        self._scratch.poison()
        self._repeat_s = float(self._pool.time(self._alone).sum())
        if damage := self._scratch.damage("its scratch"):
            raise WrongAnswerError(damage)
        return True

    def sample(self) -> float:
        repeats = min(int(_SAMPLE_S / max(self._repeat_s, _SHORTEST_S)) + 1, _MOST_REPEATS)
        # Without cache steps, a first call wakes the threads and displaces the last kernel's
        # data. That is nothing beside a long kernel's time.
        warm_up = int(self._in_model.count == 1 and self._repeat_s < 100 * _SAMPLE_S)
        times = self._pool.time(self._in_model, warm_up + repeats)[warm_up:]
        self._repeat_s = float(times[-1].sum())
        calls = np.sort(times[:, -1])
        return max(round(float(calls[(repeats - 1) // 2]), 9), _SHORTEST_S)

    def close(self) -> None:
        self._library.close()
