"""A kernel is held to its reference before a model's first answer on a GPU."""

import json
import logging
from dataclasses import replace

import numpy as np
import pytest

import tunecli
from tests.cuda_harness import doubled_everywhere
from tests.graph.lowering.running import model, program_of
from tests.kernel_harness import host_targets
from tunecli.errors import DeviceError
from tunecli.measure.buffers import GuardedBuffer
from tunecli.measure.device import WrongAnswerError
from tunecli.measure.operands import OperandStore
from tunecli.runtime.model import Model
from tunecli.schedules.registry import space_for
from tunecli.session import providers

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
TABLE = ", ".join(str(number / 8) for number in range(24))
MODEL = model(
    f"int64[3] ids, float[6, 4] table = {{{TABLE}}}, float[4, 6] weight = {{{TABLE}}}",
    "rows = Gather(table, ids) y = MatMul(rows, weight)",
)
FEED = {"ids": np.array([5, 0, 2])}
VALUES = np.arange(24, dtype=np.float32) / 8
EXPECTED = VALUES.reshape(6, 4)[FEED["ids"]] @ VALUES.reshape(4, 6)


@pytest.fixture
def driver(tmp_path, monkeypatch):
    providers._gpu.cache_clear()
    with doubled_everywhere(tmp_path, monkeypatch) as doubled:
        yield doubled
    providers._gpu.cache_clear()


def workers(driver):
    return len(list(driver.sources.glob("worker-*")))


def spoil(driver, **rule):
    (driver.sources / "spoilt.json").write_text(json.dumps(rule))


def answer():
    session = tunecli.InferenceSession(MODEL, providers=[CUDA])
    np.testing.assert_allclose(session.run(None, FEED)[0], EXPECTED, rtol=1e-5)
    return session


def test_a_wrong_kernel_gives_way_and_a_second_start_repeats_no_check(driver, caplog):
    target = providers._gpu()
    task = next(iter(program_of(MODEL, target).tasks()))
    spoil(driver, task=task.name, config=dict(space_for(task, target).defaults[0]))
    assert answer().get_providers() == [CUDA, CPU]
    assert f"{task.name} fails its check" in caplog.text
    started = workers(driver)
    assert started and answer().get_providers() == [CUDA, CPU]
    assert workers(driver) == started


def test_with_no_right_kernel_a_model_is_refused_and_a_session_uses_the_cpu(
    driver, caplog, monkeypatch, tmp_path
):
    monkeypatch.setattr("tunecli.measure.first_use._MOST_OTHER_CONFIGS", 1)
    spoil(driver, task="gather", config={})
    assert answer().get_providers() == [CPU]
    assert "runs on the CPU" in caplog.text
    started = workers(driver)
    (tmp_path / "model.onnx").write_bytes(MODEL.SerializeToString())
    tunecli.compile(tmp_path / "model.onnx", target="cuda").save(tmp_path / "model.tcm")
    with pytest.raises(DeviceError, match=r"kernel for gather_\w+ fails its check"):
        tunecli.load(tmp_path / "model.tcm")
    assert workers(driver) == started


def test_a_trial_s_check_counts_but_only_for_its_driver(driver, tmp_path):
    spec = "matmul:m=4,k=8,n=8"
    tunecli.tune(spec, target="cuda", trials=1, output=tmp_path / "run.jsonl", library=False)
    started = workers(driver)
    tunecli.compile(spec, target="cuda", records=tmp_path / "run.jsonl").open().close()
    assert workers(driver) == started
    driver.version += 10
    tunecli.compile(spec, target="cuda", records=tmp_path / "run.jsonl").open().close()
    assert workers(driver) == started + 1


def test_kernels_whose_sizes_and_places_come_from_other_kernels_pass(driver):
    proto = model(
        "float[n, 9] x, int64[1] start, int64[1] end, int64[1] count = {2}",
        "rows = Slice(x, start, end) top, y = TopK(rows, count)",
    )
    x = np.random.default_rng(0).random((5, 9), np.float32)
    session = tunecli.InferenceSession(proto, providers=[CUDA])
    (y,) = session.run(None, {"x": x, "start": np.array([1]), "end": np.array([4])})
    assert session.get_providers()[0] == CUDA and (y == (-x[1:4]).argsort()[:, :2]).all()


def test_an_earlier_release_s_model_runs_with_a_warning(driver, caplog):
    artifact = tunecli.compile("matmul:m=4,k=8,n=8", target="cuda").artifact
    kernels = tuple(replace(kernel, definition={}) for kernel in artifact.plan.kernels)
    with caplog.at_level(logging.WARNING):
        Model(replace(artifact, plan=replace(artifact.plan, kernels=kernels))).open().close()
    assert "cannot be checked" in caplog.text and not workers(driver)


def test_only_values_that_rounding_can_move_are_excused():
    proto = model("float[4000] x, float big = {30000}", "scaled = Mul(x, big) y = Floor(scaled)")
    (step,) = program_of(proto, host_targets()[0]).kernels()
    task = replace(step.task, dtype="int32")
    operands = OperandStore(0).operands(task)
    x, expected = operands.buffers[task.inputs[0].name].array, operands.expectations["y"]
    y = GuardedBuffer((4000,), "int32", writable=True)
    y.array[:] = np.floor(x * np.float32(30000))
    assert (y.array != expected.values).any()
    expected.require(y)
    y.array[np.abs(x * 30000 % 1 - 0.5).argmin()] += 1
    with pytest.raises(WrongAnswerError, match="1 of 4000"):
        expected.require(y)
