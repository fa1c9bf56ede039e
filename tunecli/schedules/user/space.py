"""The configs of a user's kernel: the product of its parameters, less what is ruled out."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from tunecli.errors import UsageError
from tunecli.ops.task import Array, Task
from tunecli.ops.user_kernel import TEMPLATE_PREFIX, UserKernel, Value
from tunecli.schedules.space import Family, Space
from tunecli.schedules.template import Config, Features, Knobs, Template
from tunecli.schedules.user.expressions import Expression
from tunecli.targets.target import CudaTarget, Target

_MOST_POINTS = 1 << 18
"""Partial configs that are kept at once. A space with no more than this is listed whole."""
_MOST_SLOW_TESTS = 20_000
_MOST_SLOW_STEPS = 2_000_000
"""Of a condition that has no columnwise form, in one sieving."""
_ATTEMPTS = 8
_PATIENCE_S = 5.0
_SAMPLES_A_STOCK = 4096
_NO_FEATURES = Features()


class _Condition:
    def __init__(self, text: str, knobs: Knobs) -> None:
        self.expression = Expression(text, knobs, "the condition")
        self.places = [list(knobs).index(name) for name in self.expression.names]
        self._choices = {name: knobs[name] for name in self.expression.names}
        self._columns = [_column(choices) for choices in self._choices.values()]
        self._holds_for = lru_cache(maxsize=1 << 16)(self._evaluate)

    def holds(self, config: Config) -> bool:
        return self._holds_for(*[config[name] for name in self._choices])

    def quick_sieve(self, points: Array) -> Array | None:
        """The points that may satisfy it, or None where it has no columnwise form."""
        columns = (
            column[points[:, at]] for at, column in zip(self.places, self._columns, strict=True)
        )
        kept = self.expression.may_hold(dict(zip(self._choices, columns, strict=True)))
        return None if kept is None else points[np.broadcast_to(kept, len(points))]

    def sieve(self, points: Array) -> tuple[Array, bool]:
        """The points that may satisfy it, and whether none that does was left out."""
        if (kept := self.quick_sieve(points)) is not None:
            return kept, True
        cases, case_of = np.unique(points[:, self.places], axis=0, return_inverse=True)
        tested = np.arange(len(cases))
        if len(cases) > _MOST_SLOW_TESTS:
            tested = np.unique(case_of[:_MOST_SLOW_TESTS])
        verdicts, choices = np.zeros(len(cases), bool), list(self._choices.values())
        steps = self.expression.steps_taken
        for count, case in enumerate(tested):
            if self.expression.steps_taken - steps > _MOST_SLOW_STEPS:
                tested = tested[:count]
                break
            values = (choices[at][index] for at, index in enumerate(cases[case]))
            verdicts[case] = self._holds_for(*values)
        return points[verdicts[case_of.ravel()]], len(tested) == len(cases)

    def _evaluate(self, *values: Value) -> bool:
        try:
            return bool(self.expression.value(dict(zip(self._choices, values, strict=True))))
        except ZeroDivisionError:
            return False


def _column(choices: Sequence[Value]) -> Array:
    return np.array(choices, object if any(isinstance(v, str) for v in choices) else float)


def _device_limits(task: UserKernel, target: Target) -> Iterator[str]:
    """As conditions, so that no trial is spent on a block that the GPU cannot start."""
    if task.block and isinstance(target, CudaTarget):
        yield f"{' * '.join(f'({side})' for side in task.block)} <= {target.threads_per_block}"
        yield f"({task.shared_bytes}) <= {target.shared_bytes}"


class _Parameters(Template[UserKernel, Any]):
    """Named after the function, so that a config can seed only a kernel of the same name."""

    def __init__(self, task: UserKernel, target: Target) -> None:
        vars(self).update(name=TEMPLATE_PREFIX + task.function, target_kind=target.kind)

    def supports(self, task: Task, target: Target) -> bool:
        return True

    def knobs(self, task: UserKernel, target: Target) -> Knobs:
        return {parameter.name: parameter.values for parameter in task.parameters}

    def emit(self, k: Any, task: UserKernel, config: Config, target: Target) -> None:
        raise TypeError(f"{task.function} is built by its own compiler")


class UserSpace(Space):
    """A point is a row of indices into the parameters' values."""

    task: UserKernel

    def __init__(self, task: UserKernel, target: Target) -> None:
        super().__init__(task, target, [_Parameters(task, target)])
        (self.family,) = self.families.values()
        texts = (*task.conditions, *_device_limits(task, target))
        self._conditions = [_Condition(text, self.family.knobs) for text in texts]
        self._culprit: str | None = None
        self._stock, self._whole = self._first_stock()
        if self._whole:
            self.size = len(self._stock)

    def __getitem__(self, index: int) -> Config:
        if self._whole:
            return self.family.configs(self._stock[index : index + 1])[0]
        return self.family[index]

    def rejects(self, config: Config) -> str | None:
        for condition in self._conditions:
            if not condition.holds(config):
                return condition.expression.text
        return None

    def features(self, config: Config) -> Features:
        return _NO_FEATURES

    def sieve(self, family: Family, points: Array) -> Array:
        for condition in self._conditions:
            if (kept := condition.quick_sieve(points)) is not None:
                points = kept
        return points

    def samples(self, rng: np.random.Generator) -> Iterator[Config]:
        """A vast space is sampled anew now and then, as that costs as much as many trials."""
        stock = self._stock
        while len(stock):
            if not self._whole and len(fresh := self._join(rng)[0]):
                stock = fresh
            for _ in range(math.ceil(_SAMPLES_A_STOCK / len(stock))):
                shuffled = stock[rng.permutation(len(stock))]
                for start in range(0, len(shuffled), 256):
                    yield from self.family.configs(shuffled[start : start + 256])

    @cached_property
    def defaults(self) -> tuple[Config, ...]:
        """The parameters' own defaults, or where those are ruled out the nearest config."""
        wanted = {**self.family[0], **self.wanted_default}
        if self.rejects(wanted) is None:
            return (wanted,)
        gaps = np.abs(self._stock - self.family.points([wanted]))
        order = np.lexsort((gaps.sum(axis=1), np.count_nonzero(gaps, axis=1)))
        nearest = (self.family.configs(self._stock[[index]])[0] for index in order)
        valid = next((config for config in nearest if self.rejects(config) is None), None)
        return () if valid is None else (valid,)

    @property
    def wanted_default(self) -> dict[str, Value]:
        return {parameter.name: parameter.default for parameter in self.task.parameters}

    def default(self) -> Config:
        """Raises UsageError, naming the condition at fault, where the space is empty."""
        if self.defaults:
            return self.defaults[0]
        culprit = self._culprit or self.rejects(self.family[0])
        scope = "no config" if self._whole else "no config among those that were sampled"
        raise UsageError(
            f"the conditions of {self.task.function} leave {scope}: {culprit!r} rules out all "
            "that the others allow; correct it, or give the parameters more values"
        )

    def _first_stock(self) -> tuple[Array, bool]:
        rng = np.random.default_rng(0)
        give_up_at = time.monotonic() + _PATIENCE_S
        for _ in range(_ATTEMPTS):
            points, whole, self._culprit = self._join(rng)
            if whole or len(points) or time.monotonic() > give_up_at:
                break
        return points, whole

    def _join(self, rng: np.random.Generator) -> tuple[Array, bool, str | None]:
        """Valid points, whether they are all, and the condition that left none, if one did.

        Parameters are added one at a time, and each condition is applied as soon as it can be, so
        the work follows the valid points and not the whole product.
        """
        sizes = [len(choices) for choices in self.family.knobs.values()]
        points, whole = np.zeros((1, len(sizes)), np.min_scalar_type(-max(sizes))), True
        added: set[int] = set()

        def add(places: Sequence[int]) -> None:
            nonlocal points, whole
            for place in (place for place in places if place not in added):
                count = len(points) * sizes[place]
                whole = whole and count <= _MOST_POINTS
                few = count <= _MOST_POINTS
                pairs = np.arange(count) if few else rng.integers(count, size=_MOST_POINTS)
                parents, values = np.divmod(pairs, sizes[place])
                points = points[parents]
                points[:, place] = values
                added.add(place)

        def growth(condition: _Condition) -> int:
            return math.prod(sizes[place] for place in condition.places if place not in added)

        waiting = list(self._conditions)
        while waiting:
            condition = min(waiting, key=growth)
            waiting.remove(condition)
            add(condition.places)
            points, all_tested = condition.sieve(points)
            whole = whole and all_tested
            if not len(points):
                return points, whole, condition.expression.text
        add(range(len(sizes)))
        return points[np.lexsort(points.T)] if whole else points, whole, None


