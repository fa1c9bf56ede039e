"""int8 sums that pass through int16, on inputs at and beyond what that can hold."""

import os
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.kernel_harness import assert_matches_reference, host_targets, random_config, run_kernel
from tests.schedules.cpu.test_narrow import narrow_tasks
from tunecli.ops.conv import Axis, Conv
from tunecli.ops.matmul import Matmul
from tunecli.ops.narrow import Formats, narrowed
from tunecli.sizes import Symbol
from tunecli.targets.products import wants_short_weights

EXAMPLES = int(os.environ.get("TUNECLI_TEST_EXAMPLES", "4"))
WITHOUT_VNNI = [
    replace(target, features=tuple(name for name in target.features if "vnni" not in name))
    for target in host_targets()
]
on_each_target = pytest.mark.parametrize(
    "target", list(filter(wants_short_weights, WITHOUT_VNNI)), ids=lambda one: f"{one.lanes}lanes"
)


def assert_exact(task, target, x, zero, weight):
    inputs = task.sample_inputs(np.random.default_rng(0))
    inputs["x"][:], inputs["x_zero"][:], inputs["weight"][:] = x, zero, weight
    inputs["scale"][:], inputs["weight_sums"] = 1, task.weight_sums(inputs["weight"])
    y = run_kernel(task, random_config(task, target, "chained", 0), target, inputs)["y"]
    np.testing.assert_array_equal(y, task.reference(inputs)["y"])


@on_each_target
@settings(max_examples=EXAMPLES, phases=[Phase.generate])
@given(data=st.data())
def test_random_configs_match_the_reference(target, data):
    target = replace(target, threads=data.draw(st.sampled_from([2, 1, 16, 64])))
    task = data.draw(st.booleans().flatmap(lambda short: narrow_tasks("int8", short)))
    if config := random_config(task, target, "chained", data.draw(st.integers(0, 1000))):
        assert_matches_reference(task, config, target)


@on_each_target
def test_inputs_parallel_to_their_weights_are_exact_on_both_sides_of_the_bound(target):
    task = narrowed(Matmul(3, 76, 2), Formats("int8", x="uint8"))
    for zero in (0, 128, 255):
        for weight in (8, 17, 64, 65, -128):
            steps = (bound // (16 * abs(weight)) for bound in (2**15, 40_000, 48_000, 2**16))
            for step in {step + more for step in steps for more in (-1, 0, 1)}:
                for x in (zero - step, zero + step):
                    assert_exact(task, target, np.clip(x, 0, 255), zero, [weight, -abs(weight)])


@on_each_target
def test_a_chain_that_might_wrap_around_is_kept_only_if_it_did_not(target):
    task, rng = narrowed(Matmul(3, 76, 2), Formats("int8", x="uint8")), np.random.default_rng(0)
    for zero in (0, 128):
        for agreeing in np.linspace(0, 1, 30):
            weight = np.where(rng.random((76, 1)) < agreeing, 50, -50)
            assert_exact(task, target, zero + 52, zero, weight)


@on_each_target
def test_one_large_pair_never_saturates(target):
    task = narrowed(Matmul(3, 76, 2), Formats("int8", x="uint8"))
    for place in (0, 30, 74):
        weight = np.zeros((76, 2))
        weight[place : place + 2] = 127, -128
        for zero, pair in [(0, 128), (0, 130), (0, 255), (120, 128), (120, 130), (200, 200)]:
            x = np.full((3, 76), zero)
            x[2, place : place + 2] = pair
            assert_exact(task, target, x, zero, weight)


@on_each_target
def test_a_convolution_whose_chains_are_of_both_kinds(target):
    axes = Axis(9, 3, 2, 1, 1), Axis(8, 3, 1, 1, 1)
    task, rng = (
        narrowed(Conv(2, axes, 88, 38, 2), Formats("int8", x="uint8")),
        np.random.default_rng(0),
    )
    x = np.where(rng.random(task.inputs[0].shape) < 0.003, 255, 20)
    assert_exact(task, target, x, 9, rng.choice([127, 120, -3], task.inputs[1].shape))


@on_each_target
@pytest.mark.parametrize(
    ("channels", "axes"),
    [
        (3, (Axis(20, 7, 2, 3, 3), Axis(23, 7, 2, 3, 3))),
        (2, (Axis(9, 3, 1, 1, 0), Axis(9, 2, 1, 0, 2, 3))),
        (1, (Axis(90, 10, 5),)),
    ],
)
def test_windows_of_a_few_channels_are_gathered(target, channels, axes):
    task = narrowed(Conv(2, axes, channels, 20), Formats("int8", x="uint8"))
    rng = np.random.default_rng(0)
    x, weight = (rng.integers(-99, 99, operand.shape) for operand in task.inputs[:2])
    assert_exact(task, target, x + 100, 90, weight)


@on_each_target
def test_a_matmul_of_any_size(target):
    task = narrowed(Matmul(Symbol("m", 0, 999, 128).size, 70, 50), Formats("int8", "rows"))
    config = random_config(task, target, "chained", 1)
    for rows in (*range(12), 127, 999):
        assert_matches_reference(task, config, target, at={"m": rows})
