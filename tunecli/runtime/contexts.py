"""Shares a loaded model's cores out among the threads that call it."""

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
    """The arenas and the threads of one run at a time."""

    def __init__(self, code: LoadedCode, arenas: int, threads: int) -> None:
        self.pool = Pool(code, threads)
        self.arenas = np.zeros((arenas, 2), np.int64)
        self.frames: dict[Any, Any] = {}
        """What each executor that shares it keeps here between runs."""
        self._release = weakref.finalize(self, _release, code, self.arenas)
        self._release.atexit = False

    def close(self) -> None:
        self.pool.close()
        self.frames.clear()
        self._release()


class Contexts:
    """A lone caller gets `threads` threads. Several split the cores, and beyond those they wait."""

    _crowd: int
    """The most callers that there have lately been at once."""
    _crowded_at: float

    def __init__(self, code: LoadedCode, arenas: int, threads: int, cores: int) -> None:
        self._code, self._arenas, self._threads, self._cores = code, arenas, threads, cores
        self._forget_callers()
        _all.add(self)

    def take(self) -> CpuContext:
        """The calling thread's, until it calls `give`."""
        caller = threading.get_ident()
        with self._lock:
            busy, queue, threads = self._busy, self._queue, self._threads
            if busy or queue or self._crowd > 1:
                # Ctrl-C can come between a run and its `give`, and must not cost cores for good.
                busy.pop(caller, None)
                self._count_callers(len(busy) + len(queue) + 1)
                if not self._free() or (queue and time.monotonic() - queue[0][0] > _PATIENCE_S):
                    self._wait_in_turn()
                threads = min(threads, self._cores // self._crowd or 1, self._free())
            if self._idle and self._idle[-1].pool.threads == threads:
                context = self._idle.pop()
            else:
                context = self._resized(threads)
            busy[caller] = context
            return context

    def give(self) -> None:
        """It does nothing where `take` was interrupted, or came before a fork."""
        with self._lock:
            if self._crowd > 1:
                self._count_callers(len(self._busy) + len(self._queue))
            if context := self._busy.pop(threading.get_ident(), None):
                self._idle.append(context)
            if self._queue:
                self._queue[0][1].notify()
            if self._closing:
                self._all_idle.notify_all()

    def close(self) -> None:
        """Wait for the runs in progress, join the threads and free the arenas."""
        with self._lock:
            self._closing = True
            self._busy.pop(threading.get_ident(), None)
            self._all_idle.wait_for(lambda: not self._busy)
            while self._idle:
                self._idle.pop().close()

    def _free(self) -> int:
        return self._cores - sum([context.pool.threads for context in self._busy.values()])

    def _count_callers(self, callers: int) -> None:
        now = time.monotonic()
        if callers >= self._crowd or now - self._crowded_at > _CROWD_LASTS_S:
            self._crowd, self._crowded_at = max(callers, 1), now

    def _wait_in_turn(self) -> None:
        turn = (time.monotonic(), threading.Condition(self._lock))
        try:
            self._queue.append(turn)
            turn[1].wait_for(lambda: self._free() and self._queue[0] is turn)
        finally:
            self._queue.remove(turn)
            if self._queue:
                self._queue[0][1].notify()

    def _resized(self, threads: int) -> CpuContext:
        """The shares have changed, so idle contexts give their threads up too."""
        for context in self._idle:
            context.pool.close()
        if not self._idle:
            return CpuContext(self._code, self._arenas, threads)
        self._idle[-1].pool = Pool(self._code, threads)
        return self._idle.pop()

    def _forget_callers(self) -> None:
        self._lock = threading.Lock()
        self._all_idle = threading.Condition(self._lock)
        self._idle: list[CpuContext] = []
        self._busy: dict[int, CpuContext] = {}
        """By thread."""
        self._queue: deque[tuple[float, threading.Condition]] = deque()
        self._crowd, self._crowded_at, self._closing = 1, 0.0, False


def _release(code: LoadedCode, arenas: Any) -> None:
    release = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(code[RELEASE])
    release(arenas.ctypes.data, len(arenas))


def _after_fork() -> None:
    for contexts in _all:
        contexts._forget_callers()


_all: weakref.WeakSet[Contexts] = weakref.WeakSet()
after_fork(_after_fork)
