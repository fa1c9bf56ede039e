from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.cuda_harness import AMPERE, doubled_driver
from tests.graph.lowering.running import compiled, generated, model

COUNT = 100_000


@pytest.mark.parametrize(
    ("node", "quartiles"),
    [
        (f"RandomUniform<shape=[{COUNT}], low=-1.0, high=3.0>()", (0, 1, 2)),
        ("RandomUniformLike<dtype=11>(x)", (0.25, 0.5, 0.75)),
        ("RandomNormalLike<mean=1.0, scale=2.0>(x)", (-0.349, 1, 2.349)),
    ],
)
def test_noise_has_its_distribution_and_is_new_in_each_node_and_run(node, quartiles):
    proto = model(f"float[{COUNT}] x", f"y = {node} z = {node}", "y, z")
    feed = {"x": np.zeros(COUNT, "f")}
    with compiled(proto) as runnable:
        draws = [*runnable.run(None, feed), *runnable.run(None, feed)]
    np.testing.assert_allclose(np.quantile(draws[0], (0.25, 0.5, 0.75)), quartiles, atol=0.06)
    assert np.abs(np.corrcoef([*draws, np.roll(draws[0], 1)]) - np.eye(5)).max() < 0.025


def test_a_seed_gives_the_same_noise_to_every_reader_and_new_model():
    proto = model("float[3,99] x", "y = RandomNormalLike<seed=1.0>(x) z = Transpose(y)", "y, z")
    feed = {"x": np.zeros((3, 99), "f")}
    (y, z), (again, _) = generated(proto, feed), generated(proto, feed)
    assert y.std() > 0.8
    np.testing.assert_array_equal(y, z.T)
    np.testing.assert_array_equal(y, again)


SEEDED = model("float[8] x", "y = RandomUniformLike<seed=0.0>(x)")


def draws(runnable, threads=1):
    def draw(_):
        return runnable.run(None, {"x": np.zeros(8, "f")})[0].tobytes()

    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(draw, range(4 * threads**3)))


def test_a_seed_starts_a_sequence_that_goes_on_from_run_to_run():
    """As in ONNX Runtime. Models from TensorFlow have a seed that nobody asked for."""
    with compiled(SEEDED) as first, compiled(SEEDED) as second:
        alone, together = draws(first), draws(second, threads=4)
    assert len({*together}) == len(together) and len({*alone}) == 4 and {*alone} <= {*together}


def test_a_gpu_draws_the_same_sequence_from_one_graph(tmp_path):
    with doubled_driver(tmp_path) as driver, compiled(SEEDED, AMPERE) as on_gpu:
        drawn = draws(on_gpu)
        assert driver.calls.count("cuGraphLaunch") == 3
    with compiled(SEEDED) as on_cpu:
        assert drawn == draws(on_cpu)


def test_classes_are_drawn_by_their_weights():
    proto = model("float[2,3] x", f"y = Multinomial<sample_size={COUNT}, seed=2.0>(x)")
    shares = np.float32([[0.2, 0.8, 0], [0.5, 0.1, 0.4]])
    with np.errstate(divide="ignore"):
        (drawn,) = generated(proto, {"x": np.log(shares) + 90})
    found = [np.bincount(row, minlength=3) / COUNT for row in drawn]
    np.testing.assert_allclose(found, shares, atol=0.01)
