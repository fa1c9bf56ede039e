"""Starting a run: everything that can be refused is refused before its log exists."""

import gc
import os
import re
from contextlib import closing
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

from tunecli.errors import UsageError
from tunecli.measure.connect import open_measurer
from tunecli.measure.protocol import Measurer
from tunecli.ops.codec import encode_task
from tunecli.ops.task import Task
from tunecli.records.library import Library
from tunecli.records.limits import Limits
from tunecli.records.run_state import RunState
from tunecli.records.types import FORMAT_VERSION, Options, Reused, Run, TaskInfo
from tunecli.records.writer import LogWriter, check_new_log
from tunecli.schedules.plugins import load_plugins
from tunecli.targets.codec import encode_target
from tunecli.targets.parse import target_text
from tunecli.targets.target import CpuTarget
from tunecli.tuning.invocation import Invocation
from tunecli.tuning.lookup import Knowledge, template_versions
from tunecli.tuning.options import check_options, measure_options, repeat_command
from tunecli.tuning.recorder import Clock, Faults, Recorder, Watcher
from tunecli.tuning.signals import Stop
from tunecli.tuning.spaces import Spaces
from tunecli.tuning.workload import ProgramLoader, Workload, file_hash, select_tasks
from tunecli.workloads.operator_spec import is_spec

_PEAK_WORTH_S = 10.0
"""A shorter time budget is not spent on measuring the machine's peak."""
_PEAK_TIMEOUT_S = 10.0


def start_run(
    options: Options,
    loader: ProgramLoader,
    output: Path | None,
    *,
    overwrite: bool,
    started: float,
    watcher: Watcher | None,
) -> Path:
    """Tune, and return the log's path. `started` is when the command began."""
    check_options(options)
    _check_output(options, output or default_log(options.workload), overwrite)
    library = None if options.library is None else Library(Path(options.library))
    clock, faults, stop = Clock(started), Faults(), Stop()
    load_plugins(options.plugins)
    settings = measure_options(options)
    measurer = open_measurer(options.target, options.threads, settings, stop, options.cluster)
    with closing(measurer):
        knowledge = Knowledge(measurer.target, [Path(log) for log in options.records], library)
        workload = Workload.load(loader, measurer.target)
        # The importer's objects form cycles, which would keep the weights for a long time yet.
        gc.collect()
        spaces = Spaces(measurer.target, faults)
        tasks = select_tasks(workload.tasks, options.tasks)
        reused = [] if options.retune else _finished_tasks(options, tasks, spaces, knowledge)
        skipped = {one.task for one in reused}
        infos = tuple(
            _task_info(task, weight, spaces, None if task.name in skipped else knowledge)
            for task, weight in tasks.items()
        )
        busy = len(reused) < len(tasks) and options.trials != 0
        if busy:
            measurer.start(workload.weight_bytes)
        run = _header(options, measurer, workload, infos, clock, busy)
        path = output or default_log(options.workload)
        with stop.on_signals(), closing(LogWriter(path, create=True)) as writer:
            writer.start(run, overwrite)
            if watcher:
                watcher(run)
            recorder = Recorder(writer, RunState(run), clock, faults, watcher)
            for record in reused:
                recorder.record(record)
            model = loader if run.whole_model else None
            Invocation(recorder, measurer, spaces, stop, model).run()
    return path


def default_log(workload: str) -> Path:
    """A name in the working folder that no file has."""
    name = Path(workload).stem if os.path.isfile(workload) else workload
    words = "-".join(re.findall(r"[A-Za-z0-9_]+", name.replace("=", "")))[:60] or "run"
    stem = f"{words}-{datetime.now():%Y%m%d-%H%M%S}"
    paths = (Path(f"{stem}{f'-{copy}' * (copy > 1)}.jsonl") for copy in count(1))
    return next(path for path in paths if not os.path.lexists(path))


def _check_output(options: Options, output: Path, overwrite: bool) -> None:
    for source in (options.workload, *options.plugins, *options.records):
        if os.path.exists(output) and os.path.exists(source) and output.samefile(source):
            raise UsageError(f"-o {output} would replace a file that this run reads; name another")
    check_new_log(output, overwrite)


def _finished_tasks(
    options: Options, tasks: dict[Task, int], spaces: Spaces, knowledge: Knowledge
) -> list[Reused]:
    # A run that times nothing is a check of the kernels, which no old timing stands in for.
    if not tasks or not options.measure:
        return []
    asked = Limits.of(options).per_task(len(tasks))
    found = (knowledge.finished(spaces(task), asked) for task in tasks)
    return [
        Reused(
            task=entry.task,
            config=dict(config),
            best_s=entry.best_s,
            default_s=entry.default_s,
            trials=entry.trials,
            retimed=entry.retimed,
            effort=entry.effort,
        )
        for entry, config in filter(None, found)
    ]


def _task_info(task: Task, weight: int, spaces: Spaces, knowledge: Knowledge | None) -> TaskInfo:
    """Without `knowledge` the task is skipped, and needs neither default nor seeds."""
    space = spaces(task)
    return TaskInfo(
        name=task.name,
        weight=weight,
        flops=task.flops,
        definition=encode_task(task),
        templates=template_versions(space),
        default=dict(space.defaults[0]) if knowledge and space.defaults else None,
        seeds=tuple(map(dict, knowledge.seeds(space))) if knowledge else (),
    )


def _header(
    options: Options,
    measurer: Measurer,
    workload: Workload,
    tasks: tuple[TaskInfo, ...],
    clock: Clock,
    busy: bool,
) -> Run:
    target = target_text(measurer.target)
    return Run(
        format_version=FORMAT_VERSION,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        command=repeat_command(options, target),
        seed=options.seed,
        options=options,
        target=target,
        hardware=encode_target(measurer.target),
        environment=dict(measurer.machine),
        model_sha256=file_hash(options.workload),
        whole_model=os.path.isfile(options.workload) or not is_spec(options.workload),
        tasks=tasks,
        untuned_ops=workload.untuned_ops,
        weight_bytes=workload.weight_bytes,
        fixed_kernels=workload.fixed_kernels,
        load_s=round(workload.load_s, 4),
        peak_flops=_peak_flops(options, measurer, clock) if busy else None,
        import_s=round(clock.elapsed_s, 4),
    )


def _peak_flops(options: Options, measurer: Measurer, clock: Clock) -> float | None:
    brief = (options.time_budget_s or _PEAK_WORTH_S) < _PEAK_WORTH_S
    if brief or not options.measure or not isinstance(measurer.target, CpuTarget):
        return None
    deadline = clock.deadline(clock.elapsed_s + _PEAK_TIMEOUT_S)
    peak = measurer.call("tunecli.targets.cpu.peak:measure_peak_flops", [measurer.target], deadline)
    return peak if isinstance(peak, float) else None
