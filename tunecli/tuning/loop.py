"""The trial loop: choose a task, propose, measure, record, learn."""

import math
import threading
import time
from collections.abc import Callable, Sequence

from tunecli.measure.protocol import Candidate, Measurement, Measurer
from tunecli.records.limits import Limits
from tunecli.records.types import TaskEnd, Trial
from tunecli.search.history import ConfigKey, config_key
from tunecli.search.scheduler import next_task
from tunecli.search.searcher import Searcher, batch_size, most_in_flight
from tunecli.tuning.progress import TaskProgress, work_of
from tunecli.tuning.recorder import Recorder

_LEAST_COST_S = 1e-4
_BLIND_TUNERS = ("random", "grid")
"""What these propose does not depend on any timing."""


class TrialLoop:
    def __init__(
        self,
        tasks: Sequence[TaskProgress],
        searcher: Searcher,
        measurer: Measurer,
        recorder: Recorder,
        stop: threading.Event,
    ) -> None:
        self._tasks = {progress.task: progress for progress in tasks}
        self._searcher = searcher
        self._measurer = measurer
        self._recorder = recorder
        self._stop = stop
        self._limits = Limits.of(recorder.run_state.options)
        blind = recorder.run_state.options.tuner in _BLIND_TUNERS
        self._repeatable = blind and self._limits.seconds is None
        """Whether the seed can fix every trial, so that timings must not share them out."""
        self._forecasts: dict[tuple[str, ConfigKey], float | None] = {}
        """One for each candidate in flight."""
        self._unbilled_s = 0.0
        self._billed_build_s, self._billed_run_s = measurer.build_s, measurer.run_s

    def run(self, deadline: Callable[[], float]) -> str:
        """Try configs until a limit is reached, and name it. The deadline may move."""
        while not self._stop.is_set():
            until = deadline()
            self._end_tasks()
            if not self._forecasts and not any(map(self._room, self._tasks.values())):
                return "tasks"
            if not self._forecasts and self._trials_left() <= 0:
                return "trials"
            batch = self._batch(until)
            for measurement in self._measurer.measure(batch, until):
                self._record(measurement)
            if time.monotonic() >= until:
                self._end_tasks()
                return "time"
        return "stop"

    def _trials_left(self) -> float:
        limit = math.inf if self._limits.trials is None else self._limits.trials
        return limit - self._recorder.run_state.trials - len(self._forecasts)

    def _room(self, progress: TaskProgress) -> float:
        unknown = most_in_flight(progress.state.trials) - progress.in_flight
        return max(0, min(unknown, progress.room(self._limits.patience)))

    def _batch(self, until: float) -> list[Candidate]:
        """A batch is all built before any of it is timed, so it is cut to what the time holds."""
        started = time.monotonic()
        batch: list[Candidate] = []
        free_s = until - started
        while len(batch) < self._measurer.wanted and (left := self._trials_left()) > 0:
            ready = [progress for progress in self._tasks.values() if self._room(progress)]
            if not ready or free_s <= 0 or self._stop.is_set():
                break
            progress = self._next(ready)
            cost_s = max(progress.trial_cost_s, _LEAST_COST_S)
            count = min(
                max(batch_size(progress.history), self._measurer.wanted // len(ready)),
                # The last trials of a budget are shared out, not given to one task in a lump.
                max(2, left / len(ready)),
                left,
                self._room(progress),
                1 + free_s / cost_s,
            )
            proposed = self._propose(progress, int(count))
            free_s -= len(proposed) * cost_s
            batch += proposed
        self._unbilled_s += time.monotonic() - started
        return batch

    def _next(self, ready: Sequence[TaskProgress]) -> TaskProgress:
        prospects = [progress.prospect() for progress in ready]
        if self._repeatable:
            prospects = [prospect.without_times() for prospect in prospects]
        return ready[next_task(prospects)]

    def _propose(self, progress: TaskProgress, count: int) -> list[Candidate]:
        proposals = self._searcher.propose(progress.history, count)
        progress.drained = len(proposals) < count
        progress.in_flight += len(proposals)
        for proposal in proposals:
            self._forecasts[progress.info.name, config_key(proposal.config)] = proposal.predicted_s
        return [Candidate(progress.task, one.config, progress.yardstick) for one in proposals]

    def _record(self, measurement: Measurement) -> None:
        config = measurement.candidate.config
        progress = self._tasks[measurement.candidate.task]
        progress.in_flight -= 1
        # A batch's builds overlap, so its trials share the wait for them equally.
        build_s = (self._measurer.build_s - self._billed_build_s) / len(self._forecasts)
        run_s = self._measurer.run_s - self._billed_run_s
        self._billed_build_s += build_s
        self._billed_run_s += run_s
        if not measurement.error:
            progress.builds_s.append(measurement.build_s)
        trial = Trial(
            number=self._recorder.run_state.trials + 1,
            task=progress.info.name,
            config=dict(config),
            status=measurement.status,
            times_s=tuple(map(significant, measurement.times_s)) if not measurement.error else (),
            error=measurement.error,
            default=config == progress.default,
            corrected_s=_optional(progress.corrected_s(measurement)),
            predicted_s=_optional(self._forecasts.pop((progress.info.name, config_key(config)))),
            work=work_of(progress.history.space, config) if measurement.times_s else 1.0,
            checked=None if measurement.checker == "none" else measurement.checker,
            worker=measurement.worker or None,
            search_s=round(self._unbilled_s, 5),
            build_s=round(build_s, 5),
            run_s=round(run_s, 5),
        )
        self._recorder.record(trial)
        started = time.monotonic()
        progress.learn(trial, self._searcher)
        self._unbilled_s = time.monotonic() - started

    def _end_tasks(self) -> None:
        for progress in self._tasks.values():
            ending = progress.ending(self._limits.patience)
            if ending and ending != progress.state.ending:
                rejections = dict(progress.history.rejections.most_common())
                name = progress.info.name
                self._recorder.record(TaskEnd(task=name, ending=ending, rejections=rejections))


def significant(seconds: float) -> float:
    """Six figures are more than any clock gives, and keep a log short."""
    return float(f"{seconds:.6g}")


def _optional(seconds: float | None) -> float | None:
    return significant(seconds) if seconds else None
