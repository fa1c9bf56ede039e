"""The quantiser's operators as ONNX's own, with their weights still integers."""

from dataclasses import replace
from typing import Any

from tunecli.graph.loading.expand.rnn import expand_recurrence
from tunecli.graph.loading.microsoft.attention import attend_packed
from tunecli.graph.loading.microsoft.fused import embed
from tunecli.graph.loading.microsoft.rewrites import Writer, rewrites
from tunecli.graph.semantics.protos import NEWEST_OPSET, find_schema, with_defaults


def _number(w: Writer, value: str) -> str:
    """A scale or zero point for a whole tensor, which may come as a vector of one, as a scalar."""
    return w.reshape(value) if value and w.shape(value) == (1,) else value


def _dequantised(w: Writer, x: str, scale: str, zero: str) -> str:
    return w.emit("DequantizeLinear", x, _number(w, scale), _number(w, zero))


def _quantised(w: Writer, x: str, scale: str, zero: str, like: str) -> str:
    return w.emit("QuantizeLinear", x, _number(w, scale), _number(w, zero) or w.number(0, like))


def _standard(w: Writer, op_type: str, *inputs: str, **attributes: Any) -> str:
    """A standard operator with a node's own attributes, unless it lacks one of them."""
    schema = find_schema(op_type, NEWEST_OPSET, "")
    w.require(schema and attributes.keys() <= schema.attributes.keys())
    return w.emit(op_type, *inputs, **attributes)


def _channels_first(w: Writer, x: str, channels_last: int) -> str:
    last = len(w.shape(x)) - 1
    return w.transpose(x, 0, last, *range(1, last)) if channels_last else x


def _channels_back(w: Writer, x: str, channels_last: int) -> str:
    return w.transpose(x, 0, *range(2, len(w.shape(x))), 1) if channels_last else x


@rewrites("QuantizeLinear", "DequantizeLinear")
def _conversion(w: Writer, x: str, scale: str, zero: str = "", *, axis: int = 1) -> str:
    return w.emit(w.node.op_type, x, scale, zero, axis=axis)


@rewrites("QLinearAdd", "QLinearMul")
def _binary(w: Writer, *inputs: str) -> str:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = (*inputs, *[""] * 8)[:8]
    w.require(a and a_scale and b and b_scale and scale)
    operands = _dequantised(w, a, a_scale, a_zero), _dequantised(w, b, b_scale, b_zero)
    y = w.emit(w.node.op_type.removeprefix("QLinear"), *operands)
    return _quantised(w, y, scale, zero, a)


@rewrites(
    "QLinearAveragePool",
    "QLinearGlobalAveragePool",
    "QLinearLeakyRelu",
    "QLinearSigmoid",
    "QLinearSoftmax",
)
def _unary(
    w: Writer,
    x: str,
    x_scale: str,
    x_zero: str = "",
    scale: str = "",
    zero: str = "",
    *,
    channels_last: int = 0,
    opset: int = NEWEST_OPSET,
    **attributes: Any,
) -> str:
    w.require(scale)
    y = _channels_first(w, _dequantised(w, x, x_scale, x_zero), channels_last)
    if w.node.op_type == "QLinearSoftmax" and opset < 13:
        rows = w.emit("Flatten", y, axis=attributes.pop("axis", -1))
        y = w.reshape(_standard(w, "Softmax", rows, **attributes), *w.shape(x))
    elif attributes.get("ceil_mode") and attributes.get("count_include_pad"):
        y = _over_whole_windows(w, y, attributes)
    else:
        y = _standard(w, w.node.op_type.removeprefix("QLinear"), y, **attributes)
    return _quantised(w, _channels_back(w, y, channels_last), scale, zero, x)


def _over_whole_windows(w: Writer, x: str, window: dict[str, Any]) -> str:
    """Unlike AveragePool, the quantised pool counts the taps that hang over its pads too."""
    plain = _standard(w, "AveragePool", x, **window)
    if window.get("auto_pad", "NOTSET").startswith("SAME"):
        return plain
    shape = w.shape(plain)
    strides = window.get("strides", (1,) * (len(shape) - 2))
    pads = w.integers([0] * (len(shape) + 2) + [stride - 1 for stride in strides])
    y = w.emit("AveragePool", w.emit("Pad", x, pads), **window | {"ceil_mode": 0})
    return w.emit("Slice", y, w.integers([0] * len(shape)), w.integers(shape))


@rewrites("QLinearConcat")
def _concat(w: Writer, scale: str, zero: str, *inputs: str, axis: int) -> str:
    w.require(inputs and len(inputs) % 3 == 0 and all(inputs))
    parts = (_dequantised(w, *inputs[at : at + 3]) for at in range(0, len(inputs), 3))
    return _quantised(w, w.emit("Concat", *parts, axis=axis), scale, zero, zero)


