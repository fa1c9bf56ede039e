import sys
from contextlib import closing

import psutil
import pytest

from tunecli.compiler import parallel_build
from tunecli.targets.cpu.compile import compile_object
from tunecli.targets.cpu.host import host_target

TARGET = host_target(1)
MODULES = [f"define i32 @number{at}() {{ ret i32 {at} }}" for at in range(4)]


@pytest.fixture(autouse=True)
def eager_children(monkeypatch):
    monkeypatch.setattr(parallel_build, "usable_cores", lambda: 2)
    monkeypatch.setattr(parallel_build, "_WORTH_CHILDREN", len(MODULES[0]))
    # With nothing taken back from the queue, the child gets all but the first module.
    monkeypatch.setattr(parallel_build.Future, "cancel", lambda future: False)


def build(modules):
    with closing(parallel_build.ParallelBuild(TARGET)) as works:
        for text in modules:
            works.add(text)
        return works.objects()


def test_a_child_gives_the_same_objects_in_order_and_is_then_ended(monkeypatch):
    here, before = [], set(psutil.Process().children())

    def compile_here(target, text):
        here.append(text)
        return compile_object(target, text)

    monkeypatch.setattr(parallel_build, "compile_object", compile_here)
    assert build(MODULES) == tuple(compile_object(TARGET, text) for text in MODULES)
    assert here == MODULES[:1]
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize(
    "command", [["/absent/python"], [sys.executable, "-c", "print('hello'); input()"]]
)
def test_what_a_child_cannot_do_is_done_here(command, monkeypatch):
    monkeypatch.setattr(parallel_build, "python_command", lambda module: command)
    assert build(MODULES) == tuple(compile_object(TARGET, text) for text in MODULES)


def test_an_error_in_a_child_is_raised_here():
    with pytest.raises(RuntimeError, match="parsing"):
        build([MODULES[0], "nonsense"])
