"""A run's tasks: which they are, where each one starts, and which the library has finished."""

import gc
from pathlib import Path

from tunecli.ops.codec import encode_task
from tunecli.ops.task import Task
from tunecli.records.library import Library
from tunecli.records.limits import Limits
from tunecli.records.types import Options, Reused, TaskInfo, TaskList
from tunecli.targets.target import Target
from tunecli.tuning.lookup import Knowledge, template_versions
from tunecli.tuning.spaces import Spaces
from tunecli.tuning.workload import ProgramLoader, Workload, select_tasks


def list_tasks(
    options: Options, loader: ProgramLoader, target: Target, spaces: Spaces
) -> tuple[TaskList, list[Reused]]:
    library = None if options.library is None else Library(Path(options.library))
    knowledge = Knowledge(target, [Path(log) for log in options.records], library)
    workload = Workload.load(loader, target)
    # The importer's objects form cycles, which would keep the weights for a long time yet.
    gc.collect()
    tasks = select_tasks(workload.tasks, options.tasks)
    reused = [] if options.retune else _finished_tasks(options, tasks, spaces, knowledge)
    skipped = {one.task for one in reused}
    listed = TaskList(
        tasks=tuple(
            _task_info(task, weight, spaces, None if task.name in skipped else knowledge)
            for task, weight in tasks.items()
        ),
        untuned_ops=workload.untuned_ops,
        weight_bytes=workload.weight_bytes,
        fixed_kernels=workload.fixed_kernels,
        load_s=round(workload.load_s, 4),
    )
    return listed, reused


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
