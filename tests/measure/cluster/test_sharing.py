"""The driver's decisions, against a double of the connection."""

import math
import threading
from concurrent.futures import Future
from dataclasses import replace

import pytest

from tests.measure.faults import TASK, config
from tunecli.measure.protocol import Candidate, Measurement, MeasureOptions
from tunecli.targets.codec import encode_target
from tunecli.targets.machine import tunecli_version
from tunecli.targets.target import CpuTarget, CudaTarget

pytest.importorskip("distributed")

from tunecli.measure.cluster.dask_client import Answer
from tunecli.measure.cluster.matching import allot, choose_model
from tunecli.measure.cluster.measurer import ATTEMPTS, ClusterMeasurer

TARGET = CpuTarget("x86_64-unknown-linux-gnu", "znver4", ("sse2",), threads=2)


def survey(host, cores=2, chip="znver4", target=TARGET):
    cpu = {"model": f"A {chip}", "name": chip, "usable_cores": cores}
    return {
        "machine": {"tunecli": {"version": tunecli_version(), "commit": None}, "cpu": cpu},
        "host": host,
        "cores": {str(core): core for core in range(cores)},
        "target": encode_target(target),
    }


class MadeUpClient:
    """Answers one request at a time. A config with the fault `fatal` takes its worker down."""

    error = None

    def __init__(self, surveys):
        self.surveys, self.workers = surveys, {name: name for name in surveys}
        self.pending, self.cpus, self.together, self.fatal_attempts = [], {}, set(), 0

    def ask(self, worker, method, arguments, handler):
        self.pending.append((worker, method, arguments, handler, future := Future()))
        timing = {one[0] for one in self.pending if one[1] == "measure" and not one[4].cancelled()}
        self.together.add(frozenset(timing))
        return future

    def answers(self, wait_s):
        if not self.pending:
            return
        worker, method, arguments, handler, future = self.pending.pop(0)
        if future.cancelled():
            return
        if method == "survey":
            yield handler, Answer(self.surveys[worker])
        elif method == "open":
            self.cpus[worker] = arguments[2]
            yield handler, Answer()
        elif any(one.config["fault"] == "fatal" for one in arguments[0]):
            self.fatal_attempts += 1
            self.workers = {name: name for name in self.workers if name != worker}
        else:
            yield handler, Answer([Measurement(one, "ok", times_s=(1.0,)) for one in arguments[0]])

    def release(self, worker):
        pass


@pytest.fixture
def run(monkeypatch):
    def run(surveys, configs):
        client = MadeUpClient(surveys)
        monkeypatch.setattr("tunecli.measure.cluster.workers.DaskClient", lambda address: client)
        measurer = ClusterMeasurer("made-up", "llvm", None, MeasureOptions(), (), threading.Event())
        measurer.start(0)
        results = list(measurer.measure([Candidate(TASK, one) for one in configs], math.inf))
        return client, results + list(measurer.measure([], math.inf))

    return run


MANY = [config(columns=columns) for columns in range(60)]


def test_workers_of_one_host_get_cores_of_their_own(run):
    client, results = run({"a": survey("host", 4), "b": survey("host", 4)}, MANY)
    assert client.cpus == {"a": (0, 1), "b": (2, 3)} and frozenset("ab") in client.together
    assert sorted(one.candidate.config["columns"] for one in results) == list(range(60))


def test_workers_that_share_cores_take_turns(run, caplog):
    client, results = run({"a": survey("host"), "b": survey("host")}, MANY)
    assert {one.worker for one in results} == {"a", "b"} and len(results) == 60
    assert frozenset("ab") not in client.together and "take turns" in caplog.text


def test_only_the_commonest_hardware_measures_and_the_rest_is_named(run, caplog):
    surveys = {
        "a": survey("a", chip="znver5", target=replace(TARGET, cpu="znver5")),
        "b": survey("b"),
        "c": survey("c"),
        "d": survey("d", cores=1, target=replace(TARGET, threads=1)),
        "e": {**survey("e"), "refusal": "no GPU"},
    }
    _, results = run(surveys, MANY)
    assert {one.worker for one in results} == {"b", "c"}
    for reason in ("a: its hardware is A znver5", "d: it can use only 1 of the 2", "e: no GPU"):
        assert f"not using worker {reason}" in caplog.text


def test_the_named_chip_is_preferred_to_newer_ones_that_can_run_its_code():
    surveys = [survey("a", chip="znver5"), survey("b", chip="znver5"), survey("c")]
    assert choose_model(surveys)["host"] == "c"


def test_a_candidate_that_keeps_losing_its_worker_ends_as_a_device_error(run):
    client, results = run({name: survey(name) for name in "abcde"}, [config("fatal")])
    assert [(one.status, one.times_s) for one in results] == [("device_error", ())]
    assert client.fatal_attempts == ATTEMPTS


def test_a_gpu_goes_to_one_worker():
    target = CudaTarget(90)
    both = {**survey("host", target=target), "gpus": {"uuid-a": 0, "uuid-b": 1}}
    assert allot(both, target, True, {("host", "uuid-a")}).gpus == (1,)
    assert allot(both, target, True, {("other", "uuid-a")}).gpus == (0, 1)
