"""One `tune` or `resume` of a run: trials, finalists, whole model, library."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from tunecli.errors import DeviceError, LibraryError, LogError
from tunecli.measure.protocol import Measurer
from tunecli.ops.codec import decode_task, is_retired
from tunecli.records.library import Library
from tunecli.records.run_state import RunState
from tunecli.records.types import End, Event, Final, ModelTiming, Trial
from tunecli.records.writer import resume_command
from tunecli.search.searcher import STRATEGIES, Searcher
from tunecli.tuning.budget import Budget
from tunecli.tuning.finalists import retime_finalists
from tunecli.tuning.loop import TrialLoop
from tunecli.tuning.progress import TaskProgress
from tunecli.tuning.recorder import Recorder
from tunecli.tuning.signals import Interrupted, Stop
from tunecli.tuning.spaces import Spaces
from tunecli.tuning.task_list import list_tasks
from tunecli.tuning.warm_start import warm_start
from tunecli.tuning.whole_model.stage import ModelStage
from tunecli.tuning.workload import ProgramLoader
from tunecli.workloads.samples.sources import Samples

_logger = logging.getLogger(__name__)
_HURRIED_LOCK_WAIT_S = 1.0


@dataclass(frozen=True)
class Invocation:
    recorder: Recorder
    measurer: Measurer
    spaces: Spaces
    stop: Stop
    loader: ProgramLoader | None
    """None where there is no whole model to time."""
    choose_precision: Callable[[Recorder, Stop], ProgramLoader | None] | None = None
    """Gives the model in its chosen formats, or None where the run must end without a choice."""
    samples: Samples | None = None

    def run(self, earlier: Iterable[Event] = ()) -> None:
        """Go on from the log's earlier lines to the run's end. Raises Interrupted on a signal."""
        recorder = self.recorder
        try:
            reason = self._tune(earlier)
            if self.stop.signal:
                recorder.record(End(status="interrupted", reason=self.stop.signal.name))
                raise Interrupted(self.stop.signal, recorder.path)
            # Without tasks it has no precision yet, which only `resume` can give it.
            cut_short = reason == "time" and not recorder.run_state.has_tasks
            recorder.record(End(status="interrupted" if cut_short else "complete", reason=reason))
        except DeviceError as error:
            with contextlib.suppress(LogError):
                recorder.record(End(status="interrupted", reason=str(error)))
            cause = str(error).rstrip(".")
            raise DeviceError(f"{cause}; to go on, run: {resume_command(recorder.path)}") from error
        finally:
            update_library(recorder.run_state, recorder.path, hurried=self.stop.is_set())

    def _tune(self, earlier: Iterable[Event]) -> str:
        recorder, run_state = self.recorder, self.recorder.run_state
        options, loader = run_state.options, self.loader
        if self.choose_precision:
            if (chosen := self.choose_precision(recorder, self.stop)) is None:
                return "time" if options.score is None else "score"
            if not run_state.has_tasks:
                listed, reused = list_tasks(options, chosen, self.measurer.target, self.spaces)
                recorder.record(listed)
                self.measurer.start(listed.weight_bytes)
                for record in reused:
                    recorder.record(record)
            loader = chosen if loader else None
        # Without times there is nothing to model, and random configs are the best smoke test.
        tuner = "random" if options.tuner == "xgb" and not options.measure else options.tuner
        searcher = Searcher(STRATEGIES[tuner](options.seed, recorder.faults), recorder.faults)
        tasks = self._restore(searcher, earlier)
        stage = (
            ModelStage(loader, run_state.run, tasks, self.samples)
            if loader and options.measure
            else None
        )
        budget = Budget(recorder, tasks, stage)
        loop = TrialLoop(tasks, searcher, self.measurer, recorder, self.stop)
        reason = loop.run(budget.trials_deadline)
        if reason == "time" and tasks and not run_state.trials:
            _logger.warning(
                "the time budget ended before the first trial; to go on, run: %s --time-budget 1m",
                resume_command(recorder.path),
            )
        retime_finalists(tasks, self.measurer, recorder, budget.finalists_deadline(), self.stop)
        if stage and run_state.model_due and not self.stop.is_set():
            self._time_model(stage, budget)
        return reason

    def _restore(self, searcher: Searcher, earlier: Iterable[Event]) -> list[TaskProgress]:
        run_state = self.recorder.run_state
        tasks = {
            info.name: TaskProgress(
                info,
                self.spaces.sized(decode_task(info.definition), info.default),
                run_state.task_states.tasks[info.name],
                run_state.options.seed,
            )
            for info in run_state.run.tasks
            if info.name not in run_state.reused and not is_retired(info.definition)
        }
        # A user who counts trials, in all or since a gain, has said when a task is to end.
        if run_state.options.trials is None and run_state.options.early_stopping is None:
            for searched in tasks.values():
                searched.stop_near_peak(run_state.run)
        logs = [Path(log) for log in run_state.options.records if tasks and os.path.isfile(log)]
        for past in warm_start(logs, self.measurer.target, self.spaces, searcher):
            if progress := tasks.get(past.task.name):
                progress.inherit(past)
        for event in earlier:
            if isinstance(event, Trial) and event.task in tasks:
                tasks[event.task].learn(event, searcher)
            elif isinstance(event, Final) and event.task in tasks:
                tasks[event.task].learn_final(event)
        return list(tasks.values())

    def _time_model(self, stage: ModelStage, budget: Budget) -> None:
        run_state = self.recorder.run_state
        states, options = run_state.task_states.tasks.values(), run_state.options
        if any(state.choice is None and (state.trials or state.ending) for state in states):
            timing = ModelTiming(skipped="a task has no config that works")
        elif options.trials == 0 and options.max_error is None:
            timing = ModelTiming(skipped="this run tried nothing; `tunecli run` times the model")
        else:
            timing = stage.measure(
                self.measurer, run_state, budget.model_s(), budget.model_deadline()
            )
        if not self.stop.is_set():
            self.recorder.record(timing)
            if timing.error:
                _logger.warning("the whole model's timing failed: %s", timing.error.message)


def update_library(run_state: RunState, log: Path, hurried: bool = False) -> None:
    """A library that cannot be written loses nothing, as the log holds it all."""
    if run_state.options.library is None:
        return
    folder = Path(run_state.options.library)
    offers = [offer for offer in run_state.offers() if offer.entry.task not in run_state.reused]
    try:
        (Library(folder, _HURRIED_LOCK_WAIT_S) if hurried else Library(folder)).add(offers)
    except LibraryError as error:
        _logger.warning("%s; `tunecli library add %s` adds this run later", error, log)
