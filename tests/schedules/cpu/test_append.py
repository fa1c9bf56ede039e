from dataclasses import replace

import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.kernel_harness import assert_matches_reference, host_targets, run_kernel
from tests.schedules.cpu import strategies
from tunecli.ops.cache import Append, Part
from tunecli.ops.codec import decode_task, encode_task

CONFIG = {"template": "append", "version": 1}
PART = Part(1, 12, (0, 0, 12), (0, 0, 12))


@settings(max_examples=6, phases=[Phase.generate])
@given(data=st.data())
def test_one_kernel_is_right_at_every_size(data):
    task = data.draw(strategies.appends(opened=True))
    target = data.draw(st.sampled_from(host_targets()))
    assert decode_task(encode_task(task)) == task
    least = {symbol.name: symbol.least for symbol in task.symbols}
    for at in [least, *(data.draw(strategies.calls(task)) for _ in range(3))]:
        assert_matches_reference(task, CONFIG, target, at=at)


def test_float16_is_rotated_in_float32_and_rounded_once():
    parts = replace(PART, rotated=True), PART
    task = Append(1, 3, 2, 5, parts, rotary_strides=(0, 12), dtype="float16")
    for target in host_targets():
        assert_matches_reference(task, CONFIG, target, tolerance=5e-4)


def test_a_packed_row_keeps_any_magnitude_and_a_nan():
    task = Append(1, 0, 4, 4, (PART,), packing="int16")
    inputs = task.sample_inputs(np.random.default_rng(0))
    rows = inputs["new0"].reshape(4, 12)
    rows *= np.float32([[1e30], [1e-20], [0], [1]])
    rows[3, 5] = np.nan
    outputs = run_kernel(task, CONFIG, host_targets()[0], inputs)
    restored = (outputs["packed0"] * outputs["scales0"][..., None]).reshape(4, 12)
    assert (np.abs(restored - rows).max(1)[:3] <= 2e-5 * np.abs(rows).max(1)[:3]).all()
    assert np.isnan(restored[3, 5])
