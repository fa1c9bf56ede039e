"""A config as the row of numbers that the cost model sees."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import fields

import numpy as np

from tunecli.ops.task import Array
from tunecli.schedules.space import Space
from tunecli.schedules.template import Config, Features, KnobValue
from tunecli.search.similarity import PROFILE_WIDTH, task_profile

KNOB_SLOTS = 32
FEATURE_WIDTH = len(fields(Features))
WIDTH = FEATURE_WIDTH + PROFILE_WIDTH + 1 + KNOB_SLOTS
"""The template's features, the task's profile, the template, and the knobs."""

ESTIMATE = 0
"""The column with the logarithm of the estimate over that of the task's default."""
FIRST_KNOB = WIDTH - KNOB_SLOTS
TEMPLATE = FIRST_KNOB - 1
_LARGEST = 1e30
_ESTIMATE_RANGE = 3.0


class Encoder:
    """Knobs of one name share a column across templates. Those beyond the slots are left out."""

    def __init__(self) -> None:
        self._columns: dict[str, int] = {}

    def rows(self, space: Space, configs: Sequence[Config]) -> Array:
        reference = _log_estimate(space.features(space.defaults[0])) if space.defaults else math.nan
        task = task_profile(space.task)
        rows = []
        for config in configs:
            features = space.features(config)
            row = [*vars(features).values(), *task, _code(config["template"])]
            row[ESTIMATE] = _log_estimate(features) - reference
            row += [math.nan] * KNOB_SLOTS
            for name in space.families[config["template"]].knobs:
                if (column := self._column(name)) is not None:
                    row[column] = _code(config[name])
            rows.append(row)
        table = np.array(rows, dtype=np.float64).reshape(len(configs), WIDTH)
        return np.clip(table, -_LARGEST, _LARGEST).astype(np.float32)

    def _column(self, knob: str) -> int | None:
        if knob not in self._columns and len(self._columns) < KNOB_SLOTS:
            self._columns[knob] = FIRST_KNOB + len(self._columns)
        return self._columns.get(knob)


def analytic(rows: Array) -> Array:
    """Each row's log time over the default's, by the estimate alone. Zero where there is none."""
    return np.clip(np.nan_to_num(rows[:, ESTIMATE]), -_ESTIMATE_RANGE, _ESTIMATE_RANGE)


def _log_estimate(features: Features) -> float:
    return math.log(features.estimate_s) if 0 < features.estimate_s < math.inf else math.nan


def _code(value: KnobValue) -> float:
    return zlib.crc32(value.encode()) % 65536 if isinstance(value, str) else float(value)
