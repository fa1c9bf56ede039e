import operator
import os
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest

from tests.kernel_harness import host_targets
from tunecli.ops.task import Operand
from tunecli.targets.cpu.compile import compile_object
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.cpu.loader import LoadedCode
from tunecli.targets.cpu.peak import measure_peak_flops, measure_peaks
from tunecli.targets.cpu.pool import Pool, StepTable, pool_object

COUNTS = (0, 1, 2, 7, 1000)
TEAMS = (1, 2, 3, 7, 128)
SLOTS = np.zeros(64, np.int64)


@pytest.fixture(scope="module")
def library():
    """Parallel loops that each add one to their items, and then the largest so far to slot 1000."""
    target = replace(host_targets()[0], threads=12)
    k = CpuKernel([Operand("y", (1001,), "float32")], target)
    y = k.operands["y"]
    for count in COUNTS:
        with k.parallel(count) as item:
            k.store(y + item, k.load(y + item) + 1)
    with k.parallel(1):
        k.store(y + 1000, k.load(y + 1000) + k.load(y + 999))
    return LoadedCode([compile_object(target, k.module_text("kernel"))], ["kernel"])


def counted(pool, library, repeats):
    y = np.zeros(1001, np.float32)
    pool.run(StepTable([(library["kernel"], [y.ctypes.data, 0])]), repeats)
    once = sum(np.arange(1000) < count for count in COUNTS)
    return y.tolist() == [*(repeats * once), repeats * (repeats + 1) // 2]


def make_pool(threads):
    return Pool(pool_object(host_targets()[0]), threads)


@pytest.mark.parametrize("threads", [1, 2, 3, 12])
def test_each_item_runs_once_and_loops_wait_for_each_other(library, threads):
    pool = make_pool(threads)
    assert counted(pool, library, 50)
    time.sleep(0.01)  # The threads fall asleep.
    assert counted(pool, library, 3)


@pytest.fixture(scope="module")
def teams():
    """Kernels that add one to `count` slots, and mix their team's size into the last slot."""
    target, texts = replace(host_targets()[0], threads=64), []
    for count in TEAMS:
        k = CpuKernel([Operand("y", (129,), "int64")], target)
        y = k.operands["y"]
        k.ballot = lambda k=k: (k.compare("==", 0, 0), k.compare("==", 0, 1))
        with k.parallel(count) as item:
            k.store(y + item, k.load(y + item) + 1)
        k.ballot = None
        voted, vetoed = k.tally()
        threads = k.over_team(k.cast(voted & ~vetoed, "int64"), operator.add)
        with k.parallel(1):
            k.store(y + 128, k.load(y + 128) * 3 % 1009 + threads + k.load(y + (count - 1)))
        texts.append(k.module_text(f"team{count}"))
    return LoadedCode([compile_object(target, *texts)], [f"team{count}" for count in TEAMS])


@pytest.mark.parametrize("threads", [2, 5, 16, 64])
def test_teams_shrink_and_grow_between_kernels(teams, threads):
    order, pool = np.random.default_rng(0).choice(TEAMS, 40), make_pool(threads)
    y, expected = np.zeros((2, 129), np.int64)
    table = StepTable(
        [(teams[f"team{count}"], [y.ctypes.data, SLOTS.ctypes.data]) for count in order]
    )
    pool.run(table)
    pool.time(table)
    pool.close()
    for count in [*order, *order]:
        expected[:count] += 1
        expected[128] = expected[128] * 3 % 1009 + min(count, threads) + expected[count - 1]
    np.testing.assert_array_equal(y, expected)


def test_threads_are_joined_and_start_again(library):
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    pool, before = make_pool(4), threads()
    assert counted(pool, library, 1)
    started = threads() - before
    pool.close()
    time.sleep(0.05)  # The kernel lists a joined thread for a moment longer.
    assert len(started) == 3 and not started & threads()
    assert counted(pool, library, 1)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_threads_of_its_own(library):
    pool = make_pool(2)
    assert counted(pool, library, 1)
    if (child := os.fork()) == 0:
        os._exit(0 if counted(pool, library, 2) else 1)
    assert os.waitpid(child, 0)[1] == 0 and counted(pool, library, 1)


def test_denormals_are_flushed_in_kernels_but_not_for_the_caller():
    target, tiny = host_targets()[0], np.full(1, 1e-30, np.float32)
    k = CpuKernel([Operand("y", (1,), "float32")], target)
    k.store(k.operands["y"], k.load(k.operands["y"]) * 1e-10)
    library, y = (
        LoadedCode([compile_object(target, k.module_text("kernel"))], ["kernel"]),
        tiny.copy(),
    )
    times = make_pool(2).time(StepTable([(library["kernel"], [y.ctypes.data, 0])]), 3)
    assert y[0] == 0 and (tiny * np.float32(1e-10)).view(np.int32)[0] > 0
    assert times.shape == (3, 1) and (times > 0).all()


def test_an_unresolved_symbol_is_an_error_not_a_crash():
    target = host_targets()[0]
    k = CpuKernel([], target)
    k.call("no_such_function", None)
    with pytest.raises(RuntimeError):
        LoadedCode([compile_object(target, k.module_text("kernel"))], ["kernel"])


def test_the_peak_is_a_finite_rate():
    assert 0 < measure_peak_flops(host_targets()[0]) < np.inf


def test_there_is_a_peak_for_each_format_and_each_level_of_memory():
    flops, reads = measure_peaks(replace(host_targets()[-1], threads=1, l3_bytes=4 << 20))
    assert flops.keys() >= {"float32", "bfloat16", "int16", "int8"} and len(reads) > 1
    assert all(0 < rate < np.inf for rate in (*flops.values(), *dict(reads).values()))
