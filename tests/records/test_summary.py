import json
import pickle

import pytest

from tests.made_up_logs import config, failed, header, timed, whole_run, write_log
from tunecli.errors import UsageError
from tunecli.records.summary import TrialCounts, summarize, summarize_runs
from tunecli.records.types import End, Failure, Fault, Options, Resume, Reused, Trial


@pytest.fixture
def summary_of(tmp_path):
    return lambda records: summarize(write_log(tmp_path / "run.jsonl", records))


def test_the_json_holds_the_second_timing_and_the_totals(summary_of):
    document = summary_of(whole_run()).to_json()
    assert json.loads(json.dumps(document, allow_nan=False)) == document
    conv, dense = document["tasks"]
    expected = {
        "name": "conv", "weight": 4, "flops": 2_000_000, "trials": 3, "failed": 1,
        "source": "tuned", "default_s": 2e-3, "best_s": 1e-3, "config": config(4),
        "speedup": 2.0, "gflops": 2.0,
    }  # fmt: skip
    assert {key: conv[key] for key in expected} == expected
    assert (dense["best_s"], dense["default_s"], dense["failed"]) == (5e-4, 5e-4, 2)
    assert (document["status"], document["elapsed_s"]) == ("complete", 15.0)
    assert document["target"] == "llvm -mcpu=haswell -num-cores=2"
    assert document["trials"] == {"total": 6, "ok": 3, "failed": 3, "unmeasured": 0}
    assert document["failures"] == {"build_error": 2, "run_timeout": 1}
    assert document["estimated_s"] == pytest.approx(4.5e-3)
    assert document["estimated_default_s"] == pytest.approx(8.5e-3)
    assert document["model"]["speedup"] == 2.0
    assert document["profile_s"] == {
        "import": 1.0, "search": 0.75, "build": 1.5, "run": 3.5, "model": 1.0
    }  # fmt: skip


def test_every_trial_and_every_error_is_kept(summary_of):
    trials = [failed(n, "conv") if n % 3 else timed(n, "conv", 1 / n) for n in range(1, 700)]
    fault = Fault(task="conv", error=Failure("features", "division by zero"))
    summary = summary_of([header(), *trials, fault])
    assert list(summary.trials) == trials
    assert (summary.trials[300], summary.trials[-1]) == (trials[300], trials[-1])
    assert summary.trials[250:260] == trials[250:260]
    assert summary.errors == [trial for trial in trials if trial.error]
    assert summary.other_errors == (fault,)
    assert pickle.loads(pickle.dumps(summary)) == summary
    with pytest.raises(IndexError):
        summary.trials[699]


def test_a_run_is_complete_only_while_its_last_line_says_so(summary_of):
    resumed = [*whole_run(), Resume(options=Options(workload="net.onnx"), import_s=2.0)]
    assert summary_of(whole_run()[:-1]).status == "interrupted"
    assert summary_of(resumed).status == "interrupted"
    summary = summary_of([*resumed, timed(9, "conv", 1.0), End(status="complete")])
    assert (summary.status, summary.elapsed_s, summary.profile_s["import"]) == ("complete", 18, 3)
    assert summary.model is None, "the model was timed before the last trial"


def test_figures_that_do_not_exist_are_null(summary_of):
    unmeasured = Trial(number=1, task="conv", config=config(1), status="unmeasured")
    summary = summary_of([header(), unmeasured, failed(2, "dense")])
    assert summary.counts == TrialCounts(total=2, ok=0, failed=1, unmeasured=1)
    assert summary.estimated_s is None
    assert [(task.best_s, task.gflops, task.all_failed) for task in summary.tasks] == [
        (None, None, False),
        (None, None, True),
    ]


def test_the_estimate_says_how_many_tasks_it_covers(summary_of):
    document = summary_of([header(), Reused(task="conv", config=config(1), best_s=0.5)]).to_json()
    assert [task["source"] for task in document["tasks"]] == ["library", "default"]
    assert (document["estimated_s"], document["estimated_tasks"]) == (2.0, 1)
    assert document["estimated_default_s"] is None


def test_trials_with_only_the_documented_fields_are_numbered(tmp_path):
    path = write_log(tmp_path / "run.jsonl", [header()])
    with path.open("a") as log:
        log.write('{"type":"trial","task":"new","config":{},"status":"ok","times_s":[3,1,2]}\n' * 2)
    summary = summarize(path)
    assert [trial.number for trial in summary.trials] == [1, 2]
    assert (summary.tasks[-1].name, summary.tasks[-1].best_s) == ("new", 2)


def test_a_run_of_a_concatenated_log_can_be_chosen(tmp_path, caplog):
    path = write_log(tmp_path / "runs.jsonl", whole_run() + whole_run(scale=2))
    assert [one.tasks[0].best_s for one in summarize_runs(path)] == [1e-3, 2e-3]
    assert summarize(path, 0).tasks[0].best_s == 1e-3
    assert not caplog.text
    assert summarize(path).tasks[0].best_s == 2e-3
    assert "holds 2 runs" in caplog.text
    with pytest.raises(UsageError, match="from 0 to 1"):
        summarize(path, 2)
