"""A program that has a lowered precision at some sizes, and the model's own at all others."""

from collections.abc import Iterator
from dataclasses import replace

from tunecli.graph.lowering.steps import moved
from tunecli.graph.program import FallbackStep, IfStep, Program, Slot, Step
from tunecli.sizes import Size

_OWN = "tunecli.own."


def guarded(lowered: Program, own: Program, within: Size, label: str) -> Program:
    """It runs `lowered` where `within` is positive. Both must come from the same `Layers`."""
    fallbacks = [step for step in own.steps if isinstance(step, FallbackStep)]
    shared = {name for step in fallbacks for name in (*step.reads, *step.writes)}
    # A temporary that both used would have to live from the first of them to the second.
    renamed = {
        name: replace(buffer, name=_OWN + name)
        for name, buffer in own.buffers.items()
        if buffer.kind == "temporary" and name not in shared
    }
    homes = {name: Slot(buffer.name) for name, buffer in renamed.items()}
    steps: list[Step] = []
    for at, (fast, exact) in enumerate(zip(_native(lowered), _native(own), strict=True)):
        if fast or exact:
            steps.append(IfStep(within, fast, moved(exact, homes), label, (), safeguard=True))
        steps += fallbacks[at : at + 1]
    constants = {name: own.buffers[name] for name in own.constants}
    buffers = {buffer.name: buffer for buffer in renamed.values()}
    return replace(
        lowered,
        steps=tuple(steps),
        buffers={**constants, **lowered.buffers, **buffers},
        constants={**own.constants, **lowered.constants},
    )


def _native(program: Program) -> Iterator[tuple[Step, ...]]:
    """The steps before each fallback, and after the last. No branch can hold a fallback."""
    steps: list[Step] = []
    for step in program.steps:
        if isinstance(step, FallbackStep):
            yield tuple(steps)
            steps = []
        else:
            steps.append(step)
    yield tuple(steps)
