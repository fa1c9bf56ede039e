"""Budgets, failures and winners, on the simulated machine."""

import gc
import logging
import math
import shlex
import shutil
import signal
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest

import tunecli
from tests.made_up_logs import tunecli as command
from tests.simulation import MATMUL, layers_model, lines_of, toy_plugin, tried, true_time_s
from tunecli.errors import DeviceError, LogError, UsageError
from tunecli.ops.matmul import Matmul
from tunecli.records.types import Failure, ModelTiming, Trial

TASK = Matmul(64, 64, 64)
FIVE_CONFIGS = """
def knobs(self, task, target):
    return {name: choices[:5 if name == "rows" else 1]
            for name, choices in super().knobs(task, target).items()}
"""


@pytest.mark.parametrize("tuner", ["xgb", "ga", "random", "grid"])
def test_trials_are_counted_exactly_and_each_default_goes_first(tune, model, tuner):
    summary = tune(model, trials=41, tuner=tuner)
    assert (summary.status, summary.reason, summary.counts.total) == ("complete", "trials", 41)
    assert [trial.default for trial in summary.trials] == [True] * 3 + [False] * 38
    assert [trial.number for trial in summary.trials] == list(range(1, 42))
    assert len(set(tried(summary.log))) == 41
    assert all(task.best_s <= task.default_s for task in summary.tasks)
    assert any(trial.predicted_s for trial in summary.trials) == (tuner == "xgb")


def test_trials_go_where_the_latency_is(tune, model):
    first, heavy, last = tune(model, trials=150).tasks
    assert heavy.weight == 2
    assert heavy.trials > first.trials > last.trials > 1


@pytest.mark.parametrize("budget", [3, 20, 120])
def test_a_time_budget_holds_the_finalists_and_the_model_too(tune, model, machine, budget):
    began = machine.now
    summary = tune(model, time_budget=budget, trials=100_000)
    assert 0.8 * budget - 0.5 < machine.now - began < 1.05 * budget
    assert summary.reason == "time"
    assert lines_of(summary.log, "final")
    assert summary.model.speedup == (2.0 if budget > 3 else None)
    assert (summary.model.skipped is None) == (budget > 3)
    assert sum(summary.profile_s.values()) == pytest.approx(summary.elapsed_s, abs=0.3)


def test_without_limits_the_run_stops_by_itself(tune, model):
    summary = tune(model)
    assert summary.elapsed_s < 180
    assert {task.ending for task in summary.tasks} == {"converged"}


def test_early_stopping_counts_a_tasks_trials_without_a_gain(tune, machine):
    machine.noise = 0
    summary = tune(MATMUL, trials=1000, early_stopping=7)
    times = [trial.corrected_s for trial in summary.trials]
    assert min(times[-7:]) > 0.99 * min(times[:-7])
    assert times[-8] == min(times[:-7])


@pytest.mark.parametrize("trials", [0, 1])
def test_a_tiny_budget_leaves_every_task_its_default(tune, model, trials):
    summary = tune(model, trials=trials)
    assert all(task.config for task in summary.tasks)
    assert [task.source for task in summary.tasks].count("default") == 3 - trials


def test_a_space_of_five_stops_after_five(tune, tmp_path):
    summary = tune(MATMUL, trials=100, tuner="xgb", plugins=toy_plugin(tmp_path, FIVE_CONFIGS))
    assert (summary.counts.total, summary.tasks[0].ending) == (5, "exhausted")


def test_a_task_with_nothing_valid_ends_with_its_reasons_and_the_rest_go_on(tune, model, tmp_path):
    body = "def rejects(self, task, config, target):\n    return 'narrow' if task.n == 8 else None"
    summary = tune(model, trials=20, plugins=toy_plugin(tmp_path, body))
    assert summary.counts.ok == 20
    assert summary.tasks[2].all_failed
    assert list(summary.tasks[2].rejections) == ["narrow"]


def test_selected_tasks_alone_are_tuned(tune, model):
    assert [task.name for task in tune(model, trials=4, tasks="0, 2-2").tasks] == [
        "matmul_16x64x256",
        "matmul_16x256x8",
    ]


@pytest.mark.parametrize(
    "option",
    [
        {"tasks": "3"},
        {"tasks": "2-1"},
        {"tasks": "a"},
        {"tasks": ""},
        {"trials": -1},
        {"trials": 1.5},
        {"seed": 2**70},
        {"time_budget": 0},
        {"time_budget": math.nan},
        {"tuner": "best"},
    ],
)
def test_a_bad_option_is_refused_and_leaves_no_log(tune, model, option):
    with pytest.raises(UsageError):
        tune(model, output="run.jsonl", **option)
    assert not Path("run.jsonl").exists()


