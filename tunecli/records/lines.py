"""The lines of a JSON-lines file, however it was packed, encoded or cut."""

import codecs
import gzip
import io
import os
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import accumulate
from typing import IO, NamedTuple, TypeAlias

from tunecli.errors import LogError

Source: TypeAlias = str | os.PathLike[str]
"""A path, or `-` for standard input."""

LONGEST_LINE = 16 << 20
DEEPEST_NESTING = 100

_CHUNK = 1 << 16
_GZIP_MAGIC = b"\x1f\x8b"
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
_NESTING_STEPS = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))
_NOT_BRACKETS = bytes(code for code in range(256) if code not in _NESTING_STEPS)
# A power cut can leave NULs in a file, and DOS tools end one with a Ctrl-Z.
_PADDING = b" \t\r\n\x00\x1a"


class Line(NamedTuple):
    number: int
    text: bytes
    """UTF-8, without its line end. Empty where there is a `fault`."""
    ended: bool = True
    """False for a last line that has no line end, and so may have been cut."""
    fault: str | None = None
    """Why it cannot be read."""


def source_name(source: Source) -> str:
    return "standard input" if os.fspath(source) == "-" else os.fspath(source)


def read_lines(source: Source) -> Iterator[Line]:
    """Every line that is neither blank nor a comment. Memory does not grow with the file."""
    number, pending, skipping = 0, bytearray(), False
    try:
        for chunk in _whole_line_ends(_utf8_chunks(source)):
            *ends, rest = chunk.split(b"\n")
            for text in ends:
                number += 1
                if pending:
                    text = bytes(pending) + text
                    pending.clear()
                if not skipping and (line := _line(number, text, ended=True)):
                    yield line
                skipping = False
            if not skipping:
                pending += rest
            if len(pending) > LONGEST_LINE:
                yield _too_long(number + 1)
                pending, skipping = bytearray(), True
    except (EOFError, zlib.error, gzip.BadGzipFile):
        yield Line(number + 1, b"", fault="is where the gzip data is cut or damaged")
    except OSError as error:
        raise LogError(
            f"cannot read {source_name(source)}: {error.strerror or error}; "
            "give the path of a log that `tunecli tune` wrote"
        ) from error
    else:
        if line := _line(number + 1, bytes(pending), ended=False):
            yield line


def _line(number: int, text: bytes, *, ended: bool) -> Line | None:
    if len(text) > LONGEST_LINE:
        return _too_long(number)
    # Each of several concatenated files may bring its own byte order mark.
    text = text.removeprefix(codecs.BOM_UTF8).strip(_PADDING)
    if not text or text.startswith((b"#", b"//")):
        return None
    if len(text.translate(None, _NOT_BRACKETS)) > DEEPEST_NESTING and _too_deep(text):
        return Line(number, b"", fault=f"is nested deeper than the limit of {DEEPEST_NESTING}")
    return Line(number, text, ended)


def _too_long(number: int) -> Line:
    return Line(number, b"", fault=f"is longer than the limit of {LONGEST_LINE >> 20} MiB")


def _too_deep(text: bytes) -> bool:
    brackets = _STRING.sub(b"", text).translate(None, _NOT_BRACKETS)
    depths = accumulate(map(_NESTING_STEPS.__getitem__, brackets))
    return any(depth > DEEPEST_NESTING for depth in depths)


def _whole_line_ends(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """The same text with LF for each CRLF and lone CR."""
    after_return = False
    for chunk in filter(None, chunks):
        text = chunk.removeprefix(b"\n") if after_return else chunk
        after_return = chunk.endswith(b"\r")
        yield text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text


class _Rejoined(io.RawIOBase):
    """A stream with its first bytes put back, which a pipe cannot do by seeking."""

    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        return self._head.read(size) or self._rest.read(size)


def _utf8_chunks(source: Source) -> Iterator[bytes]:
    with ExitStack() as stack:
        if os.fspath(source) != "-":
            stream: IO[bytes] = stack.enter_context(open(source, "rb"))
        elif sys.stdin is None:
            raise OSError("it is closed")
        else:
            stream = sys.stdin.buffer
        head, read = stream.read(4), stream.read
        if head.startswith(_GZIP_MAGIC):
            unpacked = stack.enter_context(gzip.GzipFile(fileobj=_Rejoined(head, stream)))
            # Unlike `read`, `read1` hands over what it has before it meets a cut.
            head, read = unpacked.read(4), unpacked.read1
        encoding = _wide_encoding(head)
        decoder = codecs.getincrementaldecoder(encoding)("replace") if encoding else None
        chunk = head
        while chunk:
            yield decoder.decode(chunk).encode() if decoder else chunk
            chunk = read(_CHUNK)


def _wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32, by the byte order mark or else by the NULs of an ASCII first character."""
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        first = head.decode(encoding, "replace")[:1]
        if first and first in "\ufeff{[#/ \t\r\n":
            return encoding
    return None
