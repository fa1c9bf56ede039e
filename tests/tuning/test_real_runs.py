"""Real processes that build, crash, hang and are killed."""

import json
import os
import random
import resource
import runpy
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
from onnx.reference import ReferenceEvaluator

import tunecli
from tests.simulation import lines_of, tried

ROOT = Path(__file__).parents[2]
FAULTY = ROOT / "examples" / "plugins" / "faulty.py"
TINY = "matmul:m=48,k=128,n=96"
LOG = Path("run.jsonl")
QUICK = ("--tuner", "random", "--threads", "1", "-o", LOG)


def launch(*arguments, **options):
    command = [sys.executable, "-m", "tunecli", *map(str, arguments)]
    return psutil.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def whole_lines():
    return LOG.read_bytes().split(b"\n")[:-1] if LOG.exists() else []


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_a_run_in_which_half_the_candidates_fail_ends_with_a_correct_kernel():
    statuses = runpy.run_path(str(FAULTY))["STATUSES"]
    workload = "matmul:m=6,k=32,n=20"
    summary = tunecli.tune(workload, plugins=FAULTY, build_timeout=4, run_timeout=2, threads=1)
    assert {(one.config["fault"], one.status) for one in summary.trials} == set(statuses.items())
    assert summary.counts.failed == summary.counts.ok == len(statuses) - 1
    assert summary.tasks[0].ending == "exhausted"
    assert summary.tasks[0].config["fault"] == "none"
    raised = next(one for one in summary.errors if one.config["fault"] == "raises")
    assert f'File "{FAULTY}", line' in raised.error.traceback

    x = {"x": np.random.default_rng(0).random((6, 32), dtype="float32")}
    with (
        tunecli.compile(workload, plugins=FAULTY, threads=1, strict=True) as tuned,
        tunecli.compile(workload, library=False, threads=1) as plain,
    ):
        assert tuned.tasks[0].config == summary.tasks[0].config
        np.testing.assert_allclose(tuned.run(None, x)[0], plain.run(None, x)[0], atol=1e-5)


def test_a_model_is_tuned_timed_whole_and_compiled_from_its_log(model):
    summary = tunecli.tune(model, trials=9, threads=1, library=False)
    assert summary.counts.ok == 9
    assert summary.model.tuned_s > 0 < summary.model.default_s
    assert summary.run.peak_flops > 0
    (timing,) = lines_of(summary.log, "model")
    assert len(timing["peer"]["times_s"]) == len(timing["peer"]["tuned_times_s"]) >= 3
    tunecli.compile(model, records=[summary.log], threads=1, strict=True).save("model.tcm")
    x = {"x0": np.random.default_rng(0).random((16, 64), dtype="float32")}
    with tunecli.load("model.tcm") as loaded:
        assert [one.config for one in loaded.tasks] == [one.config for one in summary.tasks]
        expected = ReferenceEvaluator(onnx.load(model)).run(None, x)
        np.testing.assert_allclose(loaded.run(None, x), expected, atol=1e-4)


def test_twenty_kills_lose_no_trial_repeat_no_config_and_leave_no_process(tmp_path):
    rng, trials = random.Random(0), 120
    (scratch := tmp_path / "scratch").mkdir()
    environment = {**os.environ, "TMPDIR": str(scratch)}
    arguments = ("tune", TINY, "--trials", trials, *QUICK)
    for _ in range(20):
        before = whole_lines()
        process = launch(*arguments, env=environment)
        arguments = ("resume", LOG)
        # Moments are counted in lines, so that a slow machine is killed at the same places.
        goal = len(before) + rng.randint(1, 3)
        wait_for(lambda: len(whole_lines()) >= goal or is_gone(process))  # noqa: B023
        time.sleep(rng.random() * 0.01)
        workers = process.children(recursive=True)
        process.kill()
        process.communicate()
        assert process.returncode == -signal.SIGKILL
        wait_for(lambda: all(map(is_gone, workers)), seconds=5)  # noqa: B023
        assert whole_lines()[: len(before)] == before
    kept = whole_lines()
    summary = tunecli.resume(LOG)
    assert whole_lines()[: len(kept)] == kept
    assert (summary.status, summary.counts.ok, len(set(tried(LOG)))) == ("complete", trials, trials)
    assert not list(scratch.iterdir())


@pytest.mark.parametrize(("cause", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_to_the_whole_group_ends_the_command_with_its_summary(cause, code):
    process = launch("tune", TINY, "--time-budget", "1h", "--json", *QUICK, process_group=0)
    wait_for(lambda: len(whole_lines()) > 3)
    os.killpg(process.pid, cause)
    stdout, stderr = process.communicate(timeout=30)
    summary = json.loads(stdout)
    assert (process.returncode, summary["status"], summary["failures"]) == (code, "interrupted", {})
    assert "tunecli resume run.jsonl" in stderr
    assert "Traceback" not in stderr


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's prlimit")
def test_a_full_disk_ends_in_one_message_and_a_log_that_opens():
    process = launch("tune", TINY, "--time-budget", "1h", "--no-library", *QUICK)
    wait_for(lambda: len(whole_lines()) > 1)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (LOG.stat().st_size + 1500,) * 2)
    _, stderr = process.communicate(timeout=120)
    assert process.returncode == 2
    assert "cannot write run.jsonl" in stderr
    assert "tunecli resume run.jsonl" in stderr
    assert "Traceback" not in stderr
    assert LOG.read_bytes().endswith(b"}\n")
    assert tunecli.report(LOG).counts.ok >= 2
