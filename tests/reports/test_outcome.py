"""What a run says of itself: what the user got, and what to do where that is nothing yet."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

import tunecli
from tests.made_up_logs import tunecli as command
from tests.simulation import MATMUL, SimulatedMachine, layers_model, toy_plugin
from tests.tuning.precision.made_up_times import simulate
from tunecli.ops.codec import encode_task
from tunecli.ops.conv import Axis, Conv
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.narrow import Formats, NarrowMatmul
from tunecli.records.summary import summarize_records
from tunecli.records.types import Options, Peer, Run, TaskInfo, Trial
from tunecli.reports.labels import task_labels

TUNE = "tune model.onnx --samples inputs --max-error 5% --precision int8 --threads 1 -o run.jsonl"
INT8 = Formats("int8", "rows")
COMPILE = "compile model.onnx --records run.jsonl --threads 1 -o model.tcm"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    layers_model("model.onnx", (32, 64, 16), rows=4)
    Path("inputs").mkdir()
    for seed in range(12):
        x = np.random.default_rng(seed).standard_normal((4, 32), np.float32)
        np.savez(f"inputs/{seed}.npz", x0=x)
    return simulate(monkeypatch)


def said(*words):
    result = command(*words)
    assert result.exit_code == 0, result.stderr
    return " ".join(result.stdout.split()), " ".join(result.stderr.split())


def test_the_summary_leads_with_the_times_the_ratios_and_the_error(machine):
    machine.peer = Peer(version="1.2.3", times_s=(5.0,), tuned_times_s=(1.0,))
    shown, _ = said(*TUNE.split(), "--trials", "0")
    lead, table = shown.split(" task ")
    assert "Latency 3.33 s untuned, 1.00 s tuned" in lead
    assert "3.33x over the untuned model, 5.00x over ONNX Runtime 1.2.3" in lead
    assert "(5% allowed) Worst sample" in lead and "matmul 4x32x64 int8" in table
    document = json.loads(command("report", "run.jsonl", "--json").stdout)
    assert (document["before_s"], document["after_s"]) == pytest.approx((2 / 0.6, 1))
    assert all(task["name"] in said("report", "run.jsonl")[0] for task in document["tasks"])


def test_a_budget_that_ends_in_the_precision_stage_says_so_and_gives_the_resume_command(machine):
    shown, _ = said(*TUNE.split(), "--time-budget", "2s")
    assert "interrupted after" in shown and "ended before a precision was chosen" in shown
    assert "no convolution" not in shown and "tunecli compile" not in shown
    assert "ended before it had chosen" in said(*COMPILE.split())[1]
    resume = shlex.split(shown.rpartition("Next: tunecli")[2])
    assert resume[0] == "resume" and "2 int8" in said(*resume, "--trials", "0")[0]


def test_compile_says_that_a_precision_chosen_for_other_weights_is_not_used(machine):
    said(*TUNE.split(), "--trials", "0")
    assert "keeps its own" not in said(*COMPILE.split())[1]
    layers_model("model.onnx", (32, 64, 16), rows=4, seed=1)
    assert "chosen for other weights" in said(*COMPILE.split())[1]
    assert not any("int8" in task.name for task in tunecli.load("model.tcm").tasks)


@pytest.mark.parametrize(
    ("first", "then", "repeated"),
    [
        ({"trials": 5}, {"trials": 7}, "--trials 12 --seed"),
        ({"time_budget": 2, "early_stopping": 900}, {"time_budget": 3}, "--time-budget 5s --early"),
    ],
)
def test_the_command_that_repeats_a_run_has_the_budgets_that_resume_added(
    monkeypatch, tmp_path, first, then, repeated
):
    SimulatedMachine(monkeypatch)
    log, options = tmp_path / "run.jsonl", {"library": False, "plugins": [toy_plugin(tmp_path)]}
    tunecli.tune(MATMUL, output=log, tuner="random", **options, **first)
    whole = tunecli.resume(log, **then).run.command
    assert repeated in whole and whole in said("describe", log)[0]
    assert whole.count("--trials") + whole.count("--time-budget") == 1


def test_a_tasks_share_of_the_peak_counts_its_format_its_algorithm_and_its_weights():
    conv, row = Conv(1, (Axis(12, 3),) * 2, 50, 50), NarrowMatmul(1, 500, 1000, formats=INT8)
    run = Run(
        format_version=3,
        options=Options(workload="model"),
        target="llvm",
        weight_bytes=10**6,
        peak_flops=1e9,
        format_peak_flops={"int8": 4e9},
        read_rates=((10**5, 1e10), (10**7, 1e9)),
    )

    def share(task, time_s, work=1.0):
        info = TaskInfo(name=task.name, weight=1, flops=task.flops, definition=encode_task(task))
        trial = Trial(task=task.name, config={}, status="ok", times_s=(time_s,), work=work)
        (summary,) = summarize_records([replace(run, tasks=(info,)), trial], "log")
        return summary.tasks[0].peak_share

    assert share(conv, 9e-3) == pytest.approx(0.5) == share(conv, 3e-3, work=1 / 3)
    assert share(NarrowMatmul(100, 500, 1000, formats=INT8), 0.05) == pytest.approx(0.5)
    assert share(row, 1e-3) == pytest.approx(0.5, rel=0.05)


def test_labels_are_short_and_tell_tasks_apart():
    axes = (Axis(7, 3, 2, 1, 1),) * 2
    tasks = [
        Conv(1, axes, 512, 256),
        Conv(1, axes, 512, 256, epilogue=Epilogue(residual="before")),
        Conv(1, axes, 512, 256, epilogue=Epilogue(bias=True)),
        Conv(2, axes, 32, 32, groups=32),
        NarrowMatmul(1, 512, 1000, formats=INT8),
    ]
    infos = [TaskInfo(name=t.name, weight=1, flops=1, definition=encode_task(t)) for t in tasks]
    infos.append(TaskInfo(name="newer", weight=1, flops=1, definition={"kind": "newer"}))
    assert list(task_labels(infos).values()) == [
        "3x3/2 conv 7x7 512->256",
        "3x3/2 conv 7x7 512->256 +add",
        "3x3/2 conv 7x7 512->256 (2)",
        "3x3/2 depthwise 2x7x7 32",
        "matmul 1x512x1000 int8",
    ]
