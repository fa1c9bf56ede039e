"""Sharing candidates out among a cluster's workers."""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tunecli.errors import UsageError
from tunecli.measure.batch import Spent
from tunecli.measure.cluster.workers import ClusterWorker, ClusterWorkers, Request
from tunecli.measure.local_workers import builder_count
from tunecli.measure.protocol import Candidate, Measurement, MeasureOptions
from tunecli.measure.services import Setup
from tunecli.ops.task import Task
from tunecli.records.types import Failure
from tunecli.schedules.plugins import Plugin
from tunecli.schedules.template import Config
from tunecli.targets.codec import decode_target

ATTEMPTS = 3
BATCHES_AHEAD = 2
"""A worker has its next batch in hand, so it never waits for the network."""
CANDIDATES_A_BUILDER = 4
"""In one batch, which shares out the milliseconds that Dask takes for each task."""

_LOST = Failure("cluster", f"the worker was lost during each of {ATTEMPTS} attempts")


class ClusterMeasurer:
    """A `Measurer`. Making one waits until the workers have detected the target."""

    def __init__(
        self,
        address: str,
        target_text: str,
        threads: int | None,
        options: MeasureOptions,
        plugins: tuple[Plugin, ...],
        stop: threading.Event,
    ) -> None:
        # Given no address, Dask would start a cluster of its own.
        if not address.strip():
            raise UsageError("--cluster is empty; give the scheduler's address, as tcp://HOST:8786")
        self._stop = stop
        self._workers = ClusterWorkers(address.strip(), target_text, threads, options)
        try:
            while (model := self._workers.model) is None:
                if stop.is_set():
                    raise KeyboardInterrupt
                self._workers.advance()
        except BaseException:
            self.close()
            raise
        self.target = decode_target(model["target"])
        self.machine: Mapping[str, Any] = model["machine"]
        self._setup = Setup(self.target, options, plugins)
        self._waiting: deque[tuple[Candidate, int]] = deque()
        """Each with the number of times that it has been lost."""
        self._finished: deque[Measurement] = deque()
        self._in_flight = 0
        self._spent, self._worked = Spent(), Spent()

    @property
    def wanted(self) -> int:
        return max(1, 2 * self._held - self._in_flight)

    @property
    def build_s(self) -> float:
        return self._spent.build_s

    @property
    def run_s(self) -> float:
        return self._spent.run_s

    def start(self, weight_bytes: int) -> None:
        self._workers.open(self._setup, weight_bytes)
        while not self._workers.ready and not self._stop.is_set():
            self._workers.advance()

    def measure(self, candidates: Sequence[Candidate], deadline: float) -> Iterator[Measurement]:
        self._waiting.extend((candidate, 0) for candidate in candidates)
        self._in_flight += len(candidates)
        answered = False
        while self._in_flight:
            self._hand_out()
            if self._finished:
                self._in_flight -= 1
                answered = True
                yield self._finished.popleft()
            elif self._must_stop(deadline):
                self._abandon()
            elif candidates and answered and self._in_flight <= self._held:
                # The workers have enough in hand to last while the caller proposes more.
                return
            else:
                self._wait()

    def compare(
        self, task: Task, configs: Sequence[Config], duration_s: float, deadline: float
    ) -> list[Measurement]:
        result, worker = self._on_one_worker(deadline, "compare", task, configs, duration_s)
        if result is _LOST:
            return [Measurement(Candidate(task, one), "device_error", _LOST) for one in configs]
        return [replace(measurement, worker=worker) for measurement in result or []]

    def call(
        self, function: str, arguments: Sequence[Any], deadline: float, keep: bool = False
    ) -> Any:
        return self._on_one_worker(deadline, "call", function, arguments, keep)[0]

    def close(self) -> None:
        self._workers.close()

    @property
    def _held(self) -> int:
        """The candidates that the workers can have in hand."""
        return BATCHES_AHEAD * max(sum(map(_batch_size, self._workers.ready)), CANDIDATES_A_BUILDER)

    def _must_stop(self, deadline: float) -> bool:
        return self._stop.is_set() or time.monotonic() >= deadline

    def _abandon(self) -> None:
        self._workers.withdraw_work()
        self._waiting.clear()
        self._in_flight = 0

    def _wait(self) -> None:
        """The wait is put down to building and running as the workers' own time is."""
        began = time.monotonic()
        self._workers.advance()
        waited_s, worked_s = time.monotonic() - began, self._worked.build_s + self._worked.run_s
        building = self._worked.build_s / worked_s if worked_s else 1.0
        self._spent.build_s += waited_s * building
        self._spent.run_s += waited_s * (1 - building)

    def _hand_out(self) -> None:
        for depth in range(BATCHES_AHEAD):
            if not self._waiting:
                return
            # A worker that takes turns gets one batch, or its turn would never end.
            workers = [
                worker for worker in self._free_workers(depth) if not (depth and worker.rivals)
            ]
            even_share = math.ceil(len(self._waiting) / max(len(workers), 1))
            for worker in workers:
                if self._waiting and worker.has_turn:
                    self._send(worker, min(_batch_size(worker), even_share, len(self._waiting)))

    def _send(self, worker: ClusterWorker, count: int) -> None:
        batch = [self._waiting.popleft() for _ in range(count)]
        request = Request(partial(self._measured, worker), partial(self._lost, worker, batch))
        self._workers.ask(worker, request, "measure", [candidate for candidate, _ in batch])

    def _free_workers(self, depth: int) -> list[ClusterWorker]:
        workers = [worker for worker in self._workers.ready if len(worker.requests) == depth]
        return sorted(workers, key=lambda worker: worker.asked_at)

    def _measured(self, worker: ClusterWorker, measurements: Sequence[Measurement]) -> None:
        for measurement in measurements:
            self._worked.build_s += measurement.build_s
            self._worked.run_s += measurement.run_s
            self._finished.append(replace(measurement, worker=worker.name))

    def _lost(self, worker: ClusterWorker, batch: Sequence[tuple[Candidate, int]]) -> None:
        for candidate, losses in batch:
            if losses + 1 < ATTEMPTS:
                self._waiting.appendleft((candidate, losses + 1))
            else:
                self._finished.append(
                    Measurement(candidate, "device_error", _LOST, worker=worker.name)
                )

    def _on_one_worker(self, deadline: float, method: str, *arguments: Any) -> tuple[Any, str]:
        """The result and the worker's name. The result is None if time ran out, or `_LOST`."""
        results: list[Any] = []
        attempts, request, worker = 0, Request(results.append), None
        while not results:
            if self._must_stop(deadline):
                self._abandon()
                return None, ""
            if worker is None or request not in worker.requests:
                if attempts == ATTEMPTS:
                    return _LOST, ""
                # The one that was asked last, so that all finalists meet on the same worker.
                free = [one for one in self._free_workers(0) if one.has_turn]
                if worker := free[-1] if free else None:
                    attempts, request = attempts + 1, Request(results.append)
                    self._workers.ask(
                        worker, request, method, *arguments, deadline - time.monotonic()
                    )
            self._workers.advance()
        return results[0], worker.name if worker else ""


def _batch_size(worker: ClusterWorker) -> int:
    cores = len(worker.share.cpus) or worker.survey["machine"]["cpu"]["usable_cores"]
    return CANDIDATES_A_BUILDER * builder_count(cores)
