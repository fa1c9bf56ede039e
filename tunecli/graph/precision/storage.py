"""Keeps an activation narrow where a narrow task writes it and only narrow tasks read it."""

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tunecli.graph.precision.steps import Constants, operands_of, with_task
from tunecli.graph.program import (
    Buffer,
    FallbackStep,
    KernelStep,
    Program,
    SizeStep,
    Slot,
    Step,
    with_kernels,
)
from tunecli.ops.conv import Conv
from tunecli.ops.narrow import Narrow, NarrowConv, NarrowMatmul
from tunecli.ops.task import Array
from tunecli.schedules.registry import has_template
from tunecli.targets.target import Target

_RANGES = "calibrated.ranges"
"""One buffer holds them all, since small ones between the activations would fragment the arena."""
_RANGE_PITCH = 16
"""A cache line."""


def keep_narrow(
    program: Program, constants: Constants, allowed: Container[str], target: Target
) -> Program:
    """The writer of an allowed buffer then converts for its readers, in place of their doing it."""
    kernels, buffers = program.kernels(), dict(program.buffers)
    # Only a kernel can use a narrow buffer. Of a branch or a loop, its own steps are in the list.
    plain = (step for step in program.all_steps() if isinstance(step, FallbackStep | SizeStep))
    steps: list[Step] = [*kernels, *plain]
    readers, writers = defaultdict(list), defaultdict(list)
    for position, step in enumerate(steps):
        for name in dict.fromkeys(step.reads):
            readers[name].append(position)
        for name in step.writes:
            writers[name].append(position)
    ranges = 0
    for name, (writer, *others) in writers.items():
        users = [steps[position] for position in (writer, *readers[name])]
        if others or name not in allowed or buffers[name].kind != "temporary":
            continue
        if not _can_share(name, users) or (found := _encoding(name, users, constants)) is None:
            continue
        dtype, encoding = found
        slots = {}
        if encoding:
            arrays = {**encoding, "scale": np.reciprocal(encoding["gain"])}
            slots = {part: constants.add(f"{name}.{part}", array) for part, array in arrays.items()}
            slots["range"] = Slot(_RANGES, ranges * _RANGE_PITCH)
        changed = {at: _stored_as(steps[at], name, dtype, slots) for at in (writer, *readers[name])}
        if not all(has_template(step.task, target) for step in changed.values()):
            continue
        buffers[name] = replace(buffers[name], dtype=dtype)
        if encoding:
            ranges += 1
            buffers[_RANGES] = Buffer(_RANGES, "temporary", (ranges * _RANGE_PITCH,), "float32")
        for position, step in changed.items():
            steps[position] = step
    replaced = {position: (step,) for position, step in enumerate(steps[: len(kernels)])}
    return replace(program, steps=with_kernels(program.steps, replaced), buffers=buffers)


def _roles(step: KernelStep, buffer: str) -> list[str]:
    return [role for role, slot in operands_of(step).items() if slot.buffer == buffer]


def _can_share(buffer: str, users: list[Step]) -> bool:
    """Whether all are narrow tasks that see the buffer as rows of the same channels."""
    widths = set()
    for step in users:
        if not isinstance(step, KernelStep) or not isinstance(task := step.task, Narrow):
            return False
        for role in _roles(step, buffer):
            planar = role == "x" and isinstance(task, Conv) and task.planar_input
            stored = getattr(task.formats, role)
            if operands_of(step)[role].offset != 0 or planar or stored != "float32":
                return False
            widths.add(task.channels[role != "x"])
    return len(users) > 1 and len(widths) == 1


def _encoding(
    buffer: str, users: list[Step], constants: Constants
) -> tuple[str, Mapping[str, Array]] | None:
    """The dtype that every reader would round it to, with the gain and zero point if it has any."""
    wanted: dict[tuple[str, bytes], dict[str, Array]] = {}
    coarse = True
    for step in users:
        assert isinstance(step, KernelStep) and isinstance(step.task, Narrow)
        formats, slots = step.task.formats, operands_of(step)
        coarse &= formats.precision in ("int8", "bfloat16")
        if slots["x"].buffer != buffer:
            continue
        if formats.precision == "tf32" or (formats.integer and "x" not in formats.rescaled):
            return None
        names = ("gain", "zero") if formats.integer else ()
        encoding = {name: constants.arrays[slots[f"x_{name}"].buffer] for name in names}
        dtype: str = formats.levels if formats.integer else formats.precision
        wanted[dtype, b"".join(one.tobytes() for one in encoding.values())] = encoding
    if not wanted:
        # Only residuals read it.
        return ("bfloat16", {}) if coarse else None
    ((dtype, _), encoding), *conflicting = wanted.items()
    return None if conflicting else (dtype, encoding)


def _stored_as(step: Step, buffer: str, dtype: str, encoding: Mapping[str, Slot]) -> KernelStep:
    """An integer dtype has an `encoding`: its gain, scale, zero point and range."""
    assert isinstance(step, KernelStep) and isinstance(step.task, NarrowConv | NarrowMatmul)
    roles, formats = _roles(step, buffer), step.task.formats
    changes: dict[str, Any] = dict.fromkeys(roles, dtype)
    if encoding:
        changes["rescaled"] = tuple(sorted({*formats.rescaled, *roles}))
    task = replace(step.task, formats=replace(formats, **changes))
    added = {f"{role}_{part}": slot for role in roles for part, slot in encoding.items()}
    return with_task(step, task, added)
