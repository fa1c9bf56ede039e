"""Valid calls that the usual build of a model does not take, and outputs that are listed twice."""

import numpy as np
import pytest

import tunecli
from tests.graph.import_harness import run_peer
from tests.graph.lowering.running import assert_same, model, sample
from tunecli.errors import InputError

SQUEEZE = """s = Shape<start=1>(x) c = Equal(s, one) y = If (c)
    <then_branch = a () => (p) { p = Squeeze(x, one) }, else_branch = b () => (q) { q = Neg(x) }>"""
FLATTEN = "n = Size(x) a = Mul(n, one) s = Concat<axis=0>(a, rest) y = Reshape(x, s)"
TOTAL = """n = Shape<end=1>(x) y = Loop (n, "", start) <body = b (int64 i, bool c, float[] a)
    => (c, float[] r) { row = Gather(x, i) r = Add(a, row) }>"""
NUMBERS = "int64[1] one = {1}, int64[1] rest = {-1}, float start = {0}"


def session_of(proto):
    options = tunecli.SessionOptions()
    options.intra_op_num_threads = 1
    return tunecli.InferenceSession(proto, options)


@pytest.mark.parametrize(
    ("body", "shape"), [(SQUEEZE, (2, 1)), (FLATTEN, (2, 0)), (TOTAL, (0, 3))], ids=range(3)
)
def test_a_size_may_change_a_rank_or_what_a_reshape_means(body, shape):
    proto = model(f"float[rows,columns] x, {NUMBERS}", body)
    session = session_of(proto)
    for sizes in ((2, 3), shape):
        feed = {"x": np.ones(sizes, np.float32)}
        assert_same(session.run(None, feed), run_peer(proto, feed))


def test_axes_of_one_name_may_differ_and_one_more_build_serves_all_such_calls(tmp_path):
    proto = model("float[n,2] x, float[n,2] z", "y = Add(x, z)")
    session = session_of(proto)
    for rows in (3, 5, 7):
        feed = sample(proto, n=rows) | {"z": np.ones((1, 2), np.float32)}
        assert_same(session.run(None, feed), run_peer(proto, feed))
    for shape in ((2, 2), (7, 1)):
        with pytest.raises(InputError, match="'z'"):
            session.run(None, feed | {"z": np.ones(shape, np.float32)})
    assert len(list((tmp_path / "cache").rglob("*.tcm"))) == 2


def test_a_scalar_may_be_given_as_an_array():
    proto = model("float[n] x, float rate", "y = Mul(x, rate)")
    feed = sample(proto, n=3) | {"rate": np.float32([2])}
    assert_same(session_of(proto).run(None, feed), run_peer(proto, feed))


def test_an_output_that_is_listed_twice_keeps_its_places():
    proto = model("float[n] x", "y = Relu(x) z = Neg(x)", "y, y, z")
    session, feed = session_of(proto), sample(proto, n=3)
    assert [output.name for output in session.get_outputs()] == ["y", "y", "z"]
    assert_same(session.run(None, feed), run_peer(proto, feed))