@rewrites("QLinearWhere")
def _where(w: Writer, condition: str, *inputs: str) -> str:
    w.require(len(inputs) == 8 and all(inputs))
    y = w.emit("Where", condition, _dequantised(w, *inputs[:3]), _dequantised(w, *inputs[3:6]))
    return _quantised(w, y, inputs[6], inputs[7], inputs[0])


@rewrites("QLinearConv")
def _convolution(w: Writer, x: str, *inputs: str, channels_last: int = 0, **window: Any) -> str:
    y = _standard(w, "QLinearConv", _channels_first(w, x, channels_last), *inputs, **window)
    return _channels_back(w, y, channels_last)


@rewrites("NhwcMaxPool")
def _max_pool(w: Writer, x: str, **window: Any) -> str:
    return _channels_back(w, _standard(w, "MaxPool", _channels_first(w, x, 1), **window), 1)


@rewrites("QGemm")
def _gemm(w: Writer, *inputs: str, alpha: float = 1.0, **turns: int) -> str:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = (*inputs, *[""] * 9)[:9]
    w.require(a and a_scale and b and b_scale and turns.keys() <= {"transA", "transB"})
    a, b = (
        w.transpose(value, 1, 0) if turns.get(key) else value
        for value, key in ((a, "transA"), (b, "transB"))
    )
    y = w.emit("MatMul", _dequantised(w, a, a_scale, a_zero), _dequantised(w, b, b_scale, b_zero))
    offsets = bias and w.emit("Mul", w.cast(bias, "float32"), w.emit("Mul", a_scale, b_scale))
    y = w.scaled(w.add(y, offsets), alpha)
    return _quantised(w, y, scale, zero, a) if scale else y


@rewrites("MatMulIntegerToFloat")
def _integer_matmul(
    w: Writer,
    a: str,
    b: str,
    a_scale: str,
    b_scale: str,
    a_zero: str = "",
    b_zero: str = "",
    bias: str = "",
) -> str:
    sums = w.cast(w.emit("MatMulInteger", a, b, a_zero, b_zero), w.dtype(a_scale))
    return w.add(w.emit("Mul", sums, w.emit("Mul", a_scale, b_scale)), bias)


@rewrites("DynamicQuantizeMatMul")
def _dynamic_matmul(
    w: Writer, x: str, b: str, b_scale: str, b_zero: str = "", bias: str = ""
) -> str:
    a, a_scale, a_zero = w.emitter.emit_all(w.node, "DynamicQuantizeLinear", 3, x)
    return _integer_matmul(w, a, b, a_scale, b_scale, a_zero, b_zero, bias)


@rewrites("QAttention")
def _attention(
    w: Writer,
    x: str,
    weight: str,
    bias: str,
    x_scale: str,
    weight_scale: str,
    mask: str = "",
    x_zero: str = "",
    weight_zero: str = "",
    past: str = "",
    **settings: Any,
) -> list[str]:
    packed = _integer_matmul(w, x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    return attend_packed(w, packed, mask, past, "", **settings)


@rewrites("QEmbedLayerNormalization")
def _embed(w: Writer, ids: str, segment_ids: str = "", *inputs: str, epsilon: float = 1e-12) -> Any:
    w.require(len(inputs) == 16)
    tables = zip(inputs[:5], inputs[6:11], inputs[11:], strict=True)
    words, positions, segments, gamma, beta = (
        codes and _dequantised(w, codes, scale, zero) for codes, scale, zero in tables
    )
    return embed(
        w, ids, segment_ids, words, positions, segments, gamma, beta, inputs[5], epsilon=epsilon
    )


@rewrites("DynamicQuantizeLSTM")
def _lstm(w: Writer, *inputs: str, **settings: Any) -> list[str]:
    schema = find_schema("LSTM", NEWEST_OPSET, "")
    w.require(len(inputs) == 12 and schema and settings.keys() <= schema.attributes.keys())
    for value in inputs[:3]:
        w.shape(value, 3)

    def multiply(x: str, position: int, direction: int) -> str:
        whole = inputs[position], *inputs[6 + 2 * position : 8 + 2 * position]
        return _dynamic_matmul(
            w, x, *(w.emit("Gather", one, w.integers(direction)) for one in whole)
        )

    weights = (w.transpose(one, 0, 2, 1) for one in inputs[1:3])
    node = replace(
        w.node,
        op_type="LSTM",
        inputs=(inputs[0], *weights, *inputs[3:8]),
        attributes=settings,
        opset=NEWEST_OPSET,
        domain="",
        origins=w.node.op_types,
    )
    results = expand_recurrence(with_defaults(node), w.emitter, multiply)
    w.require(results)
    return results or []
