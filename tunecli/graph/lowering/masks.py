"""Telling from its formula that a mask of open size hides just the later keys, or none."""

import operator
from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np

from tunecli.graph.lowering.expression import FALSE, TRUE, Expr, walk
from tunecli.graph.lowering.indices import Index, linear, new_axes
from tunecli.graph.lowering.rules import Call
from tunecli.graph.lowering.tensor import Tensor
from tunecli.ops.attention import Attention
from tunecli.sizes import MOST_SIZE, at_most

_Value: TypeAlias = Index | float | None
"""An integer or a bool, a float that is the same everywhere, or unknown."""

_NEGLIGIBLE = -1e9
_ARITHMETIC: dict[str, Callable[..., _Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
}


def mask_kind(call: Call, mask: Tensor, task: Attention) -> Literal["causal", "empty", "other"]:
    """The formula is simplified twice: for the keys up to a query's own, and for those after it."""
    if not at_most(task.queries, task.keys):
        return "other"
    *stack, query, distance = new_axes((task.batch, task.heads, task.queries, MOST_SIZE))
    own = query + (task.keys - task.queries)
    seen, later = (
        _Side(call, task, own, key).value(mask.broadcast((*stack, query, key)))
        for key in (own - distance, own + distance + 1)
    )
    if seen != 0 or not isinstance(later, float):
        return "other"
    hidden = max(_NEGLIGIBLE, float(np.finfo(mask.dtype).min))
    return "empty" if later == 0 else "causal" if later <= hidden else "other"


class _Side:
    """The values that are the same all over one side of the diagonal."""

    def __init__(self, call: Call, task: Attention, own: Index, key: Index) -> None:
        self.call, self.task, self.own, self.key = call, task, own, key

    def value(self, root: Expr) -> _Value:
        known: dict[Expr, _Value] = {}
        for expr in walk(root):
            known[expr] = self._evaluate(expr, [known[argument] for argument in expr.arguments])
        return known[root]

    def _evaluate(self, expr: Expr, arguments: list[_Value]) -> _Value:
        if expr.kind == "axis":
            return Index.of(expr)
        if expr.number is not None:
            return _typed(expr.number, expr)
        if expr.kind == "index":
            terms = [term for term in arguments if isinstance(term, Index)]
            whole = len(terms) == len(arguments)
            return linear(terms, expr.detail[1], expr.detail[0]) if whole else None
        if expr.kind == "load" and len(arguments) == 1:
            return self._triangle(expr, arguments[0])
        return _applied(expr, arguments) if expr.kind == "apply" else None

    def _triangle(self, load: Expr, index: _Value) -> _Value:
        """A corner of a constant with one value up to its diagonal and another after it."""
        array = self.call.builder.constants.get(load.detail)
        if array is None or array.ndim < 2 or array.size != (side := array.shape[-1]) ** 2:
            return None
        square = array.reshape(side, side)
        if index != self.own * side + self.key:
            return None
        if not np.array_equal(square, np.where(np.tri(side), square[0, 0], square[0, -1])):
            return None
        self.call.assume(self.task.keys, side, "the keys must fit the model's causal mask")
        return _typed(square[0, -1 if self.own.below(self.key) is TRUE else 0].item(), load)


def _typed(number: float, like: Expr) -> _Value:
    if like.is_float:
        return float(number)
    return Index(int(bool(number) if like.dtype == "bool" else number))


def _number(value: _Value) -> float | None:
    if isinstance(value, Index):
        return value.offset if not value.terms and isinstance(value.offset, int) else None
    return value


def _applied(expr: Expr, arguments: list[_Value]) -> _Value:
    numbers = [_number(argument) for argument in arguments]
    match expr.detail, *arguments:
        case "select", _, chosen, other if numbers[0] is not None:
            return chosen if numbers[0] else other
        case "cast", Index() as index if expr.dtype in ("int32", "int64"):
            return index
        case "cast", _ if numbers[0] is not None and (expr.is_float or np.isfinite(numbers[0])):
            return _typed(numbers[0], expr)
        case "round_half", float(number):
            with np.errstate(over="ignore"):
                return float(np.float16(number))
        case "not", _ if expr.dtype == "bool" and numbers[0] is not None:
            return Index(int(not numbers[0]))
        case "and" | "or" as function, _, _ if expr.dtype == "bool":
            deciding = int(function == "or")
            if deciding in numbers:
                return Index(deciding)
            return None if None in numbers else Index(1 - deciding)
        case "equal", float(left), float(right):
            return Index(int(left == right))
        case "less" | "less_equal" | "equal" as function, Index() as left, Index() as right:
            limit = right + int(function == "less_equal")
            test = left.equals(right) if function == "equal" else left.below(limit)
            return {TRUE: Index(1), FALSE: Index(0)}.get(test)
        case "mul", Index() as left, Index() as right:
            factor, other = (left, right) if right.terms else (right, left)
            return None if factor.terms else other * factor.offset
        case function, left, right if function in _ARITHMETIC and None not in arguments:
            return _ARITHMETIC[function](left, right)
    return None
