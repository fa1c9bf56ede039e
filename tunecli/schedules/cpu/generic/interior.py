"""The interior of a nest: where all its edge tests pass, and loads need no guard."""

import functools
import operator
from collections.abc import Iterator, Mapping

from tunecli.ir.values import Value
from tunecli.ops.nest import Apply, Constant, Index, Load, Nest, Reduce
from tunecli.schedules.expression import Scope


def edge_index(nest: Nest, at: int) -> int | None:
    """The index that a node tests for being negative, if that is what it does."""
    node = nest.nodes[at]
    if not isinstance(node, Apply) or node.function != "less":
        return None
    index, zero = (nest.nodes[operand] for operand in node.operands)
    is_test = isinstance(index, Index) and isinstance(zero, Constant) and not zero.number
    return node.operands[0] if is_test else None


def conjuncts(nest: Nest, guard: int, wanted: bool = True) -> Iterator[tuple[int, bool]]:
    """The nodes that a guard is made of, each with the value that lets it hold."""
    node = nest.nodes[guard]
    if isinstance(node, Apply) and (node.function == "not" or (node.function == "and" and wanted)):
        for operand in node.operands:
            yield from conjuncts(nest, operand, wanted != (node.function == "not"))
    else:
        yield guard, wanted


def interior_tests(nest: Nest) -> dict[int, bool]:
    """The edge tests that depend on the axes alone, with their results in the interior."""
    guards = {node.guard for node in nest.nodes if isinstance(node, Load)}
    wanted = {pair for guard in guards if guard is not None for pair in conjuncts(nest, guard)}

    def is_affine(at: int) -> bool:
        index = edge_index(nest, at)
        node = None if index is None else nest.nodes[index]
        return (
            isinstance(node, Index)
            and not node.terms
            and all(isinstance(stride, int) for _, stride in node.strides)
        )

    # A concatenation wants one test both ways, and has no interior along that axis.
    return {at: way for at, way in sorted(wanted) if (at, not way) not in wanted and is_affine(at)}


def is_interior(scope: Scope, tests: Mapping[int, bool], vector: int | None, width: int) -> Value:
    """Whether the tests pass in every lane, and at every point of every reduction."""
    nest = scope.nest
    reduced = {axis for node in nest.nodes if isinstance(node, Reduce) for axis in node.axes}
    results = []
    for at, negative in tests.items():
        node = nest.nodes[edge_index(nest, at) or 0]
        assert isinstance(node, Index)
        worst = scope.k.unify(node.offset)[0]
        for axis, stride in node.strides:
            length = nest.extents[axis] if axis in reduced else width if axis == vector else 1
            first = 0 if axis in reduced else scope.axes[axis]
            worst += (first + (length - 1) * ((stride > 0) == negative)) * stride
        results.append(worst < 0 if negative else worst >= 0)
    return functools.reduce(operator.and_, results)
