"""A simulation of how many workers one driver can keep busy.

    python examples/benchmarks/cluster_simulation.py run.jsonl

The log, of a run on one worker, gives each trial's search, build and run time. Dask's cost for one
batch is measured here, on a real scheduler. The driver and the scheduler are taken to share a core,
and the network to be free. The run is taken to be long and to have many tasks, so that the search
always has a candidate to propose.
"""

import argparse
import heapq
import json
import random
import statistics
import time
from pathlib import Path

from cluster_speedup import loopback_cluster
from distributed import Client

from tunecli.measure.cluster.measurer import BATCHES_AHEAD, CANDIDATES_A_BUILDER

PROBES = 300
BATCH_BYTES = 2000
BATCHES_A_WORKER = 200


def dask_batch_s():
    """The CPU time that a client and its scheduler spend on one small task for a chosen worker."""
    with loopback_cluster(1) as cluster, Client(cluster) as client:
        workers = list(client.nthreads())
        began = time.process_time()
        for _ in range(PROBES):
            client.submit(bytes, bytes(BATCH_BYTES), workers=workers, pure=False).result()
        return (time.process_time() - began) / PROBES


def simulate(trials, workers, batch_s, rng):
    """Trials a second. Each answer makes the driver propose that worker's next batch."""
    answers = [(0.0, worker) for _ in range(BATCHES_AHEAD) for worker in range(workers)]
    heapq.heapify(answers)
    driver_free, worker_free = 0.0, [0.0] * workers
    for _ in range(BATCHES_A_WORKER * workers):
        answered, worker = heapq.heappop(answers)
        batch = rng.choices(trials, k=CANDIDATES_A_BUILDER)
        driver_free = max(driver_free, answered) + batch_s + sum(search_s for search_s, _ in batch)
        began = max(worker_free[worker], driver_free)
        worker_free[worker] = began + sum(measure_s for _, measure_s in batch)
        heapq.heappush(answers, (worker_free[worker], worker))
    return BATCHES_A_WORKER * workers * CANDIDATES_A_BUILDER / max(worker_free)


def recorded_trials(log):
    """Each trial's seconds of search, and of building and running.

    A log bills a whole batch's wait to one of its trials, so neighbours are averaged.
    """
    lines = map(json.loads, Path(log).read_text().splitlines())
    trials = [line for line in lines if line["type"] == "trial"]
    groups = [trials[start : start + 8] for start in range(0, len(trials), 8)]
    return [
        (
            statistics.mean(one.get("search_s", 0) for one in group),
            statistics.mean(one.get("build_s", 0) + one.get("run_s", 0) for one in group),
        )
        for group in groups
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("log")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 8, 64, 256])
    arguments = parser.parse_args()
    trials, batch_s = recorded_trials(arguments.log), dask_batch_s()
    search_s, measure_s = (statistics.mean(column) for column in zip(*trials, strict=True))
    driver_s = search_s + batch_s / CANDIDATES_A_BUILDER
    print(f"a trial: {1e3 * measure_s:.1f} ms on a worker, {1e3 * search_s:.1f} ms of search")
    print(f"a batch: {1e3 * batch_s:.1f} ms in Dask")
    print("workers  trials a second (simulated)  workers' time in use")
    for workers in arguments.workers:
        rate = simulate(trials, workers, batch_s, random.Random(0))
        print(f"{workers:7}  {rate:27.1f}  {min(rate * measure_s / workers, 1):20.0%}")
    print(f"limit: {1 / driver_s:.0f} trials a second, or {measure_s / driver_s:.0f} busy workers")


if __name__ == "__main__":
    main()
