import numpy as np
import pytest

from tests import models
from tests.cuda_harness import any_gpu  # noqa: F401
from tests.kernel_harness import random_config
from tests.simulation import layers_model
from tunecli.compiler.planner import default_config
from tunecli.configs.sized_tasks import sized_tasks
from tunecli.configs.traffic import traffic_bands
from tunecli.schedules.registry import register, space_for, unregister
from tunecli.schedules.template import Template
from tunecli.targets.cpu.host import host_target
from tunecli.tuning.whole_model import compare, variants
from tunecli.workloads.resolve import load_program

TARGET = host_target(1)


def time_finalists(*arguments, **options):
    return compare.time_finalists(*arguments, **options).timing


def other_configs(task, count):
    default = default_config(task, TARGET)
    configs = []
    for seed in range(100):
        config = random_config(task, TARGET, default["template"], seed)
        if config != default and config not in configs:
            configs.append(config)
    return configs[:count]


def script_times(monkeypatch, times_of):
    """`times_of` is given the numbers of a model's kernels."""

    def scripted(model, feed):
        (stage,) = model.artifact.plan.stages
        return np.array(times_of([call.kernel for call in stage.calls]))

    monkeypatch.setattr(variants, "step_times", scripted)
    monkeypatch.setattr(variants, "_MOST_ROUNDS", 6)


def test_kernels_that_win_at_their_neighbours_cost_lose_to_the_defaults(monkeypatch):
    program = models.program_of(models.dense(), TARGET)
    first, _ = program.tasks()
    # Kernel 0 is the first task's finalist, which is quick but slows the second task down.
    script_times(monkeypatch, lambda kernels: [1.0, 9.0] if kernels[0] == 0 else [2.0, 4.0])
    result = time_finalists(program, TARGET, {first: other_configs(first, 1)}, seconds=600)
    assert result.winners == {first.name: default_config(first, TARGET)}
    assert result.default_times_s == result.tuned_times_s == (6.0,) * 6
    assert result.rejected_times_s == (10.0,) * 6


def test_a_tuned_model_that_only_ties_keeps_the_defaults(monkeypatch):
    program = models.program_of(models.dense(), TARGET)
    first, _ = program.tasks()
    script_times(monkeypatch, lambda kernels: [1.99 if kernels[0] == 0 else 2.0, 4.0])
    result = time_finalists(program, TARGET, {first: other_configs(first, 1)}, seconds=600)
    assert result.winners == {first.name: default_config(first, TARGET)}


def test_each_task_gets_the_finalist_that_is_fastest_in_the_model(monkeypatch):
    program = models.program_of(models.dense(), TARGET)
    first, second = program.tasks()
    finalists = {first: other_configs(first, 2), second: other_configs(second, 1)}
    # Kernels are numbered as built: the incumbents, the defaults, then the runner-up.
    cost = [5.0, 1.0, 7.0, 4.0, 2.0]
    script_times(monkeypatch, lambda kernels: [cost[kernel] for kernel in kernels])
    result = time_finalists(program, TARGET, finalists, seconds=600)
    assert result.winners == {first.name: finalists[first][1]} and not result.error
    assert (result.default_times_s, result.tuned_times_s) == ((11.0,) * 6, (3.0,) * 6)
    assert result.tasks[first.name].tuned_times_s == (2.0,)
    assert {(one.default_s, one.tuned_s) for one in result.blocks} == {(11.0, 3.0)}


def test_a_sample_of_about_the_right_size_takes_the_place_of_random_inputs(tmp_path):
    model = layers_model(tmp_path / "m.onnx", (8, 8), rows="n")
    program = load_program(str(model), None, {"n": "4,64"}, TARGET)
    feeds = [{"x0": np.ones((rows, 8), np.float32)} for rows in (16, 60, 65)]
    result = time_finalists(program, TARGET, {}, 0, 0, traffic_bands(program, {"n": "4,64"}), feeds)
    assert [call.sizes for call in result.by_size] == [{"n": 4}, {"n": 60}]


def test_a_config_that_loses_at_the_other_sizes_of_its_band_is_dropped(monkeypatch):
    program = load_program(
        str(layers_model("m.onnx", (8, 8), rows="n")), None, {"n": "4..64"}, TARGET
    )
    (task,) = program.tasks()
    bands = traffic_bands(program, {"n": "4..64"})
    small, *_, large = sized_tasks(task, bands)
    default = default_config(task, TARGET)
    other = {**default, "prefetch": "none" if default["prefetch"] != "none" else "both"}

    def time_call(model, inputs):
        (call,) = model.artifact.plan.stages[0].calls
        tuned, rows = bool(call.smaller), len(inputs["x0"])
        return np.array([rows * (1.0 if not tuned else 0.8 if rows > 24 else 1.01)])

    monkeypatch.setattr(variants, "step_times", time_call)
    monkeypatch.setattr(variants, "_MOST_ROUNDS", 6)
    result = time_finalists(program, TARGET, {small: [other], large: [other]}, 600, bands=bands)
    assert result.winners == {small.name: default}
    assert result.by_size[-1].tuned_s == pytest.approx(0.8 * result.by_size[-1].default_s)


class Zeros(Template):
    name = "zeros"

    def supports(self, task, target):
        return True

    def knobs(self, task, target):
        return {}

    def emit(self, k, task, config, target):
        with k.loop(task.outputs[0].size) as at:
            k.store(k.operands["y"] + at, 0.0)


def test_even_with_no_time_a_wrong_model_gives_way_to_the_defaults():
    program = models.program_of(models.dense(), TARGET)
    _, second = program.tasks()
    wrong = {"template": "zeros", "version": 1}
    register(Zeros())
    try:
        finalists = {second: [wrong, *other_configs(second, 1)]}
        result = time_finalists(program, TARGET, finalists, seconds=0)
    finally:
        unregister("zeros")
    assert result.winners == {second.name: default_config(second, TARGET)}
    assert "differs from the untuned one's by 1.0e+00" in result.error.message


def test_a_gpus_variants_take_turns_on_one_executor_with_no_yardstick(any_gpu):  # noqa: F811
    program = load_program(str(layers_model("m.onnx", (16, 16), rows=4)), None, {}, any_gpu)
    (task,) = program.tasks()
    other, *_ = space_for(task, any_gpu).neighbours(default_config(task, any_gpu))
    result = time_finalists(program, any_gpu, {task: [other]}, seconds=0)
    assert len(result.default_times_s) == len(result.tuned_times_s) == 3
    assert not result.error and not result.blocks and task.name in result.tasks
