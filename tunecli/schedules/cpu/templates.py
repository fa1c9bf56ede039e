"""The built-in CPU templates."""

from typing import Any

from tunecli.schedules.cpu import generic
from tunecli.schedules.cpu.amx import Amx
from tunecli.schedules.cpu.attention import DecodingAttention, FusedAttention
from tunecli.schedules.cpu.batch_matmul import PackedBatchMatmul
from tunecli.schedules.cpu.blockwise import Blockwise
from tunecli.schedules.cpu.concat_matmul import DirectConcat
from tunecli.schedules.cpu.depthwise import Depthwise
from tunecli.schedules.cpu.depthwise_interleaved import InterleavedDepthwise
from tunecli.schedules.cpu.direct import Direct
from tunecli.schedules.cpu.narrow import NarrowDirect
from tunecli.schedules.cpu.separable import FusedSeparable
from tunecli.schedules.cpu.winograd import CompactWinograd, Winograd
from tunecli.schedules.template import Template

TEMPLATES: tuple[Template[Any, Any], ...] = (
    Direct(),
    DirectConcat(),
    NarrowDirect(),
    Amx(),
    Winograd(),
    CompactWinograd(),
    Depthwise(),
    InterleavedDepthwise(),
    FusedSeparable(),
    Blockwise(),
    PackedBatchMatmul(),
    FusedAttention(),
    DecodingAttention(),
    *generic.TEMPLATES,
)
