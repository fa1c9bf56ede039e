"""A row a trial, as CSV."""

import csv
import io
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from statistics import median

import msgspec

from tunecli.files import replacing
from tunecli.records.summary import TuningSummary, ratio
from tunecli.records.task_state import trial_time_s
from tunecli.records.types import Trial
from tunecli.reports.text import spreadsheet_cell

COLUMNS = (
    "log", "run", "trial", "task", "status", "template", "config", "default",
    "time_s", "median_s", "samples", "gflops", "predicted_s",
    "search_s", "build_s", "run_s", "elapsed_s", "worker", "error_stage", "error_message",
)  # fmt: skip
_REPEATED_CELLS = 128
_LONGEST_CELL = 32_000
"""A spreadsheet spills a longer one into the rows below, where its text would start a cell."""


def write_csv(summaries: Sequence[TuningSummary], path: Path) -> None:
    with replacing(path) as file:
        text = io.TextIOWrapper(file, encoding="utf-8", newline="")
        writer = csv.writer(text)
        writer.writerow(COLUMNS)
        for run, summary in enumerate(summaries, 1):
            flops = {task.name: task.flops for task in summary.tasks}
            for trial in summary.trials:
                writer.writerow((_cell(summary.log), run, *_values(trial, flops.get(trial.task))))
        text.detach()


@lru_cache(maxsize=_REPEATED_CELLS)
def _cell(text: str) -> str:
    return spreadsheet_cell(text)[:_LONGEST_CELL]


def _values(trial: Trial, flops: int | None) -> tuple[object, ...]:
    time_s = trial_time_s(trial)
    return (
        trial.number,
        _cell(trial.task),
        _cell(trial.status),
        _cell(str(trial.config.get("template", ""))),
        _cell(msgspec.json.encode(trial.config).decode()),
        int(trial.default),
        time_s,
        median(trial.times_s) if trial.times_s else None,
        len(trial.times_s),
        ratio(flops and flops / 1e9, time_s),
        trial.predicted_s,
        trial.search_s,
        trial.build_s,
        trial.run_s,
        trial.elapsed_s,
        trial.worker and _cell(trial.worker),
        trial.error and _cell(trial.error.stage),
        trial.error and _cell(trial.error.message),
    )
