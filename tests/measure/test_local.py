"""Real workers, which really crash and hang."""

import logging
import math
import os
import platform
import threading
import time
from contextlib import closing

import psutil
import pytest

from tests.measure.faults import PLUGIN, STATUSES, TASK, config, eventually, is_gone
from tunecli.errors import DeviceError, TargetError
from tunecli.measure.connect import open_measurer
from tunecli.measure.protocol import Candidate, MeasureOptions
from tunecli.measure.worker import Worker
from tunecli.ops.conv import Axis, Conv
from tunecli.ops.matmul import Matmul
from tunecli.schedules.registry import space_for

FOREIGN = f"llvm -mtriple={'aarch64' if platform.machine() == 'x86_64' else 'x86_64'}-linux-gnu"
HANGS = ("hangs_building", "hangs_running")


def opened(target="llvm", stop=None, plugins=(PLUGIN,), **options):
    options = MeasureOptions(plugins=tuple(map(str, plugins)), **options)
    return closing(open_measurer(target, None, options, stop or threading.Event()))


def measure(measurer, *configs, task=TASK, yardstick=None):
    return list(measurer.measure([Candidate(task, one, yardstick) for one in configs], math.inf))


def workers():
    children = psutil.Process().children()
    return {
        one for one in children if not is_gone(one) and "tunecli.measure.serve" in one.cmdline()
    }


@pytest.fixture(scope="module")
def measurer():
    with opened() as measurer:
        measurer.start(weight_bytes=1 << 30)
        yield measurer


def test_each_fault_costs_only_its_own_trial(measurer):
    faults = [fault for fault in STATUSES if fault not in HANGS]
    # A right kernel after each wrong one shows that nothing is left damaged.
    configs = [
        one for at, fault in enumerate(faults) for one in (config(fault), config(columns=at + 2))
    ]
    results = measure(measurer, *configs, yardstick=config())
    assert [one.candidate.config for one in results] == configs
    assert [one.status for one in results] == [STATUSES[one["fault"]] for one in configs]
    errors = {one.candidate.config["fault"]: one.error for one in results}
    for result in results:
        if result.error:
            assert result.error.message and result.error.traceback and not result.times_s
        else:
            assert len(result.times_s) == len(result.yardstick_times_s) > 0
            assert result.checker == "native" and min(result.times_s) > 0
    assert f'{PLUGIN}", line' in errors["raises"].traceback
    assert (errors["aborts_llvm"].stage, errors["aborts_llvm"].signal) == ("compile", "SIGABRT")
    assert "LLVM ERROR" in errors["aborts_llvm"].traceback
    assert errors["segfaults"].stage == "run"
    assert errors["segfaults"].signal in ("SIGSEGV", "SIGBUS")
    assert "memory" in errors["killed_building"].message
    assert "status 3" in errors["exits"].message


def test_no_build_overlaps_a_timing(measurer, monkeypatch):
    latest, overlaps, request = {}, set(), Worker.request

    def watched(worker, method, *arguments):
        overlaps.update(frozenset({method, latest[other]}) for other in latest if other.busy)
        latest[worker] = method
        request(worker, method, *arguments)

    monkeypatch.setattr(Worker, "request", watched)
    measure(measurer, *(config(columns=columns) for columns in range(1, 7)), task=Matmul(2, 9, 9))
    assert {"build", "prepare"} in overlaps and not any("trial" in pair for pair in overlaps)


def test_a_runner_is_replaced_after_its_device_raises(measurer):
    measure(measurer, config())
    before = workers()
    measure(measurer, config("missing_symbol"))
    assert len(before - workers()) == 1


def test_a_hang_is_killed_and_names_its_flag():
    with opened(build_timeout_s=3, run_timeout_s=0.3) as measurer:
        building, running = measure(measurer, *map(config, HANGS))
    assert building.status == "build_timeout" and "--build-timeout" in building.error.message
    assert f'{PLUGIN}", line' in building.error.traceback
    assert running.status == "run_timeout" and "--run-timeout" in running.error.message


def test_a_limit_holds_however_short_it_is():
    with opened(build_timeout_s=1e-6) as measurer:
        measurer.start(0)
        assert [one.status for one in measure(measurer, config())] == ["build_timeout"]


def test_a_broken_yardstick_is_not_held_against_the_candidate(measurer):
    for fault in ("raises", "segfaults"):
        (result,) = measure(measurer, config(columns=2), yardstick=config(fault))
        assert (result.status, result.yardstick_times_s) == ("ok", ())


