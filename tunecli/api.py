"""The Python functions, one a subcommand.

Each imports what it needs when it is called, so that importing tunecli costs next to nothing and
loading a model pulls in neither ONNX nor XGBoost.
"""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

from tunecli.arguments import (
    Dims,
    Paths,
    Shapes,
    StrPath,
    given_for,
    library_folder,
    loader_for,
    paths_of,
    plain_int,
    refuse_for_a_recording,
    samples_of,
    seconds_of,
    shapes_text,
    sizes_of,
    tasks_text,
    with_traffic,
)
from tunecli.errors import UsageError, memory_for
from tunecli.targets.forks import no_fork

if TYPE_CHECKING:
    from tunecli.records.summary import TuningSummary
    from tunecli.records.types import Record
    from tunecli.runtime.model import Model
    from tunecli.tuning.precision.error import Metric
    from tunecli.tuning.workload import Workload
    from tunecli.workloads.samples.sources import SampleSource
    from tunecli.workloads.user.definitions import Function, Kernel

InMemory: TypeAlias = Any
"""Bytes, a `ModelProto`, or what `torch.onnx.export` returns."""
_Tune = TypeVar("_Tune", bound=Callable[..., "TuningSummary"])


def _taking_a_model_in_memory(tune: _Tune) -> _Tune:
    @wraps(tune)
    def from_a_file(workload: Any, **options: Any) -> TuningSummary:
        from tunecli.workloads.in_memory import saved_beside, serialised

        if (model := serialised(workload)) is None:
            return tune(workload, **options)
        # The time budget starts inside `tune`, and must count these imports.
        from tunecli.graph.loading.onnx_file import open_model
        from tunecli.tuning.start import default_log

        open_model(model)
        log = Path(options.pop("output", None) or default_log("model"))
        with saved_beside(log, model) as path:
            return tune(path, output=log, **options)

    return cast(_Tune, from_a_file)


