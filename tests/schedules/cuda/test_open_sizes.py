"""One kernel of an open task is right at every size, in the emulator and on a real GPU."""

from dataclasses import replace

import pytest

from tests.cuda_harness import HOPPER, TURING, check_kernel, device_of, each_device
from tests.kernel_harness import random_config
from tunecli.ops.attention import Attention
from tunecli.ops.conv import Axis, Conv
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.matmul import BatchMatmul, Matmul
from tunecli.schedules.cuda.render import render_cuda
from tunecli.schedules.registry import space_for
from tunecli.sizes import Symbol

B, M, N = (Symbol(name, typical=size).size for name, size in (("b", 2), ("m", 40), ("n", 130)))
SIZES = [{"b": b, "m": m, "n": n} for b, m, n in [(1, 1, 1), (0, 3, 2), (2, 0, 5), (3, 37, 18)]]
FUSED = Epilogue(True, "after", "relu")
WINDOW = (Axis(M + 1, 3, 2, 1, 1), Axis(N, 3, 1, 1, 1))
KEYS = ((M + N) * 48, 24, 48)
ATTENTION = Attention(
    B, 2, M, M + N, 24, 24, 0.2, (M * 48, 24, 48), KEYS, KEYS, (M + N, 0, 0, 1), causal=True
)
CASES = {
    "matmul": ("cuda_gemm", Matmul(B * M, 130, 20, FUSED)),
    "half matmul": ("cuda_tensor_gemm", Matmul(B * M, 136, 24, FUSED, "float16")),
    "batch matmul": ("cuda_gemm", BatchMatmul.dense((B, 2), M, N, M + 1)),
    "half batch matmul": ("cuda_tensor_gemm", BatchMatmul.dense((B,), M, N, 8 * N, "float16")),
    "conv": ("cuda_tensor_gemm", Conv(B, WINDOW, 8, 8, 1, FUSED, dtype="float16")),
    "planar conv": ("cuda_gemm", Conv(B, WINDOW, 3, 5, planar_input=True)),
    "depthwise": ("cuda_depthwise", Conv(B, WINDOW, 4, 4, 4, FUSED)),
    "attention": ("cuda_attention", ATTENTION),
    "half attention": ("cuda_tensor_attention", replace(ATTENTION, dtype="float16")),
}


@each_device
@pytest.mark.parametrize("case", CASES)
def test_one_kernel_serves_every_size(case, real):
    template, task = CASES[case]
    target, device = device_of(real, (HOPPER, TURING)[len(case) % 2])
    config = random_config(task, target, template, len(case))
    check_kernel(task, config, target, device=device, at=SIZES)


def test_attention_to_no_keys_gives_zeros():
    task = Attention(1, 1, 3, N, 8, 8, 0.2, *[(0, 0, 8)] * 3, dtype="float16")
    assert check_kernel(task, space_for(task, HOPPER)[0], HOPPER, at=[{"n": 0}, {"n": 1}])


def test_an_output_that_grows_large_is_no_longer_split(monkeypatch):
    monkeypatch.setattr("tunecli.schedules.cuda.gemm_plan.MOST_PARTIAL_SUMS", 2 * 30 * 16)
    task = Matmul(M, 128, 16, FUSED)
    config = {**space_for(task, HOPPER)[0], "split": 2}
    launches = render_cuda(task, config, HOPPER).launches
    small, large = (launches.at({"m": rows}) for rows in (30, 31))
    assert [grid.parts for grid in small.grids] == [2, 1] and small.scratch_bytes
    assert [grid.parts for grid in large.grids] == [1] and not large.scratch_bytes
    assert check_kernel(task, config, HOPPER, at=[{"m": 30}, {"m": 31}])


@pytest.mark.parametrize(("most", "wide"), [(512, False), (1 << 28, True)])
def test_a_named_range_decides_the_width_of_indices(most, wide):
    task = Matmul(Symbol("m", 1, most, 40).size, 16, 16)
    source = render_cuda(task, space_for(task, HOPPER)[0], HOPPER)
    assert ("mul i32" not in source.text) == wide and not source.launches.indexed_in_32_bits
