"""`import tunecli as ort`, held against ONNX Runtime itself."""

import queue
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import tunecli
from tests.models import FLOAT, make_model, node, with_fallbacks
from tunecli.targets.cpu.cores import usable_cores

X = np.arange(12, dtype=np.float32).reshape(3, 4)
both = pytest.mark.parametrize("ort", [tunecli, onnxruntime], ids=lambda module: module.__name__)


def scaled():
    """With named, unnamed and fixed axes, metadata, and an input that has a default."""
    model = make_model(
        [node("Mul", ["x", "scale"], ["y"]), node("Neg", ["extra"], ["z"])],
        {"x": (FLOAT, ["rows", 4]), "extra": (FLOAT, [None]), "scale": (FLOAT, [4])},
        {"y": (FLOAT, ["rows", "columns"]), "z": (FLOAT, [None])},
        scale=np.full(4, 2, np.float32),
    )
    model.producer_name, model.doc_string, model.graph.doc_string = "tests", "A model", "A graph"
    helper.set_model_props(model, {"labels": "a\nb"})
    return model


FEED = {"x": X, "extra": np.ones(2, np.float32)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("session")
    onnx.save(scaled(), folder / "model.onnx")
    return folder


@pytest.fixture
def path(folder, monkeypatch):
    monkeypatch.setenv("TUNECLI_CACHE", str(folder / "cache"))
    return folder / "model.onnx"


def described(session):
    lists = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    meta = session.get_modelmeta()
    return (
        [[(one.name, one.type, one.shape) for one in listed] for listed in lists],
        {name: getattr(meta, name) for name in dir(onnxruntime.ModelMetadata) if name[0] != "_"},
        session.get_providers(),
        session.get_provider_options(),
    )


@pytest.mark.parametrize("rows", [None, 3])
def test_descriptions_are_those_of_onnx_runtime(path, rows):
    def session(ort):
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_free_dimension_override_by_name("of_another_model", 1)
        if rows:
            options.add_free_dimension_override_by_name("rows", rows)
        return ort.InferenceSession(path, options, providers=[("CPUExecutionProvider", {})])

    assert described(session(tunecli)) == described(session(onnxruntime))


def test_every_kind_of_source_gives_the_answer(path, tmp_path):
    tunecli.InferenceSession(path).model.save(compiled := tmp_path / "model.tcm")
    for source in (str(path), path.read_bytes(), scaled(), compiled, compiled.read_bytes()):
        (y,) = tunecli.InferenceSession(source).run(["y"], FEED)
        assert np.array_equal(y, 2 * X)
    with pytest.raises(tunecli.TunecliError, match="from the ONNX file to feed it"):
        tunecli.InferenceSession(compiled).run(None, {**FEED, "scale": X[0]})


@both
def test_an_input_with_a_default_may_be_fed(ort, path):
    session = ort.InferenceSession(path.read_bytes())
    for fed, scale in (({"scale": X[1]}, X[1]), ({}, 2), ({"scale": X[2]}, X[2])):
        assert np.array_equal(session.run([], FEED | fed)[0], scale * X)


@both
def test_values_and_bindings(ort, path):
    session, x, y = ort.InferenceSession(path), X.copy(), np.zeros_like(X)
    value = ort.OrtValue.ortvalue_from_numpy(x)
    facts = value.shape(), value.data_type(), value.element_type(), value.device_name()
    assert facts == ([3, 4], "tensor(float)", FLOAT, "cpu") and value.data_ptr() == x.ctypes.data
    assert np.array_equal(session.run(["y"], {**FEED, "x": value})[0], 2 * X)
    values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in FEED.items()}
    assert np.array_equal(session.run_with_ort_values(["y"], values)[0].numpy(), 2 * X)

    binding = session.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_input("extra", "cpu", 0, np.float32, [2], FEED["extra"].ctypes.data)
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, FLOAT, y.shape, y.ctypes.data)
    value.update_inplace(X + 1)
    session.run_with_iobinding(binding)
    assert np.array_equal(y, 2 * (X + 1))
    assert [one.tolist() for one in binding.copy_outputs_to_cpu()] == [[-1, -1], y.tolist()]

    binding.bind_ortvalue_output("y", value)
    session.run_with_iobinding(binding)
    assert np.array_equal(x, 2 * (X + 1))


def test_run_async_hands_over_results_and_errors(path):
    session, called = tunecli.InferenceSession(path), queue.Queue()
    session.run_async(["y"], FEED, lambda *arguments: called.put(arguments), "mine")
    (y,), user_data, error = called.get(timeout=60)
    assert np.array_equal(y, 2 * X) and (user_data, error) == ("mine", "")
    session.run_async(["y"], {"x": X}, lambda *arguments: called.put(arguments), None)
    assert "'extra'" in called.get(timeout=60)[2]


