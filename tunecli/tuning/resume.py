"""Going on with a run from its log."""

import dataclasses
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tunecli.configs.file_hash import file_hash
from tunecli.errors import LogError, TargetError, TunecliError
from tunecli.measure.connect import open_measurer
from tunecli.measure.protocol import Measurer
from tunecli.ops.codec import decode_task, is_retired
from tunecli.records.reader import read_records
from tunecli.records.run_state import RunState
from tunecli.records.target_keys import is_for
from tunecli.records.types import Event, Options, Resume, Run
from tunecli.records.user_kernel import is_replay
from tunecli.records.user_workload import UserWorkload
from tunecli.records.writer import LogWriter
from tunecli.schedules.plugins import load_plugins
from tunecli.targets.parse import target_text
from tunecli.tuning.invocation import Invocation, update_library
from tunecli.tuning.options import check_options, measure_options
from tunecli.tuning.precision.options import Given, given_again
from tunecli.tuning.precision.stage import precision_stage
from tunecli.tuning.recorder import Clock, Faults, Recorder, Watcher
from tunecli.tuning.signals import Stop
from tunecli.tuning.spaces import Spaces
from tunecli.tuning.user_kernel import kernel_again, require_same_compiler
from tunecli.tuning.workload import ProgramLoader
from tunecli.workloads.samples.sources import Samples

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Extension:
    """What `resume` was asked for. None keeps the run's own."""

    trials: int | None = None
    time_budget_s: float | None = None
    build_timeout_s: float | None = None
    run_timeout_s: float | None = None
    cluster: str | None = None

    @property
    def adds_budget(self) -> bool:
        return self.trials is not None or self.time_budget_s is not None

    def applied(self, run_state: RunState) -> Options:
        """A budget of its own is counted from where the run stands, and replaces both old ones."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        options = replace(run_state.options, **given)
        check_options(options)
        if not self.adds_budget:
            return options
        return replace(
            options,
            trials=None if self.trials is None else run_state.trials + self.trials,
            time_budget_s=self.time_budget_s and run_state.elapsed_s + self.time_budget_s,
        )


def reopened(log: Path) -> LogWriter:
    if os.fspath(log) == "-" or (os.path.exists(log) and not (log.is_file() or log.is_dir())):
        raise LogError(f"{log} is a stream, to which nothing can be added; name the log's file")
    # The reader says best why something is no log, so it looks before the file is opened to write.
    next(read_records(log, "resume", warn=_logger.debug))
    return LogWriter(log, create=False)


def resume_run(
    writer: LogWriter,
    runs: Sequence[RunState],
    extension: Extension,
    loader_for: Callable[[Options], ProgramLoader],
    given_for: Callable[[Options], Given],
    *,
    started: float,
    watcher: Watcher | None,
) -> None:
    """`runs` are the log's, up to the one that goes on."""
    log, run_state, run = writer.path, runs[-1], runs[-1].run
    options = extension.applied(run_state)
    _check_tasks(log, run)
    model = loader_for(options) if _has_same_model(log, run) else None
    clock, faults, stop = Clock(started, run_state.elapsed_s), Faults(), Stop()
    load_plugins(options.plugins)
    kernel = kernel_again(log, run)
    with closing(_open(log, run, options, stop, kernel)) as measurer:
        _check_machine(log, run, measurer)
        if run_state.complete and not extension.adds_budget:
            # A kill may have come between the last line and the library.
            update_library(run_state, log)
            return
        if run_state.reused and all(task.name in run_state.reused for task in run.tasks):
            _logger.warning(
                "%s took every task from the library, so there is nothing to search; "
                "`tunecli tune --retune` searches them again",
                log,
            )
        writer.mend()
        measurer.start(run.weight_bytes)
        choose = None
        if model or not run_state.has_tasks:
            given = given_again(log, run_state, given_for)
            loader, state = loader_for(options), run_state.precision
            choose = precision_stage(options, given, loader, measurer, clock, state)
        samples = _samples_if_there(options, given_for) if model else None
        recorder = Recorder(writer, run_state, clock, faults, watcher)
        resume = Resume(
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            options=options,
            import_s=round(clock.elapsed_s - run_state.elapsed_s, 4),
        )
        with stop.on_signals():
            recorder.record(resume)
            invocation = Invocation(
                recorder,
                measurer,
                Spaces(measurer.target, faults, kernel),
                stop,
                model,
                choose,
                samples,
            )
            invocation.run(_events(log, len(runs)))


def _samples_if_there(options: Options, given_for: Callable[[Options], Given]) -> Samples | None:
    try:
        return given_for(options).samples
    except TunecliError as error:
        _logger.warning("the whole model is timed on random inputs: %s", error)
        return None


def _events(log: Path, run_number: int) -> Iterator[Event]:
    runs = 0
    for record in read_records(log, "resume", warn=_logger.debug):
        if isinstance(record, Run):
            runs += 1
        elif runs == run_number:
            yield record


def _check_tasks(log: Path, run: Run) -> None:
    current = [task for task in run.tasks if not is_retired(task.definition)]
    if len(current) < len(run.tasks):
        _logger.warning(
            "other kernels now do the work of the decoder's attention in %s, so it is left out; "
            "a new run of `tunecli tune` tunes them",
            log,
        )
    for task in current:
        try:
            decode_task(task.definition)
        except ValueError as error:
            raise LogError(
                f"{log} has a task that this tunecli cannot read ({error}); upgrade, or tune again"
            ) from error


def _has_same_model(log: Path, run: Run) -> bool:
    """Whether there is a whole model to time. The tasks themselves are all in the log."""
    workload = run.options.workload
    if run.model_sha256 is None:
        return run.whole_model
    today = file_hash(workload)
    if today is None:
        _logger.warning(
            "%s is gone; its tasks are tuned, but the whole model is not timed", workload
        )
    elif today != run.model_sha256:
        raise LogError(
            f"the model {workload} has changed since {log} was started (its hash differs); "
            f"restore it, or tune the new one with --records {log} to start from these trials"
        )
    return today is not None


def require_same_machine(log: Path, run: Run, options: Options) -> None:
    with closing(_open(log, run, options, Stop())) as measurer:
        _check_machine(log, run, measurer)


def _open(
    log: Path, run: Run, options: Options, stop: Stop, kernel: UserWorkload | None = None
) -> Measurer:
    settings = dataclasses.replace(measure_options(options), kernel=kernel)
    try:
        return open_measurer(run.target, None, settings, stop, options.cluster)
    except TargetError as error:
        raise LogError(f"{log} was tuned for another chip, {run.target}: {error}") from error


def _check_machine(log: Path, run: Run, measurer: Measurer) -> None:
    """With -mcpu two chips can share a target, so their own names are compared too."""
    if is_replay(run):
        return
    require_same_compiler(log, run, measurer)
    then, now = (_chip(machine) for machine in (run.environment, measurer.machine))
    if not is_for(run, measurer.target):
        then, now = run.target, target_text(measurer.target)
        now = "one with other instruction sets" if now == then else now
    elif then == now or not run.options.measure or not measurer.target.host_threads:
        return
    raise LogError(
        f"{log} was measured on another chip, {then}, and this is {now}; "
        "resume it there, or start a new run here with `tunecli tune`"
    )


def _chip(machine: Mapping[str, Any]) -> str:
    cpu = machine.get("cpu")
    return f"{cpu.get('model')} ({cpu.get('name')})" if isinstance(cpu, dict) else "unknown"
