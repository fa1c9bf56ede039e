"""Whole runs, with real workers and the machine's compiler."""

import json
import math
import tempfile
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import tunecli
from tests.measure.cluster.processes import Cluster
from tests.measure.faults import eventually
from tests.user_kernels.harness import DOUBLING, VALUES, kernel
from tunecli.cli.main import main
from tunecli.errors import TunecliError, UsageError
from tunecli.records.summary import summarize
from tunecli.reports.baseline import compare

FAULTY = """
#include "modes.h"
#if MODE == UNBUILDABLE
#error this mode is unfinished
#endif
void twice(float *y, const float *x, int n) {
    if (MODE == CRASHES) *(volatile int *)8 = 0;
    while (MODE == HANGS) __asm__ volatile("");
    for (int i = 0; i < n; i++) y[i] += (MODE == WRONG ? 3 : 2) * x[i];
    for (volatile int idle = 0; idle < (MODE == QUICK ? 1000 : MODE == SLOW ? 500000 : 0); idle++);
}
"""
MODES = ["SLOW", "CRASHES", "HANGS", "UNBUILDABLE", "WRONG", "QUICK"]


def shell(*words):
    return CliRunner().invoke(main, words, catch_exceptions=False)


def faulty(modes=MODES):
    Path("modes.h").write_text("".join(f"#define {m} {at}\n" for at, m in enumerate(MODES)))
    arguments = [VALUES.copy(), VALUES, np.int32(64)]
    expected = [3 * VALUES, None, None]
    return kernel(FAULTY, parameters={"MODE": modes}, arguments=arguments, expected=expected)


