import json
import platform
import shlex

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import tunecli
from tests import models
from tests.models import assert_close, expected_outputs, inputs_of
from tunecli.cli.main import main

EXTERNAL = {"save_as_external_data": True, "location": "model.weights", "size_threshold": 0}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(models.dense(), "dense.onnx")
    onnx.save(models.with_fallbacks(), "fallbacks.onnx")
    return tmp_path


def invoke(line):
    return CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)


def test_an_untuned_model_compiles_and_says_why_it_is_not_tuned():
    result = invoke("compile dense.onnx -o out/model.tcm")
    assert result.exit_code == 0
    assert "0 of 2 tasks tuned" in result.stdout and "Not tuned (" in result.stdout
    model = tunecli.load("out/model.tcm")
    inputs = inputs_of(model)
    assert_close(model.run(None, inputs), expected_outputs(models.dense(), inputs))


def test_records_come_ahead_of_the_library_and_strict_fails_on_a_miss(folder):
    tunecli.tune("dense.onnx", output="run.jsonl", trials=4, tuner="random", threads=1)

    def sources(options, exit_code=0):
        result = invoke(f"compile dense.onnx --strict --json {options}")
        assert result.exit_code == exit_code
        return {
            (task["source"], bool(task["reason"])) for task in json.loads(result.stdout)["tasks"]
        }

    assert sources("-o a.tcm --threads 1 --records run.jsonl") == {("tuned", False)}
    assert sources("-o b.tcm --threads 1") == {("library", False)}
    assert sources("-o c.tcm --threads 1 --no-library", exit_code=1) == {("default", True)}
    assert sources("-o d.tcm --threads 2 --records run.jsonl", exit_code=1) == {("default", True)}
    assert sorted(path.name for path in folder.glob("*.tcm")) == ["a.tcm", "b.tcm"]


def test_strict_covers_every_target_and_not_only_the_one_that_runs_here(folder):
    tunecli.tune("dense.onnx", output="run.jsonl", trials=4, tuner="random", threads=1)
    other = "-mcpu=x86-64-v2" if platform.machine() == "x86_64" else "-mcpu=cortex-a53"
    targets = f"--threads 1 --target llvm --target 'llvm {other}'"
    result = invoke(f"compile dense.onnx -o a.tcm --strict {targets}")
    assert result.exit_code == 1 and not (folder / "a.tcm").exists()
    assert result.stderr.count("not tuned for") == 1 and other in result.stderr


def test_a_fallback_is_never_silent():
    result = invoke("compile fallbacks.onnx -o model.tcm --json")
    assert json.loads(result.stdout)["fallback_ops"] == ["Det"]
    assert "Det (node 'determinant')" in result.stderr


@pytest.mark.parametrize(
    ("output", "stem"), [("build/net", "build/net"), ("net.v2.o", "net.v2"), ("new/", "new/model")]
)
def test_the_c_format_lists_its_files(output, stem, folder):
    files = json.loads(invoke(f"compile dense.onnx -o {output} --format c --json").stdout)["files"]
    assert {f"{stem}.h", f"{stem}.o", f"{stem}.weights"} <= set(files)
    assert all((folder / file).is_file() for file in files)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile fallbacks.onnx -o model.tcm --no-fallback", "Det (node 'determinant')"),
        ("compile fallbacks.onnx -o model --format c", "C has nothing to fall back on"),
        ("compile dense.onnx -o model --format c --target portable", "is for one target"),
        ("compile dense.onnx -o model --format c --target cuda", "is for CPU targets"),
        ("compile dense.onnx -o dense.onnx", "also read by this command"),
        ("compile dense.onnx -o .", "it is a folder"),
        ("compile dense.onnx -o dense.onnx/model.tcm", "no writable folder"),
        ("compile dense.onnx -o model.tcm --records absent.jsonl", "absent.jsonl"),
    ],
)
def test_a_refusal_is_one_message_and_writes_nothing(line, message, folder):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    result = invoke(line)
    assert result.exit_code == 2 and message in result.stderr
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_an_axis_stays_open_or_takes_a_range_and_samples_do_not_fix_a_batch(folder):
    proto = models.dense()
    for value in (*proto.graph.input, *proto.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "rows"
    onnx.save(proto, "open.onnx")
    (folder / "inputs").mkdir()
    np.savez("inputs/0.npz", x=np.ones((3, 12), np.float32))
    assert "Open sizes: rows\n" in invoke("compile open.onnx -o a.tcm").stdout
    assert "rows (from 2 to 9)" in invoke("compile open.onnx -o a.tcm --dim rows=2..9").stdout
    flags = "--samples inputs --precision int8 --json"
    document = json.loads(invoke(f"compile open.onnx -o a.tcm {flags}").stdout)
    assert (document["inputs"][0]["shape"], document["precision"]) == (["rows", 12], {"int8": 2})


def test_repeated_targets_go_into_one_file():
    other = "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a53"
    result = invoke(f"compile dense.onnx -o a.tcm --target llvm --target '{other}'")
    assert "Also for: llvm" in result.stdout
    assert len(tunecli.load("a.tcm").targets) == 2


@pytest.mark.parametrize(
    "line",
    [
        "compile model.onnx -o model.weights",
        "compile model.onnx -o link",
        "compile model.onnx --format c -o model",
        "compile model.onnx --samples inputs -o inputs/0.npz",
        "tune model.onnx --trials 0 --overwrite -o model.weights",
        "tune model.onnx --trials 0 --samples inputs --overwrite -o inputs/0.npz",
        "run dense.tcm --compare model.onnx --outputs model.weights",
    ],
)
def test_no_command_writes_over_a_file_that_it_reads(line, folder):
    def contents():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    onnx.save(models.dense(), "model.onnx", **EXTERNAL)
    (folder / "link").symlink_to("model.weights")
    (folder / "inputs").mkdir()
    np.savez("inputs/0.npz", **inputs_of(models.compiled(models.dense)))
    models.compiled(models.dense).save("dense.tcm")
    before, result = contents(), invoke(line)
    assert result.exit_code == 2 and "also read by this command" in result.stderr
    assert contents() == before


def test_a_model_is_not_saved_over_its_own_weights(folder):
    onnx.save(models.dense(), "model.onnx", **EXTERNAL)
    model = tunecli.compile("model.onnx")
    for write, name in ((model.save, "model.weights"), (model.export_c, "model")):
        with pytest.raises(tunecli.TunecliError, match="also read"):
            write(name)
