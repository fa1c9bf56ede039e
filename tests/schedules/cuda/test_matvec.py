"""Streamed matmuls, alone and fused, in the emulator and on a real GPU."""

from dataclasses import replace

import numpy as np
import pytest

from tests.cuda_harness import AMPERE, HOPPER, TURING, check_kernel, device_of, each_device
from tests.graph.lowering.running import model, program_of
from tests.kernel_harness import random_config
from tunecli.ops.blockwise import BlockwiseMatmul, RotatedGather, RotatedMatmul
from tunecli.ops.codec import decode_task, encode_task
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.fused_matmul import FUSED_CLASSES
from tunecli.ops.matmul import Matmul
from tunecli.ops.narrow import Formats, narrowed
from tunecli.schedules.cuda.render import render_cuda
from tunecli.schedules.registry import space_for
from tunecli.schedules.render import packers_for
from tunecli.sizes import Symbol

ROWS = Symbol("rows", 0, 4096, 24).size
BIASED, GATE = Epilogue(True, "before", "relu"), Epilogue(False, "times", "silu")
TASKS = {
    "float32": (Matmul(ROWS, 70, 21, BIASED), AMPERE),
    "float16": (Matmul(ROWS, 200, 40, BIASED, "float16"), TURING),
    "lowered": (narrowed(Matmul(ROWS, 131, 36), Formats("bfloat16", y="bfloat16")), HOPPER),
    "blocks": (BlockwiseMatmul(ROWS, 150, 37, 4, 32, "uint8", epilogue=BIASED), AMPERE),
    "short blocks": (BlockwiseMatmul(ROWS, 80, 18, 8, 16, "float32", True), AMPERE),
    "half blocks": (BlockwiseMatmul(ROWS, 130, 24, 4, 128, dtype="float16"), HOPPER),
    "rounded": (BlockwiseMatmul(ROWS, 160, 33, 4, 32, "uint8", True), TURING),
    "long rounded": (BlockwiseMatmul(ROWS, 300, 16, 8, 256, "float32", True), AMPERE),
    **{
        f"rotated {bits}": (RotatedMatmul(ROWS, 192 + 7 * (bits - 4), 37, bits), target)
        for bits, target in ((4, HOPPER), (5, TURING), (6, AMPERE), (8, AMPERE))
    },
}


def rows(*counts):
    return [{"rows": count} for count in counts]


def fused(product, norm="RMSNormalization"):
    kind = "float16" if product.dtype == "float16" else "float"
    given = f"{kind}[rows, {product.k}] x, {kind}[{product.k}] gain"
    (step,) = program_of(model(given, f"y = {norm}(x, gain)"), HOPPER).kernels()
    (symbol,) = step.task.symbols
    products = product, replace(product, epilogue=GATE)
    generic = step.task.at({symbol.name: ROWS})
    return FUSED_CLASSES[type(product)](products, generic, product.dtype)


@each_device
@pytest.mark.parametrize("case", TASKS)
def test_one_kernel_is_right_at_any_number_of_rows(case, real):
    task, emulated = TASKS[case]
    target, device = device_of(real, emulated)
    config = random_config(task, target, "cuda_matvec", seed=len(case))
    assert check_kernel(task, config, target, device=device, at=rows(0, 1, 3, 19))


@each_device
@pytest.mark.parametrize(
    ("case", "template", "norm"),
    [
        ("float16", "cuda_fused_gemm", "LayerNormalization"),
        ("lowered", "cuda_fused_gemm", "RMSNormalization"),
        ("blocks", "cuda_matvec", "LayerNormalization"),
        ("rotated 4", "cuda_matvec", "RMSNormalization"),
    ],
)
def test_a_norm_and_a_gate_take_one_launch_for_a_token(case, template, norm, real):
    product, emulated = TASKS[case]
    if case == "lowered":
        product = replace(product, formats=Formats("bfloat16"))
    task, (target, device) = fused(product, norm), device_of(real, emulated)
    config = random_config(task, target, template, seed=1)
    assert decode_task(encode_task(task)) == task
    assert len(render_cuda(task, config, target).launches.at({"rows": 1}).grids) == 1
    assert check_kernel(task, config, target, device=device, at=rows(2, 11))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_one_row_is_never_padded_to_a_tile(dtype):
    one, any_number = (Matmul(m, 2048, 2048, dtype=dtype) for m in (1, ROWS * 8))
    assert space_for(one, HOPPER).defaults[0]["template"] == "cuda_matvec"
    space = space_for(any_number, HOPPER)
    assert "gemm" in space.defaults[0]["template"]
    packings = [packers_for(any_number, config, HOPPER) for config in space.defaults]
    assert all(packing == packings[0] for packing in packings)


@pytest.mark.parametrize("case", ["float16", "blocks", "rotated 4"])
def test_a_nan_reaches_its_own_row_alone(case):
    task, target = TASKS[case]
    task = task.at({"rows": 3})
    inputs = task.sample_inputs(np.random.default_rng(0))
    inputs["x"][1, 77] = np.nan
    config = {**space_for(task, target).families["cuda_matvec"][0], "rows": 4}
    assert check_kernel(task, config, target, inputs)


@each_device
@pytest.mark.parametrize(("bits", "ids"), [(4, "int64"), (5, "int32"), (8, "int64")])
def test_a_gather_reads_the_matmuls_own_packing(bits, ids, real):
    task, (target, device) = RotatedGather(ROWS, 120 + bits, 37, bits, ids), device_of(real, AMPERE)
    ours, theirs = (space_for(own, target).defaults[0] for own in (task, task.matmul))
    assert packers_for(task, ours, target) == packers_for(task.matmul, theirs, target)
    assert check_kernel(task, ours, target, device=device, at=rows(60))
