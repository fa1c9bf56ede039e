"""How long a model takes to compile and to load, and what it costs while running and idle.

    python examples/benchmarks/compile_and_load.py resnet50.onnx [--records run.jsonl]

Compiling is the whole command. Loading is measured in fresh processes, with the file in the page
cache: once with the imports that it triggers, and once more without them.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPEATS = 3
MIB = 2**20


def measure_loading(path: str) -> dict[str, float | list[str]]:
    import numpy as np
    import psutil

    process = psutil.Process()
    before_imports = process.memory_info().rss
    start = time.perf_counter()
    import tunecli

    model = tunecli.load(path)
    first_load_s = time.perf_counter() - start

    from tunecli.workloads.samples.example_inputs import example_inputs

    inputs = example_inputs(model.artifact.plan, np.random.default_rng(0))
    model.run(None, inputs)
    with_libraries = process.memory_info().rss - before_imports

    # A second copy shows the model's own cost, without LLVM's and the other libraries'.
    before = process.memory_info().rss
    start = time.perf_counter()
    second = tunecli.load(path)
    load_s = time.perf_counter() - start
    for _ in range(5):
        second.run(None, inputs)
    resident = process.memory_info().rss - before

    time.sleep(0.2)
    used = time.process_time()
    time.sleep(1.0)
    return {
        "first_load_s": first_load_s,
        "load_s": load_s,
        "resident": resident,
        "with_libraries": with_libraries,
        "idle_s": time.process_time() - used,
        "imported": sorted({"onnx", "xgboost"} & sys.modules.keys()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload")
    parser.add_argument("--loaded", action="store_true", help=argparse.SUPPRESS)
    arguments, compile_options = parser.parse_known_args()
    if arguments.loaded:
        print(json.dumps(measure_loading(arguments.workload)))
        return

    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model.tcm"))
        compile_times, loads = [], []
        for _ in range(REPEATS):
            command = ["-m", "tunecli", "compile", arguments.workload, "-o", path, "--json"]
            start = time.perf_counter()
            output = subprocess.check_output([sys.executable, *command, *compile_options])
            compile_times.append(time.perf_counter() - start)
            loaded = subprocess.check_output([sys.executable, __file__, path, "--loaded"])
            loads.append(json.loads(loaded))

    def median(name: str) -> float:
        return statistics.median(load[name] for load in loads)

    compiled = json.loads(output)
    weights, arena = compiled["weight_bytes"], compiled["arena_bytes"]
    print(f"{arguments.workload} on {compiled['target']}, medians of {REPEATS}")
    print(f"compile   {statistics.median(compile_times):.2f} s")
    print(f"load      {median('load_s'):.3f} s, or {median('first_load_s'):.3f} s with imports")
    print(f"weights   {weights / MIB:.1f} MiB packed, and an arena of {arena / MIB:.1f} MiB")
    print(
        f"resident  {median('resident') / MIB:.1f} MiB, "
        f"{median('resident') / max(weights + arena, 1):.2f}x the weights and the arena, "
        f"or {median('with_libraries') / MIB:.1f} MiB with the libraries"
    )
    print(f"idle      {median('idle_s') * 1e3:.1f} ms of CPU in a second")
    print(f"imported  {', '.join(loads[0]['imported']) or 'neither onnx nor xgboost'}")


if __name__ == "__main__":
    main()
