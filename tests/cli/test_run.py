import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from tests import models
from tests.models import assert_close, compiled, expected_outputs, inputs_of
from tunecli.cli.main import main
from tunecli.comparison import onnx_runtime
from tunecli.comparison.latency import Latency


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    compiled(models.dense).save("model.tcm")
    onnx.save(models.dense(), "model.onnx")


def run(options):
    arguments = ["run", "--duration", "0.01s", *options.split()]
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


@pytest.mark.parametrize("file", ["in.npz", "compressed.npz", "in.npy"])
def test_arrays_are_read_and_written(file):
    inputs = inputs_of(compiled(models.dense), seed=5)
    np.savez("in.npz", **inputs)
    np.savez_compressed("compressed.npz", x=np.asfortranarray(inputs["x"]))
    np.save("in.npy", inputs["x"])
    result = run(f"model.tcm --inputs {file} --outputs out.npz")
    assert result.exit_code == 0 and "median" in result.stdout and "p99" in result.stdout
    with np.load("out.npz") as outputs:
        assert_close([outputs["y"], outputs["hidden"]], expected_outputs(models.dense(), inputs))


def test_the_profile_and_the_comparison_as_json():
    document = json.loads(run("model.tcm --profile --compare model.onnx --json").stdout)
    assert 0 < document["median_s"] <= document["p99_s"]
    assert {step["label"] for step in document["profile"]} == {"first", "second"}
    assert document["profile"][0]["time_s"] >= document["profile"][1]["time_s"]
    compared = document["compare"]
    assert compared["matches"] and compared["onnxruntime"]["median_s"] > 0
    assert [output["name"] for output in compared["outputs"]] == ["y", "hidden"]


def test_the_profile_shows_fallbacks():
    compiled(models.with_fallbacks).save("fallbacks.tcm")
    assert re.search("fallback Det +determinant", run("fallbacks.tcm --profile").stdout)


@pytest.mark.parametrize(
    ("theirs_s", "verdict"),
    [(1.0, "ONNX Runtime is faster: 2.00x"), (3.0, "tunecli is faster: 1.50x"), (2.01, "equally")],
)
def test_the_winner_is_named_plainly(theirs_s, verdict, monkeypatch):
    times = {"ours": Latency(((2.0,),)), "theirs": Latency(((theirs_s,),))}
    monkeypatch.setattr(onnx_runtime, "interleave", lambda runs, seconds: times)
    result = run("model.tcm --compare model.onnx")
    assert result.exit_code == 0 and verdict in result.stdout


def test_a_mismatch_exits_1_unless_the_tolerance_allows_it():
    other = models.dense()
    weight = other.graph.initializer[2]
    weight.raw_data = (onnx.numpy_helper.to_array(weight) * np.float32(1.01)).tobytes()
    onnx.save(other, "other.onnx")
    result = run("model.tcm --compare other.onnx")
    assert result.exit_code == 1
    assert "output 'y' differs" in result.stderr and "hidden" not in result.stderr
    assert run("model.tcm --compare other.onnx --rtol 0.02").exit_code == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("model.onnx", "not a compiled model"),
        ("model.tcm --inputs absent.npz", "cannot read absent.npz"),
        ("model.tcm --inputs model.onnx", "not an .npz file"),
        ("model.tcm --inputs cut.npz", "cannot read cut.npz"),
        ("model.tcm --inputs pickled.npz", "cannot read pickled.npz"),
        ("model.tcm --inputs unnamed.npz", "no input 'arr_0'"),
        ("model.tcm --outputs model.tcm", "also read by this command"),
        ("model.tcm --compare absent.onnx", "no file absent.onnx"),
        ("model.tcm --compare lookup.onnx", "ONNX Runtime cannot run lookup.onnx"),
        ("model.tcm --rtol 1", "tolerances of --compare"),
    ],
)
def test_bad_input_exits_2(options, message):
    np.savez("unnamed.npz", np.zeros((5, 12), np.float32))
    np.savez("pickled.npz", x=np.array([None]))
    Path("cut.npz").write_bytes(Path("unnamed.npz").read_bytes()[:200])
    onnx.save(models.lookup(), "lookup.onnx")
    result = run(options)
    assert result.exit_code == 2 and message in result.stderr


def test_comparing_without_onnxruntime_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr("tunecli.comparison.onnx_runtime.onnx_runtime", lambda: None)
    result = run("model.tcm --compare model.onnx")
    assert result.exit_code == 2 and "pip install onnxruntime" in result.stderr
