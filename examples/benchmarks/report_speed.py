"""How long `tunecli --help` takes, and the time and memory of `tunecli report` on long logs.

python examples/benchmarks/report_speed.py [--trials 200000 2000000]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import msgspec

from tunecli.records.types import (
    FORMAT_VERSION,
    End,
    Failure,
    Options,
    Record,
    Run,
    TaskInfo,
    Trial,
)

TASKS = [
    f"conv2d_1x{size}x{size}x{depth}_k3x3_bias_relu"
    for size in range(7, 13)
    for depth in range(64, 69)
]
KNOBS = ("rows", "vectors", "depth_block", "column_block", "unroll", "prefetch", "split", "order")
TRACEBACK = '  File "templates/direct.py", line 120, in emit\n    tile.store(k, rows)\n' * 12
FAILING_SHARE = 0.02


def made_up_run(trials: int, rng: random.Random) -> Iterator[Record]:
    """Lines as long and as varied as a real run's."""
    tasks = tuple(TaskInfo(name=name, weight=2, flops=10**8, definition={}) for name in TASKS)
    options = Options(workload="model.onnx")
    yield Run(format_version=FORMAT_VERSION, options=options, target="llvm", tasks=tasks)
    for number in range(1, trials + 1):
        time_s = rng.uniform(3e-4, 9e-4)
        fails = rng.random() < FAILING_SHARE
        yield Trial(
            number=number,
            task=rng.choice(TASKS),
            config={"template": "direct", "version": 1} | {k: rng.randint(1, 64) for k in KNOBS},
            status="build_error" if fails else "ok",
            times_s=() if fails else tuple(round(rng.gauss(time_s, 5e-6), 9) for _ in range(5)),
            error=Failure("build", f"no tile of {number} rows", TRACEBACK) if fails else None,
            corrected_s=None if fails else time_s,
            predicted_s=time_s * rng.uniform(0.8, 1.2),
            checked="native",
            search_s=rng.random() / 100,
            build_s=rng.random() / 20,
            run_s=rng.random() / 50,
            elapsed_s=number / 12,
        )
    yield End(status="complete", elapsed_s=trials / 12)


def measure(*arguments: str | Path) -> tuple[float, float, bytes]:
    """A command's wall-clock seconds, peak megabytes and output."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "tunecli", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - start, usage.ru_maxrss * unit / 1e6, output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, nargs="+", default=[200_000, 2_000_000])
    sizes = parser.parse_args().trials
    print(f"--help: {median(measure('--help')[0] for _ in range(7)):.3f} s, median of 7")
    print(f"{'trials':>10} {'log MB':>7} {'output':>7} {'seconds':>8} {'peak MB':>8}")
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "run.jsonl")
        for trials in sizes:
            with log.open("wb") as file:
                records = made_up_run(trials, random.Random(0))
                file.writelines(msgspec.json.encode(record) + b"\n" for record in records)
            for flags in (["--json"], ["--html", os.devnull], ["--csv", os.devnull]):
                seconds, megabytes, output = measure("report", log, *flags)
                if flags == ["--json"] and json.loads(output)["trials"]["total"] != trials:
                    sys.exit("the report lost trials")
                size = log.stat().st_size / 1e6
                print(f"{trials:>10,} {size:>7.0f} {flags[0]:>7} {seconds:>8.2f} {megabytes:>8.0f}")


if __name__ == "__main__":
    main()
