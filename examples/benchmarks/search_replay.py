"""How many trials each strategy needs to come within 3% of the best known config.

    python examples/benchmarks/search_replay.py record timings.jsonl
    python examples/benchmarks/search_replay.py replay timings.jsonl

`record` times each task's defaults and a random sample of its configs, and then the fastest again
for longer, so that luck does not set the goal. `replay` offers each strategy only the recorded
configs, one task at a time with a new cost model. The sample is not enriched with any search's
finds, which would make good configs commoner than they are and point the way to the best.
"""

import argparse
import json
import math
import sys
import threading
from contextlib import closing
from operator import truediv
from pathlib import Path
from statistics import mean, median

from tunecli.api import list_tasks
from tunecli.measure.connect import open_measurer
from tunecli.measure.protocol import MeasureOptions
from tunecli.ops.codec import decode_task, encode_task
from tunecli.schedules.registry import space_for, templates
from tunecli.schedules.space import Space
from tunecli.search.history import History, config_key
from tunecli.search.replay import replay
from tunecli.targets.codec import decode_target, encode_target

WORKLOADS = (
    "matmul:m=128,k=384,n=1536",
    "matmul:m=127,k=509,n=251",
    "conv2d:h=224,w=224,ci=3,co=64,k=7,stride=2,pad=3",
    "conv2d:h=56,w=56,ci=64,co=64,k=3,stride=1,pad=1",
    "conv2d:h=56,w=56,ci=64,co=256,k=1",
    "conv2d:h=14,w=14,ci=256,co=256,k=3,stride=1,pad=1",
    "conv2d:h=7,w=7,ci=512,co=512,k=3,stride=1,pad=1",
)
GOAL = 1.03
TARGET_RATIO = 1 / 3
RETIMED = 48
GROUP = 12
FIRST_TIMING_S, SECOND_TIMING_S = 0.3, 2.0


def record_task(measurer, task, samples):
    """Each config's time over the default's, or None for one that fails."""
    history = History(space_for(task, measurer.target), seed=0)
    default = history.space.defaults[0]
    history.observe(default, 1.0)

    def timed(configs, seconds):
        for start in range(0, len(configs), GROUP):
            group = configs[start : start + GROUP]
            base, *results = measurer.compare(task, [default, *group], seconds, math.inf)
            for config, result in zip(group, results, strict=True):
                ratios = list(map(truediv, result.times_s, base.times_s))
                yield config, median(ratios) if ratios else None

    drawn = [*history.space.defaults, *(history.draw() for _ in range(samples))]
    fresh = {config_key(one): one for one in drawn if one and history.is_open(one)}
    for config, ratio in timed(list(fresh.values()), FIRST_TIMING_S):
        history.observe(config, ratio)
    fastest = [one.config for one in history.leaders(RETIMED) if one.config != default]
    again = {config_key(config): ratio for config, ratio in timed(fastest, SECOND_TIMING_S)}
    return [
        [one.config, again.get(config_key(one.config), one.time_s)] for one in history.observations
    ]


def record(arguments):
    measurer = open_measurer("llvm", arguments.threads, MeasureOptions(), threading.Event())
    with closing(measurer), arguments.file.open("w") as file:
        measurer.start(weight_bytes=0)
        for workload in arguments.workloads or WORKLOADS:
            (task,) = list_tasks(workload).tasks
            timings = record_task(measurer, task, arguments.samples)
            line = {"task": encode_task(task), "target": encode_target(measurer.target)}
            print(json.dumps({**line, "timings": timings}), file=file, flush=True)
            print(f"{task.name}: {len(timings)} configs", file=sys.stderr)


class RecordedSpace(Space):
    """The recorded part of a space, with today's features and defaults."""

    def __init__(self, task, target, timings):
        super().__init__(task, target, templates())
        whole = space_for(task, target)
        timings = [(config, time) for config, time in timings if whole.current(config) == config]
        self.configs = [config for config, _ in timings]
        self.times = {config_key(config): time for config, time in timings}
        self.size = len(self.configs)
        self.defaults = tuple(config for config in whole.defaults if self.rejects(config) is None)

    def __getitem__(self, index):
        return self.configs[index]

    def sample(self, rng):
        return self.configs[rng.integers(self.size)]

    def rejects(self, config):
        return None if config_key(config) in self.times else "not recorded"

    def time_of(self, config):
        return self.times[config_key(config)]


def trials_needed(space, goal, tuner, seed):
    configs = enumerate(replay(space, space.time_of, tuner, seed), 1)
    return next(count for count, one in configs if (space.time_of(one) or math.inf) <= goal)


def replay_all(arguments):
    tuners = ("random", "ga", "xgb")
    totals = dict.fromkeys(tuners, 0.0)
    print(f"Mean trials to within {GOAL - 1:.0%} of the best, over {arguments.seeds} seeds")
    print(f"{'task':44}{'configs':>8}{'in goal':>8}{'best':>7}", *(f"{one:>7}" for one in tuners))
    for line in map(json.loads, arguments.file.read_text().splitlines()):
        task = decode_task(line["task"])
        space = RecordedSpace(task, decode_target(line["target"]), line["timings"])
        times = list(filter(None, space.times.values()))
        if len(space.configs) < len(line["timings"]) / 2:
            sys.exit(f"the templates of {task.name} have changed; record again")
        goal = GOAL * min(times)
        needed = {
            tuner: mean(trials_needed(space, goal, tuner, seed) for seed in range(arguments.seeds))
            for tuner in tuners
        }
        totals = {tuner: totals[tuner] + needed[tuner] for tuner in tuners}
        figures = f"{space.size:8}{sum(time <= goal for time in times):8}{1 / min(times):6.2f}x"
        print(f"{task.name:44}{figures}", *(f"{needed[one]:7.1f}" for one in tuners))
    print(f"{'all':67}", *(f"{totals[one]:7.1f}" for one in tuners))
    ratio = totals["xgb"] / totals["random"]
    print(f"xgb needs {ratio:.2f} of random's trials; the aim is at most {TARGET_RATIO:.2f}")
    sys.exit(ratio > TARGET_RATIO)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    commands = parser.add_subparsers(required=True)
    recording, replaying = commands.add_parser("record"), commands.add_parser("replay")
    recording.add_argument("file", type=Path)
    recording.add_argument("workloads", nargs="*", help="operator specs")
    recording.add_argument("--samples", type=int, default=800, help="random configs for a task")
    recording.add_argument("--threads", type=int)
    recording.set_defaults(run=record)
    replaying.add_argument("file", type=Path)
    replaying.add_argument("--seeds", type=int, default=10)
    replaying.set_defaults(run=replay_all)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
