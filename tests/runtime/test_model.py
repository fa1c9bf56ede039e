import gc
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests import models
from tests.models import assert_close, compiled, expected_outputs, inputs_of
from tunecli.errors import InputError, UsageError
from tunecli.runtime import contexts, cpu
from tunecli.runtime.inputs import conform
from tunecli.runtime.model import Model, load


@pytest.mark.parametrize(
    "make", [models.dense, models.lookup, models.with_fallbacks, models.hybrid]
)
def test_a_model_matches_onnxruntime_before_and_after_saving(make, tmp_path):
    model = compiled(make)
    model.save(tmp_path / "model.tcm")
    for seed, runner in enumerate([model, load(tmp_path / "model.tcm")] * 2):
        inputs = inputs_of(model, seed)
        assert_close(runner.run(None, inputs), expected_outputs(make(), inputs))


def test_inputs_and_outputs_are_described_as_onnxruntime_does():
    model = compiled(models.lookup)
    described = [
        (one.name, one.shape, one.type) for one in model.get_inputs() + model.get_outputs()
    ]
    assert described == [("ids", [6], "tensor(int64)"), ("y", [6, 3], "tensor(float)")]


def test_outputs_are_chosen_by_name_and_outlive_later_runs():
    model = compiled(models.dense)
    y, hidden = model.run(None, inputs_of(model))
    kept = y.copy()
    assert_close(model.run(["hidden", "y"], inputs_of(model)), [hidden, y])
    model.run(["y"], inputs_of(model, seed=1))
    assert np.array_equal(y, kept)


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize(
    "rearrange",
    [
        np.asfortranarray,
        unaligned,
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.astype(">f4"),
        lambda x: np.broadcast_to(x, x.shape),
        lambda x: x.tolist(),
    ],
)
def test_any_layout_of_an_input_gives_the_same_answer(rearrange):
    model = compiled(models.dense)
    x = inputs_of(model)["x"]
    assert np.array_equal(model.run(None, {"x": rearrange(x)})[0], model.run(None, {"x": x})[0])


IDS = np.zeros(6, np.int64)


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (None, {}, "no array was given for 'ids'"),
        (None, {"idz": IDS}, "no input 'idz' .did you mean 'ids'"),
        (None, {"ids": IDS, "extra": IDS}, "no input 'extra'"),
        (None, {"ids": IDS[:5]}, r"shape \[5\] but the model was compiled for \[6\]"),
        (None, {"ids": IDS.astype(np.int32)}, "dtype int32 but the model takes int64"),
        (None, {"ids": [0.5] * 6}, "dtype float64"),
        (None, {"ids": [[1], [1, 2]]}, "not an array"),
        (None, {"ids": None}, "dtype object"),
        (None, [IDS], "dict by name"),
        (["z"], {"ids": IDS}, "no output 'z'"),
        ("y", {"ids": IDS}, "list of output names"),
    ],
)
def test_a_wrong_call_is_explained(names, feed, message):
    with pytest.raises(InputError, match=message):
        compiled(models.lookup).run(names, feed)


@pytest.mark.parametrize("index", [50, -51, 2**62, -(2**63)])
def test_an_index_out_of_range_names_its_node_and_spoils_no_later_run(index):
    model = compiled(models.lookup)
    with pytest.raises(InputError, match="out of range in node 'embedding'"):
        model.run(None, {"ids": np.array([0, 1, index, 2, 3, 4])})
    inputs = {"ids": np.array([0, 49, -50, -1, 3, 4])}
    assert_close(model.run(None, inputs), expected_outputs(models.lookup(), inputs))


def test_made_up_indices_cover_their_table():
    model = compiled(models.lookup)
    seen = np.concatenate([inputs_of(model, seed)["ids"] for seed in range(100)])
    assert (seen.min(), seen.max()) == (0, 49)


def test_a_profile_has_every_kernel_and_fallback_in_order():
    model = compiled(models.with_fallbacks)
    steps = model.profile(inputs_of(model))
    assert [step.label for step in steps if step.task is None] == ["determinant"]
    assert steps[0].op_types == ("Tanh",) and all(step.time_s > 0 for step in steps)


def test_a_profile_writes_to_the_memory_that_runs_have_warmed(monkeypatch):
    model = compiled(models.dense)
    feed = inputs_of(model)
    model.close()
    model.run(None, feed)
    monkeypatch.setattr("tunecli.runtime.arrays._Block", None)
    assert len(model.profile(feed)) == 2


def test_names_may_come_from_a_generator():
    model = compiled(models.dense)
    y, hidden = model.run(None, inputs_of(model))
    assert_close(model.run((name for name in ("hidden", "y")), inputs_of(model)), [hidden, y])


