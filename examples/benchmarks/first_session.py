"""How long a session takes to make when the cache is empty, and when it is not.

    python examples/benchmarks/first_session.py resnet50.onnx minilm.onnx [--baseline CHECKOUT]

Each session is made in a new process, and its time includes importing tunecli but not NumPy.
`--baseline` is a folder with another version's `tunecli/`, which is timed in turn with this one.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

SESSION = """
import sys, time, numpy
start = time.perf_counter()
import tunecli
options = tunecli.SessionOptions()
options.intra_op_num_threads = 2
tunecli.InferenceSession(sys.argv[1], options)
print(time.perf_counter() - start)
"""


def session_s(model: Path, cache: str, checkout: Path | None = None) -> float:
    settings = {"TUNECLI_CACHE": cache, "TUNECLI_LIBRARY": f"{cache}/library"}
    settings |= {"PYTHONPATH": str(checkout)} if checkout else {}
    command = [sys.executable, "-P", "-c", SESSION, str(model)]
    return float(subprocess.check_output(command, env=os.environ | settings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    shares = []
    for model in options.models:
        first, later, before = [], [], []
        for _ in range(options.repeats):
            with tempfile.TemporaryDirectory() as cache:
                first.append(session_s(model, cache))
                later.append(session_s(model, cache))
            if options.baseline:
                with tempfile.TemporaryDirectory() as cache:
                    before.append(session_s(model, cache, options.baseline))
        first_s = statistics.median(first)
        line = f"{model.name:24} first {first_s:5.2f} s, later {statistics.median(later):5.2f} s"
        if before:
            shares.append(first_s / statistics.median(before))
            line += f", baseline's first {statistics.median(before):5.2f} s ({shares[-1]:.0%})"
        print(line, flush=True)
    if shares:
        print(f"In the geometric mean, {statistics.geometric_mean(shares):.0%} of the baseline.")


if __name__ == "__main__":
    main()
