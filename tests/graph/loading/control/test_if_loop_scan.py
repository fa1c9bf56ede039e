"""If, Loop and Scan as steps of generated code."""

import numpy as np
import pytest

from tests.graph.import_harness import assert_close, check_calls, compiled, run_peer, work
from tests.graph.lowering.running import model, program_of
from tunecli.errors import InputError, UsageError
from tunecli.graph.loading.load import load_graph

X = np.linspace(-2, 2, 24, dtype=np.float32).reshape(8, 3)
ONE = "one = Constant <value_int = 1> () first = Constant <value_ints = [0]> ()"
FLAGS = [np.array(True), np.array(False)]


def branches(then, otherwise, condition="c", outputs="y", results=("p", "q")):
    return (
        f"{outputs} = If ({condition}) <then_branch = a () => ({results[0]}) {{ {then} }}, "
        f"else_branch = b () => ({results[1]}) {{ {otherwise} }}>"
    )


def test_branches_may_give_other_shapes_and_keep_an_old_meaning():
    choice = branches("p = Softmax <axis = 0> (n)", "q = Concat <axis = 0> (n, x)")
    proto = model("float[N,3] x, bool c", f"n = Neg(x) {choice} z = Exp(y)", "z", opset=11)
    check_calls(proto, [{"x": X[:rows], "c": flag} for rows in (1, 8) for flag in FLAGS])


def test_a_loop_in_a_branch_holds_a_branch():
    inner = branches("r = Add(a, x)", "s = Mul(a, x)", "early", "next", ("r", "s"))
    loop = f"""p = Loop (n, "", x) <body = body (int64 i, bool going, a) => (going, next)
        {{ early = Less(i, one) {inner} }}>"""
    proto = model("float[8,3] x, bool c, int64 n", f"{ONE} {branches(loop, 'q = Neg(x)')}")
    calls = [{"x": X, "c": flag, "n": np.array(n)} for flag in FLAGS for n in (-1, 0, 1, 4)]
    check_calls(proto, calls)


@pytest.mark.parametrize("limit", ['""', "most"])
def test_a_loop_that_ends_by_its_data_stacks_only_the_trips_made(limit):
    body = f"""go = Less(x, top) last, y = Loop ({limit}, go, x)
        <body = b (int64 i, bool c, float a) => (bool d, float r, float s)
        {{ r = Add(a, a) d = Less(r, top) s = Neg(r) }}>"""
    proto = model("float x, float top, int64 most = {6}", body, "last, y")
    feeds = [{"x": np.array(1, "float32"), "top": np.array(top, "float32")} for top in (2, 9, 999)]
    check_calls(proto, feeds)


def test_a_loop_of_no_trips_stacks_rows_of_the_right_shape():
    body = """last, y = Loop (n, "", x) <body = b (int64 i, bool c, float[8,3] a)
        => (bool d, float[8,3] r, float[8,3] s) { d = Identity(c) r = Add(a, x) s = Neg(r) }>"""
    proto = model("float[8,3] x, int64 n", body, "last, y")
    check_calls(proto, [{"x": X, "n": np.array(n)} for n in (0, 3)])


def test_a_carried_value_may_grow():
    body = """all = Loop (n, "", x) <body = b (int64 i, bool c, a) => (c, r)
        { total = ReduceSum(a, first) r = Concat <axis = 0> (a, total) }>
        second = Gather(all, one) y = Add(all, second)"""
    proto = model("float[N,3] x, int64 n", f"{ONE} {body}")
    check_calls(proto, [{"x": X[:rows], "n": np.array(n)} for rows, n in ((2, 0), (1, 5), (8, 2))])


def test_a_scan_has_any_length():
    body = """last, y = Scan (start, x) <num_scan_inputs = 1, scan_input_axes = [-1],
        scan_input_directions = [1], scan_output_axes = [1], scan_output_directions = [1],
        body = b (float[8] a, float[8] item) => (float[8] r, float[8] s)
        { r = Add(a, item) s = Exp(r) }>"""
    proto = model("float[8] start, float[8,N] x", body, "last, y")
    check_calls(proto, [{"start": X[:, 0].copy(), "x": X[:, :n].copy()} for n in (1, 3)])


def test_a_branch_for_other_shapes_fails_only_when_it_is_taken():
    proto = model("float[8,3] x, bool c", branches("p = MatMul(x, x)", "q = Neg(x)"))
    with compiled(proto) as ours:
        with pytest.raises(InputError, match="MatMul"):
            ours.run(None, {"x": X, "c": FLAGS[0]})
        assert_close(ours.run(None, {"x": X, "c": FLAGS[1]}), [-X])


def test_an_exported_squeeze_takes_a_batch_to_be_one(caplog):
    test = f"{ONE} s = Shape <end = 1> (x) c = Equal(s, one)"
    proto = model("float[N,3] x", test + branches("p = Squeeze(x, first)", "q = Identity(x)"))
    graph = load_graph(proto, open_axes=True)
    assert (graph.shape("x"), work(graph)) == ((1, 3), {})
    assert "The axis N can only be 1, since If" in caplog.text
    with pytest.raises(UsageError, match="Use --dim N=1"):
        load_graph(proto, dims={"N": "1..8"})


