"""What is known of one task's space: what was tried, how it did, and what is left."""

import math
import zlib
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeAlias

import numpy as np

from tunecli.ops.task import Task
from tunecli.schedules.space import Space
from tunecli.schedules.template import Config

ConfigKey: TypeAlias = tuple[object, ...]

_DRAWS = 100
_STREAMS = 2
"""After so many misses in a row from each, sampling gives way to walking the space in order."""
_WALK = 100_000
"""Rejections in a row after which the rest of a space is taken to be rejected too."""
_REASONS = 20
_SPREAD_DRAWS = 32
_BROODS = (2, 16, 128)
"""Multiples of the offspring wanted that are bred in turn, until enough pass the sieve."""
_GAIN = 0.99
"""A new best must be below this share of the last one to count as progress."""


def config_key(config: Config) -> ConfigKey:
    return tuple(map(config.__getitem__, sorted(config)))


@dataclass(frozen=True, slots=True)
class Observation:
    config: Config
    time_s: float | None
    """None for a config that failed."""


class History:
    def __init__(self, space: Space, seed: int) -> None:
        self.space = space
        # Each task has its own stream, so its configs do not depend on the scheduler's timing.
        self.rng = np.random.default_rng([seed, zlib.crc32(space.task.name.encode())])
        self.observations: list[Observation] = []
        self.best: Config | None = None
        self.best_s = math.inf
        self.since_gain = 0
        self.rejections: Counter[str] = Counter()
        self.openers: deque[Config] = deque()
        """Configs to try before any strategy is asked."""
        self._gain_s = math.inf
        self._taken: set[ConfigKey] = set()
        self._cursor = 0
        self._samples = space.samples(self.rng)

    @property
    def task(self) -> Task:
        return self.space.task

    @property
    def walked(self) -> bool:
        """Whether every config is known to be taken or rejected."""
        return self._cursor >= self.space.size

    def take(self, config: Config) -> None:
        """Mark a config as tried or in flight, so that it is never proposed again."""
        self._taken.add(config_key(config))

    def observe(self, config: Config, time_s: float | None) -> None:
        self.take(config)
        self.observations.append(Observation(config, time_s))
        self.since_gain += 1
        if time_s is not None and time_s < self.best_s:
            self.best, self.best_s = config, time_s
            if time_s < self._gain_s * _GAIN:
                self._gain_s, self.since_gain = time_s, 0

    def leaders(self, count: int) -> list[Observation]:
        """The fastest configs, the best first."""
        timed = [one for one in self.observations if one.time_s is not None]
        return sorted(timed, key=lambda one: one.time_s or 0.0)[:count]

    def is_taken(self, config: Config) -> bool:
        return config_key(config) in self._taken

    def is_open(self, config: Config) -> bool:
        """Whether a config is worth a trial."""
        if self.is_taken(config):
            return False
        reason = self.space.rejects(config)
        if reason is not None:
            known = reason in self.rejections or len(self.rejections) < _REASONS
            self.rejections[reason if known else "other reasons"] += 1
        return reason is None

    def draw(self) -> Config | None:
        """A random open config, or None where they have become too rare to hit."""
        for _ in range(_STREAMS if self.space.size else 0):
            for config in islice(self._samples, _DRAWS):
                if self.is_open(config):
                    return config
            # Where valid points are costly to find, a stream repeats a few. A new one has others.
            self._samples = self.space.samples(self.rng)
        return None

    def walk(self) -> Config | None:
        """The first open config in the space's own order, or None where there is none."""
        misses = 0
        while misses < _WALK and not self.walked:
            if self.is_open(config := self.space[self._cursor]):
                return config
            misses += not self.is_taken(config)
            self._cursor += 1
        return None

    def spread(self) -> Iterator[Config]:
        """Open configs that share as few choices as they can with those before them."""
        earlier = [trial.config for trial in self.observations]

        def likeness(config: Config) -> float:
            return sum(2.7 ** len(config.items() & other.items()) for other in earlier)

        while drawn := list(islice(iter(self.draw, None), _SPREAD_DRAWS)):
            earlier.append(min(drawn, key=likeness))
            yield earlier[-1]

    def neighbours(self, config: Config, most: int) -> list[Config]:
        """A sample of the points that differ in one knob. Some may be rejected."""
        return self.space.neighbours(config, lambda points: self.rng.permutation(points)[:most])

    def offspring(self, parents: Sequence[Config], count: int) -> Iterator[Config]:
        """About `count` crosses of the parents, with a few knobs changed. Some may be rejected."""
        for name, family in self.space.families.items():
            kin = family.points([parent for parent in parents if parent["template"] == name])
            if not kin.size:
                continue
            sizes = np.array([*map(len, family.knobs.values())])
            wanted = math.ceil(count * len(kin) / len(parents))
            for brood in _BROODS:
                shape = brood * wanted, len(sizes)
                first, second = kin[np.sort(self.rng.integers(len(kin), size=(2, shape[0])), 0)]
                points = np.where(self.rng.random(shape) < 0.25, second, first)
                near = self.rng.random(shape) < 0.5
                steps = np.where(
                    near, self.rng.choice([-1, 1], shape), self.rng.integers(sizes, size=shape)
                )
                changed = self.rng.random(shape) < 2.5 / max(int((sizes > 1).sum()), 4)
                points = (points + changed * steps) % sizes
                points = self.space.sieve(family, points[(points != first).any(axis=1)])
                if len(points) >= wanted / 2:
                    break
            yield from family.configs(points[:wanted])

    def mutate(self, config: Config, knobs: int = 1) -> Config:
        """Change some knobs, mostly to the choice next door. The result may be rejected."""
        choices = self.space.families[config["template"]].knobs
        free = [name for name in choices if len(choices[name]) > 1]
        changed = dict(config)
        for index in self.rng.permutation(len(free))[:knobs]:
            options = choices[free[index]]
            at = options.index(config[free[index]])
            near, side = self.rng.random(2)
            step = (1 if side < 0.5 else -1) if near < 0.5 else 1 + int(side * (len(options) - 1))
            changed[free[index]] = options[(at + step) % len(options)]
        return changed

    def cross(self, first: Config, second: Config) -> Config:
        """Each knob from either parent. Parents of different templates give the first."""
        if first["template"] != second["template"]:
            return first
        sides = self.rng.random(len(first))
        return {
            name: (first if side < 0.5 else second)[name]
            for name, side in zip(first, sides, strict=True)
        }
