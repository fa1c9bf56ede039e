"""Standard output holds a command's result. Progress and warnings go to standard error."""

import json
import math
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import IO

from rich.console import Console

from tunecli.reports.text import printable_lines

_PIPE_WIDTH = 200


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # `tunecli tune ... | head` must neither end the run nor change its exit code.
        self.quiet = True
        discard(self.file)


def _console(*, stderr: bool) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    terminal = stream is not None and stream.isatty()
    columns = os.environ.get("COLUMNS", "")
    asked = int(columns) if columns.isdecimal() else None
    # Some CI systems set COLUMNS=0, at which Rich would print nothing.
    width = asked or (None if terminal and asked is None else _PIPE_WIDTH)
    return _Console(
        stderr=stderr,
        width=width,
        # A pipe has no edge, and `grep` needs whole lines.
        soft_wrap=not (terminal or asked),
        # Rich alone would keep bold and dim, which leaves escapes in captured output.
        color_system=None if os.environ.get("NO_COLOR") else "auto",
        # Strings are often the user's, so they are never markup. Styles go on `Text` objects.
        markup=False,
        emoji=False,
        highlight=False,
    )


@cache
def stdout_console() -> Console:
    return _console(stderr=False)


@cache
def stderr_console() -> Console:
    return _console(stderr=True)


def discard(stream: IO[str]) -> None:
    """Send what is still to be written to a closed stream nowhere, the flush at exit included."""
    with suppress(OSError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def say(message: str, style: str = "") -> None:
    """Print part of the result. It is not wrapped, so that paths and commands can be copied."""
    stdout_console().print(printable_lines(message), style=style, soft_wrap=True)


def note(message: str, style: str = "") -> None:
    """As `say`, on standard error."""
    stderr_console().print(printable_lines(message), style=style, soft_wrap=True)


def warn(message: str) -> None:
    note(f"warning: {message}", style="yellow")


def print_json(document: object) -> None:
    """Print one JSON document, in ASCII, with null for a figure that is not finite."""
    try:
        print(json.dumps(_finite(document), indent=2, default=str), flush=True)
    except BrokenPipeError:
        discard(sys.stdout)


def _finite(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
