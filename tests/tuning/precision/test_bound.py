"""What `--max-error` promises, held to inputs that the run never saw."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import tunecli
from tests.graph.import_harness import CPU, Sketch
from tests.made_up_logs import tunecli as command
from tests.tuning.precision.made_up_times import simulate
from tunecli.graph.precision.scores import SCORES
from tunecli.workloads.resolve import load_program

WIDTH = 32
COMMON = {"threads": 1, "library": False}


def classifier(head, axes=("batch", WIDTH)):
    m = Sketch()
    x = m.feed(m.random(1), axes)
    hidden = m.Relu(m.MatMul(x, m.random(WIDTH, 64) / 6))
    outputs = head(m, m.MatMul(hidden, m.random(64, 20) / 6), x)
    return m.model(*([outputs] if isinstance(outputs, str) else outputs))


def rows(count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, WIDTH), np.float32)


@pytest.fixture
def tune(monkeypatch):
    simulate(monkeypatch)

    def tuned(model, samples, max_error, **options):
        onnx.save(model, "model.onnx")
        if isinstance(samples, int):
            samples = [{"x0": row[None]} for row in rows(samples)]
        options |= {"precision": "int8,int16", "trials": 0, "output": "run.jsonl", **COMMON}
        return tunecli.tune("model.onnx", samples=samples, max_error=max_error, **options).precision

    return tuned


def first_outputs(x, **options):
    """Of the model with the log's precision, and of the model as given."""
    for records in ("run.jsonl", ()):
        with tunecli.compile("model.onnx", records=records, **COMMON, **options) as model:
            yield model.run(None, {"x0": x})[0]


def label(m, logits, x):
    return m.ArgMax(m.Softmax(logits), axis=1, keepdims=0)


def opaque_label(m, logits, x):
    return m.Cast(m.Floor(m.ReduceMax(logits, axes=[1])), to=7)


def test_labels_are_bounded_by_their_margins_though_none_changed_in_the_samples(tune):
    precision = tune(classifier(label), 12, 0.002)
    assert precision.layers == {"int16": 2} and 0 < precision.limit <= 0.002
    assert np.mean(np.not_equal(*first_outputs(rows(20_000, seed=1)))) <= 0.002


def test_labels_without_margins_stay_in_float32_and_the_summary_says_how_many_samples_would(tune):
    assert tune(classifier(opaque_label), 12, 0.01).layers == {"float32": 2}
    shown = " ".join(command("report", "run.jsonl").stdout.split())
    assert "12 samples cannot show so small an error, and about 299 would" in shown


@pytest.mark.parametrize("by_metric", [False, True])
def test_enough_samples_show_a_counted_error(tune, by_metric):
    def top_differs(outputs, references):
        return np.mean(outputs[0] != references[0])

    metric = top_differs if by_metric else None
    precision = tune(classifier(opaque_label), 320, 0.01, metric=metric)
    assert "float32" not in precision.layers and precision.samples >= 299
    assert np.mean(np.not_equal(*first_outputs(rows(20_000, seed=1)))) <= 0.01


def test_an_integer_output_that_no_layer_reaches_is_no_obstacle(tune):
    model = classifier(lambda m, logits, x: (logits, m.Greater(x, 0.0), m.ArgMax(m.Abs(x), axis=1)))
    assert tune(model, 12, 0.05).layers == {"int8": 2}


def test_a_mask_does_not_hide_the_error_of_the_other_logits(tune):
    kept = np.arange(20) >= 2
    model = classifier(lambda m, logits, x: m.Add(logits, np.float32(np.where(kept, 0, -1e9))))
    precision = tune(model, 12, 0.001)
    got, expected = (logits[:, kept] for logits in first_outputs(rows(1000, seed=1)))
    assert 0 < np.linalg.norm(got - expected) / np.linalg.norm(expected) <= 0.001
    assert precision.worst_error > precision.error and precision.worst_sample.startswith("sample")


@pytest.mark.parametrize(
    ("head", "shape"),
    [
        (lambda m, y, x: m.Gather(np.arange(20) * 3, m.ArgMin(y, axis=0)), (20, 5)),
        (lambda m, y, x: m.TopK(y, [3], outputs=2)[1], (5, 20)),
        (lambda m, y, x: m.Cast(m.Less(0.3, m.Sigmoid(y)), to=1), (5, 20, 1)),
        (lambda m, y, x: m.Greater(m.Softmax(y), 0.5), None),
        (lambda m, y, x: m.TopK(y, [3], outputs=2)[0], None),
    ],
)
def test_the_scores_behind_a_label_are_found_unless_they_are_saturated(head, shape):
    program = load_program(classifier(head, (5, WIDTH)), None, {}, CPU, scores=True)
    found = [own for name, own in program.outputs.items() if name.startswith(SCORES)]
    assert [program.buffers[name].shape for name in found] == ([shape] if shape else [])


def sentences(lengths):
    return [{"x0": rows(2 * length, length).reshape(2, length, WIDTH)} for length in lengths]


@pytest.mark.parametrize("fallback", [False, True])
def test_a_call_beyond_the_measured_sizes_runs_the_models_own_precision(tune, fallback):
    def head(m, logits, x):
        if not fallback:
            return logits
        determinant = m.Det(m.Add(m.Mul(m.ReduceMean(logits), 0.0), np.eye(2, dtype="f")[None]))
        return m.MatMul(m.Mul(logits, determinant), m.random(20, 20))

    precision = tune(classifier(head, ("batch", "length", WIDTH)), sentences(range(5, 17)), 0.05)
    assert [(axis.name, axis.least, axis.most) for axis in precision.sizes] == [("length", 5, 16)]
    assert "length=5..16" in command("report", "run.jsonl").stdout
    tunecli.compile("model.onnx", records="run.jsonl", **COMMON).save("model.tcm")
    with tunecli.load("model.tcm") as model, tunecli.compile("model.onnx", **COMMON) as own:
        assert all("int8" in task.name for task in model.tasks)
        for batch, length in [(2, 4), (2, 5), (7, 11), (1, 16), (2, 17), (2, 5)]:
            feed = {"x0": rows(batch * length).reshape(batch, length, WIDTH)}
            got, expected = (one.run(None, feed)[0] for one in (model, own))
            error = np.linalg.norm(got - expected) / np.linalg.norm(expected)
            assert 1e-3 < error < 0.05 if 5 <= length <= 16 else error < 1e-5


def test_sizes_that_are_all_measured_or_all_beyond_need_only_one_precision(tune, caplog):
    tune(classifier(lambda m, logits, x: logits, ("batch", "length", WIDTH)), sentences([6, 9]), 1)

    def precisions(length):
        model = tunecli.compile(
            "model.onnx", records="run.jsonl", dims={"length": length}, **COMMON
        )
        return {kernel.precision for kernel in model.artifact.plan.kernels}

    assert precisions("6..9") == {"int8"} and precisions("6..10") == {"int8", "float32"}
    assert precisions(64) == {"float32"} and "error at length=6..9" in caplog.text


def test_int4_that_an_earlier_release_measured_on_other_weights_is_not_applied(tune, caplog):
    tune(classifier(lambda m, logits, x: logits), 12, 0.05)
    log = Path("run.jsonl")
    earlier = re.sub(r'("format_version": ?)3', r"\g<1>2", log.read_text())
    log.write_text(earlier.replace('"int8"', '"int4"'))
    np.testing.assert_array_equal(*first_outputs(rows(3)))
    assert "earlier form of int4" in caplog.text
