"""Which task gets the next trials."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

_SETTLING = 6
"""Keeps the first few trials of a task from swinging its promise."""
_FIRST_PASS = 4
"""The trials that a task gets while none of its configs works, before it waits its turn."""
_LEAST_COST_S = 0.02


@dataclass(frozen=True)
class Prospect:
    """A task that can take more trials."""

    weight: float
    flops: int
    trials: int
    """Those in flight included."""
    since_gain: int
    best_s: float | None
    cost_s: float
    """What one of its trials takes."""

    def without_times(self) -> "Prospect":
        """The same in every run: arithmetic stands in for the time, and all trials cost alike."""
        size = None if self.best_s is None else float(max(self.flops, 1))
        return replace(self, best_s=size, since_gain=0, cost_s=_LEAST_COST_S)


def next_task(prospects: Sequence[Prospect]) -> int:
    """Every task once, the heaviest first. Then the one whose latency can fall most in a second."""
    places = range(len(prospects))
    if fresh := [place for place in places if not prospects[place].trials]:
        return max(fresh, key=lambda place: prospects[place].weight * prospects[place].flops)
    timed = [place for place in places if prospects[place].best_s]
    if untimed := [place for place in places if not prospects[place].best_s]:
        # A task without a working config has more to gain than any, but may never find one.
        neediest = min(untimed, key=lambda place: prospects[place].trials)
        fair = max((prospects[place].trials for place in timed), default=0)
        if not timed or prospects[neediest].trials <= max(fair, _FIRST_PASS):
            return neediest
    return max(timed, key=lambda place: _promise(prospects[place]))


def _promise(prospect: Prospect) -> float:
    """The expected fall in the model's latency for a second of trials.

    What is left to gain shrinks about as one over the trials, and the chance that the next trial
    finds it about as one over those since the last gain.
    """
    left_s = prospect.weight * (prospect.best_s or 0.0) / (prospect.trials + _SETTLING)
    chance = 1 / (prospect.since_gain + prospect.trials / 2 + _SETTLING)
    return left_s * chance / max(prospect.cost_s, _LEAST_COST_S)
