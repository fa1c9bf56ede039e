"""One model with several sets of configs, on any target, and the calls at which it is timed."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tunecli.artifact.plan import NativeStage, Plan
from tunecli.comparison.latency import Feed, Turn, step_times, time_turns
from tunecli.compiler.planner import Planner, default_config
from tunecli.compiler.ranges import Ranges
from tunecli.configs.sized_tasks import nearest, ranges_of, sized_tasks
from tunecli.configs.traffic import Band, Sizes
from tunecli.errors import InputError
from tunecli.graph.program import Program
from tunecli.measure.yardstick import Yardstick
from tunecli.ops.task import Array, Task
from tunecli.runtime.executor import Executor
from tunecli.runtime.inputs import bind_inputs
from tunecli.runtime.model import Model, open_device
from tunecli.schedules.template import Config
from tunecli.targets.cpu.cores import allowed_cpus, threads_kept_apart
from tunecli.targets.cpu.system import set_affinity
from tunecli.targets.target import CpuTarget, Target
from tunecli.workloads.samples.example_inputs import example_inputs

Configs: TypeAlias = Mapping[Task, Config]
"""By sized task."""

_NEAR = math.log(1.5)
_MOST_ROUNDS = 200
_YARDSTICK_S = 2e-3


class SizedModel:
    """A program, and the tasks that stand for its own in tuning."""

    def __init__(self, program: Program, target: Target, bands: Sequence[Band]) -> None:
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
                task, {band: configs[band] for band in sized}, self.defaults[sized[0]], self.target
            )
            for task, sized in self.sized.items()
        }


class ModelVariants:
    """Every set of configs runs on one executor, with one arena and the same inputs.

    A sample is the time of each step of each of the traffic's calls, scaled by that call's share.
    So its sum is the mean latency.
    """

    def __init__(
        self, model: SizedModel, planner: Planner, seed: int, feeds: Sequence[Feed]
    ) -> None:
        self.sized, self._planner = model, planner
        self._artifact = planner.artifact(())
        target, rng = model.target, np.random.default_rng(seed)
        self._executor = open_device(self._artifact, target.host_threads)
        self.calls: list[tuple[Sizes, float]] = []
        self.feeds: list[Feed] = []
        for band in model.bands:
            for wanted in band.calls:
                sizes, feed = _inputs_near(self._artifact.plan, wanted, feeds, rng)
                self.calls.append((sizes, band.share / len(band.calls)))
                self.feeds.append(feed)
        # A small model runs from the caches, so each set of kernels must first take them over.
        self._cold_s = math.inf if self._artifact.weights.size < 2 * target.last_cache_bytes else 0
        untuned = self.model(model.defaults)
        steps = _start_apart(partial(untuned.profile, self.feeds[-1]), target.host_threads)
        costs_s = [step_times(untuned, feed).sum() + _YARDSTICK_S for feed in self.feeds]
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

    def model(self, configs: Configs) -> Model:
        """It lasts as long as this object, and must not be closed."""
        stages = self._stages(configs)
        artifact = replace(self._artifact, plan=replace(self._artifact.plan, stages=stages))
        return Model(artifact, lambda _: self._executor.restaged(stages))

    def executor(self, configs: Configs) -> Executor:
        """As for `model`."""
        return self._executor.restaged(self._stages(configs))

    def outputs(self, configs: Configs) -> list[Any]:
        model = self.model(configs)
        return [output for feed in self.feeds for output in model.run(None, feed)]

    def measure(
        self, config_sets: Sequence[Configs], deadline: float
    ) -> tuple[Array, Array | None]:
        """Seconds by set, round and step. On a CPU, also the yardstick's by round and step."""
        models = [self.model(configs) for configs in config_sets]
        with ExitStack() as stack:
            beside, target = [], self.sized.target
            if isinstance(target, CpuTarget):
                yardstick = stack.enter_context(closing(Yardstick(target)))
                _start_apart(yardstick.sample, target.threads)
                beside.append(Turn(yardstick.sample))
            rounds, by_call = _MOST_ROUNDS, list[list[Array]]()
            seconds = (deadline - time.perf_counter()) * self._largest_share
            # One call at a time, so that rivals run close together. The largest sets the rounds.
            for feed in reversed(self.feeds):
                turns = [
                    Turn(partial(step_times, model, feed), cold_s=self._cold_s) for model in models
                ]
                timed = time_turns([*turns, *beside], seconds, most_rounds=rounds)
                rounds, seconds = len(timed[0].rounds), math.inf
                by_call.insert(0, [latency.by_round for latency in timed])
        times_s = np.concatenate([call[: len(models)] for call in by_call], axis=2) * self.shares
        return times_s, np.mean([call[-1] for call in by_call], axis=0) if beside else None

    def runs(self, sized: Task) -> bool:
        return sized in self._columns

    def task_times(self, times_s: Array, sized: Task) -> Array:
        """The mean time of one task's steps, in place of the last axis."""
        columns = self._columns[sized]
        return times_s[..., columns].sum(axis=-1) / self.shares[columns].sum()

    def call_times(self, times_s: Array) -> Array:
        """Each call's latency, in place of the last axis."""
        return (times_s / self.shares).reshape(*times_s.shape[:-1], len(self.calls), -1).sum(-1)

    def _stages(self, configs: Configs) -> tuple[NativeStage, ...]:
        return self._planner.stages(self.sized.staged(configs))


def _inputs_near(
    plan: Plan, sizes: Sizes, feeds: Sequence[Feed], rng: np.random.Generator
) -> tuple[Sizes, Feed]:
    """A sample of about these sizes, if there is one: real data takes the real branches."""
    near = []
    for feed in feeds:
        with suppress(InputError):
            own = bind_inputs(plan, feed)
            gap = sum(abs(math.log(max(own[name], 1) / max(sizes[name], 1))) for name in sizes)
            if gap <= _NEAR:
                near.append((gap, own, feed))
    if not near:
        return sizes, example_inputs(plan, rng, sizes)
    return min(near, key=lambda found: found[0])[1:]


def _start_apart(start: Callable[[], Any], threads: int) -> Any:
    """Beside a busy process, the system would often put two of a pool's threads on one core."""
    cpus = allowed_cpus()
    with threads_kept_apart(threads):
        result = start()
    # The next pool's threads inherit this thread's cores.
    set_affinity(0, cpus)
    return result
