"""What both forms of attention do to a score and to a row's result."""

import math

from tunecli.ir.gpu.kernel import GpuKernel
from tunecli.ir.values import Index, Value
from tunecli.ops.attention import DROPPING, Attention
from tunecli.schedules.indexing import dot
from tunecli.sizes import bounds

LOG2_E = math.log2(math.e)


def with_mask(k: GpuKernel, task: Attention, score: Value, place: tuple[Index, ...]) -> Value:
    """`place` is the batch, head, query and key, which must all lie inside the mask."""
    if task.mask_strides is None:
        return score
    mask = k.cast(k.load(k.operands["mask"] + dot(place, task.mask_strides)), "float32")
    return k.select(mask <= DROPPING, mask, score + mask) if task.mask_drops else score + mask


def finite_peak(k: GpuKernel, peak: Value) -> Value:
    """While a row is all minus infinity, subtracting its peak would give NaN."""
    return k.select(peak.eq(-math.inf), 0.0, peak)


def unless_empty(k: GpuKernel, task: Attention, result: Value, total: Value) -> Value:
    """Zeros where the task wants them for a row that gave no key any weight."""
    if task.zero_masked_rows:
        return k.select(total.eq(0), 0.0, result)
    if bounds(task.keys)[0] == 0:
        return k.select(k.coerce(task.keys, k.index).eq(0), 0.0, result)
    return result
