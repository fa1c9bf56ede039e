"""What a session is made from, compiled through the cache. A hit imports no compiler."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import xxhash

from tunecli.artifact.cache import Build, Cache
from tunecli.artifact.tcm import is_compiled
from tunecli.errors import ModelError, TunecliError, UsageError, memory_for
from tunecli.records.library import Library, default_folder
from tunecli.runtime.model import Model, load
from tunecli.targets.parse import target_text
from tunecli.targets.target import Target

_logger = logging.getLogger(__name__)
_PACKAGE = Path(__file__).parents[1]


class SessionSource:
    """An ONNX model or a compiled one, in a file or in memory."""

    @memory_for("read the model")
    def __init__(self, given: Any) -> None:
        self._model: Path | bytes
        if isinstance(given, str | os.PathLike):
            self._model = Path(os.fsdecode(given)).absolute()
        elif isinstance(given, bytes | bytearray | memoryview):
            self._model = bytes(given)
        elif hasattr(given, "SerializeToString"):
            self._model = given.SerializeToString()
        else:
            raise UsageError(
                f"a session takes a path, bytes or a ModelProto, not a {type(given).__name__}"
            )
        self.path = self._model if isinstance(self._model, Path) else None
        self.compiled = is_compiled(self._model)
        self._digest = "" if self.compiled else _digest(self._model)

    def load(self, threads: int | None) -> Model:
        """The model, if it is `compiled`."""
        if isinstance(self._model, Path):
            return load(self._model, threads)
        with tempfile.NamedTemporaryFile(suffix=".tcm") as file:
            file.write(self._model)
            file.flush()
            return load(file.name, threads, owned=True)

    @memory_for("compile the model")
    def compile(self, target: Target, dims: Mapping[str, int], fed: tuple[str, ...] = ()) -> Model:
        """`fed` names the inputs with a default that the caller gives."""
        settings = (self._digest, target, sorted(dims.items()), fed, _own_digest())
        store, key = Cache(), _digest(repr(settings).encode())
        if model := self._cached(store, key, target):
            return model
        with store.building(key):
            if model := self._cached(store, key, target):
                return model
            name = os.fsencode(self.path or "a model in memory").decode(errors="backslashreplace")
            build = Build(name, target_text(target), self._data_files())
            content = self._content(build, target)
            model = self._compile(target, dims, fed)
            if _digest(self._model) != self._digest:
                raise ModelError(f"{name} has changed since the session began; start a new one")
            if self._content(build, target) != content:
                return model.open()
            try:
                store.store(key, content, build, model.artifact.weights.size, model.save)
            except TunecliError as error:
                # It costs only the next start's time.
                _logger.warning(
                    f"{name} will be compiled again at the next start, as the cache "
                    f"({store.folder}, or TUNECLI_CACHE) did not take it: {error}"
                )
        # From the file its weights are mapped, and so shared with other processes.
        return _load_entry(store.find(key, content)) or model.open()

    def _cached(self, store: Cache, key: str, target: Target) -> Model | None:
        build = store.build(key)
        return _load_entry(store.find(key, self._content(build, target))) if build else None

    def _content(self, build: Build, target: Target) -> str:
        """Of what may change while the model's own file stays the same."""
        files = [self.path.parent / name for name in build.data_files] if self.path else []
        digests = map(_digest, [Library(default_folder()).file_for(target), *files])
        return _digest(repr(list(digests)).encode())

    def _data_files(self) -> tuple[str, ...]:
        from tunecli.graph.loading.onnx_file import data_locations

        return data_locations(self.path) if self.path else ()

    def _compile(self, target: Target, dims: Mapping[str, int], fed: tuple[str, ...]) -> Model:
        from tunecli.compiler.compile import compile_program
        from tunecli.configs.lookup import Knowledge
        from tunecli.schedules.plugins import load_plugins
        from tunecli.workloads.fallbacks import fallback_warning
        from tunecli.workloads.resolve import declared_inputs, load_program

        workload = self._model if isinstance(self._model, bytes) else str(self._model)
        if dims:
            # One set of options often serves several models, each with some of the names.
            named = {axis for axes, _ in declared_inputs(workload).values() for axis in axes or ()}
            dims = {name: size for name, size in dims.items() if name in named}
        load_plugins([])
        program = load_program(workload, None, dims, target, open_axes=True, fed=fed)
        if warning := fallback_warning(program):
            _logger.warning(warning)
        knowledge = Knowledge(target, [], Library(default_folder()))
        return compile_program(program, target, knowledge.choices(program.tasks()))


def _load_entry(path: Path | None) -> Model | None:
    """None for an entry of the cache that is missing or damaged."""
    try:
        return load(path, owned=True) if path else None
    except TunecliError as error:
        _logger.debug("the cache has no usable entry: %s", error)
        return None


def _digest(data: Path | bytes) -> str:
    """Empty for a file that cannot be read, of which whatever needs it will say why."""
    if isinstance(data, bytes):
        return xxhash.xxh3_128_hexdigest(data)
    if not os.path.isfile(data):
        return ""
    try:
        # Some file systems cannot map a file, and one that shrinks while mapped ends the process.
        with data.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    except OSError:
        return ""


@cache
def _own_digest() -> str:
    """Of the source, since a checkout or a git URL changes without a new version number."""
    source = b"".join(path.read_bytes() for path in sorted(_PACKAGE.rglob("*.py")))
    return _digest(source + llvmlite.__version__.encode())
