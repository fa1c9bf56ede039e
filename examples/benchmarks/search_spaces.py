"""The share of the optimum's speed that each strategy reaches on fully measured spaces.

    python examples/benchmarks/search_spaces.py spaces/*.csv.gz

Each file is one that `tunecli tune` replays. The public ones are those of the FAIR Benchmark Hub
for Auto-Tuning (doi:10.5281/zenodo.15364124). A failed config costs a trial.
"""

import argparse
import sys
import time
from itertools import islice
from pathlib import Path

import numpy as np

from tunecli.schedules.user.space import RecordedSpace
from tunecli.search.replay import replay
from tunecli.targets.cpu.host import host_target
from tunecli.workloads.user.resolve import user_workload

GOALS = {50: 0.91, 100: 0.97, 200: 0.99}


def shares(path, tuner, seeds):
    """The mean over the seeds after each count of trials, and the trials that were made."""
    workload = user_workload(path, 0)
    times_s = {row: trial.time_s for row, trial in workload.recorded.items()}
    space = RecordedSpace(workload.task, host_target(), times_s)
    best_s, reached, trials = min(filter(None, times_s.values())), [], 0
    for seed in range(seeds):
        configs = islice(replay(space, space.time_of, tuner, seed), max(GOALS))
        speeds = [best_s / (space.time_of(config) or np.inf) for config in configs]
        reached.append([max(speeds[:count]) for count in GOALS])
        trials += len(speeds)
    return np.mean(reached, axis=0), trials


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("spaces", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    means = {}
    for tuner in ("random", "ga", "xgb"):
        print(f"\n{tuner:32}", *(f"{count:6}" for count in GOALS))
        began, rows, trials = time.process_time(), [], 0
        for path in arguments.spaces:
            row, made = shares(path, tuner, arguments.seeds)
            rows.append(row)
            trials += made
            print(f"{path.name:32}", *(f"{share:6.3f}" for share in row), flush=True)
        means[tuner] = np.mean(rows, axis=0)
        each_ms = 1e3 * (time.process_time() - began) / trials
        print(
            f"{'mean':32}",
            *(f"{share:6.3f}" for share in means[tuner]),
            f"{each_ms:.1f} ms a trial",
        )
    ahead = (means["xgb"] >= means["ga"]).all()
    sys.exit(not (ahead and (means["xgb"] >= list(GOALS.values())).all()))


if __name__ == "__main__":
    main()
