"""Run one config of a CUDA template, in the emulator or on a GPU, and hold it to the reference."""

from contextlib import closing, contextmanager
from functools import cache

import numpy as np
import pytest

from tests.cuda_double import Bindings, Card, Driver, recording_sources
from tests.kernel_harness import packed_inputs
from tunecli.errors import DeviceError
from tunecli.measure import cuda
from tunecli.measure.buffers import GuardedBuffer
from tunecli.measure.checking import Expectation, tolerance_for
from tunecli.measure.emulation import EmulatedDevice
from tunecli.ops.task import with_typical
from tunecli.schedules.cuda.backend import CudaBackend, EmulatorBackend
from tunecli.schedules.cuda.render import render_cuda
from tunecli.targets.cuda.architectures import architecture_target
from tunecli.targets.cuda.compile import compile_ptx
from tunecli.targets.cuda.devices import detect_target, matching_gpus
from tunecli.targets.cuda.driver import open_driver

TURING, AMPERE, HOPPER = TARGETS = tuple(map(architecture_target, (75, 80, 90)))


def buffers_for(task, config, target, inputs, fixed=None):
    # As a trial has them at the sizes that it only checks.
    tight = bool(task.symbols)
    packed = packed_inputs(task, config, target, inputs)
    return {name: GuardedBuffer.holding(values, tight) for name, values in packed.items()} | {
        one.name: GuardedBuffer(one.shape, one.dtype, writable=True)
        for one in (fixed or task).outputs
    }


def binary_for(task, config, target, device):
    backend = CudaBackend if device.checker == "native" else EmulatorBackend
    return backend(target).build(task, config)


def check_kernel(task, config, target, inputs=None, device=None, at=None):
    """Raises WrongAnswerError, as a trial would. Returns whether every block ran.

    An open task's kernel is built once and run `at` each of some sizes.
    """
    device = device or EmulatedDevice()
    binary, whole = binary_for(task, config, target, device), True
    for sizes in at or [{}]:
        sized = with_typical(task, sizes)
        fixed = sized.typical
        given = inputs or fixed.sample_inputs(np.random.default_rng(0))
        buffers = buffers_for(task, config, target, given, fixed)
        reference = fixed.reference(given)
        expected = {
            name: Expectation(
                name,
                reference[name],
                dtype,
                tolerance_for(task),
                name in task.rounded_outputs,
                flag=name in task.flags,
            )
            for name, dtype in ((output.name, output.dtype) for output in task.outputs)
        }
        for name, expectation in expected.items():
            expectation.poison(buffers[name])
        with closing(device.bind(binary, sized, buffers, 0)) as kernel:
            whole &= kernel.run()
        assert not any(buffer.damage(name) for name, buffer in buffers.items())
        for name, expectation in expected.items():
            expectation.require(buffers[name], whole)
    return whole


@contextmanager
def doubled_driver(folder, cards=None, checks=False):
    """In this process, the driver is its double. `checks` are those of a model's first use."""
    driver = Driver(folder, [Card()] if cards is None else cards)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tunecli.targets.cuda.driver.import_module", lambda name: Bindings(driver))
        patch.setattr("tunecli.schedules.cuda.render._emitted", recording_sources(folder))
        if not checks:
            patch.setattr("tunecli.runtime.cuda.checked", lambda artifact, ordinal: artifact)
        open_driver.cache_clear()
        try:
            yield driver
        finally:
            open_driver.cache_clear()


@contextmanager
def doubled_everywhere(folder, monkeypatch, card=Card()):  # noqa: B008
    """In its workers too, each of which leaves a file `worker-PID` once it opens the GPU."""
    (folder / "sitecustomize.py").write_text(
        f"from tests.cuda_double import Card, install\ninstall({str(folder)!r}, {card!r})\n"
    )
    monkeypatch.syspath_prepend(folder)
    with doubled_driver(folder, [card], checks=True) as driver:
        yield driver


each_device = pytest.mark.parametrize(
    "real",
    [pytest.param(False, id="emulator"), pytest.param(True, id="gpu", marks=pytest.mark.gpu)],
)


def device_of(real, emulated_target):
    """A target and its device, for a test that is marked with `each_device`."""
    return _real_device() if real else (emulated_target, EmulatedDevice())


@cache
def _real_device():
    target = real_gpu()
    return target, cuda.CudaDevice(target, matching_gpus(target)[0])


@pytest.fixture(params=["double", pytest.param("gpu", marks=pytest.mark.gpu)])
def any_gpu(request, tmp_path):
    """The target of the driver's double, and then of a real GPU."""
    if request.param == "gpu":
        yield real_gpu()
        return
    with doubled_driver(tmp_path):
        yield AMPERE


def real_gpu():
    """The target of this machine's GPU. Skips the test where there is none."""
    try:
        return detect_target()
    except DeviceError as error:
        pytest.skip(str(error))


def render_ptx(task, config, target):
    return compile_ptx(render_cuda(task, config, target).text, target)
