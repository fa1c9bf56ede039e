import json

import numpy as np
import onnx

from tests.made_up_logs import header, tunecli, write_log
from tunecli.graph.loading.onnx_file import model_hash
from tunecli.records.types import Options
from tunecli.targets.machine import describe_machine


def test_the_machine_is_described_without_unrelated_variables(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.setenv("DEPLOY_TOKEN", "hunter2")
    machine = json.loads(tunecli("describe", "--json").stdout)
    text = tunecli("describe").stdout
    assert machine["dependencies"]["numpy"] == np.__version__
    for fact in (machine["cpu"]["model"], machine["llvm"], np.__version__, "OMP_NUM_THREADS=3"):
        assert fact in text
    assert "hunter2" not in text + json.dumps(machine)


def test_a_log_gives_its_machine_its_hash_and_its_command(tmp_path):
    log = write_log(tmp_path / "run.jsonl", [header(model_sha256="ab" * 32)])
    text = tunecli("describe", log).stdout
    assert "Example 1" in text and "ab" * 32 in text
    assert text.endswith("  tunecli tune net.onnx --seed 7\n")
    document = json.loads(tunecli("describe", log, "--json").stdout)
    assert document["cpu"]["model"] == "Example 1"
    assert (document["run"]["model_sha256"], document["run"]["seed"]) == ("ab" * 32, 7)


def test_diff_shows_only_what_differs(tmp_path):
    model, machine = tmp_path / "net.onnx", describe_machine()
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "empty", [], [])), model)
    facts = {"options": Options(workload=str(model)), "model_sha256": model_hash(model)}
    log = write_log(tmp_path / "run.jsonl", [header(environment=machine, **facts)])
    assert "No differences" in tunecli("describe", log, "--diff").stdout

    machine["dependencies"]["numpy"] = "0.1"
    machine["cpu"]["features"].append("warp-drive")
    write_log(log, [header(environment=machine, **facts)])
    model.unlink()
    text = " ".join(tunecli("describe", log, "--diff").stdout.split())
    assert f"dependencies.numpy in the log 0.1 here {np.__version__}" in text
    assert "cpu.features in the log +warp-drive here none" in text
    differences = json.loads(tunecli("describe", log, "--diff", "--json").stdout)["differences"]
    assert [one["name"] for one in differences] == [
        "dependencies.numpy", "cpu.features", "model_sha256"
    ]  # fmt: skip


def test_diff_needs_a_log():
    result = tunecli("describe", "--diff")
    assert result.exit_code == 2 and "name the log" in result.stderr
