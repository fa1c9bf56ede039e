"""Keeps a fork from happening while another thread holds a lock that the child would need."""

# The hooks that run before a fork run in the reverse of the order in which they were registered.
# These two modules have hooks that take a lock which a holder of `no_fork` may still need, so ours
# must be registered after theirs, and wait first.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

no_fork = threading.RLock()
"""Hold it around work that takes locks of its own, such as an import. A fork waits for it."""

_inner_locks: list[AbstractContextManager[Any]] = []
_held: list[AbstractContextManager[Any]] = []


def hold_across_forks(lock: AbstractContextManager[Any]) -> None:
    """A fork waits for this lock too. Its holders must not ask for `no_fork`."""
    _inner_locks.append(lock)


def after_fork(forget_threads: Callable[[], None]) -> None:
    """Call this in every forked child, where only the forking thread lives on."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=forget_threads)


def _acquire() -> None:
    no_fork.acquire()
    for lock in _inner_locks:
        lock.__enter__()
        _held.append(lock)


def _release() -> None:
    while _held:
        _held.pop().__exit__(None, None, None)
    no_fork.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire, after_in_parent=_release, after_in_child=_release)
