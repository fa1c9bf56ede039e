"""What a server asks of a model: many callers, many processes, a quick start, and many CPUs.

    python examples/benchmarks/serving.py callers minilm.onnx --dim sequence_length=32
    python examples/benchmarks/serving.py processes minilm.onnx
    python examples/benchmarks/serving.py start minilm.onnx
    python examples/benchmarks/serving.py portable minilm.onnx --dim sequence_length=128
    python examples/benchmarks/serving.py emulated minilm.onnx --dim sequence_length=8

The model is compiled untuned, with its axes open. `--dim` gives the calls' sizes, and any other
open axis has its typical size. Compiled files are kept in `--folder`, if there is one.
"""

import argparse
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from peers import largest_error, onnx_runtime

import tunecli

MIB = 2**20
ROUNDS = 7
PROCESSES = 4

SECOND_START = """
import sys, time
start = time.perf_counter()
import numpy as np
import {module} as ort
ort.InferenceSession(sys.argv[1]).run(None, dict(np.load(sys.argv[2])))
print(time.perf_counter() - start)
"""
EMULATED = """
import sys, numpy as np, tunecli
model = tunecli.load(sys.argv[1])
np.savez(sys.argv[3], *model.run(None, dict(np.load(sys.argv[2]))))
print(model.target.cpu)
"""


@dataclass(frozen=True)
class Subject:
    onnx: str
    folder: Path
    sizes: dict[str, int]
    seconds: float

    def compiled(self, target: str = "llvm") -> Path:
        path = self.folder / f"{Path(self.onnx).stem}.{target}.tcm"
        if not path.exists():
            tunecli.compile(self.onnx, target=target, library=False).save(path)
        return path

    def feed(self) -> dict[str, Any]:
        from tunecli.workloads.samples.example_inputs import example_inputs

        plan = tunecli.load(self.compiled()).artifact.plan
        return dict(example_inputs(plan, np.random.default_rng(0), self.sizes))

    def saved_feed(self) -> Path:
        np.savez(self.folder / "feed.npz", **self.feed())
        return self.folder / "feed.npz"


def calls_a_second(run: Callable[[], Any], callers: int, seconds: float) -> float:
    """Raises unless each caller's last answer is a lone caller's, bit for bit."""
    alone = run()

    def call_repeatedly(_: int) -> float:
        calls, start = 0, time.perf_counter()
        while (spent := time.perf_counter() - start) < seconds:
            outputs, calls = run(), calls + 1
        assert all(map(np.array_equal, outputs, alone))
        return calls / spent

    with ThreadPoolExecutor(callers) as threads:
        return sum(threads.map(call_repeatedly, range(callers)))


def callers(subject: Subject) -> None:
    feed, runs = subject.feed(), {}
    for threads in (1, 2):
        model = tunecli.load(subject.compiled(), threads=threads)
        ours, peer = partial(model.run, None, feed), onnx_runtime(subject.onnx, feed, threads)
        for count in (1, 2, 4):
            runs[threads, count] = ours, peer
    rates: dict[tuple[int, int], list[list[float]]] = {case: [] for case in runs}
    burst_s = subject.seconds / ROUNDS / len(runs) / 2
    for _ in range(ROUNDS):
        for (threads, count), pair in runs.items():
            rates[threads, count].append([])
            for run in pair:
                time.sleep(0.05)  # The last runtime's threads stop spinning.
                rates[threads, count][-1].append(calls_a_second(run, count, burst_s))
    print("threads  callers  calls a second  over one caller  ONNX Runtime  over it")
    for (threads, count), rounds in rates.items():
        (ours_rate, peer_rate), lone = np.median(rounds, 0), np.median(rates[threads, 1], 0)[0]
        print(
            f"{threads:7} {count:8} {ours_rate:15.1f} {ours_rate / lone:15.2f}x "
            f"{peer_rate:13.1f} {ours_rate / peer_rate:7.2f}x"
        )


def serve(path: str, feed: dict[str, Any], barrier: Any) -> None:
    ours = path.endswith(".tcm")
    run = partial(tunecli.load(path).run, None, feed) if ours else onnx_runtime(path, feed, 2)
    run()
    barrier.wait()
    barrier.wait()


