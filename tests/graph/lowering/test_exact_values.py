"""What reaches a comparison or a rounding has the very bits that the model's operators give."""

import numpy as np
import pytest

from tests.graph.import_harness import Sketch, run_peer, tasks
from tests.graph.lowering.running import assert_same, generated, model

STEPS = {
    "equal": lambda m, x: m.Equal(x, 1.0),
    "less": lambda m, x: m.Less(x, 1.0),
    "floor": lambda m, x: m.Floor(x),
    "ceil": lambda m, x: m.Ceil(m.Relu(x)),
    "cast": lambda m, x: m.Cast(m.Transpose(x), to=7),
}
MEANS = {
    "convolution": lambda m, x: m.Div(m.Conv(x, np.ones((1, 1, 7, 7), "f")), 49.0),
    "product": lambda m, x: m.Div(m.MatMul(x, np.ones((41, 3), "f")), 41.0),
    "pool": lambda m, x: m.AveragePool(x, kernel_shape=[1, 41]),
}


def assert_equal_to_peer(m, *outputs):
    proto = m.model(*outputs)
    for got, wanted in zip(generated(proto, m.feeds), run_peer(proto, m.feeds), strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("mean", MEANS)
def test_a_mean_of_ones_is_one(mean):
    m = Sketch()
    x = MEANS[mean](m, m.feed(np.ones((1, 1, 9, 41), "f")))
    assert_equal_to_peer(m, *(step(m, x) for step in STEPS.values()))


def test_a_convolution_of_zeros_is_zero_beside_other_values():
    m = Sketch()
    x = m.random(1, 32, 24, 24)
    x[:, :, 5:18, 5:18] = 0
    first = m.Conv(m.feed(x), m.random(32, 32, 3, 3), pads=[1] * 4)
    assert_equal_to_peer(m, m.Equal(m.Conv(first, m.random(32, 32, 3, 3)), 0.0))


@pytest.mark.parametrize("of_holes", [False, True])
def test_a_partial_convolution_is_zero_where_no_pixel_is_valid(of_holes):
    m, ones = Sketch(), np.ones((16, 16, 3, 3), "f")
    valid = np.ones((1, 16, 24, 24), "f")
    valid[:, :, 5:18, 6:15] = 0
    mask = m.feed(valid)
    count = m.Sub(144.0, m.Conv(m.Sub(1.0, mask), ones)) if of_holes else m.Conv(mask, ones)
    ratio = m.Mul(m.Div(144.0, m.Add(count, 1e-8)), m.Clip(count, 0.0, 1.0))
    y = m.Mul(m.Conv(m.Mul(m.input(1, 16, 24, 24), mask), m.random(16, 16, 3, 3)), ratio)
    proto = m.model(ratio, y)
    got, wanted = generated(proto, m.feeds), run_peer(proto, m.feeds)
    assert_same(got, wanted)
    assert not any(output[:, :, 5:16, 6:13].any() for output in got)


TINY = np.full(3, 1e-40, "f")
SUBNORMALS = {
    "entropy": lambda m, x: m.Mul(m.Log(m.Add(x, 1e-38)), x),
    "softmax": lambda m, x: m.Div(e := m.Exp(m.Sub(x, 91.0)), m.ReduceSum(e)),
    "comparison": lambda m, x: m.Greater(m.Mul(x, 1e-41), 0.0),
    "remainder": lambda m, x: m.Mul(m.Mod(m.Mul(x, 1e-38), 3e-39, fmod=1), 1e38),
    "bias": lambda m, x: m.Log(m.Add(m.MatMul(x, np.eye(3, dtype="f")), 1e-40)),
    "bound": lambda m, x: m.Log(m.Clip(m.MatMul(x, np.eye(3, dtype="f")), 1e-40)),
    "residual": lambda m, x: m.Log(m.Add(m.MatMul(x, np.eye(3, dtype="f")), m.feed(TINY[None]))),
    "own bias": lambda m, x: m.Log(
        m.Conv(m.Unsqueeze(x, [2]), np.eye(3, dtype="f")[..., None], TINY)
    ),
}


@pytest.mark.parametrize("case", SUBNORMALS)
def test_subnormals_are_kept_outside_products(case):
    m = Sketch()
    proto = m.model(SUBNORMALS[case](m, m.feed(np.array([[0, 0.5, 1]], "f"))))
    assert_same(generated(proto, m.feeds), run_peer(proto, m.feeds))


def test_half_precision_equals_its_own_maximum():
    m = Sketch(dtype="float16")
    x = m.Mul(m.input(9, 33), 1.3)
    (found,) = generated(m.model(m.Equal(m.ReduceMax(x, axes=[1]), x)), m.feeds)
    assert found.any(axis=1).all()


@pytest.mark.parametrize(
    ("step", "exact"),
    [
        (lambda m, x: m.Greater(m.Sigmoid(x), 0.5), False),
        (lambda m, x: m.ArgMax(x), False),
        (lambda m, x: m.Equal(x, m.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4)), True),
    ],
)
def test_behind_a_trained_bias_only_ties_cost_speed(step, exact):
    m = Sketch()
    x = m.input(1, 8, 9, 9)
    for _ in range(2):
        x = m.Conv(x, m.random(8, 8, 3, 3) / 8, m.random(8))
    assert [task.exact for task in tasks(m.check(step(m, x)))] == [exact] * 2


@pytest.mark.parametrize(
    ("shape", "node"),
    [
        ("2,384", "LayerNormalization(x, one)"),
        ("2,1,49", "InstanceNormalization(x, one, zero)"),
        ("1,1,300,301", "GroupNormalization<num_groups=1>(x, one, zero)"),
    ],
)
def test_the_norm_of_a_flat_row_is_zero(shape, node):
    proto = model(f"float[{shape}] x, float[1] one = {{1}}, float[1] zero = {{0}}", f"y = {node}")
    x = np.full([int(size) for size in shape.split(",")], 1777.3, "f")
    assert not generated(proto, {"x": x})[0].any()


@pytest.mark.parametrize("garbage", [np.nan, np.inf, 3e38])
def test_a_key_that_a_where_drops_may_hold_anything(garbage):
    m = Sketch()
    keys, kept = m.random(1, 2, 8, 6), np.arange(6) < 4
    keys[..., ~kept] = garbage
    scores = m.Where(m.feed(kept), m.MatMul(m.input(1, 2, 3, 8), m.feed(keys)), -np.inf)
    proto = m.model(m.MatMul(m.Softmax(scores), m.input(1, 2, 6, 8)))
    assert_same(generated(proto, m.feeds), run_peer(proto, m.feeds))
