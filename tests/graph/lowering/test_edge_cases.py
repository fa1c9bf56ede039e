from dataclasses import replace

import numpy as np
import pytest

from tests.graph.import_harness import run_peer
from tests.graph.lowering.running import (
    assert_same,
    generated,
    interpreted,
    model,
    program_of,
    sample,
)
from tests.kernel_harness import host_targets
from tunecli.compiler.compile import compile_program
from tunecli.errors import InputError, ModelError
from tunecli.graph.lowering.rules import RULES
from tunecli.graph.program import FallbackStep

INT64 = np.iinfo(np.int64)


@pytest.mark.parametrize("index", [4, -5, 2**32, INT64.max, INT64.min])
@pytest.mark.parametrize(
    ("inputs", "node"),
    [
        ("float[4,19] x, int64[17] i", "Gather(x, i)"),
        ("float[4] x, int64[17] i", "Gather(x, i)"),
        ("float[4,17] x, int64[1,17] i", "GatherElements(x, i)"),
        ("float[4,19] x, int64[17,1] i", "GatherND(x, i)"),
        ("float[4,17] x, int64[1,17] i, float[1,17] u", "ScatterElements(x, i, u)"),
        ("float[4,19] x, int64[17,1] i, float[17,19] u", "ScatterND(x, i, u)"),
    ],
)
def test_an_index_out_of_range_is_an_error(inputs, node, index):
    proto = model(inputs, f"[lookup] y = {node}")
    feed = sample(proto)
    feed["i"].flat[-1] = index
    with pytest.raises(InputError, match="lookup"):
        generated(proto, feed)


def test_a_circular_cache_takes_any_start():
    inputs = "float[2,7,1] x, float[2,1,1] u, int64[2] i"
    proto = model(inputs, 'y = TensorScatter<mode="circular">(x, u, i)', opset=24)
    starts = np.array([INT64.min, INT64.max])
    feed = {"x": np.zeros((2, 7, 1), "f"), "u": np.ones((2, 1, 1), "f"), "i": starts}
    np.testing.assert_array_equal(generated(proto, feed)[0][..., 0], np.eye(7)[starts % 7])


@pytest.mark.parametrize(
    "node",
    [
        "LayerNormalization(x, short)",
        "LayerNormalization(x, fitting, short)",
        "RMSNormalization(x, short)",
        "InstanceNormalization(x, short, short)",
        "BatchNormalization(x, fitting, short, fitting, fitting)",
        "PRelu(x, short)",
        "Clip(x, short)",
        "QuantizeLinear(x, short)",
        "Gemm(square, square, short)",
        "Conv(x, cube, short)",
        "Conv(x, narrow)",
        'Einsum<equation="ij,j">(square, short)',
    ],
)
def test_an_operand_of_the_wrong_size_is_never_read_past_its_end(node):
    inputs = "float[1,4,4] x, float[3] short, float[4] fitting, float[4,4] square"
    proto = model(f"{inputs}, float[4,4,4] cube, float[4,3,4] narrow", f"y = {node}")
    with pytest.raises(ModelError):
        generated(proto, sample(proto))


@pytest.mark.parametrize(
    ("inputs", "node"),
    [
        ("float[2,3,4] x, int64[2,1] i", "GatherND<batch_dims=2>(x, i)"),
        ("float[2,3,4] x, int64[2,1] i", "GatherND<batch_dims=-1>(x, i)"),
        ("int8[4,4] x, float[2] s", "DequantizeLinear<block_size=2>(x, s)"),
        ("float[4] x", "LRN<size=3>(x)"),
        ("float[4] x", "Trilu(x)"),
    ],
)
def test_a_malformed_node_is_named(inputs, node):
    proto = model(inputs, f"[culprit] y = {node}")
    with pytest.raises(ModelError, match="culprit"):
        generated(proto, sample(proto))


