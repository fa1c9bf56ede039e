import itertools
import operator

import msgspec
import numpy as np
import pytest

from tests.kernel_harness import host_targets, pool_of
from tunecli.ops.codec import decode_task, encode_task
from tunecli.ops.matmul import Matmul
from tunecli.ops.task import Operand
from tunecli.sizes import Size, Symbol, UndecidedError, bounds, maximum, minimum, substitute
from tunecli.targets.cpu.compile import compile_object
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.cpu.loader import LoadedCode
from tunecli.targets.cpu.pool import StepTable

SYMBOLS = Symbol("a", 0, 6), Symbol("b", 1, 5, 3)
A, B = (symbol.size for symbol in SYMBOLS)
POINTS = [{"a": a, "b": b} for a, b in itertools.product(range(7), range(1, 6))]


def random_size(rng, depth):
    """A size, with its value at each point by Python's own arithmetic."""
    if not depth or rng.random() < 0.15:
        number = int(rng.integers(-4, 9))
        name = rng.choice(["a", "b", ""])
        return {"a": A, "b": B}.get(name, number), [at.get(name, number) for at in POINTS]
    (left, lefts), (right, rights) = random_size(rng, depth - 1), random_size(rng, depth - 1)
    functions = [(one, one) for one in (operator.add, operator.sub, operator.mul)]
    functions += [(minimum, min), (maximum, max)]
    if all(rights):
        functions += [(operator.floordiv,) * 2, (operator.mod,) * 2] * 2
    ours, plain = functions[rng.integers(len(functions))]
    return ours(left, right), list(map(plain, lefts, rights))


def test_simplifying_keeps_every_value_and_the_bounds_hold():
    rng = np.random.default_rng(0)
    for _ in range(400):
        size, values = random_size(rng, 3)
        assert [substitute(size, at) for at in POINTS] == values, size
        assert bounds(size)[0] <= min(values) and max(values) <= bounds(size)[1], size
        assert msgspec.json.decode(msgspec.json.encode(size), type=Size) == size


def test_a_kernel_works_out_the_same_values():
    rng, target = np.random.default_rng(1), host_targets()[0]
    sizes = [random_size(rng, 3) for _ in range(60)]
    k = CpuKernel([Operand("y", (len(sizes),), "int64")], target, SYMBOLS)
    for position, (size, _) in enumerate(sizes):
        k.store(k.operands["y"] + position, size)
    code = LoadedCode([compile_object(target, k.module_text("kernel"))], ["kernel"])
    y = np.zeros(len(sizes), np.int64)
    for point, at in enumerate(POINTS):
        given = np.array(list(at.values()))
        pool_of(1).run(StepTable([(code["kernel"], [y.ctypes.data, 0, given.ctypes.data])]))
        assert y.tolist() == [values[point] for _, values in sizes]


def test_equal_sizes_have_one_spelling():
    assert (A + B) * 64 * B // (B * 32) == 2 * A + 2 * B
    assert A + B - A - B == 0 and (A * 8 + 3) // 4 == 2 * A
    assert -(-A // 2) == (A + 1) // 2 and (A + 1) // 2 // 2 == (A + 1) // 4
    assert divmod(7, B) == (7 // B, 7 % B)
    assert str(A + B - 1) == "a + b - 1"


def test_comparisons_are_decided_by_the_ranges_or_refused():
    assert A * B >= A and A // 2 * 2 <= A and minimum(A, B) <= B and not B < 1
    with pytest.raises(UndecidedError):
        max(A, B)


def test_an_open_task_is_stored_and_has_a_name_of_its_own():
    task = Matmul(A * B + 5, 8, 16)
    assert decode_task(encode_task(task)) == task and task.symbols == SYMBOLS
    assert task.typical == Matmul(8, 8, 16) and task.name.startswith("matmul_~8x8x16_")
    assert task.name != Matmul(A + B + 4, 8, 16).name
