"""The sizes at which a kernel of an open task is run."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import cycle

from tunecli.ops.attention import Attention
from tunecli.ops.task import Task, with_typical
from tunecli.sizes import symbols_in

_PRIMES = (7, 3, 13, 5, 11)
_LONG_PAST = 601


def typical_sizes(task: Task) -> dict[str, int]:
    return {symbol.name: symbol.typical for symbol in task.symbols}


@lru_cache(maxsize=256)
def at_other_sizes(task: Task) -> tuple[Task, ...]:
    """Where a kernel is checked besides its typical sizes. Nothing for a fixed task."""
    others = {}
    for sizes in _awkward_sizes(task):
        # A range may hold sizes that no call can have, such as an image smaller than a window.
        with suppress(ValueError):
            other = with_typical(task, sizes)
            if other.typical.possible:
                others[other.typical] = other
    others.pop(task.typical, None)
    return tuple(others.values())


def _awkward_sizes(task: Task) -> Iterator[dict[str, int]]:
    """Small primes, each symbol at 0, all at 1, and all just past a likely multiple of a tile."""
    usual = typical_sizes(task)
    primes = dict(zip(usual, cycle(_PRIMES)))
    yield primes
    for name in usual:
        yield {**primes, name: 0}
    yield dict.fromkeys(usual, 1)
    yield {name: size + 1 for name, size in usual.items()}
    if isinstance(task, Attention) and task.keys != task.queries:
        # A decoder's token after a long past takes a path of its own, with its keys in parts.
        long = {symbol.name: _LONG_PAST for symbol in symbols_in(task.keys)}
        yield usual | long | {symbol.name: 1 for symbol in symbols_in(task.queries)}
