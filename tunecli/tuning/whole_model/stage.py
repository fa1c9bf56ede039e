"""The last stage: the finalists meet inside the whole model, in a worker that can be killed."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import mean, median

from msgspec.structs import replace

from tunecli.configs.traffic import CALLS_A_BAND, traffic_bands
from tunecli.measure.protocol import Measurer
from tunecli.ops.codec import decode_task
from tunecli.ops.task import Array, Task
from tunecli.records.run_state import RunState
from tunecli.records.task_state import TaskState
from tunecli.records.types import Failure, ModelTiming, Options, Run
from tunecli.schedules.template import Config
from tunecli.targets.target import CpuTarget
from tunecli.tuning.progress import TaskProgress
from tunecli.tuning.workload import ProgramLoader
from tunecli.workloads.samples.sources import Samples

_WORKER_START_S = 1.0
_KERNEL_BUILD_S = 0.1
_PACKED_BYTES_PER_S = 150e6
_LEAST_RUNS = 15
_CONTENDER = 1.15
"""A finalist this much slower than the winner alone will not overtake it in the model."""
_MOST_CONTENDERS = 3
_SAMPLES_FOR_CONTENDERS = 60
"""With time for fewer, it all goes to telling whether the tuned model is the faster."""
_MOST_FEEDS = 24
_PATIENCE = 20
"""How many times its expected length the stage may take in a run without a time budget."""


@dataclass(frozen=True)
class ModelStage:
    loader: ProgramLoader
    run: Run
    tasks: Sequence[TaskProgress]
    samples: Samples | None

    def least_s(self, run_state: RunState) -> float:
        """About what it takes to build the default and the tuned model, and run each a little."""
        known_s = [task.build_cost_s for task in self.tasks if task.state.trials]
        build_s = mean(known_s) if known_s else _KERNEL_BUILD_S
        kernels = 2 * len(self.run.tasks) + self.run.fixed_kernels
        return (
            _WORKER_START_S
            + self.run.load_s
            + kernels * build_s
            + 2 * self.run.weight_bytes / _PACKED_BYTES_PER_S
            + _LEAST_RUNS * self.sample_s(run_state)
        )

    def sample_s(self, run_state: RunState) -> float:
        """About what it takes to time the model once, at each of its sizes."""
        choices = [(task, run_state.task_states.tasks[task.name].choice) for task in self.run.tasks]
        calls = CALLS_A_BAND if any(task.sizes for task in self.run.tasks) else 1
        return calls * sum(task.weight * (one.best_s or 0) for task, one in choices if one)

    def measure(
        self, measurer: Measurer, run_state: RunState, wanted_s: float, deadline: float
    ) -> ModelTiming:
        started, least_s = time.monotonic(), self.least_s(run_state)
        if deadline - started < least_s:
            return ModelTiming(
                skipped=f"it needs about {math.ceil(least_s)} s, which the time budget cannot spare"
            )
        # The worker aims short of the deadline, as it cannot stop in the middle of a round.
        seconds = min(wanted_s, 0.9 * (deadline - started)) - _WORKER_START_S
        spare_s = seconds + _WORKER_START_S - least_s
        crowded = spare_s < _SAMPLES_FOR_CONTENDERS * self.sample_s(run_state)
        count, states = 1 if crowded else _MOST_CONTENDERS, run_state.task_states.tasks
        finalists = {
            decode_task(task.definition): _contenders(states[task.name])[:count]
            for task in self.run.tasks
        }
        limit = min(deadline, started + _PATIENCE * wanted_s)
        most_s = 0.8 * (limit - started) - _WORKER_START_S
        arguments = (
            self.loader,
            measurer.target,
            finalists,
            seconds,
            self.run.seed,
            self.run.options,
            self._feeds(),
            most_s,
        )
        result = measurer.call(f"{__name__}:{time_model.__name__}", arguments, limit)
        if result is None:
            result = ModelTiming(skipped="it did not finish in the time that was left")
        elif isinstance(result, Failure):
            result = ModelTiming(error=result)
        return replace(result, run_s=round(time.monotonic() - started, 4))

    def _feeds(self) -> list[dict[str, Array]]:
        """Some samples of every size."""
        feeds = [sample.feed for sample in self.samples.kept] if self.samples else []
        feeds.sort(key=lambda feed: sum(array.size for array in feed.values()))
        return feeds[:: len(feeds) // _MOST_FEEDS + 1]


def time_model(
    loader: ProgramLoader,
    target: CpuTarget,
    finalists: Mapping[Task, Sequence[Config]],
    seconds: float,
    seed: int,
    options: Options,
    feeds: Sequence[Mapping[str, Array]],
    most_s: float,
) -> ModelTiming:
    """This runs in the worker, which alone needs the compiler."""
    started = time.monotonic()
    from tunecli.tuning.whole_model.compare import time_finalists

    program = loader(target)
    bands = traffic_bands(program, options.dims, options.traffic)
    spent_s = time.monotonic() - started
    return time_finalists(
        program, target, finalists, seconds - spent_s, seed, bands, feeds, most_s - spent_s
    )


def _contenders(state: TaskState) -> Sequence[Config]:
    """The winner so far, then the close finalists that are no slower than the default."""
    choice = state.choice
    if choice is None or choice.best_s is None:
        return []
    slowest_s = min(_CONTENDER * choice.best_s, choice.default_s or math.inf)
    timed = sorted(
        (one for one in state.finalists if one.times_s), key=lambda one: median(one.times_s)
    )
    close = [one.config for one in timed if median(one.times_s) <= slowest_s]
    return [choice.config, *(one for one in close if one != choice.config)]
