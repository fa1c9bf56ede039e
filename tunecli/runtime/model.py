"""A compiled model, called like an onnxruntime session."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

from tunecli.artifact.cache import Cache
from tunecli.artifact.plan import OPAQUE, Artifact, TaskChoice
from tunecli.artifact.tcm import ModelFile, is_worth_mapping, write_artifacts
from tunecli.errors import InputError, ModelError, UsageError, memory_for
from tunecli.files import require_unread
from tunecli.runtime.cpu import CpuExecutor
from tunecli.runtime.executor import Executor
from tunecli.runtime.fallback import FallbackRunner
from tunecli.runtime.inputs import TensorInfo, bind_inputs, conform, unknown_name, wrong_inputs
from tunecli.runtime.outputs import filled_output, require_apart, unshared_inputs
from tunecli.runtime.stages import StepTime, run_stages, step_times
from tunecli.runtime.variants import Variants, best_variant
from tunecli.targets.forks import after_fork, no_fork
from tunecli.targets.target import CpuTarget, Target

if TYPE_CHECKING:
    from tunecli.runtime.cuda_arrays import DeviceRuns, GpuRuns

__all__ = ["Model", "StepTime", "load", "open_device"]


@dataclass(frozen=True)
class _Opened:
    executor: Executor
    fallbacks: list[list[FallbackRunner]]
    native: CpuExecutor | None
    """The executor, if generated code can do a whole run, with the checks of its inputs."""
    on_gpu: "DeviceRuns | None"


def open_device(artifact: Artifact, threads: int | None = None) -> Executor:
    if isinstance(artifact.target, CpuTarget):
        return CpuExecutor(artifact, threads)
    from tunecli.runtime.cuda import open_executor

    return open_executor(artifact)


class Model:
    """Safe to call from several threads at once, and in a forked child.

    Nothing is loaded on a device before the first run, so a model for other hardware can be saved.
    """

    def __init__(
        self,
        artifact: Artifact,
        open_executor: Callable[[Artifact], Executor] = open_device,
        variants: Variants | None = None,
    ) -> None:
        self.artifact = artifact
        self.sources: Sequence[Path] = ()
        """The files that it was compiled from, which saving it must not replace."""
        self._plan = artifact.plan
        self._variants = variants or Variants((artifact.target,), lambda: [artifact])
        self._input_names = tuple(self._plan.inputs)
        self._positions = {name: at for at, name in enumerate(self._plan.outputs)}
        self._listed: Sequence[str] = self.description.get("outputs") or list(self._positions)
        if set(self._listed) != self._positions.keys():
            self._listed = list(self._positions)
        repeats = len(self._listed) > len(self._positions)
        self._all = self._positions_of(self._listed) if repeats else None
        """What a run gives when no output is named, if the model lists one twice."""
        self._open_executor = open_executor
        self._opened: _Opened | None = None
        self._opening = threading.Lock()
        _models.add(self)

    @classmethod
    def combined(cls, models: Sequence["Model"]) -> "Model":
        """One model from its builds for several targets. It runs the best for this machine."""
        artifacts = [artifact for model in models for artifact in model.artifacts()]
        variants = Variants(tuple(one.target for one in artifacts), lambda: artifacts)
        return cls(artifacts[best_variant(variants.targets)], variants=variants)

    @property
    def targets(self) -> tuple[Target, ...]:
        """All that it was compiled for, of which `target` is the one that runs here."""
        return self._variants.targets

    @property
    def description(self) -> Mapping[str, Any]:
        """What the ONNX file says of itself: its axes' names, its defaults and its metadata."""
        return self._plan.description

    @property
    def target(self) -> Target:
        return self.artifact.target

    @property
    def threads(self) -> int | None:
        """The CPU threads that it runs on here, or None on a GPU. This opens the model."""
        executor = (self._opened or self._open()).executor
        return executor.threads if isinstance(executor, CpuExecutor) else None

    @property
    def tasks(self) -> tuple[TaskChoice, ...]:
        """Each tunable task's config, and where it came from."""
        return self._plan.tasks

    @property
    def fallback_ops(self) -> list[str]:
        """The operator types that run as fallbacks."""
        return self._plan.fallback_ops

    def artifacts(self) -> Sequence[Artifact]:
        """The build for each of `targets`."""
        return self._variants.artifacts()

    def get_inputs(self) -> list[TensorInfo]:
        return [self._info(name, name) for name in self._plan.inputs]

    def get_outputs(self) -> list[TensorInfo]:
        return [self._info(name, self._plan.outputs[name]) for name in self._listed]

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        *,
        outputs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them. Raises InputError on bad inputs.

        They are new arrays, but for those that `outputs` gives by name, which are filled. A GPU
        takes arrays that are already on it through DLPack, and then leaves its outputs there.

        A decoder's presents are read-only views, to which a later run appends without a copy.
        """
        positions = None if output_names is None else self._positions_of(output_names)
        inputs = self._inputs_in(input_feed)
        if outputs:
            self._positions_of(list(outputs))
            require_apart(outputs, unshared_inputs(self._plan, outputs, input_feed))
        native = (self._opened or self._open()).native
        results = native.call(inputs, outputs) if native else None
        if results is None and (on_gpu := self._on_gpu(inputs, outputs)):
            results = on_gpu.run(inputs, outputs or {}, None)
        if results is None:
            arrays = self._conformed(inputs)
            results = native.call(tuple(arrays.values()), outputs) if native else None
            if results is None:
                pairs = zip(self._plan.outputs, self._run_stages(arrays, None), strict=True)
                results = [filled_output(name, outputs or {}, result) for name, result in pairs]
        positions = positions or self._all
        return [results[at] for at in positions] if positions else results

    def profile(self, input_feed: Mapping[str, Any]) -> list[StepTime]:
        """Run once, and give the time of each step in order."""
        times: list[StepTime] = []
        inputs = self._inputs_in(input_feed)
        native = (self._opened or self._open()).native
        if native and (profile := native.profile_call(inputs)):
            return step_times(self._plan, self._plan.stages[0], *profile)
        if on_gpu := self._on_gpu(inputs, None):
            on_gpu.run(inputs, {}, times)
        else:
            self._run_stages(self._conformed(inputs), times)
        return times

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.tcm` file. An older file at the path is replaced only by a whole new one."""
        require_unread(Path(path), self.sources)
        write_artifacts(self.artifacts(), Path(path))

    def export_c(self, path: str | os.PathLike[str]) -> list[Path]:
        """Write a header, an object file, the weights and, given a linker, a shared library."""
        from tunecli.c_export.export import export_c, export_files

        if len(self.targets) > 1:
            raise UsageError("a C export is for one target; make one for each, or use a .tcm file")
        for file in export_files(os.fspath(path)):
            require_unread(file, self.sources)
        return export_c(self.artifact, os.fspath(path))

    def open(self) -> "Model":
        """Load the code now rather than at the first run, raising if this machine cannot run it."""
        self._open()
        return self

    def close(self) -> None:
        """Join the threads, unload the code and free the arenas. Another run would reopen it."""
        with self._opening:
            opened, self._opened = self._opened, None
        if opened is not None:
            opened.executor.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def _open(self) -> _Opened:
        plan = self._plan
        with no_fork, self._opening, memory_for("open the model"):
            if self._opened is None:
                fallbacks = [
                    [FallbackRunner(step, plan.buffers) for step in stage.fallbacks]
                    for stage in plan.stages
                ]
                executor = self._open_executor(self.artifact)
                whole = not any(fallbacks) and all(
                    buffer.shape is not None and buffer.dtype != OPAQUE
                    for buffer in plan.buffers.values()
                )
                native = executor if whole and isinstance(executor, CpuExecutor) else None
                on_gpu = None
                if not isinstance(self.target, CpuTarget):
                    from tunecli.runtime.cuda_arrays import DeviceRuns

                    on_gpu = DeviceRuns(executor, fallbacks)
                self._opened = _Opened(executor, fallbacks, native, on_gpu)
            return self._opened

    def _on_gpu(
        self, inputs: tuple[Any, ...], outputs: Mapping[str, Any] | None
    ) -> "GpuRuns | None":
        runs = (self._opened or self._open()).on_gpu
        return runs.runner(inputs, outputs or {}) if runs else None

    def _info(self, name: str, buffer: str) -> TensorInfo:
        declared = self.description.get("axes", {}).get(name)
        return TensorInfo.of(name, self._plan.buffers[buffer], declared)

    def _positions_of(self, names: Iterable[str]) -> list[int]:
        if (isinstance(names, (str, dict)) and names) or not hasattr(names, "__iter__"):
            raise InputError("the first argument of run is a list of output names, or None for all")
        try:
            return [self._positions[name] for name in names]
        except KeyError as error:
            raise unknown_name("output", error.args[0], self._positions) from None

    def _inputs_in(self, feed: Mapping[str, Any]) -> tuple[Any, ...]:
        names = self._input_names
        if type(feed) is dict and tuple(feed) == names:
            return tuple(feed.values())
        if not isinstance(feed, Mapping):
            raise InputError(f"inputs go in a dict by name, not in a {type(feed).__name__}")
        if feed.keys() != set(names):
            raise wrong_inputs(feed, names)
        return tuple(map(feed.__getitem__, names))

    def _conformed(self, inputs: tuple[Any, ...]) -> dict[str, Any]:
        pairs = zip(self._plan.inputs, inputs, strict=True)
        return {name: conform(name, value, self._plan.buffers[name]) for name, value in pairs}

    def _run_stages(self, inputs: Mapping[str, Any], times: list[StepTime] | None) -> list[Any]:
        sizes, opened = bind_inputs(self._plan, inputs), self._opened or self._open()
        with opened.executor.context() as context:
            return run_stages(self.artifact, context, opened.fallbacks, inputs, sizes, times)


