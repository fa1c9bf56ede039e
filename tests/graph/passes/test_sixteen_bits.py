"""Models in float16 and bfloat16 keep their weights and their cache that wide on the CPU."""

import tracemalloc
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto

import tunecli
from tests.graph.import_harness import CPU, Sketch, assert_close, compiled, run_peer
from tests.kernel_harness import assert_matches_reference, host_targets, random_config
from tunecli.graph.loading.load import load_graph
from tunecli.graph.pipeline import prepare
from tunecli.graph.precision.layers import Layers
from tunecli.graph.semantics.tensors import all_finite, element_type
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.matmul import Matmul

both = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
TOLERANCES = {"float16": 3e-3, "bfloat16": 2e-2}


def decoder(dtype, computed):
    """Its numbers are those of `dtype`, and it is written in `computed`."""
    m = Sketch(18, computed)

    def weight(*shape):
        return (m.rng.standard_normal(shape) / 8).astype(dtype).astype(computed)

    def heads(x):
        split = m.Reshape(m.MatMul(x, weight(64, 64)), [0, 0, 4, 16])
        return m.Transpose(split, perm=(0, 2, 1, 3))

    ids = m.feed(np.int64([[3, 1, 4]]), (1, "new"))
    past = [m.feed(np.zeros((1, 4, 0, 16), computed), (1, 4, "past", 16)) for _ in "kv"]
    table = m.constant(weight(50, 64) * np.array(8, computed))
    x = m.Gather(table, ids)
    k, v = (m.Concat(earlier, heads(x), axis=2) for earlier in past)
    scores = m.Mul(m.MatMul(heads(x), m.Transpose(k, perm=(0, 1, 3, 2))), 0.25)
    weights = m.Cast(m.Softmax(m.Cast(scores, to=1)), to=element_type(computed))
    attended = m.Reshape(m.Transpose(m.MatMul(weights, v), perm=(0, 2, 1, 3)), [-1, 64])
    hidden = m.Relu(m.Gemm(attended, weight(96, 64), weight(96), transB=1))
    y = m.Add(m.Mul(m.MatMul(hidden, weight(96, 64)), weight(64)), x)
    return m.model(m.MatMul(y, m.Transpose(table)), k, v), m.feeds


@both
def test_a_decoder_reads_its_weights_and_its_cache_as_they_are(dtype):
    (narrow, feed), (wide, _) = decoder(dtype, dtype), decoder(dtype, "float32")
    with compiled(narrow) as ours:
        kinds = [kernel.task.partition("_")[0] for kernel in ours.artifact.plan.kernels]
        assert {"append", "attention"} <= {*kinds} and "batch" not in kinds
        matrices = 64 * (3 * 64 + 2 * 96 + 2 * 50)
        assert ours.artifact.weights.size < 2.3 * matrices
        for ids in ([3, 1, 4], [1], [5]):
            feed["x0"] = np.int64([ids])
            outputs = ours.run(None, feed)
            widened = {name: feed[name].astype(np.float32) for name in ("x1", "x2")}
            expected = run_peer(wide, feed | widened)
            assert {output.dtype.name for output in outputs} == {dtype}
            assert_close([x.astype(np.float32) for x in outputs], expected, TOLERANCES[dtype])
            assert np.shares_memory(feed["x1"], outputs[1]) == (len(ids) == 1)
            feed["x1"], feed["x2"] = outputs[1:]


@both
@pytest.mark.parametrize("precision", ["int4", "int8"])
def test_its_layers_round_as_those_of_the_same_numbers_in_float32(dtype, precision):
    weights = []
    for computed in (dtype, "float32"):
        m = Sketch(18, computed)
        values = np.random.default_rng(0).standard_normal((64, 40)).astype(dtype)
        model = m.model(m.MatMul(m.input(2, 64), values.astype(computed)))
        layers = Layers(prepare(load_graph(model), CPU), CPU, deferred=computed == dtype)
        program = layers.program(dict.fromkeys(layers.formats, precision))
        weights.append([np.asarray(array).tobytes() for array in program.constants.values()])
    assert weights[0] == weights[1]


@both
def test_any_config_multiplies_by_the_very_weights(dtype):
    task = Matmul(7, 70, 43, Epilogue(bias=True), storage=dtype)
    for seed in range(3):
        config = random_config(task, host_targets()[0], "direct", seed)
        assert_matches_reference(task, config, host_targets()[0])


def test_a_chip_that_cannot_convert_float16_gets_float32_weights():
    old = replace(CPU, cpu="nehalem", features=("sse4.2",))
    program = prepare(load_graph(decoder("float16", "float16")[0], open_axes=True), old)
    assert not any(task.widens for task in program.tasks() if task.kind == "matmul")


def test_casts_and_comparisons_round_to_bfloat16_as_numpy_does():
    bits = np.random.default_rng(0).integers(1 << 32, size=4096, dtype=np.uint32)
    bits[:6] = 0x3F808000, 0x3F818000, 0x7F7FFFFF, 0x7F800001, 0xFFFFFFFF, 0x00008000
    m = Sketch(21, "bfloat16")
    x = bits.view(np.float32)
    narrow = m.Cast(m.feed(x), to=TensorProto.BFLOAT16)
    same = m.Equal(m.Add(narrow, 1.0), narrow)
    casts = [m.Cast(narrow, to=to) for to in (TensorProto.FLOAT, TensorProto.FLOAT16)]
    with np.errstate(all="ignore"), compiled(m.model(narrow, same, *casts)) as ours:
        rounded = x.astype(ml_dtypes.bfloat16)
        wide = rounded.astype(np.float32)
        expected = wide, (wide + 1).astype(rounded.dtype) == rounded, wide, wide.astype(np.float16)
        for got, wanted in zip(ours.run(None, m.feeds), expected, strict=True):
            np.testing.assert_array_equal(got.astype(wanted.dtype), wanted)


@both
@pytest.mark.parametrize("number", [np.inf, -np.inf, np.nan, -np.nan, -6e4, 6e4])
def test_a_weight_that_is_not_finite_is_noticed(dtype, number):
    assert all_finite(np.array([1, number, -2], dtype)) == np.isfinite(number)


def test_weights_are_rounded_and_packed_one_at_a_time(tmp_path):
    m = Sketch(18, "float16")
    x = m.input(1, 512)
    for _ in range(48):
        x = m.MatMul(x, m.random(512, 512))
    onnx.save(m.model(x), tmp_path / "model.onnx", save_as_external_data=True)
    tunecli.compile("matmul:m=1,k=64,n=64", precision="int4", library=False)
    tracemalloc.start()
    tunecli.compile(tmp_path / "model.onnx", precision="int4", library=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # The packed weights are mapped memory, which this does not count. All codes would take 12 MB.
    assert peak < 9 << 20
