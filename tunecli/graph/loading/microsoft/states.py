"""Layers that carry a state of fixed size from call to call, as ONNX's operators of their names."""

import math

from tunecli.graph.loading.microsoft.rewrites import Writer, rewrites


@rewrites("CausalConvWithState")
def _causal_convolution(
    w: Writer,
    x: str,
    weight: str,
    bias: str = "",
    past: str = "",
    *,
    activation: str = "none",
    dilation: int = 1,
    ndim: int = 1,
    channels_last: int = 0,
    state_window: int = 0,
) -> list[str]:
    w.require(ndim == 1 and not state_window and len(w.shape(x)) >= 3)
    given = w.shape(x)

    def channels_first(rows: str) -> str:
        batch, length, *channels = w.shape(rows, len(given))
        return w.transpose(w.reshape(rows, batch, length, math.prod(channels)), 0, 2, 1)

    if channels_last:
        x, past = channels_first(x), past and channels_first(past)
    results = w.emitter.emit_all(
        *(w.node, "CausalConvWithState", 2, x, weight, bias, past),
        activation=activation,
        dilation=dilation,
    )
    if not channels_last:
        return list(results)
    return [
        w.reshape(w.transpose(rows, 0, 2, 1), given[0], w.shape(rows)[2], *given[2:])
        for rows in results
    ]


@rewrites("LinearAttention")
def _linear_attention(
    w: Writer,
    query: str,
    key: str,
    value: str,
    past: str = "",
    decay: str = "",
    beta: str = "",
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
    state_window: int = 0,
) -> list[str]:
    """Here the queries and the keys may each have fewer heads than the values."""
    w.require(not state_window and q_num_heads > 0 and kv_num_heads > 0)
    batch, length, width = w.shape(query, 3)
    w.require(isinstance(width, int) and width and width % q_num_heads == 0)
    depth, heads = width // q_num_heads, max(q_num_heads, kv_num_heads)

    def repeated(x: str, wanted: int) -> str:
        own = w.shape(x, 3)[2] // depth
        w.require(isinstance(own, int) and own and wanted % own == 0)
        copies = w.integers([batch, length, own, wanted // own, depth])
        x = w.emit("Expand", w.reshape(x, batch, length, own, 1, depth), copies)
        return w.reshape(x, batch, length, wanted * depth)

    # ONNX Runtime passes over a gate that the rule does not use, which ONNX refuses.
    gates = decay if "gated" in update_rule else "", beta if "delta" in update_rule else ""
    inputs = repeated(query, heads), repeated(key, kv_num_heads), value, past, *gates
    return list(
        w.emitter.emit_all(
            *(w.node, "LinearAttention", 2, *inputs),
            q_num_heads=heads,
            kv_num_heads=kv_num_heads,
            update_rule=update_rule,
            scale=scale,
        )
    )
