import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

from tests.programs import TARGET, WIDTH, counted_rows
from tunecli.compiler.compile import compile_program
from tunecli.runtime import contexts as module
from tunecli.runtime.contexts import Contexts
from tunecli.runtime.cpu import CpuExecutor
from tunecli.runtime.model import Model


@cache
def artifact():
    return compile_program(counted_rows(), TARGET).artifact


@pytest.fixture(autouse=True)
def own_pools(monkeypatch):
    """Some tests never give their contexts back."""
    monkeypatch.setattr(module, "_process", module._Process())


def contexts_of(threads, cores):
    return Contexts(CpuExecutor(artifact())._code, 1, threads, cores)


class Caller:
    """A thread that has taken a context, or is waiting for one."""

    def __init__(self, contexts):
        self.contexts, self.thread = contexts, ThreadPoolExecutor(1)
        waiting = len(contexts._queue)
        self.taken = self.thread.submit(contexts.take)
        while len(contexts._queue) <= waiting and not self.taken.done():
            threading.Event().wait(0.001)

    @property
    def context(self):
        return self.taken.result(30)

    def give(self):
        self.thread.submit(self.contexts.give).result(30)


@pytest.mark.parametrize("threads", [1, 2])
def test_callers_get_the_answers_of_a_lone_one_even_while_the_model_is_closed(threads):
    model = Model(artifact(), lambda artifact: CpuExecutor(artifact, threads))
    rng = np.random.default_rng(0)
    feeds = [
        {"x": rng.standard_normal((rows, WIDTH), np.float32), "count": np.array(rows // 2)}
        for rows in (1, 40, 3000, 7)
    ]
    expected = [model.run(None, feed) for feed in feeds]

    def agrees(call):
        if call % 97 == 0:
            model.close()
        return all(map(np.array_equal, model.run(None, feeds[call % 4]), expected[call % 4]))

    with ThreadPoolExecutor(5) as callers:
        assert all(callers.map(agrees, range(300)))


def test_callers_run_side_by_side_up_to_the_cores_and_then_wait_in_order(monkeypatch):
    monkeypatch.setattr(module, "_PATIENCE_S", -1)
    contexts = contexts_of(threads=1, cores=2)
    first, second, third, fourth = (Caller(contexts) for _ in range(4))
    assert first.context is not second.context and not third.taken.done()
    first.give()
    assert third.context is first.context and not fourth.taken.done()
    second.give()
    assert fourth.context is second.context


def test_a_crowd_splits_the_cores_and_a_lone_caller_gets_them_back(monkeypatch):
    monkeypatch.setattr(module, "_CROWD_LASTS_S", 1e9)
    contexts = contexts_of(threads=4, cores=4)
    alone, waiting = Caller(contexts), Caller(contexts)
    assert alone.context.pool.threads == 4
    alone.give()
    assert [waiting.context.pool.threads, contexts.take().pool.threads] == [2, 2]
    waiting.give()
    contexts.give()
    monkeypatch.setattr(module, "_CROWD_LASTS_S", -1)
    assert contexts.take().pool.threads == 4


def test_models_that_run_in_turn_share_one_pool_which_outlives_each():
    first, second = contexts_of(threads=2, cores=2), contexts_of(threads=2, cores=2)
    pool = weakref.ref(first.take().pool)
    first.give()
    assert second.take().pool is pool()
    second.give()
    first.close()
    assert pool() is not None
    second.close()
    assert pool() is None


def test_a_caller_never_waits_for_another_model():
    slow = Caller(contexts_of(threads=2, cores=2))
    quick = Caller(contexts_of(threads=2, cores=2))
    assert (slow.context.pool.threads, quick.context.pool.threads) == (2, 1)


@pytest.mark.parametrize("warm", [False, True])
def test_an_interrupt_at_any_point_of_a_run_leaves_the_model_usable(warm):
    feed = {"x": np.ones((5, WIDTH), np.float32), "count": np.array(2)}
    model, interrupted, points = Model(artifact()), True, 0
    expected = model.run(None, feed)

    def interrupt_after(calls):
        remaining = iter(range(calls))

        # Python looks for signals on entering a function and on leaving one that is written in C.
        def trace(frame, event, argument):
            ours = "tunecli" in frame.f_code.co_filename
            if ours and event in ("call", "c_return") and next(remaining, None) is None:
                raise KeyboardInterrupt

        return trace

    while interrupted:
        if not warm:
            model._open().executor.close()
        points += 1
        try:
            sys.setprofile(interrupt_after(points))
            model.run(None, feed)
            interrupted = False
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert all(map(np.array_equal, model.run(None, feed), expected))
    assert points > 10
