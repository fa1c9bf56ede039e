import json

import numpy as np
import onnx
import pytest

import tunecli
from tests.made_up_logs import tunecli as command
from tests.models import assert_close, expected_outputs
from tests.simulation import layers_model, lines_of, toy_plugin
from tests.test_decoding import DEPTH, KEY_HEADS, NAMES, VOCABULARY, decoder
from tunecli.configs.lookup import Knowledge
from tunecli.configs.shared_packing import SharedPacking
from tunecli.configs.sized_tasks import ranges_of
from tunecli.configs.traffic import traffic_bands
from tunecli.ops.matmul import Matmul
from tunecli.ops.task import with_typical
from tunecli.records.library import Library
from tunecli.schedules.registry import space_for, templates
from tunecli.schedules.render import packers_for
from tunecli.sizes import Symbol
from tunecli.targets.parse import parse_target
from tunecli.workloads.resolve import load_program

TARGET = parse_target("llvm")
OPEN_TOY = """
open_sizes = True
def packers(self, task, config, target):
    return {"weight": (abs, round, float, int)[config["vectors"] - 1]}
"""


@pytest.fixture
def model():
    return layers_model("open.onnx", (32, 48), rows="rows")


@pytest.fixture
def tune(machine, model, tmp_path):
    plugins = [toy_plugin(tmp_path, OPEN_TOY)]
    return lambda rows, **options: tunecli.tune(
        model, dims={"rows": rows}, plugins=plugins, tuner="random", **options
    )


def open_task(**bounds):
    return Matmul(Symbol("rows", **bounds).size, 32, 48)


def test_trials_go_where_the_traffic_is_and_share_one_packing(tune):
    summary = tune("any:" + "40," * 47 + "200", trials=60, early_stopping=1000, library=False)
    common, rare = summary.tasks
    assert (common.sizes, rare.sizes) == ({"rows": 40}, {"rows": 200})
    assert common.trials > rare.trials > 0
    assert len({one.config["vectors"] for one in summary.trials}) == 1
    assert summary.estimated_s == pytest.approx((47 * common.best_s + rare.best_s) / 48, rel=1e-3)


def test_every_band_has_a_trial_before_any_has_two(tune):
    summary = tune("4,16,64,256", trials=4, library=False)
    assert [task.trials for task in summary.tasks] == [1] * 4


def test_a_resumed_run_keeps_to_the_packing(tune):
    tune("4,64", trials=10, output="run.jsonl", library=False)
    summary = tunecli.resume("run.jsonl", trials=20)
    assert summary.counts.ok == 30 and len({one.config["vectors"] for one in summary.trials}) == 1


def test_the_library_serves_the_task_in_any_range(tune, tmp_path):
    summary = tune("4,64", trials=60, library="library")
    assert {task.source for task in tune("4,64", trials=60, library="library").tasks} == {"library"}
    task = open_task(typical=16)
    choice = Knowledge(TARGET, [], Library(tmp_path / "library")).choices([task])[task]
    tuned = {one.task.typical.m: one.config for one in choice.ranges.variants}
    assert choice.source == "library"
    assert [tuned[4], tuned[64]] == [task.config for task in summary.tasks]


def test_a_run_at_a_fixed_size_serves_the_open_task(tune, tmp_path):
    (fixed,) = tune(24, trials=30, library="library").tasks
    task = open_task(typical=16)
    choice = Knowledge(TARGET, [], Library(tmp_path / "library")).choices([task])[task]
    assert {one.task.typical.m: one.config for one in choice.ranges.variants}[24] == fixed.config


