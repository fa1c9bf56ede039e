import numpy as np
import pytest
from onnx import helper

from tests import models
from tests.models import FLOAT, INT64, assert_close, expected_outputs, node
from tunecli import backend
from tunecli.errors import InputError, TargetError, UnsupportedError

X = np.arange(-3, 3, dtype=np.float32)


def test_inputs_and_outputs_go_by_position_or_by_name():
    inputs = {"x": np.linspace(-1, 1, 60, dtype=np.float32).reshape(5, 12)}
    expected, prepared = expected_outputs(models.dense(), inputs), backend.prepare(models.dense())
    assert_close(prepared.run([inputs["x"]]), expected)
    assert_close([prepared.run(inputs)["hidden"]], expected[1:])
    with pytest.raises(InputError, match="takes 1 inputs and 2 were given"):
        prepared.run([inputs["x"]] * 2)


def test_it_raises_rather_than_fall_back():
    with pytest.raises(UnsupportedError, match="Det"):
        backend.prepare(models.with_fallbacks())


def test_only_the_cpu_is_supported():
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA")
    with pytest.raises(TargetError, match="CUDA"):
        backend.prepare(models.dense(), "CUDA")


def test_it_compiles_for_each_shape_but_never_for_the_data(monkeypatch):
    proto = models.make_model(
        [
            node("Neg", ["negated"], ["shape"]),
            node("Reshape", ["x", "shape"], ["folded"]),
            node("Shape", ["folded"], ["same"]),
            node("Relu", ["folded"], ["positive"]),
            node("Expand", ["positive", "same"], ["y"]),
        ],
        {"x": (FLOAT, ["n"]), "negated": (INT64, [2])},
        {"y": (FLOAT, [None, None])},
    )
    compiled_inputs, compile_program = [], backend.compile_program

    def counting(program, *arguments, **options):
        compiled_inputs.append(program.inputs)
        return compile_program(program, *arguments, **options)

    monkeypatch.setattr(backend, "compile_program", counting)
    prepared = backend.prepare(proto)
    for x, shape in [(X, [2, 3]), (X, [3, 2]), (-X, [2, 3]), (X[:4], [2, 2])]:
        assert np.array_equal(
            prepared.run([x, -np.array(shape)])[0], np.maximum(x, 0).reshape(shape)
        )
    assert compiled_inputs == [("x", "negated")] * 2


def test_data_that_decides_a_shape_is_read_by_generated_code():
    proto = models.make_model(
        [
            node("NonZero", ["x"], ["places"]),
            node("ReduceMax", ["places", "axis"], ["last"], keepdims=0),
            node("ConstantOfShape", ["last"], ["y"]),
        ],
        {"x": (FLOAT, [6])},
        {"y": (FLOAT, [None])},
        axis=np.array([1]),
    )
    assert backend.run_model(proto, [X])[0].shape == (np.flatnonzero(X)[-1],)


def test_an_input_that_must_be_a_constant_is_compiled_for():
    proto = models.make_model(
        [node("ReduceSum", ["x", "axes"], ["y"], keepdims=0)],
        {"x": (FLOAT, [2, 3]), "axes": (INT64, [1])},
        {"y": (FLOAT, [None])},
    )
    prepared, x = backend.prepare(proto), X.reshape(2, 3)
    for axis in (0, 1):
        assert np.allclose(prepared.run([x, np.array([axis])])[0], x.sum(axis))


def test_a_sequence_input_is_refused_by_name():
    proto = models.make_model(
        [node("SequenceInsert", ["list", "x"], ["y"])], {"x": (FLOAT, ["n"])}, {"y": (FLOAT, None)}
    )
    proto.graph.input.append(helper.make_tensor_sequence_value_info("list", FLOAT, None))
    with pytest.raises(UnsupportedError, match="'list' is not a tensor"):
        backend.prepare(proto)


def test_an_empty_input_may_decide_a_shape():
    reduce = node("ReduceSum", ["x", "axes"], ["y"], keepdims=0)
    assert backend.run_node(reduce, [X, np.zeros(0, np.int64)])[0] == X.sum()


def test_one_node_runs_alone():
    assert backend.run_node(node("Add", ["a", "b"], ["c"]), [X, X])[0].tolist() == (2 * X).tolist()
