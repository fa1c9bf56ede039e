"""The built-in templates for NVIDIA GPUs."""

from typing import Any

from tunecli.schedules.cuda.append import CacheAppend
from tunecli.schedules.cuda.attention import FusedAttention, TensorAttention
from tunecli.schedules.cuda.depthwise import Depthwise
from tunecli.schedules.cuda.fused_gemm import FusedGemm
from tunecli.schedules.cuda.gemm import Gemm, TensorGemm
from tunecli.schedules.cuda.generic import GenericTemplate
from tunecli.schedules.cuda.matvec.gather import BlockwiseGather
from tunecli.schedules.cuda.matvec.template import Matvec
from tunecli.schedules.cuda.narrow import NarrowGemm
from tunecli.schedules.cuda.split_attention import SplitAttention
from tunecli.schedules.template import Template

TEMPLATES: tuple[Template[Any, Any], ...] = (
    Gemm(),
    TensorGemm(),
    NarrowGemm(),
    FusedGemm(),
    Matvec(),
    BlockwiseGather(),
    Depthwise(),
    FusedAttention(),
    TensorAttention(),
    SplitAttention(),
    CacheAppend(),
    GenericTemplate(),
)
