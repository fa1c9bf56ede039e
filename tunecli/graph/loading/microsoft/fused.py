"""Norms, activations and products with their neighbours fused in. The passes fuse them again."""

from typing import Any

from tunecli.graph.loading.microsoft.rewrites import Writer, rewrites

_PARAMETERS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "HardSwish", "Softplus", "Softsign"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}
_WINDOW = {"auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"}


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
    total = w.add(x, bias, skip)
    return [w.emit("LayerNormalization", total, gamma, beta, epsilon=epsilon), "", "", total]


@rewrites("SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    w: Writer, x: str, skip: str, gamma: str, bias: str = "", *, epsilon: float = 1e-12
) -> list[str]:
    total = w.add(x, bias, skip)
    return [w.emit("RMSNormalization", total, gamma, epsilon=epsilon), "", "", total]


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
    total = w.add(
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
    return [w.emit("LayerNormalization", total, gamma, beta, epsilon=epsilon), lengths, total]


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

    return w.scaled(w.emit("MatMul", operand(a, "A"), operand(b, "B")), alpha)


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
