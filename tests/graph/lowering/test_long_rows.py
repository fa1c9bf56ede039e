"""Operators that take another way through long rows, or through the interior of an image."""

import numpy as np
import pytest

from tests.graph.import_harness import run_peer
from tests.graph.lowering.running import assert_same, compiled, model, sample


@pytest.mark.parametrize("last", [0, 1])
def test_the_extreme_of_a_long_row_is_the_first_or_last_of_its_ties_or_nans(last):
    body = f"y = ArgMax<axis=1, keepdims=0, select_last_index={last}>(x)"
    rng = np.random.default_rng(0)
    with compiled(model("float[3,n] x", body)) as runnable:
        for length in (1, 127, 128, 129, 5003):
            x = rng.integers(4, size=(3, length)).astype(np.float32)
            x[1, rng.integers(length, size=2)] = np.nan
            x[2] = -np.inf
            expected = length - 1 - x[:, ::-1].argmax(1) if last else x.argmax(1)
            np.testing.assert_array_equal(runnable.run(None, {"x": x})[0], expected)


def test_the_maximum_of_a_long_row_keeps_a_nan_in_any_slab():
    with compiled(model("float[n] x", "y = ReduceMax<keepdims=0>(x)")) as runnable:
        for place in (0, 4096, 9000):
            x = -np.arange(1, 9002, dtype=np.float32)
            assert runnable.run(None, {"x": x})[0] == -1
            x[place] = np.nan
            assert np.isnan(runnable.run(None, {"x": x})[0])


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("float[2,n,41] x, int64[6] p = {0,1,2,0,0,3}", "y = Pad(x, p)"),
        ("float[2,n,41] x, int64[6] p = {0,0,2,0,0,3}", 'y = Pad<mode="reflect">(x, p)'),
        ("float[2,41,n] x, int64[6] p = {0,1,2,0,0,0}", 'y = Pad<mode="edge">(x, p)'),
        ("float[1,1,n,53] x", "y = MaxPool<kernel_shape=[5,5], pads=[2,2,2,2]>(x)"),
        (
            "float[1,2,53,n] x",
            "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)",
        ),
        ("float[n,43] x, int64 a = {0}", "y = CumSum(x, a)"),
        ("float[n,43] x, int64[1] a = {0}", "y = ReduceMean(x, a)"),
        ("float[3,43] x, int64[n,1] i, float[n,43] u", "y = ScatterND(x, i, u)"),
        ("float[3,43] x, int64[n,1] i, float[n,43] u", 'y = ScatterND<reduction="add">(x, i, u)'),
        ("float[n,43] x", "q, y, z = DynamicQuantizeLinear(x)"),
    ],
)
def test_edges_and_interior_agree_at_every_size(inputs, body):
    proto = model(inputs, body)
    with compiled(proto) as runnable:
        for feed in (sample(proto, n=n) for n in (1, 7, 131)):
            assert_same(runnable.run(None, feed), run_peer(proto, feed))


@pytest.mark.parametrize(
    ("length", "parts", "inverse", "onesided"), [(400, 1, 0, 1), (315, 2, 1, 0), (8192, 2, 0, 0)]
)
def test_a_long_dft_is_two_short_ones(length, parts, inverse, onesided):
    body = f"y = DFT<inverse={inverse}, onesided={onesided}>(x)"
    proto = model(f"float[n,{length},{parts}] x", body)
    feed = sample(proto, n=3)
    signal = feed["x"].astype(np.float64) @ np.array([1, 1j])[:parts]
    expected = (np.fft.ifft if inverse else np.fft.fft)(signal)
    with compiled(proto) as runnable:
        (y,) = runnable.run(None, feed)
    bins = length // 2 + 1 if onesided else length
    limit = 2e-6 * np.abs(expected).max()
    np.testing.assert_allclose(y @ np.array([1, 1j]), expected[:, :bins], rtol=0, atol=limit)
    if onesided:
        assert not y[:, [0, -1], 1].any()
