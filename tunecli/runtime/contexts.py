"""Shares the process's cores out among the threads that call its models."""

import ctypes
import threading
import time
import weakref
from collections import deque
from typing import Any

import numpy as np

from tunecli.targets.cpu.interpreter_code import RELEASE
from tunecli.targets.cpu.loader import LoadedCode
from tunecli.targets.cpu.pool import Pool
from tunecli.targets.forks import after_fork

_CROWD_LASTS_S = 0.02
"""A caller that is between two calls still counts for this long."""
_PATIENCE_S = 0.03
"""A running thread may take a free core ahead of a sleeping one that has waited less than this.

On a busy machine, handing the core over after every call leaves it unused for half the time.
"""


class CpuContext:
    """The arenas of one run at a time, and the threads that it was last given."""

    pool: Pool

    def __init__(self, code: LoadedCode, arenas: int) -> None:
        self.arenas = np.zeros((arenas, 2), np.int64)
        self.frames: dict[Any, Any] = {}
        """What each executor that shares it keeps here between runs."""
        self._release = weakref.finalize(self, _release, code, self.arenas)
        self._release.atexit = False

    def close(self) -> None:
        """The threads are joined with the last context that has them."""
        vars(self).pop("pool", None)
        self.frames.clear()
        self._release()


class _Process:
    """The thread pools, which all models share.

    A pool's threads spin for a while after a run. With a pool for each model, they would do so on
    the cores that the next model of a pipeline needs.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.busy: dict[int, Pool] = {}
        """By calling thread."""
        self.idle: list[weakref.ref[Pool]] = []
        """The last one used is last. Contexts own them."""
        self.crowd, self._crowded_at = 1, 0.0
        """The most callers that there have lately been at once."""

    def pool(self, code: LoadedCode, threads: int) -> Pool:
        if self.idle and (pool := self.idle[-1]()) and pool.threads == threads:
            self.idle.pop()
            return pool
        for position in range(len(self.idle) - 1, -1, -1):
            pool = self.idle[position]()
            if pool is None or pool.threads == threads:
                del self.idle[position]
                if pool is not None:
                    return pool
        # The shares have changed, so the idle pools give their threads up until they are needed.
        for pool in filter(None, [reference() for reference in self.idle]):
            pool.close()
        return Pool(code, threads)

    def count_callers(self, callers: int) -> None:
        now = time.monotonic()
        if callers >= self.crowd or now - self._crowded_at > _CROWD_LASTS_S:
            self.crowd, self._crowded_at = max(callers, 1), now


class Contexts:
    """A lone caller gets `threads` threads. Several split the cores, whichever models they call.

    Beyond the cores, a model's callers wait in turn. They never wait for another model, whose call
    may take far longer than theirs.
    """

    def __init__(self, code: LoadedCode, arenas: int, threads: int, cores: int) -> None:
        self._code, self._arenas, self._threads, self._cores = code, arenas, threads, cores
        self._forget_callers()
        _all.add(self)

    def take(self) -> CpuContext:
        """The calling thread's, until it calls `give`."""
        caller, process = threading.get_ident(), _process
        with process.lock:
            queue, threads = self._queue, self._threads
            if process.busy or self._busy or queue or process.crowd > 1:
                # Ctrl-C can come between a run and its `give`, and must not cost cores for good.
                process.busy.pop(caller, None)
                self._busy.pop(caller, None)
                process.count_callers(len(process.busy) + len(queue) + 1)
                if not self._free() or (queue and time.monotonic() - queue[0][0] > _PATIENCE_S):
                    self._wait_in_turn()
                threads = min(threads, self._cores // process.crowd or 1, self._free())
            context = self._idle.pop() if self._idle else CpuContext(self._code, self._arenas)
            context.pool = process.pool(self._code, threads)
            self._busy[caller] = context
            process.busy[caller] = context.pool
            return context

    def give(self) -> None:
        """It does nothing where `take` was interrupted, or came before a fork."""
        caller, process = threading.get_ident(), _process
        with process.lock:
            if process.crowd > 1:
                process.count_callers(len(process.busy) + len(self._queue))
            if pool := process.busy.pop(caller, None):
                process.idle.append(weakref.ref(pool))
            if context := self._busy.pop(caller, None):
                self._idle.append(context)
            if self._queue:
                self._queue[0][1].notify()
            if self._closing:
                self._all_idle.notify_all()

    def close(self) -> None:
        """Wait for the runs in progress, free the arenas, and let go of the threads."""
        with _process.lock:
            self._closing = True
            if self._busy.pop(threading.get_ident(), None):
                _process.busy.pop(threading.get_ident(), None)
            self._all_idle.wait_for(lambda: not self._busy)
            while self._idle:
                self._idle.pop().close()

    def _free(self) -> int:
        free = self._cores - sum([pool.threads for pool in _process.busy.values()])
        return max(free, 0 if self._busy else 1)

    def _wait_in_turn(self) -> None:
        turn = (time.monotonic(), threading.Condition(_process.lock))
        try:
            self._queue.append(turn)
            turn[1].wait_for(lambda: self._free() and self._queue[0] is turn)
        finally:
            self._queue.remove(turn)
            if self._queue:
                self._queue[0][1].notify()

    def _forget_callers(self) -> None:
        self._all_idle = threading.Condition(_process.lock)
        self._idle: list[CpuContext] = []
        self._busy: dict[int, CpuContext] = {}
        """By thread."""
        self._queue: deque[tuple[float, threading.Condition]] = deque()
        self._closing = False


def _release(code: LoadedCode, arenas: Any) -> None:
    release = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(code[RELEASE])
    release(arenas.ctypes.data, len(arenas))


def _after_fork() -> None:
    global _process
    _process = _Process()
    for contexts in _all:
        contexts._forget_callers()


_process = _Process()
_all: weakref.WeakSet[Contexts] = weakref.WeakSet()
after_fork(_after_fork)
