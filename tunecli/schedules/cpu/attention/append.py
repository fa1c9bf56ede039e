"""Writing a decoder's new keys and values into its cache, with the rotary embedding."""

import numpy as np

from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.attention import LEAST_RANGE
from tunecli.ops.cache import Append, Part
from tunecli.ops.strided import dense_strides
from tunecli.ops.task import Task
from tunecli.schedules.appended_rows import rows_to_write
from tunecli.schedules.cpu.blocks import vector_steps
from tunecli.schedules.cpu.floats import load_floats, store_floats
from tunecli.schedules.indexing import dot
from tunecli.schedules.narrow_epilogue import ROUNDER
from tunecli.schedules.template import Config, Knobs, Template
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.target import CpuTarget

_ROWS_PER_ITEM = 16


class CacheAppend(Template[Append, CpuTarget]):
    """A parallel item is a few positions of every head."""

    name = "append"
    open_sizes = True

    def supports(self, task: Task, target: CpuTarget) -> bool:
        return isinstance(task, Append)

    def knobs(self, task: Append, target: CpuTarget) -> Knobs:
        return {}

    def emit(self, k: CpuKernel, task: Append, config: Config, target: CpuTarget) -> None:
        first, stop = rows_to_write(k, task, k.operands)
        chunks = (stop - first + (_ROWS_PER_ITEM - 1)) // _ROWS_PER_ITEM
        with k.parallel(chunks * task.batch) as item:
            image, own = item // chunks, first + item % chunks * _ROWS_PER_ITEM
            rows = own, k.minimum(own + _ROWS_PER_ITEM, stop)
            start = task.past if task.used is None else k.load(k.operands["starts"] + image)
            for at, part in enumerate(task.parts):
                with k.loop(part.heads) as head:
                    _write_rows(k, task, at, [image, head], rows, start)


def _write_rows(
    k: CpuKernel, task: Append, at: int, head: list[Index], rows: tuple[Value, Value], start: Index
) -> None:
    """Some rows of one (image, head), whose new ones begin at `start`."""
    part, (first, stop) = task.parts[at], rows
    head_row = dot(head, dense_strides(task.present_shape(part)[:3])[:2])
    present = k.operands[f"present{at}"] + head_row * part.depth
    if part.past_strides is None:
        present -= start * part.depth
    else:
        with k.loop(first, k.minimum(stop, start)) as row:
            past = k.operands[f"past{at}"] + dot([*head, row], part.past_strides)
            _copy(k, present + row * part.depth, past, part.depth)
    with k.loop(k.maximum(first, start), k.minimum(stop, start + task.new)) as row:
        new = k.operands[f"new{at}"] + dot([*head, row - start], part.strides)
        if part.rotated:
            angles = dot([head[0], row - start], task.rotary_strides or ())
            _rotate(k, part, present + row * part.depth, new, angles)
        else:
            _copy(k, present + row * part.depth, new, part.depth)
    if at in task.cached and task.used is not None:
        zeros = k.vector([0.0] * k.target.lanes, "float32")
        with k.loop(k.maximum(first, start + task.new), stop) as row:
            for column, mask in vector_steps(k, part.depth):
                store_floats(k, present + (row * part.depth + column), zeros, mask)
    if at in task.cached and task.packing:
        with k.loop(first, stop) as row:
            packed = k.operands[f"packed{at}"] + (row + head_row) * part.depth
            scale = _pack(k, packed, present + row * part.depth, part.depth)
            k.store(k.operands[f"scales{at}"] + (row + head_row), scale)


def _copy(k: CpuKernel, destination: Pointer, source: Pointer, depth: int) -> None:
    for column, mask in vector_steps(k, depth):
        store_floats(k, destination + column, load_floats(k, source + column, mask), mask)


def _rotate(k: CpuKernel, part: Part, destination: Pointer, source: Pointer, angles: Index) -> None:
    rows, half = (source, k.operands["cos"] + angles, k.operands["sin"] + angles), part.depth // 2
    for column, mask in vector_steps(k, half):
        x, cos, sin = (
            [load_floats(k, row + (column + side), mask) for side in (0, half)] for row in rows
        )
        store_floats(k, destination + column, x[0] * cos[0] - x[1] * sin[0], mask)
        store_floats(k, destination + (column + half), x[1] * cos[1] + x[0] * sin[1], mask)


def _pack(k: CpuKernel, destination: Pointer, source: Pointer, depth: int) -> Value:
    """Round a row to integers, and return their factor. It is not finite if the row is not."""
    level = float(np.iinfo(destination.dtype).max)
    # As integers, magnitudes keep their order and put NaN first.
    largest = k.variable(k.bitcast(k.vector([LEAST_RANGE] * k.target.lanes, "float32"), "int32"))
    for column, mask in vector_steps(k, depth):
        magnitudes = k.bitcast(load_floats(k, source + column, mask), "int32") & 0x7FFFFFFF
        largest.set(k.maximum(largest.get(), magnitudes))
    reach = k.bitcast(k.fold_lanes(largest.get(), k.maximum), "float32")
    for column, mask in vector_steps(k, depth):
        shifted = k.fma(load_floats(k, source + column, mask), level / reach, ROUNDER)
        k.store(destination + column, k.cast(k.bitcast(shifted, "int32"), destination.dtype), mask)
    return reach / level
