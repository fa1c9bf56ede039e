"""Trials a second on one model: TVM MetaSchedule from its package, between two runs of tunecli.

    pip install apache-tvm==0.27.0.post1 apache-tvm-ffi==0.1.14.post0 cloudpickle pytest tornado
    python examples/benchmarks/tuning_speed.py resnet50.onnx

tunecli's time is its whole command, from the import to the last check of the model. MetaSchedule's
is its tuning call alone, on an evenly spread sample of the model's tasks at its usual 64 trials a
round, because one round over all of them takes hours.
"""

import argparse
import tempfile
import time
from pathlib import Path

from tuning_run import watch

TRIALS_PER_ROUND = 64


def tunecli_rate(model: Path, budget_s: float) -> float:
    with tempfile.TemporaryDirectory() as folder:
        summary, elapsed_s, _ = watch(folder, model, "--time-budget", str(budget_s))
    trials = summary["trials"]["ok"]
    print(f"tunecli: {trials} trials in {elapsed_s:.1f} s, {trials / elapsed_s:.1f} a second")
    return trials / elapsed_s


def meta_schedule_rate(model: Path, task_count: int, folder: Path) -> float:
    import onnx
    import tvm
    from tvm import relax
    from tvm.relax.frontend.onnx import from_onnx
    from tvm.s_tir import meta_schedule

    from tunecli.targets.cpu.host import host_target

    host = host_target()
    target = tvm.target.Target({"kind": "llvm", "mcpu": host.cpu, "num-cores": host.threads})
    module = relax.transform.DecomposeOpsForInference()(from_onnx(onnx.load(model)))
    with target:
        module = relax.get_pipeline("zero")(module)
    found = meta_schedule.relax_integration.extract_tasks(module, target)
    heavy = [task for task in found if "conv" in task.task_name or "matmul" in task.task_name]
    chosen = heavy[:: max(len(heavy) // task_count, 1)][:task_count]
    contexts, weights = meta_schedule.relax_integration.extracted_tasks_to_tune_contexts(
        chosen, str(folder), seed=0
    )
    started = time.monotonic()
    database = meta_schedule.tune_tasks(
        tasks=contexts,
        task_weights=weights,
        work_dir=str(folder),
        max_trials_global=TRIALS_PER_ROUND * len(chosen),
        num_trials_per_iter=TRIALS_PER_ROUND,
    )
    elapsed_s, trials = time.monotonic() - started, len(database)
    print(f"MetaSchedule: {trials} trials in {elapsed_s:.1f} s, {trials / elapsed_s:.2f} a second")
    return trials / elapsed_s


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--time-budget", type=float, default=60, help="tunecli's, in seconds")
    parser.add_argument("--peer-tasks", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        before = tunecli_rate(options.model, options.time_budget)
        peer = meta_schedule_rate(options.model, options.peer_tasks, Path(folder))
        after = tunecli_rate(options.model, options.time_budget)
    print(f"Ratio: {(before + after) / 2 / peer:.1f}x")


if __name__ == "__main__":
    main()
