"""T1 files, recorded times, and what the report says of them."""

import gzip
import itertools
import json
import math
from pathlib import Path

import numpy as np
import pytest

import tunecli
from tests.user_kernels.harness import DOUBLING, VALUES, trials_of
from tests.user_kernels.test_runs import shell
from tunecli.errors import UsageError
from tunecli.measure.device import WrongAnswerError
from tunecli.reports.importance import influences
from tunecli.workloads.user.resolve import user_workload

CLEAN = "tile,order,on,time_ms\n1024,rows,true,1.5\n16,rows,false,\n16,columns,true,1234.125\n"


def recorded(content, name="times.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    workload = user_workload(name, 0)
    return workload.task, {row: trial.time_s for row, trial in workload.recorded.items()}


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        gzip.compress(CLEAN.encode(), mtime=0),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ",").replace("1024", "1.024"),
        CLEAN.replace("1024", '"1,024.00"').replace("1234.125", '"1,234.125"'),
        "Times,,,,\n,,,,\n" + CLEAN.replace("\n", ",\n").replace("true", "TRUE") + ",,,,\n",
        CLEAN.replace(",", " , ").replace("1.5", "1.50E+00"),
    ],
)
def test_a_table_as_a_spreadsheet_saves_it_is_the_same_task(saved):
    task, times_s = recorded(CLEAN)
    assert times_s == {
        (1024, "rows", True): 1.5e-3,
        (16, "rows", False): None,
        (16, "columns", True): 1.234125,
    }
    other, other_times_s = recorded(saved, "Saved Copy.CSV")
    assert (other.name, other_times_s) == (task.name, times_s)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("a,time_ms\n1,\n", "no config with a time"),
        ("a,time_ms\n1,2,5\n", "line 2 .* more cells"),
        ("a,time_ms\n\n1,fast\n", "line 3 .* the time 'fast'"),
        ("a,time_ms\n1,0\n", "above zero"),
        ("a,b,time_ms\n1,,2\n", "has no b"),
        ("a,time_ms\n#REF!,2\n", "line 2 .* has '#REF!'"),
        ("a,time_ms\ncafé,2\n".encode("cp1252"), "as UTF-8"),
        ("a,a,time_ms\n1,1,2\n", "two columns"),
        ("a;time_ms\n1;2,5\n2;2.5\n", "one decimal mark"),
        ("a\ttime_ms\n1\t2,500\n", "decimal comma or a thousands separator"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cut short"),
    ],
)
def test_a_table_that_cannot_be_read_says_why(text, message):
    with pytest.raises(UsageError, match=message):
        recorded(text)


def test_a_replay_resumes_and_reports_what_mattered():
    rows = itertools.product([1, 2, 4, 8, 16], range(6), ["<b>", "plain"])
    lines = (
        f"{tile},{idle},{word},{(1 + abs(math.log2(tile) - 2)) * (1.5 if word == '<b>' else 1)}"
        for tile, idle, word in rows
        if (tile, idle) != (16, 5)
    )
    Path("times.csv").write_text("\n".join(["tile,idle,word,time_ms", *lines]))
    assert shell("tune", "times.csv", "-o", "run.jsonl", "--trials", "20").exit_code == 0
    summary = tunecli.resume("run.jsonl", trials=100)
    assert (summary.counts.total, summary.tasks[0].best_s) == (58, 1e-3)
    tile, word, idle = influences(summary)
    assert (tile.parameter, word.parameter) == ("tile", "word") and idle.importance < 0.01
    ratios = [effect.time_ratio for effect in (*tile.effects, *word.effects)]
    assert ratios == pytest.approx([3, 2, 1, 2, 3, 1.5, 1], rel=0.03)
    assert "4: 1.00x" in shell("report", "run.jsonl", "--html", "run.html").stdout
    page = Path("run.html").read_text()
    assert "What mattered" in page and "&lt;b&gt;" in page and "<b>" not in page
    assert shell("report", "run.jsonl", "--csv", "times.csv").exit_code == 2
    assert not Path("library").exists()


