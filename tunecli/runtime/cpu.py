"""Runs a compiled model's kernels on this CPU."""

import copy
import ctypes
import logging
from collections.abc import Mapping

from tunecli.artifact.plan import Artifact, Stage
from tunecli.errors import ModelError, TargetError
from tunecli.ops.task import Array
from tunecli.targets.cpu.cores import usable_cores
from tunecli.targets.cpu.host import why_not_runnable
from tunecli.targets.cpu.loader import LoadedCode
from tunecli.targets.cpu.pool import Pool, StepTable
from tunecli.targets.memory import aligned_zeros
from tunecli.targets.target import CpuTarget

_logger = logging.getLogger(__name__)


def address_of(array: Array) -> int:
    """`array.ctypes.data`, which alone would be a third of the cost of calling a small model."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    except (TypeError, ValueError):  # It is read-only or empty.
        return array.ctypes.data


class _BoundStage:
    """A stage's step table, in which only the host buffers' addresses change between runs."""

    def __init__(self, stage: Stage, kernels: list[int], bases: Mapping[str, int]) -> None:
        steps = []
        self._uses: dict[str, list[tuple[int, int]]] = {}
        position = 0
        for call in stage.calls:
            addresses = call.arguments
            for address in addresses:
                if address.region == "host":
                    self._uses.setdefault(address.buffer, []).append((position, address.offset))
                position += 1
            arguments = [bases.get(address.region, 0) + address.offset for address in addresses]
            steps.append((kernels[call.kernel], arguments))
        self._table = StepTable(steps)
        # Assigning through a memoryview takes half the time that NumPy needs.
        self._arguments = self._table.arguments.data

    def table(self, buffers: Mapping[str, Array]) -> StepTable:
        for name, uses in self._uses.items():
            start = address_of(buffers[name])
            for position, offset in uses:
                self._arguments[position] = start + offset
        return self._table


class CpuExecutor:
    def __init__(self, artifact: Artifact, threads: int | None = None) -> None:
        """`threads` is at most the target's. The default is also at most the usable cores."""
        target = artifact.target
        assert isinstance(target, CpuTarget)
        if reason := why_not_runnable(target):
            raise TargetError(
                f"this model was compiled for another CPU ({target.architecture} {target.cpu}): "
                f"{reason}; run it on such a machine, or compile it again on this one"
            )
        self.threads = min(target.threads, threads or usable_cores())
        if threads is None and self.threads < target.threads:
            _logger.warning(
                "the model was compiled for %d threads and runs on %d, since this process has no "
                "more cores; compile it with --threads %d for the best speed",
                *(target.threads, self.threads, self.threads),
            )
        symbols = [kernel.symbol for kernel in artifact.plan.kernels]
        try:
            self._pool = Pool(artifact.runtime, self.threads)
            self._library = LoadedCode(artifact.code, symbols) if symbols else None
        except RuntimeError as error:
            raise ModelError(
                f"the model's code cannot be loaded ({error}); compile it again on this machine"
            ) from error
        self._kernels = [self._library[symbol] for symbol in symbols] if self._library else []
        self._weights = artifact.weights
        self._arena = aligned_zeros(artifact.plan.arena_bytes)
        self._bind(artifact.plan.stages)

    def restaged(self, stages: tuple[Stage, ...]) -> "CpuExecutor":
        """An executor of other calls, which shares this one's code, memory and threads."""
        other = copy.copy(self)
        other._bind(stages)
        return other

    def run(self, stage: int, buffers: Mapping[str, Array]) -> None:
        self._pool.run(self._stages[stage].table(buffers))

    def profile(self, stage: int, buffers: Mapping[str, Array]) -> list[float]:
        return self._pool.time(self._stages[stage].table(buffers))[0].tolist()

    def close(self) -> None:
        self._pool.close()
        if self._library is not None:
            self._library.close()

    def _bind(self, stages: tuple[Stage, ...]) -> None:
        bases = {"weights": self._weights.ctypes.data, "arena": self._arena.ctypes.data}
        self._stages = [_BoundStage(stage, self._kernels, bases) for stage in stages]
