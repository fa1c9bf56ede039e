"""One wild pixel changes only the outputs whose windows hold it, whatever the config."""

import os
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.kernel_harness import host_targets, packed_inputs, random_config, run_kernel
from tests.schedules.cpu import strategies
from tunecli.ops.conv import Axis, Conv
from tunecli.ops.epilogue import Epilogue
from tunecli.schedules.cpu.winograd.plan import Plan

EXAMPLES = int(os.environ.get("TUNECLI_TEST_EXAMPLES", "4"))
WILD = [-1e9, -9999.0, -3e38, np.nan, np.inf]


@pytest.mark.parametrize(
    ("template", "long"), [("winograd", False), ("winograd", True), ("compact_winograd", False)]
)
@settings(max_examples=EXAMPLES, phases=[Phase.generate])
@given(data=st.data())
def test_every_output_is_right_for_its_own_window(template, long, data):
    target = data.draw(st.sampled_from(host_targets()))
    task = data.draw(strategies.winograd_convs(data.draw(st.booleans()), long))
    task = replace(task, epilogue=Epilogue(bias=task.epilogue.bias))
    config = random_config(task, target, template, data.draw(st.integers(0, 1000)))
    at, fixed = {symbol.name: symbol.typical for symbol in task.symbols}, task.typical
    rng = np.random.default_rng(0)
    for wild in (*WILD, "zeros"):
        inputs = fixed.sample_inputs(rng)
        if wild == "zeros":
            inputs["x"] *= rng.random((*inputs["x"].shape[:-1], 1)) < 0.1
        else:
            inputs["x"][tuple(rng.integers(inputs["x"].shape))] = wild
        with np.errstate(invalid="ignore"):
            expected = fixed.reference(inputs)["y"]
            sizes = {name: np.abs(array) for name, array in inputs.items()}
            sizes["weight"][:] = sizes["weight"].mean()
            size = fixed.reference(sizes)["y"]
        y, finite = run_kernel(task, config, target, inputs, at)["y"], np.isfinite(expected)
        np.testing.assert_array_equal(y[~finite], expected[~finite])
        assert (np.abs(y[finite] - expected[finite]) <= 1e-4 * size[finite]).all(), (wild, config)


@pytest.mark.parametrize(
    "axes",
    [
        (Axis(13, 3, 1, 1, 1), Axis(14, 3, 1, 1, 1)),
        (Axis(9, 3, 1, 2, 2, 2), Axis(11, 3, 1, 3, 3, 3)),
        (Axis(41, 11, 1, 5, 5),),
    ],
)
def test_ordinary_inputs_never_take_the_direct_path(axes, monkeypatch):
    task, target = Conv(2, axes, 16, 16), host_targets()[0]
    config = {**random_config(task, target, "winograd", 0), "outputs": 4}
    inputs = task.sample_inputs(np.random.default_rng(0))
    packed = packed_inputs(task, config, target, inputs)
    packed["weight"][Plan(task, config, target).taps_offset :] = np.nan
    monkeypatch.setattr("tests.kernel_harness.packed_inputs", lambda *_: packed)
    assert np.isfinite(run_kernel(task, config, target, inputs)["y"]).all()