def test_a_faulty_space_from_python_to_the_shell_and_the_library(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    given = faulty()
    tunecli.tune(given, output="run.jsonl", trials=1, threads=1, run_timeout=0.5)
    assert np.array_equal(given.arguments[0], VALUES)

    monkeypatch.chdir(scratch)
    resumed = shell("resume", "../run.jsonl", "--trials", "10", "--verbose")
    monkeypatch.chdir(tmp_path)
    assert resumed.exit_code == 0
    assert "#error this mode is unfinished" in resumed.stderr
    assert "MODE=QUICK" in resumed.stdout
    summary = summarize("run.jsonl")
    statuses = ("run_error", "run_timeout", "build_error", "wrong_answer")
    assert summary.failures == dict.fromkeys(statuses, 1)
    assert summary.tasks[0].config["MODE"] == "QUICK"
    assert not list(scratch.iterdir())

    shell("report", "run.jsonl", "--emit", ".", "--t4", "t4.json")
    assert "\n#define MODE QUICK\n" in Path("twice.tuned.h").read_text()
    assert tunecli.tune("t4.json", output="replayed.jsonl").failures == summary.failures
    description = json.loads(shell("describe", "run.jsonl", "--diff", "--json").stdout)
    assert description["compilers"]["c"] and not description["differences"]

    again = tunecli.tune(description["run"]["command"].split()[2], output="again.jsonl", threads=1)
    assert (again.counts.total, again.tasks[0].source) == (0, "library")

    Path("modes.h").write_text(Path("modes.h").read_text() + "/* edited */")
    with pytest.raises(TunecliError, match=r"modes\.h has changed"):
        tunecli.resume("run.jsonl", trials=1)
    edited = tunecli.tune(given, output="edited.jsonl", threads=1, trials=2)
    assert [trial.config["MODE"] for trial in edited.trials] == ["SLOW", "QUICK"]
    (change,) = compare(edited, summary, 10).tasks
    assert change.slowdown is not None


def test_the_librarys_config_is_checked_on_todays_values():
    text = """
    void twice(float *y, const float *x, int n) {
        for (volatile int idle = 0; idle < 500000 * (1 - CLAMPS); idle++);
        for (int i = 0; i < n; i++) y[i] = CLAMPS && x[i] < 0 ? 0 : 2 * x[i];
    }
    """
    for sign, winner in ((1, 1), (-1, 0)):
        arguments = [np.zeros_like(VALUES), sign * VALUES, 64]
        given = kernel(text, parameters={"CLAMPS": [0, 1]}, arguments=arguments)
        summary = tunecli.tune(given, output=f"{winner}.jsonl", threads=1)
        assert summary.tasks[0].config["CLAMPS"] == winner


def test_a_cluster_builds_with_its_own_compiler_and_keeps_no_files(tmp_path, monkeypatch):
    pytest.importorskip("distributed")
    (scratch := tmp_path / "scratch").mkdir()
    with Cluster(tmp_path) as cluster:
        cluster.add_workers("far", environment={"TMPDIR": str(scratch)})
        monkeypatch.setenv("CC", "absent-cc")
        given = faulty(["SLOW", "WRONG", "QUICK"])
        summary = tunecli.tune(given, output="run.jsonl", threads=1, cluster=cluster.address)
        eventually(lambda: not list(scratch.glob("tunecli-*")))
    assert {trial.worker for trial in summary.trials} == {"far"}
    assert (summary.tasks[0].config["MODE"], summary.failures) == ("QUICK", {"wrong_answer": 1})


def test_a_default_that_fails_is_refused_with_the_compilers_words():
    with pytest.raises(UsageError, match=r"(?s)default config.*MODE=UNBUILDABLE.*is unfinished"):
        tunecli.tune(faulty(MODES[3:]), output="run.jsonl")
    assert not list(Path().glob("run.*"))


def test_a_closure_is_tuned_in_the_workers_and_resumed():
    factor = 2

    def scale(result, values, offset):
        result[:] = factor * values + math.sqrt(offset)

    arguments = [np.zeros_like(VALUES), VALUES]
    given = tunecli.Function(scale, parameters={"offset": [0.0, 0.5, -1.0]}, arguments=arguments)
    tunecli.tune(given, output="run.jsonl", trials=1)
    summary = tunecli.resume("run.jsonl", trials=5)
    assert summary.failures == {"wrong_answer": 1, "run_error": 1}
    assert any("math.sqrt(offset)" in trial.error.traceback for trial in summary.errors)
    tunecli.report("run.jsonl", emit=".")
    assert json.loads(Path("scale.tuned.json").read_text()) == {"offset": 0.0}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"name": "twise"}, "no function 'twise'. Did you mean 'twice'"),
        ({"conditions": ["STEP > 1", "STEP > 9"]}, "leave no config: 'STEP > 9'"),
        ({"conditions": ["STEPS > 1"]}, "STEPS is unknown. Did you mean 'STEP'"),
        ({"conditions": [lambda config: True]}, "must be text"),
        ({"parameters": {"STEP": []}}, "STEP has no values"),
        ({"parameters": {"STEP": range(10**12)}}, "more than 10,000 values"),
        ({"parameters": {"A B": [1]}}, "no identifier"),
        ({"arguments": [VALUES, VALUES]}, "takes 3 arguments, and 2 are given"),
        ({"arguments": [np.zeros(64), VALUES, 64]}, "pass an array of float32"),
        ({"arguments": [VALUES[::2], VALUES, 32]}, "gaps between its elements"),
        ({"expected": [VALUES]}, "expected has 1 items for 3 arguments"),
        ({"expected": [VALUES[1:], None, None]}, r"y has the shape \(64,\)"),
        ({"text": "#define STEP 1\n" + DOUBLING}, "under #ifndef STEP"),
        ({"expected": [[1, [2]], None, None]}, "are ragged"),
        ({"scratch": [1.0]}, "list places of arguments"),
        ({"flags": None}, "flags is None"),
        ({"constants": None}, "must be a dictionary"),
        ({"file": "twice.cu"}, "needs its launch"),
    ],
)
def test_a_mistake_is_named_before_a_log_exists(given, message):
    with pytest.raises(UsageError, match=message):
        tunecli.tune(kernel(**given), output="run.jsonl")
    assert not list(Path().glob("run.*"))


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CC", "absent-cc")
    with pytest.raises(TunecliError, match="cannot run the C compiler 'absent-cc'"):
        tunecli.tune(kernel(), output="run.jsonl")


def test_the_log_never_replaces_a_header():
    with pytest.raises(UsageError, match="also read"):
        tunecli.tune(faulty(), output="modes.h", overwrite=True)


def test_the_key_covers_source_headers_flags_and_sizes_and_not_the_folder(tmp_path, monkeypatch):
    def name(folder, header="", text=DOUBLING, **given):
        (tmp_path / folder / "include").mkdir(parents=True)
        monkeypatch.chdir(tmp_path / folder)
        Path("include/own.h").write_text(header)
        given.setdefault("flags", [f"-I{Path('include').absolute()}"])
        (task,) = tunecli.api.list_tasks(kernel(f"#include <own.h>\n{text}", **given)).tasks
        return task.name

    names = [
        name("a"),
        name("b", header=" "),
        name("c", text=DOUBLING + " "),
        name("d", flags=["-Iinclude", "-O1"]),
        name("e", arguments=[np.zeros_like(VALUES), VALUES, 32]),
    ]
    monkeypatch.setenv("CC", "cc -fno-builtin")
    names.append(name("f"))
    monkeypatch.delenv("CC")
    assert len(set(names)) == len(names)
    assert name("g") == names[0]
