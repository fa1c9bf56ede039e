"""What the tuning loop asks of measurement, and what it gets back."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias

from tunecli.ops.task import Task
from tunecli.records.types import Failure, Status
from tunecli.records.user_workload import UserWorkload
from tunecli.schedules.template import Config
from tunecli.targets.compilers import COMPILED_LANGUAGES
from tunecli.targets.target import Target

Checker: TypeAlias = Literal["native", "emulator", "none"]


@dataclass(frozen=True)
class MeasureOptions:
    timed: bool = True
    """False under --no-measure."""
    build_timeout_s: float | None = None
    run_timeout_s: float | None = None
    """None lets a timeout follow the task's size."""
    seed: int = 0
    plugins: tuple[str, ...] = ()
    """Paths of plugin files."""
    kernel: UserWorkload | None = field(default=None, compare=False)
    """The user's own, where that is what is tuned."""

    @property
    def languages(self) -> tuple[str, ...]:
        """Those for which the measuring machine needs a compiler."""
        language = self.kernel.task.language if self.kernel else None
        return (language,) if language in COMPILED_LANGUAGES else ()


@dataclass(frozen=True)
class Candidate:
    task: Task
    config: Config
    yardstick: Config | None = None
    """A config that has passed, to be timed next to this one: the task's best so far."""


@dataclass(frozen=True)
class Measurement:
    candidate: Candidate
    status: Status
    error: Failure | None = None
    times_s: tuple[float, ...] = ()
    yardstick_times_s: tuple[float, ...] = ()
    """Taken in turn with `times_s`. Empty without a yardstick that runs."""
    checker: Checker = "none"
    """Where the output was checked."""
    build_s: float = 0.0
    run_s: float = 0.0
    """One worker's time. Workers overlap, so these do not add up to the wall clock."""
    worker: str = ""
    """The cluster worker's name, or empty on this machine."""


class Measurer(Protocol):
    """Builds, checks and times candidates, on this machine or on a cluster.

    A deadline is a reading of `time.monotonic()`. When it passes, or the stop event that the
    measurer was opened with is set, a method returns within a second and drops what is
    unfinished. A dropped candidate was never tried.
    """

    @property
    def target(self) -> Target: ...

    @property
    def machine(self) -> Mapping[str, Any]:
        """The description of the machine that measures."""

    @property
    def wanted(self) -> int:
        """How many candidates the next call of `measure` should bring. At least one."""

    @property
    def build_s(self) -> float:
        """Wall-clock time spent waiting for builds."""

    @property
    def run_s(self) -> float:
        """Wall-clock time spent waiting for checks and timings."""

    def start(self, weight_bytes: int) -> None:
        """Prove that workers can build and run, or raise a TunecliError that says why not.

        The whole model's `weight_bytes` decide whether a kernel finds its weights in the cache.
        """

    def measure(self, candidates: Sequence[Candidate], deadline: float) -> Iterator[Measurement]:
        """Yield measurements one by one, until more candidates are wanted.

        On this machine that is when all are done, so nothing is timed while the caller fits a
        model. A cluster keeps some in flight for a later call. A call without candidates waits
        for all of them. Raises DeviceError when no worker is left.
        """

    def compare(
        self, task: Task, configs: Sequence[Config], duration_s: float, deadline: float
    ) -> list[Measurement]:
        """Check configs again and time them in turn on one worker, for about `duration_s`.

        The result follows `configs`, and is empty if time ran out. The nth samples of all that
        passed were taken next to each other.
        """

    def call(
        self, function: str, arguments: Sequence[Any], deadline: float, keep: bool = False
    ) -> Any:
        """Run `"package.module:name"` in a worker of its own on the measuring machine.

        Returns its result, a Failure, or None if time ran out. Arguments and results are pickled.
        With `keep`, a worker that returns is likely to serve the next call too.
        """

    def close(self) -> None:
        """End every worker."""
