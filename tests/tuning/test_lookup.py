"""What a run takes from the library and from other logs, and what `compile` is given."""

import signal
from pathlib import Path

import onnx
import pytest

import tunecli
from tests.simulation import MATMUL, layers_model, toy_plugin, tried
from tunecli.configs.lookup import Knowledge
from tunecli.ops.matmul import Matmul
from tunecli.records.library import Library, default_folder
from tunecli.records.types import Trial
from tunecli.schedules.plugins import load_plugins
from tunecli.targets.parse import parse_target

TASK = Matmul(64, 64, 64)


def choice(logs=(), threads=None, task=TASK, target="llvm"):
    paths = [Path(log) for log in logs]
    known = Knowledge(parse_target(target, threads), paths, Library(default_folder()))
    return known.choices([task])[task]


@pytest.mark.parametrize(
    "budget", [{"trials": 40}, {"time_budget": 7}, {"trials": 900, "time_budget": 7}, {}]
)
def test_the_same_budget_again_tries_nothing(tune, model, budget):
    first, second = tune(model, **budget), tune(model, **budget)
    assert second.counts.total == 0
    assert {task.source for task in second.tasks} == {"library"}
    assert [task.config for task in second.tasks] == [task.config for task in first.tasks]
    assert second.estimated_s == pytest.approx(first.estimated_s, rel=1e-4)


def test_a_larger_model_reuses_the_tasks_that_it_shares(tune, model, tmp_path):
    tune(model, trials=30)
    summary = tune(layers_model(tmp_path / "more.onnx", (64, 256, 256, 32, 8)), trials=30)
    assert [task.source for task in summary.tasks] == ["library", "library", "tuned", "tuned"]
    assert summary.counts.total == 30


def test_compile_takes_its_shapes_from_the_runs_of_the_same_file(tune, tmp_path):
    def symbolic(name, seed):
        proto = onnx.load(layers_model(tmp_path / name, (8, 8), seed))
        for value in (*proto.graph.input, *proto.graph.output):
            value.type.tensor_type.shape.dim[0].dim_param = "rows"
        onnx.save(proto, tmp_path / name)
        return tmp_path / name

    def rows(path, logs, **shapes):
        return tunecli.compile(path, records=logs, library=False, **shapes).get_inputs()[0].shape[0]

    path, other = symbolic("one.onnx", 0), symbolic("other.onnx", 1)
    three = tune(path, trials=2, dims={"rows": 3}).log
    five = tune(path, trials=2, input_shapes={"x0": [5, 8]}).log
    seven = tune(other, trials=2, dims={"rows": 7}).log
    assert rows(path, [three, seven]) == 3
    assert rows(path, [five]) == 5
    assert rows(path, [five], dims={"rows": 2}) == 2
    for logs in ([three, five], [seven]):
        assert rows(path, logs) == "rows"


def test_a_smoke_run_seeds_a_long_one_and_does_not_suppress_it(tune):
    smoke, long = tune(MATMUL, trials=10), tune(MATMUL, trials=40, seed=1)
    assert long.counts.total == 40
    assert smoke.tasks[0].config != long.trials[0].config
    assert long.trials[1].config == smoke.tasks[0].config
    assert tune(MATMUL, trials=20).counts.total == 0
    assert tune(MATMUL, trials=3, retune=True).counts.total == 3
    assert tune(MATMUL, trials=40).tasks[0].config == long.tasks[0].config


def test_a_converged_task_is_skipped_unless_more_patience_is_asked_for(tune):
    tune(MATMUL, trials=500, early_stopping=8)
    assert tune(MATMUL, trials=900).counts.total == 0
    assert tune(MATMUL, trials=900, early_stopping=30).counts.total > 30


def test_an_interrupted_task_is_kept_and_not_skipped_as_finished(tune):
    def interrupt(record):
        if isinstance(record, Trial) and record.number == 15:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        tune(MATMUL, trials=16, on_record=interrupt)
    assert choice().source == "library"
    assert tune(MATMUL, trials=5).counts.total == 5


