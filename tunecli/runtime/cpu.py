"""Runs a compiled model's kernels on this CPU."""

import copy
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tunecli.artifact.bytecode import assemble
from tunecli.artifact.plan import Artifact, NativeStage, Plan
from tunecli.errors import ModelError, TargetError
from tunecli.ops.task import Array, Shape
from tunecli.runtime.arrays import read_array
from tunecli.runtime.cache import KeptCache
from tunecli.runtime.contexts import Contexts, CpuContext
from tunecli.runtime.frame import Frame, LoadedPlan, Profile
from tunecli.targets.cpu.cores import memory_bytes, usable_cores
from tunecli.targets.cpu.host import why_not_runnable
from tunecli.targets.cpu.interpreter_code import INTERPRET, RELEASE, runtime_object
from tunecli.targets.cpu.loader import LoadedCode
from tunecli.targets.cpu.pool import POOL_SYMBOLS, Pool, StepTable
from tunecli.targets.target import CpuTarget

_logger = logging.getLogger(__name__)


class CpuExecutor:
    def __init__(self, artifact: Artifact, threads: int | None = None) -> None:
        """`threads` is at most the target's. The default is also at most the usable cores."""
        target, cores = artifact.target, usable_cores()
        assert isinstance(target, CpuTarget)
        if reason := why_not_runnable(target):
            raise TargetError(
                f"this model was compiled for another CPU ({target.architecture} {target.cpu}): "
                f"{reason}; run it on such a machine, or compile it again on this one"
            )
        self.threads = min(target.threads, threads or cores)
        if threads is None and self.threads < target.threads:
            _logger.warning(
                "the model was compiled for %d threads and runs on %d, since this process has no "
                "more cores; compile it with --threads %d for the best speed",
                *(target.threads, self.threads, self.threads),
            )
        symbols = [kernel.symbol for kernel in artifact.plan.kernels]
        objects = [runtime_object(target, artifact.runtime), *artifact.code]
        try:
            self._code = LoadedCode(objects, [*POOL_SYMBOLS, INTERPRET, RELEASE, *symbols])
        except RuntimeError as error:
            raise ModelError(
                f"the model's code cannot be loaded ({error}); compile it again on this machine"
            ) from error
        self._artifact = artifact
        self._loaded = self._load(artifact.plan)
        arenas = self._loaded.bytecode.arenas
        self._contexts = Contexts(self._code, arenas, self.threads, max(cores, self.threads))

    def restaged(self, stages: tuple[NativeStage, ...]) -> "CpuExecutor":
        """An executor of other calls, which shares this one's code, memory and threads."""
        other = copy.copy(self)
        other._loaded = self._load(replace(self._artifact.plan, stages=stages))
        return other

    def call(self, inputs: tuple[Any, ...], given: Mapping[str, Any] | None) -> list[Any] | None:
        """All outputs of a plan without fallbacks, or None if the inputs fail any check."""
        try:
            context = self._contexts.take()
            return self._frame(context).call(context.pool, inputs, given)
        finally:
            self._contexts.give()

    def profile_call(self, inputs: tuple[Any, ...]) -> Profile | None:
        try:
            context = self._contexts.take()
            context.pool.run(StepTable([]))  # The first kernel is not charged for waking threads.
            return self._frame(context).profile_call(context.pool, inputs)
        finally:
            self._contexts.give()

    @contextmanager
    def context(self) -> Iterator["_Run"]:
        try:
            context = self._contexts.take()
            yield _Run(self._frame(context), context.pool)
        finally:
            self._contexts.give()

    def close(self) -> None:
        """The code is unloaded when the executor is dropped, since a caller may still hold it."""
        self._contexts.close()
        if self._loaded.cache:
            self._loaded.cache.close()

    def _frame(self, context: CpuContext) -> Frame:
        frame: Frame | None = context.frames.get(self._loaded)
        if frame is None:
            frame = context.frames[self._loaded] = Frame(self._loaded, context.arenas)
        return frame

    def _load(self, plan: Plan) -> LoadedPlan:
        return LoadedPlan(
            plan,
            assemble(plan, self._artifact.sections, partial(read_array, plan)),
            self._code[INTERPRET],
            np.array([self._code[kernel.symbol] for kernel in plan.kernels], np.uint64),
            self._artifact.weights,
            memory_bytes(),
            KeptCache(plan, plan.cache, memory_bytes()) if plan.cache else None,
        )


class _Run:
    def __init__(self, frame: Frame, pool: Pool) -> None:
        self._frame, self._pool = frame, pool

    def run(self, stage: int, buffers: dict[str, Array], sizes: dict[str, int]) -> None:
        self._frame.run(self._pool, stage, buffers, sizes)

    def profile(
        self, stage: int, buffers: dict[str, Array], sizes: dict[str, int]
    ) -> list[tuple[float, int]]:
        self._pool.run(StepTable([]))  # The first kernel is not charged for waking the threads.
        return self._frame.profile(self._pool, stage, buffers, sizes)

    def empty(self, buffer: str, shape: Shape) -> Array:
        return self._frame.host_array(buffer, shape)
