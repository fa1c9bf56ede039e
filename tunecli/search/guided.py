"""The `xgb` strategy: rank a pool of likely configs with the cost model."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from tunecli.ops.task import Array
from tunecli.schedules.template import Config
from tunecli.search.cost_model import CostModel, labels, log_time
from tunecli.search.encoding import Encoder
from tunecli.search.history import ConfigKey, History, config_key
from tunecli.search.similarity import transfers
from tunecli.search.strategy import Proposal, RandomSearch

_FIRST_DRAWS = 128
_DRAWS = 24
_MUTANTS = 48
_PARENTS = 6
_TRANSFERS = 4
_CLIMBS = 2
_NEIGHBOURS = 64
_CARRIED = 160
"""The most promising configs of one pool go into the next, with their rows."""
_KNOWN = 96
"""The newest trials, which set the level of a task's forecasts."""
_PICKS = 16
"""The proposals from one pool. A larger batch gets further pools."""
_STRANGERS = 0.05


@dataclass
class _Memory:
    history: History
    group: int
    rows: list[Array] = field(default_factory=list)
    """One for each of the history's observations."""
    pool: dict[ConfigKey, tuple[Config, Array]] = field(default_factory=dict)


class GuidedSearch:
    def __init__(self, model: CostModel) -> None:
        self._model = model
        self._encoder = Encoder()
        self._memories: dict[History, _Memory] = {}

    def observe(self, history: History) -> None:
        memory = self._memory(history)
        fresh = history.observations[len(memory.rows) :]
        rows = self._encoder.rows(history.space, [one.config for one in fresh])
        for observation, row in zip(fresh, rows, strict=True):
            memory.rows.append(row)
            self._model.add(memory.group, row, observation.time_s)

    def propose(self, history: History) -> Iterator[Proposal]:
        self._model.refresh()
        memory = self._memory(history)
        while self._gather(memory):
            yield from self._pick(memory)
        yield from RandomSearch().propose(history)

    def _memory(self, history: History) -> _Memory:
        if history not in self._memories:
            self._memories[history] = _Memory(history, group=len(self._memories))
        return self._memories[history]

    def _gather(self, memory: _Memory) -> bool:
        """Fill the pool, and say whether anything is in it."""
        history = memory.history
        draws = _DRAWS if memory.pool else _FIRST_DRAWS
        memory.pool = {key: one for key, one in memory.pool.items() if not history.is_taken(one[0])}
        self._admit(memory, islice(iter(history.draw, None), draws))
        self._admit(memory, self._relatives(history))
        climbed: set[int] = set()
        for _ in range(_CLIMBS if memory.pool else 0):
            configs, rows = zip(*memory.pool.values(), strict=True)
            order = np.argsort(self._model.predict(np.stack(rows)), kind="stable").tolist()
            best = next((index for index in order if index not in climbed), order[0])
            climbed.add(best)
            self._admit(memory, _neighbours(history, configs[best]))
        return bool(memory.pool)

    def _relatives(self, history: History) -> Iterator[Config]:
        """Variations on the task's best configs, and the best of similar tasks."""
        ranked = [one.config for one in history.leaders(len(history.observations))]
        champions = list({config["template"]: config for config in reversed(ranked)}.values())
        parents = ranked[:_PARENTS] + champions
        if parents:
            yield from _neighbours(history, parents[0])
            for first, second in history.rng.integers(len(parents), size=(_MUTANTS, 2)):
                child = history.cross(parents[min(first, second)], parents[max(first, second)])
                yield history.mutate(child, knobs=1 + first % 2)
        others = self._memories
        tuned = [
            (other.task, other.best) for other in others if other.best and other is not history
        ]
        yield from transfers(history.space, tuned, _TRANSFERS)

    def _admit(self, memory: _Memory, configs: Iterable[Config]) -> None:
        keyed = {config_key(config): config for config in configs}
        history = memory.history
        new = {key: one for key, one in keyed.items() if key not in memory.pool}
        new = {key: one for key, one in new.items() if history.is_open(one)}
        rows = self._encoder.rows(history.space, list(new.values()))
        # A copy lets the table go when most of its rows have left the pool.
        memory.pool.update(
            {key: (new[key], row.copy()) for key, row in zip(new, rows, strict=True)}
        )

    def _pick(self, memory: _Memory) -> Iterator[Proposal]:
        history, entries = memory.history, list(memory.pool.items())
        times = np.array([log_time(one.time_s) for one in history.observations[: len(memory.rows)]])
        rows = np.stack([row for _, (_, row) in entries] + memory.rows[-_KNOWN:])
        expected, known = np.split(self._model.predict(rows), [len(entries)])
        if known.size:
            # The model gives log times only up to a constant for each task.
            expected += np.median(labels(times)[-_KNOWN:] - known)
        waiting = np.argsort(expected, kind="stable").tolist()
        memory.pool = dict(entries[one] for one in waiting[:_CARRIED])
        for _ in range(min(_PICKS, len(entries))):
            stranger = history.rng.random() < _STRANGERS
            index = waiting.pop(history.rng.integers(len(waiting)) if stranger else 0)
            forecast_s = history.best_s * math.exp(min(expected[index], 10.0))
            yield Proposal(entries[index][1][0], forecast_s if math.isfinite(forecast_s) else None)


def _neighbours(history: History, config: Config) -> list[Config]:
    found = list(history.space.neighbours(config))
    return [found[index] for index in history.rng.permutation(len(found))[:_NEIGHBOURS]]
