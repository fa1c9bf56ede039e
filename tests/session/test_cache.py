import errno
import json
import mmap
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import tunecli
from tests.made_up_logs import tunecli as command
from tests.models import FLOAT, make_model, node
from tests.simulation import SimulatedMachine
from tunecli.artifact.cache import Cache
from tunecli.session.source import SessionSource

X = np.eye(4, dtype=np.float32)


def save(path, value=1.0, **options):
    nodes, shape = [node("MatMul", ["x", "w"], ["y"])], (FLOAT, ["rows", 4])
    onnx.save(make_model(nodes, {"x": shape}, {"y": shape}, w=value * X), path, **options)
    return path


def answer(path):
    return tunecli.InferenceSession(path).run(None, {"x": X})[0][0, 0]


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """One item for each model that is compiled."""
    monkeypatch.chdir(tmp_path)
    calls, compile_model = [], SessionSource._compile
    monkeypatch.setattr(
        SessionSource, "_compile", lambda *given: calls.append(1) or compile_model(*given)
    )
    return calls


def test_the_key_is_the_content_wherever_it_lies(compiled):
    assert [answer(save(name)) for name in ("a.onnx", "b.onnx")] == [1, 1] and len(compiled) == 1
    assert answer(save("a.onnx", 2.0)) == 2


def test_models_are_told_apart_on_a_file_system_without_shared_mappings(compiled, monkeypatch):
    def private_only(descriptor, length, flags=mmap.MAP_SHARED, *others, real=mmap.mmap, **named):
        if descriptor >= 0 and flags == mmap.MAP_SHARED:
            raise OSError(errno.ENODEV, os.strerror(errno.ENODEV))
        return real(descriptor, length, flags, *others, **named)

    monkeypatch.setattr(mmap, "mmap", private_only)
    assert [answer(save("a.onnx")), answer(save("b.onnx", 2.0)), answer("a.onnx")] == [1, 2, 1]
    assert len(compiled) == 2


