"""One sitting of a run, be it `tune` or a `resume`: trials, finalists, whole model, library."""

import contextlib
import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tunecli.errors import DeviceError, LibraryError, LogError
from tunecli.measure.protocol import Measurer
from tunecli.ops.codec import decode_task
from tunecli.records.library import Library
from tunecli.records.run_state import RunState
from tunecli.records.types import End, Event, Final, ModelTiming, Trial
from tunecli.records.writer import resume_command
from tunecli.search.searcher import STRATEGIES, Searcher
from tunecli.targets.target import CpuTarget
from tunecli.tuning.budget import Budget
from tunecli.tuning.finalists import retime_finalists
from tunecli.tuning.loop import TrialLoop
from tunecli.tuning.progress import TaskProgress
from tunecli.tuning.recorder import Recorder
from tunecli.tuning.signals import Interrupted, Stop
from tunecli.tuning.spaces import Spaces
from tunecli.tuning.warm_start import warm_start
from tunecli.tuning.whole_model import ModelStage
from tunecli.tuning.workload import ProgramLoader

_logger = logging.getLogger(__name__)
_HURRIED_LOCK_WAIT_S = 1.0


@dataclass(frozen=True)
class Invocation:
    journal: Recorder
    measurer: Measurer
    spaces: Spaces
    stop: Stop
    loader: ProgramLoader | None
    """None where there is no whole model to time."""

    def run(self, earlier: Iterable[Event] = ()) -> None:
        """Go on from the log's earlier lines to the run's end. Raises Interrupted on a signal."""
        journal = self.journal
        try:
            reason = self._tune(earlier)
            if self.stop.signal:
                journal.record(End(status="interrupted", reason=self.stop.signal.name))
                raise Interrupted(self.stop.signal, journal.path)
            journal.record(End(status="complete", reason=reason))
        except DeviceError as error:
            with contextlib.suppress(LogError):
                journal.record(End(status="interrupted", reason=str(error)))
            cause = str(error).rstrip(".")
            raise DeviceError(f"{cause}; to go on, run: {resume_command(journal.path)}") from error
        finally:
            update_library(journal.harvest, journal.path, hurried=self.stop.is_set())

    def _tune(self, earlier: Iterable[Event]) -> str:
        journal, harvest = self.journal, self.journal.harvest
        options = harvest.options
        # Without times there is nothing to model, and random configs are the best smoke test.
        tuner = "random" if options.tuner == "xgb" and not options.measure else options.tuner
        searcher = Searcher(STRATEGIES[tuner](options.seed, journal.faults), journal.faults)
        tasks = self._restore(searcher, earlier)
        timeable = options.measure and isinstance(self.measurer.target, CpuTarget)
        stage = ModelStage(self.loader, harvest.run, tasks) if self.loader and timeable else None
        budget = Budget(journal, tasks, stage)
        loop = TrialLoop(tasks, searcher, self.measurer, journal, self.stop)
        reason = loop.run(budget.trials_deadline)
        if reason == "time" and tasks and not harvest.trials:
            _logger.warning(
                "the time budget ended before the first trial; to go on, run: %s --time-budget 1m",
                resume_command(journal.path),
            )
        retime_finalists(tasks, self.measurer, journal, budget.finals_deadline(), self.stop)
        if stage and harvest.model_due and not self.stop.is_set():
            self._time_model(stage, budget)
        return reason

    def _restore(self, searcher: Searcher, earlier: Iterable[Event]) -> list[TaskProgress]:
        harvest = self.journal.harvest
        tasks = {
            info.name: TaskProgress(
                info,
                self.spaces(decode_task(info.definition)),
                harvest.standings.tasks[info.name],
                harvest.options.seed,
            )
            for info in harvest.run.tasks
            if info.name not in harvest.reused
        }
        logs = [Path(log) for log in harvest.options.records if tasks and os.path.isfile(log)]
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
        harvest = self.journal.harvest
        if any(standing.choice is None for standing in harvest.standings.tasks.values()):
            timing = ModelTiming(skipped="a task has no config that works")
        elif not harvest.trials:
            timing = ModelTiming(skipped="this run tried nothing; `tunecli run` times the model")
        else:
            timing = stage.hold(self.measurer, harvest, budget.model_s(), budget.model_deadline())
        if not self.stop.is_set():
            self.journal.record(timing)
            if timing.error:
                _logger.warning("the whole model's timing failed: %s", timing.error.message)


def update_library(harvest: RunState, log: Path, hurried: bool = False) -> None:
    """A library that cannot be written loses nothing, as the log holds it all."""
    if harvest.options.library is None:
        return
    folder = Path(harvest.options.library)
    offers = [offer for offer in harvest.offers() if offer.entry.task not in harvest.reused]
    try:
        (Library(folder, _HURRIED_LOCK_WAIT_S) if hurried else Library(folder)).add(offers)
    except LibraryError as error:
        _logger.warning("%s; `tunecli library add %s` adds this run later", error, log)