def test_each_call_gets_the_nearest_config_and_a_far_one_the_default():
    task = open_task(least=1, most=100_000, typical=16)
    space = space_for(task, TARGET)
    default = space.defaults[0]
    packing = packers_for(task, default, TARGET)
    others = SharedPacking(task, TARGET, templates(), default).neighbours(default)
    small, large, *_ = (one for one in others if packers_for(task, one, TARGET) == packing)
    unlike = next(one for one in others if packers_for(task, one, TARGET) != packing)
    tuned = {16: small, 64: large, 128: unlike}
    configs = {with_typical(task, {"rows": rows}): config for rows, config in tuned.items()}
    variants = ranges_of(task, configs, default, TARGET).variants
    assert [(one.most // task.at({"rows": 1}).flops, one.config) for one in variants] == [
        (4, default), (32, small), (256, large), (100_000, default),
    ]  # fmt: skip
    alone = ranges_of(task, {with_typical(task, {"rows": 128}): unlike}, default, TARGET).variants
    assert len(alone) == 3
    assert all(
        packers_for(one.task, one.config, TARGET) == packers_for(task, unlike, TARGET)
        for one in alone
    )


def test_a_real_run_over_a_range_reports_compiles_and_runs(model):
    options = "--dim rows=2,50 --trials 6 --tuner random --no-library -o run.jsonl"
    shown = command("tune", model, *options.split())
    assert shown.exit_code == 0 and "0 failed" in shown.stdout and "rows=50" in shown.stdout
    (timing,) = lines_of("run.jsonl", "model")
    assert [one["sizes"] for one in timing["by_size"]] == [{"rows": 2}, {"rows": 50}]
    with tunecli.compile(model, records="run.jsonl", library=False, strict=True) as compiled:
        for rows in (2, 3, 11, 50):
            inputs = {"x0": np.random.default_rng(rows).standard_normal((rows, 32), np.float32)}
            assert_close(compiled.run(None, inputs), expected_outputs(onnx.load(model), inputs))
        compiled.save("open.tcm")

    def run(flags):
        return command("run", "open.tcm", "--duration", "0.01s", *flags.split())

    document = json.loads(run(f"--dim rows=7 --profile --compare {model} --json").stdout)
    assert document["sizes"] == {"rows": 7} and document["compare"]["matches"]
    assert document["profile"][0]["flops"] == 2 * 7 * 32 * 48
    for flags, message in [
        ("--dim rows=51", "rows"),
        ("--dim row=3", "Its open axes are rows"),
        ("--dim rows=2..9", "give a number"),
        ("--dim rows=99999999999", "give other sizes"),
    ]:
        result = run(flags)
        assert result.exit_code == 2 and message in result.stderr


def decoder_calls(prompts=(40, 80, 120), tokens=3):
    rng = np.random.default_rng(0)
    for prompt in prompts:
        for new, past in [(prompt, 0), *((1, prompt + at) for at in range(tokens))]:
            ids = rng.integers(VOCABULARY, size=(1, new))
            mask, positions = np.ones((1, past + new), np.int64), np.arange(past, past + new)[None]
            cache = rng.standard_normal((2, 1, KEY_HEADS, past, DEPTH), np.float32)
            yield dict(zip(NAMES, (ids, mask, positions, *cache), strict=False))


def test_a_decoder_is_tuned_and_timed_at_sizes_that_occurred_with_prompts_among_them():
    onnx.save(decoder(int4=False), "decoder.onnx")
    samples = list(decoder_calls())
    summary = tunecli.tune("decoder.onnx", samples=samples, trials=0, threads=1, library=False)
    occurred = {(feed["input_ids"].shape[1], feed[NAMES[3]].shape[2]) for feed in samples}
    attention = [task for task in summary.tasks if task.name.startswith("attention")]
    shares = {(task.sizes["new"], task.sizes["past"]): task.share for task in attention}
    assert shares.keys() <= occurred
    assert sum(share for (_, past), share in shares.items() if not past) == pytest.approx(0.25)
    options = summary.run.options
    program = load_program("decoder.onnx", None, options.dims, TARGET)
    bands = traffic_bands(program, options.dims, options.traffic)
    assert {(call["new"], call["past"]) for band in bands for call in band.calls} <= occurred


def test_samples_of_one_batch_size_give_a_model_that_takes_any_and_tune_that_one(model):
    rng = np.random.default_rng(0)
    samples = [{"x0": rng.standard_normal((4, 32), np.float32)} for _ in range(3)]
    tunecli.tune(model, samples=samples, trials=1, threads=1, library=False, output="run.jsonl")
    options = {"records": "run.jsonl", "library": False, "threads": 1, "strict": True}
    single = {"x0": samples[0]["x0"][:1]}
    with tunecli.compile(model, **options) as compiled:
        assert_close(compiled.run(None, single), expected_outputs(onnx.load(model), single))
    with (
        tunecli.compile(model, dims={"rows": 4}, **options) as compiled,
        pytest.raises(tunecli.TunecliError, match="compile again with --dim rows=1"),
    ):
        compiled.run(None, single)
