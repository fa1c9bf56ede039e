"""Tune a blocked C matmul with Kernel Tuner, and with tunecli in half the time.

    python examples/benchmarks/beside_kernel_tuner.py --seconds 32 --seeds 3

Both have the same source, space, compiler, flags and cores, and both check every config. tunecli's
time includes starting its workers and timing its finalists again. The winners are then built once
more and timed in turn, apart from both tuners.
"""

import argparse
import ctypes
import importlib
import random
import runpy
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from functools import partial
from pathlib import Path
from statistics import median

import kernel_tuner
import numpy as np

import tunecli
from tunecli.measure.timing import time_in_turn

EXAMPLE = Path(__file__).resolve().parents[1] / "kernels" / "tune_matmul.py"
FLAGS = ["-O3", "-march=native", "-fopenmp"]
RATE_GOAL, TIE = 2.0, 1.02
# Kernel Tuner takes the time that a C function returns. Without the comment it would make it C++.
SELF_TIMED = """
/* extern "C" */
#include <omp.h>
float timed(float *c, float *a, float *b, int m, int n, int k) {
    double began = omp_get_wtime();
    matmul(c, a, b, m, n, k);
    return 1e3 * (omp_get_wtime() - began);
}
"""


def with_kernel_tuner(kernel, seconds, seed, strategy, iterations):
    """The trials, the seconds that they took, and the best config."""
    random.seed(seed)
    np.random.seed(seed)
    arguments = [np.int32(value) if isinstance(value, int) else value for value in kernel.arguments]
    began = time.monotonic()
    results, _ = kernel_tuner.tune_kernel(
        "timed",
        "timed.c",
        1,
        arguments,
        kernel.parameters,
        restrictions=kernel.conditions,
        answer=[kernel.expected[0].astype(np.float32), *kernel.expected[1:]],
        atol=2e-3,
        lang="C",
        compiler="cc",
        compiler_options=FLAGS,
        iterations=iterations,
        strategy=strategy,
        strategy_options={"time_limit": seconds, "max_fevals": 10**6},
        quiet=True,
    )
    elapsed_s = time.monotonic() - began
    timed = {
        tuple(result[name] for name in kernel.parameters): result["time"] for result in results
    }
    return len(timed), elapsed_s, min(timed, key=timed.get)


def with_tunecli(kernel, seconds, seed):
    began = time.monotonic()
    summary = tunecli.tune(
        kernel, output="run.jsonl", overwrite=True, library=False, time_budget=seconds, seed=seed
    )
    best = tuple(summary.tasks[0].config[name] for name in kernel.parameters)
    return summary.counts.total, time.monotonic() - began, best


def sampler(kernel, values):
    library = Path("-".join(map(str, values)) + ".so").absolute()
    if not library.exists():
        macros = [
            f"-D{name}={value}" for name, value in zip(kernel.parameters, values, strict=True)
        ]
        command = ["cc", *FLAGS, *macros, "-shared", "-fPIC", "timed.c", "-o", library]
        subprocess.run(command, check=True)
    function = ctypes.CDLL(library).timed
    function.restype = ctypes.c_float
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in kernel.arguments[:3]]
    return partial(function, *pointers, *kernel.arguments[3:])


def aligned(array):
    """On a cache line, where both tuners then have their arrays."""
    raw = np.empty(array.nbytes + 64, np.uint8)
    copy = raw[-raw.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=float, default=32, help="Kernel Tuner's budget")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--strategy", default="genetic_algorithm")
    parser.add_argument("--iterations", type=int, default=7, help="Kernel Tuner's calls a config")
    given = parser.parse_args()
    kernel = runpy.run_path(str(EXAMPLE))["matmul_kernel"]()
    kernel.arguments[:3] = map(aligned, kernel.arguments[:3])
    # Importing is in neither tuner's time, and tunecli imports these only when it needs them.
    for module in ("tunecli.programs.tuning", "xgboost"):
        importlib.import_module(module)
    rates, ratios = [], []
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("timed.c").write_text(Path(kernel.source).read_text() + SELF_TIMED)
        for seed in range(given.seeds):
            peer = with_kernel_tuner(kernel, given.seconds, seed, given.strategy, given.iterations)
            # Its strategy may end before its budget does.
            runs = {"Kernel Tuner": peer, "tunecli": with_tunecli(kernel, peer[1] / 2, seed)}
            samplers = [sampler(kernel, best) for _, _, best in runs.values()]
            times_ms = list(map(median, time_in_turn(samplers, 1.0)))
            for (name, (trials, elapsed_s, best)), time_ms in zip(
                runs.items(), times_ms, strict=True
            ):
                print(
                    f"seed {seed}  {name:12} {trials:4} trials in {elapsed_s:4.1f} s, "
                    f"{trials / elapsed_s:5.2f} a second; best {time_ms:5.2f} ms with {best}",
                    flush=True,
                )
            theirs, ours = (trials / elapsed_s for trials, elapsed_s, _ in runs.values())
            rates.append(ours / theirs)
            ratios.append(times_ms[1] / times_ms[0])
    print(f"Trials a second: {median(rates):.2f} times Kernel Tuner's; the aim is {RATE_GOAL:g}")
    print(f"In half the time, the best config takes {median(ratios):.3f} of the time of its best")
    sys.exit(median(rates) < RATE_GOAL or median(ratios) > TIE)


if __name__ == "__main__":
    main()
