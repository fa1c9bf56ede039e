"""Activations and the rarer functions of one float, in terms of the primitives."""

import math

from tunecli.graph.lowering.expression import Expr, apply, cast, constant, select
from tunecli.graph.lowering.operators.elementwise import as_float, clip, formula, pointwise
from tunecli.graph.lowering.rules import Call, lowers
from tunecli.graph.lowering.tensor import Tensor

_NO_LONGER_FEELS_ONE = 1e9
"""From here on `x * x + 1` is `x * x`, even in float64, and soon it overflows."""

# GELU is `x * sigmoid(x * p(x * x))`, which unlike `1 + erf` keeps its digits in the negative tail.
# The first polynomial is a fit to the normal distribution, and the second is the tanh form exactly.
# fmt: off
_NORMAL_LOGIT = (
    1.59577091, 0.0726607099, -5.79090813e-05, -0.000114357, 8.80338405e-06, -3.62488682e-07,
    8.68805575e-09, -1.13079616e-10, 6.1549734e-13,
)
# fmt: on
_TANH_LOGIT = (math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715)
_SATURATED_SQUARE = 64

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
formula("Tan")(lambda x: apply("sin", x) / apply("cos", x))
formula("Asin")(lambda x: apply("atan", x / apply("sqrt", (1 - x) * (1 + x))))
formula("Acos")(lambda x: 2 * apply("atan", apply("sqrt", (1 - x) / (1 + x))))
formula("Atanh")(lambda x: (apply("log1p", x) - apply("log1p", -x)) * 0.5)


@formula("Softplus")
def softplus(x: Expr) -> Expr:
    return apply("max", x, 0) + apply("log1p", apply("exp", -apply("abs", x)))


@formula("Mish")
def mish(x: Expr) -> Expr:
    return x * apply("tanh", softplus(x))


@formula("Shrink")
def shrink(x: Expr, *, bias: float, lambd: float) -> Expr:
    real = as_float(x)
    return cast(select(real < -lambd, real + bias, select(real > lambd, real - bias, 0)), x.dtype)


@lowers("Gelu", elementwise=True)
def gelu(call: Call, *, approximate: str = "none") -> Tensor:
    call.require(approximate in ("none", "tanh"))
    if approximate == "none" and call.output_dtype == "float64":
        return pointwise(call, lambda x: x * 0.5 * (1 + apply("erf", x * math.sqrt(0.5))))
    *rest, last = _NORMAL_LOGIT if approximate == "none" else _TANH_LOGIT

    def gated(x: Expr) -> Expr:
        square, slope = apply("min", x * x, _SATURATED_SQUARE), constant(last, x.dtype)
        for coefficient in reversed(rest):
            slope = apply("fma", slope, square, coefficient)
        return x * apply("sigmoid", x * slope)

    return pointwise(call, gated)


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
