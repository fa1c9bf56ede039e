"""Open sizes, branches and loops on a GPU."""

import os

import numpy as np
import pytest

from tests.cuda_harness import AMPERE, doubled_driver
from tests.programs import ROWS, WIDTH, Sketch, counted_rows, evaluated
from tunecli.compiler.compile import compile_program
from tunecli.errors import DeviceError, InputError
from tunecli.graph.program import IfStep, LoopStep, Slot


def rows(count):
    return np.random.default_rng(count).standard_normal((count, WIDTH), np.float32)


def assert_evaluates(model, program, **feed):
    feed = {name: np.asarray(one) for name, one in feed.items()}
    for got, expected in zip(model.run(None, feed), evaluated(program, feed), strict=True):
        assert got.shape == expected.shape
        np.testing.assert_allclose(got, expected, atol=1e-5)


def chain():
    sketch = Sketch()
    x, turned = sketch.input("x", (ROWS.size, WIDTH)), sketch.temporary(ROWS.size)
    steps = [sketch.product(x, turned), sketch.product(turned, sketch.output("y", ROWS.size))]
    return sketch.program(steps)


def test_a_size_from_the_data_is_read_checked_and_used(any_gpu):
    program = counted_rows()
    with compile_program(program, any_gpu) as model:
        for total, count in [(5, 3), (0, 0), (70, 70), (5, 3), (5, 0), (5, 3)]:
            assert_evaluates(model, program, x=rows(total), count=count)
        for count, message in [(6, "too few rows.*count is 6"), (-1, "from 0 to.*it is -1")]:
            with pytest.raises(InputError, match=message):
                model.run(None, {"x": rows(5), "count": np.array(count)})
        assert_evaluates(model, program, x=rows(5), count=2)


def test_only_the_branch_that_is_taken_runs_and_a_loop_counts(any_gpu):
    sketch = Sketch()
    x, flag = sketch.input("x", (ROWS.size, WIDTH)), Slot(sketch.input("flag", (), "bool"))
    y, counter = sketch.output("y", ROWS.size), sketch.symbol()
    each_row = sketch.product(*(Slot(one, counter.size * WIDTH) for one in (x, y)), rows=1)
    loop = LoopStep(counter, ROWS.size, flag, (each_row,), "loop")
    program = sketch.program([IfStep(flag, (loop,), (sketch.product(x, y),), "if")])
    with compile_program(program, any_gpu) as model:
        for count, taken in [(3, True), (3, False), (0, True), (4, True)]:
            assert_evaluates(model, program, x=rows(count), flag=taken)
        steps = model.profile({"x": rows(3), "flag": np.array(True)})
    assert [(step.runs, step.time_s > 0) for step in steps] == [(3, True), (0, False)]


def test_sizes_that_come_again_replay_a_graph_and_old_graphs_are_freed(tmp_path, monkeypatch):
    monkeypatch.setattr("tunecli.runtime.cuda.KEPT_SIZES", 2)
    program = chain()
    with doubled_driver(tmp_path) as driver, compile_program(program, AMPERE) as model:
        for count in (9, 9, 3, 9):
            assert_evaluates(model, program, x=rows(count))
        assert [driver.calls.count(f"cuGraph{one}") for one in ("Instantiate", "Launch")] == [1, 2]
        for count in (4, 5):
            assert_evaluates(model, program, x=rows(count))
        assert driver.calls.count("cuGraphExecDestroy") == 1


def test_host_arrays_go_through_pinned_memory_that_the_caller_never_holds(tmp_path, monkeypatch):
    with doubled_driver(tmp_path) as driver, compile_program(chain(), AMPERE).open() as model:
        copy, copied = driver.cuMemcpyDtoHAsync, []
        monkeypatch.setattr(
            driver, "cuMemcpyDtoHAsync", lambda to, *rest: copied.append(to) or copy(to, *rest)
        )
        (y,) = model.run(None, {"x": rows(3)})
        assert len(driver.pinned) == 2 and copied[0] in driver.pinned - {y.ctypes.data}
    assert not driver.pinned


def test_sizes_beyond_32_bit_indices_are_refused_with_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr("tunecli.runtime.cuda_calls.MOST_FOR_32_BITS", 100 * WIDTH)
    with doubled_driver(tmp_path), compile_program(chain(), AMPERE) as model:
        with pytest.raises(InputError, match="range of each size in --dim"):
            model.run(None, {"x": rows(100)})
        assert model.run(None, {"x": rows(99)})[0].shape == (99, WIDTH)


def test_a_forked_child_is_told_why_it_cannot_run(tmp_path, monkeypatch):
    with doubled_driver(tmp_path), compile_program(chain(), AMPERE).open() as model:
        with monkeypatch.context() as patch, pytest.raises(DeviceError, match="spawn"):
            patch.setattr(os, "getpid", lambda: 1)
            model.run(None, {"x": rows(3)})
        assert model.run(None, {"x": rows(3)})
