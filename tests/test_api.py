import subprocess
import sys

import onnx
import pytest

import tunecli


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


def test_importing_loads_no_heavy_dependency_and_nor_does_help():
    code = """
import sys, tunecli
from tunecli.cli.main import main
main(["--help"], standalone_mode=False)
print(sorted({"numpy", "onnx", "xgboost", "llvmlite", "rich"} & set(sys.modules)))
"""
    assert python(code).stdout.splitlines()[-1] == "[]"


def test_every_exported_name_exists():
    assert all(callable(getattr(tunecli, name)) for name in tunecli.__all__)
    assert not hasattr(tunecli, "tuner")


def test_a_misspelt_network_gets_a_suggestion():
    with pytest.raises(tunecli.TunecliError, match="Did you mean 'resnet18'"):
        tunecli.compile("resnet81")


@pytest.mark.parametrize("function", ["tune", "compile"])
@pytest.mark.parametrize("workload", [onnx.ModelProto(), b"\x08\x09", None])
def test_a_model_in_memory_that_is_no_model_is_refused(function, workload):
    with pytest.raises(tunecli.TunecliError, match=r"given as bytes|not a NoneType"):
        getattr(tunecli, function)(workload)
