"""A program's models, and recordings of them that are made without starting a process."""

import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.models import FLOAT, make_model, node
from tests.simulation import layers_model
from tunecli.programs import tuning
from tunecli.programs.recorder import recorder_for
from tunecli.tuning import start
from tunecli.workloads.samples.recording import start_recording


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    """`large` and `small` take 32 columns as `x0`. tunecli refuses the strings of `words`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    # A simulated machine takes the place of the one that a model's run opens.
    monkeypatch.setattr(tuning, "open_measurer", lambda *given: start.open_measurer(*given))
    layers_model("large.onnx", (32, 64, 64, 16), rows="rows")
    layers_model("small.onnx", (32, 8), rows="rows")
    text = (onnx.TensorProto.STRING, [1])
    nodes = [node("Identity", ["x0"], ["same"]), node("Cast", ["same"], ["y"], to=FLOAT)]
    onnx.save(make_model(nodes, {"x0": text}, {"y": (FLOAT, [1])}), "words.onnx")


@pytest.fixture
def record():
    """`record(large=3.0)` adds 18 calls of that model to `calls`, which took 3 s in all."""

    def add(**seconds):
        start_recording(Path("calls"), overwrite=False, append=True)
        for name, total_s in seconds.items():
            recorder = recorder_for(Path("calls").absolute(), f"{name}.onnx", 1)
            rng = np.random.default_rng(0)
            for call in range(18):
                x = rng.standard_normal((4 + call % 3, 32), np.float32)
                recorder.add({"x0": np.array(["1"]) if name == "words" else x}, total_s / 18)
            recorder.finish()

    return add


@pytest.fixture
def program():
    """The command that runs this code, with `ort`, `np` and an input `X` at hand."""

    def write(code, name="app.py"):
        head = "import numpy as np, onnxruntime as ort\nX = {'x0': np.eye(5, 32, dtype='f')}\n"
        Path(name).write_text(head + code)
        return [sys.executable, name]

    return write
