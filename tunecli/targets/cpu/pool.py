"""The thread pool as Python sees it: a table of kernels, run in one native call."""

import ctypes
import os
import threading
import weakref
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from tunecli.ops.task import Array
from tunecli.targets.cpu.compile import compile_object
from tunecli.targets.cpu.cores import cpus_for, threads_started_on
from tunecli.targets.cpu.loader import LoadedCode
from tunecli.targets.cpu.pool_code import RUN, START, STOP, pool_bytes, pool_module
from tunecli.targets.forks import after_fork
from tunecli.targets.memory import aligned_zeros
from tunecli.targets.target import CpuTarget

POOL_SYMBOLS = (START, RUN, STOP)

_ADDRESS, _COUNT = ctypes.c_void_p, ctypes.c_int64


@cache
def pool_object(target: CpuTarget) -> bytes:
    return compile_object(target, pool_module(target))


class StepTable:
    """Kernels in order, each an address with the addresses of its operands and its scratch.

    Between runs, `kernels[step]` and `arguments[starts[step] + position]` may be changed in place.
    The caller keeps the code and the memory alive.
    """

    def __init__(self, steps: Sequence[tuple[int, Sequence[int]]]) -> None:
        self.count = len(steps)
        self.arguments = np.array([one for _, addresses in steps for one in addresses], np.uint64)
        self.starts = np.cumsum([0, *(len(addresses) for _, addresses in steps)])[:-1]
        self._entries = np.zeros((self.count, 2), np.uint64)
        self._entries[:, 1] = self.arguments.ctypes.data + 8 * self.starts
        self.kernels = self._entries[:, 0]
        self.kernels[:] = [kernel for kernel, _ in steps]
        self.address = self._entries.ctypes.data


class Pool:
    """Runs kernels that were built for `threads` threads or more. `code` holds a `pool_object`.

    Runs from several Python threads take turns. After a fork the child starts its own threads.
    """

    def __init__(self, code: bytes | LoadedCode, threads: int) -> None:
        self.threads = threads
        self._library = LoadedCode([code], POOL_SYMBOLS) if isinstance(code, bytes) else code
        signature = ctypes.CFUNCTYPE(None, _ADDRESS, _ADDRESS, _COUNT, _COUNT, _ADDRESS)
        self._run = signature(self._library[RUN])
        self._turn = threading.RLock()
        self._join: weakref.finalize[Any, Pool] | None = None
        _pools.add(self)

    def run(self, table: StepTable, repeats: int = 1) -> None:
        self._call(table, repeats, None)

    def time(self, table: StepTable, repeats: int = 1) -> Array:
        """Seconds for each repeat (rows) and step. The first step may include waking the pool."""
        nanoseconds = np.zeros((repeats, table.count), np.int64)
        self._call(table, repeats, nanoseconds.ctypes.data)
        return nanoseconds * 1e-9

    def close(self) -> None:
        """Join the threads. Another run would start them again."""
        with self._turn:
            join, self._join = self._join, None
            if join is not None:
                join()

    def address(self) -> int:
        """Of the started pool, for generated code that runs it, and that must take turns itself."""
        if self._join is None:
            self._start_threads()
        return self._state

    def _call(self, table: StepTable, repeats: int, times: int | None) -> None:
        with self._turn:
            self._run(self.address(), table.address, table.count, repeats, times)

    def _start_threads(self) -> None:
        state = aligned_zeros(pool_bytes(self.threads))
        # The finaliser holds the code and the state until the threads have left them. It comes
        # first in case of Ctrl-C, and not at exit, when a daemon thread may be in mid-run.
        join = weakref.finalize(self, _stop, self._library, state, self._turn, os.getpid())
        join.atexit = False
        start = ctypes.CFUNCTYPE(_COUNT, _ADDRESS, _COUNT)(self._library[START])
        with threads_started_on(cpus_for(self.threads)):
            start(state.ctypes.data, self.threads)
        self._state, self._join = state.ctypes.data, join

    def _forget_threads(self) -> None:
        self._turn, self._join = threading.RLock(), None


def _stop(library: LoadedCode, state: Array, turn: "threading.RLock", process: int) -> None:
    if process == os.getpid():
        with turn:
            ctypes.CFUNCTYPE(None, _ADDRESS)(library[STOP])(state.ctypes.data)


def _after_fork() -> None:
    for pool in _pools:
        pool._forget_threads()


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
after_fork(_after_fork)
