"""Starting a run: everything that can be refused is refused before its log exists."""

import dataclasses
import os
import re
from contextlib import closing
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tunecli.configs.file_hash import file_hash
from tunecli.files import require_unread
from tunecli.measure.connect import open_measurer
from tunecli.measure.protocol import Measurer
from tunecli.records.precision import PrecisionState
from tunecli.records.run_state import RunState
from tunecli.records.types import Options, Run, format_version
from tunecli.records.user_workload import UserWorkload
from tunecli.records.writer import LogWriter, check_new_log
from tunecli.schedules.plugins import load_plugins
from tunecli.targets.codec import encode_target
from tunecli.targets.parse import target_text
from tunecli.tuning.invocation import Invocation
from tunecli.tuning.options import check_options, measure_options, repeat_command
from tunecli.tuning.precision.options import Given, check_precision_options
from tunecli.tuning.precision.stage import precision_stage
from tunecli.tuning.recorder import Clock, Faults, Recorder, Watcher
from tunecli.tuning.signals import Stop
from tunecli.tuning.spaces import Spaces
from tunecli.tuning.task_list import list_tasks
from tunecli.tuning.user_kernel import keep_kernel, kernel_options, list_kernel
from tunecli.tuning.workload import ProgramLoader
from tunecli.workloads.files_read import files_read
from tunecli.workloads.operator_spec import is_spec
from tunecli.workloads.samples.text import text_files

_PEAK_WORTH_S = 10.0
"""A shorter time budget is not spent on measuring the machine's peak."""
_PEAK_TIMEOUT_S = 10.0


def start_run(
    options: Options,
    workload: ProgramLoader | UserWorkload,
    output: Path | LogWriter | None,
    given: Given,
    *,
    overwrite: bool,
    started: float,
    watcher: Watcher | None,
) -> Path:
    """Tune, and return the log's path. `started` is when the command began.

    `output` is a writer for a run that is a member of a program's.
    """
    kernel = workload if isinstance(workload, UserWorkload) else None
    loader = None if isinstance(workload, UserWorkload) else workload
    options = kernel_options(options, kernel) if kernel else options
    check_options(options)
    check_precision_options(options, given)
    if not isinstance(output, LogWriter):
        check_output(options, output or default_log(options.workload), overwrite, kernel)
    clock, faults, stop = Clock(started), Faults(), Stop()
    load_plugins(options.plugins)
    settings = dataclasses.replace(measure_options(options), kernel=kernel)
    measurer = open_measurer(options.target, options.threads, settings, stop, options.cluster)
    with closing(measurer):
        spaces = Spaces(measurer.target, faults, kernel)
        if isinstance(workload, UserWorkload):
            listed, reused = list_kernel(options, workload, measurer, spaces, clock)
        else:
            listed, reused = list_tasks(options, workload, measurer.target, spaces)
        if options.max_error is not None:
            # These were the float32 tasks. The run's own follow from its choice of precision.
            listed, reused = replace(listed, tasks=()), []
        busy = len(reused) < len(listed.tasks) and options.trials != 0
        if busy := busy or options.max_error is not None:
            measurer.start(listed.weight_bytes)
        run = listed.applied_to(run_header(options, measurer, clock, busy, kernel is None))
        choose = loader and precision_stage(
            options, given, loader, measurer, clock, PrecisionState()
        )
        if not isinstance(output, LogWriter):
            output = LogWriter(output or default_log(options.workload), create=True)
        with stop.on_signals(), closing(output) as writer:
            run = keep_kernel(run, kernel, writer.path) if kernel else run
            writer.start(run, overwrite)
            if watcher:
                watcher(run)
            recorder = Recorder(writer, RunState(run), clock, faults, watcher)
            for record in reused:
                recorder.record(record)
            model = loader if run.whole_model else None
            Invocation(recorder, measurer, spaces, stop, model, choose, given.samples).run()
    return writer.path


def default_log(workload: str) -> Path:
    """A name in the working folder that no file has."""
    name = Path(workload).stem if os.path.exists(workload) else workload
    words = "-".join(re.findall(r"[A-Za-z0-9_]+", name.replace("=", "")))[:60] or "run"
    stem = f"{words}-{datetime.now():%Y%m%d-%H%M%S}"
    paths = (Path(f"{stem}{f'-{copy}' * (copy > 1)}.jsonl") for copy in count(1))
    return next(path for path in paths if not os.path.lexists(path))


def check_output(
    options: Options, output: Path, overwrite: bool, kernel: UserWorkload | None = None
) -> None:
    others = (*options.plugins, *options.records, options.samples, options.library)
    others += text_files(options.workload, options.text, options.tokenizer)
    require_unread(output, files_read(None if kernel else options.workload, *others))
    require_unread(output, kernel.files_read if kernel else ())
    check_new_log(output, overwrite)


def run_header(
    options: Options, measurer: Measurer, clock: Clock, busy: bool, is_model: bool = True
) -> Run:
    target = target_text(measurer.target)
    flops, read_rates = (busy and is_model and _peaks(options, measurer, clock)) or ({}, ())
    return Run(
        format_version=format_version(options),
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        command=repeat_command(options, target),
        seed=options.seed,
        options=options,
        target=target,
        hardware=encode_target(measurer.target),
        environment=dict(measurer.machine),
        model_sha256=file_hash(options.workload) if is_model else None,
        whole_model=is_model
        and (os.path.isfile(options.workload) or not is_spec(options.workload)),
        peak_flops=flops.get("float32"),
        format_peak_flops=flops,
        read_rates=tuple(read_rates),
        import_s=round(clock.elapsed_s, 4),
    )


def _peaks(options: Options, measurer: Measurer, clock: Clock) -> tuple[Any, Any] | None:
    brief = (options.time_budget_s or _PEAK_WORTH_S) < _PEAK_WORTH_S
    if brief or not options.measure or not measurer.target.host_threads:
        return None
    deadline = clock.deadline(clock.elapsed_s + _PEAK_TIMEOUT_S)
    peaks = measurer.call("tunecli.targets.cpu.peak:measure_peaks", [measurer.target], deadline)
    return peaks if isinstance(peaks, tuple) else None
