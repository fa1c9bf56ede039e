from contextlib import nullcontext

import numpy as np
import pytest

from tunecli.measure.buffers import GUARD_BYTES, GuardedBuffer
from tunecli.measure.checking import Expectation, tolerance_for
from tunecli.measure.device import WrongAnswerError
from tunecli.measure.operands import OperandStore
from tunecli.ops.matmul import Matmul


def poisoned(reference, dtype, tolerance=1e-4, rounded=False):
    reference = np.asarray(reference)
    expectation = Expectation("y", reference, dtype, tolerance, rounded)
    output = GuardedBuffer(reference.shape, dtype, writable=True)
    expectation.poison(output)
    return expectation, output


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_reordered_long_sum_passes_and_a_dropped_term_does_not(dtype):
    task = Matmul(16, 8192, 16, dtype=dtype)
    inputs = task.sample_inputs(np.random.default_rng(0))
    x, weight = (
        inputs[name].astype(np.promote_types(dtype, "float32")) for name in ("x", "weight")
    )
    expectation, output = poisoned(task.reference(inputs)["y"], dtype, tolerance_for(task))
    output.array[...] = np.cumsum(x[:, ::-1, None] * weight[::-1], axis=1)[:, -1]
    expectation.require(output)
    output.array[...] = x[:, 1:] @ weight[1:]
    with pytest.raises(WrongAnswerError, match="values of y are wrong"):
        expectation.require(output)


@pytest.mark.parametrize("scale", [1e-4, 1.0, 1e4])
def test_the_tolerance_follows_the_size_of_the_result(scale):
    reference = np.linspace(-scale, scale, 70_000)
    expectation, output = poisoned(reference, "float32")
    output.array[...] = reference + 3e-5 * scale
    expectation.require(output)
    output.array[-1] -= 3e-4 * scale
    with pytest.raises(WrongAnswerError, match=r"1 of 70000 .* y\[69999\]"):
        expectation.require(output)


def test_bfloat16_is_a_float_whose_rounding_passes():
    reference = np.linspace(-1.004, 1.004, 1000)
    expectation, output = poisoned(reference, "bfloat16", 4e-3)
    output.array[1:] = reference[1:]
    with pytest.raises(WrongAnswerError, match=r"1 of 1000 .* never written"):
        expectation.require(output)
    output.array[0] = reference[0]
    expectation.require(output)


@pytest.mark.parametrize(
    ("count", "step", "passes"), [(10, 1, True), (11, 1, False), (1, 2, False), (1, 255, False)]
)
def test_a_few_rounded_integers_may_be_off_by_one(count, step, passes):
    expectation, output = poisoned(np.zeros(1000), "uint8", rounded=True)
    output.array[:] = np.where(np.arange(1000) < count, step, 0)
    with nullcontext() if passes else pytest.raises(WrongAnswerError):
        expectation.require(output)


def test_a_lone_result_that_cancels_is_judged_at_unit_size():
    expectation, output = poisoned([1e-6], "float32")
    output.array[...] = 1.1e-6
    expectation.require(output)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "int64", "bool"])
def test_one_unwritten_element_fails_unless_only_a_sample_was_run(dtype):
    reference = np.arange(7) % 2
    expectation, output = poisoned(reference, dtype)
    with pytest.raises(WrongAnswerError, match="7 of 7"):
        expectation.require(output, whole=False)
    output.array[:-1] = reference[:-1]
    expectation.require(output, whole=False)
    with pytest.raises(WrongAnswerError, match="1 of 7"):
        expectation.require(output)
    output.array[-1] = reference[-1]
    expectation.require(output)


def test_values_that_are_not_finite_must_be_where_the_reference_has_them():
    reference = [1.0, np.inf, np.nan, 1e300]
    expectation, output = poisoned(reference, "float32")
    right = [1.0, np.inf, np.nan, np.inf]
    output.array[...] = right
    expectation.require(output)
    for at, value in [(0, np.nan), (0, np.inf), (0, 2.0), (1, -np.inf), (1, np.nan), (2, 0.0)]:
        output.array[...] = right
        output.array[at] = value
        with pytest.raises(WrongAnswerError, match="1 of 4"):
            expectation.require(output)


def test_large_integers_are_compared_exactly():
    expectation, output = poisoned([2**60], "int64")
    output.array[...] = 2**60 + 1
    with pytest.raises(WrongAnswerError):
        expectation.require(output)


@pytest.mark.parametrize("size", [1, 5, 600_001])
@pytest.mark.parametrize(
    ("place", "message"),
    [
        (lambda size: -1, "before the start"),
        (lambda size: size, "past the end"),
        (lambda size: size - 1, "changed its input"),
    ],
)
def test_a_single_stray_byte_is_found(size, place, message):
    buffer = GuardedBuffer.holding(np.ones(size, np.uint8))
    assert buffer.address % 64 == 0 and buffer.damage("x") is None
    buffer.raw[GUARD_BYTES + place(size)] = 0
    assert message in buffer.damage("x")


def test_a_guard_copied_to_an_outputs_guard_shows():
    x = GuardedBuffer.holding(np.ones(4, np.float32))
    y = GuardedBuffer((4,), "float32", writable=True)
    beyond = slice(GUARD_BYTES + 16, GUARD_BYTES + 20)
    assert np.isnan(x.raw[beyond].view(np.float32)).all()
    y.raw[beyond].view(np.float32)[...] = x.raw[beyond].view(np.float32) * 2
    assert "past the end" in y.damage("y")


def test_operands_are_seeded_and_made_and_packed_once():
    task, store, calls = Matmul(3, 4, 5), OperandStore(seed=1), []

    def packer(weight):
        calls.append(weight.flags.writeable)
        return weight.T

    first, second = (store.packed(task, {"weight": packer}) for _ in range(2))
    assert first == second and calls == [False]
    assert np.array_equal(first["weight"].array.T, store.operands(task).buffers["weight"].array)
    same, other = (OperandStore(seed).operands(task).buffers["x"].array for seed in (1, -2))
    assert np.array_equal(first["x"].array, same) and not np.array_equal(same, other)
    with pytest.raises(ValueError, match="not a constant"):
        store.packed(task, {"x": packer})


def test_operands_larger_than_the_cache_are_kept_and_counted(monkeypatch):
    monkeypatch.setattr("tunecli.measure.operands._TASKS_BYTES", 10)
    store, task = OperandStore(1), Matmul(4, 8, 16)
    store.operands(Matmul(2, 2, 2))
    assert store.operands(task) is store.operands(task)
    assert store.held_bytes == store.operands(task).footprint_bytes
