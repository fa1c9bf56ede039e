"""The steps of attention's softmax that do not depend on how the scores are laid out."""

import math

import numpy as np

from tunecli.ir.math import tanh
from tunecli.ir.values import Index, Value
from tunecli.ops.attention import DROPPING, Attention
from tunecli.targets.cpu.kernel import CpuKernel

LOWEST = float(np.finfo(np.float32).min)
"""Where the largest score starts. From minus infinity, a masked score would give a NaN."""

_POWER_OF_TWO = (1.0, 0.693146977, 0.240222420, 0.0555073384, 0.00967152139, 0.00132647161)
"""A polynomial for 2 ** x on [-0.5, 0.5], from the constant term up."""
_ROUGH_POWER_OF_TWO = (1.0, 0.693282970, 0.242211375, 0.0550089590)
"""The same within 1e-4, for weights that are about to be rounded to 12 bits or fewer."""
_BIAS, _FRACTION_BITS = 127, 23


def capped(k: CpuKernel, task: Attention, score: Value) -> Value:
    return tanh(k, score) * task.cap if task.cap else score


def masked(k: CpuKernel, task: Attention, score: Value, mask: Value) -> Value:
    return k.select(mask <= DROPPING, mask, score + mask) if task.mask_drops else score + mask


def weight(
    k: CpuKernel, score: Value, largest: Value, rough: bool = False, times: int = 1
) -> Value:
    """`times * exp(score - largest)`. It cannot overflow, so it is shorter than `math.exp`."""
    x = k.maximum(score - largest, -_BIAS * math.log(2))
    # Adding this rounds to an integer n, and leaves the exponent field of 2 ** n in the low bits.
    shifter = 1.5 * 2**_FRACTION_BITS + _BIAS
    shifted = k.fma(x, math.log2(math.e), shifter)
    rest = k.fma(x, math.log2(math.e), shifter - shifted)
    *lower, highest = _ROUGH_POWER_OF_TWO if rough else _POWER_OF_TWO
    total = k.constant(highest * times, x.type)
    for coefficient in reversed(lower):
        total = k.fma(total, rest, coefficient * times)
    return total * k.bitcast(k.bitcast(shifted, "int32") << _FRACTION_BITS, "float32")


def share(k: CpuKernel, task: Attention, head: Index, largest: Value, total: Value) -> Value:
    """What a query's sums are multiplied by, given its largest score and its total weight."""
    factor: Value | float = 1.0
    if task.sinks:
        sink = k.broadcast(k.load(k.operands["sinks"] + head), largest.type.lanes)
        top = k.maximum(largest, sink)
        factor = weight(k, largest, top)
        total = k.fma(total, factor, weight(k, sink, top))
    empty = k.compare("==", task.keys, 0) | task.zero_masked_rows
    return k.select(total.eq(0) & empty, 0.0, factor / total)