def test_a_fault_in_a_rule_is_not_blamed_on_the_model(monkeypatch):
    monkeypatch.setitem(RULES, "Relu", replace(RULES["Relu"], lower=lambda call: {}["missing"]))
    with pytest.raises(KeyError, match=r"fault in tunecli.*culprit"):
        program_of(model("float[4] x", "[culprit] y = Relu(x)"))


def test_one_gathered_element_beside_a_vector():
    body = "g = Gather(t, i) c = Concat<axis=1>(g, x) y = Relu(c)"
    proto = model("float[7,1] t, int64[3] i, float[3,15] x", body)
    feed = sample(proto)
    assert_same(generated(proto, feed), run_peer(proto, feed))


def test_padding_does_not_look_up_indices_that_it_has_not_got():
    proto = model(
        "float[4] x, int64[19] i, int64 one = {1}, int64[2] p = {21,21}",
        "j = Sub(i, one) g = Gather(x, j) y = Pad(g, p)",
    )
    feed = sample(proto)
    assert_same(generated(proto, feed), run_peer(proto, feed))


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_integer_division_never_traps(dtype):
    least = np.iinfo(dtype).min
    feed = {"a": np.array([-7, least], dtype), "b": np.array([2, -1], dtype)}
    body = "q = Div(a, b) r = Mod(a, b) f = Mod<fmod=1>(a, b)"
    results = generated(model(f"{dtype}[2] a, {dtype}[2] b", body, "q, r, f"), feed)
    assert [list(one) for one in results] == [[-3, least], [1, 0], [-1, 0]]


def test_adding_zero_clears_the_sign_of_a_zero_that_is_divided_by():
    proto = model("float[2] x, float[2] z = {0, 0}", "a = Add(x, z) n = Neg(a) y = Reciprocal(n)")
    assert list(generated(proto, {"x": np.float32([-0.0, 0])})[0]) == [-np.inf, -np.inf]


SPECIAL = np.array(
    [np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 3e38, -3e38, 1e-30, 89, -89], np.float32
)


@pytest.mark.parametrize(
    ("node", "exact"),
    [
        ("Relu(x)", lambda x: np.maximum(x, 0)),
        ("Sign(x)", np.sign),
        ("Sinh(x)", np.sinh),
        ("Cosh(x)", np.cosh),
        ("Asinh(x)", np.arcsinh),
        ("Acosh(x)", np.arccosh),
        ("Atanh(x)", np.arctanh),
        ("Asin(x)", np.arcsin),
        ("Acos(x)", np.arccos),
        ("Tan(x)", np.tan),
        ("Softplus(x)", lambda x: np.logaddexp(x, 0)),
        ("Max(x, z)", lambda x: np.maximum(x, x[:, None])),
        ("Min(z, x)", lambda x: np.minimum(x, x[:, None])),
        ("Mod(z, x)", lambda x: np.mod(x[:, None], x)),
        ("Pow(x, half)", lambda x: np.array([np.power(one, np.float64(0.5)) for one in x])),
    ],
)
def test_special_values(node, exact):
    proto = model("float[12] x, float[12,1] z, float half = {0.5}", f"y = {node}", opset=28)
    (got,) = generated(proto, {"x": SPECIAL, "z": SPECIAL[:, None]})
    with np.errstate(all="ignore"):
        expected = exact(SPECIAL.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-37)


def test_reductions_of_special_values():
    x = np.array(
        [[-np.inf, -np.inf], [np.inf, 0], [0, np.nan], [np.nan, np.nan], [-np.inf, 2]], "f"
    )
    body = "m = ReduceMax(x, a) l = ReduceLogSumExp(x, a) i = ArgMax<axis=1>(x) s = Softmax(x)"
    top, total, place, shares = generated(
        model("float[5,2] x, int64[1] a = {1}", body, "m, l, i, s"), {"x": x}
    )
    np.testing.assert_array_equal(top[:, 0], x.max(axis=1))
    np.testing.assert_array_equal(total[:, 0], [-np.inf, np.inf, np.nan, np.nan, 2])
    np.testing.assert_array_equal(place[:, 0], x.argmax(axis=1))
    assert np.isnan(shares[:4]).all() and list(shares[4]) == [0, 1]


