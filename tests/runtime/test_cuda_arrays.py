"""Arrays that stay on the GPU. NumPy stands for the other library: the double runs on the host."""

import ctypes
import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from tests import models
from tests.cuda_harness import AMPERE, doubled_driver, real_gpu
from tests.programs import WIDTH, counted_rows, evaluated
from tests.runtime.test_cuda_steps import chain, rows
from tunecli import InferenceSession
from tunecli.compiler.compile import compile_program
from tunecli.errors import InputError
from tunecli.targets.memory import aligned_zeros

POINTER = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def relabelled(capsule, old, new):
    """In dlpack.h a tensor's device type and number follow its data pointer. 1 is CPU, 2 CUDA."""
    device = (ctypes.c_int32 * 2).from_address(POINTER(capsule, b"dltensor") + 8)
    assert list(device) == [old, 0]
    device[0] = new
    return capsule


class OnGpu:
    """A copy of an array in the double's memory, as another library would offer it."""

    def __init__(self, driver, values, offset=0, ordinal=0):
        block = aligned_zeros(values.nbytes + offset + 1)
        driver.memory[block.ctypes.data] = block
        self.array = np.ndarray(values.shape, values.dtype, block.data, offset)
        self.array[...], self.ordinal, self.streams = values, ordinal, []

    def __dlpack_device__(self):
        return 2, self.ordinal

    def __dlpack__(self, stream):
        self.streams.append(stream)
        return relabelled(self.array.__dlpack__(), 1, 2)


def taken(output):
    """What a consumer sees of an output, with no copy."""

    def on_the_host(**options):
        return relabelled(output.__dlpack__(**options), 2, 1)

    assert output.__dlpack_device__() == (2, 0)
    return np.from_dlpack(SimpleNamespace(__dlpack__=on_the_host))


@pytest.fixture
def driver(tmp_path):
    with doubled_driver(tmp_path) as driver:
        yield driver


@pytest.fixture
def model(driver):
    with compile_program(chain(), AMPERE).open() as model:
        driver.calls.clear()
        yield model


def expected(x):
    return pytest.approx(evaluated(chain(), {"x": x})[0], abs=1e-5)


def test_kernels_read_and_write_the_arrays_where_they_lie(driver, model):
    x = OnGpu(driver, rows(5))
    y = taken(*model.run(None, {"x": x}))
    assert y == expected(rows(5))
    assert (driver.launched[0][0], driver.launched[-1][2]) == (x.array.ctypes.data, y.ctypes.data)
    assert not [call for call in driver.calls if "Memcpy" in call]
    assert x.streams[0] in driver.objects
    assert [step.runs for step in model.profile({"x": x})] == [1, 1]


def test_a_session_binds_pointers_into_the_gpus_memory(driver, model, tmp_path):
    model.save(tmp_path / "model.tcm")
    session = InferenceSession(tmp_path / "model.tcm")
    x, y = OnGpu(driver, rows(5)).array, OnGpu(driver, np.zeros_like(rows(5))).array
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output(
        session.get_outputs()[0].name, "cuda", 0, np.float32, y.shape, y.ctypes.data
    )
    session.run_with_iobinding(binding)
    assert y == expected(rows(5)) and binding.copy_outputs_to_cpu()[0] == expected(rows(5))


def test_an_output_is_the_next_input_and_memory_is_reused_only_once_it_is_let_go(driver, model):
    first = taken(*model.run(None, {"x": OnGpu(driver, rows(5))}))
    kept, addresses = first.copy(), set()
    (y,) = model.run(None, {"x": OnGpu(driver, first)})
    values = taken(y).copy()
    for _ in range(6):
        (y,) = model.run(None, {"x": y})
        assert taken(y) == expected(values)
        values = taken(y).copy()
        addresses.add(y.address)
    assert len(addresses) == 2 and np.array_equal(first, kept)
    assert "cuGraphLaunch" in driver.calls


def test_an_output_outlives_its_model_and_nothing_outlives_both(driver, model):
    x = OnGpu(driver, rows(5))
    y, lent = taken(*model.run(None, {"x": x})), weakref.ref(x.array)
    model.close()
    del x
    gc.collect()
    assert y.ctypes.data in driver.memory and y == expected(rows(5)) and lent() is None
    del y
    assert (driver.objects, driver.contexts) == ({}, 0)


@pytest.mark.parametrize("offset", [0, 4])
def test_given_outputs_are_filled_wherever_they_start(driver, model, offset):
    x, y = (OnGpu(driver, rows(5), offset) for _ in range(2))
    assert model.run(None, {"x": x}, outputs={"y": y}) == [y] and y.array == expected(rows(5))
    host = np.empty((5, WIDTH), np.float32)
    assert model.run(None, {"x": x}, outputs={"y": host})[0] is host and host == expected(rows(5))
    assert model.run(None, {"x": -rows(5)}, outputs={"y": y}) == [y]
    assert y.array == expected(-rows(5))


def test_arrays_that_cannot_be_used_are_named_with_the_remedy(driver, model):
    x, transposed = OnGpu(driver, rows(4)), OnGpu(driver, rows(4))
    transposed.array = transposed.array.T
    for message, value, outputs in [
        ("on GPU 1, and the model on GPU 0", OnGpu(driver, rows(4), ordinal=1), {}),
        ("make it contiguous", transposed, {}),
        ("has dtype float64", OnGpu(driver, rows(4).astype(float)), {}),
        (r"has shape \[16\]", OnGpu(driver, rows(4).ravel()), {}),
        (r"inputs give float32 \[4, 4\]", x, {"y": OnGpu(driver, rows(3))}),
        ("overlap", x, {"y": x}),
    ]:
        with pytest.raises(InputError, match=message):
            model.run(None, {"x": value}, outputs=outputs)
    assert not driver.launched


def test_outputs_whose_size_depends_on_the_data(driver):
    program, feed = counted_rows(), {"x": rows(5), "count": np.array(0)}
    with compile_program(program, AMPERE) as model:
        for feed["count"][...] in (0, 3):
            outputs = model.run(None, {name: OnGpu(driver, one) for name, one in feed.items()})
            for got, wanted in zip(outputs, evaluated(program, feed), strict=True):
                assert taken(got) == pytest.approx(wanted, abs=1e-5)


def test_fallbacks_get_host_copies(driver):
    proto = models.with_fallbacks()
    with compile_program(models.program_of(proto, AMPERE), AMPERE) as model:
        feed = models.inputs_of(model)
        outputs = model.run(None, {name: OnGpu(driver, one) for name, one in feed.items()})
    models.assert_close([taken(one) for one in outputs], models.expected_outputs(proto, feed))


@pytest.mark.gpu
def test_pytorch_s_tensors_go_in_and_come_out_on_a_gpu():
    target, torch = real_gpu(), pytest.importorskip("torch")
    with compile_program(chain(), target) as model, torch.cuda.stream(torch.cuda.Stream()):
        # The input is still being made, on a stream of its own, when the run starts.
        torch.cuda._sleep(1 << 27)
        x = torch.from_numpy(rows(70)).pin_memory().to("cuda", non_blocking=True) * 2
        (output,) = model.run(None, {"x": x})
        y = torch.from_dlpack(output)
        assert y.data_ptr() == output.address and y.cpu().numpy() == expected(2 * rows(70))
