"""What can be known of the kernels' fit to the hardware without having it."""

import re
import shutil
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.cuda_harness import (
    AMPERE,
    HOPPER,
    TARGETS,
    TURING,
    buffers_for,
    check_kernel,
    render_ptx,
)
from tests.kernel_harness import random_config
from tests.models import FLOAT, make_model, node, program_of
from tests.schedules.cuda.test_matvec import ROWS, fused
from tunecli.errors import InvalidScheduleError
from tunecli.ops.attention import Attention
from tunecli.ops.blockwise import BlockwiseMatmul, RotatedMatmul
from tunecli.ops.cache import Append, Part
from tunecli.ops.conv import Axis, Conv
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.matmul import BatchMatmul, Matmul
from tunecli.ops.narrow import Formats, narrowed
from tunecli.schedules.cuda.render import render_cuda, render_emulation
from tunecli.schedules.registry import space_for
from tunecli.targets.cuda.architectures import architecture_target
from tunecli.targets.cuda.compile import compile_for_emulator
from tunecli.targets.cuda.emulator import Emulator, Region

FUSED = Epilogue(True, "before", "relu")
GELU = Epilogue(True, "none", "gelu")
SAME = (Axis(28, 3, 1, 1, 1),) * 2
HEADS = (0, 64, 768)


def generic(op_type, shape):
    proto = make_model([node(op_type, ["x"], ["y"])], {"x": (FLOAT, shape)}, {"y": (FLOAT, shape)})
    (step,) = program_of(proto, HOPPER).steps
    return step.task


TASKS = {
    "large": lambda: Matmul(4096, 4096, 4096),
    "large half": lambda: Matmul(4096, 4096, 4096, dtype="float16"),
    "stem": lambda: Conv(1, (Axis(224, 3, 2, 1, 1),) * 2, 3, 32, 1, Epilogue(True), True),
    "half conv": lambda: Conv(1, SAME, 128, 128, 1, FUSED, dtype="float16"),
    "depthwise": lambda: Conv(1, SAME, 192, 192, 192, FUSED),
    "attention": lambda: Attention(1, 12, 197, 197, 64, 64, 0.125, HEADS, HEADS, HEADS),
    "half attention": lambda: replace(TASKS["attention"](), dtype="float16"),
    "masked half attention": lambda: Attention(
        1, 12, 128, 128, 32, 32, 0.18, *[(0, 32, 1152)] * 3, (0, 0, 0, 1), dtype="float16"
    ),
    "deep causal half attention": lambda: Attention(
        4, 8, 1024, 1024, 128, 128, 0.09, *[(1 << 20, 128, 1024)] * 3, causal=True, dtype="float16"
    ),
    "tf32": lambda: narrowed(Matmul(2048, 1024, 4096, GELU), Formats("tf32")),
    "bfloat16": lambda: narrowed(Conv(8, SAME, 128, 128, 1, FUSED), Formats(y="bfloat16")),
    "int8 rows": lambda: narrowed(Matmul(2048, 1024, 4096, GELU), Formats("int8", "rows")),
    "int8 conv": lambda: narrowed(Conv(8, SAME, 128, 128, 1, FUSED), Formats("int8", "tensor")),
    "calibrated conv": lambda: narrowed(
        Conv(1, SAME, 128, 128, 1, FUSED), Formats("int8", rescaled=("x",))
    ),
    "small half": lambda: narrowed(Matmul(128, 384, 1536, GELU), Formats("float16")),
    "half token": lambda: Matmul(ROWS, 2048, 2048, dtype="float16"),
    "rotated layer": lambda: fused(RotatedMatmul(ROWS, 2048, 8192)),
    "blocks": lambda: BlockwiseMatmul(ROWS, 8192, 2048, zero_points="uint8"),
    "token attention": lambda: Attention(
        1, 32, 1, 4096, 128, 128, 0.09, *[(0, 1 << 19, 128)] * 3, heads_per_key=4, dtype="float16"
    ),
    "softmax": lambda: generic("Softmax", [128, 1000]),
    "split softmax": lambda: generic("Softmax", [2, 1 << 18]),
}
each_target = pytest.mark.parametrize("target", TARGETS, ids=lambda one: f"sm_{one.capability}")


