"""A config as the row of numbers that the cost model sees."""

import math
import re
import zlib
from collections.abc import Sequence
from dataclasses import fields
from functools import lru_cache

import numpy as np

from tunecli.ops.task import Array
from tunecli.schedules.space import Space
from tunecli.schedules.template import Config, Features, KnobValue
from tunecli.search.similarity import PROFILE_WIDTH, task_profile

KNOB_SLOTS = 32
FEATURE_WIDTH = len(fields(Features))
WIDTH = FEATURE_WIDTH + PROFILE_WIDTH + 1 + KNOB_SLOTS
"""The template's features, the task's profile, the template, and the knobs."""

_ESTIMATE = 0
"""The column with the logarithm of the estimate over that of the task's default."""
_FIRST_KNOB = WIDTH - KNOB_SLOTS
_FIRST_WORD = 1000.0
"""A knob's column is at least this where its choice is a word, and less where it is a size."""
_LARGEST = 1e30
_ESTIMATE_RANGE = 3.0
_TRUST = 0.3
"""The share of an estimated slow-down that is believed before anything is measured.

The best configs are often ones that the estimate gets wrong, and full trust would hide them.
"""


class Encoder:
    """Knobs of one name share a column across templates. Those beyond the slots are left out."""

    def __init__(self) -> None:
        self._columns: dict[tuple[str, int], int] = {}

    def rows(self, space: Space, configs: Sequence[Config]) -> Array:
        reference = _log_estimate(space.features(space.defaults[0])) if space.defaults else math.nan
        task = task_profile(space.task)
        rows = []
        for config in configs:
            features = space.features(config)
            row = [*vars(features).values(), *task, _code(config["template"])]
            row[_ESTIMATE] = _log_estimate(features) - reference
            row += [math.nan] * KNOB_SLOTS
            for name in space.families[config["template"]].knobs:
                for part, number in enumerate(_numbers(config[name])):
                    if (column := self._column((name, part))) is not None:
                        row[column] = number
            rows.append(row)
        table = np.array(rows, dtype=np.float64).reshape(len(configs), WIDTH)
        return np.clip(table, -_LARGEST, _LARGEST).astype(np.float32)

    def _column(self, knob: tuple[str, int]) -> int | None:
        if knob not in self._columns and len(self._columns) < KNOB_SLOTS:
            self._columns[knob] = _FIRST_KNOB + len(self._columns)
        return self._columns.get(knob)


def analytic(rows: Array) -> Array:
    """Each row's log time over the default's, by the estimate alone. Zero where there is none."""
    return _TRUST * np.clip(np.nan_to_num(rows[:, _ESTIMATE]), -_ESTIMATE_RANGE, _ESTIMATE_RANGE)


def _log_estimate(features: Features) -> float:
    return math.log(features.estimate_s) if 0 < features.estimate_s < math.inf else math.nan


@lru_cache(maxsize=4096)
def _numbers(value: KnobValue) -> tuple[float, ...]:
    """Sizes by their logarithm, each of `6x4` apart, and any other word far from all of them."""
    if not isinstance(value, str):
        return (math.copysign(math.log2(1 + abs(value)), value),)
    if re.fullmatch(r"[0-9]{1,9}(x[0-9]{1,9}){1,3}", value):
        return tuple(math.log2(1 + int(size)) for size in value.split("x"))
    return (_code(value),)


def _code(word: str) -> float:
    return _FIRST_WORD + zlib.crc32(word.encode()) % 65536
