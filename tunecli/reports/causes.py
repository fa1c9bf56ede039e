"""A run's failures, grouped by cause."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from tunecli.records.summary import TuningSummary
from tunecli.records.types import Failure, Fault, StoredConfig, Trial

OUTSIDE_TRIALS = "no_trial"
"""The status of a failure in the search or in a second timing, which is no trial's."""
MOST_SHOWN = 40
"""Causes that a terminal or a page gives an example of."""

_NUMBER = re.compile(r"\b0x[0-9a-f]+|(?<![a-z_0-9])-?[0-9][0-9.,]*(?:e[-+]?[0-9]+)?|\b(nan|inf)\b")
_UNEXPLAINED = Failure("unknown", "the log holds no message")


@dataclass(frozen=True)
class Incident:
    """One failure, whole."""

    status: str
    trial: int | None
    task: str | None
    config: StoredConfig | None
    error: Failure

    @classmethod
    def of(cls, failed: Trial | Fault) -> "Incident":
        if isinstance(failed, Fault):
            return cls(OUTSIDE_TRIALS, None, failed.task, failed.config, failed.error)
        error = failed.error or _UNEXPLAINED
        return cls(failed.status, failed.number, failed.task, failed.config, error)


@dataclass(frozen=True)
class Cause:
    example: Incident
    """The first of them."""
    count: int
    tasks: dict[str, int]

    def to_json(self) -> dict[str, Any]:
        return {
            "status": self.example.status,
            "stage": self.example.error.stage,
            "count": self.count,
            "tasks": self.tasks,
            "example": msgspec.to_builtins(self.example),
        }


def causes(summary: TuningSummary) -> list[Cause]:
    """The commonest first. Messages that differ only in a number or a task are one cause."""
    groups: dict[tuple[str, str, str], tuple[Incident, Counter[str | None]]] = {}
    for incident in _incidents(summary):
        headline = incident.error.message.strip().partition("\n")[0][:300]
        if incident.task:
            headline = headline.replace(incident.task, "")
        key = (incident.status, incident.error.stage, _NUMBER.sub("#", headline.lower()))
        if key not in groups:
            groups[key] = (incident, Counter())
        groups[key][1][incident.task] += 1
    found = [
        Cause(example, tasks.total(), {task: count for task, count in tasks.items() if task})
        for example, tasks in groups.values()
    ]
    return sorted(found, key=lambda cause: -cause.count)


def _incidents(summary: TuningSummary) -> Iterator[Incident]:
    yield from map(Incident.of, summary.errors)
    yield from map(Incident.of, summary.other_errors)
