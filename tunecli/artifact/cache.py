"""The cache: a folder of `.tcm` files that tunecli owns. The least recently used go first.

A build is a model's own file with all that it is compiled for, or a user's `.tcm` file that is
copied here to be mapped. `BUILD.json` says what it is. `BUILD-CONTENT.tcm` is its result for one
set of configs, or one content of the user's file. Notes on a model and locks have their own
keys. Files are replaced whole and never written in place, so readers take no lock and may map them.
"""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec
import platformdirs
import xxhash

from tunecli.errors import TunecliError, UsageError
from tunecli.files import locked, remove_abandoned_drafts, replacing
from tunecli.targets.memory import HUGE_PAGE

_Note = TypeVar("_Note")

_DEFAULT_LIMIT = "8G"
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
_LOCK_WAIT_S = 120.0
_OURS = re.compile(r"([0-9a-f]{32})(-[0-9a-f]{32}\.tcm|\.json|\.lock|\.checks)")
"""The folder may be one that holds other files too."""


@dataclass(frozen=True)
class Build:
    model: str
    """Its path when it was compiled."""
    target: str | None
    """None for a copy."""


@dataclass(frozen=True)
class Entry:
    file: str
    model: str | None
    target: str | None
    bytes: int
    used: float
    """In seconds since 1970."""


class Cache:
    def __init__(self) -> None:
        named = os.environ.get("TUNECLI_CACHE")
        self.folder = Path(named).expanduser() if named else platformdirs.user_cache_path("tunecli")
        self.limit_bytes = _parse_limit(os.environ.get("TUNECLI_CACHE_LIMIT") or _DEFAULT_LIMIT)

    def recall(self, key: str, kind: type[_Note]) -> _Note | None:
        try:
            return msgspec.json.decode((self.folder / f"{key}.json").read_bytes(), type=kind)
        except (OSError, ValueError):
            return None

    def remember(self, key: str, note: object) -> None:
        """A note only saves time, so it does not matter if the folder cannot take it."""
        with suppress(OSError, TunecliError):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            with replacing(self.folder / f"{key}.json", durable=False) as file:
                file.write(msgspec.json.encode(note))

    def checks_file(self, gpu_key: str) -> Path:
        """Where the verdicts on kernels for one model of GPU and one driver are appended."""
        return self.folder / f"{gpu_key}.checks"

    def find(self, key: str, content: str) -> Path | None:
        """An entry's file, which now counts as the most recently used."""
        path = self._file(key, content)
        with suppress(OSError):
            os.utime(path)
        return path if os.path.isfile(path) else None

    def store(
        self, key: str, content: str, build: Build, nbytes: int, write: Callable[[Path], None]
    ) -> None:
        """Raises TunecliError where the cache cannot take the file."""
        if nbytes > self.limit_bytes:
            raise UsageError("it is larger than TUNECLI_CACHE_LIMIT; raise that")
        try:
            self.remember(key, build)
            write(self._file(key, content))
        finally:
            self._shrink()

    def copy_of(self, path: Path) -> Path | None:
        """A copy of a user's file, made unless it is here. None if the cache cannot take one."""

        def write(copy: Path) -> None:
            with path.open("rb") as source, replacing(copy, durable=False) as file:
                shutil.copyfileobj(source, file, HUGE_PAGE)

        with suppress(OSError, TunecliError):
            name, status = os.fsencode(path.resolve()), path.stat()
            key = xxhash.xxh3_128_hexdigest(name)
            with path.open("rb") as file:
                # The header holds the weights' checksums, should the times be too coarse to tell.
                stamp = f"{status.st_size} {status.st_mtime_ns} ".encode() + file.read(HUGE_PAGE)
            content = xxhash.xxh3_128_hexdigest(stamp)
            if copy := self.find(key, content):
                return copy
            with self.building(key):
                if not self.find(key, content):
                    for outdated in self.folder.glob(f"{key}-*.tcm"):
                        outdated.unlink(missing_ok=True)
                    build = Build(name.decode(errors="backslashreplace"), None)
                    self.store(key, content, build, status.st_size, write)
            return self.find(key, content)
        return None

    @contextmanager
    def building(self, key: str) -> Iterator[None]:
        """Processes that start together build an entry once. Without the lock, each does."""
        with ExitStack() as stack:
            with suppress(OSError):
                # It holds machine code that is run, so others must not write to it.
                self.folder.mkdir(0o700, parents=True, exist_ok=True)
                stack.enter_context(locked(self.folder / f"{key}.lock", _LOCK_WAIT_S))
            yield

    def entries(self) -> list[Entry]:
        """The most recently used first."""
        found = []
        for key, path in self._files():
            if path.suffix == ".tcm":
                with suppress(OSError):  # Another process may have removed it.
                    status, build = path.stat(), self.recall(key, Build)
                    model, target = (build.model, build.target) if build else (None, None)
                    found.append(Entry(path.name, model, target, status.st_size, status.st_mtime))
        return sorted(found, key=lambda entry: -entry.used)

    def clear(self) -> list[Entry]:
        """A process that has an entry loaded keeps running it."""
        entries = self.entries()
        for _, path in self._files():
            path.unlink(missing_ok=True)
        remove_abandoned_drafts(self.folder)
        return entries

    def _shrink(self) -> None:
        remove_abandoned_drafts(self.folder)
        total, kept, last_dropped = 0, set[str](), 0.0
        with suppress(OSError):
            for entry in self.entries():
                total += entry.bytes
                if total <= self.limit_bytes:
                    kept.add(entry.file.partition("-")[0])
                else:
                    last_dropped = max(last_dropped, entry.used)
                    (self.folder / entry.file).unlink(missing_ok=True)
            # The notes and locks that led to an entry are no newer than its last use.
            for key, path in self._files():
                is_spare = path.suffix in (".json", ".lock") and key not in kept
                if is_spare and path.stat().st_mtime <= last_dropped:
                    path.unlink(missing_ok=True)

    def _file(self, key: str, content: str) -> Path:
        return self.folder / f"{key}-{content}.tcm"

    def _files(self) -> list[tuple[str, Path]]:
        named = ((_OURS.fullmatch(path.name), path) for path in self.folder.glob("*"))
        return [(match[1], path) for match, path in named if match]


def _parse_limit(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?([KMGT]?)(?:I?B)?", text.strip().upper())
    if match is None:
        raise UsageError(f"TUNECLI_CACHE_LIMIT is {text[:40]!r}; give a size such as 500M or 8G")
    return int(float(match[1]) * _UNITS[match[2]])