def t1(values="[1, 2, 3, 4]", condition="STEP != 3", size="ProblemSize[0]", **spec):
    Path("twice.c").write_text(DOUBLING.replace("i < n", "i + STEP <= n"))
    VALUES.tofile("x.bin")
    (2 * VALUES).tofile("y.bin")
    vector = {"Type": "float", "MemoryType": "Vector", "Size": size}
    document = {
        "ConfigurationSpace": {
            "TuningParameters": [{"Name": "STEP", "Type": "int", "Values": values, "Default": 2}],
            "Conditions": [{"Expression": condition, "Parameters": ["STEP"]}],
        },
        "Budget": [{"Type": "ConfigurationFraction", "BudgetValue": 0.5}],
        "KernelSpecification": {
            "Language": "C",
            "KernelName": "twice",
            "KernelFile": "twice.c",
            "ProblemSize": [64],
            "Arguments": [
                {"Name": "y", **vector, "FillType": "Random"},
                {"Name": "x", **vector, "FillType": "BinaryRaw", "DataSource": "x.bin"},
                {"Type": "int32", "MemoryType": "Scalar", "FillValue": 64},
            ],
            "ReferenceArguments": [
                {"Name": "r", "TargetName": "y", "FillType": "BinaryRaw", "DataSource": "y.bin"}
            ],
            **spec,
        },
    }
    Path("twice.json").write_text(json.dumps(document), encoding="utf-8-sig")
    return "twice.json"


def test_a_t1_file_gives_its_default_its_budget_and_its_reference():
    workload = user_workload(t1(), 0)
    assert (workload.task.parameters[0].default, workload.trials) == (2, 2)
    with trials_of("twice.json") as trial:
        trial(STEP=4)
        with pytest.raises(WrongAnswerError, match=r"y\[63\]"):
            trial(STEP=3)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"values": "__import__('os').mkdir('made')"}, "not allowed"),
        ({"values": "[9 ** 9 ** 9]"}, "too much time or memory"),
        ({"values": "list(range(10 ** 12))"}, "too much time or memory"),
        ({"values": "[[0] * 9999 for i in range(9999)]"}, "too much time or memory"),
        ({"values": "[1 / 0]"}, "divides by zero"),
        ({"values": "[1.5]"}, "is no int"),
        ({"condition": "STEP << 10 ** 9"}, "cannot evaluate the condition"),
        ({"condition": "(" * 5000 + "1" + ")" * 5000}, "not a Python expression"),
        ({"size": "10 ** 15"}, "make the problem smaller"),
        ({"size": 63}, "needs a file of 252 bytes"),
        ({"Language": "OpenCL"}, "builds CUDA, C and C"),
        ({"KernelFile": "absent.c"}, r"cannot read .*absent\.c"),
        ({"Arguments": [{"Type": "float"}]}, "MemoryType"),
    ],
)
def test_a_t1_file_is_data(given, message):
    with pytest.raises(UsageError, match=message):
        user_workload(t1(**given), 0)
    assert not Path("made").exists()


def test_kernel_tuners_t4_keeps_each_failures_kind_and_its_unit():
    def result(tile, invalidity, value):
        measurements = [{"name": "time", "value": value, "unit": "us"}]
        return {
            "configuration": {"tile": tile},
            "times": {"compilation": 1.0},
            "invalidity": invalidity,
            "correctness": 1,
            "measurements": measurements,
        }

    results = [
        result(1, "compile", "CompilationFailedConfig"),
        result(2, "correct", 30),
        result(3, "constraints", "InvalidConfig"),
        result(4, "correct", 20),
    ]
    Path("t4.json").write_text(json.dumps({"results": results}))
    summary = tunecli.tune("t4.json", output="run.jsonl")
    (task,) = summary.tasks
    assert (summary.counts.total, summary.failures) == (3, {"build_error": 1})
    assert np.allclose([task.default_s, task.best_s], [30e-6, 20e-6], atol=0)
