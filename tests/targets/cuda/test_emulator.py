"""The emulator must catch the mistakes that a GPU would fault on, or would sometimes forgive."""

import itertools
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from tests.cuda_harness import HOPPER, TURING, binary_for, buffers_for, check_kernel
from tunecli.errors import DeviceError
from tunecli.ir.gpu.emulated import EmulatedKernel
from tunecli.ir.gpu.kernel import Buffer
from tunecli.ir.gpu.launch import Launch, Launches
from tunecli.ir.types import FLOAT32
from tunecli.measure.device import WrongAnswerError
from tunecli.measure.emulation import EmulatedDevice
from tunecli.ops.matmul import Matmul
from tunecli.schedules.cuda import gemm
from tunecli.schedules.cuda.output import Output
from tunecli.schedules.cuda.sources import Strided
from tunecli.schedules.registry import space_for
from tunecli.targets.cuda.compile import compile_for_emulator
from tunecli.targets.cuda.emulator import (
    Emulation,
    Emulator,
    KernelFaultError,
    Region,
    sample_of_blocks,
)
from tunecli.targets.memory import aligned_zeros

THREADS = 64


def emulate(body, backwards=False):
    """One block, from `x`, which counts from 0, to `y`."""
    k = EmulatedKernel(
        [Buffer(name, "float32", THREADS, name == "y") for name in "xy"], "kernel", 80
    )
    with k.launch(1, THREADS) as at:
        body(k, at.thread, k.operands["x"], k.operands["y"])
    x, y = (aligned_zeros(4 * THREADS).view(np.float32) for _ in range(2))
    x[:] = y[:] = np.arange(THREADS)
    regions = [
        Region(name, one.ctypes.data, one.nbytes, one is y) for name, one in (("x", x), ("y", y))
    ]
    emulation = Emulation(k.launches, k.piece_bytes)
    with closing(Emulator(compile_for_emulator(k.module.text), emulation)) as emulator:
        emulator.run(regions, {}, backwards=backwards)
    return y


def exchange(distance, wait):
    def body(k, thread, x, y):
        shared = k.shared(THREADS)
        k.store(shared + thread, k.load(x + thread))
        wait(k)
        k.store(y + thread, k.load(shared + (thread ^ distance)))

    return body


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize(
    ("distance", "body"),
    [
        (33, exchange(33, lambda k: k.barrier())),
        (5, exchange(5, lambda k: k.warp_barrier())),
        (3, lambda k, thread, x, y: k.store(y + thread, k.swap(k.swap(k.load(x + thread), 1), 2))),
    ],
)
def test_threads_exchange_values(distance, body, backwards):
    assert emulate(body, backwards).tolist() == [thread ^ distance for thread in range(THREADS)]


def only_for(count, inner):
    def body(k, thread, x, y):
        with k.when(thread < count):
            inner(k, thread, x, y)

    return body


def fragment_at(offset):
    return lambda k, t, x, y: k.load_matrices([k.shared(1024, "float16") + offset(t)], False)


FAULTS = [
    ("read 4 bytes out of bounds, at byte 256 of x", lambda k, t, x, y: k.load(x + t + 1)),
    ("wrote 4 bytes out of bounds, at byte -4 of y", lambda k, t, x, y: k.store(y + t - 1, 0)),
    ("far from every buffer", lambda k, t, x, y: k.store(y + (1 << 44), 0)),
    ("which is an input", lambda k, t, x, y: k.store(x + t, 0)),
    ("byte 8 of x is not a multiple of 16", lambda k, t, x, y: k.load(x + 2, 4)),
    ("bounds, at byte 252 of shared memory", lambda k, t, x, y: k.store(k.shared(63) + t, 0)),
    (
        "byte 4 of shared memory is not a multiple of 8",
        lambda k, t, x, y: k.load(k.shared(8) + 1, 2),
    ),
    ("no barrier since thread 0 used it", exchange(1, lambda k: None)),
    ("no barrier since", exchange(32, lambda k: k.warp_barrier())),
    ("no barrier since thread 1 wrote", exchange(1, lambda k: k.swap(k.constant(0.0, FLOAT32), 1))),
    ("did not reach the same barrier", only_for(5, lambda k, *_: k.barrier())),
    ("did not reach the same barrier", only_for(32, lambda k, *_: k.barrier())),
    ("did not reach the same barrier, shuffle or fragment", only_for(5, fragment_at(lambda t: 0))),
    ("not a multiple of 16", fragment_at(lambda t: 4)),
    ("out of bounds", fragment_at(lambda t: 1024)),
]


