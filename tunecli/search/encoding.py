"""A config as the row of numbers that the cost model sees."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import fields
from itertools import combinations, islice

import numpy as np

from tunecli.ops.task import Array
from tunecli.schedules.space import Family, Space
from tunecli.schedules.template import Config, Features, KnobValue
from tunecli.search.similarity import PROFILE_WIDTH, task_profile

KNOB_SLOTS = 128
PRODUCT_SLOTS = 45
FEATURE_WIDTH = len(fields(Features))
WIDTH = FEATURE_WIDTH + PROFILE_WIDTH + KNOB_SLOTS + PRODUCT_SLOTS
"""The template's features, the task's profile, the template and its knobs, and their products."""

_ESTIMATE = 0
"""The column with the logarithm of the estimate over that of the task's default."""
_FIRST_KNOB = FEATURE_WIDTH + PROFILE_WIDTH
_FIRST_PRODUCT = _FIRST_KNOB + KNOB_SLOTS
_MOST_WORDS = 16
"""A knob with more words than this is seen by their order, and not with a column for each."""
_LARGEST = 1e30
_ESTIMATE_RANGE = 3.0
_TRUST = 0.3
"""The share of an estimated slow-down that is believed before anything is measured.

The best configs are often ones that the estimate gets wrong, and full trust would hide them.
"""

COORDINATES = np.r_[_ESTIMATE, _FIRST_KNOB:_FIRST_PRODUCT]
"""The columns that say how far apart two configs of one task are."""


class Encoder:
    """Knobs of one name share columns across templates. Those beyond the slots are left out."""

    def __init__(self) -> None:
        self._knob_columns: dict[tuple[str, ...], int] = {}
        self._product_columns: dict[tuple[str, ...], int] = {}
        self._tables: dict[tuple[Space, str], list[tuple[int, int, Array]]] = {}

    def rows(self, space: Space, configs: Sequence[Config]) -> Array:
        rows = np.full((len(configs), WIDTH), np.nan, np.float32)
        rows[:, FEATURE_WIDTH:_FIRST_KNOB] = task_profile(space.task)
        features = np.array([[*vars(space.features(config)).values()] for config in configs])
        if configs:
            reference_s = space.features(space.defaults[0]).estimate_s if space.defaults else np.nan
            features[:, _ESTIMATE] = _log(features[:, _ESTIMATE]) - _log(np.array(reference_s))
            rows[:, :FEATURE_WIDTH] = np.clip(features, -_LARGEST, _LARGEST)
        for name, family in space.families.items():
            if own := [at for at, config in enumerate(configs) if config["template"] == name]:
                points = family.points([configs[at] for at in own])
                rows[own, _FIRST_KNOB:] = self._knobs(space, family, points)
        return rows

    def _knobs(self, space: Space, family: Family, points: Array) -> Array:
        numbers = np.full((len(points), WIDTH - _FIRST_KNOB), np.nan, np.float32)
        name = family.template.name
        if (column := _slot(self._knob_columns, ("template", name), KNOB_SLOTS)) is not None:
            numbers[:, column] = 1
        if (space, name) not in self._tables:
            self._tables[space, name] = list(self._terms(space, family))
        for column, knob, values in self._tables[space, name]:
            numbers[:, column] = np.nan_to_num(numbers[:, column]) + values[points[:, knob]]
        return numbers

    def _terms(self, space: Space, family: Family) -> Iterator[tuple[int, int, Array]]:
        """A column, a knob, and what each of the knob's choices adds to that column."""
        sizes = []
        for knob, (name, choices) in enumerate(family.knobs.items()):
            for trait, values in _traits(choices).items():
                if (column := _slot(self._knob_columns, (name, trait), KNOB_SLOTS)) is not None:
                    yield column, knob, values
                if trait == "log" and len(choices) > 2:
                    sizes.append((name, knob, values))
        # Threads in a block and elements in a tile are products. A template's features say more.
        for pair in () if has_estimate(space) else islice(combinations(sizes, 2), PRODUCT_SLOTS):
            names = tuple(name for name, _, _ in pair)
            if (column := _slot(self._product_columns, names, PRODUCT_SLOTS)) is not None:
                yield from ((KNOB_SLOTS + column, knob, values) for _, knob, values in pair)


def has_estimate(space: Space) -> bool:
    return any(0 < space.features(config).estimate_s < math.inf for config in space.defaults)


def analytic(rows: Array) -> Array:
    """Each row's log time over the default's, by the estimate alone. Zero where there is none."""
    return _TRUST * np.clip(np.nan_to_num(rows[:, _ESTIMATE]), -_ESTIMATE_RANGE, _ESTIMATE_RANGE)


def _slot(columns: dict[tuple[str, ...], int], key: tuple[str, ...], slots: int) -> int | None:
    if key not in columns and len(columns) < slots:
        columns[key] = len(columns)
    return columns.get(key)


def _log(values: Array) -> Array:
    return np.log(np.where((values > 0) & np.isfinite(values), values, np.nan))


def _traits(choices: Sequence[KnobValue]) -> dict[str, Array]:
    """By name, numbers with which kernels' times tend to go, for each choice of a knob."""
    words = [choice for choice in choices if isinstance(choice, str)]
    if not words:
        return _number_traits(choices)
    tiles = [word.split("x") for word in words if re.fullmatch(r"\d{1,9}(x\d{1,9}){1,3}", word)]
    if len(tiles) == len(choices) and len({len(tile) for tile in tiles}) == 1:
        sides = np.log2(np.maximum(np.array(tiles, float).T, 0.5))
        return {f"side {axis}": side for axis, side in enumerate(sides)}
    if len(choices) > _MOST_WORDS:
        return {"order": np.arange(len(choices), dtype=float)}
    return {f"is {word!r}": np.eye(len(choices))[at] for at, word in enumerate(choices)}


def _number_traits(choices: Sequence[KnobValue]) -> dict[str, Array]:
    sizes = [choice for choice in choices if isinstance(choice, int) and 0 <= choice < 2**62]
    if len(sizes) < len(choices):
        return {"order": np.argsort(np.argsort(np.array(choices, object))).astype(float)}
    whole = np.array(sizes, np.int64)
    traits = {"log": np.log2(np.maximum(whole, 0.5))}
    # Vectors, warps and cache lines come in powers of two, so a size that they divide wastes less.
    if (uneven := whole & (whole - 1) != 0).any() and len(sizes) > 2:
        traits["uneven"] = uneven.astype(float)
        if whole.max() > 16:
            traits["alignment"] = np.log2(np.maximum(whole & -whole, 1))
    return traits
