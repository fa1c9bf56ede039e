"""Running one model with several sets of configs, in turn, and timing each kernel in it."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tunecli.comparison.example_inputs import example_inputs
from tunecli.compiler.planner import Planner
from tunecli.measure.timing import time_in_turn
from tunecli.measure.yardstick import Yardstick
from tunecli.ops.task import Array, Task
from tunecli.runtime.cpu import CpuExecutor
from tunecli.runtime.model import Model
from tunecli.schedules.template import Config
from tunecli.targets.cpu.cores import allowed_cpus, threads_kept_apart
from tunecli.targets.target import CpuTarget

Configs: TypeAlias = Mapping[Task, Config]

_MOST_ROUNDS = 200
_SHORTEST_S = 1e-9
"""A kernel that does next to nothing may read as zero on a coarse clock."""


class ModelTimer:
    """Every set runs on one pool, one arena and the same inputs."""

    def __init__(self, planner: Planner, first: Configs, target: CpuTarget, seed: int) -> None:
        self._planner = planner
        self._artifact = planner.artifact(())
        self._executor = CpuExecutor(self._artifact, target.threads)
        self._inputs = example_inputs(self._artifact.plan, np.random.default_rng(seed))
        # A small model runs from the caches, so each set of kernels must first take them over.
        self._warm_up = self._artifact.weights.size < 2 * target.l3_bytes
        self._yardstick = Yardstick(target)
        _start_apart(self._yardstick.sample, target.threads)
        steps = _start_apart(partial(self._model(first).profile, self._inputs), target.threads)
        self._names = [step.task for step in steps]

    def close(self) -> None:
        self._executor.close()
        self._yardstick.close()

    def outputs(self, configs: Configs) -> list[Any]:
        return self._model(configs).run(None, self._inputs)

    def measure(self, config_sets: Sequence[Configs], deadline: float) -> tuple[Array, Array]:
        """Seconds by set, round and step, and the yardstick's by round and step."""
        samplers: list[Callable[[], Array]] = [
            partial(self._time, self._model(configs)) for configs in config_sets
        ]
        *times_s, yardstick_s = time_in_turn(
            [*samplers, self._yardstick.sample],
            deadline - time.perf_counter(),
            most_rounds=_MOST_ROUNDS,
        )
        return np.maximum(times_s, _SHORTEST_S), np.maximum(yardstick_s, _SHORTEST_S)

    def task_times(self, times_s: Array, task: Task) -> Array:
        """The mean of one task's steps, which are the last axis."""
        return times_s[..., [name == task.name for name in self._names]].mean(axis=-1)

    def _time(self, model: Model) -> Array:
        if self._warm_up:
            model.run(None, self._inputs)
        return np.array([step.time_s for step in model.profile(self._inputs)])

    def _model(self, configs: Configs) -> Model:
        stages = self._planner.stages(configs)
        artifact = replace(self._artifact, plan=replace(self._artifact.plan, stages=stages))
        return Model(artifact, lambda _: self._executor.restaged(stages))


def _start_apart(start: Callable[[], Any], threads: int) -> Any:
    """Beside a busy process, the system would often put two of a pool's threads on one core."""
    cpus = allowed_cpus()
    with threads_kept_apart(threads):
        result = start()
    # The next pool's threads inherit this thread's cores.
    with suppress(AttributeError):
        os.sched_setaffinity(0, cpus)
    return result
