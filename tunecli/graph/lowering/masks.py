"""Telling from its formula that a mask of open size hides just the later keys, or none."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from tunecli.graph.lowering.expression import FALSE, TRUE, Expr, make, rewrite, walk
from tunecli.graph.lowering.indices import Index, linear, new_axes, unflatten, variables
from tunecli.graph.lowering.rules import Call
from tunecli.graph.lowering.tensor import Tensor
from tunecli.ops.attention import NEGLIGIBLE, Attention
from tunecli.sizes import MOST_SIZE, at_most, minimum

_Value: TypeAlias = Index | float | None
"""An integer or a bool, a float that is the same everywhere, or unknown."""

_MOST_INLINED = 4
_ARITHMETIC: dict[str, Callable[..., _Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
}


def mask_kind(call: Call, mask: Tensor, task: Attention) -> Literal["causal", "empty", "other"]:
    """The formula is simplified twice: for the keys up to a query's own, and for those after it."""
    if not at_most(task.queries, task.keys):
        return "other"
    *_, query, key = at = new_axes((task.batch, task.heads, task.queries, task.keys))
    formula = _inlined(call, mask.broadcast(at), _MOST_INLINED)
    own, (distance,) = query + (task.keys - task.queries), new_axes([MOST_SIZE])
    seen, later = (
        _Side(call, task, own, variables([key]), place).value(formula)
        for place in (own - distance, own + distance + 1)
    )
    if seen != 0 or not isinstance(later, float):
        return "other"
    hidden = max(NEGLIGIBLE, float(np.finfo(mask.dtype).min))
    return "empty" if later == 0 else "causal" if later <= hidden else "other"


def _inlined(call: Call, root: Expr, depth: int) -> Expr:
    """The expression, with what was stored on the way to it spelt out again."""

    def rule(expr: Expr, arguments: list[Expr]) -> Expr:
        stored = call.builder.formulas.get(expr.detail) if expr.kind == "load" else None
        if stored is not None and depth and len(arguments) == 1:
            at = unflatten(Index.of(expr.arguments[0]), stored.shape)
            return _inlined(call, stored(at), depth - 1)
        return make(expr.kind, expr.dtype, arguments, expr.detail) if arguments else expr

    return rewrite([root], rule)[0]


@dataclass(frozen=True)
class _Side:
    """The values that are the same all over one side of the diagonal."""

    call: Call
    task: Attention
    own: Index
    """The key that a query is."""
    key_axes: list[Expr]
    key: Index
    """Any key on this side."""

    def value(self, root: Expr) -> _Value:
        known: dict[Expr, _Value] = {}
        for expr in walk(root):
            known[expr] = self._evaluate(expr, [known[argument] for argument in expr.arguments])
        return known[root]

    def _evaluate(self, expr: Expr, arguments: list[_Value]) -> _Value:
        if expr.kind == "axis":
            return self.key if expr in self.key_axes else Index.of(expr)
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
        # A slice's start is clamped, which changes nothing while the keys fit.
        rows = self.own, Index(minimum(self.own.offset, side), self.own.terms)
        if index not in [row * side + self.key for row in rows]:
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
