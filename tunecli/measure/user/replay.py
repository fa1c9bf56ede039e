"""Recorded times in place of a device."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from tunecli.measure.protocol import Candidate, Measurement
from tunecli.ops.task import Task
from tunecli.records.types import Failure
from tunecli.records.user_workload import UserWorkload
from tunecli.schedules.template import Config
from tunecli.targets.machine import describe_machine
from tunecli.targets.target import Target

_FAILED = Failure("replay", "the config failed when it was recorded")
_ROUNDS = 5
"""Equal samples of each finalist, which show that there is no noise."""


class ReplayMeasurer:
    """A `Measurer` that needs no worker."""

    wanted = 1
    build_s = run_s = 0.0

    def __init__(self, workload: UserWorkload, target: Target) -> None:
        self._workload, self.target = workload, target

    @cached_property
    def machine(self) -> Mapping[str, Any]:
        return describe_machine()

    def start(self, weight_bytes: int) -> None:
        """Nothing can be broken."""

    def measure(self, candidates: Sequence[Candidate], deadline: float) -> Iterator[Measurement]:
        return (self._look_up(candidate, 1) for candidate in candidates)

    def compare(
        self, task: Task, configs: Sequence[Config], duration_s: float, deadline: float
    ) -> list[Measurement]:
        return [self._look_up(Candidate(task, config), _ROUNDS) for config in configs]

    def call(
        self, function: str, arguments: Sequence[Any], deadline: float, keep: bool = False
    ) -> Any:
        return Failure("call", "a replay has no machine to run on")

    def close(self) -> None:
        """Nothing is open."""

    def _look_up(self, candidate: Candidate, samples: int) -> Measurement:
        row = tuple(self._workload.task.values_of(candidate.config).values())
        trial = self._workload.recorded[row]
        if trial.time_s is None:
            return Measurement(candidate, trial.status, _FAILED)
        return Measurement(candidate, "ok", times_s=(trial.time_s,) * samples)
