"""Derived sizes that are 0 at the typical sizes, such as the frames in 128 samples of audio."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from tunecli.graph.program import Program, with_kernels
from tunecli.ops.task import Shape
from tunecli.sizes import Symbol, substitute, symbols_in

_GROWTH = tuple(1 << power for power in range(1, 25))
_ROOM = 16
"""The first size that is not empty has one row, which is no size to choose a default for."""


def can_have_elements(shape: Shape) -> bool:
    return all(isinstance(size, int) and size for size in shape) or _filled(shape) is not None


def with_work(program: Program) -> Program:
    """Each task gets typical sizes at which it has work, since its default is chosen for those."""
    changed = {}
    for number, step in enumerate(program.kernels()):
        task = step.task
        if task.tunable and task.symbols and (sizes := _filled((task.flops,))):
            symbols = {
                old.name: Symbol(old.name, old.least, old.most, sizes[old.name]).size
                for old in task.symbols
                if old.name in sizes
            }
            changed[number] = [replace(step, task=task.at(symbols))]
    return replace(program, steps=with_kernels(program.steps, changed)) if changed else program


@lru_cache(maxsize=4096)
def _filled(shape: Shape) -> dict[str, int] | None:
    """The typical sizes that must change for no axis to be 0. None if no change was found."""
    symbols = symbols_in(shape)

    def has_elements(changes: dict[str, int]) -> bool:
        sizes = {symbol.name: changes.get(symbol.name, symbol.typical) for symbol in symbols}
        return min(substitute(shape, sizes)) > 0

    def within_ranges(changes: dict[str, int], factor: int) -> dict[str, int]:
        return {
            symbol.name: min(max(changes[symbol.name] * factor, symbol.least), symbol.most)
            for symbol in symbols
            if symbol.name in changes
        }

    for changes in _trials(symbols):
        if has_elements(least := within_ranges(changes, 1)):
            roomy = within_ranges(changes, _ROOM)
            return roomy if has_elements(roomy) else least
    return None


def _trials(symbols: tuple[Symbol, ...]) -> Iterator[dict[str, int]]:
    """No change, then ever larger sizes, and then small ones, for a size that is a remainder."""
    yield {}
    groups = [*((symbol,) for symbol in symbols), symbols]
    for factor in _GROWTH:
        for group in groups:
            yield {symbol.name: max(symbol.typical, 1) * factor for symbol in group}
    for size in range(1, _ROOM):
        for group in groups:
            yield {symbol.name: size for symbol in group}
