"""Cross-compiled code gives right answers under qemu-user. An emulator says nothing of speed."""

import shutil
from functools import cache

import pytest

from tests import models
from tests.c_export.c_programs import build_example, run_example
from tests.kernel_harness import random_config
from tests.models import assert_close, expected_outputs, inputs_of
from tunecli.compiler.compile import compile_program
from tunecli.compiler.planner import Planner
from tunecli.errors import TargetError
from tunecli.ops.attention import Attention
from tunecli.ops.blockwise import BlockwiseMatmul, RotatedGather, RotatedMatmul
from tunecli.ops.cache import Append, Part
from tunecli.ops.concat_matmul import ConcatMatmul
from tunecli.ops.conv import Axis, Conv
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.grouped_matmul import GroupedMatmul
from tunecli.ops.matmul import BatchMatmul, Matmul
from tunecli.ops.narrow import Formats, narrowed
from tunecli.ops.separable import Separable
from tunecli.ops.varying_conv import VaryingConv
from tunecli.runtime.model import Model, load
from tunecli.schedules.registry import built_in_templates
from tunecli.targets.cpu.host import is_host_platform
from tunecli.targets.parse import parse_target

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
needs_emulator = pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)),
    reason="needs Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross",
)
X86_ONLY = ("amx", "blockwise_amx", "chained", "integer_winograd", "interleaved_depthwise")
TEMPLATES = [
    template
    for template in built_in_templates()
    if template.target_kind == "llvm" and template.name not in X86_ONLY
]
TASKS_A_TEMPLATE = 4

# No size fills NEON's vectors, since NEON has no masks and its edges are code of their own.
FUSED = Epilogue(bias=True, residual="before", activation="relu")
AWKWARD_TASKS = [
    Matmul(13, 19, 23, Epilogue(bias=True, activation="gelu")),
    BlockwiseMatmul(13, 70, 23, zero_points="uint8", epilogue=FUSED),
    BlockwiseMatmul(2, 70, 23, 8),
    BlockwiseMatmul(7, 70, 23, rounds_input=True),
    RotatedMatmul(7, 70, 23, 5),
    RotatedGather(7, 70, 23, 6),
    GroupedMatmul(7, 2, 19, 23, 3, bias=True),
    Append(1, 3, 2, 5, (Part(2, 6, (24, 6, 12), (36, 18, 6)),)),
    narrowed(Matmul(13, 70, 23, FUSED), Formats("int8", "rows")),
    narrowed(Matmul(13, 70, 23), Formats("int16", "rows")),
    narrowed(Conv(1, (Axis(9, 3, 1, 1, 1), Axis(7, 3, 2, 1, 1)), 10, 7), Formats("bfloat16")),
    Attention(1, 2, 1, 37, 10, 6, 0.3, (20, 10, 10), (740, 370, 10), (444, 222, 6)),
    BatchMatmul.dense((3,), 7, 11, 13),
    ConcatMatmul(13, (16, 32), (16, 40), 23, FUSED),
    Conv(1, (Axis(9, 3, 2, 1, 1), Axis(11, 3, 2, 1, 1)), 7, 7, groups=7, epilogue=FUSED),
    Conv(1, (Axis(9, 3, 1, 1, 1), Axis(11, 3, 1, 1, 1)), 18, 19, epilogue=FUSED),
    VaryingConv(Conv(1, (Axis(9, 3, 1, 1, 1), Axis(11, 3, 1, 1, 1)), 18, 19)),
    VaryingConv(Conv(1, (Axis(9, 3, 2, 1, 1), Axis(11, 3, 2, 1, 1)), 7, 7, groups=7)),
    Separable(
        Conv(1, (Axis(9), Axis(11)), 5, 14, epilogue=Epilogue(activation="silu")),
        Conv(1, (Axis(9, 3, 1, 1, 1), Axis(11, 3, 1, 1, 1)), 14, 14, groups=14),
        Conv(1, (Axis(9), Axis(11)), 14, 7, epilogue=FUSED),
    ),
]


@cache
def arm():
    return parse_target("llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1 -num-cores=2")


@cache
def hybrid_program():
    return models.program_of(models.hybrid(), arm())


def emulate(model, inputs, folder, cpu="neoverse-n1"):
    model.export_c(folder)
    build_example(folder, COMPILER, link=("model.o", "-static"))
    process, outputs = run_example(folder, model, inputs, (EMULATOR, "-cpu", cpu))
    assert process.returncode == 0, process.stderr
    return outputs


@needs_emulator
@pytest.mark.parametrize("template", TEMPLATES, ids=lambda template: template.name)
def test_kernels_of_every_template(template, tmp_path):
    configs = {}
    for seed, task in enumerate([*AWKWARD_TASKS, *(step.task for step in hybrid_program().steps)]):
        wanted = len(configs) < TASKS_A_TEMPLATE and template.supports(task, arm())
        if wanted and (config := random_config(task, arm(), template.name, seed)):
            configs[task] = config
    assert configs, f"add a task that {template.name} supports to AWKWARD_TASKS"
    program, inputs, expected = models.side_by_side(configs)
    with Planner(program, arm()) as planner:
        model = Model(planner.artifact(planner.stages(configs)))
    assert_close(emulate(model, inputs, tmp_path), expected)


@needs_emulator
def test_a_whole_model(tmp_path):
    model = compile_program(hybrid_program(), arm(), fallback=False)
    inputs = inputs_of(model)
    assert_close(emulate(model, inputs, tmp_path), expected_outputs(models.hybrid(), inputs))
    assert (tmp_path / "libmodel.so").exists()


def test_a_model_for_another_architecture_is_saved_but_not_run(tmp_path):
    target = parse_target("llvm -mtriple=x86_64-linux-gnu") if is_host_platform(arm()) else arm()
    compile_program(models.program_of(models.dense(), target), target).save(tmp_path / "other.tcm")
    with pytest.raises(TargetError, match=f"another CPU .{target.architecture}"):
        load(tmp_path / "other.tcm")
