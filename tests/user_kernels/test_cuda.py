"""CUDA kernels: built by the real NVRTC, and launched on the driver's double or on a GPU."""

import ctypes
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tunecli
from tests.cuda_double import Bindings, Card, Driver
from tests.user_kernels.harness import VALUES, kernel, trials_of
from tunecli.errors import BuildError, DeviceError
from tunecli.measure.device import WrongAnswerError
from tunecli.targets.compilers import compiler_version
from tunecli.targets.cuda.devices import detect_target
from tunecli.targets.cuda.driver import open_driver

EXAMPLE = Path(__file__).parents[2] / "examples/kernels/transpose.t1.json"
ADDING = """
__constant__ float offset[1];
__global__ void add(float *y, const float *x, float by, int n) {
    int i = blockIdx.x * BLOCK + threadIdx.x;
    if (i < n) y[i] += by * x[i] + offset[0];
}
"""


@pytest.fixture(autouse=True)
def nvrtc():
    try:
        compiler_version("cuda")
    except DeviceError as error:
        pytest.skip(str(error))


def adding(**given):
    usual = {
        "parameters": {"BLOCK": [16, 48, 2048]},
        "arguments": [VALUES.copy(), VALUES, 2.0, 64],
        "expected": [3 * VALUES + 5, None, None, None],
        "constants": {"offset": np.float32([5])},
        "grid": "64 / BLOCK",
        "block": "BLOCK",
    }
    return kernel(ADDING, "add.cu", **usual | given)


class AddingDriver(Driver):
    """It does what `ADDING` does, from the bytes that the launch is given."""

    def cuModuleLoadDataEx(self, image, count, options, values):
        assert ctypes.string_at(image, 4) == b"\x7fELF"
        return self._new({b"_Z3addPfPKffi": None})

    def cuModuleGetGlobal(self, module, name):
        assert name == b"offset"
        self.offset = self.cuMemAlloc(4)
        return self.offset, 4

    def cuLaunchKernel(self, function, blocks, _y, _z, threads, *rest):
        kinds = ctypes.c_uint64, ctypes.c_uint64, ctypes.c_float, ctypes.c_int32
        places = (ctypes.c_uint64 * 4).from_address(rest[-2])
        y, x, by, n = (kind.from_address(at).value for kind, at in zip(kinds, places, strict=True))
        self._queue(rest[-3], partial(self._add, y, x, by, min(n, blocks * threads)))

    def _add(self, y, x, by, n):
        y, x, offset = (
            np.ctypeslib.as_array((ctypes.c_float * size).from_address(address))
            for address, size in ((y, n), (x, n), (self.offset, 1))
        )
        self.launched.append(float(y[0]))
        y += by * x + offset
        self._spend(2e-5)


class AddingBindings(Bindings):
    def cuModuleGetGlobal(self, module, name):
        result, variable = self._call("cuModuleGetGlobal", module, name)
        return result, *variable


@pytest.fixture
def double(tmp_path, monkeypatch):
    driver = AddingDriver(tmp_path, [Card()])
    monkeypatch.setattr(
        "tunecli.targets.cuda.driver.import_module", lambda _: AddingBindings(driver)
    )
    open_driver.cache_clear()
    yield driver
    open_driver.cache_clear()


def test_each_launch_gets_converted_scalars_constants_and_restored_arrays(double):
    with trials_of(adding(), detect_target(), timed=True) as trial:
        (samples,) = trial(BLOCK=48).samples
    assert samples == pytest.approx([2e-5] * len(samples), rel=0.05)
    assert set(double.launched) == {1.0}


def test_a_grid_that_is_too_small_and_a_scalar_of_the_wrong_kind_are_caught(double):
    with trials_of(adding(grid="64 // BLOCK"), detect_target()) as trial:
        trial(BLOCK=16)
        with pytest.raises(WrongAnswerError, match="16 of 64 values of y"):
            trial(BLOCK=48)
    given = adding(arguments=[VALUES.copy(), VALUES, 2.0, 64.0])
    with trials_of(given, detect_target()) as trial, pytest.raises(BuildError, match="an integer"):
        trial(BLOCK=16)


def test_without_a_gpu_every_config_that_fits_is_built():
    summary = tunecli.tune(adding(), output="run.jsonl", target="cuda -arch=sm_90", measure=False)
    assert [(trial.config["BLOCK"], trial.status) for trial in summary.trials] == [
        (16, "unmeasured"),
        (48, "unmeasured"),
    ]


def test_a_header_cannot_override_a_parameter():
    given = adding(flags=["--pre-include=sizes.h"])
    Path("sizes.h").write_text("#define BLOCK 16\n")
    summary = tunecli.tune(given, output="run.jsonl", target="cuda -arch=sm_90", measure=False)
    assert [trial.status for trial in summary.trials] == ["unmeasured", "build_error"]
    assert "redefinition" in summary.errors[0].error.message


@pytest.mark.gpu
def test_on_a_gpu_every_config_is_right():
    try:
        detect_target()
    except DeviceError as error:
        pytest.skip(str(error))
    for number, given in enumerate((adding(), EXAMPLE)):
        summary = tunecli.tune(given, output=f"{number}.jsonl", trials=8)
        assert summary.counts.ok == summary.counts.total > 1
