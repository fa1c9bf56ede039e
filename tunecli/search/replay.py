"""Running a strategy against known timings, with no device and no clock."""

from collections.abc import Callable, Iterator

from tunecli.ops.task import Task
from tunecli.records.types import Failure
from tunecli.schedules.space import Space
from tunecli.schedules.template import Config
from tunecli.search.history import History
from tunecli.search.searcher import STRATEGIES, Searcher, batch_size


def replay(
    space: Space, time_of: Callable[[Config], float | None], tuner: str, seed: int
) -> Iterator[Config]:
    """Each config that a run would try, in order. `time_of` gives None for one that fails."""
    searcher = Searcher(STRATEGIES[tuner](seed, _raise), _raise)
    history = History(space, seed)
    history.openers.extend(space.defaults)
    while batch := searcher.propose(history, batch_size(history)):
        for proposal in batch:
            searcher.observe(history, proposal.config, time_of(proposal.config))
            yield proposal.config


def _raise(failure: Failure, task: Task | None, config: Config | None) -> None:
    raise RuntimeError(f"the search failed in stage {failure.stage}:\n{failure.traceback}")
