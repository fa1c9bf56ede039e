import json

import numpy as np
import pytest

from tunecli.targets import machine
from tunecli.targets.cpu.cores import usable_cores
from tunecli.targets.parse import parse_target


def test_describes_the_software_and_the_hardware():
    description = machine.describe_machine()
    assert json.loads(json.dumps(description)) == description
    assert description["dependencies"]["numpy"] == np.__version__
    assert {"llvmlite", "onnx", "click", "rich"} <= description["dependencies"].keys()
    assert description["cpu"]["usable_cores"] == usable_cores()
    assert parse_target(description["target"]) == parse_target("llvm")


def test_records_only_variables_that_affect_speed(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.setenv("CUDA_REGISTRY_TOKEN", "hunter2")
    description = machine.describe_machine()
    assert description["environment_variables"]["OMP_NUM_THREADS"] == "3"
    assert "hunter2" not in json.dumps(description)


@pytest.mark.parametrize(
    ("name", "text", "commit"),
    [
        ("extra_metadata/commit", "abc123\n", "abc123"),
        ("direct_url.json", '{"vcs_info": {"commit_id": "def456"}}', "def456"),
        ("direct_url.json", '{"dir_info": {}}', None),
        ("RECORD", "", None),
    ],
)
def test_finds_the_commit_of_an_installed_copy(tmp_path, monkeypatch, name, text, commit):
    information = tmp_path / "tunecli-9.dist-info"
    (information / name).parent.mkdir(parents=True)
    (information / name).write_text(text)
    (information / "METADATA").write_text("Metadata-Version: 2.1\nName: tunecli\nVersion: 9\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(machine, "_PACKAGE", tmp_path / "tunecli")
    assert (machine.tunecli_version(), machine.tunecli_commit()) == ("9", commit)
