"""What a session is made from, compiled through the cache. A hit imports no compiler."""

import hashlib
import logging
import os
import tempfile
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from statistics import median_high
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import llvmlite
import msgspec
import xxhash

from tunecli.artifact.cache import Build, Cache
from tunecli.artifact.tcm import is_compiled, write_artifacts
from tunecli.configs.file_hash import file_hash
from tunecli.errors import ModelError, TunecliError, UsageError, memory_for
from tunecli.records.library import Library, default_folder
from tunecli.records.run_state import RunState
from tunecli.runtime.model import Model, load
from tunecli.session.logs import LogPaths, checked_logs, precision_identity, runs_in
from tunecli.targets.cpu.interpreter_code import runtime_object
from tunecli.targets.parse import target_text
from tunecli.targets.target import CpuTarget, Target
from tunecli.workloads.in_memory import serialised

if TYPE_CHECKING:
    from tunecli.compiler.compile import Choice
    from tunecli.graph.nodes import Graph
    from tunecli.ops.task import Task

Axes: TypeAlias = tuple[tuple[str, tuple[int | str | None, ...]], ...]
"""Inputs by name, each with its axes: fixed, named or unknown."""
_Fact = TypeVar("_Fact")

_logger = logging.getLogger(__name__)
_SETTLED_S = 3
_LARGE_MODEL_BYTES = 1 << 20
"""A model beyond these has kernels enough for several cores."""
_PACKAGE = Path(__file__).parents[1]
_RANDOM_OPERATORS = (b"RandomNormal", b"RandomUniform", b"Multinomial", b"Bernoulli")


@dataclass(frozen=True)
class _Build(Build):
    tasks: list[dict[str, Any]]
    stamp: str
    """Of the library and the logs, as they were when the tasks were last looked up in them."""
    content: str
    """Of the configs that the tasks then got."""


