"""Random configs of every CUDA template on awkward shapes, in the emulator and on a real GPU."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.cuda_harness import AMPERE, HOPPER, TURING, check_kernel, device_of
from tests.kernel_harness import random_config
from tests.schedules.cpu import strategies
from tunecli.ops.attention import Attention
from tunecli.ops.conv import Axis, Conv
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.matmul import BatchMatmul, Matmul
from tunecli.schedules.cuda import render
from tunecli.schedules.registry import space_for


def as_tokens(task):
    return replace(task, queries=min(task.queries, 3), keys=task.keys + 70)


PRODUCTS = {
    "matmul": strategies.matmuls(),
    "batch_matmul": strategies.batch_matmuls(),
    "conv": strategies.convs(),
}
ATTENTIONS = (
    strategies.attentions()
    .filter(lambda task: not task.storage)
    .map(lambda task: replace(task, **strategies.PLAIN_SOFTMAX))
)
CASES = {
    **{f"{kind}-float": ("cuda_gemm", tasks) for kind, tasks in PRODUCTS.items()},
    **{f"{kind}-tensor": ("cuda_tensor_gemm", tasks) for kind, tasks in PRODUCTS.items()},
    "depthwise": ("cuda_depthwise", strategies.depthwise_convs(lanes=2)),
    "attention": ("cuda_attention", ATTENTIONS),
    "attention-tensor": ("cuda_tensor_attention", ATTENTIONS),
    "attention-split": ("cuda_split_attention", ATTENTIONS.map(as_tokens)),
    "append": ("cuda_append", strategies.appends().map(lambda task: replace(task, packing=""))),
}
FUSED = Epilogue(True, "after", "relu")


def check_random(data, template, tasks, target, device=None):
    dtypes = ["float16"] if "tensor" in template else ["float32", "float32", "float16"]
    dtypes = ["float32"] if template == "cuda_attention" else dtypes
    task = replace(data.draw(tasks), dtype=data.draw(st.sampled_from(dtypes)))
    config = random_config(task, target, template, data.draw(st.integers(0, 1 << 30)))
    assume(config is not None)
    check_kernel(task, config, target, device=device)


@pytest.mark.parametrize(("template", "tasks"), CASES.values(), ids=CASES)
@settings(max_examples=10)
@given(data=st.data())
def test_random_configs_match_the_reference(template, tasks, data):
    # Before sm_80, copies go through registers.
    check_random(data, template, tasks, data.draw(st.sampled_from([HOPPER, TURING])))


@pytest.fixture(scope="module")
def gpu():
    return device_of(True, None)


@pytest.mark.gpu
@pytest.mark.parametrize(("template", "tasks"), CASES.values(), ids=CASES)
@settings(max_examples=20)
@given(data=st.data())
def test_random_configs_match_the_reference_on_a_gpu(gpu, template, tasks, data):
    check_random(data, template, tasks, *gpu)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_large_defaults_match_the_reference_on_a_gpu(gpu, dtype):
    target, device = gpu
    window = (Axis(56, 3, 1, 1, 1),) * 2
    for task in (Matmul(2048, 1024, 2048, FUSED, dtype), Conv(8, window, 64, 64, dtype=dtype)):
        for config in space_for(task, target).defaults:
            check_kernel(task, config, target, device=device)


@pytest.mark.parametrize(
    "sizes", [(1, 4, 17), (4, 17, 127), (17, 127, 1000), (127, 1000, 1), (1000, 1, 4)], ids=str
)
def test_tensor_cores_take_any_size(sizes):
    task = Matmul(*sizes, FUSED, "float16")
    check_kernel(task, random_config(task, AMPERE, "cuda_tensor_gemm", seed=sizes[0]), AMPERE)


@pytest.mark.parametrize("target", [TURING, HOPPER], ids=["sm_75", "sm_90"])
@pytest.mark.parametrize("template", ["cuda_gemm", "cuda_tensor_gemm"])
def test_whole_vectors_through_every_stage_and_split(target, template):
    task = Conv(1, (Axis(9, 3, 1, 1, 1), Axis(8, 3, 1, 1, 1)), 48, 40, 1, FUSED, dtype="float16")
    space = space_for(task, target)
    stages = space.families[template].knobs["stages"][-1]
    chosen = {"warps": "2x2", "warp_rows": 32, "depth": 16, "stages": stages, "split": 4}
    assert check_kernel(task, {**space.families[template][0], **chosen}, target)


def test_a_partial_last_band_of_tiles_is_covered():
    task = Matmul(8 * 11 - 3, 8, 40)
    assert check_kernel(task, space_for(task, HOPPER).families["cuda_gemm"][0], HOPPER)


@pytest.mark.parametrize("target", [TURING, HOPPER], ids=["sm_75", "sm_90"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_attention_deeper_than_a_tile(target, dtype):
    task = Attention(1, 1, 5, 40, 136, 136, 0.1, *[(0, 0, 136)] * 3, dtype=dtype)
    config = {**space_for(task, target)[0], "warps": 2}
    assert check_kernel(task, config, target)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("zeros", [False, True])
def test_wholly_masked_rows(zeros, dtype):
    strides = (0, 0, 8)
    task = Attention(1, 1, 4, 40, 8, 8, 0.5, *[strides] * 3, (0, 0, 40, 1), zero_masked_rows=zeros)
    task = replace(task, dtype=dtype)
    inputs = task.sample_inputs(np.random.default_rng(0))
    mask = inputs["mask"].reshape(4, 40)
    mask[0], mask[1, :35], mask[2] = -np.inf, -np.inf, np.finfo(dtype).min
    space = space_for(task, HOPPER)
    split = {**space.families["cuda_split_attention"][0], "split": 4}
    assert all(check_kernel(task, config, HOPPER, inputs) for config in (space[1], split))


def test_operands_of_billions_of_elements_are_indexed_in_64_bits(monkeypatch):
    huge = BatchMatmul.dense((5,), 32768, 16, 32768)
    text = render.render_cuda(huge, space_for(huge, HOPPER).defaults[0], HOPPER).text
    assert "mul i32" not in text

    monkeypatch.setattr("tunecli.ir.gpu.kernel.MOST_FOR_32_BITS", 0)
    window = (Axis(6, 3, 1, 1, 1),) * 2
    attention = Attention(1, 1, 5, 20, 8, 8, 0.5, *[(0, 0, 8)] * 3, causal=True)
    for task in (Conv(1, window, 8, 8, dtype="float16"), Conv(1, window, 4, 4, 4), attention):
        for config in space_for(task, HOPPER).defaults:
            assert check_kernel(task, config, HOPPER)
