"""The commands on the CUDA target, in real processes."""

import json
import shutil
import subprocess
import sys

import onnx
import pytest

from tests.cuda_harness import real_gpu
from tests.cuda_library import environment
from tunecli.workloads.builtin import builtin_network

SPEC = "matmul:m=16,k=32,n=16"
PLUGIN = """
from tunecli.plugin import register
from tunecli.schedules.cuda.gemm import Gemm

@register
class Straying(Gemm):
    name = "straying"
    exclusive = True

    def knobs(self, task, target):
        first = {name: choices[:1] for name, choices in super().knobs(task, target).items()}
        return {"stray": [0, 1 << 40], **first, "depth": [8, 16, 32]}

    def emit(self, k, task, config, target):
        super().emit(k, task, config, target)
        if config["stray"]:
            with k.launch(1, 32):
                k.store(k.operands["y"] + config["stray"], 0)
"""
RARER_CALLS = """
import pytest
from tests import cuda_library
from tests.measure import test_cuda as runner
from tunecli.targets.cuda.devices import detect_target, gpu_identity

assert gpu_identity(1) == "01" * 16
device = runner.CudaDevice(detect_target(), 1)
runner.CONFIG.update(warps="4x1", warp_rows=32, depth=32, stages=3)
with runner.bind(device, weight_bytes=1 << 30) as kernel:
    assert kernel.sample() == pytest.approx(4e-6, rel=0.03)
runner.test_the_assembler_s_complaint_is_reported(None, device)

from tests.runtime.test_cuda_steps import chain, compile_program, rows

with compile_program(chain(), detect_target()) as model:
    assert model.run(None, {"x": rows(3)})[0].shape == (3, 4)
    assert [step.time_s for step in model.profile({"x": rows(9)})] == pytest.approx([2e-6] * 2, 0.3)

import numpy as np
from tunecli.targets.cuda.gpu import Gpu

gpu, values = Gpu(0), np.arange(12, dtype=np.int32).reshape(3, 4)
address, column = gpu.allocate(48), np.zeros_like(values)
gpu.upload(address, values)
gpu.download_rows(column.ctypes.data + 4, address + 4, 4, 16, 3)
gpu.wait()
assert (column == values * [0, 1, 0, 0]).all()

from dataclasses import replace

overlapping = replace(detect_target(), overlaps_launches=True)
plain = compile_program(chain(), detect_target())
with compile_program(chain(), overlapping) as model:
    feed = {"x": rows(3)}
    assert np.array_equal(model.run(None, feed), plain.run(None, feed))
assert cuda_library.installed.overlapped == 2
"""


def tunecli(folder, *arguments, env=None):
    command = [sys.executable, "-m", "tunecli", *arguments]
    with subprocess.Popen(
        command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        _, errors = process.communicate()
    assert process.returncode == 0, errors
    return process.pid


def tune_straying(folder, *options, env=None):
    """The command's process, and its trials that stray and that do not."""
    (folder / "straying.py").write_text(PLUGIN)
    search = ["--plugin", "straying.py", "--tuner", "grid", "--trials", "6", "-o", "run.jsonl"]
    pid = tunecli(folder, "tune", SPEC, *search, *options, env=env)
    lines = map(json.loads, (folder / "run.jsonl").read_text().splitlines())
    trials = [line for line in lines if line["type"] == "trial"]
    bad = [trial for trial in trials if trial["config"]["stray"]]
    return pid, bad, [trial for trial in trials if trial not in bad]


def assert_faults_cost_only_their_trials(bad, good):
    assert [trial["status"] for trial in bad + good] == ["run_error"] * 3 + ["ok"] * 3
    assert all("CUDA_ERROR" in trial["error"]["message"] for trial in bad)
    assert all(min(trial["times_s"]) > 0 for trial in good)


@pytest.fixture
def two_doubled_gpus(tmp_path):
    """The environment of a process whose NVIDIA bindings call the driver's double."""
    pytest.importorskip("cuda.bindings")
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs a C compiler, to build the double of libcuda.so.1")
    return environment(tmp_path, gpus=2)


def test_the_calls_that_a_small_run_does_not_make_pass_nvidia_s_bindings(two_doubled_gpus):
    subprocess.run([sys.executable, "-c", RARER_CALLS], env=two_doubled_gpus, check=True)


def test_tuning_through_nvidia_s_bindings_survives_illegal_accesses(tmp_path, two_doubled_gpus):
    pid, bad, good = tune_straying(tmp_path, "--target", "cuda", env=two_doubled_gpus)
    assert_faults_cost_only_their_trials(bad, good)
    contexts = [tuple(map(int, path.name.split("-")[1:])) for path in tmp_path.glob("context-*")]
    processes, gpus = zip(*contexts, strict=True)
    assert pid not in processes
    assert set(gpus) == {0, 1}
    assert len(set(processes)) == len(processes) > 2


def test_no_measure_checks_in_the_emulator(tmp_path):
    _, bad, good = tune_straying(tmp_path, "--target", "cuda -arch=sm_90", "--no-measure")
    assert [trial["status"] for trial in bad + good] == ["wrong_answer"] * 3 + ["unmeasured"] * 3
    assert all("out of bounds" in trial["error"]["message"] for trial in bad)
    assert all(trial["checked"] == "emulator" and not trial.get("times_s") for trial in good)


@pytest.mark.gpu
def test_tuning_on_a_gpu_survives_illegal_accesses(tmp_path):
    real_gpu()
    assert_faults_cost_only_their_trials(*tune_straying(tmp_path, "--target", "cuda")[1:])


@pytest.mark.gpu
def test_a_network_is_tuned_compiled_and_run_on_a_gpu(tmp_path):
    real_gpu()
    onnx.save(builtin_network("resnet18").model(), tmp_path / "model.onnx")
    workload = ["model.onnx", "--target", "cuda"]
    tunecli(tmp_path, "tune", *workload, "--time-budget", "30s", "-o", "run.jsonl")
    tunecli(tmp_path, "compile", *workload, "--records", "run.jsonl", "-o", "model.tcm")
    tunecli(tmp_path, "run", "model.tcm", "--profile", "--compare", "model.onnx")
