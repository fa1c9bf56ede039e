"""Whole models compiled for CUDA, against ONNX Runtime: in the emulator, and on a real GPU."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import onnx
import pytest

import tunecli
from tests import models
from tests.cuda_harness import AMPERE, HOPPER, doubled_driver, real_gpu
from tests.graph.import_harness import run_peer
from tests.graph.lowering import running
from tests.graph.lowering.random_graphs import OpenGraph, RandomGraph
from tests.graph.lowering.test_random_graphs import PEER_REFUSALS
from tests.kernel_harness import random_config
from tests.models import FLOAT, INT64, assert_close, expected_outputs, make_model, node
from tunecli.compiler.compile import compile_program
from tunecli.errors import DeviceError, InputError
from tunecli.ir.gpu.launch import Launches
from tunecli.ops.matmul import Matmul
from tunecli.runtime.model import load
from tunecli.schedules.backend import backend_for
from tunecli.schedules.registry import space_for
from tunecli.targets.cuda.gpu import Gpu


def cnn():
    same = {"pads": [1, 1, 1, 1]}
    return make_model(
        [
            node("Conv", ["image", "stem", "bias"], ["a"], strides=[2, 2], **same),
            node("Relu", ["a"], ["b"]),
            node("MaxPool", ["b"], ["c"], kernel_shape=[3, 3], strides=[2, 2], **same),
            node("Conv", ["c", "depthwise"], ["d"], group=16, **same),
            node("Conv", ["d", "grouped"], ["e"], group=2, **same),
            node("Add", ["e", "c"], ["f"]),
            node("Concat", ["f", "d"], ["g"], axis=1),
            node("GlobalAveragePool", ["g"], ["h"]),
            node("Flatten", ["h"], ["i"]),
            node("MatMul", ["i", "classes"], ["j"]),
            node("Softmax", ["j"], ["y"]),
        ],
        {"image": (FLOAT, [2, 3, 19, 22])},
        {"y": (FLOAT, [2, 10])},
        stem=(16, 3, 3, 3),
        bias=(16,),
        depthwise=(16, 1, 3, 3),
        grouped=(16, 8, 3, 3),
        classes=(32, 10),
    )


def transformer():
    def heads(name, order):
        yield node("MatMul", ["normal", f"w{name}"], [f"{name}_flat"])
        yield node("Reshape", [f"{name}_flat", "split"], [f"{name}_split"])
        yield node("Transpose", [f"{name}_split"], [name], perm=order)

    return make_model(
        [
            node("Gather", ["table", "ids"], ["tokens"]),
            node("LayerNormalization", ["tokens", "gain"], ["normal"]),
            *heads("q", [0, 2, 1, 3]),
            *heads("k", [0, 2, 3, 1]),
            *heads("v", [0, 2, 1, 3]),
            node("MatMul", ["q", "k"], ["scores"]),
            node("Softmax", ["scores"], ["weights"]),
            node("MatMul", ["weights", "v"], ["mixed"]),
            node("Transpose", ["mixed"], ["turned"], perm=[0, 2, 1, 3]),
            node("Reshape", ["turned", "joined"], ["attended"]),
            node("MatMul", ["attended", "up"], ["wide"]),
            node("Gelu", ["wide"], ["active"]),
            node("MatMul", ["active", "down"], ["narrow"]),
            node("Add", ["narrow", "tokens"], ["y"]),
        ],
        {"ids": (INT64, [1, 13])},
        {"y": (FLOAT, [1, 13, 24])},
        table=(50, 24),
        gain=(24,),
        **dict.fromkeys(["wq", "wk", "wv"], (24, 24)),
        split=np.array([1, 13, 2, 12]),
        joined=np.array([1, 13, 24]),
        up=(24, 50),
        down=(50, 24),
    )


def compiled(make, target):
    return compile_program(models.program_of(make(), target), target)


def assert_matches_onnx_runtime(model, make):
    for seed in range(2):
        inputs = models.inputs_of(model, seed)
        assert_close(model.run(None, inputs), expected_outputs(make(), inputs))


@pytest.mark.parametrize("make", [cnn, transformer])
def test_a_saved_model_replays_as_one_graph_and_matches_onnx_runtime(tmp_path, make):
    with doubled_driver(tmp_path) as driver:
        compiled(make, AMPERE).save(tmp_path / "model.tcm")
        assert not driver.calls
        with load(tmp_path / "model.tcm") as model:
            assert model.fallback_ops == []
            assert_matches_onnx_runtime(model, make)
    assert driver.calls.count("cuGraphInstantiate") == 1
    assert driver.calls.count("cuGraphLaunch") == 2
    assert (driver.objects, driver.memory, driver.contexts) == ({}, {}, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("make", [cnn, transformer, models.hybrid, models.with_fallbacks])
def test_a_model_matches_onnx_runtime_on_a_gpu(make):
    with compiled(make, real_gpu()) as model:
        assert_matches_onnx_runtime(model, make)
        assert all(step.time_s > 0 for step in model.profile(models.inputs_of(model)))


@pytest.mark.parametrize(
    ("make", "precision", "most"),
    [(transformer, "int8", 0.05), (cnn, "tf32", 2e-3), (cnn, "int8", 0.05)],
)
def test_a_float32_model_runs_on_the_tensor_cores(any_gpu, tmp_path, make, precision, most):
    if any_gpu.capability < 80 and precision == "tf32":
        pytest.skip(f"this GPU has no {precision}")
    proto, path = make(), tmp_path / "model.onnx"
    onnx.save(proto, path)
    feed, *samples = (running.sample(proto, seed) for seed in range(9))
    target = f"cuda -arch=sm_{any_gpu.capability}"
    with tunecli.compile(path, target=target, precision=precision, samples=samples) as model:
        assert sum(kernel.precision == precision for kernel in model.artifact.plan.kernels) == 3
        (got,), (expected,) = model.run(None, feed), expected_outputs(proto, feed)
    assert 0 < np.linalg.norm(got - expected) < most * np.linalg.norm(expected)


def test_values_cross_to_fallbacks_and_back(tmp_path):
    with doubled_driver(tmp_path), compiled(models.with_fallbacks, AMPERE) as model:
        assert_matches_onnx_runtime(model, models.with_fallbacks)


def test_a_bad_index_is_an_error_and_the_model_goes_on_from_any_thread(tmp_path):
    with doubled_driver(tmp_path), compiled(models.lookup, AMPERE) as model:
        with pytest.raises(InputError, match="embedding"):
            model.run(None, {"ids": np.full(6, 50)})
        with ThreadPoolExecutor(1) as pool:
            pool.submit(assert_matches_onnx_runtime, model, models.lookup).result()
        steps = model.profile(models.inputs_of(model))
    assert len(steps) == 2 and all(step.time_s > 0 for step in steps)


def test_a_model_that_cannot_run_here_says_why_and_holds_nothing(tmp_path):
    with doubled_driver(tmp_path) as driver:
        with pytest.raises(DeviceError, match="sm_90 or newer"):
            compiled(models.dense, HOPPER).open()
        driver.failures["cuMemAlloc"] = "OUT_OF_MEMORY"
        with pytest.raises(DeviceError, match="OUT_OF_MEMORY"):
            compiled(models.dense, AMPERE).open()
    assert (driver.objects, driver.contexts) == ({}, 0)


def test_a_dropped_model_frees_the_gpu(tmp_path):
    with doubled_driver(tmp_path) as driver:
        model = compiled(models.dense, AMPERE).open()
        assert driver.memory
        del model
        gc.collect()
        assert (driver.memory, driver.contexts) == ({}, 0)


def drop_a_model_during_a_capture(target, monkeypatch):
    dropped, launch = [compiled(models.dense, target).open()], Gpu.launch

    def collecting_launch(*arguments):
        dropped.clear()
        launch(*arguments)

    monkeypatch.setattr(Gpu, "launch", collecting_launch)
    with compiled(models.dense, target) as model:
        assert_matches_onnx_runtime(model, models.dense)


def test_a_model_may_be_collected_while_another_records_its_graph(tmp_path, monkeypatch):
    with doubled_driver(tmp_path) as driver:
        drop_a_model_during_a_capture(AMPERE, monkeypatch)
        assert (driver.memory, driver.contexts) == ({}, 0)


@pytest.mark.gpu
def test_a_model_may_be_collected_while_another_records_on_a_gpu(monkeypatch):
    drop_a_model_during_a_capture(real_gpu(), monkeypatch)


def test_launches_that_the_first_release_stored_mean_the_same():
    task = Matmul(8, 128, 16)
    chosen = {"warps": "1x1", "warp_rows": 8, "warp_columns": 16, "depth": 8, "stages": 2}
    config = {"template": "cuda_gemm", "version": 1, **chosen, "split": 2, "tight": False}
    grid = {"blocks": 1, "threads": 32}
    released = {
        "grids": [
            {"symbol": "k_0", **grid, "parts": 2, "shared_bytes": 2048, "follows": False},
            {"symbol": "k_1", **grid, "parts": 1, "shared_bytes": 0, "follows": True},
        ],
        "scratch_bytes": 1024,
    }
    stored = backend_for(AMPERE).render(task, config, "k").stored_launch
    assert msgspec.convert(released, Launches) == msgspec.convert(stored, Launches)


def check_random_graph(seed, target, monkeypatch):
    """Every kernel gets a random config. Every other graph has open sizes."""

    def any_config(task, target):
        return random_config(task, target, next(iter(space_for(task, target).families)), seed)

    for module in ("planner", "compile"):
        monkeypatch.setattr(f"tunecli.compiler.{module}.default_config", any_config)
    proto = (RandomGraph, OpenGraph)[seed % 2](seed).model()
    with running.compiled(proto, target) as model:
        for a, b in [(5, 3), (17, 33), (1, 2)][: 3 if seed % 2 else 1]:
            feed = running.sample(proto, a=a, b=b)
            try:
                expected = run_peer(proto, feed)
            except PEER_REFUSALS:
                continue
            running.assert_same(model.run(None, feed), expected, f"a={a}, b={b}")


@pytest.mark.parametrize("seed", range(int(os.environ.get("TUNECLI_TEST_EXAMPLES", 10))))
def test_random_graphs_match_onnx_runtime(tmp_path, monkeypatch, seed):
    with doubled_driver(tmp_path):
        check_random_graph(seed, AMPERE, monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_match_onnx_runtime_on_a_gpu(monkeypatch, seed):
    check_random_graph(seed, real_gpu(), monkeypatch)
