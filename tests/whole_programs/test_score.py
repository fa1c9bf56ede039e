import shlex
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import tunecli
from tests.made_up_logs import tunecli as command
from tests.models import FLOAT, node
from tests.simulation import layers_model, lines_of
from tests.tuning.precision.made_up_times import simulate
from tunecli.errors import UsageError
from tunecli.programs.score import _score
from tunecli.programs.score_walk import walk
from tunecli.records.types import Options

SCORE = """
options = ort.SessionOptions()
options.intra_op_num_threads = 1
session = ort.InferenceSession("small.onnx", options)
session.run(None, X)
formats = {task.name for task in session.model.tasks} if hasattr(session, "model") else ()
print("accuracy:", 0.9 - 0.2 * any("int8" in name for name in formats))
"""


def test_the_fastest_choice_that_keeps_the_score_wins_and_only_then_serves(
    record, program, monkeypatch
):
    def precisions(log):
        options = tunecli.SessionOptions()
        options.intra_op_num_threads = 1
        kernels = tunecli.InferenceSession("small.onnx", options, records=[log]).model.artifact
        return {kernel.precision for kernel in kernels.plan.kernels} - {"float32"}

    simulate(monkeypatch)
    record(small=1.0, words=0.1)
    score = {"score": shlex.join(program(SCORE)), "max_score_drop": 0.1}
    summary = tunecli.tune("calls", output="run.jsonl", precision="int8,int16", trials=0, **score)
    assert [line["score"] for line in lines_of("run.jsonl", "score")] == [0.9, 0.7, 0.9]
    assert summary.score.chosen == 0.9 and summary.members[0].precision.layers == {"int16": 1}
    assert precisions("run.jsonl") == {"int16"}
    sample = np.load(next(Path("calls").glob("small*/*.npz")))["x0"]
    log = Path("run.jsonl").read_text()
    assert str(sample[0, 0]) not in log
    Path("cut.jsonl").write_text(log[: log.index('{"type":"precision"')])
    assert precisions("cut.jsonl") == set()
    Path("app.py").unlink()
    assert tunecli.resume("cut.jsonl").members[0].precision.layers == {"int16": 1}


def test_a_score_at_sizes_that_would_not_be_lowered_judges_nothing(record, program):
    layers_model("small.onnx", (32, 8), rows="length")
    record(small=1.0)
    score = shlex.join(program(SCORE.replace("None, X", "None, {'x0': X['x0'][:2]}")))
    with pytest.raises(UsageError, match="at its samples' sizes"):
        tunecli.tune("calls", output="run.jsonl", score=score, max_score_drop=0.1)


def test_a_sensitive_model_does_not_hold_back_the_others():
    tried = []

    def keeps(choices):
        tried.append(choices)
        return (choices[0] or 0) <= 11

    *_, best = walk([[10, 11, 12, 13, 14, 15], [], [20, 21, 22]], keeps)
    assert best == (11, None, 22) and len(tried) <= 6
    assert list(walk([[1, 2]], lambda choices: False)) == []


@pytest.mark.parametrize(
    ("printed", "score"),
    [(b"warming up 3\n0.5\n\n", 0.5), (b"BLEU = -1e-2\r\n", -0.01), (b"\xef\xbb\xbf93.5%", 93.5)],
)
def test_the_score_is_the_number_that_ends_the_output(printed, score):
    Path("printed").write_bytes(printed)
    assert _score(Options(workload="", score="cat printed"), None, np.inf) == score


@pytest.mark.parametrize(
    ("score", "message"),
    [
        ("echo nan", "'nan' last, which is no number"),
        ("echo 18/20", "which is no number"),
        ("echo 0,93", "which is no number"),
        ("true", "printed nothing"),
        ("echo oops >&2; exit 3", "exited with code 3 (oops)"),
        (f"{sys.executable} -c 'print(1)'", "called no model"),
    ],
)
def test_a_command_without_a_usable_score_is_refused_before_the_log(record, score, message):
    record(small=1.0)
    result = command("tune", "calls", "-o", "run.jsonl", "--score", score, "--max-score-drop", 0)
    assert result.exit_code == 2 and message in result.stderr and not Path("run.jsonl").exists()


@pytest.mark.parametrize("output", ["app.py", "questions.jsonl"])
def test_the_log_replaces_nothing_that_the_score_reads(record, program, output):
    record(small=1.0)
    score = "--score", shlex.join(program(SCORE)), "--max-score-drop", 0
    Path("questions.jsonl").write_text('{"type": "run", "text": "How far?"}\n')
    before = Path(output).read_text()
    result = command("tune", "calls", "-o", output, "--overwrite", *score)
    assert result.exit_code == 2 and "is no log" in result.stderr
    assert Path(output).read_text() == before


def test_what_a_failed_score_printed_stays_out_of_the_log(record, program, monkeypatch):
    simulate(monkeypatch)
    record(small=1.0)
    score = {"score": shlex.join(program(SCORE)), "max_score_drop": 0.1}

    def interrupt(record):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tunecli.tune("calls", output="run.jsonl", on_record=interrupt, **score)
    program("raise SystemExit('a private sentence')")
    assert "private sentence" in command("resume", "run.jsonl").stderr
    assert "private sentence" not in Path("run.jsonl").read_text()


def test_a_call_that_feeds_a_default_runs_in_the_models_own_precision(record, monkeypatch):
    simulate(monkeypatch)
    model = onnx.load("small.onnx")
    model.graph.node[0].input[0] = "shifted"
    model.graph.node.insert(0, node("Add", ["x0", "shift"], ["shifted"]))
    model.graph.input.append(onnx.helper.make_tensor_value_info("shift", FLOAT, [32]))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(32, "f"), "shift"))
    onnx.save(model, "small.onnx")
    record(small=1.0)
    summary = tunecli.tune("calls", output="run.jsonl", precision="int8", max_error=0.2, trials=0)
    assert summary.precision.layers == {"int8": 1}
    x, shift = np.eye(5, 32, dtype="f"), np.linspace(-9, 9, 32, dtype="f")
    session = tunecli.InferenceSession("small.onnx", records="run.jsonl")
    wanted = (x + shift) @ onnx.numpy_helper.to_array(model.graph.initializer[0])
    assert np.allclose(session.run(None, {"x0": x, "shift": shift})[0], wanted, atol=1e-4)
