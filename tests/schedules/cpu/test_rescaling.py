"""Kernels with calibrated scales, on data that those scales suit and on data that they do not."""

import os
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.kernel_harness import assert_matches_reference, host_targets, random_config, run_kernel
from tests.schedules.cpu import strategies
from tests.schedules.cpu.test_narrow import narrow_tasks
from tunecli.ops.conv import Axis, Conv
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.narrow import Formats, narrowed
from tunecli.ops.quantisation import TOPS
from tunecli.ops.rescaling import steps_of
from tunecli.schedules.registry import space_for

EXAMPLES = int(os.environ.get("TUNECLI_TEST_EXAMPLES", "3"))
HOST = host_targets()[0]
TASKS = {
    "narrow": lambda _: st.sampled_from(["int8", "int16", "bfloat16"]).flatmap(narrow_tasks),
    "chained": lambda _: narrow_tasks("int8"),
    "integer_winograd": strategies.integer_winograd_convs,
    "depthwise": strategies.narrow_depthwise_convs,
    "interleaved_depthwise": lambda _: strategies.integer_depthwise_convs(),
    "amx": lambda _: narrow_tasks("int8"),
}


def rescaled(task):
    formats = task.formats
    stored = {"int8": "uint8", "int16": "uint16"}.get(task.precision)
    calibrated = isinstance(task, Conv) and (formats.scaling, formats.levels) == ("fixed", stored)
    roles = [role for role in ("residual", "y") if getattr(formats, role) in TOPS]
    roles += ["x"] if calibrated else []
    return replace(task, formats=replace(formats, rescaled=tuple(sorted(roles)), rounded_sum=False))


def floats_with_a_guard(task):
    """A model's own fixed scale has no level for NaN, and a NaN scale reaches every output."""
    formats = task.formats
    unguarded = formats.integer and formats.scaling != "rows" and "x" not in formats.rescaled
    names = {"residual"} if unguarded else {"x", "residual"}
    return [one.name for one in task.inputs if one.name in names and "float" in one.dtype]


def unusual_inputs(task, rng):
    for gains in [(4, 4), (1 / 40, 1 / 40), (1, 1e9)]:
        inputs = task.sample_inputs(rng)
        for name, gain in zip(("x_gain", "y_gain"), gains, strict=True):
            if name in inputs:
                inputs[name] *= np.float32(gain)
        for role in task.ranges_read:
            inputs[f"{role}_range"][0] = 1.5
        yield inputs
    for role in task.formats.rescaled:
        inputs = task.sample_inputs(rng)
        if role in task.ranges_read:
            top = TOPS[inputs[role].dtype.name]
            inputs[role], inputs[f"{role}_range"][2] = np.minimum(inputs[role], top - 1), 1
            inputs[role].flat[rng.integers(inputs[role].size)] = top
        else:
            for name in floats_with_a_guard(task):
                inputs[name].flat[rng.integers(inputs[name].size)] = np.nan
        yield inputs


def decoded(task, outputs):
    if "y_range" in outputs:
        return steps_of(outputs["y"], outputs["y_range"], task.formats.y)
    return outputs["y"].astype(np.float64)


@pytest.mark.parametrize("template", TASKS)
@settings(max_examples=EXAMPLES, phases=[Phase.generate])
@given(data=st.data())
def test_random_configs_follow_their_data(template, data):
    target = HOST if template == "amx" else data.draw(st.sampled_from(host_targets()))
    target = replace(target, threads=data.draw(st.sampled_from([3, 1, 16])))
    task = rescaled(data.draw(TASKS[template](target.lanes)))
    if not (config := random_config(task, target, template, data.draw(st.integers(0, 1000)))):
        return
    assert_matches_reference(task, config, target)
    for inputs in unusual_inputs(task, np.random.default_rng(0)):
        outputs = run_kernel(task, config, target, inputs)
        with np.errstate(invalid="ignore"):
            expected = decoded(task, task.reference(inputs))
        step = outputs["y_range"][0] if "y_range" in outputs else 0
        tolerance = 1.5 * step + 0.01 * np.abs(np.nan_to_num(expected)).max()
        np.testing.assert_allclose(decoded(task, outputs), expected, 0, tolerance)


@pytest.mark.parametrize(("overshoot", "kept"), [(1.05, True), (3, False)])
def test_a_rare_small_overshoot_is_not_worth_a_second_run(overshoot, kept):
    conv = Conv(1, (Axis(40), Axis(40)), 16, 64, epilogue=Epilogue(activation="relu"))
    task = narrowed(conv, Formats("int8", x="uint8", y="uint8", rescaled=("x", "y")))
    inputs = task.sample_inputs(np.random.default_rng(0))
    inputs["y_gain"] *= np.float32(255 * overshoot / task.reference(inputs)["y"].max())
    outputs = run_kernel(task, space_for(task, HOST).defaults[0], HOST, inputs)
    assert (outputs["y_range"][0] == 1) == kept == (task.reference(inputs)["y_range"][0] == 1)
    assert outputs["y"].max() == (255 if kept else 253)
