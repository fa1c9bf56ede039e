import json

import pytest

from tunecli.errors import LogError
from tunecli.records.reader import read_records
from tunecli.records.summary import summarize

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


def convolution_0_1(channels):
    """With what is only in real lines: bare numbers and words as arguments, and plain knobs."""
    tensors = [["TENSOR", shape, "float32"] for shape in ([1, channels, 9, 9], [8, channels, 3, 3])]
    arguments = [*tensors, 3, [1, 1], "NCHW", "float32"]
    knobs = [["tile_oc", "sp", [2, 4]], ["unroll_kw", "ot", False]]
    config = {"i": 7, "c": None, "e": knobs, "t": ""}
    task = ["llvm -mcpu=haswell", "topi_x86_conv2d", arguments, {}, ["conv2d", [1, 1]], config]
    return {"i": task, "r": [[channels * 1e-5], 0, 1.7, 1.5e9], "v": 0.1}


def convolution_0_2(channels):
    target, _, arguments, _, _, old = convolution_0_1(channels)["i"]
    return {
        "input": [target, "conv2d.x86", arguments, {}],
        "config": {"index": 7, "code_hash": None, "entity": old["e"]},
        "result": [[channels * 1e-5], 0, 1.7, 1.5e9],
        "version": 0.2,
        "tvm_version": "0.7.dev0",
    }


def hashed_workload(channels):
    task = [json.dumps(["0123456789abcdef" * 2, 1, channels]), "llvm -keys=cpu", [8, 64], "", 2]
    steps = [["SP", 3, 1, channels, [4], 1], ["PR", 1, 0, "auto_unroll_max_step$16"]]
    return {"i": [task, [[], steps]], "r": [[channels * 1e-5] * 3, 0, 0.2, 1.6e9], "v": "v0.5"}


def traced_workload(channels):
    # A trace holds whole JSON documents as text, whose brackets are not the line's nesting.
    index_map = json.dumps({"nodes": [{"data": [node]} for node in range(200)]}, indent=2)
    trace = [["GetLoops", ["b0"], [], ["l1"]], ["TransformLayout", ["b0", index_map], [None], []]]
    line = meta_schedule([channels * 1e-5])
    line[0], line[1][0][0] = channels, trace
    return line


@pytest.mark.parametrize(
    ("line", "name", "config"),
    [
        (convolution_0_1, "topi_x86_conv2d 1x4x9x9 8x4x3x3 3 1x1 NCHW float32", "unroll_kw"),
        (convolution_0_2, "conv2d.x86 1x4x9x9 8x4x3x3 3 1x1 NCHW float32", "unroll_kw"),
        (hashed_workload, "01234567 1,4", "steps"),
        (traced_workload, "workload4 8x16", "decisions"),
    ],
)
def test_a_whole_network_is_read_task_by_task(tmp_path, caplog, line, name, config):
    summary = summarize(write(tmp_path / "log", *map(line, (4, 8, 4, 16))))
    assert [task.trials for task in summary.tasks] == [2, 1, 1]
    assert [task.best_s for task in summary.tasks] == pytest.approx([4e-5, 8e-5, 16e-5])
    assert summary.tasks[0].name == name and config in summary.tasks[0].config
    assert not caplog.text
