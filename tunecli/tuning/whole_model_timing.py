"""Tuning's last stage: each task's finalists compete inside the whole model.

There a kernel meets the caches and the threads as its neighbours left them. The nth set of configs
holds each task's nth finalist, so one run of the model times one finalist of every task.
"""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tunecli.comparison.example_inputs import example_inputs
from tunecli.comparison.outputs import agreement, is_floating
from tunecli.compiler.planner import Planner, default_config
from tunecli.graph.program import KernelStep, Program
from tunecli.measure.timing import time_in_turn
from tunecli.ops.task import Array, Task
from tunecli.records.noise import pick_winner
from tunecli.runtime.cpu import CpuExecutor
from tunecli.runtime.model import Model
from tunecli.schedules.template import Config
from tunecli.targets.target import CpuTarget

Configs: TypeAlias = Mapping[Task, Config]

_BUILDING_SHARE = 0.55
_FINALISTS_SHARE = 0.65
"""Of the time that building leaves. The rest goes to timing the whole model."""
_BUILT_AT_ONCE = 6
"""Kernels that compile side by side, and by which building may overrun its time."""
_SPARE_WEIGHT_BYTES = 384 << 20
_MOST_ROUNDS = 200


@dataclass(frozen=True)
class ConfigTimes:
    config: Config
    time_s: float
    """The median time of one of the task's calls."""
    samples: tuple[float, ...]
    """One a round, so that a task's samples at equal positions were timed next to each other."""


@dataclass(frozen=True)
class ModelResult:
    entries: dict[str, tuple[ConfigTimes, ...]]
    """By task name, the incumbent first. Finalists that time or memory left out are absent."""
    winners: dict[str, Config]
    default_times_s: tuple[float, ...]
    tuned_times_s: tuple[float, ...]
    """The whole model's, one a round."""
    difference: float
    """The largest gap between tuned and default float outputs, over that output's largest value."""
    agree: bool

    @property
    def default_s(self) -> float:
        return float(np.median(self.default_times_s))

    @property
    def tuned_s(self) -> float:
        return float(np.median(self.tuned_times_s))

    @property
    def rounds(self) -> int:
        return len(self.tuned_times_s)


def time_finalists(
    program: Program,
    target: CpuTarget,
    finalists: Mapping[Task, Sequence[Config]],
    seconds: float,
    seed: int = 0,
) -> ModelResult:
    """Each task's first finalist is its incumbent, which stays unless beaten by more than noise.

    However few the seconds, the default and the tuned model are built and run a few times.
    """
    start = time.perf_counter()
    defaults, incumbents = {}, {}
    with Planner(program, target) as planner:
        for task in program.tasks():
            defaults[task] = default_config(task, target)
            incumbents[task] = next(iter(finalists.get(task, ())), defaults[task])
            planner.kernel(task, incumbents[task])
            planner.kernel(task, defaults[task])
        planner.stages(incumbents)
        planner.stages(defaults)
        building_end = start + _BUILDING_SHARE * seconds
        built = _build_finalists(program, planner, finalists, incumbents, defaults, building_end)
        timer = _ModelTimer(planner, target, seed)
    with timer:
        depth = max(map(len, built.values()), default=1)
        config_sets = [
            {task: configs[rank if rank < len(configs) else 0] for task, configs in built.items()}
            for rank in range(depth)
        ]
        now = time.perf_counter()
        finalists_end = now + (start + seconds - now) * _FINALISTS_SHARE if depth > 1 else now
        times = timer.measure(config_sets, finalists_end)
        entries = {task: _entries(program, task, configs, times) for task, configs in built.items()}
        winners = {
            task: entered[pick_winner([one.samples for one in entered])].config
            for task, entered in entries.items()
        }

        # A kernel may win by leaving its neighbour worse off, which only the whole model shows.
        final = [defaults, winners, *([incumbents] if winners != incumbents else [])]
        totals = timer.measure(final, start + seconds).sum(axis=2).T.tolist()
        tuned = pick_winner(totals)
        untuned = timer.outputs(defaults)
        pairs = [
            pair for one in final[1:] for pair in zip(timer.outputs(one), untuned, strict=True)
        ]
        # Integer outputs are left out: rounding may rightly move an arg-max between near ties.
        gaps = [agreement(got, expected) for got, expected in pairs if is_floating(expected)]
    return ModelResult(
        entries={task.name: entered for task, entered in entries.items()},
        winners={task.name: config for task, config in final[tuned].items()},
        default_times_s=tuple(totals[0]),
        tuned_times_s=tuple(totals[tuned]),
        difference=max((gap.relative_error for gap in gaps), default=0.0),
        agree=all(gap.matches for gap in gaps),
    )


