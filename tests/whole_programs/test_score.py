import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

import tunecli
from tests.made_up_logs import tunecli as command
from tests.simulation import lines_of
from tests.tuning.precision.made_up_times import simulate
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
