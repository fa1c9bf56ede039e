import json
from pathlib import Path

import pytest

from tunecli.errors import LogError
from tunecli.records.reader import read_records
from tunecli.records.summary import summarize

SHARED = Path(__file__).parents[3] / "shared" / "tvm-logs"
TENSOR = [["TENSOR", [8, 16], "float32"], [1, 1]]


def autotvm(costs, error=0, target="llvm", arguments=TENSOR):
    return {
        "input": [target, "dense.x86", arguments, {}],
        "config": {"index": 0, "code_hash": None, "entity": [["tile", "sp", [-1, 4]]]},
        "result": [costs, error, 1.5, 1.6e9],
        "version": 0.2,
    }


def old_autotvm(costs, error=0):
    config = {"i": 0, "c": None, "e": [["tile", "sp", [2, 4]]], "t": ""}
    return {"i": ["llvm", "dense", TENSOR, {}, [], config], "r": [costs, error, 1, 1.5e9], "v": 0.1}


def auto_scheduler(costs, error=0):
    task = ['["matmul", 8, 16]', "llvm", [2, 64, 64], "", 0]
    return {"i": [task, [[], [["CI", 1]]]], "r": [costs, error, 1, 1.6e9], "v": "v0.6"}


def meta_schedule(costs):
    target = {"kind": "llvm", "keys": ["cpu"], "num-cores": 2, "tag": ""}
    return [0, [[[], [[4, [2, 4]]]], costs, target, [["TENSOR", "float32", [8, 16]]]]]


def write(path, *records):
    path.write_text("# tuned\n" + "".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.mark.parametrize(
    ("line", "tool", "name"),
    [
        (autotvm, "AutoTVM", "dense.x86 8x16 1x1"),
        (old_autotvm, "AutoTVM", "dense 8x16 1x1"),
        (auto_scheduler, "auto_scheduler", "matmul 8,16"),
    ],
)
def test_failures_are_classed_and_the_best_is_the_lowest_mean(tmp_path, line, tool, name):
    failures = [line([1e-9], error) for error in range(1, 9)]
    summary = summarize(write(tmp_path / "log", line([1, 1, 10]), line([2, 4]), *failures))
    (task,) = summary.tasks
    assert (summary.tvm_tool, summary.target, summary.estimated_s) == (tool, "llvm", None)
    assert (task.name, task.trials, task.best_s, task.default_s) == (name, 10, 3, None)
    assert summary.failures == {
        "invalid_schedule": 1, "build_error": 2, "run_error": 1, "wrong_answer": 1,
        "build_timeout": 1, "run_timeout": 1, "unknown_error": 1,
    }  # fmt: skip


def test_a_meta_schedule_folder_is_read_and_its_sentinel_is_no_time(tmp_path):
    records = [meta_schedule(costs) for costs in [[1e10]] * 300 + [[0.5], None]]
    write(tmp_path / "database_tuning_record.json", *records)
    summary = summarize(tmp_path)
    assert summary.target == "llvm -num-cores=2"
    assert summary.to_json()["trials"] == {"total": 302, "ok": 1, "failed": 300, "unmeasured": 1}
    assert {trial.status for trial in summary.errors} == {"unknown_error"}
    assert summary.tasks[0].best_s == 0.5
    with pytest.raises(LogError, match=r"database_tuning_record\.json beside it"):
        summarize(write(tmp_path / "database_workload.json", ["123", "AAAA"]))


def test_tasks_are_kept_apart_by_target_and_by_dtype(tmp_path, caplog):
    half = [["TENSOR", [8, 16], "float16"], [1, 1]]
    records = autotvm([1]), autotvm([2], target="cuda"), {"input": 3}, autotvm([3], arguments=half)
    summary = summarize(write(tmp_path / "log", *records))
    assert {task.name: task.best_s for task in summary.tasks} == {
        "dense.x86 8x16 1x1 on llvm": 1,
        "dense.x86 8x16 1x1 on cuda": 2,
        "dense.x86 8x16 1x1 on llvm #2": 3,
    }
    assert "line 4" in caplog.text


@pytest.mark.parametrize("line", [autotvm, old_autotvm, auto_scheduler, meta_schedule])
def test_only_a_report_can_use_them(tmp_path, line):
    with pytest.raises(LogError, match=r"written by TVM.*so resume cannot use it"):
        next(read_records(write(tmp_path / "log", line([1.0])), "resume"))


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs logs that TVM wrote")
@pytest.mark.parametrize(
    ("name", "tasks", "trials", "failed"),
    [
        ("autotvm-llvm-v0.01.log", 35, 35, 0),
        ("autotvm-llvm-v0.04.log", 35, 35, 0),
        ("autotvm-rocm-v0.05.log", 217, 217, 0),
        ("auto_scheduler-resnet50-llvm.json", 26, 26, 0),
        ("meta_schedule/database_tuning_record.json", 1, 24, 1),
    ],
)
def test_real_logs(caplog, name, tasks, trials, failed):
    summary = summarize(SHARED / name)
    assert len(summary.timed_tasks) == len(summary.tasks) == tasks
    assert (summary.counts.total, summary.counts.failed) == (trials, failed)
    assert not caplog.text
