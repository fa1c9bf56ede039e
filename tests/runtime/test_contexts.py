import threading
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


def contexts_of(threads, cores):
    return Contexts(CpuExecutor(artifact())._code, 1, threads, cores)


def take_later(contexts):
    """A future for a context, once its thread is waiting for one."""
    waiting, threads = len(contexts._queue), ThreadPoolExecutor(1)
    future = threads.submit(contexts.take)
    threads.shutdown(wait=False)
    while len(contexts._queue) == waiting and not future.done():
        threading.Event().wait(0.001)
    return future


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
    first, second = contexts.take(), contexts.take()
    third, fourth = take_later(contexts), take_later(contexts)
    assert first is not second and not third.done()
    contexts.give(first)
    assert third.result(30) is first and not fourth.done()
    contexts.give(second)
    assert fourth.result(30) is second


def test_a_crowd_splits_the_cores_and_a_lone_caller_gets_them_back(monkeypatch):
    monkeypatch.setattr(module, "_CROWD_LASTS_S", 1e9)
    contexts = contexts_of(threads=4, cores=4)
    alone = contexts.take()
    assert alone.pool.threads == 4
    waiting = take_later(contexts)
    contexts.give(alone)
    shares = [waiting.result(30), contexts.take()]
    assert [context.pool.threads for context in shares] == [2, 2]
    for context in shares:
        contexts.give(context)
    monkeypatch.setattr(module, "_CROWD_LASTS_S", -1)
    assert contexts.take().pool.threads == 4
