"""The formats that a layer can have on a target, and its task in each."""

import math
from dataclasses import replace
from typing import Any

from tunecli.graph.passes.blockwise import rounding_pays
from tunecli.ops.attention import Attention
from tunecli.ops.blockwise import BlockwiseMatmul
from tunecli.ops.conv import Conv
from tunecli.ops.formats import FORMATS, formats_on
from tunecli.ops.matmul import Matmul
from tunecli.ops.narrow import MOST_DEPTH, Formats, narrowed
from tunecli.ops.quantisation import MIXED_SPACING
from tunecli.ops.task import Task
from tunecli.schedules.registry import templates
from tunecli.schedules.template import can_compute
from tunecli.targets.cpu.dots import dots_for
from tunecli.targets.target import CpuTarget, Target

_MOST_MIXED = 16
"""Channels, which are all in registers at once."""


def paying_formats(target: Target) -> tuple[str, ...]:
    """Those that the target can multiply faster than float32, or that have less to read."""
    if not isinstance(target, CpuTarget):
        return formats_on("cuda")
    return tuple(
        name
        for name in formats_on("cpu")
        if FORMATS[name].kind == "blocks"
        or any(dot.rate > 1 for dot in dots_for(name, target, short_weights=True))
    )


def wants_short_weights(target: Target) -> bool:
    """Whether giving up one bit of an int8 weight makes its product faster."""
    return isinstance(target, CpuTarget) and dots_for("int8", target, True)[0].short_weights


def has_template(task: Task, target: Target) -> bool:
    return any(can_compute(template, task, target) for template in templates())


def narrow_task(task: Task, precision: Any, target: Target, *, calibrated: bool) -> Task | None:
    """A float32 task in another format, with float32 on either side. None if it has no such form.

    A matmul's rows each find their own scale, which holds on any input. A convolution's window
    spans many pixels, so they share a scale, and a fixed one lets the layer before apply it.
    """
    if task.precision != "float32" or task.dtype != "float32":
        return None
    if FORMATS[precision].kind == "blocks":
        if not isinstance(task, Matmul) or not isinstance(target, CpuTarget):
            return None
        rounds_input = rounding_pays(4, target)
        return BlockwiseMatmul(task.m, task.k, task.n, 4, 32, "uint8", rounds_input, task.epilogue)
    if isinstance(task, Attention):
        return replace(task, rounding=precision)
    if not isinstance(task, Conv | Matmul):
        return None
    formats = Formats(precision)
    if not formats.integer:
        return narrowed(task, formats)
    if (task.depth if isinstance(task, Conv) else task.k) > MOST_DEPTH:
        return None
    formats = replace(formats, short_weights=precision == "int8" and wants_short_weights(target))
    if isinstance(task, Matmul):
        formats = replace(formats, scaling="rows")
        if precision == "int8" and isinstance(target, CpuTarget) and task.k % MIXED_SPACING == 0:
            count: Any = math.gcd(task.k // MIXED_SPACING, _MOST_MIXED)
            formats = replace(formats, mixed=count)
    else:
        formats = replace(formats, scaling="fixed" if calibrated else "tensor")
        formats = replace(formats, levels="uint16" if precision == "int16" else "uint8")
    return narrowed(replace(task, epilogue=replace(task.epilogue, bias=True)), formats)