class SessionSource:
    """An ONNX model or a compiled one, in a file or in memory."""

    @memory_for("read the model")
    def __init__(self, given: Any, records: LogPaths | None = None) -> None:
        self.logs = checked_logs(records)
        self.fallback = True
        """Whether operators without generated code are accepted."""
        self._model: Path | bytes
        if isinstance(given, str | os.PathLike):
            self._model = Path(os.fsdecode(given)).absolute()
        elif (model := serialised(given)) is not None:
            self._model = model
        else:
            raise UsageError(
                f"a session takes a path, bytes or a ModelProto, not a {type(given).__name__}"
            )
        self.path = self._model if isinstance(self._model, Path) else None
        self.bytes_held = len(self._model) if isinstance(self._model, bytes) else 0
        self.compiled = is_compiled(self._model)
        self.name = os.fsencode(self.path or "a model in memory").decode(errors="backslashreplace")
        self._digest = "" if self.compiled else _digest(self._model)
        self._data_key = _key_of(("data", self._digest))

    @cached_property
    def runs(self) -> list[RunState]:
        """The logs' runs of this very model."""
        return [run for run in self._all_runs() if run.run.model_sha256 == self._sha256]

    @property
    def declined(self) -> str | None:
        """Why a program's run could not tune this model."""
        causes = [
            run.program.declined.get(place)
            for run in self._all_runs()
            for place, model in enumerate(run.run.models)
            if model.sha256 == self._sha256
        ]
        return causes[-1] if causes and not self.runs else None

    def draws_random_numbers(self) -> bool:
        data = self._model if isinstance(self._model, bytes) else self._model.read_bytes()
        return any(operator in data for operator in _RANDOM_OPERATORS)

    def load(self, threads: int | None) -> Model:
        """The model, if it is `compiled`."""
        if isinstance(self._model, Path):
            return load(self._model, threads)
        with tempfile.NamedTemporaryFile(suffix=".tcm") as file:
            file.write(self._model)
            file.flush()
            return load(file.name, threads, owned=True)

    @memory_for("compile the model")
    def compile(
        self, target: Target, dims: Mapping[str, int], fed: tuple[str, ...] = (), axes: Axes = ()
    ) -> Model:
        """`fed` names the inputs with a default that a call gives. `axes` replace the file's."""
        store, settings = Cache(), (target, sorted(dims.items()), fed, axes, _own_digest())
        if self._is_seen(store) and (model := self._cached(store, self._key(settings), target)):
            return model
        # An entry's key cannot name the lock: only the process that compiles should import ONNX.
        with store.building(_key_of((self._digest, settings))), ThreadPoolExecutor(1) as spare_core:
            key = self._key(settings)
            if model := self._cached(store, key, target):
                return model
            # These two are mostly LLVM's work, which goes on while Python imports the model.
            spelt_target = spare_core.submit(target_text, target)
            if isinstance(target, CpuTarget):
                spare_core.submit(runtime_object, target)
            stamp = self._stamp(target)
            from tunecli.compiler.parallel_build import workers_started

            with workers_started(target) if self._is_large() else nullcontext():
                model, choices = self._compile(target, dims, fed, axes)
            if _digest(self._model) != self._digest:
                raise ModelError(
                    f"{self.name} has changed since the session began; start a new one"
                )
            if self._key(settings) != key:
                return model.open()
            from tunecli.ops.codec import encode_task

            tasks, content = list(map(encode_task, choices)), _content(choices)
            build = _Build(self.name, spelt_target.result(), tasks, stamp, content)
            # An entry that a power cut damages fails its checksums, and is built again.
            write = partial(write_artifacts, model.artifacts(), durable=False)
            try:
                store.store(key, content, build, model.artifact.weights.size, write)
            except TunecliError as error:
                # It costs only the next start's time.
                _logger.warning(
                    f"{self.name} will be compiled again at the next start, as the cache "
                    f"({store.folder}, or TUNECLI_CACHE) did not take it: {error}"
                )
        # From the file its weights are mapped, and so shared with other processes.
        return _load_entry(store.find(key, content)) or model.open()

    def takes(self, fed: tuple[str, ...], shapes: Axes) -> bool:
        """Whether the ONNX model is valid at these fixed shapes."""
        try:
            self._redeclared(fed, shapes)
        except TunecliError:
            return False
        return True

    def _redeclared(self, fed: tuple[str, ...], axes: Axes) -> "Graph":
        from tunecli.graph.loading.load import load_graph

        return load_graph(self._model, open_axes=True, fed=fed, redeclared=dict(axes))

    def _is_large(self) -> bool:
        with suppress(OSError):  # Whatever reads it will say what is wrong.
            return (self.path.stat().st_size if self.path else self.bytes_held) > _LARGE_MODEL_BYTES
        return False

    def _is_seen(self, store: Cache) -> bool:
        """Whether its external data can be found without importing ONNX."""
        return self.path is None or store.recall(self._data_key, tuple[str, ...]) is not None

    def _key(self, settings: object) -> str:
        return _key_of((self._whole_digest(), precision_identity(self.runs), settings))

    def _cached(self, store: Cache, key: str, target: Target) -> Model | None:
        if (build := store.recall(key, _Build)) is None:
            return None
        if (stamp := self._stamp(target)) != build.stamp:
            # Most likely another model was tuned, and this one's configs are the same.
            from tunecli.ops.codec import decode_task

            try:
                tasks = list(map(decode_task, build.tasks))
            except ValueError:
                return None
            build = replace(build, stamp=stamp, content=_content(self._choices(tasks, target)))
            store.remember(key, build)
        model = _load_entry(store.find(key, build.content))
        if model and model.fallback_ops and not self.fallback:
            return None
        return model

    def _stamp(self, target: Target) -> str:
        files = [Library(default_folder()).file_for(target), *self.logs]
        return _key_of(list(map(_digest, files)))

    def _whole_digest(self) -> str:
        """With the files of its external data, as they are now."""
        if self.path is None or not self._digest:
            return self._digest
        names = _recalled(self._data_key, tuple[str, ...], self._data_files)
        return self._digest + "".join(_digest(self.path.parent / name) for name in names)

    def _data_files(self) -> tuple[str, ...]:
        from tunecli.graph.loading.onnx_file import data_locations

        return data_locations(self.path) if self.path else ()

    def _all_runs(self) -> list[RunState]:
        return [run for log in self.logs for run in runs_in(log)] if self._digest else []

    @cached_property
    def _sha256(self) -> str:
        model = self._model if isinstance(self._model, bytes) else str(self._model)
        key = _key_of(("sha256", self._whole_digest()))
        return _recalled(key, str, lambda: file_hash(model) or "")

    def _choices(self, tasks: Iterable["Task"], target: Target) -> dict["Task", "Choice"]:
        from tunecli.configs.lookup import Knowledge
        from tunecli.schedules.plugins import load_plugins

        load_plugins([])
        return Knowledge(target, self.logs, Library(default_folder())).choices(tasks)

    def _compile(
        self, target: Target, dims: Mapping[str, int], fed: tuple[str, ...], axes: Axes
    ) -> tuple[Model, dict["Task", "Choice"]]:
        from tunecli.compiler.compile import compile_program
        from tunecli.graph.loading.inputs.flags import size_range
        from tunecli.graph.pipeline import prepare
        from tunecli.schedules.plugins import load_plugins
        from tunecli.workloads.fallbacks import fallback_warning
        from tunecli.workloads.resolve import declared_inputs, load_program

        workload = self._model if isinstance(self._model, bytes) else str(self._model)
        if dims:
            # One set of options often serves several models, each with some of the names.
            named = {axis for axes, _ in declared_inputs(workload).values() for axis in axes or ()}
            dims = {name: size for name, size in dims.items() if name in named}
        # A session takes any size, whichever the model was tuned for, but expects those.
        tuned = {
            axis: size_range(sizes) for run in self.runs for axis, sizes in run.options.dims.items()
        }
        typical = {
            axis: median_high(sizes.sizes)
            for axis, sizes in tuned.items()
            if sizes.sizes and axis not in dims
        }
        load_plugins([])
        loader = partial(
            load_program, workload, None, dims, open_axes=True, typical=typical, fed=fed
        )
        # A precision was chosen for the layers of the usual build, and holds only for those.
        if axes:
            program = prepare(self._redeclared(fed, axes), target)
        elif self.runs and not fed:
            from tunecli.tuning.precision.choice import Request

            program = Request.of(None, None, target.kind, None).applied(loader, self.runs, target)
        else:
            program = loader(target)
        if self.fallback and (warning := fallback_warning(program)):
            _logger.warning(warning)
        choices = self._choices(program.tasks(), target)
        return compile_program(program, target, choices, fallback=self.fallback), choices


