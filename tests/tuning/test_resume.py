import gzip
import json
import random
from pathlib import Path

import numpy as np
import pytest

import tunecli
from tests.simulation import MATMUL, layers_model, lines_of, tried
from tunecli.errors import LogError, UsageError
from tunecli.records.writer import LogWriter
from tunecli.search.cost_model import CostModel

LOG = Path("run.jsonl")


def keep_lines(count):
    LOG.write_text("".join(LOG.read_text().splitlines(keepends=True)[:count]))


def test_a_log_cut_at_any_byte_resumes_to_the_same_end(tune, model):
    tune(model, output=LOG, trials=24, tuner="ga")
    whole = LOG.read_bytes()
    ends = [at for at, byte in enumerate(whole) if byte == ord("\n")]
    cuts = [*random.Random(0).sample(range(ends[0], len(whole)), 12), ends[0], *ends[-3:]]
    for cut in cuts:
        LOG.write_bytes(whole[:cut])
        summary = tunecli.resume(LOG)
        assert LOG.read_bytes().startswith(whole[: max(end for end in ends if end <= cut)])
        assert (summary.status, len(set(tried(LOG))), summary.counts.total) == ("complete", 24, 24)
        assert summary.model.speedup == 2.0


def test_a_random_search_goes_on_with_the_configs_that_it_would_have_tried(tune):
    whole = tried(tune(MATMUL, output=LOG, trials=20, seed=3).log)
    keep_lines(8)
    tunecli.resume(LOG)
    assert tried(LOG) == whole


def test_the_cost_model_is_trained_before_it_proposes(tune, monkeypatch):
    tune(MATMUL, output=LOG, trials=30, tuner="xgb")
    fitted = []
    monkeypatch.setattr(CostModel, "_fit", lambda model: fitted.append(len(model._samples)))
    summary = tunecli.resume(LOG, trials=1)
    assert fitted == [30]
    assert summary.trials[30].predicted_s


def test_a_bare_resume_of_a_finished_run_changes_nothing(tune):
    tune(MATMUL, output=LOG, trials=6)
    before = LOG.read_bytes()
    assert tunecli.resume(LOG).counts.total == 6
    assert LOG.read_bytes() == before


def test_a_bare_resume_spends_what_is_left_of_the_time(tune, machine):
    tune(MATMUL, output=LOG, time_budget=20)
    keep_lines(150)
    began, left_s = machine.now, 20 - lines_of(LOG, "trial")[-1]["elapsed_s"]
    summary = tunecli.resume(LOG)
    assert machine.now - began == pytest.approx(left_s, abs=1)
    assert summary.elapsed_s == pytest.approx(20, abs=1)


def test_a_budget_of_its_own_is_added_and_survives_a_kill(tune, machine):
    first = tune(MATMUL, output=LOG, time_budget=3).counts.total
    lines = len(LOG.read_text().splitlines())
    assert tunecli.resume(LOG, trials=100, run_timeout=7).counts.total == first + 100
    keep_lines(lines + 30)
    assert tunecli.resume(LOG).counts.total == first + 100
    assert machine.options.run_timeout_s == 7
    began = machine.now
    assert tunecli.resume(LOG, time_budget="10s").counts.total > first + 150
    assert machine.now - began == pytest.approx(10, abs=1)


def test_it_works_from_another_folder_and_without_the_model(tune, model, monkeypatch, caplog):
    log = Path(tune(model.name, output=LOG, trials=6).log).absolute()
    monkeypatch.chdir("/")
    assert tunecli.resume(log, trials=2).model.speedup == 2.0
    model.unlink()
    assert tunecli.resume(log, trials=2).counts.total == 10
    assert "the whole model is not timed" in caplog.text


def test_the_last_of_concatenated_runs_goes_on(tune):
    logs = [tune(MATMUL, trials=trials, library=False).log for trials in (3, 5)]
    LOG.write_bytes(b"".join(Path(log).read_bytes() for log in logs).replace(b"\n", b"\r\n"))
    assert tunecli.resume(LOG, trials=2).counts.total == 7


def test_configs_of_a_changed_template_count_as_trials_and_teach_nothing(tune, toy):
    tune(MATMUL, output=LOG, trials=6, tuner="xgb")
    toy.write_text(toy.read_text().replace("pass", "version = 2"))
    summary = tunecli.resume(LOG, trials=6)
    assert summary.counts.total == 12
    assert summary.tasks[0].config["version"] == 2


def refused(match):
    before = LOG.read_bytes()
    with pytest.raises(LogError, match=match):
        tunecli.resume(LOG, trials=1)
    assert LOG.read_bytes() == before


def test_a_changed_model_is_refused(tune, model):
    tune(model, output=LOG, trials=3)
    layers_model(model, seed=1)
    refused("has changed")


def test_another_chip_is_refused(tune, machine):
    tune(MATMUL, output=LOG, trials=3)
    machine.machine = {"cpu": {"model": "Example 2", "name": "example"}}
    refused("another chip, Example 1")


def test_other_instruction_sets_are_refused(tune):
    tune(MATMUL, output=LOG, trials=3)
    first, *rest = LOG.read_text().splitlines()
    header = json.loads(first)
    header["hardware"]["features"].append("future")
    LOG.write_text("\n".join([json.dumps(header), *rest]))
    refused("another chip")


def test_a_log_that_is_being_written_is_refused(tune):
    tune(MATMUL, output=LOG, trials=3)
    writer = LogWriter(LOG, create=False)
    refused("still being written")
    with pytest.raises(LogError, match="still being written"):
        tune(MATMUL, output=LOG, overwrite=True)
    writer.close()
    assert tunecli.report(LOG).counts.total == 3


@pytest.mark.parametrize("pack", [gzip.compress, lambda data: data.decode().encode("utf-16")])
def test_a_log_that_cannot_be_appended_to_is_refused(tune, pack):
    tune(MATMUL, output=LOG, trials=3)
    LOG.write_bytes(pack(LOG.read_bytes()))
    refused("unpack or convert")


def test_another_kind_of_file_is_left_alone():
    LOG.write_text("my notes, without a line end")
    refused("not a tuning log")


def test_more_budget_for_a_run_that_the_library_served_says_why_it_is_not_spent(tune, caplog):
    tune(MATMUL, trials=6)
    tune(MATMUL, output=LOG, trials=6)
    assert tunecli.resume(LOG, trials=3).counts.total == 0
    assert "--retune" in caplog.text


def test_numpy_integers_a_lone_task_and_no_records_are_taken(tune, model):
    four = np.int64(4)
    first = tune(model, output=LOG, trials=four, seed=four, tasks=np.int32(0), records=None)
    assert (first.counts.total, len(first.tasks)) == (4, 1)
    assert tunecli.resume(LOG, trials=four).counts.total == 8


@pytest.mark.parametrize("option", [{"threads": "2"}, {"seed": None}, {"retune": 1}])
def test_an_option_that_the_log_could_not_give_back_is_refused(tune, option):
    with pytest.raises(UsageError, match=next(iter(option))):
        tune(MATMUL, output=LOG, trials=1, **option)
    assert not LOG.exists()