def test_external_data_is_part_of_the_content(compiled, tmp_path):
    save("a.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    assert answer("a.onnx") == answer("a.onnx") == 1 and len(compiled) == 1
    (tmp_path / "weights").write_bytes((3 * X).tobytes())
    assert answer("a.onnx") == 3
    (tmp_path / "weights").unlink()
    with pytest.raises(tunecli.TunecliError, match="weights"):
        answer("a.onnx")


def test_the_next_session_takes_the_tuned_configs(compiled, monkeypatch):
    def sources():
        return [task.source for task in tunecli.InferenceSession("a.onnx").model.tasks]

    save("a.onnx")
    assert sources() == ["default"]
    with monkeypatch.context() as patch:
        SimulatedMachine(patch)
        patch.setattr("tests.simulation.true_time_s", lambda task, config: 1e-6)
        tunecli.tune("a.onnx", dims={"rows": 4}, trials=2, tuner="random")
    assert sources() == sources() == ["library"] and len(compiled) == 2


def test_tuning_another_model_compiles_nothing_again(compiled, monkeypatch):
    answer(save("a.onnx"))
    with monkeypatch.context() as patch:
        SimulatedMachine(patch)
        patch.setattr("tests.simulation.true_time_s", lambda task, config: 1e-6)
        tunecli.tune("matmul:m=7,k=9,n=11", trials=2, tuner="random")
    assert answer("a.onnx") == 1 and len(compiled) == 1


@pytest.mark.parametrize("suffix", ["tcm", "json"])
def test_a_damaged_entry_is_built_again(compiled, suffix):
    answer(save("a.onnx"))
    for file in Cache().folder.glob(f"*.{suffix}"):
        file.write_bytes(file.read_bytes()[:-20] + bytes(range(20)))
    assert answer("a.onnx") == answer("a.onnx") == 1 and len(compiled) == 2


def test_a_folder_that_cannot_be_written_still_runs(compiled, monkeypatch, caplog):
    monkeypatch.setenv("TUNECLI_CACHE", f"{save('a.onnx')}/cache")
    assert answer("a.onnx") == 1 and "compiled again at the next start" in caplog.text


def test_the_least_recently_used_entry_goes_and_other_files_stay(compiled, monkeypatch):
    def listed():
        entries = json.loads(command("cache", "list", "--json").stdout)["entries"]
        return [os.path.basename(entry["model"]) for entry in entries]

    for age, name in enumerate(("a.onnx", "b.onnx")):
        answer(save(name, age + 1.0))
        os.utime(Cache().folder / Cache().entries()[0].file, (age, age))
    (Cache().folder / "mine.tcm").touch()
    monkeypatch.setenv("TUNECLI_CACHE_LIMIT", str(Cache().entries()[0].bytes * 2.5))
    running = tunecli.InferenceSession("a.onnx")
    answer(save("c.onnx", 3.0))
    assert listed() == ["c.onnx", "a.onnx"] and "2 models" in command("cache", "list").stdout
    assert "Removed 2 models" in command("cache", "clear").stdout
    assert [path.name for path in Cache().folder.iterdir()] == ["mine.tcm"]
    assert running.run(None, {"x": X})[0][0, 0] == 1
    monkeypatch.setenv("TUNECLI_CACHE_LIMIT", "lots")
    assert "such as 500M" in command("cache", "list").stderr


def test_a_full_cache_holds_no_more_files_after_more_models(compiled, monkeypatch):
    answer(save("a.onnx"))
    files_per_model = len(list(Cache().folder.iterdir()))
    monkeypatch.setenv("TUNECLI_CACHE_LIMIT", str(Cache().entries()[0].bytes * 1.5))
    for value in range(2, 8):
        assert answer(save("a.onnx", value)) == value
    assert (
        len(list(Cache().folder.iterdir())) <= 2 * files_per_model and len(Cache().entries()) == 1
    )


def test_processes_that_start_together_compile_once_and_the_others_import_no_compiler(tmp_path):
    """One that has imported ONNX comes late to every lock, so that the others can overtake it."""
    code = """
import sys, time, tunecli
from tunecli.artifact.cache import Cache
building = Cache.building
Cache.building = lambda *given: time.sleep(0.5 * ("onnx" in sys.modules)) or building(*given)
tunecli.InferenceSession(sys.argv[1])
print(bool({"onnx", "ml_dtypes", "xgboost", "tunecli.schedules"} & set(sys.modules)))
"""
    arguments = [sys.executable, "-c", code, save(tmp_path / "a.onnx")]
    processes = [subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert sorted(one.communicate()[0] for one in processes) == ["False\n", "False\n", "True\n"]


def test_a_fork_goes_ahead_while_another_thread_makes_a_session(tmp_path):
    """No hook that runs before ours may take a lock which the compiling thread needs."""
    code = """
import os, sys, threading, tunecli
register, late_hooks = os.register_at_fork, []
def watched(**hooks):
    late_hooks.extend([hooks["before"]] if "before" in hooks else [])
    register(**hooks)
os.register_at_fork = watched
maker = threading.Thread(target=lambda: tunecli.InferenceSession(sys.argv[1]))
maker.start()
while maker.is_alive():
    maker.join(0.1)
    os.waitpid(os.fork() or os._exit(0), 0)
print(late_hooks)
"""
    arguments = [sys.executable, "-c", code, save(tmp_path / "a.onnx")]
    assert subprocess.run(arguments, capture_output=True, text=True, timeout=120).stdout == "[]\n"


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.ENOMEM, "Cannot allocate memory")])
def test_running_out_of_memory_is_explained(error, compiled, monkeypatch):
    def refuse(*_):
        raise error

    answer(save("a.onnx"))
    (entry,) = Cache().folder.glob("*.tcm")
    monkeypatch.setattr("tunecli.artifact.tcm.aligned_zeros", refuse)
    monkeypatch.setattr(SessionSource, "_compile", refuse)
    for model in (entry, save("b.onnx", 2.0)):
        with pytest.raises(tunecli.TunecliError, match="not enough memory"):
            answer(model)
