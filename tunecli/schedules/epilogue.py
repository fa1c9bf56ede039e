"""A fused epilogue's arithmetic, for any back end."""

import math as constants

from tunecli.ir import math
from tunecli.ir.builder import Builder
from tunecli.ir.values import Value
from tunecli.ops.epilogue import Epilogue


def apply_epilogue(k: Builder, epilogue: Epilogue, biased: Value, residual: Value | None) -> Value:
    """The residual and the activation, on a float32 sum that already holds its bias."""
    if residual is None:
        return _activate(k, epilogue, biased)
    if epilogue.residual == "before":
        return _activate(k, epilogue, biased + residual)
    activated = _activate(k, epilogue, biased)
    return activated * residual if epilogue.residual == "times" else activated + residual


def _activate(k: Builder, epilogue: Epilogue, x: Value) -> Value:
    def clip(value: Value, low: float, high: float) -> Value:
        return k.minimum(k.maximum(value, low), high)

    match epilogue.activation, epilogue.parameters:
        case "none", ():
            return x
        case "relu", ():
            return k.maximum(x, 0)
        case "clip", (low, high):
            return clip(x, low, high)
        case "leaky_relu", (slope,):
            return k.select(x < 0, x * slope, x)
        case "sigmoid", ():
            return math.sigmoid(k, x)
        case "tanh", ():
            return math.tanh(k, x)
        case "silu", ():
            return x * math.sigmoid(k, x)
        case "silu", (slope,):
            return x * math.sigmoid(k, x * slope)
        case "hard_sigmoid", (slope, offset):
            return clip(k.fma(x, slope, offset), 0, 1)
        case "hard_swish", ():
            return x * clip(k.fma(x, 1 / 6, 0.5), 0, 1)
        case "gelu", ():
            half = x * 0.5
            return k.fma(half, math.erf(k, x * constants.sqrt(0.5)), half)
        case "gelu_tanh", ():
            scale = 2 * constants.sqrt(2 / constants.pi)
            return x * math.sigmoid(k, x * k.fma(x * x, 0.044715 * scale, scale))
    raise ValueError(f"{epilogue.activation} does not take {len(epilogue.parameters)} parameters")
