"""A child process that does one request at a time, and is replaced when it dies or hangs."""

import logging
import os
import signal
import socket
import struct
import subprocess
import time
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import psutil

from tunecli.measure.serve import LONGEST_TEXT, STACK_SIGNAL, Reply
from tunecli.measure.stages import START_TIMEOUT_S, Fault, Progress, StageBoard
from tunecli.targets.child_python import python_command, python_environment
from tunecli.targets.cpu import system

logger = logging.getLogger(__name__)

POLL_S = 0.1
ANSWER_S = 3
"""How long a worker that has started may leave a request untouched, or stay stopped."""
_STACK_WAIT_S = 1.0
_PAUSE_S = 0.02
_EXIT_WAIT_S = 1.0


class _Process:
    """One life of a worker. Its files have no names, so nothing is left behind."""

    def __init__(self, cpus: Sequence[int]) -> None:
        with ExitStack() as kept, ExitStack() as given:
            self._output = kept.enter_context(system.nameless_file())
            board = given.enter_context(system.nameless_file())
            board.truncate(StageBoard.SIZE)
            self.board = StageBoard(board.fileno())
            kept.callback(self.board.close)
            self.board.reset("start", START_TIMEOUT_S)
            near, far = socket.socketpair()
            # A message larger than the socket's buffer would wait for a frozen child for ever.
            near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", ANSWER_S, 0))
            self.connection = kept.enter_context(Connection(near.detach()))
            watched, held = os.pipe()
            kept.callback(os.close, held)
            given.callback(os.close, watched)
            descriptors = (given.enter_context(far).fileno(), watched, board.fileno())
            self.child = subprocess.Popen(
                python_command("tunecli.measure.serve", *map(str, descriptors)),
                env={**python_environment(), "PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=descriptors,
                # Ctrl-C is for the parent, which decides what becomes of the work in hand.
                start_new_session=True,
            )
            self.end = weakref.finalize(self, _end, self.child, kept.pop_all(), os.getpid())
        if cpus:
            system.set_affinity(self.child.pid, cpus)

    def is_stopped(self) -> bool:
        with suppress(psutil.Error):
            return psutil.Process(self.child.pid).status() == psutil.STATUS_STOPPED
        return False

    def await_output(self, patience_s: float) -> None:
        """Wait until the child has printed something, and has paused."""
        deadline, size = time.monotonic() + patience_s, 0
        while time.monotonic() < deadline:
            time.sleep(_PAUSE_S)
            before, size = size, os.fstat(self._output.fileno()).st_size
            if size and size == before:
                return

    def take_output(self) -> str:
        """The end of what the child has printed since the last call."""
        size = self._output.seek(0, os.SEEK_END)
        if not size:
            return ""
        self._output.seek(max(size - LONGEST_TEXT, 0))
        text = self._output.read().decode(errors="replace")
        self._output.truncate(0)
        self._output.seek(0)
        return text.partition("\nExtension modules:")[0].strip()


class Worker:
    """Runs methods of `service(board, *arguments)`, named as `"module:name"`, in a child.

    Nothing here blocks: make a `request`, and `poll` until it gives the reply.
    """

    def __init__(self, service: str, arguments: Sequence[Any], cpus: Sequence[int] = ()) -> None:
        self._service, self._cpus = (service, tuple(arguments)), cpus
        self._process: _Process | None = None
        self._ready = False
        self._request: tuple[str, tuple[Any, ...]] | None = None
        self._asked_at = 0.0
        self._may_retry = True
        self.start_fault: Fault | None = None
        """Why the last start failed, if it did."""
        self.failed_starts = 0
        """In a row."""

    @property
    def busy(self) -> bool:
        return self._request is not None

    @property
    def starting(self) -> bool:
        return self._process is not None and not self._ready

    @property
    def connection(self) -> Connection | None:
        """What becomes readable when there is news."""
        return self._process.connection if self._process and (self.busy or self.starting) else None

    def start(self) -> None:
        """Start a child unless one is alive."""
        if self._process and self._ready and self._process.child.poll() is not None:
            self._end_process()
        if self._process is None:
            try:
                self._process = _Process(self._cpus)
            except OSError as error:
                progress = Progress(0, 0, 0, "start")
                self._note_start(Fault("raised", progress, f"cannot start a process: {error}"))
                return
            self._asked_at = time.monotonic()
            self._send(self._process, self._service)

    def request(self, method: str, *arguments: Any) -> None:
        self.start()
        self._request, self._may_retry = (method, arguments), True
        if self._process and self._ready:
            self._send_request(self._process)

    def poll(self) -> Reply | None:
        """The reply to the request, once there is one."""
        process = self._process
        if process is None:
            reply = Reply(fault=self.start_fault)
        elif not (self.busy or self.starting) or (news := self._news(process)) is None:
            return None
        elif self._ready:
            reply = news
            if reply.worn_out:
                self._end_process()
        else:
            reply = news
            self._note_start(reply.fault)
            if reply.fault is None:
                self._send_request(process)
                return None
        asked, self._request = self.busy, None
        return reply if asked else None

    def close(self) -> None:
        """Kill the child and forget the request. Another request starts a new one."""
        self._request = None
        self._end_process()

    def _end_process(self) -> None:
        process, self._process, self._ready = self._process, None, False
        if process:
            process.end()

    def _note_start(self, fault: Fault | None) -> None:
        self.start_fault, self._ready = fault, fault is None
        self.failed_starts = self.failed_starts + 1 if fault else 0
        if fault:
            self._end_process()

    def _send_request(self, process: _Process) -> None:
        if self._request is not None:
            self._asked_at = time.monotonic()
            process.board.reset("queued", ANSWER_S if self._may_retry else START_TIMEOUT_S)
            self._send(process, self._request)

    def _send(self, process: _Process, message: object) -> None:
        # If the child has died, the next poll says how.
        with suppress(OSError):
            process.connection.send(message)

    def _news(self, process: _Process) -> Reply | None:
        progress, now = process.board.read(), time.monotonic()
        overdue, gone = now > progress.deadline, process.child.poll() is not None
        if process.connection.poll():
            try:
                reply: Reply = process.connection.recv()
            except (EOFError, OSError):
                gone = True
            else:
                if output := process.take_output():
                    logger.debug("a worker printed: %s", output)
                return reply
        stopped = (overdue or now > self._asked_at + ANSWER_S) and process.is_stopped()
        untouched = (gone or overdue) and process.board.read().stage == "queued"
        # Neither is the request's doing, unless it happens to a second worker too.
        if (stopped or untouched) and self._may_retry:
            logger.debug("a worker did not answer, and is replaced")
            self._may_retry = False
            self._end_process()
            self.start()
            return None
        if gone:
            return self._lose(_death(process))
        return self._lose(_hang(process, progress)) if overdue else None

    def _lose(self, fault: Fault) -> Reply:
        seconds = time.monotonic() - self._asked_at if self._ready else 0.0
        return Reply(fault=fault, seconds=seconds, worn_out=True)


def wait_for_news(workers: Iterable[Worker]) -> None:
    """Sleep until a worker has something to say, or it is time to look at the clocks again."""
    wait([connection for worker in workers if (connection := worker.connection)], POLL_S)


def _death(process: _Process) -> Fault:
    with suppress(subprocess.TimeoutExpired):
        process.child.wait(_EXIT_WAIT_S)
    code, name = process.child.returncode, None
    if code is None:
        message = "the worker closed its pipe"
    elif code >= 0:
        message = f"the worker exited with status {code}"
    else:
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        hint = "; the system may have run out of memory" if name == "SIGKILL" else ""
        message = f"the worker was killed by {name} ({signal.strsignal(-code)}){hint}"
    return Fault(
        "died", process.board.read(), message, f"{message}\n{process.take_output()}".strip(), name
    )


def _hang(process: _Process, progress: Progress) -> Fault:
    process.child.send_signal(STACK_SIGNAL)
    process.await_output(_STACK_WAIT_S)
    return Fault.late(
        progress, f"the worker was ended with SIGKILL\n{process.take_output()}".strip()
    )


def _end(child: "subprocess.Popen[bytes]", resources: ExitStack, parent: int) -> None:
    if parent != os.getpid():
        return
    with resources:
        if child.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            child.wait(_EXIT_WAIT_S)
