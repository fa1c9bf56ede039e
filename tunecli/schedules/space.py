"""The configs of one task, over every template that supports it."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from tunecli.errors import UnsupportedError
from tunecli.ops.task import Array, Task, with_typical
from tunecli.schedules.template import Config, Features, Knobs, KnobValue, Template, can_compute
from tunecli.sizes import MOST_SIZE, substitute
from tunecli.targets.target import CpuTarget, Target

_DEFAULT_STARTS = 4
_DEFAULT_SCAN = 20_000
_MANY_THREADS = 16
_LARGE_CALL_BYTES = 4 << 20
"""A large call has this much more data than a typical one, which is more than a core's caches."""


@dataclass(frozen=True)
class Family:
    """One template's part of a space."""

    template: Template[Any, Any]
    knobs: Knobs

    @cached_property
    def size(self) -> int:
        return math.prod(len(choices) for choices in self.knobs.values())

    def __getitem__(self, index: int) -> Config:
        config: dict[str, Any] = {"template": self.template.name, "version": self.template.version}
        for name, choices in self.knobs.items():
            index, choice = divmod(index, len(choices))
            config[name] = choices[choice]
        return config

    @cached_property
    def positions(self) -> dict[str, dict[KnobValue, int]]:
        """Where each choice stands among its knob's. A point is a config as a row of these."""
        return {
            name: {choice: at for at, choice in enumerate(choices)}
            for name, choices in self.knobs.items()
        }

    def points(self, configs: Sequence[Config]) -> Array:
        columns = [[at[config[name]] for config in configs] for name, at in self.positions.items()]
        return np.array(columns, np.int64).reshape(len(columns), len(configs)).T

    def configs(self, points: Array) -> list[Config]:
        names = ("template", "version", *self.knobs)
        columns: list[list[Any]] = [[self.template.name], [self.template.version]]
        columns = [column * len(points) for column in columns]
        for choices, column in zip(self.knobs.values(), points.T.tolist(), strict=True):
            columns.append([choices[at] for at in column])
        return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


