"""Turning SIGINT and SIGTERM into an orderly stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from tunecli.records.writer import resume_command


class Interrupted(KeyboardInterrupt):
    """A signal ended the run. The log is whole, and can be resumed."""

    def __init__(self, cause: signal.Signals, log: Path) -> None:
        super().__init__(f"stopped by {cause.name}; to go on, run: {resume_command(log)}")
        self.signal = cause
        self.log = log


class Stop(threading.Event):
    """Set by the first signal, so that no line is half recorded. A second one does not wait."""

    signal: "signal.Signals | None" = None

    @contextmanager
    def on_signals(self) -> Iterator[None]:
        # Only the main thread may have handlers, and only it is ever interrupted.
        main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if main else ()
        previous = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self.signal is not None:
            raise KeyboardInterrupt
        self.signal = signal.Signals(number)
        self.set()
