"""Quantised models run in integers, and give what ONNX Runtime gives for the nodes as written."""

import numpy as np
import pytest

from tests.graph.import_harness import Sketch, run_peer
from tests.graph.lowering.running import assert_same, generated, program_of
from tests.kernel_harness import host_targets
from tunecli.ops.narrow import Narrow

STEP = np.float32(0.05)


def codes(m, dtype, *shape, reach=127):
    middle = 128 * (dtype == "uint8")
    return (m.rng.integers(-reach, reach + 1, shape) + middle).astype(dtype)


def parameters(dtype, zero=0, scale=STEP):
    return np.float32(scale), np.array(zero + 128 * (dtype == "uint8"), dtype)


def rounded(m, x, dtype, zero=0, scale=STEP):
    given = parameters(dtype, zero, scale)
    return m.DequantizeLinear(m.QuantizeLinear(x, *given), *given)


def weight(m, dtype, *shape, axis=None, zero=0):
    scale = np.float32(0.01 / np.sqrt(np.prod(shape) / shape[axis or 0]))
    if axis is None:
        return m.DequantizeLinear(codes(m, dtype, *shape), *parameters(dtype, zero, scale))
    scales = (scale * m.rng.uniform(0.5, 1.5, shape[axis])).astype(np.float32)
    zeros = np.full(shape[axis], parameters(dtype, zero)[1])
    return m.DequantizeLinear(codes(m, dtype, *shape), scales, zeros, axis=axis)


def integer_tasks(m, y, step=0.0, target=None):
    """Near ties may move a few results by a step, and their neighbours in later layers too."""
    model = m.model(y)
    (got,), (expected,) = generated(model, m.feeds, target), run_peer(model, m.feeds)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    apart = np.abs(got.astype(float) - expected) - 1e-5 * np.abs(expected).max()
    assert apart.max() <= 2 * step and (apart > 0).mean() <= 0.02
    steps = program_of(model, target).kernels()
    assert all(isinstance(step.task, Narrow) for step in steps if step.task.kind != "generic")
    return [step.task for step in steps if isinstance(step.task, Narrow)]


@pytest.mark.parametrize(
    ("dtype", "axis", "target"),
    [("int8", None, host_targets()[0]), ("uint8", 0, host_targets()[-1])],
)
def test_a_qdq_network_keeps_its_activations_in_bytes(dtype, axis, target):
    m = Sketch()
    x = rounded(m, m.input(1, 3, 13, 11), dtype, 3)
    x = m.Conv(x, weight(m, "int8", 20, 3, 3, 3, axis=axis), m.random(20), pads=[1] * 4)
    x = rounded(m, x, dtype, -128)
    x = rounded(m, m.MaxPool(x, kernel_shape=[2, 2], pads=[1, 0, 0, 1]), dtype, -128)
    y = m.Conv(x, weight(m, "int8", 20, 1, 3, 3, axis=axis), pads=[1] * 4, group=20)
    y = m.Conv(rounded(m, y, dtype, 7), weight(m, "int8", 20, 20, 3, 3, axis=axis), pads=[1] * 4)
    y = rounded(m, m.Relu(m.Add(rounded(m, y, dtype, -5, 0.04), x)), dtype, 9)
    stem, depthwise, last = integer_tasks(m, y, STEP, target)
    assert {task.formats.x for task in (stem, depthwise, last)} == {"uint8"}
    assert last.formats.rounded_sum and last.formats.residual == last.formats.y == "uint8"


@pytest.mark.parametrize(
    ("dtype", "zero", "precision"),
    [("int8", 0, "int8"), ("uint8", 0, "int8"), ("uint8", -9, "int16")],
)
def test_a_qdq_gemm_whose_weights_have_a_zero_point(dtype, zero, precision):
    m = Sketch()
    w = weight(m, dtype, 21, 37, axis=0, zero=zero)
    y = m.Gemm(rounded(m, m.input(5, 37), "int8", 11), w, m.random(21), transB=1, alpha=0.5)
    assert [task.precision for task in integer_tasks(m, y)] == [precision]


def test_an_int8_input_and_a_residual_that_is_added_in_float():
    m = Sketch()
    x = m.DequantizeLinear(m.feed(codes(m, "int8", 2, 9, 24)), *parameters("int8", -3))
    y = m.Add(m.MatMul(x, weight(m, "int8", 24, 24, axis=1)), x)
    assert integer_tasks(m, y)[0].formats.residual == "uint8"


