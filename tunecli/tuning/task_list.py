"""A run's tasks: which they are, where each one starts, and which the library has finished."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tunecli.configs.lookup import Knowledge, template_versions
from tunecli.configs.sized_tasks import sized_tasks
from tunecli.measure.open_sizes import typical_sizes
from tunecli.ops.codec import encode_task
from tunecli.ops.task import Task
from tunecli.records.library import Library
from tunecli.records.limits import Limits
from tunecli.records.types import Options, Reused, TaskInfo, TaskList
from tunecli.schedules.space import Space
from tunecli.schedules.template import Config
from tunecli.targets.target import Target
from tunecli.tuning.progress import work_of
from tunecli.tuning.spaces import Spaces
from tunecli.tuning.workload import ProgramLoader, Workload, select_tasks


@dataclass(frozen=True)
class _Sized:
    space: Space
    weight: int
    share: float


def list_tasks(
    options: Options, source: ProgramLoader | Task, target: Target, spaces: Spaces
) -> tuple[TaskList, list[Reused]]:
    library = None if options.library is None else Library(Path(options.library))
    knowledge = Knowledge(target, [Path(log) for log in options.records], library)
    if isinstance(source, Task):
        workload = Workload.of_task(source)
    else:
        workload = Workload.load(source, target, options.dims, options.traffic)
    # The importer's objects form cycles, which would keep the weights for a long time yet.
    gc.collect()
    tasks = [
        _Sized(spaces.sized(sized, _shared_default(task, spaces)), weight, share)
        for task, weight in select_tasks(workload.tasks, options.tasks).items()
        for sized, share in sized_tasks(task, workload.bands).items()
    ]
    reused = [] if options.retune else _finished_tasks(options, tasks, knowledge)
    skipped = {one.task for one in reused}
    listed = TaskList(
        tasks=tuple(
            _task_info(one, None if one.space.task.name in skipped else knowledge) for one in tasks
        ),
        untuned_ops=workload.untuned_ops,
        weight_bytes=workload.weight_bytes,
        fixed_kernels=workload.fixed_kernels,
        load_s=round(workload.load_s, 4),
    )
    return listed, reused


def _shared_default(task: Task, spaces: Spaces) -> Config | None:
    return next(iter(spaces(task).defaults), None) if task.symbols else None


def _finished_tasks(
    options: Options, tasks: Sequence[_Sized], knowledge: Knowledge
) -> list[Reused]:
    # A run that times nothing is a check of the kernels, which no old timing stands in for.
    if not tasks or not options.measure:
        return []
    asked = Limits.of(options).per_task(len(tasks))
    found = (
        (sized.space, *finished)
        for sized in tasks
        if (finished := knowledge.finished(sized.space, asked))
    )
    return [
        Reused(
            task=entry.task,
            config=dict(config),
            best_s=entry.best_s,
            default_s=entry.default_s,
            trials=entry.trials,
            retimed=entry.retimed,
            effort=entry.effort,
            work=work_of(space, config),
        )
        for space, entry, config in found
    ]


def _task_info(sized: _Sized, knowledge: Knowledge | None) -> TaskInfo:
    """Without `knowledge` the task is skipped, and needs neither default nor seeds."""
    space, task = sized.space, sized.space.task
    return TaskInfo(
        name=task.name,
        weight=sized.weight,
        flops=task.typical.flops,
        definition=encode_task(task),
        templates=template_versions(space),
        default=dict(space.defaults[0]) if knowledge and space.defaults else None,
        seeds=tuple(map(dict, knowledge.seeds(space))) if knowledge else (),
        share=sized.share,
        sizes=typical_sizes(task),
    )
