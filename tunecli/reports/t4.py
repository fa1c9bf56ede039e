"""A run's trials in the T4 format."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

import msgspec

from tunecli.errors import UsageError
from tunecli.files import replacing
from tunecli.records.summary import TuningSummary
from tunecli.records.t4 import INVALIDITIES, Measurement, Result, Results, Times
from tunecli.records.task_state import trial_time_s
from tunecli.records.types import Trial
from tunecli.records.user_kernel import kernel_of


def write_t4(summaries: Sequence[TuningSummary], path: Path) -> None:
    if len({task.name for summary in summaries for task in summary.tasks}) > 1:
        raise UsageError(
            "a T4 file holds one task's trials, and these logs have several; use --csv"
        )
    results = []
    for summary in summaries:
        left_out = ("template", "version") if kernel_of(summary.run) else ()
        results += [_result(trial, summary.run.started, left_out) for trial in summary.trials]
    document = Results(metadata={"timeunit": "milliseconds"}, results=results)
    with replacing(path) as file:
        file.write(msgspec.json.format(msgspec.json.encode(document)) + b"\n")


def _result(trial: Trial, started: str, left_out: tuple[str, ...]) -> Result:
    time_s, timestamp = trial_time_s(trial), ""
    with suppress(ValueError, OverflowError):
        timestamp = str(datetime.fromisoformat(started) + timedelta(seconds=trial.elapsed_s))
    return Result(
        timestamp=timestamp,
        configuration={name: value for name, value in trial.config.items() if name not in left_out},
        times=Times(
            compilation_time=_milliseconds(trial.build_s),
            search_algorithm=_milliseconds(trial.search_s),
            runtimes=list(map(_milliseconds, trial.times_s)),
        ),
        invalidity=INVALIDITIES[trial.status],
        correctness=int(trial.error is None),
        measurements=[Measurement("time", _milliseconds(time_s), "ms")] if time_s else [],
    )


def _milliseconds(seconds: float) -> float:
    return float(f"{1e3 * seconds:.6g}")