@_taking_a_model_in_memory
def tune(
    workload: StrPath | Kernel | Function | InMemory,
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
    dims: Dims | None = None,
    build_timeout: float | str | None = None,
    run_timeout: float | str | None = None,
    measure: bool = True,
    library: StrPath | bool | None = True,
    retune: bool = False,
    records: Paths | None = (),
    plugins: Paths | None = (),
    cluster: str | None = None,
    samples: SampleSource | None = None,
    max_error: float | str | None = None,
    precision: str | Iterable[str] | None = None,
    metric: Metric | None = None,
    score: str | None = None,
    max_score_drop: float | None = None,
    text: StrPath | None = None,
    tokenizer: StrPath | None = None,
    max_kl: float | str | None = None,
    on_record: Callable[[Record], None] | None = None,
) -> TuningSummary:
    """Search for a workload's fastest kernels, and write every trial to a log.

    The arguments are those of `tunecli tune`. Durations are seconds, or text such as "10m".
    `library` is a folder, True for the default one or False for none. `on_record` is called with
    each line once it is in the log. On SIGINT or SIGTERM the log is closed, and KeyboardInterrupt
    is raised. `metric(outputs, reference_outputs)`, averaged over the samples, takes the place of
    the error that `max_error` bounds. A model in memory is saved beside the log.
    """
    started = time.monotonic()
    from tunecli.programs.tuning import Caller, start_program
    from tunecli.records.summary import summarize
    from tunecli.records.types import Options
    from tunecli.tuning.precision.options import Given, parse_allowance, parse_formats
    from tunecli.tuning.start import start_run
    from tunecli.tuning.user_kernel import own_kernel
    from tunecli.workloads.resolve import workload_name
    from tunecli.workloads.samples.recording import is_recording

    kernel = own_kernel(
        workload,
        plain_int(seed),
        input_shapes=input_shapes,
        dim=dims,
        samples=samples,
        text=text,
        max_error=max_error,
        max_kl=max_kl,
        precision=precision,
        score=score,
        max_score_drop=max_score_drop,
        plugin=paths_of(plugins),
    )
    folder = library_folder(library)
    name = kernel.name if kernel else workload_name(cast(StrPath, workload))
    allowed_error = parse_allowance(max_error, max_kl)
    formats = parse_formats(precision, str(target))
    if is_recorded := is_recording(name):
        name = os.path.abspath(name)
        refuse_for_a_recording(
            name, samples=samples, input_shapes=input_shapes, dim=dims, tasks=tasks, text=text
        )
    given = Given(samples_of(name, samples, text, tokenizer, dims), metric)
    options = Options(
        workload=name,
        target=target,
        threads=plain_int(threads),
        trials=plain_int(trials),
        time_budget_s=seconds_of(time_budget),
        early_stopping=plain_int(early_stopping),
        seed=plain_int(seed),
        tuner=tuner,
        tasks=tasks_text(tasks),
        input_shapes=shapes_text(input_shapes),
        dims=sizes_of(name, given.samples, dims, shapes_text(input_shapes)),
        build_timeout_s=seconds_of(build_timeout),
        run_timeout_s=seconds_of(run_timeout),
        measure=measure,
        library=None if folder is None else os.path.abspath(folder),
        retune=retune,
        records=tuple(map(os.path.abspath, paths_of(records))),
        plugins=tuple(map(os.path.abspath, paths_of(plugins))),
        cluster=cluster,
        samples=os.path.abspath(samples) if isinstance(samples, str | os.PathLike) else None,
        max_error=allowed_error,
        precision=formats,
        metric=metric is not None,
        score=score,
        score_folder=None if score is None else os.getcwd(),
        max_score_drop=max_score_drop,
        kl=max_kl is not None,
        text=None if text is None else os.path.abspath(text),
        tokenizer=None if tokenizer is None else os.path.abspath(tokenizer),
    )
    path = None if output is None else Path(output)
    options = with_traffic(options, given.samples)
    if is_recorded or score is not None or max_score_drop is not None:
        caller = Caller(loader_for, partial(given_for, None, metric), started, on_record)
        log = start_program(options, given, path, overwrite, caller)
    else:
        log = start_run(
            options,
            kernel or loader_for(options),
            path,
            given,
            overwrite=overwrite,
            started=started,
            watcher=on_record,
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
    samples: SampleSource | None = None,
    metric: Metric | None = None,
    on_record: Callable[[Record], None] | None = None,
) -> TuningSummary:
    """Finish a run's own budget, or give it that many more trials or that much more time.

    A run that is still choosing its precision needs its `metric` again, and its `samples` unless
    they are still in their folder.
    """
    started = time.monotonic()
    from tunecli.programs.tuning import Caller, last_program, resume_program
    from tunecli.records.reader import read_records
    from tunecli.records.run_state import run_states
    from tunecli.records.summary import summarize
    from tunecli.tuning.resume import Extension, reopened, resume_run

    given = partial(given_for, samples, metric)
    extension = Extension(
        plain_int(trials),
        seconds_of(time_budget),
        seconds_of(build_timeout),
        seconds_of(run_timeout),
        cluster,
    )
    with closing(reopened(Path(log))) as writer:
        runs = run_states(read_records(log, "resume"))
        if program := last_program(runs):
            if len(program.run.models) > 1:
                refuse_for_a_recording(program.options.workload, samples=samples)
            resume_program(
                writer, program, extension, Caller(loader_for, given, started, on_record)
            )
        else:
            resume_run(
                writer, runs, extension, loader_for, given, started=started, watcher=on_record
            )
    return summarize(log, -1)


def report(
    log: StrPath,
    *,
    run: int | None = None,
    html: StrPath | None = None,
    csv: StrPath | None = None,
    emit: StrPath | None = None,
    t4: StrPath | None = None,
) -> TuningSummary:
    """Summarise a log, and write the files that are named. `run` picks one of several runs."""
    from tunecli.reports.files import report as report_log

    return report_log(log, run=run, html=html, csv=csv, emit=emit, t4=t4)


def describe(log: StrPath | None = None, *, diff: bool = False) -> dict[str, Any]:
    """This machine, or the one that a log records. `diff` adds how the two differ."""
    from tunecli.reports.environment import describe as describe_machine

    return describe_machine(log, diff=diff)


