"""Measuring on this machine."""

import math
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from typing import Any

from tunecli.measure.batch import Batch, Job, Spent
from tunecli.measure.local_workers import LocalWorkers
from tunecli.measure.operands import sized_cache
from tunecli.measure.protocol import Candidate, Measurement
from tunecli.measure.services import Setup
from tunecli.ops.task import Task
from tunecli.schedules.backend import Binary
from tunecli.schedules.template import Config
from tunecli.targets.machine import describe_machine

_BINARIES_BYTES = 8 << 20
_FINALIST_RATIO = 1.2
"""A binary that is slower than this beside its yardstick will not be asked for again."""
_FEWEST_WANTED = 16
_WANTED_A_WORKER = 4


class LocalMeasurer:
    """A `Measurer`. Its workers start in the background as soon as it is made."""

    def __init__(
        self,
        setup: Setup,
        stop: threading.Event,
        cpus: Sequence[int] = (),
        gpus: Sequence[int] | None = None,
    ) -> None:
        self.target = setup.target
        self._options = setup.options
        self._workers = LocalWorkers(setup, stop, cpus, gpus)
        self._binaries = sized_cache(_BINARIES_BYTES, _code_bytes)
        self._spent = Spent()
        self._weight_bytes = 0
        self._holds_operands = False

    @cached_property
    def machine(self) -> Mapping[str, Any]:
        return describe_machine(self._options.languages)

    @property
    def wanted(self) -> int:
        # Cores fall idle as the last builds of a batch end, so a batch is several builds deep.
        workers = max(len(self._workers.builders), len(self._workers.runners))
        # With one task, a search that learns sooner gains more than idle cores lose.
        if self._options.kernel:
            return _WANTED_A_WORKER // 2 * workers
        return max(_FEWEST_WANTED, _WANTED_A_WORKER * workers)

    @property
    def build_s(self) -> float:
        return self._spent.build_s

    @property
    def run_s(self) -> float:
        return self._spent.run_s

    def start(self, weight_bytes: int) -> None:
        self._weight_bytes = weight_bytes
        self._workers.await_start(math.inf)
        self._workers.require_started()

    def measure(self, candidates: Sequence[Candidate], deadline: float) -> Iterator[Measurement]:
        jobs = [Job(one.task, [one, *self._yardstick(one)]) for one in candidates]
        with closing(self._finish(jobs, deadline)) as finished:
            for job in finished:
                beside = job.results[1].times_s if 1 in job.results else ()
                result = replace(job.results[0], yardstick_times_s=beside)
                if result.error or (beside and min(result.times_s) > _FINALIST_RATIO * min(beside)):
                    self._binaries.pop(job.key(0), None)
                yield result

    def compare(
        self, task: Task, configs: Sequence[Config], duration_s: float, deadline: float
    ) -> list[Measurement]:
        job = Job(task, [Candidate(task, config) for config in configs], duration_s)
        if not list(self._finish([job], deadline)):
            return []
        return [job.results[at] for at in range(len(configs))]

    def call(
        self, function: str, arguments: Sequence[Any], deadline: float, keep: bool = False
    ) -> Any:
        if self._holds_operands:
            # A whole model needs that memory.
            self._workers.rest()
            self._holds_operands = False
        # The function may time something.
        self._workers.await_start(deadline)
        caller = self._workers.caller
        with ExitStack() as ending:
            ending.callback(caller.close)
            caller.request("call", function, arguments)
            while not self._workers.must_stop(deadline):
                for _, reply in self._workers.replies():
                    if keep and not reply.fault:
                        ending.pop_all()
                    return reply.fault.failure if reply.fault else reply.value
        return None

    def close(self) -> None:
        self._workers.close()

    def _yardstick(self, candidate: Candidate) -> list[Candidate]:
        if candidate.yardstick is None or not self._options.timed:
            return []
        return [Candidate(candidate.task, candidate.yardstick)]

    def _finish(self, jobs: Sequence[Job], deadline: float) -> Generator[Job, None, None]:
        self._workers.caller.close()
        self._holds_operands = True
        batch = Batch(self._workers, jobs, self._binaries, self._weight_bytes)
        return batch.finished_jobs(deadline, self._spent)


def _code_bytes(binary: Binary) -> int:
    return len(binary.code)
