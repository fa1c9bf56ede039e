import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from tests.measure.faults import eventually, is_gone
from tunecli.measure.worker import Worker, wait_for_news
from tunecli.targets.child_python import python_environment

SERVICE = """
import ctypes, os, pathlib, signal

class Service:
    def __init__(self, board):
        self.board, self.leaked = board, []

    def leak(self, megabytes):
        self.leaked.append(b"x" * (megabytes << 20))
        return os.getpid()

    def length(self, data):
        return len(data)

    def freeze(self):
        self.board.enter("run", 0.2)
        os.kill(os.getpid(), signal.SIGSTOP)

    def hang_holding_the_gil(self, path):
        pathlib.Path(path).write_text("hanging")
        ctypes.PyDLL(None).sleep(600)
"""
PARENT = """
import sys
from tunecli.measure.worker import Worker, wait_for_news
worker = Worker("made_up_service:Service", [])
worker.request("hang_holding_the_gil", sys.argv[1])
while not worker.poll():
    wait_for_news([worker])
"""


@pytest.fixture(autouse=True)
def service(tmp_path, monkeypatch):
    (tmp_path / "made_up_service.py").write_text(SERVICE)
    monkeypatch.syspath_prepend(tmp_path)


def ask(worker, *request):
    worker.request(*request)
    while not (reply := worker.poll()):
        wait_for_news([worker])
    return reply


def test_a_worker_lives_on_until_it_has_grown():
    with closing(Worker("made_up_service:Service", [])) as worker:
        (first,) = {ask(worker, "leak", 0).value for _ in range(20)}
        assert ask(worker, "leak", 100).value == first
        assert ask(worker, "leak", 0).value != first


def test_a_request_too_large_for_the_pipe_outlives_a_frozen_worker(monkeypatch):
    monkeypatch.setattr("tunecli.measure.worker.ANSWER_S", 1)
    with closing(Worker("made_up_service:Service", [])) as worker:
        psutil.Process(ask(worker, "leak", 0).value).suspend()
        assert ask(worker, "length", bytes(8 << 20)).value == 8 << 20


def test_a_request_that_freezes_two_workers_is_at_fault():
    with closing(Worker("made_up_service:Service", [])) as worker:
        assert ask(worker, "freeze").fault.status == "run_timeout"


def test_a_process_that_cannot_be_started_is_a_device_error(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    fault = ask(Worker("made_up_service:Service", []), "leak", 0).fault
    assert fault.status == "device_error" and "cannot start a process" in fault.message


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a thread has to notice")
def test_a_hung_worker_dies_with_its_killed_parent(tmp_path):
    mark = tmp_path / "mark"
    with subprocess.Popen([sys.executable, "-c", PARENT, mark], env=python_environment()) as parent:
        try:
            eventually(mark.exists)
            (child,) = psutil.Process(parent.pid).children()
        finally:
            parent.kill()
    eventually(lambda: is_gone(child), patience_s=5)


def test_workers_import_nothing_heavy():
    code = "import sys, tunecli.measure.runner, tunecli.measure.cpu; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"onnx", "xgboost", "rich", "click", "distributed"} & set(modules)