def test_an_output_or_any_view_of_it_keeps_its_memory_and_a_dropped_one_gives_it_back():
    model = compiled(models.dense)
    for keep in (lambda y: y, lambda y: y[1:][::2], lambda y: y.data, lambda y: y.T.view("u4")):
        kept = keep(model.run(None, inputs_of(model))[0])
        before = np.array(kept)
        for seed in range(1, 5):
            model.run(None, inputs_of(model, seed))
        assert np.array_equal(kept, before)
    addresses = {model.run(None, inputs_of(model))[0].ctypes.data for _ in range(9)}
    assert len(addresses) == 1 and addresses.pop() % 64 == 0


@pytest.mark.parametrize("make", [models.dense, models.with_fallbacks])
def test_a_caller_may_supply_the_arrays_for_outputs(make):
    model = compiled(make)
    inputs = inputs_of(model)
    expected = model.run(None, inputs)
    y = np.empty_like(expected[0])
    outputs = model.run(None, inputs, outputs={"y": y})
    assert outputs[0] is y
    assert_close(outputs, expected)
    for given, message in (
        ({"y": y[1:]}, "make it with that type and shape"),
        ({"y": y.astype(np.float64)}, "is float64"),
        ({"y": np.broadcast_to(y, y.shape)}, "no dense, writable"),
        ({"y": inputs["x"].ravel()[: y.size].reshape(y.shape)}, "overlap"),
        ({"z": y}, "no output 'z'"),
    ):
        with pytest.raises(InputError, match=message):
            model.run(None, inputs, outputs=given)


def test_generated_code_reads_a_dense_array_of_the_right_type_and_refuses_anything_else():
    model = compiled(models.dense)
    x, native = inputs_of(model)["x"], model._open().native
    assert_close(native.call((x,), None), expected_outputs(models.dense(), {"x": x}))
    for other in (None, 1, x.tolist(), x.view("i4"), x[None], x.T, unaligned(x), np.ma.array(x)):
        assert native.call((other,), None) is None
    unpickled = pickle.loads(pickle.dumps(x))
    assert native.call((conform("x", unpickled, model.artifact.plan.buffers["x"]),), None)


FORKING = """
import os, sys, threading
import numpy as np
import tunecli

model = tunecli.load(sys.argv[1])
inputs = {"x": np.ones((5, 12), np.float32)}
expected = model.run(None, inputs)[0]
assert not {"ml_dtypes", "onnx", "xgboost"} & sys.modules.keys()

def keep_running():
    while True:
        model.run(None, {"x": inputs["x"] * 2})

threading.Thread(target=keep_running, daemon=True).start()
for _ in range(5):
    if (child := os.fork()) == 0:
        right = np.array_equal(model.run(None, inputs)[0], expected)
        model.close()
        os._exit(0 if right else 1)
    assert os.waitpid(child, 0)[1] == 0
"""


def test_a_loaded_model_needs_no_onnx_and_survives_forks_and_an_exit_in_mid_run(tmp_path):
    compiled(models.dense).save(tmp_path / "model.tcm")
    command = [sys.executable, "-W", "ignore", "-c", FORKING, tmp_path / "model.tcm"]
    subprocess.run(command, check=True, timeout=120)


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("ending", ["closed", "dropped"])
def test_threads_sleep_when_idle_and_end_with_the_model(ending, monkeypatch):
    monkeypatch.setattr(contexts, "_process", contexts._Process())  # Without the other models.
    artifact, before = compiled(models.dense).artifact, thread_ids()
    model = Model(artifact, lambda artifact: cpu.CpuExecutor(artifact, threads=2))
    expected = model.run(None, inputs_of(model))
    (worker,) = thread_ids() - before
    status = Path(f"/proc/{os.getpid()}/task/{worker}/status")
    assert eventually(lambda: "(sleeping)" in status.read_text())
    if ending == "closed":
        model.close()
    else:
        model = None
        gc.collect()
    assert eventually(lambda: worker not in thread_ids())
    if ending == "closed":
        assert_close(model.run(None, inputs_of(model)), expected)


def test_a_machine_with_fewer_cores_runs_fewer_threads_and_says_so(tmp_path, monkeypatch, caplog):
    model = compiled(models.hybrid)
    model.save(tmp_path / "model.tcm")
    monkeypatch.setattr(cpu, "usable_cores", lambda: 1)
    smaller = load(tmp_path / "model.tcm")
    assert smaller.threads == 1 and "compiled for 2 threads and runs on 1" in caplog.text
    assert_close(smaller.run(None, inputs_of(model)), model.run(None, inputs_of(model)))
    assert load(tmp_path / "model.tcm", threads=8).threads == 2
    with pytest.raises(UsageError, match="at least 1"):
        load(tmp_path / "model.tcm", threads=0)