def test_identical_binaries_are_timed_once(measurer):
    task = Matmul(3, 8, 2)
    first, second = measure(measurer, config(), {**config(), "unused": 1}, task=task)
    assert first.times_s == second.times_s
    (itself,) = measure(measurer, {**config(), "unused": 2}, task=task, yardstick=config())
    assert itself.times_s == itself.yardstick_times_s


def test_finalists_get_equally_many_samples_and_a_wrong_one_gets_none(measurer):
    configs = [config(), config("drops_a_term"), config("raises"), config(columns=4)]
    results = measurer.compare(TASK, configs, 0.01, math.inf)
    assert [one.status for one in results] == ["ok", "wrong_answer", "invalid_schedule", "ok"]
    assert len(results[0].times_s) == len(results[3].times_s) >= 3
    assert measurer.compare(TASK, configs, 0.01, time.monotonic()) == []


def test_the_rounding_of_a_deep_winograd_convolution_passes(measurer):
    task = Conv(1, (Axis(8, 3, 1, 1, 1),) * 2, 512, 32)
    defaults = space_for(task, measurer.target).defaults
    (winograd,) = (one for one in defaults if one["template"] == "winograd")
    assert measure(measurer, {**winograd, "outputs": 4}, task=task)[0].status == "ok"


def test_a_deadline_drops_a_hanging_candidate_and_the_next_batch_works(measurer):
    candidates = [Candidate(TASK, config("hangs_building"))]
    assert list(measurer.measure(candidates, time.monotonic() + 0.2)) == []
    assert [one.status for one in measure(measurer, config(columns=3))] == ["ok"]


def test_workers_killed_while_idle_cost_no_trial(measurer):
    measure(measurer, config())
    for worker in workers():
        worker.kill()
        eventually(lambda worker=worker: is_gone(worker))
    assert [one.status for one in measure(measurer, config(columns=5))] == ["ok"]


def test_workers_frozen_while_idle_cost_no_trial(measurer, monkeypatch):
    measure(measurer, config())
    monkeypatch.setattr("tunecli.measure.worker.ANSWER_S", 1)
    frozen = workers()
    for worker in frozen:
        worker.suspend()
    results = measure(measurer, *(config(columns=7 + at) for at in range(3)), task=Matmul(5, 7, 11))
    assert [one.status for one in results] == ["ok"] * 3 and frozen - workers()


def test_calls_a_function_in_a_worker_of_its_own(measurer, caplog):
    caplog.set_level(logging.DEBUG, "tunecli.measure")
    script = "print('hello') or __import__('os').getpid()"
    assert measurer.call("builtins:eval", [script], math.inf) != os.getpid()
    assert "a worker printed: hello" in caplog.text
    kept, same, other = (measurer.call("os:getpid", [], math.inf, keep) for keep in (1, 0, 0))
    assert kept == same != other
    assert measurer.call("os:abort", [], math.inf).signal == "SIGABRT"
    assert measurer.call("time:sleep", [600], time.monotonic() + 0.2) is None


def test_a_stop_ends_a_hang_and_closing_leaves_no_process():
    before, stop = workers(), threading.Event()
    with opened(stop=stop, run_timeout_s=600) as measurer:
        results = measurer.measure(
            [Candidate(TASK, config(one)) for one in ("none", "hangs_running")], math.inf
        )
        assert next(results).status == "ok"
        threading.Timer(0.2, stop.set).start()
        assert list(results) == []
    assert workers() <= before


def test_no_measure_checks_where_it_can_and_never_times():
    with opened(timed=False) as measurer:
        right, wrong = measure(measurer, config(), config("skips_a_row"), yardstick=config())
    assert (right.status, right.checker, right.times_s) == ("unmeasured", "native", ())
    assert wrong.status == "wrong_answer"
    with opened(FOREIGN, timed=False) as measurer:
        built, broken = measure(measurer, config(), config("raises"))
    assert (built.status, built.checker, broken.status) == (
        "unmeasured",
        "none",
        "invalid_schedule",
    )


def test_timing_another_architecture_is_refused():
    with pytest.raises(TargetError, match="--cluster"):
        opened(FOREIGN)


def test_a_broken_set_up_is_named_at_the_start(tmp_path):
    (tmp_path / "broken.py").write_text("import os\nprint('no licence')\nos._exit(7)")
    with (
        opened(plugins=[tmp_path / "broken.py"]) as measurer,
        pytest.raises(DeviceError, match=r"could not start.*status 7.*no licence"),
    ):
        measurer.start(0)
