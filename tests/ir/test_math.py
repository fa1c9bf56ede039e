import math as reference

import numpy as np
import pytest

from tests.kernel_harness import host_targets, pool_of
from tunecli.ir import half, math
from tunecli.ops.task import Operand
from tunecli.targets.cpu.compile import compile_object
from tunecli.targets.cpu.float_mode import float_mode
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.cpu.loader import LoadedCode
from tunecli.targets.cpu.pool import StepTable

LANES = 8
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 2.5, -3.0, 1e-30, 1e30, -1e30]
SPECIAL += [np.inf, -np.inf, np.nan]


def compute(function, *arrays, dtype=None):
    target, result = host_targets()[0], np.empty(len(arrays[0]), dtype or arrays[0].dtype)
    everything = [*arrays, result]
    k = CpuKernel(
        [Operand(str(at), one.shape, one.dtype.name) for at, one in enumerate(everything)], target
    )
    *sources, output = k.operands.values()
    with float_mode(k, target, flush=False), k.loop(0, len(result), LANES) as at:
        k.store(output + at, function(k, *(k.load(source + at, LANES) for source in sources)))
    library = LoadedCode([compile_object(target, k.module_text("kernel"))], ["kernel"])
    pool_of(1).run(StepTable([(library["kernel"], [one.ctypes.data for one in everything] + [0])]))
    return result


def samples(dtype, seed=0):
    """Even over the usual range, even in the logarithm over a wide one, and the special values."""
    rng = np.random.default_rng(seed)
    wide = np.exp(rng.uniform(-80, 80, 4096)) * rng.choice([-1, 1], 4096)
    return np.concatenate(
        [rng.uniform(-12, 12, 8192), rng.uniform(-720, 720, 2048), wide, SPECIAL]
    ).astype(dtype)


def assert_close(got, function, arrays, units, absolute_units=0):
    info = np.finfo(got.dtype)
    with np.errstate(all="ignore"):
        exact = function(*(array.astype(np.float64) for array in arrays)).astype(got.dtype)
    tolerance = max(absolute_units * info.eps, 2 * info.smallest_normal)
    np.testing.assert_allclose(got, exact, rtol=units * info.eps, atol=tolerance)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("ours", "exact", "units", "absolute_units"),
    [
        (math.exp, np.exp, 2, 0),
        (math.expm1, np.expm1, 4, 0),
        (math.log, np.log, 2, 0),
        (math.log1p, np.log1p, 4, 0),
        (math.sigmoid, lambda x: 1 / (1 + np.exp(-x)), 3, 0),
        (math.tanh, np.tanh, 4, 0),
        (math.atan, np.arctan, 3, 0),
        (math.sin, np.sin, 0, 6),
        (math.cos, np.cos, 0, 6),
        (math.floor, np.floor, 0, 0),
        (math.ceil, np.ceil, 0, 0),
        (math.nearest, np.rint, 0, 0),
    ],
)
def test_accuracy(ours, exact, units, absolute_units, dtype):
    x = samples(dtype)
    assert_close(compute(ours, x), exact, [x], units, absolute_units)


@pytest.mark.parametrize(("dtype", "units"), [("float32", 4), ("float64", 48)])
def test_erf(dtype, units):
    x = samples(dtype)
    assert_close(compute(math.erf, x), np.vectorize(reference.erf), [x], units)


@pytest.mark.parametrize("function", [math.erf, math.tanh])
def test_saturation_is_exact(function):
    x = np.linspace(-40, 40, 1 << 16, dtype=np.float32)
    y = compute(function, x)
    assert np.abs(y).max() == 1
    assert np.array_equal(y[np.abs(x) > 11], np.sign(x[np.abs(x) > 11]))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exp_fades_through_the_subnormals(dtype):
    info = np.finfo(dtype)
    x = np.linspace(np.log(info.smallest_subnormal) - 3, np.log(info.tiny) + 3, 4096, dtype=dtype)
    exact = np.exp(x.astype(np.float64)).astype(dtype)
    np.testing.assert_allclose(compute(math.exp, x), exact, 2 * info.eps, info.smallest_subnormal)


def test_log_of_a_subnormal():
    x = np.float32(1e-38) / np.arange(1, 9, dtype=np.float32) ** 7
    assert_close(compute(math.log, x), np.log, [x], 2)


def pairs(dtype, first, second):
    special = np.meshgrid(SPECIAL, SPECIAL)
    return [
        np.concatenate([one, more.ravel()]).astype(dtype)
        for one, more in zip((first, second), special, strict=True)
    ]


@pytest.mark.parametrize(("dtype", "units"), [("float32", 1), ("float64", 200)])
def test_power(dtype, units):
    rng = np.random.default_rng(0)
    arrays = pairs(dtype, rng.uniform(-9, 9, 4096), rng.integers(-40, 40, 4096) / 4)
    assert_close(compute(math.power, *arrays), np.power, arrays, units)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_whole_powers_are_exact(dtype):
    exponents = np.arange(8, dtype=dtype)
    assert list(compute(math.power, np.full(8, -10, dtype), exponents)) == [
        (-10) ** n for n in range(8)
    ]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_remainder_is_exact(dtype):
    arrays = pairs(dtype, samples(dtype), samples(dtype, 1)[::-1])
    assert_close(compute(math.remainder, *arrays), np.fmod, arrays, 0)


def test_every_half_converts_both_ways():
    halves = np.arange(1 << 16, dtype=np.uint16)
    exact = halves.view(np.float16).astype(np.float32)
    np.testing.assert_array_equal(compute(half.from_half_bits, halves, dtype="float32"), exact)
    with np.errstate(all="ignore"):
        ties = (exact + np.roll(exact, 1)) / 2
        x = np.concatenate([exact, ties, np.nextafter(ties, np.float32(0)), samples("float32")])
        rounded = x.astype(np.float16)
    got = compute(half.to_half_bits, x, dtype="uint16").view(np.float16)
    np.testing.assert_array_equal(got, rounded)
    assert np.array_equal(np.signbit(got), np.signbit(rounded))
