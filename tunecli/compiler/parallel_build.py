"""Compiles a model's kernels on all cores.

llvmlite lets one thread at a time into LLVM, so the other cores are used through workers.
"""

import logging
import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tunecli.compiler.build_service import Compiler
from tunecli.measure.serve import Reply
from tunecli.measure.worker import Worker, wait_for_news
from tunecli.schedules.backend import backend_for
from tunecli.targets.cpu.cores import usable_cores
from tunecli.targets.target import Target

_logger = logging.getLogger(__name__)
_MOST_WORKERS = 7
_WORTH_STARTING = 50_000
"""Characters of IR, after which there are likely to be many more."""
_WORTH_WAITING = 300_000
"""LLVM gets through these in about the time that a worker takes to start."""
_started: ContextVar[dict[Target, list[Worker]]] = ContextVar("started")


def _workers_for(target: Target) -> list[Worker]:
    service, compiler = f"{Compiler.__module__}:{Compiler.__name__}", backend_for(target).compiler
    return [Worker(service, [compiler]) for _ in range(min(usable_cores() - 1, _MOST_WORKERS))]


@contextmanager
def workers_started(target: Target) -> Iterator[None]:
    """The first build in the block finds its workers ready, rather than starting them itself."""
    workers = _workers_for(target)
    token = _started.set({target: list(workers)})
    try:
        for worker in workers:
            worker.start()
        yield
    finally:
        _started.reset(token)
        for worker in workers:
            worker.close()


class ParallelBuild:
    """Add modules as they are rendered, then collect their objects. Close it afterwards."""

    def __init__(self, target: Target) -> None:
        self._backend = backend_for(target)
        self._objects: list[bytes] = []
        self._waiting: deque[tuple[int, str]] = deque()
        """Each with its place among the objects."""
        self._characters = 0
        self._batches: dict[Worker, dict[int, str]] = {}
        started = _started.get({})
        self._workers = started.pop(target) if target in started else _workers_for(target)

    def add(self, text: str) -> None:
        self._characters += len(text)
        self._waiting.append((len(self._objects), text))
        self._objects.append(b"")
        self._share_out(len(self._workers) + 1)

    def objects(self) -> tuple[bytes, ...]:
        """One for every module so far, in order."""
        while self._waiting or self._batches:
            if self._waiting:
                place, text = self._waiting.pop()
                self._objects[place] = self._backend.compile(text)
            else:
                wait_for_news(self._batches)
            # Batches shrink with the queue, so that all end together.
            self._share_out(2 * len(self._workers) + 1)
        return tuple(self._objects)

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()
        while self._batches:
            self._waiting.extend(self._batches.popitem()[1].items())

    def _share_out(self, shares: int) -> None:
        """Workers are seen to only between modules, so each gets a share of all that wait."""
        for worker in list(self._workers) if self._characters > _WORTH_STARTING else ():
            if not worker.start_fault:
                worker.start()
            if reply := worker.poll():
                self._collect(worker, reply)
            backlog = sum(len(text) for _, text in self._waiting)
            is_free = not worker.busy and (not worker.starting or backlog > _WORTH_WAITING)
            if worker in self._workers and self._waiting and is_free:
                count = math.ceil(len(self._waiting) / shares)
                batch = self._batches[worker] = dict(self._waiting.popleft() for _ in range(count))
                worker.request("compile", list(batch.values()))

    def _collect(self, worker: Worker, reply: Reply) -> None:
        batch, fault = self._batches.pop(worker), reply.fault
        if fault is None:
            for place, code in zip(batch, reply.value, strict=True):
                self._objects[place] = code
        elif fault.progress.stage == "compile" and fault.signal != "SIGKILL":
            # Trying again here could end the caller's process too.
            raise RuntimeError(f"LLVM failed on a kernel: {fault.message}\n{fault.traceback}")
        else:
            _logger.warning("compiling with one core fewer, as a worker failed: %s", fault.message)
            self._workers.remove(worker)
            self._waiting.extend(batch.items())
