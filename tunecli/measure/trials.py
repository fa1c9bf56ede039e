"""The order of checks and timings in a trial and in a comparison, for any kind of kernel."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Generic, TypeVar

from cachetools import LRUCache

from tunecli.measure.protocol import Checker
from tunecli.measure.timing import TRIAL_S, Sampler, Samples, time_in_turn, time_trial
from tunecli.ops.task import Task
from tunecli.schedules.backend import Binary
from tunecli.schedules.template import Config

Loaded = TypeVar("Loaded")

_REMEMBERED_TIMINGS = 2048


@dataclass(frozen=True)
class Built:
    config: Config
    binary: Binary


@dataclass(frozen=True)
class Timings:
    checker: Checker
    samples: Sequence[Samples]
    """For each kernel of the request."""


class TrialRunner(ABC, Generic[Loaded]):
    """A method that raises has set the board's subject to the kernel which is at fault."""

    def __init__(self, timed: bool, trial_s: float = TRIAL_S) -> None:
        """After `trial_s`, a trial that has two samples takes no more."""
        self._timed, self._trial_s = timed, trial_s
        self._timings = LRUCache[Hashable, Timings](_REMEMBERED_TIMINGS)

    def trial(self, task: Task, kernels: Sequence[Built], weight_bytes: int) -> Timings:
        """Check a candidate, and time it next to its yardstick if that follows it."""
        identities = tuple(self._identity(task, *numbered) for numbered in enumerate(kernels))
        if timings := self._timings.get(identities):
            return timings
        distinct = kernels[: len(set(identities))]
        self._check_other_sizes(task, kernels[0], 0)
        with self._loaded(task, distinct, weight_bytes) as (candidate, *others):
            self._check(candidate)
            samples: list[Samples] = [() for _ in kernels]
            if self._timed:
                yardstick = self._yardstick(others[0]) if others else None
                ours, theirs = time_trial(self._sampler(candidate), yardstick, most_s=self._trial_s)
                samples = [ours, theirs or ours][: len(kernels)]
                # A race may not show in one run, so a kernel that could win has to pass twice.
                if len(ours) > 2 or min(ours) < min(theirs, default=0):
                    self._check(candidate)
        self._note_pass(task, kernels[0].binary)
        timings = Timings(self._checker, samples)
        self._timings[identities] = timings
        return timings

    def compare(
        self, task: Task, kernels: Sequence[Built], weight_bytes: int, duration_s: float
    ) -> Timings:
        for subject, built in enumerate(kernels):
            self._check_other_sizes(task, built, subject)
        with self._loaded(task, kernels, weight_bytes) as loaded:
            for kernel in loaded:
                self._check(kernel)
            if not self._timed:
                return Timings(self._checker, [() for _ in kernels])
            samples = time_in_turn([self._sampler(kernel) for kernel in loaded], duration_s)
        return Timings(self._checker, samples)

    @property
    @abstractmethod
    def _checker(self) -> Checker: ...

    @abstractmethod
    def _identity(self, task: Task, subject: int, built: Built) -> Hashable:
        """Equal for kernels that run the same code on the same data."""

    @abstractmethod
    def _loaded(
        self, task: Task, kernels: Sequence[Built], weight_bytes: int
    ) -> AbstractContextManager[list[Loaded]]: ...

    @abstractmethod
    def _check(self, loaded: Loaded) -> None:
        """Run it once. Raises WrongAnswerError."""

    @abstractmethod
    def _sampler(self, loaded: Loaded) -> Sampler: ...

    def _yardstick(self, loaded: Loaded) -> Sampler:
        return self._sampler(loaded)

    def _check_other_sizes(self, task: Task, built: Built, subject: int) -> None:
        """For a task with open sizes."""

    def _note_pass(self, task: Task, binary: Binary) -> None:
        """For a device that remembers which kernels have passed."""