def _content(choices: Mapping["Task", "Choice"]) -> str:
    settled = [
        (choice.source, choice.config, choice.ranges, choice.overlaps)
        for choice in choices.values()
    ]
    return _digest(msgspec.json.encode(settled, order="sorted"))


def _recalled(key: str, kind: type[_Fact], work_out: Callable[[], _Fact]) -> _Fact:
    """A fact about a file's content, which would take importing ONNX to work out again."""
    store = Cache()
    if (fact := store.recall(key, kind)) is None:
        with store.building(key):
            if (fact := store.recall(key, kind)) is None:
                store.remember(key, fact := work_out())
    return fact


def _load_entry(path: Path | None) -> Model | None:
    """None for an entry of the cache that is missing or damaged."""
    try:
        return load(path, owned=True) if path else None
    except TunecliError as error:
        _logger.debug("the cache has no usable entry: %s", error)
        return None


def _key_of(subject: object) -> str:
    return _digest(repr(subject).encode())


def _digest(data: Path | bytes) -> str:
    """Empty for a file that cannot be read, of which whatever needs it will say why."""
    if isinstance(data, bytes):
        return xxhash.xxh3_128_hexdigest(data)
    if not os.path.isfile(data):
        return ""
    try:
        status = data.stat()
        # A file's times are coarse, so a second change to a new file might not show in them.
        is_settled = time.time() - status.st_ctime > _SETTLED_S
        version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return _file_digest(data, version if is_settled else object())
    except OSError:
        return ""


@lru_cache(maxsize=16)
def _file_digest(path: Path, version: Hashable) -> str:
    # Some file systems cannot map a file, and one that shrinks while mapped ends the process.
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


@cache
def _own_digest() -> str:
    """Of the source, since a checkout or a git URL changes without a new version number."""
    paths = sorted(_PACKAGE.rglob("*.py"), key=str)
    source = b"".join(path.read_bytes() for path in paths)
    return _digest(source + llvmlite.__version__.encode())
