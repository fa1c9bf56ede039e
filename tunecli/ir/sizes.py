"""The instructions that work out an open size from its symbols."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from tunecli.ir.values import Value
from tunecli.sizes import Factor, Size, Symbol, bounds, terms_of

if TYPE_CHECKING:
    from tunecli.ir.arithmetic import Arithmetic


def evaluate_size(k: Arithmetic, size: Size, value_of: Callable[[Symbol], Value]) -> Value:
    """An int64, computed where the builder stands."""
    total = k.constant(0)
    for multiple, factors in terms_of(size):
        product = k.constant(multiple)
        for factor in factors:
            product *= _factor(k, factor, value_of)
        total += product
    return total


def _factor(k: Arithmetic, factor: Factor, value_of: Callable[[Symbol], Value]) -> Value:
    if isinstance(factor, Symbol):
        return value_of(factor)
    left, right = (evaluate_size(k, one, value_of) for one in (factor.left, factor.right))
    if factor.function != "floor_div":
        return k.minimum(left, right) if factor.function == "min" else k.maximum(left, right)
    if bounds(factor.left)[0] >= 0 and bounds(factor.right)[0] > 0:
        return k.cast(k.cast(left, "uint64") // k.cast(right, "uint64"), "int64")
    divisor = k.select(right.eq(0), 1, right)
    rest = left % divisor
    rounded_up = rest.ne(0) & ((rest ^ divisor) < 0)
    return k.select(right.eq(0), 0, left // divisor - k.cast(rounded_up, "int64"))
