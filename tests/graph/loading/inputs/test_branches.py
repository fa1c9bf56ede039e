"""Inputs that only one branch reads, as in the merged decoders that optimum exports."""

import numpy as np
import pytest

from tests.graph.import_harness import check_calls, compiled
from tests.graph.lowering.running import model, program_of, sample
from tunecli.errors import InputError
from tunecli.graph.program import IfStep, KernelStep


def attend(q, k, v, y):
    return f"""{y}t = Transpose <perm = [0, 1, 3, 2]> ({k}) {y}s = MatMul({q}, {y}t)
        {y}p = Softmax <axis = -1> ({y}s) {y} = MatMul({y}p, {v})"""


def merged_decoder(mask="past + new"):
    inputs = f"""float[batch,2,new,8] x, float[batch,2,source,8] encoded, bool[1] use_cache,
        float[batch,2,past,8] past_k, float[batch,2,past,8] past_v,
        float[batch,2,source,8] cross, float[batch,"{mask}"] mask"""
    later = f"""k1 = Concat <axis = 2> (past_k, x) v1 = Concat <axis = 2> (past_v, n)
        {attend("x", "k1", "v1", "h1")} {attend("h1", "cross", "cross", "y1")}
        c1 = Constant <value = float[0,2,1,8] {{}}> ()"""
    first = f"""k0 = Identity(x) v0 = Identity(n) c0 = Exp(encoded)
        {attend("x", "k0", "v0", "h0")} {attend("h0", "c0", "c0", "y0")}"""
    body = f"""n = Neg(x) seen = ReduceSum(mask) y, k, v, c = If (use_cache) <
        then_branch = a () => (y1, k1, v1, c1) {{ {later} }},
        else_branch = b () => (y0, k0, v0, c0) {{ {first} }}>"""
    return model(inputs, body, "y, k, v, c, seen")


def call(proto, use_cache, unread=(), **sizes):
    """The inputs that the branch does not read have sizes that agree with nothing."""
    sizes = {"batch": 2, "new": 3, "source": 5, "past": 4, "past + new": 3 + 4 * use_cache} | sizes
    other = sample(proto, batch=1, source=0, past=1)
    feed = sample(proto, **sizes) | {name: other[name] for name in unread}
    return feed | {"use_cache": np.array([use_cache])}


@pytest.mark.parametrize("dims", [{}, {"batch": 2}])
def test_an_input_that_the_branch_does_not_read_may_have_any_sizes(dims):
    proto = merged_decoder()
    first = call(proto, False, ("past_k", "past_v", "cross"))
    check_calls(proto, [first, call(proto, True, ["encoded"]), first], dims=dims)


def test_the_branch_that_reads_an_input_checks_its_sizes():
    proto = merged_decoder()
    with compiled(proto) as ours, pytest.raises(InputError, match="reads 'past_k' and 'x'"):
        ours.run(None, call(proto, True, ("past_k", "past_v", "cross")))


def test_a_branch_appends_to_its_cache_in_place_and_copies_no_result():
    (branch,) = (step for step in program_of(merged_decoder()).steps if isinstance(step, IfStep))
    tasks = [step.task for step in branch.then if isinstance(step, KernelStep)]
    assert [bool(task.spare) for task in tasks if task.kind == "append"] == [True]
    assert sum(task.kind == "generic" for task in tasks) == 2  # The negation, and y's layout.
