import numpy as np
import onnxruntime
import pytest
from onnx import numpy_helper

from tests.test_decoding import decoder
from tunecli import compile as compile_model
from tunecli.graph.passes import short_weights
from tunecli.ops.task import numpy_type
from tunecli.targets.parse import parse_target
from tunecli.workloads.resolve import load_program


@pytest.mark.parametrize("storage", ["bfloat16", "float16"])
def test_only_a_weight_that_is_exact_in_16_bits_is_stored_so(storage, monkeypatch):
    def storages(target):
        program = load_program(model, None, {}, parse_target(target), open_axes=True)
        return [step.task.name for step in program.kernels() if f"w_{storage}" in step.task.name]

    monkeypatch.setattr(short_weights, "_LEAST_ELEMENTS", 0)
    model = decoder(int4=False)
    matrices = [tensor for tensor in model.graph.initializer if len(tensor.dims) == 2]
    for tensor in matrices:
        weight = numpy_helper.to_array(tensor).astype(numpy_type(storage)).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(weight, tensor.name))
    shortened = storages("llvm -mcpu=haswell")
    weight[-1, -1] = np.nextafter(weight[-1, -1], np.float32(9))
    tensor.CopyFrom(numpy_helper.from_array(weight, tensor.name))
    assert len(storages("llvm -mcpu=haswell")) == len(shortened) - 1 > 0

    ids, past = np.array([[3, 7]]), np.zeros((1, 2, 0, 16), np.float32)
    names = [value.name for value in model.graph.input]
    feed = dict(zip(names, [ids, np.ones_like(ids), np.array([[0, 1]]), past, past], strict=True))
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)[0]
    np.testing.assert_allclose(
        compile_model(model, threads=1).run(None, feed)[0], expected, atol=1e-4
    )
