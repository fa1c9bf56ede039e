"""The `xgb` strategy: choose from a pool of likely configs by the gain that each may bring."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
from threadpoolctl import ThreadpoolController

from tunecli.ops.task import Array
from tunecli.schedules.template import Config
from tunecli.search.cost_model import CostModel, labels, log_time
from tunecli.search.encoding import COORDINATES, Encoder, has_estimate
from tunecli.search.history import ConfigKey, History, config_key
from tunecli.search.similarity import transfers
from tunecli.search.strategy import Proposal, RandomSearch
from tunecli.search.uncertainty import Posterior, Process

_FIRST_DRAWS = 128
_DRAWS = 24
_MUTANTS = 48
_NEIGHBOURS = 64
_CARRIED = 160
"""The most promising configs of one pool go into the next, with their rows."""
_CHEAP = 5
"""How much larger a pool is where configs have no analytic estimate to work out."""
_PARENTS = 6
_TRANSFERS = 4
_CLIMBS = 2
_LEAST_KNOWN = 5
"""With fewer trials than this, a task's own say nothing yet."""
_MOST_KNOWN = 160
"""The trials that the Gaussian process sees, as its cost is cubic: the best and the newest."""
_PICKS = 16
"""The proposals from one pool. A larger batch gets further pools."""
_TREES = 0.5
"""The cost model's share of the expected loss. The process smooths over its steps."""


@dataclass
class _Memory:
    history: History
    group: int
    estimated: bool
    rows: list[Array] = field(default_factory=list)
    """One for each of the history's observations."""
    pool: dict[ConfigKey, tuple[Config, Array]] = field(default_factory=dict)
    process: Process = field(default_factory=lambda: Process(len(COORDINATES)))


class GuidedSearch:
    def __init__(self, model: CostModel) -> None:
        self._model = model
        self._encoder = Encoder()
        self._memories: dict[History, _Memory] = {}
        self._threads = ThreadpoolController()

    def observe(self, history: History) -> None:
        memory = self._memory(history)
        fresh = history.observations[len(memory.rows) :]
        rows = self._encoder.rows(history.space, [trial.config for trial in fresh])
        for observation, row in zip(fresh, rows, strict=True):
            memory.rows.append(row)
            self._model.add(memory.group, row, observation.time_s)

    def propose(self, history: History) -> Iterator[Proposal]:
        memory = self._memory(history)
        if not memory.estimated and len(memory.rows) < _LEAST_KNOWN:
            yield from map(Proposal, history.spread())
        self._model.refresh()
        while self._gather(memory):
            picks = self._pick(memory)
            while True:
                # More threads would stall under a CPU quota, and spin on while a kernel is timed.
                with self._threads.limit(limits=1, user_api="blas"):
                    proposal = next(picks, None)
                if proposal is None:
                    break
                yield proposal
        yield from RandomSearch().propose(history)

    def _memory(self, history: History) -> _Memory:
        if history not in self._memories:
            estimated = has_estimate(history.space)
            self._memories[history] = _Memory(history, len(self._memories), estimated)
        return self._memories[history]

    def _gather(self, memory: _Memory) -> bool:
        """Fill the pool, and say whether anything is in it."""
        history, scale = memory.history, 1 if memory.estimated else _CHEAP
        draws = _DRAWS if memory.pool else _FIRST_DRAWS
        memory.pool = {
            key: held for key, held in memory.pool.items() if not history.is_taken(held[0])
        }
        self._admit(memory, islice(iter(history.draw, None), scale * draws))
        self._admit(memory, self._relatives(history, scale))
        climbed: set[int] = set()
        for _ in range(_CLIMBS if memory.pool else 0):
            configs, rows = zip(*memory.pool.values(), strict=True)
            order = np.argsort(self._model.predict(np.stack(rows)), kind="stable").tolist()
            best = next((index for index in order if index not in climbed), order[0])
            climbed.add(best)
            self._admit(memory, history.neighbours(configs[best], _NEIGHBOURS))
        return bool(memory.pool)

    def _relatives(self, history: History, scale: int) -> Iterator[Config]:
        """Variations on the task's best configs, and the best of similar tasks."""
        ranked = [trial.config for trial in history.leaders(len(history.observations))]
        champions = list({config["template"]: config for config in reversed(ranked)}.values())
        for leader in ranked[:scale]:
            yield from history.neighbours(leader, _NEIGHBOURS)
        yield from history.offspring(ranked[:_PARENTS] + champions, scale * _MUTANTS)
        others = self._memories
        tuned = [
            (other.task, other.best) for other in others if other.best and other is not history
        ]
        yield from transfers(history.space, tuned, _TRANSFERS)

    def _admit(self, memory: _Memory, configs: Iterable[Config]) -> None:
        keyed = {config_key(config): config for config in configs}
        new = {
            key: config
            for key, config in keyed.items()
            if key not in memory.pool and memory.history.is_open(config)
        }
        rows = self._encoder.rows(memory.history.space, list(new.values()))
        # A copy lets the table go when most of its rows have left the pool.
        memory.pool.update(
            {key: (new[key], row.copy()) for key, row in zip(new, rows, strict=True)}
        )

    def _pick(self, memory: _Memory) -> Iterator[Proposal]:
        history, entries = memory.history, list(memory.pool.items())
        observed = history.observations[: len(memory.rows)]
        times = np.array([log_time(trial.time_s) for trial in observed])
        losses = labels(times)
        known = _informative(losses)
        rows = np.stack([row for _, (_, row) in entries] + [memory.rows[at] for at in known])
        expected, fitted = np.split(self._model.predict(rows), [len(entries)])
        if known.size:
            # The model gives losses only up to a constant for each task.
            expected += np.median(losses[known] - fitted)
        posterior: Posterior | None = None
        if len(known) >= _LEAST_KNOWN and (spread := losses[known].std()) > 0:
            level = losses[known].mean()
            untried, tried = np.split(rows[:, COORDINATES], [len(entries)])
            posterior = memory.process.posterior(tried, (losses[known] - level) / spread, untried)
            mean = _TREES * (expected - level) / spread + (1 - _TREES) * posterior.mean
            expected, best = level + spread * mean, (losses.min() - level) / spread
        picked: list[int] = []
        for _ in range(min(_PICKS, len(entries))):
            gains = posterior.expected_gain(mean, best) if posterior else -expected
            gains[picked] = -math.inf
            order = np.argsort(-gains, kind="stable").tolist()
            if not picked:
                memory.pool = dict(entries[at] for at in order[:_CARRIED])
            picked.append(order[0])
            yield Proposal(entries[order[0]][1][0], _forecast_s(expected[order[0]], losses, times))
            if posterior:
                posterior.promise(order[0])


def _informative(losses: Array) -> Array:
    if len(losses) <= _MOST_KNOWN:
        return np.arange(len(losses))
    newest = np.arange(len(losses))[-_MOST_KNOWN // 2 :]
    return np.r_[np.argsort(losses[: newest[0]], kind="stable")[: _MOST_KNOWN // 2], newest]


def _forecast_s(loss: float, losses: Array, log_times: Array) -> float | None:
    """The time of a trial with such a loss. Beyond the trials, a loss is taken as a log time."""
    timed = ~np.isnan(log_times)
    if not timed.any():
        return None
    known = np.sort(losses[timed])
    beyond = loss - np.clip(loss, known[0], known[-1])
    return math.exp(np.interp(loss, known, np.sort(log_times[timed])) + np.clip(beyond, -1, 3))
