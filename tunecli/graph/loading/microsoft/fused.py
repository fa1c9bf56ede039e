"""Norms, activations and products with their neighbours fused in. The passes fuse them again."""

from collections.abc import Sequence
from typing import Any

from tunecli.graph.loading.microsoft.rewrites import Writer, rewrites

_PARAMETERS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "HardSwish", "Softplus", "Softsign"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}
_WINDOW = {"auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"}


def _norm_of_sum(
    w: Writer, op_type: str, terms: Sequence[str], *parameters: str, epsilon: float
) -> tuple[str, str]:
    """The norm and the sum. A sum that overflows float16 still has a norm that does not."""
    dtype = w.dtype(terms[0])
    wide = "float32" if dtype == "float16" else dtype
    total = w.add(*(w.cast(term, wide) for term in terms if term))
    y = w.emit(op_type, total, *(x and w.cast(x, wide) for x in parameters), epsilon=epsilon)
    return w.cast(y, dtype), w.cast(total, dtype)


@rewrites("LayerNormalization", domain="")
def _layer_norm(
    w: Writer, *inputs: str, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[str]:
    """The optimiser writes it in opsets from before ONNX had it."""
    count = len(w.node.outputs)
    settings = {"axis": axis, "epsilon": epsilon, "stash_type": stash_type}
    return list(w.emitter.emit_all(w.node, "LayerNormalization", count, *inputs, **settings))


@rewrites("SimplifiedLayerNormalization", domain="")
def _rms_norm(
    w: Writer, x: str, scale: str, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> str:
    return w.emit("RMSNormalization", x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)


@rewrites("SkipLayerNormalization")
def _skip_layer_norm(
    w: Writer,
    x: str,
    skip: str,
    gamma: str,
    beta: str = "",
    bias: str = "",
    *,
    epsilon: float = 1e-12,
) -> list[str]:
    y, total = _norm_of_sum(w, "LayerNormalization", (x, bias, skip), gamma, beta, epsilon=epsilon)
    return [y, "", "", total]


@rewrites("SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    w: Writer, x: str, skip: str, gamma: str, bias: str = "", *, epsilon: float = 1e-12
) -> list[str]:
    y, total = _norm_of_sum(w, "RMSNormalization", (x, bias, skip), gamma, epsilon=epsilon)
    return [y, "", "", total]


@rewrites("EmbedLayerNormalization")
def embed(
    w: Writer,
    ids: str,
    segment_ids: str = "",
    words: str = "",
    positions: str = "",
    segments: str = "",
    gamma: str = "",
    beta: str = "",
    mask: str = "",
    position_ids: str = "",
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[str]:
    w.require(words and positions and gamma and (segments or not segment_ids))
    batch, length = w.shape(ids, 2)
    terms = (
        w.emit("Gather", words, ids),
        w.emit("Gather", positions, position_ids)
        if position_ids
        else w.cut(positions, 0, 0, length),
        segment_ids and w.emit("Gather", segments, segment_ids),
    )
    if mask:
        kept = w.cast(w.emit("Equal", mask, w.number(1, mask)), "int32")
        lengths = w.emit("ReduceSum", kept, w.integers([1]), keepdims=0)
    else:
        lengths = w.emit("Expand", w.emitter.constant(0, "int32"), w.integers([batch]))
    y, total = _norm_of_sum(w, "LayerNormalization", terms, gamma, beta, epsilon=epsilon)
    return [y, lengths, total]


@rewrites("Gelu", "BiasGelu")
def _gelu(w: Writer, x: str, bias: str = "") -> str:
    return w.emit("Gelu", w.add(x, bias))


@rewrites("FastGelu")
def _fast_gelu(w: Writer, x: str, bias: str = "") -> str:
    return w.emit("Gelu", w.add(x, bias), approximate="tanh")


@rewrites("QuickGelu")
def _quick_gelu(w: Writer, x: str, *, alpha: float = 1.702) -> str:
    return w.emit("Mul", x, w.emit("Sigmoid", w.scaled(x, alpha)))


@rewrites("FusedMatMul", "TransposeMatMul")
def _matmul(w: Writer, a: str, b: str, *, alpha: float = 1.0, **turns: int) -> str:
    w.require(turns.keys() <= {"transA", "transB", "transBatchA", "transBatchB"})

    def operand(value: str, letter: str) -> str:
        order = list(range(len(w.shape(value))))
        if turns.get(f"transBatch{letter}"):
            order = [*order[1:-1], 0, order[-1]]
        if turns.get(f"trans{letter}"):
            order[-2:] = order[-2:][::-1]
        return w.transpose(value, *order)

    # A product may be beyond the range of float16 until it is scaled.
    dtype = "float32" if w.dtype(a) == "float16" and alpha != 1 else w.dtype(a)
    product = w.emit("MatMul", w.cast(operand(a, "A"), dtype), w.cast(operand(b, "B"), dtype))
    return w.cast(w.scaled(product, alpha), w.dtype(a))


@rewrites("FusedGemm")
def _gemm(w: Writer, *inputs: str, activation: str = "", **settings: Any) -> str:
    names = _PARAMETERS.get(activation, ())
    given = {name: settings.pop(key) for name in names if (key := f"activation_{name}") in settings}
    w.require(
        activation in _PARAMETERS and settings.keys() <= {"alpha", "beta", "transA", "transB"}
    )
    return w.emit(activation, w.emit("Gemm", *inputs, **settings), **given)


@rewrites("FusedConv")
def _convolution(
    w: Writer,
    x: str,
    weight: str,
    bias: str = "",
    residual: str = "",
    *,
    activation: str = "",
    activation_params: tuple[float, ...] = (),
    **window: Any,
) -> str:
    w.require(window.keys() <= _WINDOW and activation in ("", "Clip", *_PARAMETERS))
    y = w.add(w.emit("Conv", x, weight, bias, **window), residual)
    if activation == "Clip":
        return w.emit("Clip", y, *(w.number(limit, y) for limit in activation_params[:2]))
    if not activation:
        return y
    return w.emit(
        activation, y, **dict(zip(_PARAMETERS[activation], activation_params, strict=False))
    )