def test_an_exported_squeeze_takes_a_length_not_to_be_one():
    test = f"{ONE} s = Shape <start = 1> (x) c = Equal(s, one)"
    squeeze = "axes = Constant <value_ints = [1]> () p = Squeeze(x, axes)"
    with compiled(model("float[8,N] x", test + branches(squeeze, "q = Neg(x)"))) as ours:
        assert_close(ours.run(None, {"x": X}), [-X])
        with pytest.raises(InputError, match="--dim"):
            ours.run(None, {"x": X[:, :1].copy()})


def test_a_fallback_in_a_body_takes_the_whole_node_and_no_more():
    choice = branches("p = Det(n)", "q = ReduceMax <keepdims = 0> (n)")
    proto = model("float[3,3] x, bool c", f"n = Neg(x) {choice} z = Exp(y)", "z", opset=13)
    with compiled(proto, fallback=True) as ours:
        assert sorted(ours.fallback_ops) == ["Det", "If"]
        for flag in FLAGS:
            feeds = {"x": X[:3] ** 2, "c": flag}
            assert_close(ours.run(None, feeds), run_peer(proto, feeds))


REPEATS = """s = Shape <start = 1> (x) ones = ConstantOfShape <value = int64[1] {1}> (s)
    counts = SplitToSequence(n, ones) columns = SplitToSequence <axis = 1> (x, ones)
    none = SequenceEmpty()
    parts = Loop (s, "", none) <body = b (int64 i, bool c, seq(float[]) a) => (c, r) {
        times = SequenceAt(counts, i) column = SequenceAt(columns, i)
        shape = Concat <axis = 0> (row, times) part = Expand(column, shape)
        r = SequenceInsert(a, part) }>
    y = ConcatFromSequence <axis = 1> (parts)"""


@pytest.mark.parametrize("length", ["N", 3])
def test_a_loop_that_fills_a_sequence_only_to_join_it_needs_none(length):
    proto = model(f"float[8,{length}] x, int64[{length}] n, int64[1] row = {{1}}", REPEATS)
    check_calls(proto, [{"x": X, "n": np.array(n)} for n in ([2, 0, 3], [1, 7, 1])])


def test_a_piece_of_a_split_is_found_when_the_model_runs():
    body = "s = SplitToSequence(x, sizes) y = SequenceAt(s, i) n = SequenceLength(s)"
    proto = model("float[8,3] x, int64[N] sizes, int64 i", body, "y, n")
    calls = [([5, 3], 1), ([1, 2, 5], -2), ([8], 0)]
    check_calls(proto, [{"x": X, "sizes": np.array(sizes), "i": np.array(i)} for sizes, i in calls])


PLACEHOLDER = """y, rows = Loop (n, "", start) <body = b (int64 i, bool c, float[] a)
    => (c, float[] r, float s) { r = Add(a, x) s = Cast <to = 1> (i) }> z = Neg(y)"""


def test_a_placeholder_of_another_rank_is_replaced_in_a_first_trip():
    proto = model("float[N,3] x, float start = {1}", f"n = Size(x) {PLACEHOLDER}", "z, rows")
    check_calls(proto, [{"x": X[:rows]} for rows in (1, 5)])


def test_a_rank_that_depends_on_the_number_of_trips_is_left_to_the_fallback():
    proto = model("float[8,3] x, int64 n, float start = {1}", PLACEHOLDER, "z")
    check_calls(proto, [{"x": X, "n": np.array(n)} for n in (0, 2)], fallback=True)


def test_a_scan_that_falls_back_still_sees_the_constants_around_it():
    body = """y = Scan (x) <num_scan_inputs = 1, body = b (float[3] item) => (float[] r)
        { places = NonZero(item) r0 = Squeeze(places, first) r = Cast <to = 1> (r0) }>"""
    proto = model("float[N,3] x, int64[1] first = {0}", body)
    check_calls(proto, [{"x": X}], fallback=True)


def test_seeded_noise_differs_from_trip_to_trip():
    body = """y = Loop (n, "") <body = b (int64 i, bool c) => (c, r)
        { r = RandomUniformLike <seed = 1.0> (x) }>"""
    with compiled(model("float[8,3] x, int64 n = {4}", body)) as ours:
        (noise,) = ours.run(None, {"x": X})
    assert len(np.unique(noise)) == noise.size


def test_weights_that_a_loop_passes_along_are_constants():
    body = """same, y = Loop (n, "", w, x) <body = b (int64 i, bool c, float[3,3] v, float[8,3] a)
        => (c, u, r) { u = Identity(v) r = MatMul(a, v) }>"""
    weight = "float[3,3] w = {0.5, 0, 1, 0, -1, 0.25, 1, 0, 0}"
    proto = model(f"float[8,3] x, int64 n, {weight}", body, "same, y")
    assert [task.kind for task in program_of(proto).tasks()] == ["matmul"]
    check_calls(proto, [{"x": X, "n": np.array(n)} for n in (0, 3)])
