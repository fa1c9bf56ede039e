import json
import math
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import closing

import pytest

from tests.measure.cluster.processes import Cluster
from tests.measure.faults import PLUGIN, TASK, config, eventually, is_gone
from tunecli.errors import DeviceError, UsageError
from tunecli.measure.connect import open_measurer
from tunecli.measure.protocol import Candidate, MeasureOptions

dask = pytest.importorskip("dask")
pytest.importorskip("distributed")


def opened(address, plugin=PLUGIN):
    options = MeasureOptions(plugins=(str(plugin),))
    return closing(open_measurer("llvm", 1, options, threading.Event(), address))


def measure(measurer, *configs):
    """Candidates go in one call, and a call without any waits for those that are left."""
    results = list(measurer.measure([Candidate(TASK, one, config()) for one in configs], math.inf))
    return results + list(measurer.measure([], math.inf))


def trials(log):
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return [line for line in map(json.loads, lines) if line["type"] == "trial"]


def command(*arguments):
    return subprocess.Popen(
        [sys.executable, "-m", "tunecli", *map(str, arguments)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        yield cluster


def test_a_run_outlives_a_worker_and_resumes_after_losing_the_scheduler(cluster, tmp_path):
    cluster.add_workers("first", "second")
    assert cluster.listening_hosts() == {"127.0.0.1"}
    log, count = tmp_path / "run.jsonl", 60
    options = ["--tuner", "random", "--trials", count, "--threads", 1, "--no-library", "-o", log]
    with command("tune", "matmul:m=48,k=128,n=96", *options, "--cluster", cluster.address) as run:
        try:
            eventually(lambda: any(one["worker"] == "first" for one in trials(log)))
            orphans = cluster.children("first")
            cluster.kill("first")
            _, errors = run.communicate(timeout=120)
        finally:
            run.kill()
    assert run.returncode == 0 and "worker first has left" in errors
    assert len({json.dumps(one["config"]) for one in trials(log)}) == len(trials(log)) == count
    assert {one["status"] for one in trials(log)} == {"ok"}
    assert trials(log)[-1]["worker"] == "second"
    eventually(lambda: all(map(is_gone, orphans + cluster.children("second"))), patience_s=10)

    with command("resume", log, "--trials", 500, "--cluster", cluster.address) as run:
        try:
            eventually(lambda: len(trials(log)) > count)
            cluster.kill("scheduler")
            _, errors = run.communicate(timeout=120)
        finally:
            run.kill()
    assert run.returncode == 2 and "lost the Dask scheduler" in errors
    assert "Traceback" not in errors and "tunecli resume" in errors
    assert len({json.dumps(one["config"]) for one in trials(log)}) == len(trials(log))


def test_workers_are_matched_may_join_and_may_all_go(cluster, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("tunecli.measure.cluster.workers.PATIENCE_S", 3600)
    old = tmp_path / "old" / "tunecli-0.0.1.dist-info"
    old.mkdir(parents=True)
    (old / "METADATA").write_text("Metadata-Version: 2.1\nName: tunecli\nVersion: 0.0.1\n")
    cluster.add_workers("outdated", environment={"PYTHONPATH": str(old.parent)})
    with pytest.raises(DeviceError, match=r"outdated: it has tunecli 0\.0\.1"):
        opened(cluster.address)

    cluster.add_workers("first")
    with opened(cluster.address) as measurer:
        measurer.start(0)
        results = measure(measurer, config("segfaults"), config(columns=2))
        assert [(one.status, one.worker) for one in results] == [
            ("run_error", "first"),
            ("ok", "first"),
        ]
        assert cluster.processes["first"].poll() is None
        assert "not using worker outdated" in caplog.text

        cluster.kill("first")
        cluster.add_workers("late")
        assert [(one.status, one.worker) for one in measure(measurer, config())] == [("ok", "late")]
        finalists = measurer.compare(TASK, [config(), config(columns=2)], 0.01, math.inf)
        assert [(one.status, one.worker) for one in finalists] == [("ok", "late")] * 2
        assert measurer.call("os:getppid", [], math.inf) == cluster.processes["late"].pid

        cluster.kill("late")
        monkeypatch.setattr("tunecli.measure.cluster.workers.PATIENCE_S", 0.2)
        with pytest.raises(DeviceError, match="no usable worker"):
            measure(measurer, config(columns=3))


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_measures_over_tls_and_not_without_the_certificate(tmp_path, monkeypatch):
    key, certificate = str(tmp_path / "key.pem"), str(tmp_path / "certificate.pem")
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    subprocess.run(
        [*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    settings = {
        "distributed.comm.require-encryption": True,
        "distributed.comm.tls.ca-file": certificate,
    }
    for role in ("scheduler", "worker", "client"):
        settings[f"distributed.comm.tls.{role}.cert"] = certificate
        settings[f"distributed.comm.tls.{role}.key"] = key
    environment = {
        "DASK_" + name.upper().replace(".", "__").replace("-", "_"): str(value)
        for name, value in settings.items()
    }
    with Cluster(tmp_path, "tls", environment) as cluster:
        cluster.add_workers("secure")
        assert cluster.address.startswith("tls://127.0.0.1:")
        with dask.config.set(settings), opened(cluster.address) as measurer:
            measurer.start(0)
            assert [one.status for one in measure(measurer, config())] == ["ok"]
        monkeypatch.setattr("tunecli.measure.cluster.dask_client.CONNECT_TIMEOUT_S", 0.5)
        with pytest.raises(DeviceError, match="TLS"):
            opened(cluster.address)


def test_no_scheduler_is_a_clear_error(monkeypatch):
    monkeypatch.setattr("tunecli.measure.cluster.dask_client.CONNECT_TIMEOUT_S", 0.3)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
        for address in (f"tcp://127.0.0.1:{port}", f"pigeon://127.0.0.1:{port}", "127.0.0.1:port"):
            with pytest.raises(DeviceError, match="cannot reach the Dask scheduler"):
                opened(address)
    with pytest.raises(UsageError, match="empty"):
        opened(" ")