@pytest.mark.parametrize(
    ("method", "stage"), [("features", "features"), ("rejects", "sample"), ("knobs", "sample")]
)
def test_a_template_that_raises_in_the_search_is_logged_and_costs_no_trial(
    tune, model, tmp_path, caplog, method, stage
):
    # Only one task falls back to the built-in templates, which the simulation cannot time.
    condition = {"features": "True", "rejects": "rest[0]['rows'] == 3", "knobs": "task.n == 8"}
    body = (
        f"def {method}(self, task, *rest):\n"
        f"    if {condition[method]}: raise ZeroDivisionError('mine')\n"
        f"    return super().{method}(task, *rest)"
    )
    caplog.set_level(logging.DEBUG, "tunecli")
    plugin = toy_plugin(tmp_path, body)
    summary = tune(model, trials=40, tuner="xgb", plugins=plugin, measure=method != "knobs")
    assert (summary.counts.total, summary.counts.failed) == (40, 0)
    assert 1 <= len(summary.other_errors) <= 3
    error = summary.other_errors[0].error
    assert (error.stage, error.message) == (stage, "ZeroDivisionError: mine")
    assert f'File "{plugin}", line 6' in error.traceback
    assert "ZeroDivisionError: mine" in caplog.text


def test_a_failed_fit_warns_once_and_tuning_goes_on(tune, monkeypatch, caplog):
    monkeypatch.setattr("xgboost.train", lambda *_: 1 / 0)
    summary = tune(MATMUL, trials=60, tuner="xgb")
    assert summary.counts.ok == 60
    assert [fault.error.stage for fault in summary.other_errors] == ["fit"]
    assert caplog.text.count("the cost model failed") == 1


def test_a_broken_default_still_ends_with_a_checked_best(tune, machine):
    seen = []
    machine.status = lambda _, config, __: (
        "wrong_answer" if (seen.append(config) or config) == seen[0] else "ok"
    )
    summary = tune(MATMUL, trials=12)
    assert [trial.default for trial in summary.errors] == [True]
    assert summary.tasks[0].config not in (None, seen[0])
    assert summary.tasks[0].default_s is None


def test_when_every_trial_fails_the_command_exits_1_with_an_example(machine, toy):
    machine.status = lambda *_: "run_error"
    result = command("tune", MATMUL, "--plugin", toy, "--trials", 500, "-o", "run.jsonl")
    assert result.exit_code == 1
    assert "64 run_error" in result.output
    assert 'File "toy.py", line 1' in result.stderr


def test_verbose_shows_each_failure_with_its_task_and_config(machine, toy):
    machine.status = lambda _, config, __: "ok" if config["rows"] > 4 else "build_error"
    arguments = ("tune", MATMUL, "--plugin", toy, "--trials", 20, "--tuner", "random", "--retune")
    loud, quiet = command(*arguments, "-v", "-o", "loud.jsonl"), command(*arguments)
    failed = [one for one in lines_of("loud.jsonl", "trial") if one["status"] != "ok"]
    assert loud.stderr.count("Traceback") == len(failed) > 0
    assert f"rows={failed[0]['config']['rows']}" in loud.stderr
    assert "Traceback" not in quiet.output
    assert "build_error" in quiet.output


def test_the_truly_best_config_wins_despite_drift_and_one_lucky_trial(tune, machine):
    machine.slowness = lambda: 1 + 0.4 * math.sin(machine.now)
    configs = []

    def luck(config):
        configs.append(config)
        return 0.3 if len(configs) == 20 else 1.0

    machine.luck = luck
    summary = tune(MATMUL, trials=120)
    best_s = min(true_time_s(TASK, config) for config in configs)
    assert true_time_s(TASK, configs[19]) > 1.1 * best_s
    assert true_time_s(TASK, summary.tasks[0].config) < 1.01 * best_s
    assert summary.tasks[0].best_s > 0.55 * best_s


def test_finalists_that_fail_their_second_timing_give_way_to_others(tune, machine):
    doomed = []

    def status(task, config, again):
        if again and len(doomed) < 3:
            doomed.append(config)
        return "wrong_answer" if config in doomed else "ok"

    machine.status = status
    summary = tune(MATMUL, trials=12)
    assert len(summary.other_errors) == 3
    assert summary.tasks[0].config not in (None, *doomed)


def test_a_task_near_the_peak_ends_early_unless_trials_are_counted(tune, machine):
    machine.peak_flops = 7.5e9
    summary = tune(MATMUL, time_budget=60)
    (task,) = summary.tasks
    assert task.ending == "converged" and 0.75 < task.peak_share < 1 and summary.elapsed_s < 20
    assert tune(MATMUL, time_budget=60).tasks[0].source == "library"
    assert tune(MATMUL, trials=200, library=False).counts.total == 200
    machine.peak_flops *= 3
    assert tune(MATMUL, time_budget=10, library=False).reason == "time"


