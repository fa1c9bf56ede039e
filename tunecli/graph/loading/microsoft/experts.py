"""Mixtures of experts: MoE and QMoE."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tunecli.graph.loading.microsoft.blockwise import INT8_ACCURACY, constant_input
from tunecli.graph.loading.microsoft.rewrites import Writer, rewrites
from tunecli.graph.semantics.shape_inference import misfit
from tunecli.ops.grouped_matmul import Codes, GroupedMatmul, unpacked
from tunecli.ops.task import Array

_FLOATS = ("float32", "float16", "bfloat16")
_LARGEST_BLOCK = 256
_ACTIVATIONS = ("relu", "gelu", "silu", "swiglu", "identity")

Layer = Callable[[str, str], str]
"""From float32 `[row, k]` and ids `[row, pick]`, it gives `[row, pick, n]`."""


def _layer(
    w: Writer, weight: Array, bias: str, codes: Codes | None = None, *tables: Array
) -> Layer:
    groups, n, _ = weight.shape
    storage = "" if codes or weight.dtype == np.float32 else weight.dtype.name
    arrays = [weight, *tables]
    if bias:
        arrays.append(constant_input(w, bias, (groups, n), *_FLOATS).astype(np.float32))

    def apply(x: str, ids: str) -> str:
        (rows, k), picks = w.shape(x, 2), w.shape(ids, 2)[1]
        task = GroupedMatmul(rows, picks, k, n, groups, bool(bias), storage, codes)
        # Older files declare the weights with their last two axes swapped.
        w.require(isinstance(picks, int) and task.inputs[2].shape == weight.shape)
        names = (w.emitter.graph.new_constant(w.node.name, array) for array in arrays)
        return w.task(task, (x, ids, *names), (rows, picks, n))

    return apply


def _stack(w: Writer, value: str, *dtypes: str) -> Array:
    w.shape(value, 3)
    return constant_input(w, value, None, *dtypes)


def _quantised_layer(
    w: Writer, inputs: tuple[str, str, str, str], bits: Any, block: int, rounds_input: bool
) -> Layer:
    packed, scales, bias, zero_points = inputs
    w.require(bits in (4, 8) and scales)
    weight = _stack(w, packed, "uint8")
    groups, n, k = *weight.shape[:2], weight.shape[2] * 8 // bits
    if len(w.shape(scales)) == 2:
        block = 0
    elif block < 16 or block.bit_count() > 1 or k % block:
        raise misfit(w.node, w.emitter.graph, "block_size must be a power of two that divides K")
    shape = groups, n, k // block if block else 1
    tables = [constant_input(w, scales, shape, *_FLOATS).astype(np.float32)]
    if zero_points:
        rows, length = (shape[:2], shape[2]) if block else (shape[:1], n)
        given = constant_input(w, zero_points, (*rows, -(-length * bits // 8)), "uint8")
        tables.append(unpacked(given, bits)[..., :length].reshape(shape))
    # A kernel's blocks are no longer than this, so a longer one is several with one scale.
    fine: Any = math.gcd(block, _LARGEST_BLOCK) if block else max(math.gcd(k, _LARGEST_BLOCK), 32)
    if fine != block:
        tables = [table[..., np.arange(0, k, fine) // (block or k)] for table in tables]
    codes = Codes(bits, fine, bool(zero_points), rounds_input and bool(block))
    return _layer(w, weight, bias, codes, *tables)


def _routed(w: Writer, logits: str, k: int, among_picked: bool) -> tuple[str, str]:
    """Each row's `k` experts, and their shares of the softmax."""
    if not 0 < k <= w.shape(logits, 2)[1]:
        raise misfit(w.node, w.emitter.graph, "k must be from 1 to the number of experts")
    logits = w.cast(logits, "float32")
    largest, ids = w.emitter.emit_all(w.node, "TopK", 2, logits, w.integers([k]))
    if among_picked:
        return ids, w.emit("Softmax", largest)
    return ids, w.emit("GatherElements", w.emit("Softmax", logits), ids, axis=1)


