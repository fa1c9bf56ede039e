"""Settling the loops around an expression: axes are split, ordered, merged and numbered."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tunecli.graph.lowering.expression import TRUE, Expr, apply, make, rewrite, select, walk
from tunecli.graph.lowering.factors import exact_quotient, rough
from tunecli.graph.lowering.indices import Index, division, linear, new_axes, variables
from tunecli.ops import nest


@dataclass(frozen=True)
class Statement:
    """`target = value` at every point of the axes. The target is a load of the output."""

    axes: tuple[Expr, ...]
    target: Expr
    value: Expr
    ordered: tuple[Expr, ...] = ()
    overwrites: bool = False

    @property
    def expressions(self) -> list[Expr]:
        return walk(self.target.arguments[0], self.value)


def rebased(statement: Statement, starts: Mapping[str, int]) -> Statement:
    """The statement with its loads counted from these places in their buffers."""

    def rule(expr: Expr, arguments: list[Expr]) -> Expr:
        if expr.kind == "load":
            arguments[0] = (Index.of(arguments[0]) - starts.get(expr.detail, 0)).expr
        return make(expr.kind, expr.dtype, arguments, expr.detail) if arguments else expr

    target, value = rewrite([statement.target, statement.value], rule)
    return replace(statement, target=target, value=value)


def to_nest(statement: Statement, operands: Mapping[str, int]) -> nest.Nest:
    """The nest of a statement. `operands` numbers the buffers that it loads from."""
    while change := _split(statement):
        statement = _substitute(statement, change)
    statement = _sort_axes(statement)
    while change := _merge(statement):
        statement = _substitute(statement, change)
    return _number(_substitute(statement, _share_row_axes(statement)), operands)


def _substitute(statement: Statement, change: Mapping[Expr, Index]) -> Statement:
    if not change:
        return statement

    def rebound(axes: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return tuple(variables(change.get(axis, Index.of(axis)) for axis in axes))

    def rule(expr: Expr, arguments: list[Expr]) -> Expr:
        if expr.kind == "axis":
            return change[expr].expr if expr in change else expr
        if expr.kind == "index":
            offset, multiples = expr.detail
            return linear([Index.of(term) for term in arguments], multiples, offset).expr
        if expr.kind == "reduce":
            arguments = [arguments[0], *rebound(expr.arguments[1:])]
        elif expr.kind == "apply":
            return _reapply(expr, arguments)
        elif expr.kind in ("load", "checked") and arguments[-1] is TRUE:
            arguments = arguments[:1]
        return make(expr.kind, expr.dtype, arguments, expr.detail)

    target, value = rewrite([statement.target, statement.value], rule)
    axes, ordered = rebound(statement.axes), rebound(statement.ordered)
    return Statement(axes, target, value, ordered, statement.overwrites)


def _reapply(expr: Expr, arguments: list[Expr]) -> Expr:
    match expr.detail:
        case "floor_div":
            return (Index.of(arguments[0]) // Index.of(arguments[1]).offset).expr
        case "floor_mod":
            return (Index.of(arguments[0]) % Index.of(arguments[1]).offset).expr
        case "select":
            return select(*arguments)
        case "and":
            return apply("and", *arguments)
    return make("apply", expr.dtype, arguments, expr.detail)


def _split(statement: Statement) -> dict[Expr, Index]:
    """An axis that is divided, as the two axes of its quotient and its remainder."""
    for expr in statement.expressions:
        for function in ("floor_div", "floor_mod"):
            dividend, divisor = division(expr, function)
            for term, multiple in dividend.terms:
                inner = exact_quotient(divisor, multiple if rough(multiple) > 0 else -multiple)
                if term.kind != "axis" or not inner or inner in (1, term.detail):
                    continue
                if outer := exact_quotient(term.detail, inner):
                    return {term: linear(new_axes((outer, inner)), (inner, 1))}
    return {}


def _sort_axes(statement: Statement) -> Statement:
    """Puts the axes that move least through memory last."""

    def by_stride(axes: tuple[Expr, ...], loads: list[Expr]) -> tuple[Expr, ...]:
        strides = [dict(Index.of(load.arguments[0]).terms) for load in loads]
        # The load that most axes move through is the data, and the others are its parameters.
        main = max(strides, key=lambda terms: sum(axis in terms for axis in axes), default={})
        return tuple(sorted(axes, key=lambda axis: (axis in main, -abs(rough(main.get(axis, 0))))))

    def rule(expr: Expr, arguments: list[Expr]) -> Expr:
        if expr.kind == "reduce":
            loads = [part for part in walk(arguments[0]) if part.kind == "load"]
            arguments = [arguments[0], *by_stride(expr.arguments[1:], loads)]
        return make(expr.kind, expr.dtype, arguments, expr.detail) if arguments else expr

    axes = by_stride(statement.axes, [statement.target])
    target, value = rewrite([statement.target, statement.value], rule)
    ordered = tuple(axis for axis in axes if axis in statement.ordered)
    return Statement(axes, target, value, ordered, statement.overwrites)


def _merge(statement: Statement) -> dict[Expr, Index]:
    """Two neighbouring axes that every index walks as one."""
    expressions = statement.expressions
    indices = [dict(Index.of(expr).terms) for expr in expressions if expr.kind == "index"]
    loops = [statement.axes, *(expr.arguments[1:] for expr in expressions if expr.kind == "reduce")]
    for axes in loops:
        for outer, inner in itertools.pairwise(axes):
            if (outer in statement.ordered) == (inner in statement.ordered) and all(
                terms.get(outer, 0) == terms.get(inner, 0) * inner.detail for terms in indices
            ):
                return {outer: Index(), inner: new_axes((outer.detail * inner.detail,))[0]}
    return {}


def _share_row_axes(statement: Statement) -> dict[Expr, Index]:
    """Makes each reduction along a row use the row's own axes.

    What a softmax sums and what it stores are then one node, which a generator can compute once.
    """
    free: dict[Expr, set[Expr]] = {}
    for expr in statement.expressions:
        axes = (
            {expr} if expr.kind == "axis" else set().union(*map(free.__getitem__, expr.arguments))
        )
        free[expr] = axes - set(expr.arguments[1:]) if expr.kind == "reduce" else axes
    reductions = [expr for expr in free if expr.kind == "reduce"]
    used = set[Expr]().union(*(free[expr] for expr in reductions))
    if not used <= set(statement.axes):
        return {}
    columns = [axis for axis in statement.axes if axis not in used]
    return {
        own: Index.of(column)
        for expr in reductions
        if [axis.detail for axis in expr.arguments[1:]] == [axis.detail for axis in columns]
        for own, column in zip(expr.arguments[1:], columns, strict=True)
    }


def _number(statement: Statement, operands: Mapping[str, int]) -> nest.Nest:
    expressions = statement.expressions
    axes = {axis: at for at, axis in enumerate(statement.axes)}
    for expr in expressions:
        for axis in expr.arguments[1:] if expr.kind == "reduce" else ():
            axes.setdefault(axis, len(axes))
    values = [expr for expr in expressions if expr.kind != "axis"]
    places = {expr: at for at, expr in enumerate(values)}

    def node(expr: Expr) -> nest.Node:
        arguments = tuple(places[argument] for argument in expr.arguments if argument in places)
        guard = arguments[1] if arguments[1:] else None
        match expr.kind:
            case "index":
                index = Index.of(expr)
                strides = sorted((axes[term], by) for term, by in index.terms if term in axes)
                terms = sorted((places[term], by) for term, by in index.terms if term not in axes)
                return nest.Index(expr.dtype, index.offset, tuple(strides), tuple(terms))
            case "load":
                return nest.Load(expr.dtype, arguments[0], guard, operands[expr.detail])
            case "checked":
                return nest.Checked(expr.dtype, arguments[0], guard, expr.detail)
            case "apply":
                return nest.Apply(expr.dtype, expr.detail, arguments)
            case "reduce":
                bound = tuple(axes[axis] for axis in expr.arguments[1:])
                return nest.Reduce(expr.dtype, expr.detail, bound, arguments[0])
        return nest.Constant(expr.dtype, expr.detail)

    return nest.Nest(
        extents=tuple(axis.detail for axis in axes),
        rank=len(statement.axes),
        nodes=tuple(map(node, values)),
        index=places[statement.target.arguments[0]],
        value=places[statement.value],
        ordered=tuple(axes[axis] for axis in statement.ordered),
        overwrites=statement.overwrites,
    )
