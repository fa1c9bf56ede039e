"""Which of a model's outputs a lowered layer can change."""

from collections.abc import Container

from tunecli.graph.program import (
    FallbackStep,
    IfStep,
    KernelStep,
    LoopStep,
    Program,
    SizeStep,
    Slot,
)
from tunecli.sizes import symbols_in


def unreached_outputs(program: Program, lowered: Container[str]) -> set[str]:
    """Those that depend on no step with one of these labels, such as a mask that is passed on."""
    steps, buffers, symbols = list(program.all_steps()), set[str](), set[str]()
    known = -1
    # A loop carries values back to earlier steps.
    while known < len(buffers) + len(symbols):
        known = len(buffers) + len(symbols)
        for step in steps:
            if isinstance(step, IfStep | LoopStep):
                if isinstance(step.condition, Slot) and step.condition.buffer in buffers:
                    buffers.update(step.writes)
            elif isinstance(step, KernelStep | FallbackStep):
                sizes = step.task.symbols if isinstance(step, KernelStep) else ()
                if (
                    step.label in lowered
                    or not buffers.isdisjoint(step.reads)
                    or any(symbol.name in symbols for symbol in sizes)
                ):
                    buffers.update(step.writes)
            elif isinstance(step, SizeStep) and (
                not buffers.isdisjoint(step.reads)
                or any(symbol.name in symbols for symbol in symbols_in(step.source))
            ):
                symbols.add(step.symbol.name)
    return {name for name, buffer in program.outputs.items() if buffer not in buffers}
