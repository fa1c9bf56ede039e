"""The last stage: the finalists meet inside the whole model, in a worker that can be killed."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean, median

from msgspec.structs import replace

from tunecli.configs.traffic import CALLS_A_BAND
from tunecli.measure.protocol import Measurer
from tunecli.ops.codec import decode_task, is_retired
from tunecli.ops.task import Array
from tunecli.records.run_state import RunState
from tunecli.records.target_keys import run_target
from tunecli.records.task_state import TaskState
from tunecli.records.types import Failure, ModelTiming, Overlap, Peer, Run
from tunecli.schedules.template import Config
from tunecli.tuning.progress import TaskProgress
from tunecli.tuning.workload import ProgramLoader
from tunecli.workloads.samples.sources import Samples

_WORKER = "tunecli.tuning.whole_model.worker"
"""Only the worker imports it, and with it the compiler."""
_WORKER_START_S = 1.0
_KERNEL_BUILD_S = 0.1
_FIRST_CHECK_S = 0.2
_PACKED_BYTES_PER_S = 150e6
_LEAST_RUNS = 15
_CONTENDER = 1.15
"""A finalist this much slower than the winner alone will not overtake it in the model."""
_MOST_CONTENDERS = 3
_SAMPLES_FOR_CONTENDERS = 60
"""With time for fewer, it all goes to telling whether the tuned model is the faster."""
_PEER_TIMING_S = _OVERLAP_TIMING_S = 1.0
_PEER_SAMPLES = 20
"""What ONNX Runtime's fewest rounds may cost, in runs of a model that is a few times as fast."""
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
        kernels = 2 * len(self.run.tasks) + self.run.fixed_kernels
        return (
            _WORKER_START_S
            + self.run.load_s
            + kernels * self._kernel_s()
            + 2 * self.run.weight_bytes / _PACKED_BYTES_PER_S
            + _LEAST_RUNS * self.sample_s(run_state)
        )

    def rivals_s(self, run_state: RunState) -> float:
        """About what it takes to load and time ONNX Runtime, and a model that overlaps launches."""
        loading_s = 2 * self.run.weight_bytes / _PACKED_BYTES_PER_S
        peer_s = loading_s + max(_PEER_TIMING_S, _PEER_SAMPLES * self.sample_s(run_state))
        if not self._may_overlap:
            return peer_s
        building_s = (len(self.run.tasks) + self.run.fixed_kernels) * self._kernel_s()
        return peer_s + _WORKER_START_S + building_s + loading_s + _OVERLAP_TIMING_S

    def sample_s(self, run_state: RunState) -> float:
        """About what it takes to time the model once, at each of its sizes."""
        choices = [(task, run_state.task_states.tasks[task.name].choice) for task in self.run.tasks]
        calls = CALLS_A_BAND if any(task.sizes for task in self.run.tasks) else 1
        return calls * sum(task.weight * (own.best_s or 0) for task, own in choices if own)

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
        # The verdict comes first, and the comparison gets what that can spare.
        seconds -= min(self.rivals_s(run_state), max(seconds + _WORKER_START_S - least_s, 0.0))
        spare_s = seconds + _WORKER_START_S - least_s
        crowded = spare_s < _SAMPLES_FOR_CONTENDERS * self.sample_s(run_state)
        count, states = 1 if crowded else _MOST_CONTENDERS, run_state.task_states.tasks
        finalists = {
            decode_task(task.definition): _contenders(states[task.name])[:count]
            for task in self.run.tasks
            if not is_retired(task.definition)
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
        result = measurer.call(f"{_WORKER}:time_model", arguments, limit, keep=True)
        if result is None:
            result = ModelTiming(skipped="it did not finish in the time that was left")
        elif isinstance(result, Failure):
            result = ModelTiming(error=result)
        else:
            # In a call of its own, so that the verdict outlives a crash or a hang in ONNX Runtime.
            beside = self.run.options.workload, _PEER_TIMING_S
            peer = measurer.call(f"{_WORKER}:time_peer", beside, limit, keep=self._may_overlap)
            result = replace(result, peer=peer if isinstance(peer, Peer) else None)
            if self._may_overlap:
                overlap = measurer.call(f"{_WORKER}:time_overlap", (_OVERLAP_TIMING_S,), limit)
                if isinstance(overlap, Failure):
                    overlap = Overlap(error=overlap.message)
                result = replace(result, overlap=overlap)
        return replace(result, run_s=round(time.monotonic() - started, 4))

    @property
    def _may_overlap(self) -> bool:
        return run_target(self.run).may_overlap_launches

    def _kernel_s(self) -> float:
        """About what it takes to build one kernel, and on a GPU to check it."""
        known_s = [task.build_cost_s for task in self.tasks if task.state.trials]
        check_s = _FIRST_CHECK_S if run_target(self.run).checks_on_first_use else 0.0
        return (mean(known_s) if known_s else _KERNEL_BUILD_S) + check_s

    def _feeds(self) -> list[dict[str, Array]]:
        """Some samples of every size."""
        feeds = [sample.feed for sample in self.samples.kept] if self.samples else []
        feeds.sort(key=lambda feed: sum(array.size for array in feed.values()))
        return feeds[:: len(feeds) // _MOST_FEEDS + 1]


def _contenders(state: TaskState) -> Sequence[Config]:
    """The winner so far, then the close finalists that are no slower than the default."""
    choice = state.choice
    if choice is None or choice.best_s is None:
        return []
    slowest_s = min(_CONTENDER * choice.best_s, choice.default_s or math.inf)
    timed = sorted(
        (finalist for finalist in state.finalists if finalist.times_s),
        key=lambda finalist: median(finalist.times_s),
    )
    close = [finalist.config for finalist in timed if median(finalist.times_s) <= slowest_s]
    return [choice.config, *(config for config in close if config != choice.config)]
