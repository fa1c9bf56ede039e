"""Trials a second on a Dask cluster of one single-core worker, and of two.

    python examples/benchmarks/cluster_speedup.py resnet18 --trials 300 --keep-log run.jsonl

Everything runs on this machine and listens on 127.0.0.1, so with only two cores the driver and the
scheduler take their time from the second worker.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from distributed import LocalCluster

LEAST_SPEEDUP = 1.6


def loopback_cluster(workers):
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
    )


def trials_a_second(arguments, workers, log):
    """From the first trial to the last, which leaves out the import and the finalists."""
    command = [sys.executable, "-m", "tunecli", "tune", arguments.workload, "--no-library"]
    options = ["--threads", "1", "--tuner", arguments.tuner, "--trials", str(arguments.trials)]
    with loopback_cluster(workers) as cluster:
        options += ["--cluster", cluster.scheduler_address, "-o", log]
        run = subprocess.run(command + options, capture_output=True, text=True)
    if run.returncode:
        sys.exit(run.stderr)
    lines = map(json.loads, log.read_text().splitlines())
    times = [line["elapsed_s"] for line in lines if line["type"] == "trial"]
    return (len(times) - 1) / (times[-1] - times[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workload", nargs="?", default="resnet18")
    parser.add_argument("--trials", type=int, default=300)
    parser.add_argument("--tuner", default="xgb")
    parser.add_argument("--keep-log", help="save the one-worker log, for cluster_simulation.py")
    arguments = parser.parse_args()
    rates = {}
    with tempfile.TemporaryDirectory() as folder:
        for workers in (1, 2):
            rates[workers] = trials_a_second(arguments, workers, Path(folder, f"{workers}.jsonl"))
            print(f"{workers} worker(s)  {rates[workers]:.1f} trials a second", flush=True)
        if arguments.keep_log:
            shutil.copy(Path(folder, "1.jsonl"), arguments.keep_log)
    print(f"speed-up     {rates[2] / rates[1]:.2f}x")
    sys.exit(rates[2] < LEAST_SPEEDUP * rates[1])


if __name__ == "__main__":
    main()
