"""NEON's dot products give right answers under qemu-user."""

import pytest

from tests import models
from tests.c_export.c_programs import build_example, run_example
from tests.c_export.test_aarch64 import COMPILER, EMULATOR, needs_emulator
from tests.models import assert_close
from tunecli.compiler.compile import compile_program
from tunecli.ops.conv import Axis, Conv
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.matmul import Matmul
from tunecli.ops.narrow import Formats, narrowed
from tunecli.targets.parse import parse_target

PADDED = Conv(1, (Axis(7, 3, 1, 1, 1),) * 2, 66, 11, epilogue=Epilogue(True, "none", "relu"))
TASKS = [
    narrowed(PADDED, Formats("int8", x="uint8")),
    narrowed(PADDED, Formats("bfloat16")),
    narrowed(Matmul(13, 19, 23), Formats("int8", "rows")),
    narrowed(Matmul(13, 19, 23), Formats("int16", "rows")),
]


@needs_emulator
@pytest.mark.parametrize(
    ("cpu", "dots"),
    [("neoverse-n1 -mattr=+bf16", {"sdot", "bfdot", "portable"}), ("cortex-a72", {"portable"})],
)
def test_every_precision(cpu, dots, tmp_path):
    target = parse_target(f"llvm -mtriple=aarch64-linux-gnu -mcpu={cpu} -num-cores=2")
    program, inputs, expected = models.side_by_side(TASKS)
    model = compile_program(program, target)
    assert {task.config["dot"] for task in model.tasks} == dots
    model.export_c(tmp_path)
    build_example(tmp_path, COMPILER, link=("model.o", "-static"))
    process, outputs = run_example(tmp_path, model, inputs, (EMULATOR, "-cpu", "max"))
    assert process.returncode == 0, process.stderr
    assert_close(outputs, expected)
