"""Appending to a log so that a kill, a full disk or a second writer never damages it."""

import contextlib
import copy
import fcntl
import os
import shlex
import shutil
import tempfile
from pathlib import Path

import msgspec

from tunecli.errors import LogError
from tunecli.records.reader import is_log
from tunecli.records.types import Record, Run

_BLOCK_BYTES = 1 << 16


def resume_command(log: Path) -> str:
    return f"tunecli resume {shlex.quote(str(log))}"


def check_new_log(path: Path, overwrite: bool) -> None:
    """Refuse a place where no log can be started, and leave nothing there."""
    if not path.parent.is_dir():
        raise LogError(
            f"cannot write {path}: the folder {path.parent} does not exist; "
            "create it, or choose another place with -o"
        )
    if path.exists() and not path.is_file():
        raise LogError(f"cannot write a log to {path}, which is not a file; name a file with -o")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise LogError(f"cannot write {path}: permission denied; choose another place with -o")
    if path.exists() and path.stat().st_size:
        # What a score command or a user's function reads cannot be listed.
        if not is_log(path):
            raise LogError(f"{path} exists and is no log, so it stays; choose another name with -o")
        if not overwrite:
            raise _exists(path)


class LogWriter:
    """The only writer of one log. The system frees its lock however the process ends."""

    def __init__(self, path: Path, *, create: bool) -> None:
        self.path = path
        self._place = path.absolute()
        self._member: int | None = None
        flags = os.O_RDWR | os.O_APPEND | (os.O_CREAT if create else 0)
        try:
            self._descriptor = os.open(path, flags, 0o666)
        except OSError as error:
            remedy = "choose another place with -o" if create else "name a log that can be written"
            raise LogError(f"cannot write {path}: {error.strerror}; {remedy}") from error
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._descriptor)
            raise LogError(
                f"{path} is still being written by another tunecli; wait for that run, or stop it"
            ) from None
        except OSError:
            # Some network file systems have no locks, which is no reason not to tune.
            pass

    def for_member(self, member: int) -> "LogWriter":
        """Adds one model's run to a program's open log, and marks each line as that model's."""
        writer = copy.copy(self)
        writer._member = member
        return writer

    def start(self, run: Run, overwrite: bool) -> None:
        if self._member is None:
            if self._size() and not overwrite:
                raise _exists(self.path)
            os.ftruncate(self._descriptor, 0)
        self.append(run)

    def mend(self) -> None:
        """Make an old log ready for more lines, by dropping a last one that was cut short."""
        head = os.pread(self._descriptor, 4, 0)
        if head.startswith((b"\x1f\x8b", b"\xff\xfe", b"\xfe\xff")) or b"\0" in head:
            raise LogError(
                f"{self.path} is compressed or not UTF-8, so nothing can be added to it; "
                "unpack or convert it, then resume that file"
            )
        start = self._last_line_start()
        if tail := os.pread(self._descriptor, self._size() - start, start):
            try:
                msgspec.json.decode(tail.removeprefix(b"\xef\xbb\xbf"))
            except (ValueError, RecursionError):
                os.ftruncate(self._descriptor, start)
            else:
                self._write(b"\n")

    def append(self, record: Record) -> None:
        mark = b"" if self._member is None else b',"member":%d' % self._member
        self._write(_encode(record).removesuffix(b"}") + mark + b"}\n")
        if not self._in_place():
            raise self._rescue()

    def close(self) -> None:
        if self._member is not None:
            return  # The program's run goes on.
        with contextlib.suppress(OSError):
            os.fsync(self._descriptor)
        os.close(self._descriptor)

    def _size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def _last_line_start(self) -> int:
        end = self._size()
        while end:
            start = max(0, end - _BLOCK_BYTES)
            if (found := os.pread(self._descriptor, end - start, start).rfind(b"\n")) >= 0:
                return start + found + 1
            end = start
        return 0

    def _write(self, data: bytes) -> None:
        size = self._size()
        try:
            while data:
                data = data[os.write(self._descriptor, data) :]
        except OSError as error:
            with contextlib.suppress(OSError):
                os.ftruncate(self._descriptor, size)
            remedy = (
                f"its earlier lines are whole, so make room and run: {resume_command(self.path)}"
                if size
                else "make room, or choose another place with -o"
            )
            raise LogError(f"cannot write {self.path}: {error.strerror}; {remedy}") from error

    def _in_place(self) -> bool:
        try:
            return os.path.samestat(self._place.stat(), os.fstat(self._descriptor))
        except OSError:
            return False

    def _rescue(self) -> LogError:
        """A deleted file can still be read through its descriptor, so no trial is lost."""
        cause = f"{self.path} or its folder vanished during the run"
        try:
            descriptor, name = tempfile.mkstemp(".jsonl", f"{self.path.stem}-rescued-")
            with open(descriptor, "wb") as kept, open(self._descriptor, "rb", closefd=False) as log:
                log.seek(0)
                shutil.copyfileobj(log, kept)
        except OSError as error:
            return LogError(f"{cause}, and no copy could be saved ({error.strerror}); tune again")
        return LogError(f"{cause}; a whole copy was saved, so run: {resume_command(Path(name))}")


def _encode(record: Record) -> bytes:
    try:
        return msgspec.json.encode(record)
    except UnicodeEncodeError:
        # A path or a worker's output held bytes that are not UTF-8.
        return msgspec.json.encode(_without_surrogates(msgspec.to_builtins(record)))


def _without_surrogates(value: object) -> object:
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_without_surrogates(key): _without_surrogates(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [_without_surrogates(one) for one in value]
    return value


def _exists(path: Path) -> LogError:
    return LogError(
        f"{path} already exists; continue it with `{resume_command(path)}`, "
        "or replace it with --overwrite"
    )
