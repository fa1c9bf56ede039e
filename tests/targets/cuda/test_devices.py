"""Finding GPUs, and saying what is missing where there are none."""

import pickle
from dataclasses import replace

import pytest
from click.testing import CliRunner

from tests.cuda_double import Bindings, Card
from tests.cuda_harness import AMPERE, HOPPER, TURING, doubled_driver
from tunecli.cli.main import main
from tunecli.errors import DeviceError, TargetError
from tunecli.targets.cuda.devices import (
    cuda_target,
    describe_gpus,
    gpu_identity,
    gpu_that_runs,
    matching_gpus,
)
from tunecli.targets.cuda.driver import CudaError
from tunecli.targets.target import CudaTarget

OLD, NEW = Card("Old", 61), Card("New", 120, 99 << 10)


def test_limits_come_from_the_device_and_no_context_is_made(tmp_path):
    with doubled_driver(tmp_path, [OLD, Card(), NEW, Card()]) as driver:
        target = cuda_target(None)
        assert target == CudaTarget(80, "Double GPU", 8, 163 << 10, 1024, 65536, 1 << 18)
        assert cuda_target(120).device == "New"
        assert cuda_target(90) == HOPPER
        assert matching_gpus(target) == matching_gpus(AMPERE) == [1, 3]
        assert [gpu_that_runs(one) for one in (target, TURING, HOPPER)] == [1, 1, 2]
        assert gpu_identity(3) == "03" * 16
        description = describe_gpus()
    assert description["driver_version"] == "12.8"
    assert [gpu["name"] for gpu in description["gpus"]] == [
        "Old",
        "Double GPU",
        "New",
        "Double GPU",
    ]
    assert not [call for call in driver.calls if "Ctx" in call]


def test_another_gpu_is_not_measured_on_and_an_older_one_runs_nothing(tmp_path):
    with doubled_driver(tmp_path):
        for refused in (HOPPER, replace(AMPERE, device="Another GPU")):
            with pytest.raises(DeviceError, match=r"this machine has: Double GPU \(sm_80\)"):
                matching_gpus(refused)
        with pytest.raises(DeviceError, match="no visible GPU is sm_90 or newer"):
            gpu_that_runs(HOPPER)


@pytest.mark.parametrize("capability", [70, 999])
def test_unknown_architectures_are_refused(tmp_path, capability):
    with doubled_driver(tmp_path, []), pytest.raises(TargetError, match="one of sm_75, sm_80"):
        cuda_target(capability)


def raising(error):
    def call(*arguments):
        raise error

    return call


MISSING = {
    "tunecli[cuda]": lambda driver, patch: patch.setattr(
        "tunecli.targets.cuda.driver.import_module", raising(ModuleNotFoundError("cuda"))
    ),
    "no NVIDIA driver": lambda driver, patch: patch.setattr(
        driver, "call", raising(RuntimeError("Failed to dlopen libcuda.so.1"))
    ),
    "no GPU is visible": lambda driver, patch: driver.cards.clear(),
    "SYSTEM_DRIVER_MISMATCH": lambda driver, patch: driver.failures.update(
        cuInit="SYSTEM_DRIVER_MISMATCH"
    ),
    "only CUDA 11.8": lambda driver, patch: patch.setattr(driver, "version", 11_080),
    "cuda-bindings<13": lambda driver, patch: (
        patch.setattr(driver, "version", 12_040),
        patch.setattr(Bindings, "CUDA_VERSION", 13_000),
    ),
    "sm_75 or newer": lambda driver, patch: patch.setattr(driver, "cards", [OLD]),
}


@pytest.mark.parametrize("cause", MISSING)
def test_tune_exits_2_and_names_what_is_missing(tmp_path, cause):
    log = tmp_path / "run.jsonl"
    with doubled_driver(tmp_path) as driver, pytest.MonkeyPatch.context() as patch:
        MISSING[cause](driver, patch)
        arguments = ["tune", "matmul:m=8,k=8,n=8", "--target", "cuda", "-o", str(log)]
        result = CliRunner().invoke(main, arguments)
        assert isinstance(describe_gpus()["gpus"], list)
        assert cuda_target(90) == HOPPER
    assert result.exit_code == 2
    assert cause in result.stderr and "--no-measure" in result.stderr
    assert not log.exists()


def test_a_driver_error_survives_the_trip_from_a_worker():
    error = pickle.loads(pickle.dumps(CudaError("cuInit", "CUDA_ERROR_UNKNOWN", "unknown")))
    assert str(error) == "cuInit failed with CUDA_ERROR_UNKNOWN: unknown"