def test_the_winner_inside_the_model_is_the_one_that_is_kept(tune, model, machine):
    chosen = {}

    def time_model(finalists):
        chosen.update({task.name: configs[-1] for task, configs in finalists.items()})
        assert any(len(configs) > 1 for configs in finalists.values())
        return ModelTiming(default_times_s=(2.0,), tuned_times_s=(1.0,), winners=chosen)

    machine.model = time_model
    assert {task.name: task.config for task in tune(model, trials=90).tasks} == chosen
    machine.model = lambda finalists: ModelTiming(default_times_s=(2.0,), tuned_times_s=(1.0,))
    from_library = tune(model, trials=90)
    assert {task.name: task.config for task in from_library.tasks} == chosen
    assert not from_library.trials and from_library.model.speedup == 2


def test_a_crash_in_the_whole_model_stage_loses_nothing(tune, model, machine, caplog):
    machine.model = lambda _: Failure("call", "the worker died")
    summary = tune(model, trials=9)
    assert summary.status == "complete"
    assert [fault.error.message for fault in summary.other_errors] == ["the worker died"]
    assert "the worker died" in caplog.text


def test_without_measuring_trials_are_spread_evenly_and_the_library_stays_empty(tune, model):
    summary = tune(model, trials=30, measure=False, tuner="xgb", library="configs")
    assert summary.counts.unmeasured == 30
    assert min(Counter(trial.task for trial in summary.trials).values()) >= 7
    assert summary.model is None
    assert not Path("configs").exists()


def test_the_weights_are_not_held_while_tuning(tune, model):
    tune(model, trials=1)  # So that no import is counted below.
    large, held = layers_model("large.onnx", (2048, 2048)), []
    gc.disable()
    tracemalloc.start()
    try:
        tune(large, trials=1, on_record=lambda _: held.append(tracemalloc.get_traced_memory()[0]))
    finally:
        tracemalloc.stop()
        gc.enable()
    assert max(held) < 2048 * 2048 * 4 / 2


def at_trial(number, action):
    return lambda record: isinstance(record, Trial) and record.number == number and action()


@pytest.mark.parametrize("cause", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_closes_the_log_and_restores_the_handlers(tune, cause):
    handler = signal.getsignal(cause)
    with pytest.raises(KeyboardInterrupt, match=r"tunecli resume run\.jsonl"):
        send = at_trial(7, lambda: signal.raise_signal(cause))
        tune(MATMUL, output="run.jsonl", trials=50, on_record=send)
    summary = tunecli.report("run.jsonl")
    assert (summary.status, summary.reason, summary.counts.ok) == ("interrupted", cause.name, 7)
    assert signal.getsignal(cause) is handler


def test_losing_the_last_worker_leaves_a_log_that_resumes(tune):
    def fail():
        raise DeviceError("no worker is left")

    with pytest.raises(DeviceError, match=r"no worker is left.*tunecli resume run\.jsonl"):
        tune(MATMUL, output="run.jsonl", trials=20, on_record=at_trial(6, fail))
    assert tunecli.resume("run.jsonl").counts.total == 20


def test_a_vanished_folder_ends_in_a_copy_that_resumes(tune, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    Path("out").mkdir()
    with pytest.raises(LogError, match="vanished") as caught:
        remove = at_trial(6, lambda: shutil.rmtree("out"))
        tune(MATMUL, output="out/run.jsonl", trials=20, on_record=remove)
    copy = shlex.split(str(caught.value).partition("run: ")[2])[-1]
    assert tunecli.report(copy).counts.total == 7
    assert tunecli.resume(copy).counts.total == 20


def test_a_log_is_never_replaced_unasked_and_an_input_never_at_all(tune, model):
    tune(MATMUL, output="run.jsonl", trials=2)
    with pytest.raises(LogError, match=r"tunecli resume run\.jsonl"):
        tune(MATMUL, output="run.jsonl", trials=3)
    assert tune(MATMUL, output="run.jsonl", trials=3, overwrite=True).counts.total == 3
    with pytest.raises(UsageError, match="also read"):
        tune(model, output=model, overwrite=True)
    with pytest.raises(LogError, match="does not exist"):
        tune(MATMUL, output="nowhere/run.jsonl")
    assert len({tune(model, trials=1).log for _ in range(3)}) == 3


def test_the_recorded_command_repeats_the_run(tune, model):
    first = tune(model, trials=12, seed=5, early_stopping=9, tasks=[1], library=False, threads=1)
    result = command(*shlex.split(first.run.command)[1:], "-o", "again.jsonl")
    assert result.exit_code == 0
    assert tried("again.jsonl") == tried(first.log)
    assert tunecli.report("again.jsonl").run.command == first.run.command


@pytest.mark.parametrize("tuner", ["random", "grid"])
def test_a_seed_fixes_every_trial_of_a_model_whatever_the_timings(tune, machine, model, tuner):
    machine.noise = 0.3
    runs = [tune(model, trials=60, tuner=tuner, seed=3, library=False) for _ in range(3)]
    first, *others = ([(trial.task, trial.config) for trial in run.trials] for run in runs)
    assert len(first) == 60
    assert others == [first, first]


def test_a_time_budget_that_ends_before_the_first_trial_says_so(tune, caplog):
    assert tune(MATMUL, time_budget=0.1).counts.total == 0
    assert "before the first trial" in caplog.text