def test_a_scale_along_the_depth_and_a_float_activation_stay_in_float():
    m = Sketch()
    y = m.MatMul(rounded(m, m.input(4, 24), "uint8"), weight(m, "int8", 24, 8, axis=0))
    model = m.model(m.MatMul(y, weight(m, "int8", 8, 8)))
    assert {task.kind for task in program_of(model).tasks()} == {"matmul"}
    np.testing.assert_allclose(generated(model, m.feeds), run_peer(model, m.feeds), atol=1e-5)


# Without VNNI, ONNX Runtime's own sums saturate on signed weights of over 7 bits.
@pytest.mark.parametrize(("dtype", "reach"), [("int8", 64), ("uint8", 127)])
def test_qlinear_operators(dtype, reach):
    m = Sketch()
    x, given = m.feed(codes(m, "uint8", 1, 6, 9, 9)), parameters("uint8", 4)
    scales, bias = (
        np.float32(m.rng.uniform(1e-3, 2e-3, 10)),
        m.rng.integers(-999, 999, 10, np.int32),
    )
    w = codes(m, dtype, 10, 6, 3, 3, reach=reach), scales, np.full(10, parameters(dtype)[1])
    y = m.QLinearConv(x, *given, *w, *given, bias, pads=[1] * 4, strides=[2, 1])
    w = codes(m, "uint8", 9, 7), *parameters("uint8", 2, 0.004)
    assert len(integer_tasks(m, m.QLinearMatMul(y, *given, *w, *given), 1)) == 2


def dynamic(m, op_type, quantised, w, **attributes):
    x, scale, zero = quantised
    y = m.Cast(getattr(m, op_type)(x, w, zero, parameters(w.dtype.name)[1], **attributes), to=1)
    return m.Mul(y, m.Mul(scale, np.float32(0.002)))


def test_dynamically_quantised_siblings_share_one_task():
    m = Sketch()
    x = m.DynamicQuantizeLinear(m.input(2, 7, 33), outputs=3)
    first, second = (
        dynamic(m, "MatMulInteger", x, codes(m, "int8", 33, 19, reach=64)) for _ in "ab"
    )
    (task,) = integer_tasks(m, m.Sub(m.Add(first, m.random(19)), second))
    assert (task.n, task.formats.scaling) == (38, "tensor")


@pytest.mark.parametrize("value", [None, 0.0, -2.0])
def test_a_dynamically_quantised_convolution(value):
    m = Sketch()
    x = m.input(1, 5, 8, 8) if value is None else m.feed(np.full((1, 5, 8, 8), value, np.float32))
    x = m.DynamicQuantizeLinear(x, outputs=3)
    y = dynamic(m, "ConvInteger", x, codes(m, "uint8", 7, 5, 3, 3), pads=[1] * 4)
    assert len(integer_tasks(m, m.Relu(m.Add(y, m.random(7, 1, 1))))) == 1


@pytest.mark.parametrize("spread", [0.0, 3.0])
def test_a_dynamic_quantiser_on_its_own(spread):
    m = Sketch()
    model = m.model(
        *m.DynamicQuantizeLinear(m.feed(m.random(5, 21) * np.float32(spread)), outputs=3)
    )
    for got, expected in zip(generated(model, m.feeds), run_peer(model, m.feeds), strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_a_table_that_is_also_a_weight_is_not_dequantised_in_each_run(dtype):
    m = Sketch(21)
    table = m.DequantizeLinear(codes(m, dtype, 10, 8, reach=7), STEP)
    model = m.model(m.MatMul(m.Gather(table, m.feed(np.int64([1, 3]))), m.Transpose(table)))
    lookup, product = program_of(model).steps
    assert lookup.task.size == 16 and "matmul" in product.task.kind
    assert_same(generated(model, m.feeds), run_peer(model, m.feeds))


def test_dequantised_recurrent_weights_are_constants():
    m = Sketch()
    weights = weight(m, "int8", 1, 16, 8), weight(m, "int8", 1, 16, 4)
    model = m.model(m.LSTM(m.input(2, 1, 8), *weights, hidden_size=4))
    assert {task.kind for task in program_of(model).tasks()} == {"matmul"}
