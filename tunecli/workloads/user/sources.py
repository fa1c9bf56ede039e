"""A kernel's source, the headers that it may include, and its flags apart from any one folder.

The compiler would list only the headers that one config includes, and NVRTC lists none. So the
text is scanned, whatever conditions its includes stand under.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tunecli.errors import UsageError
from tunecli.files import refuse_lfs_pointer

MOST_SOURCE_BYTES = 256 << 20
_INCLUDE = re.compile(r'(?m)^[ \t]*#[ \t]*include(?:_next)?[ \t]*(?:"([^"\n]+)"|<([^>\n]+)>|(\w))')
_QUOTED = re.compile(r'["<]([\w./-]+)[">]')
_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?(?:\*/|\Z)', re.S)
_SEARCHED = ("-I", "-iquote", "--include-path=")
_FORCED = ("-include", "--pre-include=")
_INSTALLED = ("-isystem", "-L")
"""Folders of the machine's own, which are neither copied nor hashed."""


@dataclass(frozen=True)
class Sources:
    path: Path
    files: dict[str, bytes]
    """The source first, and all by their paths from its folder."""
    flags: tuple[str, ...]

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(self.path.parent / name for name in self.files)

    @property
    def texts(self) -> list[str]:
        """Without comments."""
        return [_code(content) for content in self.files.values()]


def read_sources(source: Path, flags: Sequence[str], base: Path, words: Iterable[str]) -> Sources:
    """Paths in `flags` start from `base`. `words` are values, which may name headers."""
    path = source.parent.resolve() / source.name
    folders, roots, spelt = [], [path], []
    for option, value in _options(flags):
        place = (base / value).resolve()
        relative = os.path.relpath(place, path.parent)
        if option in _INSTALLED:
            spelt.append(f"{option}{place}")
        elif option in _SEARCHED and place.is_dir():
            folders.append(place)
            spelt.append(f"{option}{relative}")
        elif (option in _FORCED or not (option or value.startswith("-"))) and os.path.isfile(place):
            roots.append(place)
            spelt.append(f"{option}{relative}" if option else os.path.join(".", relative))
        else:
            spelt.append(option + value)
    found = _closure(roots, folders, " ".join([*flags, *words]))
    files = {os.path.relpath(place, path.parent): content for place, content in found.items()}
    return Sources(path, files, tuple(spelt))


def _options(flags: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each flag as an option that takes a path and that path, or else as nothing and itself."""
    rest = iter(flags)
    for flag in rest:
        known = (*_SEARCHED, *_FORCED, *_INSTALLED)
        option = next((option for option in known if flag.startswith(option)), "")
        yield option, flag.removeprefix(option).strip() or (next(rest, "") if option else "")


def _closure(roots: Sequence[Path], folders: Sequence[Path], macros: str) -> dict[Path, bytes]:
    found: dict[Path, bytes] = {}
    waiting, room = list(roots), MOST_SOURCE_BYTES
    computing: list[Path] = []
    """The folders of files that include what a macro names, which any quoted name may be."""
    quoted = set(_QUOTED.findall(macros))
    while waiting:
        if (path := waiting.pop(0)) not in found:
            found[path] = _read(path, room)
            room -= len(found[path])
            code = _code(found[path])
            quoted.update(_QUOTED.findall(code))
            for local, searched, macro in _INCLUDE.findall(code):
                computing += [path.parent] if macro else []
                waiting += _resolved(local or searched, [path.parent, *folders])
        if not waiting and computing:
            named = (_resolved(name, [*computing, *folders]) for name in sorted(quoted))
            waiting = [path for paths in named for path in paths if path not in found]
    return found


def _resolved(name: str, folders: Sequence[Path]) -> list[Path]:
    places = (Path(os.path.normpath(folder / name)) for folder in folders)
    return [place for place in places if name and os.path.isfile(place)]


def _read(path: Path, room: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(room + 1)
    except OSError as error:
        raise UsageError(
            f"cannot read {path}: {error.strerror}; check the kernel's path"
        ) from error
    if len(content) > room:
        raise UsageError(
            f"with {path}, the kernel's files pass the limit of {MOST_SOURCE_BYTES >> 20} MiB; "
            "name a library's folder with -isystem or -L, which are not copied"
        )
    refuse_lfs_pointer(content, path, UsageError)
    if content.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise UsageError(f"{path} is UTF-16, which compilers do not read; save it as UTF-8")
    return content


def _code(content: bytes) -> str:
    text = content.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n")
    return _COMMENT.sub(lambda found: found[1] or " ", text)
