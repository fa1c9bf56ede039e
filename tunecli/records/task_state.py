"""Which config a run has chosen for each task, from its lines so far.

The summary, the library, `compile` and the loop all ask here, so that they never disagree.
"""

import math
from dataclasses import dataclass, replace
from statistics import median
from typing import Literal

from tunecli.records.types import (
    Ending,
    Event,
    Final,
    Finalist,
    ModelTiming,
    Reused,
    Run,
    StoredConfig,
    TaskEnd,
    TaskInModel,
    TaskList,
    Trial,
)

_SINGLE_TIMING_NOISE = 0.03
"""Before its second timing, a trial must be this much faster to count as beating another."""


@dataclass(frozen=True)
class BestConfig:
    config: StoredConfig
    source: Literal["tuned", "library", "default"]
    """`tuned` also where the default won, and `default` where nothing was timed."""
    best_s: float | None
    default_s: float | None
    times_s: tuple[float, ...] = ()
    """The samples behind `best_s`."""
    retimed: bool = False
    """Whether the times are those of an interleaved second timing."""


def trial_time_s(trial: Trial) -> float | None:
    """The time that ranks a trial, or None where it has no usable one."""
    if trial.status != "ok" or not trial.times_s:
        return None
    time_s = trial.corrected_s or median(trial.times_s)
    return time_s if 0 < time_s < math.inf else None


class TaskState:
    """One task's state. Its size does not grow with the trials."""

    def __init__(self, default: StoredConfig | None = None) -> None:
        self.trials = 0
        self.timed = 0
        self.ending: Ending | None = None
        self.final: Final | None = None
        self.trials_since_final = 0
        self._untried = default
        self._default: Trial | None = None
        self._unmeasured: Trial | None = None
        self._leader: Trial | None = None
        self._leader_s = math.inf
        self.settled: BestConfig | None = None
        self._settled_leader_s = math.inf

    @property
    def choice(self) -> BestConfig | None:
        """None where every trial failed. Only one with a `best_s` was checked on the device."""
        margin = 1 - _SINGLE_TIMING_NOISE
        if self.settled and self._leader_s >= self._settled_leader_s * margin:
            return self.settled
        default_s = trial_time_s(self._default) if self._default else None
        best, best_s = self._leader, self._leader_s
        if default_s is not None and best_s >= default_s * margin:
            best, best_s = self._default, default_s
        if best is not None:
            # Corrected times rank well, but their scale is that of one early moment.
            measured_s = median(best.times_s)
            default_s = default_s and measured_s * (default_s / best_s)
            return BestConfig(best.config, "tuned", measured_s, default_s, best.times_s)
        if self._unmeasured is not None:
            return BestConfig(self._unmeasured.config, "default", None, None)
        if self._untried and not self.trials:
            return BestConfig(self._untried, "default", None, None)
        return None

    @property
    def finalists(self) -> tuple[Finalist, ...]:
        """Those that the choice was timed against."""
        choice = self.choice
        return self.final.finalists if self.final and choice and choice.retimed else ()

    def add_trial(self, trial: Trial) -> None:
        self.trials += 1
        self.trials_since_final += 1
        self.ending = None
        if trial.default:
            self._default = trial
        if trial.status == "unmeasured" and self._unmeasured is None:
            self._unmeasured = trial
        if (time_s := trial_time_s(trial)) is not None:
            self.timed += 1
            if time_s < self._leader_s:
                self._leader, self._leader_s = trial, time_s

    def add_final(self, final: Final) -> None:
        self.final, self.trials_since_final = final, 0
        self._settled_leader_s = self._leader_s
        if final.winner is not None and 0 <= final.winner < len(final.finalists):
            self._settle(final, final.finalists[final.winner])
        failed = [finalist.config for finalist in final.finalists if finalist.error]
        if self._leader and self._leader.config in failed:
            self._leader, self._leader_s = None, math.inf
        if self._default and self._default.config in failed:
            self._default = None
        if self.settled and self.settled.config in failed:
            self.settled = None

    def add_reused(self, reused: Reused) -> None:
        self.settled = BestConfig(reused.config, "library", reused.best_s, reused.default_s)

    def overrule(self, config: StoredConfig) -> None:
        """Take the config that won inside the whole model: a finalist, or else the default."""
        for finalist in self.final.finalists if self.final else ():
            if self.final and finalist.config == config:
                self._settle(self.final, finalist)
                return
        if choice := self.choice:
            self.settled = BestConfig(config, choice.source, choice.default_s, choice.default_s)
            self._settled_leader_s = self._leader_s

    def keep_default(self) -> None:
        if self._default and self._default.status == "ok":
            self.overrule(self._default.config)

    def add_times_in_model(self, times: TaskInModel) -> None:
        """They replace the times alone, so that the tasks add up to the model."""
        if (choice := self.choice) and times.default_times_s and times.tuned_times_s:
            best_s, default_s = median(times.tuned_times_s), median(times.default_times_s)
            self.settled = replace(
                choice, best_s=best_s, default_s=default_s, times_s=times.tuned_times_s
            )
            self._settled_leader_s = self._leader_s

    def _settle(self, final: Final, winner: Finalist) -> None:
        if winner.times_s:
            defaults = (one.times_s for one in final.finalists if one.default and one.times_s)
            default_s = next(map(median, defaults), None)
            best_s = median(winner.times_s)
            self.settled = BestConfig(
                winner.config, "tuned", best_s, default_s, winner.times_s, True
            )


class TaskStates:
    """Every task's state by name, in the run's order. Feed it each line after the first."""

    def __init__(self, run: Run) -> None:
        self.tasks = {task.name: TaskState(task.default) for task in run.tasks}

    def add(self, event: Event) -> None:
        if isinstance(event, Trial):
            self._state(event.task).add_trial(event)
        elif isinstance(event, Final):
            self._state(event.task).add_final(event)
        elif isinstance(event, Reused):
            self._state(event.task).add_reused(event)
        elif isinstance(event, TaskList):
            self.tasks |= {task.name: TaskState(task.default) for task in event.tasks}
        elif isinstance(event, TaskEnd):
            self._state(event.task).ending = event.ending
        elif isinstance(event, ModelTiming):
            for task, config in event.winners.items():
                self._state(task).overrule(config)
            for state in self.tasks.values() if event.tuned_was_slower else ():
                state.keep_default()
            for task in event.tasks.keys() & self.tasks.keys():
                self.tasks[task].add_times_in_model(event.tasks[task])

    def _state(self, task: str) -> TaskState:
        if task not in self.tasks:
            self.tasks[task] = TaskState()
        return self.tasks[task]
