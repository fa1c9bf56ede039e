import operator

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tunecli.graph.lowering.indices import flatten, linear, new_axes, unflatten, variables

shapes = st.lists(st.integers(2, 8), min_size=1, max_size=4).map(tuple)


def values(index, grid):
    total = index.offset
    for term, multiple in index.terms:
        if term.kind == "axis":
            total = total + grid[term] * multiple
        else:
            function = {"floor_div": operator.floordiv, "floor_mod": operator.mod}[term.detail]
            dividend, divisor = (values(index.of(argument), grid) for argument in term.arguments)
            total = total + function(dividend, divisor) * multiple
    return total


@settings(max_examples=100)
@given(shapes, st.data())
def test_simplifying_never_changes_a_value(shape, data):
    axes = new_axes(shape)
    grid = dict(zip(variables(axes), np.indices(shape), strict=True))
    known = [(axis, values(axis, grid)) for axis in axes]
    multiples = st.sampled_from((-6, -1, 0, 1, 1, 2, 3, 4, 6, 8, 12))
    for _ in range(5):
        scales, offset = [data.draw(multiples) for _ in known], data.draw(multiples)
        index = linear([one for one, _ in known], scales, offset)
        exact = offset + sum(one * scale for (_, one), scale in zip(known, scales, strict=True))
        divisor = data.draw(st.sampled_from((1, 2, 3, 4, 6, 12, 24)))
        known = [
            *known[-2:],
            (index // divisor, exact // divisor),
            (index % divisor, exact % divisor),
        ]
        for index, exact in known:
            assert np.all(values(index, grid) == exact)
            assert index.bounds[0] <= exact.min() and exact.max() <= index.bounds[1]


@given(shapes)
def test_a_reshape_and_its_inverse_cancel(shape):
    (position,) = new_axes([np.prod(shape)])
    assert flatten(unflatten(position, shape), shape) == position
    axes = new_axes(shape)
    assert unflatten(flatten(axes, shape), shape) == axes
