"""A strategy, made safe: openers go first, nothing repeats, and an exception costs no trial."""

from collections.abc import Callable, Iterator
from itertools import islice

from tunecli.schedules.template import Config
from tunecli.search.cost_model import CostModel
from tunecli.search.faults import SURVIVED, FaultHandler, failure_from
from tunecli.search.guided import GuidedSearch
from tunecli.search.history import History
from tunecli.search.strategy import GeneticSearch, GridSearch, Proposal, RandomSearch, Strategy

STRATEGIES: dict[str, Callable[[int, FaultHandler], Strategy]] = {
    "xgb": lambda seed, on_fault: GuidedSearch(CostModel(seed, on_fault)),
    "ga": lambda seed, on_fault: GeneticSearch(),
    "random": lambda seed, on_fault: RandomSearch(),
    "grid": lambda seed, on_fault: GridSearch(),
}


def batch_size(history: History) -> int:
    """Small while each result teaches much, and larger later to keep the search's share low."""
    return min(8, max(4, len(history.observations) // 12)) if history.observations else 1


def most_in_flight(results: int) -> int:
    """The first result is the others' yardstick, and later trials must not outrun the learning."""
    return max(4, results // 2) if results else 1


class Searcher:
    def __init__(self, strategy: Strategy, on_fault: FaultHandler) -> None:
        self._strategy = strategy
        self._on_fault = on_fault

    def propose(self, history: History, count: int) -> list[Proposal]:
        """Up to `count` configs, now marked as taken. Fewer only where the task has no more."""
        return list(islice(self._take(history), count))

    def observe(self, history: History, config: Config, time_s: float | None) -> None:
        history.observe(config, time_s)
        try:
            self._strategy.observe(history)
        except SURVIVED as error:
            self._on_fault(failure_from("features", error), history.task, config)

    def _take(self, history: History) -> Iterator[Proposal]:
        for proposal in self._proposals(history):
            history.take(proposal.config)
            yield proposal

    def _proposals(self, history: History) -> Iterator[Proposal]:
        while history.openers:
            if history.is_open(config := history.openers.popleft()):
                yield Proposal(config)
        try:
            yield from self._strategy.propose(history)
        except SURVIVED as error:
            self._on_fault(failure_from("sample", error), history.task, None)
            yield from RandomSearch().propose(history)
