"""Libraries are keyed by these names. Changing one empties a user's library."""

from dataclasses import dataclass, replace

import pytest

from tunecli.ops import nest
from tunecli.ops.attention import Attention
from tunecli.ops.conv import Axis, Conv
from tunecli.ops.digest import digest
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.generic import Generic
from tunecli.ops.matmul import BatchMatmul, Matmul
from tunecli.ops.separable import Separable
from tunecli.ops.task import Operand
from tunecli.records.target_keys import target_key
from tunecli.targets.target import CpuTarget, CudaTarget

STRIDES = (147456, 32, 1152)
CLIP = Epilogue(bias=True, activation="clip", parameters=(0.0, 6.0))
ATTENTION = Attention(1, 12, 128, 128, 32, 32, 0.25, STRIDES, STRIDES, STRIDES, (0, 0, 0, 1))
DEPTHWISE = Conv(1, (Axis(56, 3, 2, 1, 1),) * 2, 96, 96, 96, CLIP)
NODES = (
    nest.Index("int64", 0, ((1, 1),), ()),
    nest.Load("int64", 0, None, 0),
    nest.Checked("int64", 1, None, 9),
    nest.Constant("int64", "2"),
    nest.Apply("int64", "mul", (2, 3)),
    nest.Reduce("int64", "add", (1,), 4),
    nest.Index("int64", 0, ((0, 1),), ()),
)
NAMES = [
    (ATTENTION, "attention_1x12x128x128x32_mask_24e9c711"),
    (
        Separable(Conv(1, (Axis(56),) * 2, 16, 96), DEPTHWISE, None),
        "conv2d_56x56x16_to96_depthwise_k3_s2_p1_d490c558",
    ),
    (
        Generic("sum", (Operand("x0", (5,), "int64"),), 3, (nest.Nest((3, 5), 1, NODES, 6, 5),)),
        "sum_3_7761409c",
    ),
    (DEPTHWISE, "conv2d_56x56x96_to96_k3_s2_p1_g96_bias_clip_0_6"),
    (Matmul(128, 384, 1536, Epilogue(True, "after", "gelu")), "matmul_128x384x1536_bias_gelu_add"),
    (BatchMatmul.dense((2,), 3, 4, 5, "float16"), "batch_matmul_2x3x4x5_float16"),
]


@pytest.mark.parametrize(("task", "name"), NAMES)
def test_a_task_keeps_its_released_name(task, name):
    assert task.name == name


def test_a_chip_keeps_its_released_key():
    haswell = CpuTarget("x86_64-unknown-linux-gnu", "haswell", ("fma", "avx2", "avx"), 2)
    assert target_key(haswell) == "llvm-x86_64-haswell-0a94cd93-2t"
    assert target_key(CudaTarget(90, "NVIDIA H100")) == "cuda-sm_90-nvidia-h100"


def test_a_new_field_renames_only_the_tasks_that_use_it():
    @dataclass(frozen=True)
    class Attention(type(ATTENTION)):
        window: int | None = None

    later = Attention(**vars(ATTENTION))
    assert digest(later) == digest(ATTENTION) != digest(replace(later, window=4))