def load(path: str | os.PathLike[str], threads: int | None = None, *, owned: bool = False) -> Model:
    """Read a `.tcm` file, which holds machine code and must be trusted like a program.

    On a CPU it runs on the threads that it was compiled for, or on fewer if this process has fewer
    cores or `threads` says so. A file that is `owned` by tunecli is never written in place.
    """
    if threads is not None and threads < 1:
        raise UsageError(f"threads must be at least 1, not {threads}")
    open_executor = partial(open_device, threads=threads)

    def read(source: Path, *, owned: bool) -> Model:
        file = ModelFile(source, owned=owned)
        artifact = file.artifact(best_variant(file.targets))
        return Model(artifact, open_executor, Variants(file.targets, file.artifacts))

    path, model = Path(path), None
    # Processes share weights by mapping one file, which must be one that no `cp` will overwrite.
    if not owned and is_worth_mapping(path) and (copy := Cache().copy_of(path)):
        try:
            model = read(copy, owned=True)
        except ModelError:
            # If the damage is the original's, reading that will say so.
            with suppress(OSError):
                copy.unlink()
    return (model or read(path, owned=owned)).open()


def _after_fork() -> None:
    # The thread that held a model's lock does not exist in the child.
    for model in _models:
        model._opening = threading.Lock()


_models: weakref.WeakSet[Model] = weakref.WeakSet()
after_fork(_after_fork)
