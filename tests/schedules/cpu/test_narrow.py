import os
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.kernel_harness import assert_matches_reference, host_targets, random_config, run_kernel
from tests.schedules.cpu import strategies
from tunecli.ops.codec import decode_task, encode_task
from tunecli.ops.conv import Axis, Conv
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.matmul import Matmul
from tunecli.ops.narrow import Formats, narrowed
from tunecli.schedules.registry import space_for
from tunecli.schedules.render import render_cpu
from tunecli.sizes import Symbol
from tunecli.targets.cpu.compile import compile_assembly
from tunecli.targets.cpu.dots import DOTS, GROUPS
from tunecli.targets.target import CpuTarget

EXAMPLES = int(os.environ.get("TUNECLI_TEST_EXAMPLES", "6"))
HOST = host_targets()[0]
STORED = {"bfloat16": "bfloat16", "int16": "uint16", "int8": "uint8"}


@st.composite
def narrow_tasks(draw, precision, short_weights=False):
    task = draw(strategies.matmuls() | strategies.convs())
    if isinstance(task, Conv):
        step = task.groups * GROUPS[precision] if task.groups > 1 else 1
        channels = -(-task.in_channels // step) * step
        task = replace(task, in_channels=channels, planar_input=task.planar_input and channels < 5)
        task = replace(
            task, out_channels=task.out_channels + task.groups * (channels == task.out_channels)
        )
    scalings = ["fixed", "tensor", "rows"][
        : 1 if precision == "bfloat16" else 2 + isinstance(task, Matmul)
    ]
    scaling = draw(st.sampled_from(scalings))
    levels = draw(st.sampled_from(["uint8", "uint16"][: 1 + (precision == "int16")]))
    inputs = ["float32", "bfloat16" if precision == "bfloat16" else levels]
    dtypes = st.sampled_from(["uint8", "float32", "bfloat16", "uint16"])
    y, residual = draw(dtypes), draw(dtypes) if task.epilogue.residual != "none" else "float32"
    x = draw(st.sampled_from(inputs[: 1 + (scaling == "fixed")]))
    plain = task.epilogue.residual == "before" and task.epilogue.activation in ("none", "relu")
    rounded = y == "uint8" and plain and draw(st.booleans())
    return narrowed(
        task, Formats(precision, scaling, levels, x, residual, y, rounded, short_weights)
    )


def runnable_dots():
    """Each row of the table with each target that this machine can run it on."""
    for dot in DOTS[1:]:
        for target in host_targets():
            if not dot.features or dot.features.get(target.lanes) in {*target.features, "ssse3"}:
                yield pytest.param(dot, target, id=f"{dot.precision}-{dot.name}-{target.lanes}")


@pytest.mark.parametrize(("dot", "target"), list(runnable_dots()))
@settings(max_examples=EXAMPLES, phases=[Phase.generate])
@given(data=st.data())
def test_random_configs_match_the_reference(dot, target, data):
    task = data.draw(narrow_tasks(dot.precision, dot.short_weights))
    config = random_config(task, target, "narrow", data.draw(st.integers(0, 1000)))
    assert decode_task(encode_task(task)) == task
    assert space_for(task, target).features(config).estimate_s > 0
    assert_matches_reference(task, {**config, "dot": dot.name}, target)


def default(task):
    return space_for(task, HOST).defaults[0]


@pytest.mark.parametrize("formats", [None, Formats("int8", "tensor"), Formats("bfloat16")])
@pytest.mark.parametrize("planar", [False, True])
def test_a_convolution_of_any_size(formats, planar):
    batch, height, width = (Symbol(name, 0, 99, 20).size for name in "bhw")
    axes = Axis(height + 1, 3, 2, 1, 1), Axis(width + 1, 3, 1, 1, 1)
    task = Conv(batch, axes, 3 if planar else 68, 70, 1, Epilogue(True, "before"), planar)
    task = narrowed(task, formats) if formats else task
    config = random_config(task, HOST, "narrow" if formats else "direct", 0)
    for sizes in [(0, 3, 3), (1, 0, 0), (2, 6, 16), (1, 1, 4), (3, 12, 0)]:
        assert_matches_reference(task, config, HOST, at=dict(zip("bhw", sizes, strict=True)))


@pytest.mark.parametrize("precision", [None, "int8", "int16"])
def test_a_matmul_of_any_size(precision):
    task = Matmul(Symbol("m", 0, 999, 128).size, 70, 150, Epilogue(True, "none", "gelu"))
    task = narrowed(task, Formats(precision, "rows")) if precision else task
    for rows in (*range(16), 31, 127, 129):
        assert_matches_reference(task, default(task), HOST, at={"m": rows})


@pytest.mark.parametrize("lost", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("precision", ["int8", "int16"])
def test_a_row_keeps_its_nan_and_its_size_to_itself(precision, lost):
    task = narrowed(Matmul(4, 40, 5), Formats(precision, "rows"))
    inputs = task.sample_inputs(np.random.default_rng(0))
    inputs["x_mean"][:] = 0
    inputs["x"][0, 17] = lost
    inputs["x"][1:] = np.outer([0, 1e-8, 1e8], inputs["x"][3])
    y = run_kernel(task, default(task), HOST, inputs)["y"]
    assert np.isnan(y[0]).all() and not y[1].any()
    np.testing.assert_allclose(y[2] * 1e16, y[3], rtol=1e-3)


def test_int16_sums_hold_a_row_that_is_parallel_to_its_column():
    task = narrowed(Matmul(1, 400, 1), Formats("int16", "rows"))
    inputs = task.sample_inputs(np.random.default_rng(0))
    inputs["x"][:], inputs["x_mean"][:], inputs["x_gain"][:], inputs["weight"][:] = 1, 0, 1, 3250
    assert_matches_reference(task, default(task), HOST, inputs)


@pytest.mark.parametrize(
    ("precision", "instruction"), [("int8", "vpdpbusd"), ("int16", "vpdpwssd")]
)
def test_avx_vnni_is_a_choice_but_never_the_default(precision, instruction):
    target = CpuTarget("x86_64-linux-gnu", "alderlake", ("avx", "avx2", "avxvnni", "fma"), 2)
    task = narrowed(Matmul(64, 64, 64), Formats(precision, "rows"))
    space = space_for(task, target)
    narrow = next(config for config in space.defaults if config["template"] == "narrow")
    config = {**narrow, "dot": "avx_vnni"}
    assert narrow["dot"] == "pmaddwd" and config in space
    assert instruction in compile_assembly(target, render_cpu(task, config, target).text)
    host = host_targets()[0]
    if "avxvnni" in host.features:
        assert_matches_reference(task, config, replace(target, triple=host.triple))


@pytest.mark.parametrize("target", host_targets(), ids=lambda one: f"{one.lanes}lanes")
@pytest.mark.parametrize("mixed", [2, 16])
def test_rows_that_are_mixed_before_they_are_rounded(mixed, target):
    task = narrowed(Matmul(5, 512, 9), Formats("int8", "rows", mixed=mixed))
    assert_matches_reference(task, space_for(task, target).defaults[0], target)