class RecordedSpace(UserSpace):
    """Only the configs of a table, each of which has a time in seconds, or None if it failed."""

    def __init__(
        self, task: UserKernel, target: Target, times_s: Mapping[tuple[Value, ...], float | None]
    ) -> None:
        self._times_s = times_s
        super().__init__(task, target)
        self._listed = np.sort(_keys(self._stock))

    def time_of(self, config: Config) -> float | None:
        return self._times_s[self._row(config)]

    def rejects(self, config: Config) -> str | None:
        return None if self._row(config) in self._times_s else "not recorded"

    def sieve(self, family: Family, points: Array) -> Array:
        keys = _keys(points)
        places = np.searchsorted(self._listed, keys) % len(self._listed)
        return points[self._listed[places] == keys]

    def _row(self, config: Config) -> tuple[Value, ...]:
        return tuple([config[name] for name in self.family.knobs])

    def _first_stock(self) -> tuple[Array, bool]:
        columns = zip(self.family.positions.values(), zip(*self._times_s, strict=True), strict=True)
        return np.array([[at[value] for value in column] for at, column in columns]).T, True


def _keys(points: Array) -> Array:
    """A hash of each point. A collision only lets a point through to the exact test."""
    return points.astype(np.uint64) @ np.cumprod(np.full(points.shape[1], 1_000_003, np.uint64))
