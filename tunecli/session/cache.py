"""The compile cache: a folder of `.tcm` files, of which the least recently used go first.

A build is a model's own file with all that it is compiled for. `BUILD.json` says what that is and
which other files hold its weights. `BUILD-CONTENT.tcm` is its result for one content of those files
and of the library. Files are replaced whole, so readers take no lock.
"""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import platformdirs

from tunecli.errors import TunecliError, UsageError
from tunecli.files import remove_abandoned_drafts, replacing
from tunecli.runtime.model import Model, load

_logger = logging.getLogger(__name__)
_DEFAULT_LIMIT = "8G"
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
_LOCK_WAIT_S = 120.0
_OURS = re.compile(r"([0-9a-f]{32})(-[0-9a-f]{32}\.tcm|\.json|\.lock)")
"""The folder may be one that holds other files too."""


@dataclass(frozen=True)
class Build:
    model: str
    """Its path when it was compiled."""
    target: str
    data_files: tuple[str, ...]
    """Its external data, from the model's folder."""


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

    def build(self, key: str) -> Build | None:
        try:
            return msgspec.json.decode((self.folder / f"{key}.json").read_bytes(), type=Build)
        except (OSError, ValueError):
            return None

    def load(self, key: str, content: str) -> Model | None:
        """None for an entry that is missing or damaged."""
        path = self._file(key, content)
        try:
            model = load(path)
        except TunecliError as error:
            _logger.debug("the cache has no usable entry: %s", error)
            return None
        with suppress(OSError):
            os.utime(path)
        return model

    def store(self, key: str, content: str, build: Build, model: Model) -> None:
        """A failure costs only the next start's time, so it is a warning."""
        try:
            if model.artifact.weights.size > self.limit_bytes:
                raise UsageError("it is larger than TUNECLI_CACHE_LIMIT; raise that")
            with replacing(self.folder / f"{key}.json") as file:
                file.write(msgspec.json.encode(build))
            model.save(self._file(key, content))
        except TunecliError as error:
            _logger.warning(
                f"{build.model} will be compiled again at the next start, as the cache "
                f"({self.folder}, or TUNECLI_CACHE) did not take it: {error}"
            )
        self._shrink()

    @contextmanager
    def building(self, key: str) -> Iterator[None]:
        """Processes that start together compile a model once. Without the lock, each does."""
        from filelock import FileLock  # A start from the cache needs none.

        with ExitStack() as stack:
            with suppress(OSError, NotImplementedError):
                # It holds machine code that is run, so others must not write to it.
                self.folder.mkdir(0o700, parents=True, exist_ok=True)
                stack.enter_context(FileLock(self.folder / f"{key}.lock", timeout=_LOCK_WAIT_S))
            yield

    def entries(self) -> list[Entry]:
        """The most recently used first."""
        found = []
        for key, path in self._files():
            if path.suffix == ".tcm":
                with suppress(OSError):  # Another process may have removed it.
                    status, build = path.stat(), self.build(key)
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
        total, kept, dropped = 0, set[str](), set[str]()
        with suppress(OSError):
            for entry in self.entries():
                total += entry.bytes
                (kept if total <= self.limit_bytes else dropped).add(entry.file.partition("-")[0])
                if total > self.limit_bytes:
                    (self.folder / entry.file).unlink(missing_ok=True)
            for key, path in self._files():
                if key in dropped - kept:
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
