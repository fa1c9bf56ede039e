"""Starting a user's command so that each of its Python processes patches ONNX Runtime."""

import json
import os
import shutil
import signal
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import FrameType
from typing import NoReturn

from tunecli.errors import UsageError

RECORDING, RECORDS = "TUNECLI_RECORDING", "TUNECLI_RECORDS"
"""The folder to record into, or else the logs to serve from, as a JSON list."""

_STARTUP = str(Path(__file__).with_name("startup"))
_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_FROM_THE_KEYBOARD = ("SIGINT", "SIGQUIT")


def plain_environment() -> dict[str, str]:
    """In which a command runs on ONNX Runtime, even if this process is itself under `exec`."""
    environment = {
        name: value for name, value in os.environ.items() if name not in (RECORDING, RECORDS)
    }
    folders = environment.pop("PYTHONPATH", "").split(os.pathsep)
    if path := os.pathsep.join(folder for folder in folders if folder != _STARTUP):
        environment["PYTHONPATH"] = path
    return environment


def recording_environment(folder: Path) -> dict[str, str]:
    return _patching_environment(RECORDING, os.path.abspath(folder))


def serving_environment(logs: Iterable[Path]) -> dict[str, str]:
    return _patching_environment(RECORDS, json.dumps([os.path.abspath(log) for log in logs]))


def _patching_environment(variable: str, value: str) -> dict[str, str]:
    environment = plain_environment()
    path = os.pathsep.join(filter(None, (_STARTUP, environment.get("PYTHONPATH"))))
    return {**environment, "PYTHONPATH": path, variable: value}


def require_program(command: Sequence[str]) -> None:
    if shutil.which(command[0]) is None:
        raise _cannot_start(command, OSError("there is no such program"))


def become(command: Sequence[str], environment: dict[str, str]) -> NoReturn:
    """Replace this process, so that its streams, its signals and its exit are the command's."""
    # Python ignores these, and a program that it starts would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except (OSError, ValueError) as error:
        raise _cannot_start(command, error) from error


def run_to_its_end(command: Sequence[str], environment: dict[str, str]) -> int:
    """Pass signals on to the command, and give its exit code, or minus the signal that ended it."""
    try:
        process = subprocess.Popen(command, env=environment, close_fds=False)
    except (OSError, ValueError) as error:
        raise _cannot_start(command, error) from error

    def forward(number: int, frame: FrameType | None) -> None:
        # The terminal has sent Ctrl-C to the command too, which would take a second as impatience.
        if signal.Signals(number).name not in _FROM_THE_KEYBOARD or not _is_in_the_foreground():
            process.send_signal(number)

    numbers = [signal.Signals[name] for name in _FORWARDED]
    previous = {number: signal.signal(number, forward) for number in numbers}
    try:
        return process.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def ending_text(code: int) -> str:
    """How a command that failed has ended."""
    if code > 0:
        return f"exited with code {code}"
    return f"was ended by signal {-code} ({signal.strsignal(-code)})"


def _is_in_the_foreground() -> bool:
    try:
        with open(os.ctermid(), "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _cannot_start(command: Sequence[str], error: Exception) -> UsageError:
    return UsageError(
        f"cannot run {command[0]!r}: {getattr(error, 'strerror', None) or error}; "
        "after `--`, give a program and its arguments, as in: -- python app.py"
    )
