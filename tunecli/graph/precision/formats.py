"""The formats that a layer can have on a target, and its task in each."""

import math
from dataclasses import replace
from typing import Any

from tunecli.ops.attention import Attention
from tunecli.ops.blockwise import RotatedMatmul
from tunecli.ops.cache import SPARE
from tunecli.ops.conv import Conv
from tunecli.ops.formats import FORMATS
from tunecli.ops.matmul import Matmul
from tunecli.ops.narrow import MOST_DEPTH, Formats, narrowed
from tunecli.ops.quantisation import MIXED_SPACING
from tunecli.ops.task import Task
from tunecli.schedules.registry import has_template
from tunecli.targets.products import wants_short_weights
from tunecli.targets.target import Target

_MOST_MIXED = 16
"""Channels, which are all in registers at once."""


def narrow_task(task: Task, precision: Any, target: Target, *, calibrated: bool) -> Task | None:
    """A float32 task in another format, with float32 on either side. None if it has no such form.

    A float16 matmul can have its weights in blocks too, and keeps float16 on either side.

    A matmul's rows each find their own scale, which holds on any input. A convolution's window
    spans many pixels, so they share a scale, and a fixed one lets the layer before apply it. That
    needs kernels that can overrule it. Without those, each call finds its own.
    """
    if task.precision != "float32":
        return None
    if FORMATS[precision].kind == "blocks":
        if not isinstance(task, Matmul):
            return None
        bits: Any = FORMATS[precision].bits
        epilogue = replace(task.epilogue, bias=True)
        return RotatedMatmul(task.m, task.k, task.n, bits, epilogue=epilogue, dtype=task.dtype)
    if task.dtype != "float32":
        return None
    if isinstance(task, Attention):
        # Rounding a whole cache for each token would cost more than reading it.
        reads_cache = task.storage or SPARE in task.symbols
        return None if reads_cache else replace(task, rounding=precision)
    if not isinstance(task, Conv | Matmul):
        return None
    if isinstance(task, Matmul):
        task = replace(task, storage="")
    formats = Formats(precision)
    if not formats.integer:
        return narrowed(task, formats)
    if (task.depth if isinstance(task, Conv) else task.k) > MOST_DEPTH:
        return None
    formats = replace(formats, short_weights=precision == "int8" and wants_short_weights(target))
    biased = replace(task, epilogue=replace(task.epilogue, bias=True))
    if isinstance(task, Matmul):
        formats = replace(formats, scaling="rows")
        if precision == "int8" and task.k % MIXED_SPACING == 0:
            count: Any = math.gcd(task.k // MIXED_SPACING, _MOST_MIXED)
            mixing = replace(formats, mixed=count)
            formats = mixing if has_template(narrowed(biased, mixing), target) else formats
    else:
        formats = replace(formats, levels="uint16" if precision == "int16" else "uint8")
        guarded = replace(formats, rescaled=("x",))
        fixed = calibrated and has_template(narrowed(biased, guarded), target)
        formats = guarded if fixed else replace(formats, scaling="tensor")
    return narrowed(biased, formats)
