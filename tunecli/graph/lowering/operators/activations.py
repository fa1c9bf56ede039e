"""Activations and the rarer functions of one float, in terms of the primitives."""

import math

from tunecli.graph.lowering.expression import Expr, apply, cast, select
from tunecli.graph.lowering.operators.elementwise import as_float, clip, formula, pointwise
from tunecli.graph.lowering.rules import Call, lowers
from tunecli.graph.lowering.tensor import Tensor

_NO_LONGER_FEELS_ONE = 1e9
"""From here on `x * x + 1` is `x * x`, even in float64, and soon it overflows."""

formula("Relu")(lambda x: apply("max", x, 0))
formula("PRelu")(lambda x, slope: select(x < 0, x * slope, x))
formula("LeakyRelu")(lambda x, *, alpha: select(x < 0, x * alpha, x))
formula("ThresholdedRelu")(lambda x, *, alpha: select(x > alpha, x, 0))
formula("Elu")(lambda x, *, alpha: select(x < 0, apply("expm1", x) * alpha, x))
formula("Selu")(lambda x, *, alpha, gamma: select(x < 0, apply("expm1", x) * alpha, x) * gamma)
formula("Celu")(lambda x, *, alpha: select(x < 0, apply("expm1", x / alpha) * alpha, x))
formula("HardSigmoid")(lambda x, *, alpha, beta: clip(x * alpha + beta, 0, 1))
formula("HardSwish")(lambda x: x * clip(x * (1 / 6) + 0.5, 0, 1))
formula("Swish")(lambda x, *, alpha=1.0: x * apply("sigmoid", x * alpha))
formula("Softsign")(lambda x: x / (1 + apply("abs", x)))
formula("Mish")(lambda x: x * apply("tanh", softplus(x)))
formula("Tan")(lambda x: apply("sin", x) / apply("cos", x))
formula("Asin")(lambda x: apply("atan", x / apply("sqrt", (1 - x) * (1 + x))))
formula("Acos")(lambda x: 2 * apply("atan", apply("sqrt", (1 - x) / (1 + x))))
formula("Atanh")(lambda x: (apply("log1p", x) - apply("log1p", -x)) * 0.5)


@formula("Softplus")
def softplus(x: Expr) -> Expr:
    return apply("max", x, 0) + apply("log1p", apply("exp", -apply("abs", x)))


@formula("Shrink")
def shrink(x: Expr, *, bias: float, lambd: float) -> Expr:
    real = as_float(x)
    return cast(select(real < -lambd, real + bias, select(real > lambd, real - bias, 0)), x.dtype)


@lowers("Gelu", elementwise=True)
def gelu(call: Call, *, approximate: str = "none") -> Tensor:
    call.require(approximate in ("none", "tanh"))
    if approximate == "none":
        return pointwise(call, lambda x: x * 0.5 * (1 + apply("erf", x * math.sqrt(0.5))))
    slope = 2 * math.sqrt(2 / math.pi)
    return pointwise(call, lambda x: x * apply("sigmoid", x * (slope + x * x * (slope * 0.044715))))


@formula("Cosh")
def cosh(x: Expr) -> Expr:
    # The square of the half power stays finite for as long as the result does.
    root = apply("exp", apply("abs", x) * 0.5)
    return root * 0.5 * root + 0.5 / (root * root)


@formula("Sinh")
def sinh(x: Expr) -> Expr:
    grown = apply("expm1", apply("abs", x) * 0.5)
    root = grown + 1
    # sinh(x) = 2 sinh(x / 2) cosh(x / 2), with no difference of near-equal numbers.
    size = (grown + select(grown < math.inf, grown / root, 1)) * 0.5 * (root + 1 / root)
    return select(x < 0, -size, size)


@formula("Asinh")
def asinh(x: Expr) -> Expr:
    size = apply("abs", x)
    near = size + size * size / (1 + apply("sqrt", size * size + 1))
    result = _log_of_sum(size, near)
    return select(x < 0, -result, result)


@formula("Acosh")
def acosh(x: Expr) -> Expr:
    return _log_of_sum(x, x - 1 + apply("sqrt", x - 1) * apply("sqrt", x + 1))


def _log_of_sum(x: Expr, near: Expr) -> Expr:
    """`log(1 + near)`, where that tends to `log(2 * x)` as `x` grows."""
    far = x > _NO_LONGER_FEELS_ONE
    result = apply("log1p", select(far, x, near))
    return select(far, result + (math.log(2) - 1 / x), result)
