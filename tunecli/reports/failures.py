"""Failures and single trials, for the terminal."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from rich.console import Group, RenderableType
from rich.text import Text

from tunecli.errors import UsageError
from tunecli.records.summary import TuningSummary
from tunecli.records.task_state import trial_time_s
from tunecli.records.types import PASSED, Trial
from tunecli.reports.causes import MOST_SHOWN, Cause, Incident, causes
from tunecli.reports.listing import indented, labelled, line
from tunecli.reports.phrases import config_text
from tunecli.reports.text import printable_lines
from tunecli.reports.units import counted, format_time

# The groups are named after the styles that Rich gives them.
_FRAME = re.compile(r'\s*File "(?P<cyan>.*)", line (?P<bold>\d+)')
_NOT_THE_USERS = (
    "<",
    f"{Path(__file__).parents[1]}/",
    f"{sys.prefix}/lib/",
    f"{sys.base_prefix}/lib/",
)


def failure_view(incident: Incident) -> RenderableType:
    """One failure with its task, config and traceback."""
    subject = "Outside any trial" if incident.trial is None else f"Trial {incident.trial}"
    status = "failed" if incident.trial is None else incident.status
    heading = line(f"{subject}: {status} at the {incident.error.stage} stage", "bold red")
    return Group(heading, *_details(incident))


def failures_view(summary: TuningSummary) -> RenderableType:
    found = causes(summary)
    if not found:
        return line("No failures.")
    parts = [part for cause in found[:MOST_SHOWN] for part in _cause_view(cause)]
    if rarer := found[MOST_SHOWN:]:
        parts.append(line(f"{counted(len(rarer), 'rarer cause')} left out; --json lists them."))
    total = sum(cause.count for cause in found)
    return Group(line(f"{counted(total, 'failure')}, {counted(len(found), 'cause')}"), *parts)


def _cause_view(cause: Cause) -> Iterator[RenderableType]:
    example = cause.example
    place = f" in {counted(len(cause.tasks), 'task')}" if cause.tasks else ""
    kind = "outside any trial" if example.trial is None else example.status
    first = "" if example.trial is None else f", first in trial {example.trial}"
    yield Text()
    yield line(f"{cause.count:,} x {kind}, stage {example.error.stage}{place}{first}", "bold red")
    yield from _details(example)


def _details(incident: Incident) -> Iterator[RenderableType]:
    facts = [("task", incident.task or ""), ("config", config_text(incident.config))]
    yield labelled([*facts, ("error", incident.error.message)], indent=2)
    # A dead worker's last output starts with the message again.
    if traceback := incident.error.traceback.removeprefix(incident.error.message).strip("\n"):
        yield indented(Text("\n").join(_traceback_lines(traceback)), indent=4)


def _traceback_lines(traceback: str) -> Iterator[Text]:
    """Frames of tunecli and of libraries are dimmed, so that a plugin's own stand out."""
    dimmed = False
    for written in printable_lines(traceback).split("\n"):
        if frame := _FRAME.match(written):
            dimmed = frame["cyan"].startswith(_NOT_THE_USERS)
        elif not written.startswith(" "):
            dimmed = False
        text = Text(written, "dim" if dimmed else "")
        if frame and not dimmed:
            text.highlight_regex(_FRAME)
        yield text


def find_trial(summary: TuningSummary, number: int) -> Trial:
    trials = summary.trials
    # A trial is at its own position unless lines before it were lost.
    if 0 < number <= len(trials) and trials[number - 1].number == number:
        return trials[number - 1]
    for trial in trials:
        if trial.number == number:
            return trial
    held = f"trials {trials[0].number} to {trials[-1].number}" if trials else "no trials"
    raise UsageError(f"{summary.log} has no trial {number}; it holds {held}")


def trial_view(trial: Trial) -> RenderableType:
    facts = [
        ("time", format_time(time_s) if (time_s := trial_time_s(trial)) else ""),
        ("samples", ", ".join(map(format_time, trial.times_s))),
        ("predicted", format_time(trial.predicted_s) if trial.predicted_s else ""),
        ("default", "yes" if trial.default else ""),
        ("checked", trial.checked or ""),
        ("worker", trial.worker or ""),
        (
            "spent",
            f"search {format_time(trial.search_s)}, build {format_time(trial.build_s)}, "
            f"run {format_time(trial.run_s)}",
        ),
    ]
    if trial.status not in PASSED:
        return Group(failure_view(Incident.of(trial)), labelled(facts, indent=2))
    facts = [("task", trial.task), ("config", config_text(trial.config)), *facts]
    return Group(line(f"Trial {trial.number}: {trial.status}", "bold"), labelled(facts, indent=2))
