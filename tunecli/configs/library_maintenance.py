"""Filling, copying and pruning a library."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from tunecli.errors import LibraryError, UnsupportedError
from tunecli.files import replacing
from tunecli.ops.codec import decode_task
from tunecli.records.library import Library, entry_line, is_library_file, read_entries
from tunecli.records.library_entry import Entry
from tunecli.records.reader import read_records
from tunecli.records.run_state import Offer, run_states
from tunecli.records.target_keys import run_target
from tunecli.schedules.registry import space_for, templates
from tunecli.targets.codec import decode_target


def offers_in(source: Path) -> Iterator[Offer]:
    """What a log, a library's folder or an exported file has for a library."""
    if source.is_dir() and any(source.glob("*.jsonl")):
        for path in sorted(source.glob("*.jsonl")):
            yield from offers_in(path)
    elif is_library_file(source):
        yield from map(Offer, read_entries(source))
    elif source.is_dir() and not any(source.glob("*.json")):
        raise LibraryError(f"{source} holds no .jsonl file; name a log or another library")
    else:
        for run in run_states(read_records(source, "the library")):
            run_target(run.run)
            yield from run.offers()


def exported_text(entries: Iterable[Entry]) -> str:
    return "".join(sorted(f"{entry_line(entry)}\n" for entry in entries))


def export_entries(entries: Iterable[Entry], destination: Path) -> None:
    """Into a folder they are merged, as into any library. Only an earlier export is replaced."""
    if destination.is_dir():
        Library(destination).add(map(Offer, entries))
        return
    if destination.is_file() and destination.stat().st_size and not is_library_file(destination):
        raise LibraryError(f"{destination} exists and is not an export; name another file")
    with replacing(destination) as file:
        file.write(exported_text(entries).encode())


def is_stale(entry: Entry) -> bool:
    """Whether the entry's template is known, and no longer takes its config.

    What this version cannot judge is kept: a plugin's template, or a newer tunecli's work.
    """
    name, version = entry.config.get("template"), entry.config.get("version")
    if not isinstance(name, str) or not isinstance(version, int):
        return True
    if not any(one.name == name and one.version >= version for one in templates()):
        return False
    try:
        task = decode_task(entry.definition)
    except ValueError:
        return False
    try:
        space = space_for(task, decode_target(entry.hardware))
        return task.name != entry.task or space.current(entry.config) is None
    except (UnsupportedError, ArithmeticError, LookupError, ValueError):
        # Templates count on the sizes that an import gives, and a damaged entry may have any.
        return True
