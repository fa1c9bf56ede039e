"""The lines of a JSON-lines file, which may be gzipped or cut."""

import codecs
import gzip
import io
import json
import os
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

from tunecli.errors import LogError

LogSource: TypeAlias = str | os.PathLike[str]
"""A path, or `-` for standard input."""

LONGEST_LINE = 16 << 20
DEEPEST_NESTING = 100

_GZIP_MAGIC = b"\x1f\x8b"
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
_NESTING_STEPS = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))
_NOT_BRACKETS = bytes(code for code in range(256) if code not in _NESTING_STEPS)
# A power cut can leave NULs in a file, and DOS tools end one with a Ctrl-Z.
_PADDING = b" \t\r\n\x00\x1a"


class Line(NamedTuple):
    number: int
    text: bytes
    """Without its line end, and UTF-8 unless it is damaged. Empty where there is a `fault`."""
    ended: bool = True
    """False for a last line that has no line end, and so may have been cut."""
    fault: str | None = None
    """Why it cannot be read."""

    @property
    def undecodable(self) -> bool:
        try:
            self.text.decode()
        except UnicodeDecodeError:
            return True
        return False


def source_name(source: LogSource) -> str:
    return "standard input" if os.fspath(source) == "-" else os.fspath(source)


def read_lines(source: LogSource) -> Iterator[Line]:
    """Every line that is neither blank nor a comment. Memory does not grow with the file."""
    number = 1
    try:
        with opened_text(source) as file:
            while text := file.readline(LONGEST_LINE + 1):
                data = text.encode(errors="surrogateescape").removesuffix(b"\n")
                if line := _line(number, data, ended=text.endswith("\n")):
                    yield line
                while len(text) > LONGEST_LINE and not text.endswith("\n"):
                    text = file.readline(LONGEST_LINE + 1)
                number += 1
    except (EOFError, zlib.error, gzip.BadGzipFile):
        yield Line(number, b"", fault="is where the gzip data is cut or damaged")
    except UnicodeDecodeError:
        yield Line(number, b"", fault="is where the UTF-16 text is cut")
    except OSError as error:
        raise LogError(
            f"cannot read {source_name(source)}: {error.strerror or error}; "
            "give the path of a log that `tunecli tune` wrote"
        ) from error


def _line(number: int, text: bytes, *, ended: bool) -> Line | None:
    if len(text) > LONGEST_LINE:
        return Line(number, b"", fault=f"is longer than the limit of {LONGEST_LINE >> 20} MiB")
    # Each of several concatenated files may bring its own byte order mark.
    text = text.removeprefix(codecs.BOM_UTF8).strip(_PADDING)
    if not text or text.startswith((b"#", b"//")):
        return None
    if len(text.translate(None, _NOT_BRACKETS)) > DEEPEST_NESTING and _too_deep(text):
        return Line(number, b"", fault=f"is nested deeper than the limit of {DEEPEST_NESTING}")
    return Line(number, text, ended)


def _too_deep(text: bytes) -> bool:
    brackets = _STRING.sub(b"", text).translate(None, _NOT_BRACKETS)
    depths = accumulate(map(_NESTING_STEPS.__getitem__, brackets))
    return any(depth > DEEPEST_NESTING for depth in depths)


@contextmanager
def opened_text(source: LogSource) -> Iterator[io.TextIOWrapper]:
    """Bytes that do not decode are handed on as they are, so that they cost only their line."""
    with ExitStack() as stack:
        if os.fspath(source) != "-":
            raw: Any = stack.enter_context(open(source, "rb"))
        elif sys.stdin is None:
            raise OSError("it is closed")
        else:
            raw = sys.stdin.buffer
        stream: Any = io.BufferedReader(raw)
        stack.callback(stream.detach)
        if stream.peek(2).startswith(_GZIP_MAGIC):
            stream = stack.enter_context(gzip.open(stream))
        # Given three bytes, it goes by a byte order mark alone.
        text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(3)[:3]), "surrogateescape")
        stack.callback(text.detach)
        yield text
