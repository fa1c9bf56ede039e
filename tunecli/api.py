"""The Python functions, one a subcommand.

Each imports what it needs when it is called, so that importing tunecli costs next to nothing and
loading a model pulls in neither ONNX nor XGBoost.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from tunecli.targets.forks import no_fork

if TYPE_CHECKING:
    from tunecli.records.summary import TuningSummary
    from tunecli.records.types import Options, Record
    from tunecli.runtime.model import Model
    from tunecli.tuning.workload import ProgramLoader, Workload

StrPath: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = StrPath | Iterable[StrPath]
Shapes: TypeAlias = str | Mapping[str, Sequence[int]]


def tune(
    workload: StrPath,
    *,
    output: StrPath | None = None,
    overwrite: bool = False,
    target: str = "llvm",
    threads: int | None = None,
    trials: int | None = None,
    time_budget: float | str | None = None,
    early_stopping: int | None = None,
    seed: int = 0,
    tuner: str = "xgb",
    tasks: str | int | Iterable[int] | None = None,
    input_shapes: Shapes | None = None,
    dims: Mapping[str, int] | None = None,
    build_timeout: float | str | None = None,
    run_timeout: float | str | None = None,
    measure: bool = True,
    library: StrPath | bool | None = True,
    retune: bool = False,
    records: Paths | None = (),
    plugins: Paths | None = (),
    cluster: str | None = None,
    on_record: Callable[[Record], None] | None = None,
) -> TuningSummary:
    """Search for a workload's fastest kernels, and write every trial to a log.

    The arguments are those of `tunecli tune`. Durations are seconds, or text such as "10m".
    `library` is a folder, True for the default one or False for none. `on_record` is called with
    each line once it is in the log. On SIGINT or SIGTERM the log is closed, and KeyboardInterrupt
    is raised.
    """
    started = time.monotonic()
    from tunecli.records.summary import summarize
    from tunecli.records.types import Options
    from tunecli.tuning.start import start_run
    from tunecli.workloads.resolve import workload_name

    folder = _library_folder(library)
    options = Options(
        workload=workload_name(workload),
        target=target,
        threads=_plain_int(threads),
        trials=_plain_int(trials),
        time_budget_s=_seconds(time_budget),
        early_stopping=_plain_int(early_stopping),
        seed=_plain_int(seed),
        tuner=tuner,
        tasks=_tasks_text(tasks),
        input_shapes=_shapes_text(input_shapes),
        dims=_plain_dims(dims),
        build_timeout_s=_seconds(build_timeout),
        run_timeout_s=_seconds(run_timeout),
        measure=measure,
        library=None if folder is None else os.path.abspath(folder),
        retune=retune,
        records=tuple(map(os.path.abspath, _paths(records))),
        plugins=tuple(map(os.path.abspath, _paths(plugins))),
        cluster=cluster,
    )
    path = None if output is None else Path(output)
    log = start_run(
        options, _loader(options), path, overwrite=overwrite, started=started, watcher=on_record
    )
    return summarize(log.absolute() if os.fspath(log) == "-" else log)


def resume(
    log: StrPath,
    *,
    trials: int | None = None,
    time_budget: float | str | None = None,
    build_timeout: float | str | None = None,
    run_timeout: float | str | None = None,
    cluster: str | None = None,
    on_record: Callable[[Record], None] | None = None,
) -> TuningSummary:
    """Finish a run's own budget, or give it that many more trials or that much more time."""
    started = time.monotonic()
    from tunecli.records.summary import summarize
    from tunecli.tuning.resume import Extension, resume_run

    extension = Extension(
        _plain_int(trials),
        _seconds(time_budget),
        _seconds(build_timeout),
        _seconds(run_timeout),
        cluster,
    )
    resume_run(Path(log), extension, _loader, started=started, watcher=on_record)
    return summarize(log, -1)


def report(
    log: StrPath,
    *,
    run: int | None = None,
    html: StrPath | None = None,
    csv: StrPath | None = None,
    emit: StrPath | None = None,
) -> TuningSummary:
    """Summarise a log, and write the files that are named. `run` picks one of several runs."""
    from tunecli.reports.files import report as report_log

    return report_log(log, run=run, html=html, csv=csv, emit=emit)