def _activated(w: Writer, x: str, kind: str, alpha: float, beta: float, limit: float) -> str:
    if kind == "swiglu":
        rows, width = w.shape(x, 2)
        pairs = w.reshape(x, rows, width // 2, 2)
        gate, linear = (w.reshape(w.cut(pairs, 2, at, 1), rows, width // 2) for at in (0, 1))
        if math.isfinite(limit):
            gate = w.emit("Min", gate, w.number(limit, x))
            linear = w.emit("Clip", linear, w.number(-limit, x), w.number(limit, x))
        swish = w.emit("Mul", gate, w.emit("Sigmoid", w.scaled(gate, alpha)))
        return w.emit("Mul", swish, w.add(linear, w.number(beta, x)))
    if kind == "gelu":
        return w.emit("Gelu", x, approximate="tanh")
    if kind == "silu":
        return w.emit("Mul", x, w.emit("Sigmoid", x))
    return w.emit("Relu", x) if kind == "relu" else x


def _mixture(
    w: Writer,
    x: str,
    route: tuple[str, str],
    layers: tuple[Layer, Layer],
    *,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_limit: float = math.inf,
    swiglu_fusion: int = 0,
    **others: Any,
) -> str:
    w.require(activation_type in _ACTIVATIONS and not any(others.values()))
    w.require(activation_type != "swiglu" or swiglu_fusion == 1)
    w.require(w.dtype(x) in _FLOATS and len(w.shape(x)) in (2, 3))
    (*stack, width), (ids, shares), (up, down) = w.shape(x), route, layers
    rows, picks = math.prod(stack), w.shape(ids)[1]
    w.equal(w.shape(ids)[0], rows, "a row of router_probs for each token")
    hidden = up(w.reshape(w.cast(x, "float32"), rows, width), w.reshape(ids, rows, picks))
    hidden = w.reshape(hidden, rows * picks, w.shape(hidden)[2])
    hidden = _activated(w, hidden, activation_type, activation_alpha, activation_beta, swiglu_limit)
    y = w.reshape(down(hidden, w.reshape(ids, rows * picks, 1)), rows, picks, width)
    y = w.emit("ReduceSum", w.emit("Mul", y, w.reshape(shares, rows, picks, 1)), w.integers([1]))
    return w.cast(w.reshape(y, *stack, width), w.dtype(x))


@rewrites("MoE")
def _experts(
    w: Writer,
    x: str,
    logits: str,
    up: str,
    up_bias: str = "",
    down: str = "",
    down_bias: str = "",
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    **settings: Any,
) -> str:
    w.require(down)
    first, second = (
        _layer(w, _stack(w, weight, *_FLOATS), bias)
        for weight, bias in ((up, up_bias), (down, down_bias))
    )
    route = _routed(w, logits, k, bool(normalize_routing_weights))
    return _mixture(w, x, route, (first, second), **settings)


@rewrites("QMoE")
def _quantised_experts(
    w: Writer,
    x: str,
    logits: str,
    *inputs: str,
    k: int = 1,
    normalize_routing_weights: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    block_size: int = 0,
    accuracy_level: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    **settings: Any,
) -> str:
    """The inputs are three layers' weight, scales and bias, their zero points, and the shares."""
    given = (*inputs, *[""] * 13)
    w.require(quant_type == "int" and weights_prepacked != 1 and given[0] and given[3])
    w.require(not any((*given[6:9], given[11], *given[13:])))
    first, second = (
        _quantised_layer(
            w,
            (given[3 * at], given[3 * at + 1], given[3 * at + 2], given[9 + at]),
            bits or expert_weight_bits,
            block_size,
            accuracy_level == INT8_ACCURACY,
        )
        for at, bits in enumerate((fc1_expert_weight_bits, fc2_expert_weight_bits))
    )
    # On the CPU, ONNX Runtime takes the softmax over the picked experts whatever the flag says.
    ids, shares = _routed(w, logits, k, among_picked=True)
    if given[12]:
        shares = w.emit("GatherElements", w.cast(given[12], "float32"), ids, axis=1)
    if given[12] and normalize_routing_weights:
        total = w.emit("ReduceSum", shares, w.integers([1]))
        zero = w.number(0, total)
        shares = w.emit("Where", w.emit("Equal", total, zero), zero, w.emit("Div", shares, total))
    return _mixture(w, x, (ids, shares), (first, second), **settings)
