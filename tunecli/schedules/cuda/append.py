"""Writing a decoder's new keys and values into its cache, with the rotary embedding."""

from functools import reduce

from tunecli.ir.gpu.kernel import GpuKernel
from tunecli.ir.types import Type
from tunecli.ir.values import Index, Value
from tunecli.ops.cache import Append
from tunecli.ops.strided import dense_strides
from tunecli.ops.task import Task
from tunecli.schedules.appended_rows import rows_to_write
from tunecli.schedules.cuda.sources import aligned_run, unravel
from tunecli.schedules.cuda.staging import VECTOR_BYTES
from tunecli.schedules.indexing import ceil_div, dot
from tunecli.schedules.template import Config, Knobs, Template
from tunecli.sizes import maximum
from tunecli.targets.target import CudaTarget

_THREADS = 256


class CacheAppend(Template[Append, CudaTarget]):
    """Each of the task's parts is a part of the grid, and a thread takes a vector at a time.

    Only the kernel knows whether it has to copy the past. So the grid covers the new rows, and is
    at least wide enough to keep the GPU busy in a loop over all of them.
    """

    name = "cuda_append"
    target_kind = "cuda"
    open_sizes = True

    def supports(self, task: Task, target: CudaTarget) -> bool:
        return isinstance(task, Append) and not task.packing

    def knobs(self, task: Append, target: CudaTarget) -> Knobs:
        return {}

    def emit(self, k: GpuKernel, task: Append, config: Config, target: CudaTarget) -> None:
        per_row = reduce(maximum, (part.heads * part.depth for part in task.parts))
        vectors = ceil_div(
            task.batch * task.new * per_row * Type(task.dtype).itemsize, VECTOR_BYTES
        )
        blocks = maximum(ceil_div(vectors, _THREADS), target.multiprocessors)
        with k.launch(blocks, _THREADS, parts=len(task.parts)) as at:
            first, stop = (k.cast(end, k.index.dtype) for end in rows_to_write(k, task, k.operands))
            for number in k.cases(at.part, range(len(task.parts))):
                part, run = task.parts[number], _run(task, number)
                rows: Index = stop - first
                if number not in task.cached:
                    rows = k.coerce(task.new, k.index)
                grid = task.batch, part.heads, rows, part.depth // run
                count = rows * (task.batch * part.heads * (part.depth // run))
                with k.loop(at.block * _THREADS + at.thread, count, blocks * _THREADS) as item:
                    image, head, row, vector = unravel(item, grid)
                    row = row + first if number in task.cached else row
                    _write(k, task, number, (image, head, row), vector * run)


def _run(task: Append, number: int) -> int:
    part = task.parts[number]
    sizes = [part.depth, *part.strides, *(part.past_strides or ())]
    if part.rotated:
        sizes += [part.depth // 2, *(task.rotary_strides or ())]
    return aligned_run(VECTOR_BYTES // Type(task.dtype).itemsize, *sizes)


def _write(
    k: GpuKernel, task: Append, number: int, place: tuple[Value, Value, Value], column: Value
) -> None:
    """One vector of a present, at its (image, head, row)."""
    part, run, (image, head, row) = task.parts[number], _run(task, number), place
    value = k.variable(0.0, Type(task.dtype, run))
    if part.past_strides is not None:
        start: Index = task.past
        if task.used is not None:
            start = k.cast(k.load(k.operands["starts"] + image), k.index.dtype)
        with k.when(row < start):
            past = k.operands[f"past{number}"] + (column + dot(place, part.past_strides))
            value.set(k.load(past, run))
        row -= start
    # Positions are unsigned, so this leaves out the past rows too.
    with k.when(row < task.new):
        new = k.operands[f"new{number}"] + dot((image, head, row), part.strides)
        value.set(k.load(new + column, run))
        if part.rotated:
            half, angles = part.depth // 2, column + dot((image, row), task.rotary_strides or ())
            partner = new + k.select(column < half, column + half, column - half)
            sources = new + column, partner, k.operands["cos"] + angles, k.operands["sin"] + angles
            own, other, cos, sin = (k.cast(k.load(source, run), "float32") for source in sources)
            turned = k.select(column < half, -other, other)
            value.set(k.cast(own * cos + turned * sin, task.dtype))
    offset = column + dot(place, dense_strides(task.present_shape(part))[:3])
    k.store(k.operands[f"present{number}"] + offset, value.get())
