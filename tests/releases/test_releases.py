"""What users stored with each release still serves them.

Each folder holds a model, with the log, the library and the `.tcm` file that one release made of
it for `llvm -mcpu=haswell` on one thread. From format 2 on, the width is open and the convolution
is in int8. Only the paths in them were edited. Never write them again with a later release.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import tunecli
from tests.models import expected_outputs
from tunecli.artifact.tcm import ModelFile
from tunecli.targets.cpu.host import why_not_runnable

TARGET = {"target": "llvm -mcpu=haswell", "threads": 1}
FOLDERS = sorted(Path(__file__).parent.glob("format-*"))


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name, autouse=True)
def lowered(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "release"))
    if reason := why_not_runnable(ModelFile(Path("model.tcm")).targets[0]):
        pytest.skip(reason)
    return request.param.name != "format-1"


def assert_right(model, lowered):
    for width in (48, 53, 64) if lowered else (8,):
        feed = {"x": np.random.default_rng(width).standard_normal((1, 32, 64, width), np.float32)}
        (ours,), (right,) = model.run(None, feed), expected_outputs(onnx.load("model.onnx"), feed)
        error = np.linalg.norm(ours - right) / np.linalg.norm(right)
        assert 1e-4 < error < 0.05 if lowered else error < 1e-5


def assert_covered(model, source):
    """A calibrated task has since gained a guard, which ends its name."""
    covered = {task.name.split("_rescaled")[0] for task in model.tasks if task.source == source}
    assert covered == {task.name.split("_rescaled")[0] for task in tunecli.load("model.tcm").tasks}


def test_the_compiled_model_runs(lowered):
    assert_right(tunecli.load("model.tcm"), lowered)


def test_the_log_reports_and_resumes(lowered, monkeypatch):
    monkeypatch.setattr("tunecli.tuning.resume._chip", lambda machine: "any")
    before = tunecli.report("run.jsonl", html="run.html", csv="run.csv")
    assert before.status == "complete" and (before.precision is not None) == lowered
    after = tunecli.resume("run.jsonl", trials=2)
    assert after.counts.ok == before.counts.ok + 2 == after.counts.total


def test_the_log_covers_its_tasks(lowered):
    model = tunecli.compile("model.onnx", records="run.jsonl", library=False, **TARGET)
    assert_covered(model, "tuned")
    assert_right(model, lowered)


def test_the_library_covers_its_tasks(lowered):
    lines = Path("run.jsonl").read_text().splitlines(keepends=True)
    kinds = [json.loads(line)["type"] for line in lines]
    Path("choice.jsonl").write_text("".join(lines[: kinds.index("trial")]))
    model = tunecli.compile("model.onnx", records="choice.jsonl", library="library", **TARGET)
    assert_covered(model, "library")
    assert_right(model, lowered)
