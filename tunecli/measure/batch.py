"""One batch's way through a machine's builders and runners."""

import time
from collections import deque
from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial

from cachetools import LRUCache

from tunecli.measure.local_workers import LocalWorkers
from tunecli.measure.operands import PACKED_BYTES
from tunecli.measure.protocol import Candidate, Measurement
from tunecli.measure.serve import Reply
from tunecli.measure.trials import Built, Timings
from tunecli.measure.worker import Worker
from tunecli.ops.task import Task
from tunecli.schedules.backend import Binary

_GRACE_S = 0.3
"""Work in hand may finish this long after the deadline, which spares a runner's buffers."""


@dataclass(eq=False)
class Job:
    """Configs of one task that are timed together: a trial and its yardstick, or finalists."""

    task: Task
    candidates: Sequence[Candidate]
    duration_s: float | None = None
    """How long to compare finalists for. None for a trial, which ends if its first config fails."""
    results: dict[int, Measurement] = field(default_factory=dict)
    run_s: float = 0.0

    @property
    def open_positions(self) -> list[int]:
        if self.duration_s is None and 0 in self.results:
            return []
        return [at for at in range(len(self.candidates)) if at not in self.results]

    def key(self, position: int) -> Hashable:
        return self.task, frozenset(self.candidates[position].config.items())


@dataclass
class Spent:
    """Wall-clock time."""

    build_s: float = 0.0
    run_s: float = 0.0


class Batch:
    """On a CPU, all cores build until nothing is left, and then time one kernel at a time."""

    def __init__(
        self,
        workers: LocalWorkers,
        jobs: Sequence[Job],
        binaries: LRUCache[Hashable, Binary],
        weight_bytes: int,
    ) -> None:
        self._workers, self._binaries, self._weight_bytes = workers, binaries, weight_bytes
        self._unreported, self._unrun = deque(jobs), deque(jobs)
        self._builds: dict[Hashable, Reply] = {}
        self._handlers: dict[Worker, Callable[[Reply], None]] = {}
        wanted = {job.key(at): job.candidates[at] for job in jobs for at in job.open_positions}
        for key in wanted:
            if binary := binaries.get(key):
                self._builds[key] = Reply(binary)
        self._unbuilt = deque((key, one) for key, one in wanted.items() if key not in self._builds)
        self._unprepared = deque(wanted.values())
        self._packing_allowance = PACKED_BYTES // 2

    def finished_jobs(self, deadline: float, spent: Spent) -> Generator[Job, None, None]:
        """In the order given, so that a seeded run's log is the same each time."""
        give_up_at = None
        try:
            while self._unreported:
                if give_up_at is None and self._workers.must_stop(deadline):
                    give_up_at = time.monotonic() + _GRACE_S
                if give_up_at is None:
                    self._hand_out()
                elif not self._handlers or time.monotonic() > give_up_at:
                    return
                if self._unreported[0].open_positions:
                    self._wait(spent)
                while self._unreported and not self._unreported[0].open_positions:
                    yield self._unreported.popleft()
        finally:
            self._workers.abandon_work()

    def _wait(self, spent: Spent) -> None:
        began, building = time.monotonic(), self._building
        for worker, reply in self._workers.replies():
            self._handlers.pop(worker)(reply)
        if building:
            spent.build_s += time.monotonic() - began
        else:
            spent.run_s += time.monotonic() - began

    @property
    def _building(self) -> bool:
        return bool(self._unbuilt) or any(
            one.busy or one.starting for one in self._workers.builders
        )

    def _hand_out(self) -> None:
        for builder in self._workers.builders:
            if not builder.busy and self._unbuilt:
                key, candidate = self._unbuilt.popleft()
                self._handlers[builder] = partial(self._built, key)
                builder.request("build", candidate.task, candidate.config)
        for runner in self._workers.runners:
            if runner.busy:
                continue
            if self._workers.shares_cores and self._building:
                self._prepare_next(runner)
            elif job := self._next_built_job():
                self._run(runner, job)
        while not self._workers.runners and (job := self._next_built_job()):
            self._ran(job, Reply(Timings("none", [() for _ in job.open_positions])))

    def _built(self, key: Hashable, reply: Reply) -> None:
        self._builds[key] = reply
        if reply.fault is None:
            self._binaries[key] = reply.value

    def _prepare_next(self, runner: Worker) -> None:
        """References and packing take one core, so they are done while the others are building."""
        if self._unprepared and self._packing_allowance > 0:
            candidate = self._unprepared.popleft()
            self._handlers[runner] = self._prepared
            runner.request("prepare", candidate.task, candidate.config)

    def _prepared(self, reply: Reply) -> None:
        # A fault will come again in the trial, which records it.
        self._packing_allowance -= PACKED_BYTES if reply.fault else reply.value

    def _next_built_job(self) -> Job | None:
        while self._unrun:
            job = self._unrun[0]
            if any(job.key(at) not in self._builds for at in job.open_positions):
                return None
            self._unrun.popleft()
            for at in job.open_positions:
                self._record_fault(job, at, self._builds[job.key(at)])
            if job.open_positions:
                return job
        return None

    def _run(self, runner: Worker, job: Job) -> None:
        kernels = [
            Built(job.candidates[at].config, self._builds[job.key(at)].value)
            for at in job.open_positions
        ]
        self._handlers[runner] = partial(self._ran, job, runner=runner)
        if job.duration_s is None:
            runner.request("trial", job.task, kernels, self._weight_bytes)
        else:
            runner.request("compare", job.task, kernels, self._weight_bytes, job.duration_s)

    def _ran(self, job: Job, reply: Reply, runner: Worker | None = None) -> None:
        job.run_s += reply.seconds
        positions = job.open_positions
        if fault := reply.fault:
            self._record_fault(job, positions[fault.progress.subject], reply)
            # A GPU's context is useless after a fault, and an emulator's state is unknown.
            if (
                runner
                and fault.cause == "raised"
                and fault.progress.stage in ("load", "run", "time")
            ):
                runner.close()
            if job.open_positions:
                self._unrun.appendleft(job)
            return
        for at, samples in zip(positions, reply.value.samples, strict=True):
            job.results[at] = Measurement(
                job.candidates[at],
                "ok" if samples else "unmeasured",
                times_s=samples,
                checker=reply.value.checker,
                build_s=self._builds[job.key(at)].seconds,
                run_s=job.run_s,
            )

    def _record_fault(self, job: Job, position: int, reply: Reply) -> None:
        if fault := reply.fault:
            job.results[position] = Measurement(
                job.candidates[position],
                fault.status,
                fault.failure,
                build_s=self._builds[job.key(position)].seconds,
                run_s=job.run_s,
            )
