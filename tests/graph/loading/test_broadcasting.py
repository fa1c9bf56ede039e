"""Open axes that are 1 in some calls, and derived sizes that are 0."""

import itertools

import numpy as np
import pytest

from tests.graph.import_harness import run_peer
from tests.graph.lowering.running import assert_same, compiled, model, program_of, sample
from tunecli.errors import InputError
from tunecli.ops.attention import Attention

END = "int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] end = {999999999999}"
WEIGHT = "float[2,3] w = {1, 2, 3, 4, 5, 6}"


def check(proto, calls, **feeds):
    with compiled(proto) as ours:
        for sizes in calls:
            feed = sample(proto, **sizes) | feeds
            assert_same(ours.run(None, feed), run_peer(proto, feed), str(sizes))


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("float[n,4] x, float[m,4] z", "y = Add(x, z)"),
        ("float[4,n] x, bool[m] c", "a = Neg(x) y = Where(c, x, a)"),
        ("float[n,4] x, float[m,1] z", "s = Shape(z) y = Expand(x, s)"),
        ("float[n,3,4] x, float[m,4,2] z", "y = MatMul(x, z)"),
        ("float[n,4] x, float[m,4] z", 'y = Einsum<equation="ij,ij->i">(x, z)'),
    ],
)
def test_either_operand_may_be_one(inputs, body):
    pairs = ((7, 7), (7, 1), (1, 19), (1, 1))
    check(model(inputs, body), [{"n": n, "m": m} for n, m in pairs])


def test_axes_that_do_not_broadcast_are_named():
    proto = model("float[n] x, float[m] z", "y = Add(x, z)")
    with compiled(proto) as ours:
        assert ours.run(None, sample(proto, n=0, m=1))[0].shape == (0,)
        with pytest.raises(InputError, match=r"needs \w to be 1 or to equal \w, but m is 3"):
            ours.run(None, sample(proto, n=2, m=3))


def test_a_mask_with_axes_of_its_own_leaves_attention_whole():
    body = """t = Transpose<perm=[0,1,3,2]>(x) s = MatMul(x, t) masked = Add(s, mask)
        p = Softmax(masked) y = MatMul(p, x)"""
    proto = model("float[b,2,s,8] x, float[c,1,1,t] mask", body)
    assert [type(task) for task in program_of(proto).tasks()] == [Attention]
    calls = [(3, 5, 3, 5), (3, 5, 1, 5), (1, 5, 3, 1)]
    check(proto, [dict(zip("bsct", sizes, strict=True)) for sizes in calls])


def test_so_does_one_beside_several_other_inputs_with_their_own():
    body = """x = Add(u, v) t = Transpose<perm=[0,1,3,2]>(x) s = MatMul(x, t)
        masked = Add(s, mask) p = Softmax(masked) y = MatMul(p, x)"""
    proto = model("float[a,2,s,8] u, float[b,2,r,8] v, float[c,1,1,t] mask", body)
    assert [type(task) for task in program_of(proto).tasks()] == [Attention]
    calls = [(3, 5, 1, 5, 3, 5), (1, 1, 1, 5, 3, 1)]
    check(proto, [dict(zip("asbrct", sizes, strict=True)) for sizes in calls])


def test_a_carried_value_may_start_as_one_row():
    body = """y = Loop (t, "", start) <body = b (int64 i, bool c, float[?,2] a) => (c, r)
        { r = Add(a, x) }>"""
    proto = model("float[n,2] x, int64 t, float[1,2] start = {1, 2}", body)
    for trips in (0, 3):
        check(proto, [{"n": 1}, {"n": 5}], t=np.array(trips))


@pytest.mark.parametrize(
    ("inputs", "body", "size"),
    [
        ("float[1,n] x, int64[4] s = {1, -1, 80, 2}", "f = Reshape(x, s) y = MatMul(f, w)", 480),
        ("float[n,2] x", "f = Slice(x, one, end) y = MatMul(f, w)", 3),
        ("float[n,2] x", "f = Slice(x, one, end) t = Transpose(f) y = MatMul(t, f)", 3),
        ("float[n,1,4,4] x, float[1,1,1,1] k = {2}", "f = Slice(x, two, end) y = Conv(f, k)", 5),
    ],
)
def test_a_task_that_is_empty_at_the_typical_sizes_is_planned_for_others(inputs, body, size):
    proto = model(f"{inputs}, {WEIGHT}, {END}", body)
    (task,) = program_of(proto).tasks()
    assert task.typical.flops > 0
    check(proto, [{"n": size}])


def test_a_product_that_is_always_empty_is_no_task():
    body = """a = Slice(x, zero, end, zero, two) b = Slice(x, one, end, zero, two)
        first = Shape<end=1>(a) last = Shape<end=1>(b) f = Slice(x, first, last) y = MatMul(f, w)"""
    check(model(f"float[n,2] x, {WEIGHT}, {END}", body), [{"n": 4}, {"n": 5}])


def test_a_guessed_size_is_never_too_large_for_memory():
    body = "f = Flatten<axis=4>(x) t = Transpose(f) y = MatMul(f, t)"
    check(model("float[1,d,h,w] x", body), [{"d": 2, "h": 3, "w": 2}])


def test_the_mean_of_no_elements_is_zero():
    check(model(f"float[n,2] x, {END}", "y = ReduceMean(x, zero)"), [{"n": 0}, {"n": 3}])


def test_many_strided_slices_of_an_open_axis():
    lines = (
        f"a{at} = Slice(x{at}, zero, end, zero, two) b{at} = Slice(x{at}, one, end, zero, two) "
        f"x{after} = Concat<axis=0>(a{at}, b{at})"
        for at, after in itertools.pairwise(range(16))
    )
    proto = model(f"float[n,2] x0, {END}", " ".join(lines), "x15")
    check(proto, [{"n": n} for n in (0, 1, 37)])


@pytest.mark.parametrize("body", ["y = Div(x, z)", "y = Mod(x, z)", "y = Mod<fmod=1>(x, z)"])
def test_an_integer_divisor_of_zero_is_an_input_error(body):
    x, z = np.int32([7, -7, 9]), np.int32([2, 2, -4])
    proto = model("int32[n] x, int32[n] z", body)
    with compiled(proto) as ours:
        with pytest.raises(InputError, match="divided by zero"):
            ours.run(None, {"x": x, "z": z * (x < 9)})
        assert_same(ours.run(None, {"x": x, "z": z}), run_peer(proto, {"x": x, "z": z}))


@pytest.mark.parametrize(
    "body", ["y = Div(one, zero)", "s = Shape(x) y = Div(one, s)", "s = Shape(x) y = Mod(one, s)"]
)
def test_so_is_one_that_is_a_constant_or_a_size(body):
    with compiled(model(f"float[n] x, {END}", body)) as ours, pytest.raises(InputError):
        ours.run(None, {"x": np.zeros(0, np.float32)})
