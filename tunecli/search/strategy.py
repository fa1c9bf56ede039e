"""What a strategy does, and the three that need no cost model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from tunecli.schedules.template import Config
from tunecli.search.history import History

_POPULATION = 12
_BREEDINGS = 40
_IMMIGRANTS = 0.1


@dataclass(frozen=True)
class Proposal:
    config: Config
    predicted_s: float | None = None


class Strategy(Protocol):
    def propose(self, history: History) -> Iterator[Proposal]:
        """Open configs, the most promising first, until the task has none.

        The caller takes each one before it asks for the next, and starts anew for each batch.
        """

    def observe(self, history: History) -> None:
        """Learn from the history's newest observation."""


class RandomSearch:
    def propose(self, history: History) -> Iterator[Proposal]:
        while config := history.draw() or history.walk():
            yield Proposal(config)

    def observe(self, history: History) -> None:
        """Results change nothing."""


class GridSearch:
    def propose(self, history: History) -> Iterator[Proposal]:
        while config := history.walk() or history.draw():
            yield Proposal(config)

    def observe(self, history: History) -> None:
        """Results change nothing."""


class GeneticSearch:
    """A steady-state search whose population is the task's fastest configs."""

    def propose(self, history: History) -> Iterator[Proposal]:
        population = [one.config for one in history.leaders(_POPULATION)]
        while config := _child(history, population) or history.draw() or history.walk():
            yield Proposal(config)

    def observe(self, history: History) -> None:
        """The history is the population."""


def _child(history: History, population: list[Config]) -> Config | None:
    rng = history.rng
    # A small population is filled with strangers first, or it would be one config's family.
    if not population or rng.random() < max(_IMMIGRANTS, 0.7 - len(population) / _POPULATION):
        return None
    for _ in range(_BREEDINGS):
        # The population is sorted, so the lowest of a few indices wins a tournament.
        first, second = rng.integers(len(population), size=(2, 3)).min(axis=1)
        child = history.cross(population[first], population[second])
        child = history.mutate(child, knobs=int(rng.poisson(0.8)))
        if history.is_open(child):
            return child
    return None
