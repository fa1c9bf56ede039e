"""A decoder's log from format 2, whose attention copied the cache itself."""

import shutil
from pathlib import Path

import pytest

import tunecli
from tunecli.targets.cpu.host import why_not_runnable
from tunecli.targets.parse import parse_target

TARGET = "llvm -mcpu=haswell -num-cores=1"


def test_it_reports_resumes_and_compiles(tmp_path, monkeypatch):
    if reason := why_not_runnable(parse_target(TARGET)):
        pytest.skip(reason)
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "format-2/decoder", tmp_path / "own"))
    monkeypatch.setattr("tunecli.tuning.resume._chip", lambda machine: "any")
    before = tunecli.report("run.jsonl", html="run.html", csv="run.csv")
    assert any("_cache_" in task.name for task in before.tasks)
    after = tunecli.resume("run.jsonl", trials=2)
    assert after.counts.ok == before.counts.ok + 2 and after.status == "complete"
    assert [task.name for task in after.tasks] == [task.name for task in before.tasks]
    model = tunecli.compile("model.onnx", target=TARGET, records="run.jsonl", library=False)
    assert "tuned" in {task.source for task in model.tasks}
