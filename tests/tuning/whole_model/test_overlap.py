"""Only a checked, timed run of the whole model turns programmatic dependent launch on."""

import json
from dataclasses import replace

import numpy as np
import pytest

import tunecli
from tests.cuda_double import Card
from tests.cuda_harness import doubled_driver, doubled_everywhere, real_gpu
from tests.graph.lowering.running import model
from tunecli.targets.cuda.devices import detect_target
from tunecli.tuning.whole_model.compare import time_finalists
from tunecli.tuning.whole_model.overlap import try_overlap
from tunecli.workloads.resolve import load_program

HOPPER_CARD = Card(capability=90)
WEIGHT = np.arange(32, dtype=np.float32).reshape(8, 4) / 8
MODEL = model(
    f"float[2, 8] x, float[8, 4] weight = {{{', '.join(map(str, WEIGHT.ravel()))}}}",
    "y = MatMul(x, weight)",
)
X = np.ones((2, 8), np.float32)


def tuned(folder):
    """The log's trial of overlapping, and the model that the log gives."""
    path, log = folder / "model.onnx", folder / "run.jsonl"
    path.write_bytes(MODEL.SerializeToString())
    summary = tunecli.tune(path, target="cuda", trials=1, output=log, library=False)
    assert summary.model.tuned_s
    lines = map(json.loads, log.read_text().splitlines())
    (timing,) = (line for line in lines if line["type"] == "model")
    return timing.get("overlap"), tunecli.compile(path, target="cuda", records=log, library=False)


def test_a_run_chooses_it_for_its_own_model_on_its_own_gpu(tmp_path, monkeypatch):
    with doubled_everywhere(tmp_path, monkeypatch, HOPPER_CARD) as driver:
        overlap, compiled = tuned(tmp_path)
        assert overlap["chosen"]
        compiled.save(tmp_path / "model.tcm")
        with tunecli.load(tmp_path / "model.tcm") as loaded:
            np.testing.assert_allclose(loaded.run(None, {"x": X})[0], X @ WEIGHT)
        assert driver.overlapped == 1
        other = tunecli.compile("matmul:m=3,k=8,n=4", target="cuda", records=tmp_path / "run.jsonl")
        assert not other.target.overlaps_launches
    with doubled_driver(tmp_path, [replace(HOPPER_CARD, name="Another GPU")]) as driver:
        with tunecli.load(tmp_path / "model.tcm") as loaded:
            np.testing.assert_allclose(loaded.run(None, {"x": X})[0], X @ WEIGHT)
        assert not driver.overlapped


@pytest.mark.parametrize(
    ("card", "error"),
    [
        (replace(HOPPER_CARD, races=True), "the outputs differed"),
        (replace(HOPPER_CARD, overlapped_share=1.5), None),
    ],
    ids=["wrong", "slower"],
)
def test_it_stays_off_unless_it_is_right_and_faster(tmp_path, card, error):
    with doubled_driver(tmp_path, [card]):
        target = detect_target()
        verdict = time_finalists(
            load_program("matmul:m=2,k=8,n=4", None, {}, target), target, {}, 0
        )
        overlap = try_overlap(verdict.variants, verdict.chosen, 0)
    assert (overlap.chosen, overlap.error) == (False, error)


@pytest.mark.gpu
def test_the_whole_model_is_timed_on_a_gpu(tmp_path):
    target = real_gpu()
    overlap, compiled = tuned(tmp_path)
    assert not (target.may_overlap_launches and overlap and overlap.get("error"))
    np.testing.assert_allclose(compiled.run(None, {"x": X})[0], X @ WEIGHT)