@both
def test_errors_have_the_names_that_programs_catch(ort, path):
    errors, stopped = ort.capi.onnxruntime_pybind11_state, ort.RunOptions()
    stopped.terminate = True
    with pytest.raises(errors.InvalidArgument):
        ort.InferenceSession(path).run(None, {**FEED, "x": X.astype(np.float64)})
    with pytest.raises(errors.Fail, match="terminate"):
        ort.InferenceSession(path).run(None, FEED, stopped)
    with pytest.raises(errors.NoSuchFile):
        ort.InferenceSession(path.with_name("absent.onnx"))
    with pytest.raises(errors.InvalidProtobuf):
        ort.InferenceSession(b"\xff" * 9)


@pytest.mark.parametrize("feed", [None, [X, X], X], ids=["none", "list", "array"])
def test_a_feed_that_is_no_dict_is_explained_where_an_input_has_a_default(path, feed):
    with pytest.raises(tunecli.errors.InputError, match="inputs go in a dict"):
        tunecli.InferenceSession(path).run(None, feed)


def test_threads_are_honoured_and_a_missing_provider_is_passed_over(path, caplog):
    options = tunecli.SessionOptions()
    options.intra_op_num_threads = 1
    session = tunecli.InferenceSession(path, options, ["CoreMLExecutionProvider"])
    assert session.model.threads == 1 and session.get_providers() == ["CPUExecutionProvider"]
    assert "CoreMLExecutionProvider is passed over" in caplog.text


def test_more_threads_than_cores_are_not_started_for_any_kind_of_file(path, tmp_path):
    options = tunecli.SessionOptions()
    options.intra_op_num_threads = usable_cores() + 2
    tunecli.compile(path, threads=usable_cores() + 2).save(tmp_path / "wide.tcm")
    for file in (path, tmp_path / "wide.tcm"):
        assert tunecli.InferenceSession(file, options).model.threads == usable_cores()


def test_it_has_the_options_of_onnx_runtime_and_refuses_those_that_change_the_answer():
    for name in ("SessionOptions", "RunOptions"):
        ours, theirs = getattr(tunecli, name)(), getattr(onnxruntime, name)()
        for option in ("log_severity_level", "logid"):
            assert getattr(ours, option) == getattr(theirs, option)
        with pytest.raises(AttributeError):
            ours.intra_op_threads = 2
    options = tunecli.SessionOptions()
    for refused in (
        lambda: options.add_initializer("w", None),
        lambda: options.register_custom_ops_library("mine.so"),
        lambda: options.add_session_config_entry("session.load_model_format", "ORT"),
        lambda: tunecli.RunOptions().add_active_adapter(None),
        lambda: tunecli.OrtValue.ortvalue_from_numpy(X, "cuda"),
    ):
        with pytest.raises(tunecli.TunecliError, match=r"tunecli (cannot use|makes)"):
            refused()


@pytest.mark.parametrize("early", ["", "import onnxruntime.capi.onnxruntime_pybind11_state"])
def test_a_swapped_module_serves_a_package_and_still_finds_onnx_runtime_for_fallbacks(
    tmp_path, early
):
    onnx.save(with_fallbacks(), tmp_path / "model.onnx")
    code = f"""
import sys, numpy, tunecli
sys.modules["onnxruntime"] = tunecli
from onnxruntime import InferenceSession
{early}
session = InferenceSession(sys.argv[1])
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
session.run(None, {{one.name: numpy.ones(one.shape, "f4") for one in session.get_inputs()}})
print(session.model.fallback_ops, InvalidArgument.__name__, sys.modules["onnxruntime"].__name__)
"""
    command = [sys.executable, "-c", code, tmp_path / "model.onnx"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == "['Det'] InputError tunecli\n", result.stderr
    assert "in ONNX Runtime" in result.stderr


def test_a_session_that_is_compiling_does_not_stall_the_callers_of_another(path):
    code = """
import sys, threading, numpy, tunecli as ort
from tunecli.targets.forks import no_fork
assert set(ort.__all__) <= set(dir(ort))
session = ort.InferenceSession(sys.argv[1])
def call():
    x = ort.OrtValue.ortvalue_from_numpy(numpy.ones((3, 4), "f4"))
    session.run(None, {"x": x, "extra": numpy.ones(2, "f4")}, ort.RunOptions())
    print(session.model.threads > 0, ort.get_device() in ("CPU", "GPU"))
with no_fork:
    caller = threading.Thread(target=call, daemon=True)
    caller.start()
    caller.join(20)
    assert not caller.is_alive()
"""
    result = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "True True\n"), result.stderr
