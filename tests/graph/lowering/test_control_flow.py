"""Branches and loops as steps of one program."""

import numpy as np
import pytest

from tests.graph.import_harness import run_peer
from tests.graph.lowering.running import assert_same, compiled, model, sample
from tunecli.errors import InputError


def assert_agrees(proto, feeds):
    with compiled(proto) as runnable:
        for feed in feeds:
            assert_same(runnable.run(None, feed), run_peer(proto, feed))


def test_a_copy_made_in_one_branch_is_not_relied_on_elsewhere():
    body = """
        t = Transpose(x)
        a = If(c) <then_branch = g() => (float[n,n] p) { p = MatMul(t, x) },
                   else_branch = h() => (float[n,4] q) { q = MatMul(t, w) }>
        b = MatMul(t, w)"""
    proto = model(f"bool c, float[2,n] x, float[2,4] w = {{{'1,2,' * 3}5,7}}", body, "a, b, t")
    feeds = [sample(proto, n=n) | {"c": np.array(c)} for n in (3, 19) for c in (False, True)]
    assert_agrees(proto, feeds)


def test_what_a_branch_assumes_is_checked_only_when_it_runs():
    body = """y = If(c) <then_branch = g() => (float p) { p = Gather(x, five) },
                         else_branch = h() => (float q) { q = ReduceSum<keepdims=0>(x) }>"""
    proto = model("bool c, float[n] x, int64 five = {5}", body)
    with compiled(proto) as runnable:
        with pytest.raises(InputError):
            runnable.run(None, sample(proto, n=3) | {"c": np.array(True)})
        feed = sample(proto, n=3) | {"c": np.array(False)}
        assert_same(runnable.run(None, feed), run_peer(proto, feed))


def test_carried_values_are_all_replaced_at_once():
    body = """y, z, rows = Loop(m, yes, x, w) <body = g(int64 i, bool c, a, b)
        => (d, p, q, row) {
            p = Transpose(b)
            q = Add(a, b)
            row = Neg(a)
            total = ReduceSum<keepdims=0>(q)
            size = Abs(total)
            d = Less(size, limit)
        }>"""
    inputs = "int64 m, float[17,17] x, float[17,17] w, bool yes = {1}, float limit = {200}"
    proto = model(inputs, body, "y, z, rows")
    assert_agrees(proto, [sample(proto) | {"m": np.array(m)} for m in (1, 2, 40)])
