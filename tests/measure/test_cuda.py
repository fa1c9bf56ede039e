"""The GPU runner, against a double of the driver."""

from contextlib import closing

import numpy as np
import pytest

from tests.cuda_double import Card
from tests.cuda_harness import AMPERE, binary_for, buffers_for, check_kernel, doubled_driver
from tunecli.errors import InvalidScheduleError
from tunecli.measure.cuda import CudaDevice
from tunecli.measure.device import WrongAnswerError
from tunecli.ops.matmul import Matmul
from tunecli.schedules.backend import Binary
from tunecli.schedules.cuda.gemm import Gemm
from tunecli.schedules.registry import space_for
from tunecli.sizes import Symbol
from tunecli.targets.cuda.devices import detect_target
from tunecli.targets.cuda.driver import CudaError

TASK = Matmul(8, 128, 16)
CONFIG = {**space_for(TASK, AMPERE)[0], "split": 2}


@pytest.fixture
def driver(tmp_path):
    with doubled_driver(tmp_path) as driver:
        driver.emulates_graphs = False
        yield driver


@pytest.fixture
def device(driver):
    return CudaDevice(detect_target(), 0)


def bind(device, weight_bytes=0, binary=None):
    buffers = buffers_for(TASK, CONFIG, AMPERE, TASK.sample_inputs(np.random.default_rng(0)))
    binary = binary or binary_for(TASK, CONFIG, AMPERE, device)
    return closing(device.bind(binary, TASK, buffers, weight_bytes))


def holdings(driver):
    return set(driver.objects), set(driver.memory), driver.contexts, list(driver.stack)


def planting(monkeypatch, body):
    def emit(self, k, task, config, target):
        scratch = k.scratch(4)
        with k.launch(1, 32):
            body(k, scratch)

    monkeypatch.setattr(Gemm, "emit", emit)


def test_a_kernel_is_checked_and_timed_and_leaves_only_its_code_behind(driver, device):
    assert check_kernel(TASK, CONFIG, AMPERE, device=device)
    before = holdings(driver)
    assert check_kernel(TASK, CONFIG, AMPERE, device=device)
    with bind(device, weight_bytes=1 << 30) as kernel:
        assert kernel.sample() > 0
    assert holdings(driver) == before


def test_an_open_task_is_checked_at_any_size(device):
    task = Matmul(Symbol("m").size, 3, 16)
    sizes = [{"m": rows} for rows in (0, 1, 7)]
    assert check_kernel(task, space_for(task, AMPERE)[0], AMPERE, device=device, at=sizes)


def test_a_yardstick_is_assembled_once_while_candidates_come_and_go(driver, device, monkeypatch):
    monkeypatch.setattr("tunecli.measure.cuda._KEPT_KERNELS", 2)
    for depth in (8, 16, 32):
        candidate = binary_for(TASK, {**CONFIG, "depth": depth, "split": 1}, AMPERE, device)
        with bind(device, binary=candidate) as ours, bind(device) as yardstick:
            assert ours.sample() < yardstick.sample()
    assert driver.calls.count("cuModuleLoadDataEx") == 4
    assert driver.calls.count("cuModuleUnload") == 2


def test_kernels_far_below_the_events_resolution_are_told_apart(driver, device):
    for launch_s in (1.0e-6, 1.1e-6):
        driver.launch_s = launch_s
        with bind(device) as kernel:
            assert kernel.sample() == pytest.approx(2 * launch_s, rel=0.03)


@pytest.mark.parametrize(
    ("weight_bytes", "cold"), [(TASK.inputs[1].nbytes, False), (1 << 30, True)]
)
def test_weights_are_cold_where_the_model_does_not_fit_the_cache(
    driver, device, weight_bytes, cold
):
    with bind(device, weight_bytes) as kernel:
        kernel.sample()
    x, weights, *_ = map(set, zip(*driver.launched, strict=True))
    assert len(x) == 1
    assert (len(weights) * TASK.inputs[1].nbytes > Card().l2_bytes) == cold
    assert ("cuMemsetD8Async" in driver.calls) == cold


def test_large_shared_memory_is_asked_for_and_too_much_is_refused(driver, device):
    task = Matmul(8, 64, 16)
    config = {**CONFIG, "warps": "4x1", "warp_rows": 32, "depth": 32, "stages": 3, "split": 1}
    assert check_kernel(task, config, AMPERE, device=device)
    assert "cuFuncSetAttribute" in driver.calls
    driver.cards[0] = Card(shared_bytes=48 << 10)
    with pytest.raises(InvalidScheduleError, match="gives a block 49152 bytes"):
        check_kernel(task, config, AMPERE, device=CudaDevice(detect_target(), 0))


def test_too_many_registers_are_found_before_any_launch(driver, device):
    driver.most_threads = 16
    with pytest.raises(InvalidScheduleError, match="runs 16 threads in a block"):
        bind(device)
    assert "cuLaunchKernel" not in driver.calls


def test_the_assembler_s_complaint_is_reported(driver, device):
    launches = binary_for(TASK, CONFIG, AMPERE, device).launch
    with pytest.raises(CudaError, match=r"(?s)INVALID_PTX.*line 1: syntax error"):
        bind(device, binary=Binary(b"nonsense", launches))


@pytest.mark.parametrize(
    ("function", "code"),
    [
        ("cuStreamCreate", "OUT_OF_MEMORY"),
        ("cuMemAlloc", "OUT_OF_MEMORY"),
        ("cuLaunchKernel", "LAUNCH_OUT_OF_RESOURCES"),
        ("cuGraphInstantiate", "OUT_OF_MEMORY"),
        ("cuGraphLaunch", "INVALID_VALUE"),
        ("cuEventElapsedTime", "NOT_READY"),
    ],
)
def test_a_refused_call_is_an_error_and_never_a_time(driver, device, function, code):
    bind(device).thing.close()
    before = holdings(driver)
    driver.failures[function] = code
    message = f"{function} failed with CUDA_ERROR_{code}"
    with pytest.raises(CudaError, match=message), bind(device) as kernel:
        kernel.sample()
    assert holdings(driver) == before


def test_an_illegal_access_is_raised_and_closing_does_not_hide_it(device, monkeypatch):
    planting(monkeypatch, lambda k, scratch: k.store(k.operands["y"] + (1 << 40), 0))
    with pytest.raises(CudaError, match="ILLEGAL_ADDRESS"), bind(device) as kernel:
        kernel.run()


def test_a_stray_write_that_the_gpu_allows_is_caught_by_the_guards(device, monkeypatch):
    planting(monkeypatch, lambda k, scratch: k.store(scratch + 4, 0))
    with pytest.raises(WrongAnswerError, match="past the end"), bind(device) as kernel:
        kernel.run()
