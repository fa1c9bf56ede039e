"""Products in tf32, float16, bfloat16 and int8, in the emulator and on a real GPU."""

import os
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.cuda_harness import HOPPER, TURING, check_kernel, device_of, each_device
from tests.kernel_harness import random_config
from tests.schedules.cpu import strategies
from tunecli.ops.conv import Axis, Conv
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.matmul import Matmul
from tunecli.ops.narrow import Formats, narrowed
from tunecli.schedules.cuda.render import render_cuda
from tunecli.schedules.registry import has_template, space_for
from tunecli.sizes import Symbol

EXAMPLES = int(os.environ.get("TUNECLI_TEST_EXAMPLES", "4"))
TEMPLATE = "cuda_narrow_gemm"
STORED = {"tf32": "float32", "float16": "float16", "bfloat16": "bfloat16", "int8": "uint8"}


@st.composite
def narrow_tasks(draw, precision):
    task = draw(strategies.matmuls() | strategies.convs().filter(lambda one: not one.depthwise))
    scalings = ["fixed", "tensor", *["rows"] * isinstance(task, Matmul)]
    scaling = draw(st.sampled_from(scalings)) if precision == "int8" else "fixed"
    dtypes = st.sampled_from(["float32", "uint8", "bfloat16", "float16"])
    y, residual = draw(dtypes), draw(dtypes) if task.epilogue.residual != "none" else "float32"
    x = draw(st.sampled_from(["float32", STORED[precision]])) if scaling == "fixed" else "float32"
    plain = task.epilogue.residual == "before" and task.epilogue.activation in ("none", "relu")
    rounded = y == "uint8" and plain and draw(st.booleans())
    return narrowed(task, Formats(precision, scaling, "uint8", x, residual, y, rounded))


@each_device
@pytest.mark.parametrize(
    ("precision", "target"),
    [*((one, HOPPER) for one in STORED), ("float16", TURING), ("int8", TURING)],
    ids=lambda one: getattr(one, "capability", one),
)
@settings(max_examples=EXAMPLES, phases=[Phase.generate])
@given(data=st.data())
def test_random_configs_match_the_reference(real, precision, target, data):
    task, (target, device) = data.draw(narrow_tasks(precision)), device_of(real, target)
    if not has_template(task, target):
        pytest.skip(f"this GPU has no {precision}")
    config = random_config(task, target, TEMPLATE, data.draw(st.integers(0, 1000)))
    assert space_for(task, target).features(config).estimate_s > 0
    check_kernel(task, config, target, device=device)


B, H = (Symbol(name, 0, 99, 9).size for name in "bh")
CONV = Conv(B, (Axis(H + 1, 3, 2, 1, 1), Axis(5, 3, 1, 1, 1)), 32, 12, 2, Epilogue(True, "before"))
OPEN = {
    "calibrated": narrowed(CONV, Formats("int8", rescaled=("x",))),
    "rows": narrowed(Matmul(B * H, 134, 9, Epilogue(True)), Formats("int8", "rows")),
    "tensor": narrowed(CONV, Formats("int8", "tensor")),
    "bytes": narrowed(CONV, Formats("int8", x="uint8", y="uint8", rounded_sum=True)),
    "planar": narrowed(replace(CONV, in_channels=3, groups=1, planar_input=True), Formats("tf32")),
}


@each_device
@pytest.mark.parametrize("case", OPEN)
def test_one_kernel_serves_every_size(case, real):
    target, device = device_of(real, HOPPER)
    if not has_template(OPEN[case], target):
        pytest.skip("this GPU has no tf32")
    family = space_for(OPEN[case], target).families[TEMPLATE]
    config = {**family[0], "split": family.knobs["split"][-1]}
    sizes = [{"b": 0, "h": 3}, {"b": 1, "h": 0}, {"b": 3, "h": 11}]
    check_kernel(OPEN[case], config, target, device=device, at=sizes)


@pytest.mark.parametrize("formats", [Formats("tf32"), Formats("int8", "rows")], ids=str)
def test_a_row_keeps_its_nan_to_itself(formats):
    task = narrowed(Matmul(4, 200, 5), formats)
    inputs = task.sample_inputs(np.random.default_rng(0))
    # The NaN that a GPU makes, which rounding its bits up would turn into a zero.
    inputs["x"].view(np.uint32)[1, 77] = 0x7FFFFFFF
    assert np.isnan(task.reference(inputs)["y"]).any(axis=1).tolist() == [False, True, False, False]
    assert check_kernel(task, space_for(task, HOPPER)[0], HOPPER, inputs)


@pytest.mark.parametrize("precision", STORED)
def test_an_input_in_the_product_s_own_format_is_not_converted(precision):
    task = narrowed(Matmul(64, 64, 64), Formats(precision, x=STORED[precision]))
    assert len(render_cuda(task, space_for(task, HOPPER)[0], HOPPER).launches.grids) == 1


def test_turing_is_offered_only_the_formats_that_it_has():
    tasks = {one: narrowed(Matmul(8, 8, 8), Formats(one)) for one in (*STORED, "int16")}
    assert [one for one in tasks if has_template(tasks[one], TURING)] == ["float16", "int8"]


@each_device
@pytest.mark.parametrize(
    ("precision", "wide"), [("float16", CONV), ("bfloat16", Matmul(B * H, 76, 9))]
)
def test_a_product_that_rounds_its_own_input_takes_one_launch(real, precision, wide):
    task, (target, device) = narrowed(wide, Formats(precision)), device_of(real, HOPPER)
    space = space_for(task, target)
    first_version = {**space.families[TEMPLATE][0], "version": 1}
    del first_version["rounds"]
    config = {**space.current(first_version), "rounds": True, "stages": 3}
    sizes = {"b": 2, "h": 9}
    assert len(render_cuda(task, config, target).launches.at(sizes).grids) == 1
    assert check_kernel(task, config, target, device=device, at=[sizes])
