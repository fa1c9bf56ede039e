"""A run's rate of trials, its search's share, how well it keeps its budget, and its memory.

    python examples/benchmarks/tuning_run.py budget resnet50.onnx --seconds 60
    python examples/benchmarks/tuning_run.py memory resnet18 --trials 5000

Memory is the proportional set size summed over the command and all its workers.
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

SAMPLE_EVERY_S = 0.5
MOST_GROWTH = 1.25


def memory_mb(process):
    total = 0
    with suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                total += member.memory_full_info().pss
    return total / 1e6


def watch(folder, workload, *options):
    """The summary, the wall time, and samples of (trials so far, megabytes)."""
    log, output = Path(folder, "run.jsonl"), Path(folder, "summary.json")
    log.write_text("")
    command = [sys.executable, "-m", "tunecli", "tune", workload, "-o", log, "--json", *options]
    samples, trials, started = [], 0, time.monotonic()
    with output.open("w") as stdout, log.open() as lines:
        process = psutil.Popen([*command, "--library", Path(folder, "library")], stdout=stdout)
        while process.poll() is None:
            trials += lines.read().count('"type":"trial"')
            samples.append((trials, memory_mb(process)))
            with suppress(psutil.TimeoutExpired):
                process.wait(SAMPLE_EVERY_S)
    if process.returncode:
        sys.exit(f"tune exited with {process.returncode}")
    return json.loads(output.read_text()), time.monotonic() - started, samples


def budget(arguments, folder):
    options = ("--time-budget", str(arguments.seconds))
    summary, wall_s, samples = watch(folder, arguments.workload, *options)
    print(f"wall time     {wall_s:.1f} s, {wall_s / arguments.seconds - 1:+.1%} of the budget")
    print(f"trials        {summary['trials']}, {summary['trials']['ok'] / wall_s:.1f} ok a second")
    for stage, seconds in summary["profile_s"].items():
        print(f"{stage:14}{seconds:.1f} s, {seconds / wall_s:.1%}")
    print(f"whole model   {summary['model']}")
    print(f"peak memory   {max(megabytes for _, megabytes in samples):.0f} MB")
    again, wall_s, _ = watch(folder, arguments.workload, *options)
    print(f"tuning again  {again['trials']['total']} trials in {wall_s:.1f} s")


def memory(arguments, folder):
    summary, _, samples = watch(folder, arguments.workload, "--trials", str(arguments.trials))
    total = summary["trials"]["total"]

    def level(trials):
        """The peak over the trials leading up to this count, as workers' buffers come and go."""
        window = [mb for count, mb in samples if trials - total / 20 <= count < trials]
        return max(window or [next(mb for count, mb in samples if count >= trials)])

    early, late = level(total // 10), level(total)
    print(f"{early:.0f} MB at {total // 10} trials, {late:.0f} MB at {total}: {late / early:.2f}x")
    sys.exit(late > MOST_GROWTH * early)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("job", choices=["budget", "memory"])
    parser.add_argument("workload")
    parser.add_argument("--seconds", type=float, default=60.0, help="for the budget job")
    parser.add_argument("--trials", type=int, default=5000, help="for the memory job")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        {"budget": budget, "memory": memory}[arguments.job](arguments, folder)


if __name__ == "__main__":
    main()
