"""Inside a worker: make one service, and answer calls of its methods until the pipe closes."""

import faulthandler
import os
import pickle
import pkgutil
import resource
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import psutil

from tunecli.errors import InvalidScheduleError, TunecliError
from tunecli.measure.stages import (
    START_TIMEOUT_S,
    Cause,
    Fault,
    StageBoard,
    StageTimeoutError,
    WrongAnswerError,
)
from tunecli.targets.cpu import system

STACK_SIGNAL = signal.SIGUSR1
"""Makes a worker print where it is."""
LONGEST_TEXT = 8000

_WARM_UP_REQUESTS = 8
_GROWTH_BYTES = 40 << 20


@dataclass(frozen=True)
class Reply:
    value: Any = None
    fault: Fault | None = None
    seconds: float = 0.0
    worn_out: bool = False
    """The worker has grown, and should be replaced."""


class _Server:
    def __init__(self, connection: Connection, board: StageBoard) -> None:
        self._connection, self._board = connection, board
        self._service: Any = None
        self._requests = 0
        self._usual_bytes = 0

    def serve(self) -> None:
        self._answer(partial(self._start, self._connection.recv_bytes()))
        while True:
            self._answer(partial(self._call, self._connection.recv_bytes()))

    def _start(self, request: bytes) -> None:
        service, arguments = pickle.loads(request)
        self._service = pkgutil.resolve_name(service)(self._board, *arguments)

    def _call(self, request: bytes) -> Any:
        self._board.reset("start", START_TIMEOUT_S)
        method, arguments = pickle.loads(request)
        return getattr(self._service, method)(*arguments)

    def _answer(self, work: Callable[[], Any]) -> None:
        began = time.monotonic()
        try:
            value = work()
            self._board.require_in_time()
            self._board.reset(self._board.read().stage)
            reply = pickle.dumps(Reply(value, None, time.monotonic() - began, self._worn_out()))
        except BaseException as error:  # A template may even call sys.exit.
            reply = pickle.dumps(Reply(None, self._fault(error), time.monotonic() - began))
        self._connection.send_bytes(reply)

    def _fault(self, error: BaseException) -> Fault:
        progress = self._board.read()
        self._board.reset(progress.stage)
        text = shorten("".join(traceback.format_exception(error)))
        if isinstance(error, StageTimeoutError):
            return Fault.late(progress, text)
        cause: Cause = "refused" if isinstance(error, InvalidScheduleError) else "raised"
        message = "".join(traceback.format_exception_only(error)).strip()
        if isinstance(error, TunecliError | WrongAnswerError):
            message = str(error)
        return Fault(
            "wrong" if isinstance(error, WrongAnswerError) else cause,
            progress,
            shorten(message),
            text,
        )

    def _worn_out(self) -> bool:
        """Whether memory has leaked, as LLVM's does. The service's own caches do not count."""
        self._requests += 1
        if self._requests <= _WARM_UP_REQUESTS:
            self._usual_bytes = max(self._usual_bytes, self._loose_bytes())
            return False
        if self._loose_bytes() <= self._usual_bytes + _GROWTH_BYTES:
            return False
        system.trim_heap()
        return self._loose_bytes() > self._usual_bytes + _GROWTH_BYTES

    def _loose_bytes(self) -> int:
        resident = psutil.Process().memory_info().rss
        return max(resident - getattr(self._service, "held_bytes", 0), 0)


def shorten(text: str) -> str:
    """The start and the end of a text that would swell the log."""
    half = LONGEST_TEXT // 2
    return text if len(text) <= LONGEST_TEXT else f"{text[:half]}\n[...]\n{text[-half:]}"


def _die_with_parent(lifeline: int) -> None:
    """Only the parent holds the other end of this pipe, and it never writes."""
    # The kernel sends this signal itself, so it works even if a hang holds the GIL.
    system.kill_group_on_close(lifeline)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def main(connection: int, lifeline: int, board: int) -> None:
    for descriptor in (connection, lifeline, board):
        os.set_inheritable(descriptor, False)
    _die_with_parent(lifeline)
    # Crashes are expected here: they must not fill the disk, nor get the parent killed for memory.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    system.volunteer_for_oom_killer()
    faulthandler.enable(all_threads=False)
    faulthandler.register(STACK_SIGNAL, all_threads=False)
    with suppress(EOFError, ConnectionError):
        _Server(Connection(connection), StageBoard(board)).serve()


if __name__ == "__main__":
    # Pickles must name this module, not __main__.
    from tunecli.measure import serve

    serve.main(*map(int, sys.argv[1:]))
