"""Winograd in integers gives a direct convolution's sums, bit for bit."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.kernel_harness import assert_matches_reference, random_config, run_kernel
from tests.schedules.cpu.strategies import integer_winograd_convs
from tests.schedules.cpu.test_chained import EXAMPLES, on_each_target
from tunecli.ops.conv import Axis, Conv
from tunecli.ops.narrow import Formats, narrowed
from tunecli.sizes import Symbol


@on_each_target
@settings(max_examples=EXAMPLES, phases=[Phase.generate])
@given(data=st.data())
def test_random_configs_match_the_reference(target, data):
    target = replace(target, threads=data.draw(st.sampled_from([2, 1, 16, 64])))
    task = data.draw(integer_winograd_convs(target.lanes))
    config = random_config(task, target, "integer_winograd", data.draw(st.integers(0, 1000)))
    assert_matches_reference(task, config, target)


@on_each_target
@pytest.mark.parametrize(
    ("outputs", "channels", "short"), [(4, 448, False), (4, 512, True), (2, 512, False)]
)
def test_the_largest_sums_and_transforms_lose_nothing(target, outputs, channels, short):
    axes, largest = (Axis(6, 3, 1, 1, 1),) * 2, 64 if short else 128
    task = narrowed(Conv(1, axes, channels, 8), Formats("int8", x="uint8", short_weights=short))
    config = {**random_config(task, target, "integer_winograd", 0), "outputs": outputs}
    rng = np.random.default_rng(0)
    inputs = task.sample_inputs(rng)
    inputs["weight"][:] = rng.choice([-largest, largest - 1], (8, 1, 3, 3))
    inputs["weight"][0], inputs["weight"][1] = -largest, largest - 1
    inputs["scale"][:], inputs["weight_sums"] = 1, task.weight_sums(inputs["weight"])
    for zero, x in [(255, 0), (0, 255), *((7, rng.choice([0, 255], (6, 6, 1))) for _ in range(9))]:
        inputs["x"][:], inputs["x_zero"][:] = x, zero
        y = run_kernel(task, config, target, inputs)["y"]
        np.testing.assert_array_equal(y, task.reference(inputs)["y"].astype(np.float32))


@on_each_target
def test_a_map_of_any_size(target):
    batch, height, width = (Symbol(name, 0, 99, 20).size for name in "bhw")
    axes = Axis(height + 1, 3, 1, 1, 1), Axis(width + 1, 3, 1, 1, 1)
    task = narrowed(Conv(batch, axes, 32, 20), Formats("int8", "tensor"))
    config = random_config(task, target, "integer_winograd", 0)
    for sizes in [(0, 3, 3), (1, 0, 0), (2, 6, 16), (1, 1, 4), (3, 40, 0)]:
        assert_matches_reference(task, config, target, at=dict(zip("bhw", sizes, strict=True)))
