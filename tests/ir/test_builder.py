import numpy as np
import pytest

from tests.kernel_harness import host_targets, pool_of
from tunecli.ops.task import Operand
from tunecli.targets.cpu.compile import compile_object
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.cpu.loader import LoadedCode
from tunecli.targets.cpu.pool import StepTable


def run(body, **arrays):
    """Run `body(k, *pointers)` on one thread, over the arrays."""
    target = host_targets()[0]
    operands = [Operand(name, array.shape, array.dtype.name) for name, array in arrays.items()]
    k = CpuKernel(operands, target)
    body(k, *k.operands.values())
    library = LoadedCode([compile_object(target, k.module_text("kernel"))], ["kernel"])
    addresses = [array.ctypes.data for array in arrays.values()]
    pool_of(2).run(StepTable([(library["kernel"], [*addresses, 0])]))


@pytest.mark.parametrize("bounds", [(0, 0, 1), (3, 2, 1), (4, 5, 3), (0, 10, 3), (-4, 4, 2)])
def test_a_loop_counts_like_range_and_a_serial_kernel_runs_once(bounds):
    def body(k, y):
        with k.loop(*bounds) as index:
            k.store(y, k.load(y) + 1)
            k.store(y + 1, k.load(y + 1) + index)

    y = np.zeros(2, np.int64)
    run(body, y=y)
    assert y.tolist() == [len(range(*bounds)), sum(range(*bounds))]


def test_cases_takes_one_branch_and_the_last_stands_for_the_rest():
    def body(k, y):
        with k.loop(4) as index:
            for value in k.cases(index, [2, 0, 7]):
                k.store(y + index, k.load(y + index) + value + 10)

    y = np.zeros(4, np.int64)
    run(body, y=y)
    assert y.tolist() == [10, 17, 12, 17]


@pytest.mark.parametrize("count", [-3, 0, 3, 8, 1 << 40])
def test_masks_leave_other_lanes_alone(count):
    def body(k, x, y, n):
        mask = k.lane_mask(k.load(n), 8)
        k.store(y, k.load(x, 8, mask, fill=-1))
        k.store(y + 8, k.gather(x, k.vector(range(7, -1, -1), "int32"), mask), mask)

    x, y = np.arange(8, dtype=np.float32), np.full(16, 9, np.float32)
    run(body, x=x, y=y, n=np.array([count]))
    kept = np.arange(8) < count
    assert y.tolist() == [*np.where(kept, x, -1), *np.where(kept, x[::-1], 9)]


@pytest.mark.parametrize("size", [4, 8, 16])
def test_transpose_and_fold(size):
    def body(k, x, y, total):
        rows = k.transpose([k.load(x + row * size, size) for row in range(size)])
        for row, value in enumerate(rows):
            k.store(y + row * size, value)
        k.store(total, k.fold_lanes(rows[1], lambda a, b: a + b))

    x = np.arange(size * size, dtype=np.float32).reshape(size, size)
    y, total = np.zeros_like(x), np.zeros(1, np.float32)
    run(body, x=x, y=y, total=total)
    assert np.array_equal(y, x.T) and total[0] == x[:, 1].sum()


@pytest.mark.parametrize("source", ["bool", "int8", "uint8", "int64", "float32"])
def test_casts_agree_with_numpy(source):
    x = np.array([0, 1, 100, -3 if source != "uint8" else 200]).astype(source)
    results = {dtype: np.zeros(4, dtype) for dtype in ("bool", "int16", "int64", "float64")}

    def body(k, x, *pointers):
        for pointer in pointers:
            k.store(pointer, k.cast(k.load(x, 4), pointer.dtype))

    run(body, x=x, **results)
    for dtype, result in results.items():
        assert np.array_equal(result, x.astype(dtype))


def test_mistakes_are_python_errors_rather_than_llvm_aborts():
    k = CpuKernel([Operand("x", (1,), "float32")], host_targets()[0])
    value = k.load(k.operands["x"])
    with pytest.raises(TypeError, match=r"use k\.cast"):
        value + k.thread
    with pytest.raises(TypeError, match=r"use k\.when"):
        bool(value > 0)
    with pytest.raises(TypeError, match="do not nest"), k.parallel(2), k.parallel(2):
        pass


@pytest.mark.parametrize(("wide", "narrow"), [("int32", "uint8"), ("int64", "int32")])
def test_a_truncated_vector_stored_to_one_lane_writes_only_that_lane(wide, narrow):
    target, x, y = host_targets()[0], np.full(16, 7, wide), np.ones(16, narrow)
    k = CpuKernel([Operand("x", (16,), wide), Operand("y", (16,), narrow)], target)
    k.store(k.operands["y"], k.cast(k.load(k.operands["x"], 8), narrow), k.lane_mask(1, 8))
    code = LoadedCode([compile_object(target, k.module_text("kernel"))], ["kernel"])
    pool_of(1).run(StepTable([(code["kernel"], [x.ctypes.data, y.ctypes.data, 0])]))
    assert y.tolist() == [7] + [1] * 15