class Space:
    """An indexable space of named knobs. Some of its points are rejected: ask `rejects`.

    Methods let a template's exceptions through, for the caller to record.
    """

    def __init__(self, task: Task, target: Target, templates: Sequence[Template[Any, Any]]) -> None:
        self.task = task
        self.target = target
        able = [template for template in templates if can_compute(template, task, target)]
        self.families = {
            template.name: Family(template, template.knobs(task.typical, target))
            for template in [one for one in able if one.exclusive] or able
        }
        if not self.families:
            raise UnsupportedError(
                f"no template computes {task.name} on the {target.kind} target; "
                "use another dtype or target, or add a template with --plugin"
            )
        self.size = sum(family.size for family in self.families.values())

    def __getitem__(self, index: int) -> Config:
        for family in self.families.values():
            if index < family.size:
                return family[index]
            index -= family.size
        raise IndexError(index)

    def __contains__(self, config: Config) -> bool:
        family = self.families.get(config.get("template", ""))
        return (
            family is not None
            and config.get("version") == family.template.version
            and config.keys() == {"template", "version", *family.knobs}
            and all(config[name] in choices for name, choices in family.knobs.items())
        )

    def template(self, config: Config) -> Template[Any, Any]:
        return self.families[config["template"]].template

    def rejects(self, config: Config) -> str | None:
        return self.template(config).rejects(self.task.typical, config, self.target)

    def features(self, config: Config) -> Features:
        return self.template(config).features(self.task.typical, config, self.target)

    def sieve(self, family: Family, points: Array) -> Array:
        """The points less those that a quick test of them all at once rules out."""
        return points

    def sample(self, rng: np.random.Generator) -> Config:
        """A random point. Each template is as likely as another, whatever its size."""
        families = [family for family in self.families.values() if family.size]
        family = families[rng.integers(len(families))]
        return family[int(rng.integers(family.size))]

    def samples(self, rng: np.random.Generator) -> Iterator[Config]:
        """Random points without end, for a search. A space may leave out some that it rejects."""
        while True:
            yield self.sample(rng)

    def neighbours(
        self, config: Config, choose: Callable[[Array], Array] = np.asarray
    ) -> list[Config]:
        """Those that differ in one knob and pass the sieve. `choose` picks among their points."""
        family = self.families[config["template"]]
        (point,), sizes = family.points([config]), [*map(len, family.knobs.values())]
        knobs = np.repeat(np.arange(len(sizes)), sizes)
        points = np.tile(point, (len(knobs), 1))
        points[np.arange(len(knobs)), knobs] = [at for size in sizes for at in range(size)]
        return family.configs(choose(self.sieve(family, points[(points != point).any(axis=1)])))

    def current(self, config: Config) -> Config | None:
        """A stored config in today's version, or None where it is stale or does not apply."""
        family = self.families.get(config.get("template", ""))
        if family is None:
            return None
        version = config.get("version")
        if isinstance(version, int) and version < family.template.version:
            migrated = family.template.migrate(config)
            config = {**(migrated or {}), "version": family.template.version}
        if config in self and self.rejects(config) is None:
            return config
        large = self._large
        return config if large and config in large and large.rejects(config) is None else None

    def nearest(self, config: Config) -> Config | None:
        """The point most like another task's config, or None where that one is rejected."""
        family = self.families.get(config.get("template", ""))
        if family is None or not family.size or config.get("version") != family.template.version:
            return None
        chosen = {
            name: _closest(config.get(name), choices) for name, choices in family.knobs.items()
        }
        return self.current({**family[0], **chosen})

    @cached_property
    def defaults(self) -> tuple[Config, ...]:
        """Each template's best config by its analytic estimate, the best of them first.

        An open task's typical size is often a guess, so its defaults also suit a large call. They
        may then have choices that the knobs offer only at that size.
        """
        found = (self._descend(family) for family in self.families.values())
        configs, cost, large = [config for config in found if config], self._estimate, self._large
        if large is not None:

            def cost(config: Config) -> float:
                return self._estimate(config) * large._estimate(config)

            for name, family in large.families.items():
                own = [config for config in configs if config["template"] == name]
                start = large.nearest(own[0]) if own else None
                start = start or large._descend(family)
                if start and cost(start := large._improved(start, cost)) < min(
                    map(cost, own), default=math.inf
                ):
                    configs = [*(config for config in configs if config not in own), start]
        return tuple(sorted(configs, key=cost))

    @cached_property
    def _large(self) -> "Space | None":
        """The space of the same task in a large call, if it can have one."""
        task, nbytes = self.task, self.task.nbytes
        if not task.symbols or self.size <= 1:
            return None
        for doublings in range(1, MOST_SIZE.bit_length()):
            sizes = {
                one.name: min(max(one.typical, 1) << doublings, one.most) for one in task.symbols
            }
            if substitute(nbytes, sizes) >= task.typical.nbytes + _LARGE_CALL_BYTES:
                break
        # Symbols may depend on one another, so that no call has these sizes.
        with suppress(ValueError):
            large = with_typical(task, sizes)
            if large.typical.possible and large.typical.flops > task.typical.flops:
                return Space(large, self.target, [one.template for one in self.families.values()])
        return None

    def _estimate(self, config: Config) -> float:
        if (key := frozenset(config.items())) not in self._estimates:
            estimate = self.features(config).estimate_s
            self._estimates[key] = math.inf if math.isnan(estimate) else estimate
        return self._estimates[key]

    @cached_property
    def _estimates(self) -> dict[Hashable, float]:
        """Descents from several starts meet, and each ends by trying its last steps again."""
        return {}

    def _is_better(self, config: Config, cost: Callable[[Config], float], least: float) -> bool:
        if frozenset(config.items()) in self._estimates:
            return cost(config) < least and self.rejects(config) is None
        return self.rejects(config) is None and cost(config) < least

    def _descend(self, family: Family) -> Config | None:
        """Coordinate descent on the estimate, from a few fixed starts."""
        # A stride that shares no factor with the size visits every point, well spread out.
        stride = int(family.size * 0.618) + 1
        while math.gcd(stride, family.size) > 1 and family.size:
            stride += 1
        steps = range(min(family.size, _DEFAULT_SCAN))
        points = (family[step * stride % family.size] for step in steps)
        starts = [*islice((point for point in points if not self.rejects(point)), _DEFAULT_STARTS)]
        if isinstance(self.target, CpuTarget) and self.target.threads > _MANY_THREADS:
            # A kernel may leave threads idle, so it need never be slower than one for fewer.
            fewer = Space(self.task, replace(self.target, threads=_MANY_THREADS), [family.template])
            known = (fewer._descend(other) for other in fewer.families.values())
            starts += [
                start for start in known if start and start in self and not self.rejects(start)
            ]
        ends = [self._improved(start, self._estimate) for start in starts]
        return min(ends, key=self._estimate, default=None)

    def _improved(self, best: Config, cost: Callable[[Config], float]) -> Config:
        """Changes one knob at a time for as long as that lowers the cost."""
        least, improved = cost(best), True
        while improved:
            improved = False
            for name, choices in self.families[best["template"]].knobs.items():
                for config in [
                    {**best, name: choice} for choice in choices if choice != best[name]
                ]:
                    if self._is_better(config, cost, least):
                        best, least, improved = config, cost(config), True
        return best


def _closest(wanted: object, choices: Sequence[KnobValue]) -> KnobValue:
    numbers = [choice for choice in choices if isinstance(choice, int)]
    if isinstance(wanted, int) and numbers:
        return min(numbers, key=lambda number: abs(number - wanted))
    return next((choice for choice in choices if choice == wanted), choices[0])
