"""Products of integers and of float64, and convolutions whose weights are inputs."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.graph.import_harness import Sketch, check_calls, compiled, run_peer
from tests.graph.lowering.running import assert_same, generated, model, program_of, sample
from tests.kernel_harness import host_targets
from tunecli.compiler.compile import Choice, compile_program
from tunecli.schedules.registry import space_for

PADDED = {"pads": [1, 0, 1, 2], "strides": [1, 2]}


def kinds(proto):
    return [step.task.kind for step in program_of(proto).kernels() if step.task.kind != "generic"]


def codes(m, dtype, *shape):
    limits = np.iinfo(dtype)
    return m.rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def centred(array, zero):
    return array.astype(np.int32) - zero


@pytest.mark.parametrize(
    ("x_type", "w_type", "fed"),
    [("uint8", "int8", ""), ("int8", "uint8", "zero"), ("int8", "int8", "weight")],
)
def test_a_bare_integer_matmul_is_exact_beyond_float32(x_type, w_type, fed):
    m = Sketch()
    x, w = codes(m, x_type, 2, 5, 1201), codes(m, w_type, 1201, 19)
    x[0, 0], w[:, 0] = np.iinfo(x_type).max, np.iinfo(w_type).max
    x_zero, w_zero = np.array(np.iinfo(x_type).min + 3, x_type), codes(m, w_type, 19) // 16
    given = m.feed(x, (2, "n", 1201)), m.feed(w) if fed == "weight" else w
    proto = m.model(m.MatMulInteger(*given, m.feed(x_zero) if fed else x_zero, w_zero))
    assert kinds(proto) == ["batch_matmul" if fed == "weight" else "narrow_matmul"]
    with compiled(proto) as ours:
        assert_same(ours.run(None, m.feeds), [centred(x, x_zero) @ centred(w, w_zero)])


@pytest.mark.parametrize("a_type", ["uint8", "int8"])
@pytest.mark.parametrize(
    ("b_type", "shapes"),
    [
        ("uint8", [(2, 5, 37), (2, 37, 19), (), ()]),
        ("int8", [(2, 5, 37), (37, 19), (2, 5, 1), (19,)]),
        ("uint8", [(5, 37), (3, 37, 19), (5,), (3, 1, 19)]),
        ("int8", [(37,), (3, 37, 19), (1,), (1,)]),
    ],
)
def test_two_activations_take_every_kind_of_zero_point(a_type, b_type, shapes):
    m = Sketch()
    a, b, a_zero, b_zero = (
        codes(m, dtype, *shape) for dtype, shape in zip([a_type, b_type] * 2, shapes, strict=True)
    )
    proto = m.model(m.MatMulInteger(*map(m.feed, (a, b, a_zero, b_zero))))
    assert kinds(proto) == ["batch_matmul"]
    rows = a_zero[:, None] if a_zero.shape == (5,) else a_zero
    with compiled(proto) as ours:
        assert_same(ours.run(None, m.feeds), [centred(a, rows) @ centred(b, b_zero)])


def test_a_quantised_product_of_activations_is_a_task():
    m = Sketch()
    a, b, zero = codes(m, "uint8", 2, 5, 37), codes(m, "uint8", 2, 19, 37), np.uint8(121)
    keys = m.Transpose(m.feed(b), perm=[0, 2, 1])
    proto = m.model(m.QLinearMatMul(m.feed(a), 0.25, zero, keys, 0.5, zero, 64.0, zero))
    assert kinds(proto) == ["batch_matmul"]
    total = centred(a, zero) @ centred(b, zero).swapaxes(1, 2)
    with compiled(proto) as ours:
        assert_same(ours.run(None, m.feeds), [np.uint8((np.rint(total / 512) + zero).clip(0, 255))])


@pytest.mark.parametrize(("groups", "fed"), [(1, False), (1, True), (12, True)])
def test_a_bare_integer_convolution_is_exact(groups, fed):
    m = Sketch()
    x, w = m.feed(codes(m, "uint8", 2, 12, 5, 7)), codes(m, "uint8", 12, 12 // groups, 3, 3)
    zero = m.feed(np.uint8(77)) if fed else np.uint8(77)
    proto = m.model(m.ConvInteger(x, w, zero, np.uint8(128), group=groups, **PADDED))
    assert kinds(proto) == ["narrow_conv" if groups == 1 else "conv"]
    check_calls(proto, [m.feeds])


def test_an_integer_bias_before_the_cast_keeps_the_quantiser_in_the_task():
    m = Sketch()
    x, scale, zero = m.DynamicQuantizeLinear(m.input(1, 8, 5, 7), outputs=3)
    total = m.ConvInteger(x, codes(m, "uint8", 6, 8, 3, 3), zero, np.uint8(128), **PADDED)
    biased = m.Add(total, codes(m, "int16", 6, 1, 1).astype(np.int32))
    proto = m.model(m.Mul(m.Cast(biased, to=TensorProto.FLOAT), m.Mul(scale, 0.02)))
    assert [task.formats.scaling for task in program_of(proto).tasks()] == ["tensor"]
    check_calls(proto, [m.feeds])


@pytest.mark.parametrize("dtype", ["double", "int32", "int64"])
def test_a_matmul_of_wide_numbers_keeps_every_digit(dtype):
    proto = model(f"{dtype}[2,n,21] x, {dtype}[21,m] z", "y = MatMul(x, z)")
    assert kinds(proto) == ["batch_matmul"]
    feed = {name: array * 1_000_003 for name, array in sample(proto, n=7, m=27).items()}
    (y,) = generated(proto, feed, host_targets()[len(dtype) % len(host_targets())])
    # NumPy's order of summation depends on the chip. This bounds the difference between any two.
    rounding = 21 * np.finfo(np.float64).eps * (np.abs(feed["x"]) @ np.abs(feed["z"]))
    assert np.all(np.abs(y - feed["x"] @ feed["z"]) <= (rounding if dtype == "double" else 0))


def test_a_gemm_of_float64_scales_in_float64():
    body = "y = Gemm<alpha=0.3, beta=0.7, transB=1>(x, z, c)"
    proto = model("double[5,21] x, double[9,21] z, double[9] c", body)
    feed = sample(proto)
    np.testing.assert_allclose(generated(proto, feed)[0], run_peer(proto, feed)[0], atol=1e-13)


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (18, 2), (18, 18)])
def test_a_convolution_packs_the_weights_of_each_call(channels, groups):
    m = Sketch()
    x = m.feed(m.random(2, channels, 5, 7), (2, channels, "n", 7))
    weight, bias = m.input(18, channels // groups, 3, 3), m.input(18)
    proto = m.model(m.Conv(x, weight, bias, group=groups, **PADDED))
    assert kinds(proto) == ["varying_conv"]
    check_calls(proto, [m.feeds, m.feeds | {weight: m.random(*m.feeds[weight].shape)}])


def test_winograd_takes_weights_that_vary_too():
    m = Sketch()
    proto = m.model(m.Conv(m.input(1, 16, 40, 41), m.input(24, 16, 3, 3), pads=[1, 1, 1, 1]))
    program, target = program_of(proto), host_targets()[0]
    (task,) = program.tasks()
    configs = {config["template"]: config for config in space_for(task, target).defaults}
    choices = {task: Choice(configs["varying_winograd"], "tuned")}
    with compile_program(program, target, choices) as ours:
        assert_same(ours.run(None, m.feeds), run_peer(proto, m.feeds))
