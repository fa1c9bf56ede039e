import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from tests.made_up_logs import tunecli as command
from tunecli.programs import recorder
from tunecli.programs.launch import recording_environment
from tunecli.workloads.resolve import declared_inputs
from tunecli.workloads.samples.recording import read_recording, sample_files, start_recording
from tunecli.workloads.samples.sources import read_samples

WORKERS = """
import multiprocessing, shutil, tempfile
def work(calls):
    session = ort.InferenceSession(open("large.onnx", "rb").read())
    for _ in range(calls):
        session.run(None, X)
if __name__ == "__main__":
    work(1)
    for method, calls in (("fork", 100), ("spawn", 10)):
        worker = multiprocessing.get_context(method).Process(target=work, args=[calls])
        worker.start()
        worker.join()
    with tempfile.TemporaryDirectory() as folder:
        session = ort.InferenceSession(shutil.copy("small.onnx", folder))
    binding = session.io_binding()
    binding.bind_input("x0", "cpu", 0, np.float32, [5, 32], X["x0"].ctypes.data)
    binding.bind_output("x1")
    session.run_with_iobinding(binding)
"""


def test_every_process_is_recorded_and_a_model_without_a_lasting_file_is_copied(program):
    result = command("record", "-o", "calls", "--", *program(WORKERS))
    assert result.exit_code == 0 and "guard it like that data" in result.stderr
    models = {model.name: model for model in read_recording(Path("calls"))}
    assert {name: model.count for name, model in models.items()} == {"model": 111, "small": 1}
    for model in models.values():
        model.require_unchanged()
        assert np.array_equal(np.load(sample_files(model.folder)[0])["x0"], np.eye(5, 32))
    assert Path("calls").stat().st_mode & 0o077 == 0
    assert "--append" in command("record", "-o", "calls", "--", "true").stderr


def test_a_kill_leaves_a_recording_that_can_be_tuned(program):
    code = "import os\nort.InferenceSession('small.onnx').run(None, X)\nos.kill(os.getpid(), 9)"
    result = command("record", "-o", "calls", "--", *program(code))
    assert result.exit_code == 137 and "the calls until then can be tuned" in result.stderr
    (model,) = read_recording(Path("calls"))
    assert len(read_samples(model.folder, declared_inputs("small.onnx")).kept) == 1


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["no-such-program"], 2, "there is no such program"),
        (["false"], 1, "exited with code 1; no call was recorded"),
        (["true"], 2, "made no ONNX Runtime session"),
    ],
)
def test_a_command_that_records_nothing_says_why(words, code, message):
    result = command("record", "-o", "calls", "--", *words)
    assert result.exit_code == code and message in result.stderr


def test_only_new_calls_replace_a_recording_or_count_as_added(record, program):
    def counts():
        return {model.name: model.count for model in read_recording(Path("calls"))}

    record(small=1.0)
    Path("calls/web").mkdir()
    Path("calls/web/model.json").write_text("mine")
    assert command("record", "-o", "calls", "--append", "--", "true").exit_code == 2
    failing = program("ort.InferenceSession('small.onnx')\nraise SystemExit(3)")
    assert command("record", "-o", "calls", "--overwrite", "--", *failing).exit_code == 3
    assert counts() == {"small": 18}
    working = program("ort.InferenceSession('large.onnx').run(None, X)")
    assert command("record", "-o", "calls", "--overwrite", "--", *working).exit_code == 0
    assert counts() == {"large": 1} and not list(Path("calls").rglob("small*"))
    assert Path("calls/web/model.json").read_text() == "mine"


def test_an_empty_folder_that_exists_is_made_private_too():
    Path("calls").mkdir(0o755)
    start_recording(Path("calls"), overwrite=False, append=False)
    assert Path("calls").stat().st_mode & 0o077 == 0


def test_an_input_that_cannot_be_written_does_not_break_the_program(tmp_path, caplog):
    start_recording(tmp_path / "calls", overwrite=False, append=False)
    writer = recorder.recorder_for(tmp_path / "calls", "words.onnx", 0)
    writer.add({"x0": np.array([b"\xc3\xa9"], object)}, 1e-3)
    assert "records no more calls" in caplog.text


def test_a_folder_of_other_files_is_left_alone():
    assert "is no recording" in command("record", "-o", ".", "--overwrite", "--", "true").stderr


def test_another_process_keeps_its_sitecustomize_and_imports_nothing(monkeypatch, tmp_path):
    Path("sitecustomize.py").write_text("print('mine')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    code = "import sys; print({'tunecli', 'numpy'} & set(sys.modules))"
    environment = recording_environment(tmp_path / "calls")
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed == "mine\nset()\n"


def test_the_samples_are_bounded_and_even_while_every_call_counts(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(recorder, "MOST_SAMPLES", 40)
    start_recording(tmp_path / "calls", overwrite=False, append=False)
    writer = recorder.recorder_for(tmp_path / "calls", "small.onnx", 0)
    for call in range(1000):
        writer.add({"x0": np.full((1 + call % 2, 32), call, np.float32)}, 1e-3)
    writer.finish()
    (model,) = read_recording(tmp_path / "calls")
    files = sample_files(model.folder)
    kept = [np.load(path)["x0"][0, 0] for path in files]
    assert len(kept) == 40 and min(kept) < 500 < max(kept)
    files[0].write_bytes(b"")
    samples = read_samples(model.folder, declared_inputs("small.onnx"))
    assert len(samples.kept) == 39 and samples.counts == (500, 500)
    assert "1 of the samples cannot be used" in caplog.text


@pytest.mark.parametrize(("bookkeeping_s", "left_s"), [(0, 5.02), (3, 2.02), (50, 1.02)])
def test_hashing_and_counting_take_from_the_samples_time_but_leave_some(
    monkeypatch, bookkeeping_s, left_s
):
    clock = SimpleNamespace(monotonic=lambda: 100.0, process_time=lambda: 100.0)
    monkeypatch.setattr(recorder, "time", clock)
    allowance = recorder._Allowance()
    allowance.sampling_s, allowance.bookkeeping_s = 1.0, bookkeeping_s
    assert allowance.left_s() == pytest.approx(left_s)


def test_a_changed_model_is_refused_even_if_only_its_external_data_is(record):
    options = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(onnx.load("small.onnx"), "small.onnx", **options)
    record(small=1.0)
    Path("weights").write_bytes(bytes(32 * 8 * 4))
    result = command("tune", "calls", "-o", "run.jsonl")
    assert result.exit_code == 2 and "small.onnx has changed" in result.stderr
    Path("small.onnx").unlink()
    assert "is gone" in command("tune", "calls", "-o", "run.jsonl").stderr
    assert not Path("run.jsonl").exists()
