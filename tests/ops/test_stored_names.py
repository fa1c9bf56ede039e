"""Libraries are keyed by these names. Changing one empties a user's library."""

from dataclasses import dataclass, replace

import pytest

from tunecli.ops import nest
from tunecli.ops.attention import Attention
from tunecli.ops.blockwise import BlockwiseMatmul
from tunecli.ops.concat_matmul import ConcatMatmul
from tunecli.ops.conv import Axis, Conv
from tunecli.ops.digest import digest
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.generic import Generic
from tunecli.ops.matmul import BatchMatmul, Matmul
from tunecli.ops.narrow import Formats, narrowed
from tunecli.ops.separable import Separable
from tunecli.ops.task import Operand
from tunecli.records.target_keys import target_key
from tunecli.sizes import Symbol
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
MATMUL = Matmul(128, 384, 1536)
CONV = Conv(1, (Axis(14, 3, 1, 1, 1),) * 2, 64, 64, 1, Epilogue(True, "before", "relu"))
NEW, PAST = Symbol("new", 1, 512, 128).size, Symbol("past", 0, 4096, 64).size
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
    (narrowed(MATMUL, Formats()), "matmul_128x384x1536_bfloat16"),
    (narrowed(MATMUL, Formats("float16")), "matmul_128x384x1536_float16"),
    (narrowed(MATMUL, Formats("tf32")), "matmul_128x384x1536_tf32"),
    (narrowed(MATMUL, Formats("int16", "rows")), "matmul_128x384x1536_int16_rows"),
    (
        narrowed(MATMUL, Formats("int8", "rows", short_weights=True, mixed=4)),
        "matmul_128x384x1536_int8_rows_mixed4_short",
    ),
    (
        narrowed(CONV, Formats("int16", levels="uint16")),
        "conv2d_14x14x64_to64_k3_p1_bias_add_relu_int16_12bit",
    ),
    (
        narrowed(CONV, Formats("int8", "tensor")),
        "conv2d_14x14x64_to64_k3_p1_bias_add_relu_int8_tensor",
    ),
    (
        narrowed(CONV, Formats("int8", x="uint8", residual="uint8", y="uint8", rounded_sum=True)),
        "conv2d_14x14x64_to64_k3_p1_bias_add_relu_int8_rounded_from_uint8_plus_uint8_to_uint8",
    ),
    (BlockwiseMatmul(1, 576, 1536), "blockwise_matmul_1x576x1536_w4b32"),
    (
        BlockwiseMatmul(NEW, 576, 1536, 8, 64, "uint8", True, CLIP),
        "blockwise_matmul_~128x576x1536_w8b64z_x8_bias_clip_0_6_1a2e3645",
    ),
    (
        ConcatMatmul(196, (32, 64), (32, 128), 48, CLIP),
        "concat_matmul_196x96x48_bias_clip_0_6_61518a56",
    ),
    (replace(ATTENTION, rounding="int8"), "attention_1x12x128x128x32_mask_int8_e58b4768"),
    (
        replace(ATTENTION, rounding="bfloat16", causal=True, heads_per_key=3),
        "attention_1x12x128x128x32_mask_causal_bfloat16_1de0d156",
    ),
    (replace(MATMUL, m=NEW * PAST), "matmul_~8192x384x1536_fcfa87c4"),
    (
        replace(CONV, axes=(Axis(NEW // 2 + 3, 3, 1, 1, 1),) * 2),
        "conv2d_~67x~67x64_to64_k3_p1_bias_add_relu_698d7e2e",
    ),
    (
        narrowed(replace(MATMUL, m=NEW), Formats("int8", "rows")),
        "matmul_~128x384x1536_b7a3c928_int8_rows",
    ),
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
