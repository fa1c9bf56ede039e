"""Writing a file whole or not at all, one process at a time, and never over a source."""

import codecs
import os
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tunecli.errors import TunecliError, UsageError

_LFS_POINTER = b"version https://git-lfs"
_DRAFT = ".tunecli-{}.part"
_ABANDONED_S = 3600
_LOCK_POLL_S = 0.02


@contextmanager
def replacing(
    path: Path, error_class: type[TunecliError] = UsageError, *, durable: bool = True
) -> Iterator[BinaryIO]:
    """A new file, which takes the path's place only if the block ends without an error.

    One that is not `durable` may be damaged by a power cut, and is quicker to write.
    """
    try:
        if path.exists() and not path.is_file():
            # Renaming would replace a device or a pipe, such as /dev/null, instead of feeding it.
            with path.open("wb") as file:
                yield file
            return
        destination = Path(os.path.realpath(path))
        destination.parent.mkdir(parents=True, exist_ok=True)
        draft = destination.with_name(_DRAFT.format(secrets.token_hex(6)))
        try:
            with draft.open("xb") as file:
                yield file
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            # There may be no old file, and some file systems have no modes.
            with suppress(OSError):
                shutil.copymode(destination, draft)
            draft.replace(destination)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise error_class(
            f"cannot write {path}: {error.strerror}; choose another path, or make room there"
        ) from error


@contextmanager
def locked(path: Path, wait_s: float) -> Iterator[None]:
    """Hold an advisory lock on a file, or raise TimeoutError.

    The filelock package cannot serve: it blocks its callers while a fork waits for one of them.
    """
    import fcntl  # Windows lacks it, and must get as far as the message that names the system.

    deadline = time.monotonic() + wait_s
    with path.open("ab") as file:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"{path} is locked") from None
                time.sleep(_LOCK_POLL_S)
        try:
            yield
        finally:
            # Closing would not free it while a forked child holds the descriptor too.
            fcntl.flock(file, fcntl.LOCK_UN)


def remove_abandoned_drafts(folder: Path) -> None:
    """Clear a folder of ours of what killed writers left. A recent draft may be a live one's."""
    for draft in folder.glob(_DRAFT.format("*")):
        with suppress(OSError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_S:
                draft.unlink()


def require_unread(path: Path, sources: Iterable[Path]) -> None:
    """Refuse to replace one of the sources, under whatever name, link or letter case."""
    if os.path.isfile(path) and any(
        os.path.isfile(source) and path.samefile(source) for source in sources
    ):
        raise UsageError(f"cannot write {path}: it is also read by this command; name another file")


def require_writable(path: Path, sources: Iterable[Path] = ()) -> None:
    """Fail before the work where `replacing` would, or where it would destroy a source."""
    require_unread(path, sources)
    if path.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder; name a file")
    if path.exists() and not path.is_file():
        return
    folder = next(parent for parent in Path(os.path.realpath(path)).parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UsageError(
            f"cannot write {path}: {folder} is no writable folder; choose another path"
        )


def refuse_lfs_pointer(start: bytes, name: object, error: type[TunecliError]) -> None:
    """`start` is the first 64 bytes of a file, or more. A clone without Git LFS has such stubs."""
    if start[:64].removeprefix(codecs.BOM_UTF8).lstrip().startswith(_LFS_POINTER):
        raise error(
            f"{name} is a Git LFS pointer, not the file itself; fetch it with `git lfs pull`"
        )
