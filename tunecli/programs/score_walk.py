"""Finding the fastest choices of precision that keep a score, in a few runs of its command."""

import math
from collections.abc import Callable, Iterator, Sequence

from tunecli.records.precision import PrecisionState
from tunecli.records.program import Choices


def ladder(state: PrecisionState, max_error: float | None) -> list[int]:
    """The variants that are each the fastest within some error, by rising error and speed."""
    most = math.inf if max_error is None else max_error
    bounds = sorted(variant.bound for variant in state.variants if variant.bound < math.inf)
    listed = [variant.formats for variant in state.variants]
    fastest = (state.fastest_within(bound) for bound in bounds if bound <= most)
    return list(dict.fromkeys(listed.index(formats) for formats in fastest if formats))


def walk(ladders: Sequence[Sequence[int]], keeps: Callable[[Choices], bool]) -> Iterator[Choices]:
    """Ever faster choices, each of which has kept the score.

    The first ladder's model takes the most time, and so has the first claim on the drop. Each
    ladder is bisected, with the earlier models at their choices.
    """
    chosen: list[int | None] = [None] * len(ladders)
    fastest = tuple(steps[-1] if steps else None for steps in ladders)
    if any(ladders) and keeps(fastest):
        yield fastest
        return
    for model, steps in enumerate(ladders):
        kept, lost = -1, len(steps)
        while lost - kept > 1:
            step = (kept + lost) // 2
            if keeps((*chosen[:model], steps[step], *chosen[model + 1 :])):
                kept, chosen[model] = step, steps[step]
                yield tuple(chosen)
            else:
                lost = step
