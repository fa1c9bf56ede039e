"""A recording becomes one log, on a machine whose times are made up."""

import json
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import tunecli
from tests.made_up_logs import tunecli as command
from tests.simulation import SimulatedMachine, lines_of
from tunecli.records.types import ModelTiming, Peer


@pytest.fixture
def machine(monkeypatch):
    machine = SimulatedMachine(monkeypatch)
    machine.peer = Peer(version="1", times_s=(3.0,), tuned_times_s=(1.0,))
    monkeypatch.setattr("tests.simulation.true_time_s", lambda task, config: 1e-5)
    return machine


@pytest.fixture
def tune(machine, record):
    record(large=6.0, small=2.0, words=2.0)
    settings = {"tuner": "random", "library": False}
    return lambda output="run.jsonl", **more: tunecli.tune(
        "calls", output=output, **settings, **more
    )


def trials(summary):
    return {model.name: model.summary and model.summary.counts.total for model in summary.models}


def test_the_budget_is_shared_by_time_and_a_refused_model_costs_only_itself(tune):
    summary = tune(trials=60)
    counts = trials(summary)
    assert counts["large"] > 2 * counts["small"] > 0 and counts["words"] is None
    assert [trial.number for trial in summary.trials] == [*range(1, summary.counts.total + 1)]
    assert summary.program_speedup == pytest.approx(10 / (8 / 3 + 2), rel=1e-3)
    assert summary.members[0].run.options.threads == 1
    shown = command("report", "run.jsonl", "--html", "run.html", "--csv", "run.csv").stdout
    assert "stays on ONNX Runtime" in shown and "large" in Path("run.html").read_text()
    assert len(Path("run.csv").read_text().splitlines()) == 1 + summary.counts.total
    document = json.loads(command("report", "run.jsonl", "--json").stdout)
    assert [model["stays_on_onnxruntime"] for model in document["models"]].count(True) == 1
    described = command("describe", "run.jsonl").stdout
    assert "Model large" in described and described.count("tunecli tune") == 1


def test_a_time_budget_holds_for_all_models_together(tune, machine):
    started = machine.now
    # With wider vectors these small tasks run out of configs first.
    summary = tune(time_budget=60, target="llvm -mcpu=haswell")
    assert all(member.counts.total for member in summary.members)
    assert 40 < machine.now - started < 64


def test_a_log_that_is_cut_anywhere_resumes_to_the_same_budget(tune):
    total = tune(trials=30).counts.total
    whole = Path("run.jsonl").read_bytes()
    for end in (whole.index(b"\n") + 1, len(whole) // 2, len(whole) - 900):
        Path("cut.jsonl").write_bytes(whole[:end])
        summary = tunecli.resume("cut.jsonl")
        assert summary.status == "complete" and summary.counts.total == total
    before = trials(tunecli.report("run.jsonl"))
    assert command("resume", "run.jsonl", "--trials", 20).exit_code == 0
    after = trials(tunecli.report("run.jsonl"))
    assert after["large"] > before["large"] and after["large"] + after["small"] == 50


def test_ctrl_c_ends_the_whole_program_and_not_one_model(tune):
    def interrupt(record):
        if getattr(record, "number", None) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt, match="tunecli resume run.jsonl"):  # noqa: RUF043
        tune(trials=30, on_record=interrupt)
    assert lines_of("run.jsonl", "end")[-1]["status"] == "interrupted"
    assert trials(tunecli.report("run.jsonl"))["small"] is None


def test_the_gate_fails_on_any_one_model(tune, machine):
    tune("main.jsonl", trials=12)
    gate = "--baseline", "main.jsonl", "--max-regression", 10
    assert command("report", "main.jsonl", *gate).exit_code == 0
    machine.model = lambda finalists: ModelTiming(
        default_times_s=(2.0,), tuned_times_s=(1.5 if len(finalists) <= 2 else 1.0,)
    )
    tune(trials=12)
    result = command("report", "run.jsonl", *gate)
    assert result.exit_code == 1 and "the model small regressed" in result.stdout

    lines = Path("run.jsonl").read_text().splitlines(keepends=True)
    kept = [line for line in lines if '"member":0}' not in line or '{"type":"run"' in line]
    Path("part.jsonl").write_text("".join(kept))
    result = command("report", "part.jsonl", *gate)
    assert result.exit_code == 1 and "the model large is not checked" in result.stderr


def test_a_report_never_replaces_a_model(tune):
    tune(trials=0)
    before = Path("small.onnx").read_bytes()
    assert command("report", "run.jsonl", "--html", "small.onnx").exit_code == 2
    assert Path("small.onnx").read_bytes() == before


def test_a_recording_is_not_compiled(record):
    record(small=1.0)
    assert "tunecli exec" in command("compile", "calls", "-o", "calls.tcm").stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["calls", "--dim", "rows=4"], "--dim is for one model"),
        (["calls", "--tasks", "list"], "--tasks is for one model"),
        (["calls", "--precision", "int8"], "give --max-error too"),
        (["calls", "-o", "small.onnx", "--overwrite"], "also read by this command"),
        (["small.onnx", "--samples", "calls"], "a whole program's recording"),
    ],
)
def test_what_does_not_suit_a_recording_is_refused(record, arguments, message):
    record(small=1.0)
    result = command("tune", *arguments)
    assert result.exit_code == 2 and message in result.stderr


def test_a_model_in_memory_is_tuned_resumed_and_compiled(machine):
    model, settings = onnx.load("small.onnx"), {"threads": 1, "library": False}
    with pytest.raises(tunecli.TunecliError, match="--trials"):
        tunecli.tune(model, output="run.jsonl", trials=-1)
    assert not list(Path().glob("run*"))
    tunecli.tune(model, output="run.jsonl", dims={"rows": 4}, trials=2, tuner="random", **settings)
    assert tunecli.resume("run.jsonl", trials=1).counts.total == 3
    compiled = tunecli.compile(model.SerializeToString(), records="run.jsonl", **settings)
    assert compiled.get_inputs()[0].shape == [4, 32] and compiled.tasks[0].source == "tuned"


SERVED = """
import multiprocessing, sys
def engine(name):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(name + ".onnx", options)
    assert isinstance(session, ort.capi.onnxruntime_inference_collection.InferenceSession)
    session.run(None, {"x0": np.array(["1"])} if name == "words" else X)
    return hasattr(session, "model")
if __name__ == "__main__":
    print([engine(name) for name in ("small", "large", "large", "words")], input())
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.apply(engine, ["small"]))
    sys.exit(7)
"""


def test_exec_serves_every_process_but_leaves_slower_and_refused_models(
    machine, record, program, monkeypatch
):
    def timed(finalists):
        ours_s = 4.0 if len(finalists) > 2 else 1.0
        machine.peer = Peer(version="1", times_s=(2.0,), tuned_times_s=(ours_s,))
        return ModelTiming(default_times_s=(1.0,), tuned_times_s=(1.0,))

    machine.model = timed
    record(large=6.0, small=2.0, words=1.0)
    tunecli.tune("calls", output="run.jsonl", trials=4, tuner="random")
    words = [sys.executable, "-m", "tunecli", "exec", "--records", "run.jsonl", "--"]
    result = subprocess.run([*words, *program(SERVED)], input="in", capture_output=True, text=True)
    assert result.stdout == "[True, False, False, False] in\nTrue\nTrue\n", result.stderr
    slower, refused = result.stderr.splitlines()
    assert "large.onnx stays on ONNX Runtime: the log measured tunecli at 0.50" in slower
    assert "words.onnx stays on ONNX Runtime" in refused and result.returncode == 7
