"""The one way by which a run's events reach its log, its state and whoever is watching."""

import logging
import time
from collections.abc import Callable
from typing import TypeAlias

from msgspec.structs import replace

from tunecli.ops.task import Task
from tunecli.records.run_state import RunState
from tunecli.records.types import (
    Event,
    Failure,
    Fault,
    Record,
    Trial,
    faults_of,
)
from tunecli.records.writer import LogWriter
from tunecli.schedules.template import Config

Watcher: TypeAlias = Callable[[Record], None]

_logger = logging.getLogger(__name__)
_MOST_FAULTS = 200


class Clock:
    """A run's own time, on which the invocations of `tune` and each `resume` follow one another."""

    def __init__(self, started: float, earlier_s: float = 0.0) -> None:
        self._zero = started - earlier_s

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._zero

    def deadline(self, elapsed_s: float) -> float:
        """The reading of `time.monotonic()` at a point in the run."""
        return self._zero + elapsed_s


class Faults:
    """Exceptions in the search, which may come before there is a log to put them in."""

    def __init__(self) -> None:
        self.waiting: list[Fault] = []
        self._seen: set[tuple[str | None, str, tuple[str, ...]]] = set()

    def __call__(self, failure: Failure, task: Task | None, config: Config | None) -> None:
        name = task.name if task else None
        # Messages often quote the config, so it is the place that tells a repeat.
        frames = [line for line in failure.traceback.splitlines() if line.startswith("  File ")]
        kind = name, failure.stage, tuple(frames[-1:])
        if kind not in self._seen and len(self._seen) < _MOST_FAULTS:
            self._seen.add(kind)
            stored = None if config is None else dict(config)
            self.waiting.append(Fault(task=name, config=stored, error=failure))


class Recorder:
    def __init__(
        self,
        writer: LogWriter,
        run_state: RunState,
        clock: Clock,
        faults: Faults,
        watcher: Watcher | None,
    ) -> None:
        self.path = writer.path
        self.run_state = run_state
        self.clock = clock
        self.faults = faults
        self._writer = writer
        self._watcher = watcher

    def record(self, event: Event) -> None:
        while self.faults.waiting:
            self._append(self.faults.waiting.pop(0))
        self._append(event)

    def _append(self, event: Event) -> None:
        event = replace(event, elapsed_s=round(self.clock.elapsed_s, 4))
        self._writer.append(event)
        self.run_state.add(event)
        for fault in faults_of(event):
            error = fault.error
            _logger.debug(
                "%s at the %s stage, task %s, config %s: %s\n%s",
                event.status if isinstance(event, Trial) else "failure",
                *(error.stage, fault.task, fault.config, error.message, error.traceback),
            )
        if self._watcher:
            self._watcher(event)