def processes(subject: Subject) -> None:
    """Each is started afresh and loads the model for itself. Linux only."""
    spawn, feed = multiprocessing.get_context("spawn"), subject.feed()
    for name, path in (("tunecli", str(subject.compiled())), ("ONNX Runtime", subject.onnx)):
        barrier = spawn.Barrier(PROCESSES + 1)
        workers = [
            spawn.Process(target=serve, args=(path, feed, barrier)) for _ in range(PROCESSES)
        ]
        for worker in workers:
            worker.start()
        barrier.wait()
        time.sleep(0.5)
        watched = [psutil.Process(worker.pid) for worker in workers]
        before = sum(sum(one.cpu_times()[:2]) for one in watched)
        time.sleep(1)
        idle_s = sum(sum(one.cpu_times()[:2]) for one in watched) - before
        maps = [area for one in watched for area in one.memory_maps()]
        barrier.wait()
        for worker in workers:
            worker.join()
        mapped = sum(area.pss for area in maps if area.path == os.path.realpath(path))
        print(
            f"{name}: {PROCESSES} processes have a proportional set size of "
            f"{sum(area.pss for area in maps) / MIB:.0f} MiB, of which the file of "
            f"{os.path.getsize(path) / MIB:.0f} MiB is {mapped / MIB:.0f}; "
            f"idle, they use {idle_s * 1e3:.0f} ms of CPU in a second"
        )


def start(subject: Subject) -> None:
    """From before the imports to the first answer, in a new process, with the cache filled."""
    arguments = [subject.onnx, str(subject.saved_feed())]
    environment = {**os.environ, "TUNECLI_CACHE": str(subject.folder / "cache")}
    times: dict[str, list[float]] = {"tunecli": [], "onnxruntime": []}
    for _ in range(ROUNDS + 1):
        for module, seconds in times.items():
            command = [sys.executable, "-c", SECOND_START.format(module=module), *arguments]
            seconds.append(float(subprocess.check_output(command, env=environment)))
    for module, seconds in times.items():
        print(
            f"{module}: {statistics.median(seconds[1:]):.2f} s, after {seconds[0]:.2f} s at first"
        )


def portable(subject: Subject) -> None:
    from tunecli.comparison.latency import interleave

    feed, paths = subject.feed(), {name: subject.compiled(name) for name in ("llvm", "portable")}
    models = {name: tunecli.load(path) for name, path in paths.items()}
    runs = {name: partial(model.run, None, feed) for name, model in models.items()}
    latencies = interleave(runs, subject.seconds)
    for name, model in models.items():
        print(
            f"{name}: {paths[name].stat().st_size / MIB:.0f} MiB, runs as {model.target.cpu} in "
            f"{latencies[name].median_s * 1e3:.2f} ms, "
            f"{latencies[name].median_s / latencies['llvm'].median_s:.3f}x the native time"
        )


def emulated(subject: Subject) -> None:
    """The portable file on older CPUs. An emulator says nothing of speed."""
    expected = onnx_runtime(subject.onnx, subject.feed(), 1)()
    files = [subject.compiled("portable"), subject.saved_feed(), subject.folder / "outputs.npz"]
    for cpu in ("Haswell", "Nehalem"):
        emulator = [shutil.which("qemu-x86_64") or sys.exit("install qemu-user"), "-cpu", cpu]
        command = [*emulator, sys.executable, "-c", EMULATED, *map(str, files)]
        variant = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
        error = largest_error(list(np.load(files[2]).values()), expected)
        print(f"{cpu} runs the {variant} variant, within {error:.1e} of ONNX Runtime")


def main() -> None:
    parts = {part.__name__: part for part in (callers, processes, start, portable, emulated)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("model")
    parser.add_argument("--dim", action="append", default=[], metavar="NAME=SIZE")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--folder", type=Path)
    arguments = parser.parse_args()
    sizes = {name: int(size) for name, size in (text.split("=") for text in arguments.dim)}
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or Path(scratch)
        parts[arguments.part](Subject(arguments.model, folder, sizes, arguments.seconds))


if __name__ == "__main__":
    main()
