"""What a run keeps of its workload. The weights are not among it."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tunecli.configs.traffic import FIXED, Band, traffic_bands
from tunecli.errors import UsageError
from tunecli.graph.program import Program
from tunecli.ops.task import Task
from tunecli.records.types import Calls
from tunecli.targets.target import Target

ProgramLoader: TypeAlias = Callable[[Target], Program]
"""It can be pickled, so that a worker imports the model for itself."""


@dataclass(frozen=True)
class Workload:
    tasks: dict[Task, int]
    """Each tunable task with its weight."""
    untuned_ops: dict[str, int]
    weight_bytes: int
    fixed_kernels: int
    """The distinct kernels that are not tuned."""
    load_s: float
    bands: tuple[Band, ...]

    @classmethod
    def of_task(cls, task: Task) -> "Workload":
        """One that has no program."""
        return cls({task: 1}, {}, weight_bytes=0, fixed_kernels=0, load_s=0.0, bands=FIXED)

    @classmethod
    def load(
        cls,
        loader: ProgramLoader,
        target: Target,
        dims: Mapping[str, int | str] | None = None,
        traffic: Sequence[Calls] = (),
    ) -> "Workload":
        started = time.monotonic()
        program = loader(target)
        kernels = program.kernels()
        # A node may take several steps, and is covered if one of them is tunable.
        nodes = {(step.label, op_type) for step in program.all_steps() for op_type in step.op_types}
        tunable = [step for step in kernels if step.task.tunable]
        nodes -= {(step.label, op_type) for step in tunable for op_type in step.op_types}
        untuned = Counter(op_type for _, op_type in nodes)
        return cls(
            tasks=program.tasks(),
            untuned_ops=dict(sorted(untuned.items())),
            weight_bytes=sum(constant.nbytes for constant in program.constants.values()),
            fixed_kernels=len({step.task for step in kernels if not step.task.tunable}),
            load_s=time.monotonic() - started,
            bands=traffic_bands(program, dims or {}, traffic),
        )


def parse_selection(text: str) -> list[range]:
    """The ranges in `0,2,5-7`."""
    spans = []
    for part in text.split(","):
        ends = [end.strip() for end in part.split("-")]
        numeric = all(end.isascii() and end.isdigit() and len(end) < 10 for end in ends)
        if len(ends) > 2 or not numeric or int(ends[0]) > int(ends[-1]):
            raise UsageError(
                f"cannot read {part.strip()!r} in --tasks; "
                "give `list`, or numbers and rising ranges such as 0,2,5-7"
            )
        spans.append(range(int(ends[0]), int(ends[-1]) + 1))
    return spans


def select_tasks(tasks: dict[Task, int], selection: str | None) -> dict[Task, int]:
    if selection is None:
        return tasks
    spans = parse_selection(selection)
    if (last := max(span[-1] for span in spans)) >= len(tasks):
        held = f"its tasks are 0 to {len(tasks) - 1}" if tasks else "it has none to tune"
        raise UsageError(f"the workload has no task {last}: {held}; `--tasks list` shows them")
    chosen = (pair for index, pair in enumerate(tasks.items()) if any(index in s for s in spans))
    return dict(chosen)
