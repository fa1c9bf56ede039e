"""Each rewrite of one of ONNX Runtime's own operators, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.graph.import_harness import (
    CPU,
    Sketch,
    assert_close,
    check_calls,
    compiled,
    interpret,
    run_peer,
    tasks,
)
from tests.graph.lowering.running import interpreted
from tunecli.graph.loading.load import load_graph
from tunecli.graph.pipeline import optimise

MASK = np.int32([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]])
IDS = np.int32([[3, 1, 4, 1, 5], [2, 6, 5, 3, 5]])
LOWEST = float(np.finfo(np.float32).min)
SCALE, ZERO = np.float32(0.037), np.uint8(121)
OUT = (np.float32(0.051), np.uint8(117))


def ms(m, op_type, *inputs, **attributes):
    return getattr(m, op_type)(*inputs, domain="com.microsoft", **attributes)


def codes(m, *shape, dtype="uint8"):
    low = -64 if dtype == "int8" else 0
    return m.rng.integers(low, low + (128 if low else 256), shape).astype(dtype)


def quantised(m, *shape):
    return m.feed(codes(m, *shape)), SCALE, ZERO


def scales(m, *shape):
    return np.abs(m.random(*shape)) / 100 + np.float32(0.001)


def attention(m, *more, **settings):
    weights = m.random(8, 24) / 3, m.random(24)
    return ms(m, "Attention", m.input(2, 5, 8), *weights, *more, num_heads=2, **settings)


def multi_head(m, *more, **settings):
    inputs = m.input(2, 3, 8), m.input(2, 5, 8), m.input(2, 5, 8)
    return ms(m, "MultiHeadAttention", *inputs, *more, num_heads=2, **settings)


def rotary(m, x, positions, half, **settings):
    tables = m.random(9, half), m.random(9, half)
    return ms(m, "RotaryEmbedding", x, m.feed(np.int64(positions)), *tables, **settings)


def skip(m, op_type, *parameters):
    y, _, _, total = ms(m, op_type, m.input(2, 3, 8), m.input(2, 3, 8), *parameters, outputs=4)
    m.nodes[-1].output[1:3] = ["", ""]
    return y, total


def embedding(m, *more):
    tables = m.random(7, 8), m.random(9, 8), m.random(2, 8), m.random(8), m.random(8)
    return ms(m, "EmbedLayerNormalization", m.feed(IDS), m.feed(MASK), *tables, *more, outputs=3)


def quantised_embedding(m):
    tables = (codes(m, *shape) for shape in ((7, 8), (9, 8), (2, 8), (8,), (8,)))
    inputs = m.feed(IDS), m.feed(MASK), *tables, m.feed(MASK), *[SCALE] * 5, *[ZERO] * 5
    return ms(m, "QEmbedLayerNormalization", *inputs, outputs=2)


def quantised_lstm(m, *columns):
    weights = codes(m, 2, 5, 12, dtype="int8"), codes(m, 2, 3, 12, dtype="int8")
    steps = [scales(m, 2, *columns), np.zeros((2, *columns), np.int8)] * 2
    inputs = m.input(4, 1, 5), *weights, m.random(2, 24), "", "", "", "", *steps
    settings = {"hidden_size": 3, "direction": "bidirectional", "outputs": 3}
    return ms(m, "DynamicQuantizeLSTM", *inputs, **settings)


def quantised_gemm(m, *output):
    weight = codes(m, 4, 6, dtype="int8"), scales(m, 4), np.zeros(4, np.int8)
    bias = np.int32([90, -400, 7, 0])
    return ms(m, "QGemm", *quantised(m, 3, 6), *weight, bias, *output, transB=1, alpha=0.5)


# fmt: off
CASES = {
    "Attention": attention,
    "Attention, flags": lambda m: attention(m, m.feed(MASK), scale=0.3),
    "Attention, lengths": lambda m: attention(m, m.feed(np.int32([3, 5]))),
    "Attention, left padding": lambda m: attention(m, m.feed(np.int32([3, 5, 1, 2]))),
    "Attention, each query": lambda m: attention(m, m.feed(np.int32(m.random(2, 5, 5) > -1))),
    "Attention, widths": lambda m: attention(m, qkv_hidden_sizes=[6, 6, 12]),
    "Attention, bias": lambda m: attention(m, "", "", m.input(1, 2, 5, 5), unidirectional=1),
    "Attention, past": lambda m: attention(
        m, "", m.input(2, 2, 2, 3, 4), unidirectional=1, outputs=2),
    "Attention, causal behind padding": lambda m: attention(
        m, m.feed(MASK), unidirectional=1, mask_filter_value=LOWEST),
    "MultiHeadAttention, causal over more keys": lambda m: multi_head(m, unidirectional=1),
    "MultiHeadAttention": lambda m: multi_head(m, m.random(24), m.feed(MASK), m.input(2, 1, 3, 5)),
    "MultiHeadAttention, lengths": lambda m: multi_head(m, "", m.feed(np.int32([3, 5]))),
    "MultiHeadAttention, cached": lambda m: ms(
        m, "MultiHeadAttention", m.input(2, 3, 8), m.input(2, 2, 5, 4), m.input(2, 2, 5, 4),
        m.random(24), num_heads=2),
    "MultiHeadAttention, past": lambda m: ms(
        m, "MultiHeadAttention", *(m.input(2, 3, 8) for _ in "qkv"), m.random(24), "", "",
        m.input(2, 2, 4, 4), m.input(2, 2, 4, 4), num_heads=2, unidirectional=1, outputs=3),
    "RotaryEmbedding": lambda m: rotary(m, m.input(2, 5, 8), IDS, 2),
    "RotaryEmbedding, offset": lambda m: rotary(m, m.input(2, 3, 5, 4), [2], 2, interleaved=1),
    "RotaryEmbedding, part": lambda m: rotary(
        m, m.input(2, 5, 16), IDS, 2, num_heads=2, rotary_embedding_dim=4),
    "EmbedLayerNormalization": lambda m: embedding(m, m.feed(np.sort(MASK)[:, ::-1].copy())),
    "EmbedLayerNormalization, positions": lambda m: embedding(m, "", m.feed(IDS)),
    "SkipLayerNormalization": lambda m: skip(m, "SkipLayerNormalization", *m.random(3, 8)),
    "SkipSimplified": lambda m: skip(m, "SkipSimplifiedLayerNormalization", *m.random(2, 8)),
    "SimplifiedLayerNormalization": lambda m: m.SimplifiedLayerNormalization(
        m.input(2, 8), m.random(8), epsilon=0.1),
    "LayerNormalization": lambda m: m.LayerNormalization(m.input(2, 8), *m.random(2, 8)),
    "Gelu": lambda m: ms(m, "Gelu", m.input(9)),
    "BiasGelu": lambda m: ms(m, "BiasGelu", m.input(2, 9), m.random(9)),
    "FastGelu": lambda m: ms(m, "FastGelu", m.input(2, 9), m.random(9)),
    "QuickGelu": lambda m: ms(m, "QuickGelu", m.input(9)),
    "FusedMatMul": lambda m: ms(
        m, "FusedMatMul", m.input(2, 4, 3), m.input(5, 4), transA=1, transB=1, alpha=0.3),
    "FusedMatMul, batch": lambda m: ms(
        m, "FusedMatMul", m.input(3, 2, 4), m.input(5, 2, 4),
        transBatchA=1, transBatchB=1, transB=1),
    "FusedGemm": lambda m: ms(
        m, "FusedGemm", m.input(2, 4), m.random(3, 4), m.random(3),
        transB=1, activation="LeakyRelu", activation_alpha=0.2),
    "FusedConv": lambda m: ms(
        m, "FusedConv", m.input(1, 2, 5, 5), m.random(3, 2, 3, 3), m.random(3), m.input(1, 3, 5, 5),
        pads=[1] * 4, activation="Clip", activation_params=[-1.0, 2.0]),
    "FusedConv, parameters": lambda m: ms(
        m, "FusedConv", m.input(1, 2, 5, 5), m.random(3, 2, 3, 3),
        activation="HardSigmoid", activation_params=[0.1, 0.4]),
    "QuantizeLinear": lambda m: ms(m, "QuantizeLinear", m.input(9), SCALE, ZERO),
    "DequantizeLinear": lambda m: ms(m, "DequantizeLinear", *quantised(m, 9)),
    "QLinearAdd": lambda m: ms(m, "QLinearAdd", *quantised(m, 3, 9), *quantised(m, 9), *OUT),
    "QLinearMul": lambda m: ms(m, "QLinearMul", *quantised(m, 3, 9), *quantised(m, 9), *OUT),
    "QLinearSigmoid": lambda m: ms(m, "QLinearSigmoid", *quantised(m, 19), SCALE / 4, ZERO),
    "QLinearLeakyRelu": lambda m: ms(m, "QLinearLeakyRelu", *quantised(m, 19), *OUT, alpha=0.3),
    "QLinearSoftmax": lambda m: ms(
        m, "QLinearSoftmax", *quantised(m, 2, 3, 4), np.float32(1 / 256), np.uint8(0),
        axis=1, opset=13),
    "QLinearSoftmax, old": lambda m: ms(
        m, "QLinearSoftmax", *quantised(m, 2, 3, 4), np.float32(1 / 256), np.uint8(0),
        axis=1, opset=11),
    "QLinearGlobalAveragePool": lambda m: ms(
        m, "QLinearGlobalAveragePool", *quantised(m, 1, 4, 5, 3), *OUT, channels_last=1),
    "QLinearAveragePool": lambda m: ms(
        m, "QLinearAveragePool", *quantised(m, 1, 2, 5, 6), *OUT,
        kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]),
    "QLinearAveragePool, overhanging": lambda m: ms(
        m, "QLinearAveragePool", *quantised(m, 1, 2, 5, 6), *OUT,
        kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2], ceil_mode=1, count_include_pad=1),
    "QLinearConcat": lambda m: ms(
        m, "QLinearConcat", *OUT, *quantised(m, 2, 3), *quantised(m, 2, 4), axis=1),
    "QLinearWhere": lambda m: ms(
        m, "QLinearWhere", m.feed(MASK > 0), *quantised(m, 2, 5), *quantised(m, 2, 5), *OUT),
    "QLinearConv": lambda m: ms(
        m, "QLinearConv", *quantised(m, 1, 5, 5, 2), codes(m, 3, 2, 3, 3, dtype="int8"),
        scales(m, 3), np.zeros(3, np.int8), *OUT, np.int32([5, -90, 0]), channels_last=1),
    "NhwcMaxPool": lambda m: ms(
        m, "NhwcMaxPool", m.feed(codes(m, 1, 5, 6, 2)), kernel_shape=[2, 3]),
    "QGemm": quantised_gemm,
    "QGemm, to integers": lambda m: quantised_gemm(m, *OUT),
    "MatMulIntegerToFloat": lambda m: ms(
        m, "MatMulIntegerToFloat", m.feed(codes(m, 2, 3, 6)), codes(m, 6, 4, dtype="int8"),
        SCALE, scales(m, 4), ZERO, np.zeros(4, np.int8), m.random(4)),
    "DynamicQuantizeMatMul": lambda m: ms(
        m, "DynamicQuantizeMatMul", m.input(2, 3, 6), codes(m, 6, 4), SCALE, ZERO, m.random(4)),
    "QAttention": lambda m: ms(
        m, "QAttention", m.feed(codes(m, 2, 5, 8)), codes(m, 8, 24, dtype="int8"), m.random(24),
        SCALE, scales(m, 24) / 4, m.feed(MASK), ZERO, np.zeros(24, np.int8), num_heads=2),
    "QEmbedLayerNormalization": quantised_embedding,
    "DynamicQuantizeLSTM": quantised_lstm,
    "DynamicQuantizeLSTM, by column": lambda m: quantised_lstm(m, 12),
}
# fmt: on


@pytest.mark.parametrize("case", CASES)
def test_an_operator_becomes_standard_ones(case):
    m = Sketch(14)
    outputs = CASES[case](m)
    model = m.model(*([outputs] if isinstance(outputs, str) else outputs))
    graph = load_graph(model)
    assert not any(node.domain for node in graph.nodes)
    for got, wanted in zip(interpret(graph, m.feeds), run_peer(model, m.feeds), strict=True):
        if wanted.dtype == np.uint8:
            # ONNX Runtime rounds a table or a combined scale, and so may land on the next code.
            assert got.dtype == wanted.dtype
            np.testing.assert_allclose(got.astype(int), wanted, atol=1)
        else:
            assert_close([got], [wanted])


def test_attention_is_fused_again():
    m = Sketch()
    graph = optimise(load_graph(m.model(attention(m, m.feed(MASK)))), CPU)
    assert [task.kind for task in tasks(graph)] == ["matmul", "attention"]


def test_a_mask_of_open_length_holds_ends_or_both_ends_and_starts():
    m = Sketch()
    mask = m.feed(np.int32([5, 3]), ("limits",))
    model = m.model(attention(m, mask))
    with compiled(model) as ours:
        for limits in ([5, 3], [5, 3, 1, 0]):
            feeds = m.feeds | {mask: np.int32(limits)}
            assert_close(ours.run(None, feeds), run_peer(model, feeds))


def test_a_row_of_padding_alone_is_finite_in_float16():
    m = Sketch(dtype="float16")
    model = m.model(attention(m, m.feed(MASK * np.int32([[0], [1]])), mask_filter_value=LOWEST))
    with compiled(model) as ours:
        assert np.isfinite(ours.run(None, m.feeds)[0]).all()


def huge(m, *shape):
    return m.feed(np.float16(m.rng.uniform(4e4, 6e4, shape)))


# fmt: off
BEYOND_FLOAT16 = {
    "SkipLayerNormalization": lambda m: ms(
        m, "SkipLayerNormalization", huge(m, 2, 3, 8), huge(m, 2, 3, 8), *m.random(3, 8)),
    "SkipSimplified": lambda m: ms(
        m, "SkipSimplifiedLayerNormalization", huge(m, 2, 3, 8), huge(m, 2, 3, 8), m.random(8)),
    "EmbedLayerNormalization": lambda m: ms(
        m, "EmbedLayerNormalization", m.feed(IDS), "", huge(m, 7, 8), huge(m, 9, 8), "",
        *m.random(2, 8), outputs=2)[0],
    "FusedMatMul": lambda m: ms(m, "FusedMatMul", huge(m, 2, 4), huge(m, 4, 3), alpha=1e-7),
    "FusedGemm": lambda m: ms(
        m, "FusedGemm", huge(m, 2, 4), huge(m, 4, 3), alpha=1e-7, activation="Relu"),
    "MultiHeadAttention": lambda m: ms(
        m, "MultiHeadAttention", *(huge(m, 1, 3, 8) for _ in "qkv"), num_heads=1),
}
# fmt: on


@pytest.mark.parametrize("case", BEYOND_FLOAT16)
def test_a_value_inside_a_fused_operator_may_be_beyond_float16(case):
    half, single = Sketch(dtype="float16"), Sketch()
    model = half.model(BEYOND_FLOAT16[case](half))
    output = BEYOND_FLOAT16[case](single)
    single.feeds = {
        name: x.astype(np.float32) if x.dtype == np.float16 else x for name, x in half.feeds.items()
    }
    (wanted,) = run_peer(single.model(output), single.feeds)
    with compiled(model) as ours:
        assert_close(ours.run(None, half.feeds), [wanted.astype(np.float16)], 4e-3)


def test_a_past_counts_without_a_present():
    """ONNX Runtime then reads memory that it never set, so its form with a present is the judge."""
    models = []
    for outputs in (1, 3):
        m = Sketch()
        inputs = (
            *(m.input(2, 3, 8) for _ in "qkv"),
            "",
            "",
            "",
            *(m.input(2, 2, 4, 4) for _ in "kv"),
        )
        ms(m, "MultiHeadAttention", *inputs, num_heads=2, unidirectional=1, outputs=outputs)
        models.append(m.model(m.nodes[-1].output[0]))
    assert_close(interpreted(models[0], m.feeds), run_peer(models[1], m.feeds))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_quantised_gather_gives_zeros_out_of_range(axis):
    m = Sketch(21)
    shape, indices = (5, 5, 32), m.feed(np.int64([[1, 7, -9], [-5, 4, 5]]))
    data = helper.make_tensor("data", TensorProto.UINT4, shape, m.rng.integers(16, size=800))
    m.weights.append(data)
    axes = {"gather_axis": axis, "quantize_axis": 2, "block_size": 16}
    y = ms(m, "GatherBlockQuantized", "data", indices, m.random(5, 5, 2), **axes)
    check_calls(m.model(y), [m.feeds])


@pytest.mark.parametrize(
    "build",
    [
        lambda m: ms(m, "Inverse", m.input(3, 3)),
        lambda m: ms(m, "CDist", m.input(3, 4), m.random(2, 4)),
    ],
)
def test_what_has_no_rewrite_runs_in_onnx_runtime(build):
    m = Sketch()
    model = m.model(m.Neg(y := build(m)))
    model.graph.value_info.append(helper.make_tensor_value_info(y, TensorProto.FLOAT, [None] * 2))
    with compiled(model, fallback=True) as ours:
        assert len(ours.fallback_ops) == 1
        assert_close(ours.run(None, m.feeds), run_peer(model, m.feeds))