def test_a_long_sum_keeps_its_digits():
    x = np.full((1 << 21, 2), 0.1, np.float32)
    (y,) = generated(
        model(f"float[{len(x)},2] x, int64[1] a = {{0}}", "y = ReduceMean(x, a)"), {"x": x}
    )
    np.testing.assert_allclose(y, 0.1, rtol=2e-5)


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("float x, float z", "y = Sub(x, z)"),
        ("float[3,0] x", "y = Relu(x)"),
        ("float[3,0] x, int64[1] a = {1}", "y = ReduceProd(x, a)"),
        ("float[3,0] x, float[0,4] z", "y = MatMul(x, z)"),
        ("float[3,0] x, int64[4] p = {0,1,0,1}", "y = Pad(x, p)"),
        ("float[3,2] x, int64[0] i", "y = Gather(x, i)"),
        ("float[3,2] x, int64[0,1] i, float[0,2] u", "y = ScatterND(x, i, u)"),
        ("float[1] x", "y = Softmax(x)"),
        (
            "float[3,2] x, float[9,2] u, int64[9,1] i = {1,1,1,1,1,1,1,1,1}",
            'y = ScatterND<reduction="add">(x, i, u)',
        ),
    ],
)
def test_scalars_and_empty_tensors(inputs, body):
    proto = model(inputs, body)
    feed = sample(proto)
    assert_same(generated(proto, feed), run_peer(proto, feed))


def test_outputs_that_are_inputs_constants_or_each_other():
    proto = model(
        "float[3] x, float[2] c = {1,2}",
        "a = Identity(x) b = Identity(c) d = Exp(x) e = Identity(d)",
        "a, b, d, e",
    )
    feed = sample(proto)
    assert len(set(program_of(proto).outputs.values())) == 4
    assert_same(generated(proto, feed), run_peer(proto, feed))


def test_a_fallback_takes_only_itself():
    body = "t = Transpose(x) n = NonZero(t) y = Neg(n) same = Identity(y) d = Det(t) z = Exp(d)"
    proto = model("float[4,4] x", body, "y, same, z, t")
    program, feed = program_of(proto), sample(proto)
    fallbacks = {step.op_types[0] for step in program.steps if isinstance(step, FallbackStep)}
    assert fallbacks == {"Det"}
    assert_same(compile_program(program, host_targets()[0]).run(None, feed), run_peer(proto, feed))


def test_an_attribute_that_a_rule_does_not_know_is_not_ignored(monkeypatch):
    monkeypatch.setitem(RULES, "Elu", replace(RULES["Elu"], keywords=frozenset()))
    (step,) = program_of(model("float[4] x", "y = Elu<alpha=2.0>(x)")).steps
    assert isinstance(step, FallbackStep)


@pytest.mark.parametrize("length", [5, 7])
@pytest.mark.parametrize(
    ("inputs", "settings"),
    [
        ("float[1,1,2,{}] x, float[4] scales = {{1,1,1,1.19}}", 'mode="linear"'),
        ("float[1,1,2,n] x, float[4] scales = {{1,1,1,1.19}}", 'mode="linear", antialias=1'),
        ("float[1,1,2,n] x, float[4] scales", 'nearest_mode="floor"'),
    ],
)
def test_a_scale_that_changes_no_axis_copies_the_input(inputs, settings, length):
    proto = model(inputs.format(length), f"y = Resize<{settings}>(x, , scales)")
    feed = sample(proto, n=length)
    if "scales" in feed:
        feed["scales"] = np.float32([1, 1, 1, 1.19])
    assert_same(interpreted(proto, feed), run_peer(proto, feed))
