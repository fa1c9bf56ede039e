"""NEON's dot products give right answers under qemu-user."""

import numpy as np
import pytest

from tests import models
from tests.c_export.test_aarch64 import emulate, needs_emulator
from tests.graph.import_harness import Sketch
from tests.graph.lowering.running import program_of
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
    assert_close(emulate(model, inputs, tmp_path, "max"), expected)


@needs_emulator
def test_a_product_of_two_byte_activations(tmp_path):
    target = parse_target("llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1 -num-cores=2")
    m = Sketch()
    a, b = (m.rng.integers(256, size=shape, dtype=np.uint8) for shape in [(7, 37), (37, 19)])
    proto = m.model(m.MatMulInteger(m.feed(a), m.feed(b), np.uint8(3), np.uint8(128)))
    model = compile_program(program_of(proto), target)
    (y,) = emulate(model, m.feeds, tmp_path)
    assert np.array_equal(y, (np.int32(a) - 3) @ (np.int32(b) - 128))
