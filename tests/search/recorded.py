"""Timings of real convolution and matmul kernels, as spaces that a strategy can search.

They were taken on one Zen 5 core by `examples/benchmarks/search_replay.py record --threads 1`. The
file also holds the knobs and features of that day, so it outlives changes to the templates. A
line with a task and its templates' knobs comes before that task's configs, each of which is a
template, its knobs' values, its features, and its time over the default's.
"""

import gzip
import json
import math
from pathlib import Path

from tests.simulation import Toy
from tunecli.ops.codec import decode_task
from tunecli.schedules.space import Space
from tunecli.schedules.template import Features
from tunecli.search.history import config_key


class RecordedSpace(Space):
    def __init__(self, task, target, knobs):
        templates = [_template(name, choices) for name, choices in knobs.items()]
        super().__init__(task, target, templates)
        self.configs, self.size, self._recorded = [], 0, {}

    def add(self, template, values, features, time):
        family = self.families[template]
        config = {**family[0], **dict(zip(family.knobs, values, strict=True))}
        features = Features(*(math.nan if one is None else one for one in features))
        self._recorded[config_key(config)] = features, time
        self.configs.append(config)
        self.size += 1

    @property
    def defaults(self):
        return self.configs[:1]

    def __getitem__(self, index):
        return self.configs[index]

    def sample(self, rng):
        return self.configs[rng.integers(self.size)]

    def rejects(self, config):
        return None if config_key(config) in self._recorded else "not recorded"

    def features(self, config):
        return self._recorded[config_key(config)][0]

    def time_of(self, config):
        return self._recorded[config_key(config)][1]


def _template(name, choices):
    members = {"name": name, "knobs": lambda *_: choices, "supports": lambda *_: True}
    return type(name, (Toy,), members)()


def recorded_spaces(target):
    spaces = []
    with gzip.open(Path(__file__).parent / "samples" / "timings.jsonl.gz") as file:
        for line in map(json.loads, file):
            if isinstance(line, dict):
                spaces.append(RecordedSpace(decode_task(line["task"]), target, line["knobs"]))
            else:
                spaces[-1].add(*line)
    return spaces
