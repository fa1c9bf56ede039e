"""The whole stage on a real model. Its errors are measured, and its times are made up."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import tunecli
from tests.made_up_logs import tunecli as command
from tests.simulation import layers_model, lines_of
from tests.tuning.precision.made_up_times import simulate
from tunecli.targets.parse import parse_target
from tunecli.targets.products import wants_short_weights

WIDTHS = (32, 64, 64, 16)
# Enough for some layers in int8, which has a bit less on x86 without VNNI.
MAX_ERROR = 0.018 if wants_short_weights(parse_target("llvm")) else 0.009
OPTIONS = {"precision": "int8,int16", "trials": 0, "threads": 1, "max_error": MAX_ERROR}
SAMPLE_LOG = Path(__file__).parents[2] / "records" / "samples" / "log-v2.jsonl"


def feeds(count, seed=0):
    rng = np.random.default_rng(seed)
    return [{"x0": rng.standard_normal((4 + at % 3, 32), np.float32)} for at in range(count)]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("precision")
    proto = onnx.load(layers_model(folder / "model.onnx", WIDTHS))
    for value in (proto.graph.input[0], proto.graph.output[0]):
        value.type.tensor_type.shape.dim[0].dim_param = "rows"
    onnx.save(proto, folder / "model.onnx")
    (folder / "inputs").mkdir()
    for index, feed in enumerate(feeds(18)):
        np.savez(folder / "inputs" / f"{index:02}.npz", **feed)
    with pytest.MonkeyPatch.context() as monkeypatch:
        simulate(monkeypatch)
        places = {"samples": folder / "inputs", "output": folder / "run.jsonl", "library": False}
        return folder, tunecli.tune(folder / "model.onnx", **places, **OPTIONS)


def unseen_error(model):
    rng = np.random.default_rng(1)
    x = expected = rng.standard_normal((200, 32), np.float32)
    for weight in onnx.load(model).graph.initializer:
        expected = expected @ onnx.numpy_helper.to_array(weight)
    (output,) = tunecli.load("out.tcm").run(None, {"x0": x})
    return np.linalg.norm(output - expected) / np.linalg.norm(expected)


def test_the_choice_mixes_formats_and_decides_the_tasks(tuned):
    folder, summary = tuned
    precision = summary.to_json()["precision"]
    assert precision["layers"].keys() == {"int8", "int16"}
    assert MAX_ERROR / 2 < precision["error"] <= precision["max_error"] == MAX_ERROR
    assert precision["speedup"] > 1.5
    assert all(layer["error"] and layer["saving_s"] for layer in precision["by_layer"])
    assert all("int" in task.name for task in summary.tasks) and summary.tasks
    assert lines_of(folder / "run.jsonl", "run")[0]["format_version"] == 3


@pytest.mark.parametrize(
    ("flags", "least", "most"),
    [
        ("", MAX_ERROR / 2, 1.1 * MAX_ERROR),
        ("--max-error 0.2%", 1e-5, 0.002),
        ("--max-error 0", 0, 1e-5),
        ("--precision int8", MAX_ERROR, 0.05),
    ],
)
def test_compile_takes_the_precision_and_the_sizes_from_the_log(tuned, flags, least, most):
    model, log = tuned[0] / "model.onnx", tuned[0] / "run.jsonl"
    result = command("compile", model, "--records", log, "-o", "out.tcm", *flags.split())
    assert least <= unseen_error(model) <= most
    assert ("stays in float32" in result.stderr) == (least == 0)


@pytest.mark.parametrize(
    ("lost", "message"), [('"low":"', "is damaged"), ('"layers",', "has lost")]
)
def test_a_log_without_its_calibration_is_not_compiled(tuned, lost, message):
    Path("run.jsonl").write_text((tuned[0] / "run.jsonl").read_text().replace(lost, lost + "AAAA"))
    result = command("compile", tuned[0] / "model.onnx", "--records", "run.jsonl", "-o", "out.tcm")
    assert result.exit_code == 2 and message in result.stderr


def test_a_killed_run_goes_on_to_the_same_choice_with_the_same_samples(tuned, monkeypatch):
    folder, summary = tuned
    simulate(monkeypatch)
    lines = (folder / "run.jsonl").read_text().splitlines(keepends=True)
    Path("cut.jsonl").write_text("".join(lines[:6]))
    assert not tunecli.report("cut.jsonl").precision.finished
    with pytest.raises(tunecli.TunecliError, match="needs the samples that it began with"):
        tunecli.resume("cut.jsonl", samples=feeds(18, seed=1))
    resumed = tunecli.resume("cut.jsonl")
    assert (resumed.precision, resumed.run.tasks) == (summary.precision, summary.run.tasks)


def test_a_metric_takes_the_place_of_the_error_even_across_a_resume(tuned, monkeypatch, caplog):
    simulate(monkeypatch)

    def anything_differs(outputs, references):
        return np.mean(outputs[0] != references[0])

    given = {"samples": feeds(12)[::3], "metric": anything_differs}
    options = OPTIONS | {"precision": ["int16"], "time_budget": 2, "output": "run.jsonl"}
    assert not tunecli.tune(tuned[0] / "model.onnx", **given, **options).precision.finished
    assert "before a precision was chosen" in caplog.text
    with pytest.raises(tunecli.TunecliError, match="same `metric=`"):
        tunecli.resume("run.jsonl", time_budget=100, samples=given["samples"])
    precision = tunecli.resume("run.jsonl", time_budget=100, trials=0, **given).precision
    assert (precision.layers, precision.error, precision.speedup) == ({"float32": 3}, 0, 1)
    assert "float32, as no choice is within the error" in command("report", "run.jsonl").stdout


def test_a_real_worker_chooses_for_a_workload_that_has_seeded_samples():
    flags = "--max-error 5% --precision int8 --trials 0 --threads 1 --json"
    result = command("tune", "matmul:m=8,k=64,n=64", *flags.split())
    (variant,) = json.loads(result.stdout)["precision"]["variants"]
    assert variant["layers"] == {"int8": 1} and 0.001 < variant["error"] < 0.05


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tune MODEL --max-error 1%", "needs real inputs"),
        ("tune MODEL --max-error 1% --samples one", "too few samples to keep some aside"),
        ("tune MODEL --max-error 1% --samples inputs --dim rows=4", ".npz: input 'x0' has shape"),
        ("tune MODEL --max-error much --samples inputs", "such as 0.01, or 1%"),
        ("tune MODEL --max-error -1% --samples inputs", "such as 0.01, or 1%"),
        ("tune MODEL --max-error 1% --samples inputs --precision int88", "Did you mean 'int8'"),
        ("tune MODEL --max-error 1% --samples inputs --precision tf32", "is for CUDA"),
        ("tune MODEL --max-error 1% --samples inputs --no-measure", "leave out --no-measure"),
        ("tune MODEL --max-error 1% --samples inputs --tasks 0", "leave out --tasks"),
        ("tune MODEL --precision int8 --samples inputs", "give --max-error too"),
        ("compile MODEL --max-error 1%", "name with --records a log"),
        ("compile MODEL --max-error 1% --precision int8", "give one of them"),
        ("compile MODEL --precision int8,int16", "takes one format"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_no_file(tuned, monkeypatch, line, message):
    simulate(monkeypatch)
    shutil.copytree(tuned[0] / "inputs", "inputs")
    Path("one").mkdir()
    for name in ("a", "b"):
        shutil.copy("inputs/00.npz", f"one/{name}.npz")
    words = [tuned[0] / "model.onnx" if word == "MODEL" else word for word in line.split()]
    result = command(*words, "-o", "out")
    assert result.exit_code == 2 and message in result.stderr
    assert not Path("out").exists()


def test_the_second_format_of_log_opens_and_its_reports_show_every_layer_and_choice():
    text = command("report", SAMPLE_LOG, "--html", "page.html").stdout
    page, precision = Path("page.html").read_text(), tunecli.report(SAMPLE_LOG).precision
    assert precision.finished and len(precision.by_layer) == 3
    assert all(layer.name in text and layer.name in page for layer in precision.by_layer)
    assert text.count("chosen") == 1 and "on samples kept aside" in text
    dots = page.partition('" class="dots choices"')[0].rpartition('d="')[2]
    assert dots.count("M") == len(precision.variants) > 2
