"""Running one model with several sets of configs, in turn, and timing each kernel in it."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tunecli.artifact.plan import Plan
from tunecli.compiler.planner import Planner, default_config
from tunecli.compiler.ranges import Ranges
from tunecli.configs.sized_tasks import nearest, ranges_of, sized_tasks
from tunecli.configs.traffic import Band, Sizes
from tunecli.errors import InputError
from tunecli.graph.program import Program
from tunecli.measure.timing import time_in_turn
from tunecli.measure.yardstick import Yardstick
from tunecli.ops.task import Array, Task
from tunecli.runtime.cpu import CpuExecutor
from tunecli.runtime.inputs import bind_inputs
from tunecli.runtime.model import Model
from tunecli.schedules.template import Config
from tunecli.targets.cpu.cores import allowed_cpus, threads_kept_apart
from tunecli.targets.cpu.system import set_affinity
from tunecli.targets.target import CpuTarget
from tunecli.workloads.samples.example_inputs import example_inputs

Configs: TypeAlias = Mapping[Task, Config]
"""By sized task."""
Feed: TypeAlias = Mapping[str, Array]

_NEAR = math.log(1.5)
_MOST_ROUNDS = 200
_YARDSTICK_S = 2e-3
_SHORTEST_S = 1e-9
"""A kernel that does next to nothing may read as zero on a coarse clock."""


class SizedModel:
    """A program, and the tasks that stand for its own in tuning."""

    def __init__(self, program: Program, target: CpuTarget, bands: Sequence[Band]) -> None:
        self.program, self.target, self.bands = program, target, bands
        self.sized = {task: list(sized_tasks(task, bands)) for task in program.tasks()}
        self.parents = {sized: task for task in self.sized for sized in self.sized[task]}
        self.defaults = {
            sized: default_config(task, target) for sized, task in self.parents.items()
        }

    def staged(self, configs: Configs) -> dict[Task, Config | Ranges]:
        """Just as `compile` will have them."""
        return {
            task: ranges_of(
                task, {one: configs[one] for one in sized}, self.defaults[sized[0]], self.target
            )
            for task, sized in self.sized.items()
        }


class ModelTimer:
    """Every set runs on one pool, one arena and the same inputs.

    A sample is the time of each step of each of the traffic's calls, scaled by that call's share.
    So its sum is the mean latency.
    """

    def __init__(
        self, model: SizedModel, planner: Planner, seed: int, feeds: Sequence[Feed]
    ) -> None:
        self._sized, self._planner = model, planner
        self._artifact = planner.artifact(())
        target, rng = model.target, np.random.default_rng(seed)
        self._executor = CpuExecutor(self._artifact, target.threads)
        self.calls: list[tuple[Sizes, float]] = []
        self._inputs: list[Feed] = []
        for band in model.bands:
            for wanted in band.calls:
                sizes, inputs = _inputs_near(self._artifact.plan, wanted, feeds, rng)
                self.calls.append((sizes, band.share / len(band.calls)))
                self._inputs.append(inputs)
        # A small model runs from the caches, so each set of kernels must first take them over.
        self._warm_up = self._artifact.weights.size < 2 * target.l3_bytes
        self._yardstick = Yardstick(target)
        _start_apart(self._yardstick.sample, target.threads)
        untuned = self._model(model.defaults)
        steps = _start_apart(partial(untuned.profile, self._inputs[-1]), target.threads)
        costs_s = [self._time(untuned, inputs).sum() + _YARDSTICK_S for inputs in self._inputs]
        self._largest_share = float(costs_s[-1] / sum(costs_s))
        self._columns: dict[Task, list[int]] = defaultdict(list)
        self.shares = np.repeat([share for _, share in self.calls], len(steps))
        places = [place for place, step in enumerate(steps) if step.task is not None]
        for place, kernel in zip(places, model.program.kernels(), strict=True):
            if kernel.task not in model.sized or not steps[place].runs:
                continue
            for call, (sizes, _) in enumerate(self.calls):
                sized = nearest(model.sized[kernel.task], sizes)
                self._columns[sized].append(call * len(steps) + place)

    def close(self) -> None:
        self._executor.close()
        self._yardstick.close()

    def outputs(self, configs: Configs) -> list[Any]:
        model = self._model(configs)
        return [output for inputs in self._inputs for output in model.run(None, inputs)]

    def measure(self, config_sets: Sequence[Configs], deadline: float) -> tuple[Array, Array]:
        """Seconds by set, round and step, and the yardstick's by round and step."""
        models = [self._model(configs) for configs in config_sets]
        rounds, times_s, yardstick_s = _MOST_ROUNDS, list[Array](), []
        duration_s = (deadline - time.perf_counter()) * self._largest_share
        # One call at a time, so that rivals run close together. The largest sets the rounds.
        for inputs in reversed(self._inputs):
            samplers: list[Callable[[], Array]] = [
                partial(self._time, one, inputs) for one in models
            ]
            *call_s, beside_s = time_in_turn(
                [*samplers, self._yardstick.sample], duration_s, most_rounds=rounds
            )
            rounds, duration_s = len(beside_s), math.inf
            times_s.insert(0, np.maximum(call_s, _SHORTEST_S))
            yardstick_s.append(np.maximum(beside_s, _SHORTEST_S))
        return np.concatenate(times_s, axis=2) * self.shares, np.mean(yardstick_s, axis=0)

    def runs(self, sized: Task) -> bool:
        return sized in self._columns

    def task_times(self, times_s: Array, sized: Task) -> Array:
        """The mean time of one task's steps, in place of the last axis."""
        columns = self._columns[sized]
        return times_s[..., columns].sum(axis=-1) / self.shares[columns].sum()

    def call_times(self, times_s: Array) -> Array:
        """Each call's latency, in place of the last axis."""
        return (times_s / self.shares).reshape(*times_s.shape[:-1], len(self.calls), -1).sum(-1)

    def _time(self, model: Model, inputs: Feed) -> Array:
        if self._warm_up:
            model.run(None, inputs)
        return np.array([step.time_s for step in model.profile(inputs)])

    def _model(self, configs: Configs) -> Model:
        stages = self._planner.stages(self._sized.staged(configs))
        artifact = replace(self._artifact, plan=replace(self._artifact.plan, stages=stages))
        return Model(artifact, lambda _: self._executor.restaged(stages))


def _inputs_near(
    plan: Plan, sizes: Sizes, feeds: Sequence[Feed], rng: np.random.Generator
) -> tuple[Sizes, Feed]:
    """A sample of about these sizes, if there is one: real data takes the real branches."""
    near = []
    for feed in feeds:
        with suppress(InputError):
            own = bind_inputs(plan, feed)
            gap = sum(abs(math.log(max(own[name], 1) / max(sizes[name], 1))) for name in sizes)
            near += [(gap, own, feed)] * (gap <= _NEAR)
    if not near:
        return sizes, example_inputs(plan, rng, sizes)
    return min(near, key=lambda one: one[0])[1:]


def _start_apart(start: Callable[[], Any], threads: int) -> Any:
    """Beside a busy process, the system would often put two of a pool's threads on one core."""
    cpus = allowed_cpus()
    with threads_kept_apart(threads):
        result = start()
    # The next pool's threads inherit this thread's cores.
    set_affinity(0, cpus)
    return result
