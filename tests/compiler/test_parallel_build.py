import sys
from contextlib import closing

import psutil
import pytest

from tunecli.compiler import parallel_build
from tunecli.targets.cpu.compile import compile_object
from tunecli.targets.cpu.host import host_target
from tunecli.targets.cuda.architectures import architecture_target
from tunecli.targets.cuda.compile import compile_ptx

TARGET = host_target(1)
MODULES = [f"define i32 @number{at}() {{ ret i32 {at} }}" for at in range(4)]


@pytest.fixture(autouse=True)
def eager_worker(monkeypatch):
    """It gets the first module at once."""
    monkeypatch.setattr(parallel_build, "usable_cores", lambda: 2)
    monkeypatch.setattr(parallel_build, "_WORTH_STARTING", 0)
    monkeypatch.setattr(parallel_build, "_WORTH_WAITING", 0)


def build(modules, target=TARGET):
    with closing(parallel_build.ParallelBuild(target)) as building:
        for text in modules:
            building.add(text)
        return building.objects()


def test_a_worker_gives_the_same_objects_in_order_and_is_then_ended(monkeypatch):
    here, before = [], set(psutil.Process().children())

    def compile_here(_, text):
        here.append(text)
        return compile_object(TARGET, text)

    monkeypatch.setattr("tunecli.schedules.cpu.backend.CpuBackend.compile", compile_here)
    assert build(MODULES) == tuple(compile_object(TARGET, text) for text in MODULES)
    assert MODULES[0] not in here
    assert set(psutil.Process().children()) <= before


def test_ptx_is_built_by_workers_too():
    gpu = architecture_target(80)
    assert build(MODULES, gpu) == tuple(compile_ptx(text, gpu).encode() for text in MODULES)


def test_without_a_worker_it_warns_and_compiles_here(monkeypatch, caplog):
    monkeypatch.setattr(sys, "executable", "/absent/python")
    assert build(MODULES) == tuple(compile_object(TARGET, text) for text in MODULES)
    assert caplog.text.count("cannot start a process") == 1


def test_an_error_in_a_worker_is_raised_here():
    with pytest.raises(RuntimeError, match="parsing"):
        build(["nonsense", MODULES[0]])