@memory_for("compile the model")
def compile(
    workload: StrPath | InMemory,
    *,
    records: Paths | None = (),
    library: StrPath | bool | None = True,
    strict: bool = False,
    target: str | Iterable[str] = "llvm",
    threads: int | None = None,
    input_shapes: Shapes | None = None,
    dims: Dims | None = None,
    plugins: Paths | None = (),
    fallback: bool = True,
    samples: SampleSource | None = None,
    max_error: float | str | None = None,
    precision: str | None = None,
    text: StrPath | None = None,
    tokenizer: StrPath | None = None,
    max_kl: float | str | None = None,
    last_logits: bool = False,
) -> Model:
    """Build a model with the records' configs, or else the library's, or else the defaults.

    It has the precision that the records chose, and their sizes unless it is given others. Several
    targets give one model that runs the best build for the machine that it is on.
    """
    from tunecli.compiler.compile import compile_program, require_tuned
    from tunecli.configs.lookup import Knowledge
    from tunecli.records.library import Library
    from tunecli.runtime.model import Model
    from tunecli.schedules.plugins import load_plugins
    from tunecli.targets.parse import parse_targets
    from tunecli.tuning.precision.choice import Request
    from tunecli.workloads.fallbacks import fallback_warning
    from tunecli.workloads.files_read import files_read
    from tunecli.workloads.in_memory import serialised
    from tunecli.workloads.resolve import load_program, workload_text
    from tunecli.workloads.samples.recording import is_recording
    from tunecli.workloads.samples.text import text_files

    texts = [target] if isinstance(target, str) else list(target)
    targets, folder = parse_targets(texts, plain_int(threads)), library_folder(library)
    model_bytes, logs = serialised(workload), paths_of(records)
    source = workload_text(workload) if model_bytes is None else model_bytes
    if is_recording(source):
        raise UsageError(
            f"{source!s} is a program's recording; run the program under `tunecli exec`, or "
            "compile one of its models' files with --records LOG"
        )
    read = samples_of(source, samples, text, tokenizer, dims)
    request = Request.of(max_error, precision, texts[0], read, max_kl)
    load_plugins(paths_of(plugins))
    models: list[Model] = []
    for one in targets:
        knowledge = Knowledge(one, logs, None if folder is None else Library(folder))
        runs = knowledge.runs_of(source)
        shapes = shapes_text(input_shapes)
        sizes = sizes_of(source, read, dims, shapes)
        if not shapes and not sizes:
            shapes, sizes = knowledge.tuned_shapes(runs)
        loader = partial(
            load_program, source, shapes, sizes, open_axes=True, last_logits=last_logits
        )
        program = request.applied(loader, runs, one)
        choices = knowledge.choices(program.tasks())
        models.append(compile_program(program, one, choices, fallback=fallback))
        if len(models) == 1 and (warning := fallback_warning(program)):
            logging.getLogger(__name__).warning(warning)
        if strict:
            require_tuned(models[-1])
    model = models[0] if len(models) == 1 else Model.combined(models)
    others = *logs, *paths_of(plugins), samples, folder, *text_files(source, text, tokenizer)
    model.sources = tuple(files_read(source, *others))
    return model


def load(path: StrPath, *, threads: int | None = None) -> Model:
    """Open a .tcm file. It holds machine code, so open only one that you would run as a program.

    `threads` may be fewer than the model was compiled for.
    """
    with no_fork:
        from tunecli.runtime.model import load as load_model

        return load_model(path, threads=threads)


def patch_onnxruntime(records: Paths | None = None) -> None:
    """Do what `tunecli exec` does, for this process and the Python processes that it starts.

    Sessions that exist already stay as they are.
    """
    from tunecli.programs.patching import patch_from_inside
    from tunecli.session.logs import checked_logs

    patch_from_inside(checked_logs(records))


def list_tasks(
    workload: StrPath | Kernel | Function,
    *,
    target: str = "llvm",
    threads: int | None = None,
    input_shapes: Shapes | None = None,
    dims: Dims | None = None,
    samples: SampleSource | None = None,
    text: StrPath | None = None,
    tokenizer: StrPath | None = None,
) -> Workload:
    """What `tune --tasks list` shows."""
    from tunecli.targets.parse import parse_target
    from tunecli.tuning.user_kernel import local_task, own_kernel
    from tunecli.tuning.workload import Workload
    from tunecli.workloads.resolve import load_program, workload_text
    from tunecli.workloads.samples.recording import is_recording

    if kernel := own_kernel(workload, 0, input_shapes=input_shapes, dim=dims, samples=samples):
        return Workload.of_task(local_task(kernel))
    source = workload_text(cast(StrPath, workload))
    if is_recording(source):
        refuse_for_a_recording(source, tasks="list")
    shapes = shapes_text(input_shapes)
    sizes = sizes_of(source, samples_of(source, samples, text, tokenizer, dims), dims, shapes)
    loader = partial(load_program, source, shapes, sizes)
    return Workload.load(loader, parse_target(target, plain_int(threads)))
