"""Dividing a time budget between the trials, the finalists and the whole model."""

import math
from collections.abc import Sequence

from tunecli.records.limits import Limits
from tunecli.tuning import finalists
from tunecli.tuning.progress import TaskProgress
from tunecli.tuning.recorder import Recorder
from tunecli.tuning.whole_model.stage import ModelStage

_CLOSING_S = 0.5
"""For the library, the summary, and the interpreter's start and exit."""
_MOST_FOR_FINALISTS = 0.2
_MOST_FOR_MODEL = 0.45
_MODEL_TIMING = 0.04
_LONGEST_MODEL_TIMING_S = 60.0
_MODEL_SAMPLES = 120
_LONGEST_FOR_MODEL = 0.3
_MODEL_MARGIN = 1.25
_OVERRUN = 0.05
"""The share of the budget by which a stage that has begun may pass it, rather than be lost."""


class Budget:
    """Deadlines are readings of `time.monotonic()`. They move as the costs become known."""

    def __init__(
        self, recorder: Recorder, tasks: Sequence[TaskProgress], stage: ModelStage | None
    ) -> None:
        self._recorder, self._tasks, self._stage = recorder, tasks, stage
        total_s = Limits.of(recorder.run_state.options).seconds
        self._total_s = math.inf if total_s is None else total_s
        # A `resume` with a budget of its own divides that one, and not the run's total.
        self._share_of_s = max(0.0, self._total_s - recorder.run_state.budget_start_s)

    def trials_deadline(self) -> float:
        """No time is kept back until every task has had its first trial."""
        if any(not task.state.trials and not task.drained for task in self._tasks):
            return self._end()
        finalists_s = sum(
            finalists.expected_s(task) for task in self._tasks if finalists.is_due(task)
        )
        return self._finalists_end() - min(finalists_s, _MOST_FOR_FINALISTS * self._share_of_s)

    def finalists_deadline(self) -> float:
        """Later than was planned for, since a trial cut short is a smaller loss than a verdict."""
        return self._finalists_end() + self._overrun_s() / (2 if self._model_reserve_s() else 1)

    def model_deadline(self) -> float:
        return self._end() + self._overrun_s()

    def model_s(self) -> float:
        """How long the whole-model stage should take."""
        least_s = self._stage.least_s(self._recorder.run_state) if self._stage else 0.0
        limited = math.isfinite(self._total_s)
        run_s = self._share_of_s if limited else self._recorder.clock.elapsed_s
        timing_s = min(_MODEL_TIMING * run_s, _LONGEST_MODEL_TIMING_S)
        # A gain that too few rounds leave in doubt is lost, as the defaults are then kept.
        enough_s = (
            _MODEL_SAMPLES * self._stage.sample_s(self._recorder.run_state) if self._stage else 0.0
        )
        rivals_s = self._stage.rivals_s(self._recorder.run_state) if self._stage else 0.0
        fixed_s = _MODEL_MARGIN * least_s + rivals_s
        return fixed_s + max(timing_s, min(enough_s, _LONGEST_FOR_MODEL * run_s - fixed_s))

    def _end(self) -> float:
        return self._recorder.clock.deadline(self._total_s - min(_CLOSING_S, self._share_of_s / 5))

    def _overrun_s(self) -> float:
        return _OVERRUN * self._share_of_s

    def _finalists_end(self) -> float:
        return self._end() - self._model_reserve_s()

    def _model_reserve_s(self) -> float:
        """A shortened stage still gives a verdict, so only one that cannot fit is given up."""
        most_s = _MOST_FOR_MODEL * self._share_of_s
        least_s = self._stage.least_s(self._recorder.run_state) if self._stage else math.inf
        return min(self.model_s(), most_s) if _MODEL_MARGIN * least_s <= most_s else 0.0
