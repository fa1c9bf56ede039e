"""The stages that a candidate goes through, their time limits, and what a fault in each means."""

import math
import mmap
import struct
import time
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

# A worker that only compiles starts in a third of the time without these.
if TYPE_CHECKING:
    from tunecli.measure.protocol import MeasureOptions
    from tunecli.ops.task import Task
    from tunecli.records.types import Failure, Status

TrialStage: TypeAlias = Literal[
    "queued",
    "start",
    "device",
    "schedule",
    "compile",
    "reference",
    "pack",
    "load",
    "run",
    "check",
    "time",
    "call",
]
Cause: TypeAlias = Literal["raised", "refused", "wrong", "died", "late"]
"""An exception, an InvalidScheduleError, a WrongAnswerError, a dead worker, or a timeout."""

START_TIMEOUT_S = 120.0
_BUILD_TIMEOUT_S = 15.0
_BUILD_STAGES = ("schedule", "compile", "pack", "load")


class WrongAnswerError(Exception):
    """A kernel ran, and gave a wrong result or touched what is not its own."""


class StageTimeoutError(Exception):
    """A stage ended, but after its limit."""


@dataclass(frozen=True)
class Timeouts:
    build_s: float
    run_s: float
    """For one call of the kernel."""
    check_s: float
    """For tunecli's own work on a task, such as the reference, which no flag limits."""

    @classmethod
    @lru_cache(maxsize=64)
    def of(cls, task: "Task", options: "MeasureOptions", emulated: bool) -> "Timeouts":
        # Slower than a scalar loop on a small board.
        work_s = task.flops / 5e8 + task.nbytes / 5e7
        run_s = (60 if emulated else 4) + work_s
        return cls(
            options.build_timeout_s or _BUILD_TIMEOUT_S + min(work_s, _BUILD_TIMEOUT_S),
            options.run_timeout_s or run_s,
            START_TIMEOUT_S + 10 * work_s,
        )


class Progress(NamedTuple):
    deadline: float
    limit_s: float
    subject: int
    """Which of the request's kernels is being worked on."""
    stage: TrialStage


class StageBoard:
    """Where a worker has got to, in memory that its parent can read even after it has died.

    A message would wake the parent in the middle of a timing. The monotonic clock is the same in
    every process of a machine.
    """

    _LAYOUT = struct.Struct("ddq16s")
    SIZE = _LAYOUT.size

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, self.SIZE)

    def read(self) -> Progress:
        deadline, limit_s, subject, stage = self._LAYOUT.unpack_from(self._memory)
        return Progress(deadline, limit_s, subject, stage.rstrip(b"\0").decode(errors="replace"))

    def reset(self, stage: TrialStage, limit_s: float = math.inf, subject: int = 0) -> None:
        self._write(Progress(time.monotonic() + limit_s, limit_s, subject, stage))

    def enter(self, stage: TrialStage, limit_s: float, subject: int = 0) -> None:
        """Begin a stage with a limit of its own."""
        self.require_in_time()
        self.reset(stage, limit_s, subject)

    def move_on(self, stage: TrialStage) -> None:
        """Begin a stage that shares the limit of the one before."""
        self.require_in_time()
        self._write(self.read()._replace(stage=stage))

    def require_in_time(self) -> None:
        """The parent looks only now and then. This makes a limit exact all the same."""
        if time.monotonic() > self.read().deadline:
            raise StageTimeoutError

    def close(self) -> None:
        self._memory.close()

    def _write(self, progress: Progress) -> None:
        # Packing in place would first zero the deadline, for the parent to see.
        self._memory[:] = self._LAYOUT.pack(*progress[:3], progress.stage.encode())


@dataclass(frozen=True)
class Fault:
    """A request that failed."""

    cause: Cause
    progress: Progress
    message: str
    traceback: str = ""
    signal: str | None = None

    @classmethod
    def late(cls, progress: Progress, traceback: str) -> "Fault":
        message = f"the {progress.stage} stage took more than {progress.limit_s:.3g} s"
        if progress.stage in _BUILD_STAGES:
            message += "; raise --build-timeout to allow more"
        elif progress.stage in ("run", "time"):
            message += "; raise --run-timeout to allow more"
        return cls("late", progress, message, traceback)

    @property
    def failure(self) -> "Failure":
        from tunecli.records.types import Failure

        return Failure(self.progress.stage, self.message, self.traceback, signal=self.signal)

    @property
    def status(self) -> "Status":
        stage = self.progress.stage
        if stage in ("queued", "start", "device"):
            return "device_error"
        if self.cause == "wrong":
            return "wrong_answer"
        if self.cause == "refused" or (self.cause, stage) == ("raised", "schedule"):
            return "invalid_schedule"
        if stage in _BUILD_STAGES:
            return "build_timeout" if self.cause == "late" else "build_error"
        return "run_timeout" if self.cause == "late" else "run_error"
