"""`--text` and `--max-kl`, on a small decoder whose errors are measured and whose times are not."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from scipy.special import log_softmax, softmax

import tunecli
from examples.generate import greedy_tokens
from tests.graph.import_harness import Sketch
from tests.test_decoding import DEPTH, KEY_HEADS, NAMES, VOCABULARY, decoder
from tests.tuning.precision.made_up_times import simulate
from tunecli.compiler import parallel_build
from tunecli.errors import TunecliError
from tunecli.tuning.precision.divergence import Distribution
from tunecli.workloads.samples.text import read_text

SETTINGS = {"threads": 1, "library": False}
MAX_KL = 0.004


def write_tokenizer(path, size=VOCABULARY):
    vocabulary = {f"w{token}": token for token in range(size)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"}
    cut = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    settings = {"model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}, "truncation": cut}
    path.write_text(json.dumps({"version": "1.0", "added_tokens": [], **settings}))


def words(count, seed=0):
    return np.random.default_rng(seed).integers(VOCABULARY, size=count)


def as_text(ids):
    return " ".join(f"w{token}" for token in ids)


def prompt(ids):
    steps = [ids[None], np.ones((1, len(ids)), np.int64), np.arange(len(ids))[None]]
    return dict(
        zip(NAMES, steps + [np.zeros((1, KEY_HEADS, 0, DEPTH), np.float32)] * 2, strict=False)
    )


def divergence(logits, reference):
    return (softmax(reference, -1) * (log_softmax(reference, -1) - log_softmax(logits, -1))).sum(-1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    (folder / "onnx").mkdir()
    (folder / "onnx/model.onnx").write_bytes(decoder(int4=False).SerializeToString())
    write_tokenizer(folder / "tokenizer.json")
    (folder / "corpus.txt").write_text(as_text(words(2100)))
    return folder


@pytest.fixture(scope="module")
def tuned(folder):
    with pytest.MonkeyPatch.context() as monkeypatch:
        simulate(monkeypatch)
        # A child that compiles would time out by the made-up clock.
        monkeypatch.setattr(parallel_build, "usable_cores", lambda: 1)
        return tunecli.tune(
            folder / "onnx/model.onnx",
            output=folder / "run.jsonl",
            text=folder / "corpus.txt",
            max_kl=MAX_KL,
            precision="int4,int6,cache8",
            trials=0,
            **SETTINGS,
        )


def compiled(folder, **options):
    return tunecli.compile(
        folder / "onnx/model.onnx", records=folder / "run.jsonl", **SETTINGS, **options
    )


def test_the_divergence_holds_on_other_text_and_is_reported(folder, tuned):
    model, judge = compiled(folder), onnxruntime.InferenceSession(folder / "onnx/model.onnx")
    feeds = [prompt(words(64, seed)) for seed in range(1, 13)]
    got, expected = ([one.run(["logits"], feed)[0] for feed in feeds] for one in (model, judge))
    kl, summary = divergence(got, expected).mean(), tuned.to_json()["precision"]
    assert MAX_KL / 4 < kl <= 1.15 * MAX_KL and summary["kl"] == pytest.approx(kl, rel=0.25)
    assert 0.8 < summary["top_token_agreement"] < 1 and 4 < summary["bits_per_weight"] < 32
    assert {"int6", "cache8"} <= summary["layers"].keys()
    tunecli.report(folder / "run.jsonl", html=folder / "run.html")
    assert "KL divergence against tokens a second" in (folder / "run.html").read_text()


def test_compile_makes_the_same_weights_without_the_text(folder, tuned):
    (folder / "corpus.txt").rename(folder / "gone.txt")
    dims = {"batch": 1, "new": 1, "past": 0}
    first, second = compiled(folder, dims=dims), compiled(folder, dims=dims)
    (folder / "gone.txt").rename(folder / "corpus.txt")
    assert np.array_equal(first.artifact.weights, second.artifact.weights)
    assert compiled(folder, dims=dims, max_kl=1).artifact.weights.size < first.artifact.weights.size
    with pytest.raises(TunecliError, match="--max-error picks from"):
        compiled(folder, max_error="5%")


@pytest.mark.parametrize("int4", [False, True])
def test_last_logits_are_the_last_of_all(tmp_path, int4):
    (path := tmp_path / "model.onnx").write_bytes(decoder(int4).SerializeToString())
    last, judge = (
        tunecli.compile(path, last_logits=True, **SETTINGS),
        onnxruntime.InferenceSession(path),
    )
    feed = {name: np.concatenate([array, array]) for name, array in prompt(words(9)).items()}
    feed["input_ids"][1] = words(9, seed=1)
    got, expected = (one.run(["logits"], feed)[0] for one in (last, judge))
    np.testing.assert_allclose(got, expected[:, -1:], atol=1e-3)
    assert next(greedy_tokens(last, [3, 4])) == next(greedy_tokens(judge, [3, 4]))
    (head,) = (step for step in last.profile(feed) if f"x{VOCABULARY}" in (step.task or ""))
    assert "~1x64x" in head.task


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("no decoder", "this model is none: it has no input 'input_ids'"),
        ("no tokenizer", "there is no tokenizer.json beside"),
        ("not a tokenizer", "it is no tokenizer.json"),
        ("larger", "a vocabulary of 120 tokens, and the model has one of 101"),
        ("smaller", "a vocabulary of 99 tokens"),
        ("short", "too short to keep some of it aside: it has 500 tokens"),
        ("repeated", "repeats itself"),
        ("utf-16", "is not UTF-8 text"),
        ("over the text", "corpus.txt"),
    ],
)
def test_bad_input_is_refused_before_any_tuning(folder, tmp_path, fault, message):
    (inner := tmp_path / "inner").mkdir()
    m = Sketch()
    other = m.model(m.Relu(m.input(2))).SerializeToString()
    own = (folder / "onnx/model.onnx").read_bytes()
    (inner / "model.onnx").write_bytes(other if fault == "no decoder" else own)
    if fault != "no tokenizer":
        write_tokenizer(inner / "tokenizer.json", {"larger": 120, "smaller": 99}.get(fault, 101))
    if fault == "not a tokenizer":
        (inner / "tokenizer.json").write_text('{"w0": 0}')
    ids = {"short": words(500), "repeated": [7] * 3000}.get(fault, words(3000))
    (text := inner / "corpus.txt").write_text(as_text(ids), fault if fault == "utf-16" else "utf-8")
    before, output = text.read_bytes(), text if fault == "over the text" else inner / "run.jsonl"
    with pytest.raises(TunecliError, match=message):
        tunecli.tune(inner / "model.onnx", text=text, max_kl=0.03, output=output, overwrite=True)
    assert text.read_bytes() == before and not (inner / "run.jsonl").exists()


def with_last_logits_only(graph):
    for node in graph.node:
        node.output[:] = ["every" if name == "logits" else name for name in node.output]
    graph.initializer.append(onnx.numpy_helper.from_array(np.array([-1]), "last"))
    graph.node.append(onnx.helper.make_node("Gather", ["every", "last"], ["logits"], axis=1))


def with_a_branch_for_tokens(graph):
    graph.input.append(onnx.helper.make_tensor_value_info("use_cache_branch", 9, [1]))


@pytest.mark.parametrize(
    ("change", "message"),
    [(with_last_logits_only, "every position"), (with_a_branch_for_tokens, "other layers")],
)
def test_a_decoder_whose_divergence_text_cannot_show_is_refused(
    folder, monkeypatch, change, message
):
    simulate(monkeypatch)
    change((proto := decoder(int4=False)).graph)
    onnx.save(proto, "model.onnx")
    text = {"text": folder / "corpus.txt", "tokenizer": folder}
    with pytest.raises(TunecliError, match=message):
        tunecli.tune("model.onnx", max_kl=0.03, output="run.jsonl", **text, **SETTINGS)
    assert not Path("run.jsonl").exists()


def test_contexts_and_timed_tokens_keep_to_the_range_of_the_past(folder):
    text = read_text(
        str(folder / "onnx/model.onnx"), folder / "corpus.txt", None, {"past": "0..40"}
    )
    assert text.decoder.positions == 40


def test_text_rounds_the_weights_of_a_model_for_other_sizes(folder):
    options = {"text": folder / "corpus.txt", "precision": "int6", "dims": {"batch": 3, "new": 1}}
    model = tunecli.compile(folder / "onnx/model.onnx", **options, **SETTINGS)
    assert model.get_inputs()[0].shape == [3, 1]


@pytest.mark.parametrize("form", [lambda logits: logits, lambda logits: softmax(logits, -1)])
def test_a_classifiers_divergence_is_that_of_its_distributions(form):
    rng = np.random.default_rng(0)
    reference = 3 * rng.standard_normal((40, 7), np.float32) + 100
    logits = reference + rng.standard_normal((40, 7), np.float32) / 5
    expected = divergence(logits[:, 1:], reference[:, 1:]).sum()
    reference[:, 0] = logits[:, 0] = -np.inf
    same = np.count_nonzero(logits.argmax(1) == reference.argmax(1))
    gap = Distribution.of(form(reference)).gap(form(logits))
    assert (gap.difference, gap.whole, gap.agreed) == (pytest.approx(expected, rel=1e-3), 40, same)


def test_a_classifier_is_rounded_on_samples_that_its_divergence_is_not_measured_on(
    monkeypatch, tmp_path
):
    simulate(monkeypatch)
    m, path, log = Sketch(), tmp_path / "model.onnx", tmp_path / "run.jsonl"
    weight, basis = m.random(128, 10) / 30, m.random(8, 128)
    path.write_bytes(m.model(m.MatMul(m.input(16, 128), weight)).SerializeToString())
    *feeds, unseen = ({"x0": m.random(16, 8) @ basis + m.random(16, 128) / 4} for _ in range(41))
    options = {"max_kl": 1e-3, "precision": "int4", "trials": 0, **SETTINGS}
    summary = tunecli.tune(path, output=log, samples=feeds, **options).precision
    assert summary.layers == {"int4": 1} and summary.samples == 30
    fitted, nearest = (
        divergence(model.run(None, unseen)[0], unseen["x0"] @ weight).mean()
        for model in (
            tunecli.compile(path, records=log, **SETTINGS),
            tunecli.compile(path, precision="int4", **SETTINGS),
        )
    )
    assert fitted == pytest.approx(summary.kl, rel=0.5) and fitted < nearest / 10