def test_a_new_shape_starts_from_its_nearest_neighbour(tune):
    tune("matmul:m=512,k=512,n=512", trials=30, seed=1)
    near = tune(MATMUL, trials=30, seed=2).tasks[0].config
    assert tune("matmul:m=60,k=64,n=64", trials=2).trials[1].config == near


def test_no_library_neither_reads_nor_writes(tune):
    tune(MATMUL, trials=5, library=False)
    assert not default_folder().exists()
    tune(MATMUL, trials=5)
    assert tune(MATMUL, trials=5, library=False).counts.total == 5


def test_a_library_that_cannot_be_written_still_serves(tune, monkeypatch, caplog):
    tune(MATMUL, trials=5)

    def refuse(*_, **__):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("tunecli.records.library.locked", refuse)
    assert tune(MATMUL, trials=5).counts.total == 0
    assert not caplog.text
    assert tune(MATMUL, trials=9).status == "complete"
    assert "tunecli library add" in caplog.text


def test_a_new_template_reopens_a_finished_task(tune, toy):
    tune(MATMUL, trials=5)
    toy.write_text(toy.read_text() + "@register\nclass Other(Toy):\n    name = 'other'\n")
    assert tune(MATMUL, trials=5).counts.total == 5


def test_records_warm_the_start_and_spare_their_losers(tune):
    first = tune(MATMUL, trials=40, library=False)
    second = tune(MATMUL, trials=20, library=False, records=first.log, tuner="xgb")
    assert second.trials[1].config == first.tasks[0].config
    assert len(set(tried(first.log)) & set(tried(second.log))) <= 5


def test_records_of_another_target_are_not_used(tune, caplog):
    first = tune(MATMUL, trials=20, threads=1, seed=1)
    second = tune(MATMUL, trials=4, threads=3, records=[first.log])
    assert second.counts.total == 4
    assert second.run.tasks[0].seeds == ()
    assert "is not used" in caplog.text


def test_records_go_ahead_of_the_library(tune):
    stored, logged = tune(MATMUL, trials=60), tune(MATMUL, trials=1, library=False)
    assert (choice().source, choice().config) == ("library", stored.tasks[0].config)
    assert (choice([logged.log]).source, choice([logged.log]).config) == (
        "tuned",
        logged.tasks[0].config,
    )
    assert choice([stored.log, logged.log]).config == stored.tasks[0].config


def test_a_skipped_entry_is_copied_into_the_log(tune):
    first, second = tune(MATMUL, trials=8), tune(MATMUL, trials=8)
    alone = Knowledge(parse_target(), [Path(second.log)], None)
    assert alone.choices([TASK])[TASK].config == first.tasks[0].config


def test_each_miss_has_its_reason(tune, machine, tmp_path):
    unmeasured = tune(MATMUL, trials=2, measure=False).log
    unstarted = tune(MATMUL, trials=0).log
    machine.status = lambda *_: "wrong_answer"
    failed = tune(MATMUL, trials=2).log
    assert choice().reason == "no record"
    assert "--no-measure" in choice([unmeasured]).reason
    assert "before its first trial" in choice([unstarted]).reason
    assert choice([failed]).reason == "every trial failed"

    machine.status = lambda *_: "ok"
    tune(MATMUL, trials=2, threads=3)
    assert choice(threads=5).reason == "tuned with --threads 3, not 5"
    assert "another target" in choice(threads=3, target="llvm -mtriple=aarch64-linux-gnu").reason
    load_plugins([toy_plugin(tmp_path, "version = 2")])
    assert "stale" in choice(threads=3).reason
    load_plugins([])
    assert "needs template toy; pass --plugin" in choice(threads=3).reason


def test_an_old_config_is_migrated(tune, tmp_path):
    old = tune(MATMUL, trials=4).tasks[0].config
    body = "version = 2\ndef migrate(self, config):\n    return {**config, 'unroll': 8}"
    load_plugins([toy_plugin(tmp_path, body)])
    assert choice().config == {**old, "version": 2, "unroll": 8}
