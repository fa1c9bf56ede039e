from functools import partial

import pytest

import tunecli
from tests.simulation import SimulatedMachine, layers_model, toy_plugin
from tunecli.schedules.plugins import load_plugins


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    load_plugins([])


@pytest.fixture
def machine(monkeypatch):
    return SimulatedMachine(monkeypatch)


@pytest.fixture
def toy(tmp_path):
    return toy_plugin(tmp_path)


@pytest.fixture
def tune(machine, toy):
    """`tunecli.tune` on the simulated machine."""
    return partial(tunecli.tune, plugins=[toy], tuner="random")


@pytest.fixture
def model(tmp_path):
    return layers_model(tmp_path / "layers.onnx")