def describe(log: StrPath | None = None, *, diff: bool = False) -> dict[str, Any]:
    """This machine, or the one that a log records. `diff` adds how the two differ."""
    from tunecli.reports.environment import describe as describe_machine

    return describe_machine(log, diff=diff)


def compile(
    workload: StrPath,
    *,
    records: Paths | None = (),
    library: StrPath | bool | None = True,
    strict: bool = False,
    target: str = "llvm",
    threads: int | None = None,
    input_shapes: Shapes | None = None,
    dims: Mapping[str, int] | None = None,
    plugins: Paths | None = (),
    fallback: bool = True,
) -> Model:
    """Build a model with the records' configs, or else the library's, or else the defaults."""
    from tunecli.compiler.compile import compile_program, require_tuned
    from tunecli.records.library import Library
    from tunecli.schedules.plugins import load_plugins
    from tunecli.targets.parse import parse_target
    from tunecli.tuning.lookup import Knowledge
    from tunecli.workloads.resolve import load_program, workload_text

    parsed, folder = parse_target(target, _plain_int(threads)), _library_folder(library)
    load_plugins(_paths(plugins))
    knowledge = Knowledge(parsed, _paths(records), None if folder is None else Library(folder))
    source, shapes = workload_text(workload), _shapes_text(input_shapes)
    if not shapes and not dims:
        shapes, dims = knowledge.tuned_shapes(knowledge.runs_of(source))
    program = load_program(source, shapes, dims or {}, parsed)
    model = compile_program(program, parsed, knowledge.choices(program.tasks()), fallback=fallback)
    if strict:
        require_tuned(model)
    return model


def load(path: StrPath, *, threads: int | None = None) -> Model:
    """Open a .tcm file. It holds machine code, so open only one that you would run as a program.

    `threads` may be fewer than the model was compiled for.
    """
    with no_fork:
        from tunecli.runtime.model import load as load_model

        return load_model(path, threads=threads)


def list_tasks(
    workload: StrPath,
    *,
    target: str = "llvm",
    threads: int | None = None,
    input_shapes: Shapes | None = None,
    dims: Mapping[str, int] | None = None,
) -> Workload:
    """What `tune --tasks list` shows."""
    from tunecli.targets.parse import parse_target
    from tunecli.tuning.workload import Workload
    from tunecli.workloads.resolve import load_program, workload_text

    loader = partial(load_program, workload_text(workload), _shapes_text(input_shapes), dims or {})
    return Workload.load(loader, parse_target(target, _plain_int(threads)))


def _loader(options: Options) -> ProgramLoader:
    from tunecli.workloads.resolve import load_program

    return partial(load_program, options.workload, options.input_shapes, options.dims)


def _plain_int(number: Any) -> Any:
    """NumPy's integers become Python's. Anything else is left for its option's own check."""
    return int(number) if isinstance(number, Integral) and not isinstance(number, bool) else number


def _tasks_text(tasks: str | int | Iterable[int] | None) -> str | None:
    if tasks is None or isinstance(tasks, str):
        return tasks
    return ",".join(map(str, tasks)) if isinstance(tasks, Iterable) else str(tasks)


def _paths(paths: Paths | None) -> list[Path]:
    if paths is None:
        return []
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(one) for one in paths]


def _seconds(duration: float | str | None) -> float | None:
    from tunecli.reports.units import parse_duration

    if isinstance(duration, str):
        return parse_duration(duration)
    return None if duration is None else float(duration)


def _shapes_text(shapes: Shapes | None) -> str | None:
    if shapes is None or isinstance(shapes, str):
        return shapes
    spelt = (f"{name}:[{','.join(map(str, shape))}]" for name, shape in shapes.items())
    return " ".join(spelt) or None


def _plain_dims(dims: Mapping[str, int] | None) -> dict[str, int]:
    from tunecli.graph.loading.input_shapes import parse_dims

    return parse_dims(f"{name}={size}" for name, size in (dims or {}).items())


def _library_folder(library: StrPath | bool | None) -> Path | None:
    from tunecli.records.library import default_folder

    if library is False:
        return None
    return default_folder() if library is None or library is True else Path(library)
