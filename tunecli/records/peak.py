"""The least time in which a machine could run a task, by its measured peaks."""

from tunecli.ops.blockwise import BlockwiseMatmul
from tunecli.ops.codec import decode_task
from tunecli.ops.fused_matmul import FusedMatmul
from tunecli.ops.task import Task
from tunecli.records.types import Run, TaskInfo

NEAR_PEAK = 0.75
"""From this share of the peak, searching seldom finds more."""


def peak_share(info: TaskInfo, run: Run, time_s: float | None, work: float) -> float | None:
    if not (run.peak_flops and time_s):
        return None
    try:
        least_s = peak_time_s(decode_task(info.definition), run, work)
    except ValueError:
        # Of a task from another release, only the arithmetic is known.
        least_s = work * info.flops / run.peak_flops
    return least_s / time_s if least_s else None


def peak_time_s(task: Task, run: Run, work: float = 1.0) -> float | None:
    """That of its multiply-adds or of reading its weights, whichever is longer.

    `work` is the share of the direct algorithm's arithmetic that a kernel has to do.
    """
    task = task.typical
    flops_per_s = {"float32": run.peak_flops, **run.format_peak_flops}.get(_arithmetic(task))
    if not (flops_per_s and flops_per_s > 0 and task.flops):
        return None
    # The whole model's weights pass through the caches between two calls of a task.
    rates = [rate for size, rate in run.read_rates if size >= run.weight_bytes]
    bytes_per_s = next(iter(rates or [rate for _, rate in run.read_rates[-1:]]), 0.0)
    weight_bytes = sum(operand.nbytes for operand in task.inputs if operand.constant)
    reading_s = weight_bytes / bytes_per_s if bytes_per_s > 0 else 0.0
    return max(work * task.flops / flops_per_s, reading_s)


def _arithmetic(task: Task) -> str:
    if isinstance(task, FusedMatmul):
        return _arithmetic(task.products[-1])
    if isinstance(task, BlockwiseMatmul):
        return "int8" if task.rounds_input else "float32"
    return task.precision if task.dtype != "float64" else task.dtype