@pytest.mark.parametrize(("message", "body"), FAULTS, ids=[message for message, _ in FAULTS])
def test_faults_are_named(message, body):
    with pytest.raises(KernelFaultError, match=message):
        emulate(body)


@pytest.mark.parametrize("but", [0, 1])
def test_a_copy_lands_only_when_it_is_awaited(but):
    def body(k, thread, x, y):
        own = k.shared(THREADS) + thread
        k.start_copy(own, x + thread, 1, inside=thread < 10)
        k.commit_copies()
        k.await_copies(but)
        k.store(y + thread, k.load(own))

    expected = [np.nan] * THREADS if but else [*range(10), *[0] * (THREADS - 10)]
    np.testing.assert_array_equal(emulate(body), expected)


TASK = Matmul(40, 96, 40)


def gemm_config(task, target, template="cuda_gemm"):
    return {**space_for(task, target).families[template][0], "warps": "2x2", "depth": 16}


@pytest.mark.parametrize("target", [TURING, HOPPER], ids=["sm_75", "sm_90"])
def test_a_barrier_dropped_from_the_main_loop_is_caught(monkeypatch, target):
    monkeypatch.setattr(EmulatedKernel, "barrier", lambda k: None)
    with pytest.raises(WrongAnswerError, match="no barrier"):
        check_kernel(TASK, gemm_config(TASK, target), target)


@pytest.mark.parametrize("method", ["barrier", "warp_barrier"])
def test_a_barrier_dropped_after_the_tensor_cores_is_caught(monkeypatch, method):
    task, calls, real = (
        replace(TASK, dtype="float16"),
        itertools.count(),
        getattr(EmulatedKernel, method),
    )
    monkeypatch.setattr(EmulatedKernel, method, lambda k: next(calls) == 1 or real(k))
    with pytest.raises(WrongAnswerError, match="no barrier"):
        check_kernel(task, gemm_config(task, HOPPER, "cuda_tensor_gemm"), HOPPER)


@pytest.mark.parametrize(("error", "message"), [(1, "out of bounds"), (-1, "never written")])
def test_an_edge_off_by_one_is_caught(monkeypatch, error, message):
    store = Output.store
    monkeypatch.setattr(
        Output, "store", lambda self, *rest: store(replace(self, rows=40 + error), *rest)
    )
    with pytest.raises(WrongAnswerError, match=message):
        check_kernel(TASK, gemm_config(TASK, HOPPER), HOPPER)


def test_a_result_that_depends_on_the_order_of_threads_is_caught(monkeypatch):
    def emit(self, k, task, config, target):
        with k.launch(2, 32) as at:
            k.store(k.operands["y"], k.cast(at.block, "float32"))

    monkeypatch.setattr(gemm.Gemm, "emit", emit)
    with pytest.raises(WrongAnswerError, match="depends on the order"):
        check_kernel(TASK, gemm_config(TASK, HOPPER), HOPPER)


def test_a_large_task_runs_a_sample_of_blocks_that_still_catches_errors(monkeypatch):
    task = Matmul(1000, 256, 1000)
    config = {**gemm_config(task, HOPPER), "split": 2}
    assert check_kernel(task, config, HOPPER) is False
    locate = Strided.locate
    monkeypatch.setattr(
        Strided, "locate", lambda self, batch, edge, depth: locate(self, batch, edge, depth & ~16)
    )
    with pytest.raises(WrongAnswerError, match="are wrong"):
        check_kernel(task, config, HOPPER)


def test_blocks_are_sampled_only_where_later_launches_follow_them():
    first = Launch("first", 100, 1, 32, 0)
    sample = sample_of_blocks(Launches((first, replace(first, follows=True)), 0), 0.05)
    assert (len(set(sample)), sample[0], sample[-1]) == (5, 0, 99)
    assert sample_of_blocks(Launches((first, first), 0), 0.05) is None


def test_it_never_gives_a_time():
    config, device = gemm_config(TASK, HOPPER), EmulatedDevice()
    buffers = buffers_for(TASK, config, HOPPER, TASK.sample_inputs(np.random.default_rng(0)))
    kernel = device.bind(binary_for(TASK, config, HOPPER, device), TASK, buffers, 0)
    with pytest.raises(DeviceError, match="never times"):
        kernel.sample()