def _build_finalists(
    program: Program,
    planner: Planner,
    finalists: Mapping[Task, Sequence[Config]],
    incumbents: Configs,
    defaults: Configs,
    deadline: float,
) -> dict[Task, list[Config]]:
    """Each task's configs: runners-up before thirds, heavy tasks first, while there is room."""
    steps = defaultdict(list)
    for step in program.steps:
        if isinstance(step, KernelStep):
            steps[step.task].append(step)
    built = {task: [config] for task, config in incumbents.items()}
    waiting = [
        (rank, -task.flops * len(steps[task]), task, config)
        for task in built
        for rank, config in enumerate(finalists.get(task, ()))
    ]
    most_bytes = planner.weight_bytes + _SPARE_WEIGHT_BYTES
    entered = 0
    for _, _, task, config in sorted(waiting, key=lambda item: item[:2]):
        if config in built[task] or config == defaults[task]:
            continue
        if entered % _BUILT_AT_ONCE == 0:
            planner.code()
        if time.perf_counter() > deadline or planner.weight_bytes > most_bytes:
            break
        for step in steps[task]:
            planner.call(step, config)
        built[task].append(config)
        entered += 1
    for task, configs in built.items():
        if defaults[task] not in configs:
            configs.append(defaults[task])
    return built


def _entries(
    program: Program, task: Task, configs: Sequence[Config], times: Array
) -> tuple[ConfigTimes, ...]:
    calls = [isinstance(step, KernelStep) and step.task == task for step in program.steps]
    samples = times[:, :, calls].mean(axis=2).T
    return tuple(
        ConfigTimes(config, float(np.median(times)), tuple(times.tolist()))
        for config, times in zip(configs, samples, strict=False)
    )


class _ModelTimer:
    """Runs any set of the built kernels, on one pool, one arena and the same inputs."""

    def __init__(self, planner: Planner, target: CpuTarget, seed: int) -> None:
        self._planner = planner
        self._artifact = planner.artifact(())
        self._executor = CpuExecutor(self._artifact, target.threads)
        self._started = False
        self._inputs = example_inputs(self._artifact.plan, np.random.default_rng(seed))
        # A small model runs from the caches, so each set of kernels must first take them over.
        self._warm_up = self._artifact.weights.size < 2 * target.l3_bytes

    def __enter__(self) -> "_ModelTimer":
        return self

    def __exit__(self, *error: object) -> None:
        self._executor.close()

    def outputs(self, configs: Configs) -> list[Any]:
        return self._model(configs).run(None, self._inputs)

    def measure(self, config_sets: Sequence[Configs], deadline: float) -> Array:
        """Seconds by round, set of configs and step."""
        models = [self._model(configs) for configs in config_sets]
        if not self._started:  # A first run touches the arena's pages and starts the threads.
            models[0].run(None, self._inputs)
            self._started = True
        samplers = [partial(self._time, model) for model in models]
        times = time_in_turn(samplers, deadline - time.perf_counter(), most_rounds=_MOST_ROUNDS)
        # A kernel that does next to nothing may read as zero on a coarse clock.
        return np.maximum(times, 1e-9).swapaxes(0, 1)

    def _time(self, model: Model) -> list[float]:
        if self._warm_up:
            model.run(None, self._inputs)
        return [step.time_s for step in model.profile(self._inputs)]

    def _model(self, configs: Configs) -> Model:
        stages = self._planner.stages(configs)
        artifact = replace(self._artifact, plan=replace(self._artifact.plan, stages=stages))
        return Model(artifact, lambda _: self._executor.restaged(stages))
