"""The bias, residual and activation that are fused into a matmul or a convolution."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from tunecli.ops.special import erf, sigmoid
from tunecli.ops.task import Array, Operand, Shape

Activation: TypeAlias = Literal[
    "none",
    "relu",
    "clip",
    "leaky_relu",
    "sigmoid",
    "tanh",
    "silu",
    "hard_sigmoid",
    "hard_swish",
    "gelu",
    "gelu_tanh",
]

_ACTIVATIONS: dict[Activation, Callable[..., Array]] = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "leaky_relu": lambda x, slope: np.where(x < 0, x * slope, x),
    "sigmoid": sigmoid,
    "tanh": np.tanh,
    "silu": lambda x, slope=1: x * sigmoid(x * slope),
    "hard_sigmoid": lambda x, slope, offset: np.clip(x * slope + offset, 0, 1),
    "hard_swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "gelu": lambda x: 0.5 * x * (1 + erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)),
}


@dataclass(frozen=True)
class Epilogue:
    """`activation(sum + bias)`, with a residual added before or after the activation."""

    bias: bool = False
    residual: Literal["none", "before", "after", "times"] = "none"
    """`times` multiplies by it after the activation, as a gated layer does."""
    activation: Activation = "none"
    parameters: tuple[float, ...] = ()
    """Finite numbers: clip's bounds, leaky_relu's slope, hard_sigmoid's slope and offset, or the
    slope of silu's sigmoid where that is not 1."""

    @property
    def name(self) -> str:
        numbers = (f"{np.float32(number)!s}".removesuffix(".0") for number in self.parameters)
        parts = (
            "bias" if self.bias else "",
            "add" if self.residual == "before" else "",
            "" if self.activation == "none" else self.activation,
            *numbers,
            {"after": "add", "times": "mul"}.get(self.residual, ""),
        )
        return "_".join(part for part in parts if part)

    def operands(self, output: Shape, dtype: str) -> tuple[Operand, ...]:
        """The extra inputs, for an output whose last axis is the channels."""
        bias = [Operand("bias", output[-1:], dtype, constant=True)] if self.bias else []
        residual = [Operand("residual", output, dtype)] if self.residual != "none" else []
        return (*bias, *residual)

    def reference(self, total: Array, inputs: Mapping[str, Array]) -> Array:
        if self.bias:
            total = total + inputs["bias"]
        if self.residual == "before":
            total = total + inputs["residual"]
        total = _ACTIVATIONS[self.activation](total, *self.parameters)
        if self.residual == "times":
            return total * inputs["residual"]
        return total + inputs["residual"] if self.residual == "after" else total
