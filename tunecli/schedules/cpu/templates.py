"""The built-in CPU templates."""

from typing import Any

from tunecli.schedules.cpu import generic
from tunecli.schedules.cpu.attention.append import CacheAppend
from tunecli.schedules.cpu.attention.template import DecodingAttention, FusedAttention
from tunecli.schedules.cpu.blockwise.amx import BlockwiseAmx
from tunecli.schedules.cpu.blockwise.gather import BlockwiseGather
from tunecli.schedules.cpu.blockwise.template import Blockwise
from tunecli.schedules.cpu.depthwise.interleaved import InterleavedDepthwise
from tunecli.schedules.cpu.depthwise.separable import FusedSeparable
from tunecli.schedules.cpu.depthwise.template import Depthwise
from tunecli.schedules.cpu.gemm.amx import Amx
from tunecli.schedules.cpu.gemm.batched import PackedBatchMatmul
from tunecli.schedules.cpu.gemm.chained import Chained
from tunecli.schedules.cpu.gemm.concat import DirectConcat
from tunecli.schedules.cpu.gemm.direct import Direct
from tunecli.schedules.cpu.gemm.grouped import Grouped
from tunecli.schedules.cpu.gemm.narrow import NarrowDirect
from tunecli.schedules.cpu.varying import VaryingDepthwise, VaryingDirect, VaryingWinograd
from tunecli.schedules.cpu.winograd.integer_template import IntegerWinograd
from tunecli.schedules.cpu.winograd.template import CompactWinograd, Winograd
from tunecli.schedules.template import Template

TEMPLATES: tuple[Template[Any, Any], ...] = (
    Direct(),
    DirectConcat(),
    NarrowDirect(),
    Chained(),
    Amx(),
    Winograd(),
    CompactWinograd(),
    IntegerWinograd(),
    Depthwise(),
    InterleavedDepthwise(),
    FusedSeparable(),
    Blockwise(),
    BlockwiseAmx(),
    BlockwiseGather(),
    Grouped(),
    PackedBatchMatmul(),
    VaryingDirect(),
    VaryingWinograd(),
    VaryingDepthwise(),
    FusedAttention(),
    DecodingAttention(),
    CacheAppend(),
    *generic.TEMPLATES,
)
