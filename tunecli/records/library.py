"""The config library: a folder with one file of sorted JSON lines for each target."""

import contextlib
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import msgspec
import platformdirs

from tunecli.errors import LibraryError, LogError
from tunecli.files import locked, remove_abandoned_drafts, replacing
from tunecli.records.library_entry import LIBRARY_VERSION, Entry
from tunecli.records.lines import read_lines
from tunecli.records.run_state import Offer
from tunecli.records.target_keys import target_key
from tunecli.targets.codec import decode_target
from tunecli.targets.target import Target

_logger = logging.getLogger(__name__)
_LOCK_WAIT_S = 30.0


def default_folder() -> Path:
    named = os.environ.get("TUNECLI_LIBRARY")
    return Path(named).expanduser() if named else platformdirs.user_data_path("tunecli") / "library"


def entry_key(entry: Entry) -> str:
    return target_key(decode_target(entry.hardware))


def entry_line(entry: Entry) -> str:
    return msgspec.json.encode(entry).decode()


@dataclass(frozen=True)
class Changes:
    added: int = 0
    updated: int = 0
    unchanged: int = 0


@dataclass(frozen=True)
class Line:
    """The text is kept, so that a rewrite drops no newer version's entries or fields."""

    text: bytes
    entry: Entry | None
    newer: bool = False


class _Versioned(msgspec.Struct):
    format_version: int


def read_library_file(path: Path) -> list[Line]:
    try:
        return [_parse(line.text) for line in read_lines(path)]
    except LogError as error:
        cause = getattr(error.__cause__, "strerror", None) or error
        raise LibraryError(f"cannot read {path}: {cause}; check the path") from error


def is_library_file(path: Path) -> bool:
    """Whether a file begins with entries, be they of this version or not, and not as a log does."""
    if not os.path.isfile(path):
        return False
    first = (_parse(line.text) for line in islice(read_lines(path), 20))
    return any(line.entry or (line.newer and b'"type"' not in line.text) for line in first)


def library_files(folder: Path) -> Iterator[Path]:
    return filter(is_library_file, folder.glob("*.jsonl"))


def _parse(text: bytes) -> Line:
    try:
        if msgspec.json.decode(text.decode(), type=_Versioned).format_version > LIBRARY_VERSION:
            return Line(text, None, newer=True)
        entry = msgspec.json.decode(text, type=Entry)
        decode_target(entry.hardware)
    except (ValueError, RecursionError):
        return Line(text, None)
    return Line(text, entry if entry.best_s > 0 else None)


def read_entries(path: Path) -> list[Entry]:
    """A library file's entries, with a warning about the lines that are not."""
    lines = read_library_file(path)
    if newer := sum(line.newer for line in lines):
        _logger.warning(
            f"{path}: skipped {newer} of a newer tunecli's entries; upgrade to use them"
        )
    if damaged := sum(_damaged(line) for line in lines):
        _logger.warning(
            f"{path}: damaged lines skipped: {damaged} (no entry, or not UTF-8); "
            "`library prune` removes them"
        )
    return [line.entry for line in lines if line.entry]


def _damaged(line: Line) -> bool:
    return line.entry is None and not line.newer


class Library:
    """Readers take no lock and write nothing, so a read-only library serves."""

    def __init__(self, folder: Path, lock_wait_s: float = _LOCK_WAIT_S) -> None:
        if os.path.exists(folder) and not os.path.isdir(folder):
            raise LibraryError(f"the library {folder} is not a folder; name one with --library")
        self.folder = folder
        self._lock_wait_s = lock_wait_s

    def entries(self, target: Target | None = None) -> list[Entry]:
        """One target's entries, or all of them."""
        if target is None:
            return [entry for path in self._files() for entry in read_entries(path)]
        key, path = target_key(target), self.file_for(target)
        found = read_entries(path) if os.path.exists(path) else []
        return [entry for entry in found if entry_key(entry) == key]

    def file_for(self, target: Target) -> Path:
        """It may not exist."""
        return self._file(target_key(target))

    def add(self, offers: Iterable[Offer]) -> Changes:
        by_key: dict[str, list[Offer]] = defaultdict(list)
        for offer in offers:
            by_key[entry_key(offer.entry)].append(offer)
        outcomes: list[str] = []
        for key, offered in by_key.items():
            with self._locked():
                outcomes += self._merge(self._file(key), offered)
        return Changes(*map(outcomes.count, ("added", "updated", "unchanged")))

    def prune(self, unwanted: Callable[[Entry], bool], dry_run: bool = False) -> list[Line]:
        """Remove the unwanted entries and the damaged lines, and return them."""
        removed: list[Line] = []
        for path in self._files():
            with contextlib.nullcontext() if dry_run else self._locked():
                lines = read_library_file(path) if path.exists() else []
                doomed = [
                    line
                    for line in lines
                    if _damaged(line) or (line.entry and unwanted(line.entry))
                ]
                if doomed and not dry_run:
                    gone = {line.text for line in doomed}
                    _replace(path, [line.text for line in lines if line.text not in gone])
            removed += doomed
        return removed

    def _file(self, key: str) -> Path:
        return self.folder / f"{key}.jsonl"

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob("*.jsonl"))

    def _merge(self, path: Path, offers: list[Offer]) -> list[str]:
        lines = read_library_file(path) if path.exists() else []
        held: dict[object, Line] = {}
        # Two entries share a slot after a merge of two branches' copies of the file.
        for line in lines:
            if line.entry:
                _offer(held, Offer(line.entry), line.text)
        outcomes = [_offer(held, offer, msgspec.json.encode(offer.entry)) for offer in offers]
        texts = [line.text for line in (*held.values(), *(one for one in lines if not one.entry))]
        if sorted(texts) != [line.text for line in lines]:
            _replace(path, texts)
        return outcomes

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with locked(self.folder / ".lock", self._lock_wait_s):
                yield
        except TimeoutError as error:
            raise LibraryError(
                f"another process holds the lock of the library {self.folder}; try again later"
            ) from error
        except OSError as error:
            raise LibraryError(
                f"cannot write the library {self.folder}: {error.strerror}; "
                "name a writable folder with --library"
            ) from error


def _offer(held: dict[object, Line], offer: Offer, text: bytes) -> str:
    slot = entry_key(offer.entry), offer.entry.slot
    old = held[slot].entry if slot in held else None
    if old is None:
        held[slot] = Line(text, offer.entry)
        return "added"
    merged = old.merged(offer.entry, offer.outranked)
    if merged == old:
        return "unchanged"
    held[slot] = Line(msgspec.json.encode(merged), merged)
    return "updated"


def _replace(path: Path, texts: list[bytes]) -> None:
    remove_abandoned_drafts(path.parent)
    if not texts:
        path.unlink()
        return
    with replacing(path, LibraryError) as file:
        file.writelines(text + b"\n" for text in sorted(texts))
