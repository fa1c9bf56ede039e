import os
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.kernel_harness import assert_matches_reference, host_targets, random_config, run_kernel
from tests.schedules.cpu import strategies
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.matmul import Matmul
from tunecli.schedules.registry import space_for
from tunecli.targets.cpu.packs import has_packs

# Raise it for a long search after changing a template.
EXAMPLES = int(os.environ.get("TUNECLI_TEST_EXAMPLES", "10"))
OPEN_CASES = {
    "winograd": ("winograd", lambda lanes, opened: strategies.winograd_convs(opened)),
    "long_winograd": ("winograd", lambda _, opened: strategies.winograd_convs(opened, long=True)),
    "compact_winograd": (
        "compact_winograd",
        lambda lanes, opened: strategies.winograd_convs(opened),
    ),
    "depthwise": ("depthwise", strategies.depthwise_convs),
    "narrow_depthwise": ("depthwise", strategies.narrow_depthwise_convs),
    "interleaved": (
        "interleaved_depthwise",
        lambda _, opened: strategies.integer_depthwise_convs(opened),
    ),
    "separable": ("separable", lambda lanes, opened: strategies.separables(opened)),
    "batch_matmul": ("batch_matmul", lambda lanes, opened: strategies.batch_matmuls(opened)),
    "attention": ("attention", lambda lanes, opened: strategies.attentions(opened)),
    "narrow_attention": ("attention", lambda lanes, opened: strategies.narrow_attentions(opened)),
    "decoding": (
        "decoding_attention",
        lambda lanes, opened: strategies.attentions(opened, few=True),
    ),
}
CASES = {
    "matmul": ("direct", lambda lanes, opened: strategies.matmuls()),
    "conv": ("direct", lambda lanes, opened: strategies.convs()),
    **OPEN_CASES,
}


def targets_of(case):
    return [one for one in host_targets() if case != "interleaved" or has_packs(one)]


on_every_width = pytest.mark.parametrize(
    ("case", "target"),
    [
        pytest.param(case, one, id=f"{case}-{one.lanes}lanes")
        for case in CASES
        for one in targets_of(case)
    ],
)


@on_every_width
@settings(max_examples=EXAMPLES, phases=[Phase.generate])
@given(data=st.data())
def test_random_configs_match_the_reference(case, target, data):
    template, tasks = CASES[case]
    task = data.draw(tasks(target.lanes, False))
    target = replace(target, threads=data.draw(st.sampled_from([2, 1, 3, 16, 64])))
    config = random_config(task, target, template, data.draw(st.integers(0, 1000)))
    assert space_for(task, target).features(config).estimate_s > 0
    assert_matches_reference(task, config, target)


@pytest.mark.parametrize("case", [case for case in OPEN_CASES if targets_of(case)])
@settings(max_examples=EXAMPLES, phases=[Phase.generate])
@given(data=st.data())
def test_one_kernel_is_right_at_every_size(case, data):
    template, tasks = CASES[case]
    target = data.draw(st.sampled_from(targets_of(case)))
    target = replace(target, threads=data.draw(st.sampled_from([2, 16, 64])))
    task = data.draw(tasks(target.lanes, True))
    config = random_config(task, target, template, data.draw(st.integers(0, 1000)))
    ends = [{one.name: getattr(one, end) for one in task.symbols} for end in ("least", "typical")]
    for at in ends + [data.draw(strategies.calls(task)) for _ in range(4)]:
        assert_matches_reference(task, config, target, at=at)


@pytest.mark.parametrize("opened", [False, True])
@settings(max_examples=EXAMPLES, phases=[Phase.generate])
@given(data=st.data())
def test_a_deep_product_is_summed_in_blocks(opened, data):
    target = data.draw(st.sampled_from(host_targets()))
    task = data.draw(strategies.batch_matmuls(opened))
    with mock.patch("tunecli.schedules.cpu.gemm.batched._PANEL_BYTES", 4 * 8 * target.lanes):
        config = random_config(task, target, "batch_matmul", data.draw(st.integers(0, 1000)))
        for _ in range(4):
            assert_matches_reference(task, config, target, at=data.draw(strategies.calls(task)))


@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize("target", host_targets(), ids=lambda one: f"{one.lanes}lanes")
@settings(max_examples=8)
@given(data=st.data())
def test_a_product_of_bytes_is_exact(opened, target, data):
    task, rng = data.draw(strategies.byte_matmuls(opened)), np.random.default_rng(0)
    panel_bytes = data.draw(st.sampled_from([4 * 8 * target.lanes, 1 << 19]))
    with mock.patch("tunecli.schedules.cpu.gemm.batched._PANEL_BYTES", panel_bytes):
        config = random_config(task, target, "batch_matmul", data.draw(st.integers(0, 1000)))
        for _ in range(4):
            at = data.draw(strategies.calls(task))
            operands = task.at(at).inputs
            inputs = {
                one.name: rng.integers(256, size=one.shape).astype(one.dtype) for one in operands
            }
            assert_matches_reference(task, config, target, inputs, tolerance=0, at=at)


@on_every_width
@settings(max_examples=4)
@given(data=st.data())
def test_every_task_has_a_default_inside_its_space(case, target, data):
    space = space_for(data.draw(CASES[case][1](target.lanes, False)), target)
    assert len(space.defaults) == len(space.families)
    assert all(space.current(config) == config for config in space.defaults)


@pytest.mark.parametrize("activation", strategies.ACTIVATIONS)
def test_an_epilogue_keeps_nan(activation):
    task = Matmul(2, 3, 5, Epilogue(True, "none", activation, strategies.ACTIVATIONS[activation]))
    target, inputs = host_targets()[0], task.sample_inputs(np.random.default_rng(0))
    inputs["x"][0, 0] = np.nan
    y = run_kernel(task, space_for(task, target).defaults[0], target, inputs)["y"]
    assert np.isnan(y[0]).all() and np.isfinite(y[1]).all()