@pytest.fixture
def assemble(tmp_path):
    wheels = (Path(folder, "nvidia/cuda_nvcc/bin/ptxas") for folder in sys.path)
    ptxas = next((path for path in wheels if path.exists()), None) or shutil.which("ptxas")
    if ptxas is None:
        pytest.skip("needs ptxas: pip install nvidia-cuda-nvcc-cu12")

    def spilled_bytes(task, config, target):
        (tmp_path / "kernel.ptx").write_text(render_ptx(task, config, target))
        command = [ptxas, "-v", "-Werror", f"-arch=sm_{target.capability}", "kernel.ptx"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return [int(count) for count in re.findall(r"(\d+) bytes spill stores", done.stderr)]

    return spilled_bytes


@pytest.mark.parametrize(
    ("case", "target"),
    [
        pytest.param(case, target, id=f"{case}-sm_{target.capability}")
        for case in TASKS
        for target in TARGETS
        if target is not TURING or case not in ("tf32", "bfloat16")
    ],
)
def test_defaults_assemble_and_spill_no_registers(assemble, case, target):
    task = TASKS[case]()
    assert set(assemble(task, space_for(task, target).defaults[0], target)) == {0}


@each_target
def test_sampled_kernels_of_every_template_assemble(assemble, target):
    tasks = {
        "cuda_gemm": BatchMatmul((3,), 17, 130, 31, (0, 1, 17), (4030, 1, 130), FUSED),
        "cuda_tensor_gemm": BatchMatmul(
            (3,), 24, 136, 31, (0, 1, 24), (4216, 1, 136), dtype="float16"
        ),
        "cuda_depthwise": Conv(2, SAME, 24, 24, 24, FUSED, dtype="float16"),
        "cuda_attention": Attention(
            1, 2, 7, 19, 16, 16, 0.3, HEADS, HEADS, HEADS, (0, 0, 0, 1), True
        ),
        "cuda_generic": TASKS["softmax"](),
    }
    for template, task in tasks.items():
        assert assemble(task, random_config(task, target, template, target.capability), target)


@pytest.mark.parametrize("capability", [75, 80, 86, 89, 90])
def test_nearly_all_tensor_core_configs_are_valid(capability):
    target, rng = architecture_target(capability), np.random.default_rng(0)
    for size in (1, 4, 17, 127, 1000, 4096):
        space = space_for(Matmul(size, size, size, dtype="float16"), target)
        family = space.families["cuda_tensor_gemm"]
        configs = [family[int(index)] for index in rng.integers(family.size, size=300)]
        assert np.mean([space.rejects(config) is None for config in configs]) >= 0.95


def test_a_kernel_beyond_the_limits_is_rejected_and_never_rendered():
    task, small = Matmul(512, 512, 512), replace(HOPPER, shared_bytes=16 << 10)
    space = space_for(task, small)
    config = {**space[0], "warps": "2x2", "warp_rows": 64, "depth": 32}
    assert "shared memory" in space.rejects(config)
    with pytest.raises(InvalidScheduleError, match="bytes of shared memory"):
        render_cuda(task, config, small)
    with pytest.raises(InvalidScheduleError, match="128 threads"):
        render_cuda(task, config, replace(HOPPER, threads_per_block=64))


@pytest.mark.parametrize("case", ["large half", "half attention"])
def test_ptx_uses_wide_copies_tensor_cores_and_launch_bounds(case):
    task = TASKS[case]()
    old, new = (render_ptx(task, space_for(task, one).defaults[0], one) for one in (TURING, AMPERE))
    assert re.search(r"ld\.global\.nc\.v(4\.b32|2\.b64)", old) and "cp.async" not in old
    assert "cp.async.cg.shared.global" in new and "ld.global" not in new
    for ptx, shape in ((old, "m16n8k8"), (new, "m16n8k16")):
        assert f"mma.sync.aligned.{shape}.row.col.f32.f16.f16.f32" in ptx
        assert "ldmatrix.sync.aligned.m8n8.x4.trans" in ptx
        assert ("ex2.approx" in ptx) == isinstance(task, Attention)
        assert ".maxntid" in ptx and ".local" not in ptx


@pytest.mark.parametrize("case", ["large half", "rotated layer"])
def test_an_overlapping_kernel_loads_its_weights_and_nothing_else_before_its_wait(assemble, case):
    task, target = TASKS[case]().at({"rows": 1}), replace(HOPPER, overlaps_launches=True)
    config = space_for(task, target).defaults[0]
    before, after = render_ptx(task, config, target).split("griddepcontrol.wait")
    assert re.search(r"cp\.async\.cg|ld\.global\.nc\.v", before) and "launch_dependents" in after
    assert not re.search(r"st\.global|ld\.global\.(?!nc)", before)
    assert set(assemble(task, config, target)) == {0}
    small = Matmul(40, 200, 24, FUSED, "float16")
    assert all(check_kernel(small, own, target) for own in space_for(small, target).defaults)


def test_llvm_does_not_take_a_past_and_its_present_to_be_apart(assemble):
    task = Append(1, 90, 1, 91, (Part(2, 64, (0, 64, 128), (0, 6400, 64)),), spare=9)
    config = space_for(task, HOPPER).defaults[0]
    assert re.search(r"setp\.(eq|ne)\.[bs]64", render_ptx(task, config, HOPPER))
    assert assemble(task, config, HOPPER) == [0]


def test_large_elementwise_defaults_move_whole_vectors():
    task = generic("Relu", [4096, 1024])
    ptx = render_ptx(task, space_for(task, HOPPER).defaults[0], HOPPER)
    assert re.findall(r"(?:ld|st)\.global(?:\.nc)?\.(v\d)?", ptx) in (["v4", "v4"], ["v2", "v2"])


def test_a_later_gpu_gets_ptx_that_the_oldest_supported_driver_accepts():
    task, target = Matmul(8, 8, 8), architecture_target(120)
    ptx = render_ptx(task, space_for(task, target).defaults[0], target)
    assert ".version 7.8" in ptx and ".target sm_90\n" in ptx


def bank_conflicts(task, config, target):
    """The most distinct words that one bank must serve for one phase of a warp's access."""
    buffers = buffers_for(task, config, target, task.sample_inputs(np.random.default_rng(0)))
    regions = [Region(name, one.address, one.nbytes, True) for name, one in buffers.items()]
    source = render_emulation(task, config, target)
    emulator = Emulator(compile_for_emulator(source.text), source.emulation)
    launch = source.emulation.launches.grids[0]
    trace = emulator.launch(launch, [*regions, regions[-1]], blocks=[0], traced=1 << 16)
    visits, banks = defaultdict(int), defaultdict(set)
    for thread, site, offset, size in trace.tolist():
        visits[thread, site] += 1
        # A phase serves 128 bytes: a whole warp of words, or a quarter of one of vectors.
        phase = site, visits[thread, site], thread // min(32, 128 // size)
        for word in range(offset // 4, (offset + size + 3) // 4):
            banks[phase, word % 32].add(word)
    return max(map(len, banks.values()))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("template", "dtype", "depth"),
    [
        ("cuda_gemm", "float32", 8),
        ("cuda_gemm", "float32", 16),
        ("cuda_tensor_gemm", "float16", 32),
        ("cuda_tensor_gemm", "float16", 64),
    ],
)
def test_shared_memory_has_no_bank_conflicts(template, dtype, depth, transposed):
    task = BatchMatmul.dense((), 64, depth, 128, dtype)
    if transposed:
        task = replace(task, a_strides=(1, 64), b_strides=(1, depth))
    chosen = {"warps": "2x2", "warp_rows": 32, "warp_columns": 64, "depth": depth}
    config = {**space_for(task, AMPERE).families[template][0], **chosen}
    assert bank_conflicts(task, config, AMPERE) == 1


@pytest.mark.parametrize(("dtype", "queries"), [("float32", 8), ("float16", 16)])
def test_attention_has_no_bank_conflicts(dtype, queries):
    task = Attention(1, 1, 32, 32, 32, 64, 0.2, (0, 0, 32), (0, 0, 32), (0, 0, 64), dtype=dtype)
    config = {**space_for(task, AMPERE)[0], "warps": 2, "warp_queries": queries, "keys": 32}
    assert bank_conflicts(task, config, AMPERE) == 1
