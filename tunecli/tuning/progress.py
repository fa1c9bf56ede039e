"""Where the search of one task stands. New trials and a log's old ones build it the same way."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median

from tunecli.measure.protocol import Measurement
from tunecli.records.peak import NEAR_PEAK, peak_time_s
from tunecli.records.task_state import TaskState, trial_time_s
from tunecli.records.types import PASSED, Ending, Final, Run, TaskInfo, Trial
from tunecli.schedules.space import Space
from tunecli.schedules.template import Config
from tunecli.search.history import History
from tunecli.search.scheduler import Prospect
from tunecli.search.searcher import Searcher

_NEW_YARDSTICK = 0.85
"""How far below the yardstick a config must be to replace it.

Following every new best would add each one's luck to the scale, until late trials all looked
better than early ones.
"""
_HOPELESS_TRIALS = 64
_INHERITED = 3
_RECENT_COSTS = 16
_FIRST_COST_S = 0.1
_PATIENCE_A_HEADROOM, _LEAST_PATIENCE = 400, 4
"""Times its square: 4 trials without a gain end a task at 90% of the peak, and 25 one at 75%."""
_BEYOND_PEAK = 1.05
"""A kernel that is this fast shows that the peak was measured on a busy machine."""


class TaskProgress:
    def __init__(self, info: TaskInfo, space: Space, state: TaskState, seed: int) -> None:
        self.info = info
        self.task = space.task
        self.state = state
        self.history = History(space, seed)
        self.default: Config | None = space.defaults[0] if space.defaults else None
        self.seeds = [config for config in map(space.current, info.seeds) if config]
        self.history.openers.extend([*space.defaults[:1], *self.seeds, *space.defaults[1:]])
        self.disqualified: list[Config] = []
        """Configs that passed their trial and failed their second timing."""
        self.best_s = 0.0
        """As measured, so that tasks can be compared. Zero where nothing was timed."""
        self.builds_s: deque[float] = deque(maxlen=_RECENT_COSTS)
        """What one worker took for each of the last builds."""
        self.in_flight = 0
        self.drained = False
        """Whether the search has run out of configs."""
        self._peak_s: float | None = None
        self._anchors: list[tuple[Config, float]] = []
        self._passed = False
        self._costs_s: deque[float] = deque(maxlen=_RECENT_COSTS)
        self._runs_s: deque[float] = deque(maxlen=_RECENT_COSTS)

    @property
    def yardstick(self) -> Config | None:
        return self._anchors[-1][0] if self._anchors else None

    @property
    def trial_cost_s(self) -> float:
        """A median, as a timeout or a reference that is computed once says little of the next."""
        return median(self._costs_s) if self._costs_s else _FIRST_COST_S

    @property
    def run_cost_s(self) -> float:
        return median(self._runs_s) if self._runs_s else self.trial_cost_s

    @property
    def build_cost_s(self) -> float:
        return median(self.builds_s) if self.builds_s else self.trial_cost_s

    def prospect(self) -> Prospect:
        trials, flops = self.state.trials + self.in_flight, self.info.flops
        # The default was chosen for other sizes, so a band is new until its own has been tried.
        # Without FLOPs it waits for the tasks that have had no trial at all.
        if self.info.sizes and trials == 1 and self.history.openers:
            trials = flops = 0
        return Prospect(
            weight=self.info.mean_weight,
            flops=flops,
            trials=trials,
            since_gain=self.history.since_gain + self.in_flight,
            best_s=self.best_s or None,
            cost_s=self.trial_cost_s,
        )

    def room(self, patience: int | None) -> float:
        """How many more trials could be started before the task might end."""
        if self.drained:
            return 0
        if not self._passed:
            return _HOPELESS_TRIALS - len(self.history.observations) - self.in_flight
        most = min(math.inf if patience is None else patience, self._patience_near_peak())
        return most - self.history.since_gain - self.in_flight

    def stop_near_peak(self, run: Run) -> None:
        """From now on it ends once it has little left to give, in its thriftiest algorithm."""
        space = self.history.space
        work = min((work_of(space, config) for config in space.defaults), default=1.0)
        self._peak_s = peak_time_s(self.task, run, work)

    def _patience_near_peak(self) -> float:
        share = self._peak_s / self.best_s if self._peak_s and self.best_s else 0.0
        if self.history.openers or not NEAR_PEAK <= share <= _BEYOND_PEAK:
            return math.inf
        return max(_LEAST_PATIENCE, round(_PATIENCE_A_HEADROOM * (1 - share) ** 2))

    def ending(self, patience: int | None) -> Ending | None:
        if self.in_flight or self.room(patience) > 0:
            return None
        return "hopeless" if not self._passed else "exhausted" if self.drained else "converged"

    def corrected_s(self, measurement: Measurement) -> float | None:
        """A time on the scale of the task's first one, by way of the yardstick timed next to it."""
        if not measurement.times_s:
            return None
        time_s = _typical(measurement.times_s)
        yardstick_s = _typical(measurement.yardstick_times_s or (0.0,))
        for config, anchor_s in self._anchors:
            if config == measurement.candidate.yardstick and yardstick_s > 0:
                time_s *= anchor_s / yardstick_s
        return time_s if 0 < time_s < math.inf else None

    def learn(self, trial: Trial, searcher: Searcher) -> None:
        self._costs_s.append(trial.build_s + trial.run_s)
        self._runs_s.append(trial.run_s)
        space = self.history.space
        config = trial.config if trial.config in space else space.current(trial.config)
        if config is None:
            return
        self._passed |= trial.status in PASSED
        self.history.take(config)
        # A device that could not be opened says nothing about the config.
        if trial.status != "device_error":
            time_s = trial_time_s(trial)
            searcher.observe(self.history, config, time_s)
            if time_s:
                self.best_s = min(self.best_s or math.inf, median(trial.times_s))
            if time_s and (not self._anchors or time_s < _NEW_YARDSTICK * self._anchors[-1][1]):
                self._anchors.append((config, time_s))

    def learn_final(self, final: Final) -> None:
        self.disqualified += [one.config for one in final.finalists if one.error]

    def inherit(self, past: History) -> None:
        """Of another run's configs for this task, try the best again and spare the rest."""
        self.history.openers.extend(one.config for one in past.leaders(_INHERITED))
        for observation in past.observations:
            if observation.config not in self.history.openers:
                self.history.take(observation.config)


def work_of(space: Space, config: Config) -> float:
    """The share of the direct algorithm's arithmetic that it does. Padding is no part of a peak."""
    work = space.features(config).work
    return round(work, 3) if 0 < work < 1 else 1.0


def _typical(times_s: Sequence[float]) -> float:
    """The lower quartile: other processes only ever add time, and one sample may be lucky."""
    return sorted(times_s)[len(times_s) // 4]
