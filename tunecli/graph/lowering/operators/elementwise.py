"""Arithmetic, logic and casts, with broadcasting."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

from tunecli.graph.lowering.expression import (
    Expr,
    apply,
    cast,
    constant,
    from_bfloat16,
    make,
    reduce,
    rounded_to_half,
    select,
    to_bfloat16,
    walk,
)
from tunecli.graph.lowering.indices import Index, Indices, as_value, new_axes, variables
from tunecli.graph.lowering.rules import RULES, Call, Rule, keywords, lowers
from tunecli.graph.lowering.tensor import Tensor
from tunecli.ops.nest import Function

Formula = TypeVar("Formula", bound=Callable[..., Expr])

_LARGEST_SPELT_POWER = 8


def pointwise(call: Call, formula: Callable[..., Expr]) -> Tensor:
    """The formula of the inputs' elements. An input that was left out is None."""
    shape = call.output_shape
    axes, reductions = new_axes(shape), set[Expr]()
    inputs: list[Tensor | None] = []
    for position in range(len(call.node.inputs)):
        if not call.has(position):
            inputs.append(None)
            continue
        tensor = call.lazy(position)
        if tensor.size not in (0, 1):
            call.check_broadcast(position, shape)
        if tensor.size != math.prod(shape):
            call.reusable(tensor)
        else:
            # One kernel's loops suit one reduction. Another would be redone for every element.
            found = {expr for expr in walk(tensor.broadcast(axes)) if expr.kind == "reduce"}
            if reductions and not found <= reductions:
                call.builder.store(tensor)
            reductions = reductions or found
        inputs.append(tensor)

    def element(at: Indices) -> Expr:
        return formula(*(None if tensor is None else tensor.broadcast(at) for tensor in inputs))

    return call.result(element)


def formula(*op_types: str) -> Callable[[Formula], Formula]:
    """Registers a function of elements. Its keyword arguments are the operator's attributes."""

    def register(function: Formula) -> Formula:
        def rule(call: Call, **attributes: Any) -> Tensor:
            return pointwise(call, functools.partial(function, **attributes))

        RULES.update(dict.fromkeys(op_types, Rule(rule, keywords(function), elementwise=True)))
        return function

    return register


# fmt: off
_PRIMITIVES: dict[str, Function] = {
    "Neg": "neg", "Abs": "abs",
    "Sqrt": "sqrt", "Exp": "exp", "Expm1": "expm1", "Log1p": "log1p",
    "Tanh": "tanh", "Sigmoid": "sigmoid", "Sin": "sin", "Cos": "cos", "Atan": "atan",
    "Floor": "floor", "Ceil": "ceil", "Round": "round",
    "And": "and", "Or": "or", "Xor": "xor", "Not": "not",
    "BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "xor", "BitwiseNot": "not",
    "Less": "less", "LessOrEqual": "less_equal", "Equal": "equal",
}
# fmt: on
for _op_type, _function in _PRIMITIVES.items():
    formula(_op_type)(functools.partial(apply, _function))

formula("Add")(lambda a, b: arithmetic("add", a, b))
formula("Sub")(lambda a, b: arithmetic("sub", a, b))
formula("Mul")(lambda a, b: arithmetic("mul", a, b))
formula("Greater")(lambda a, b: a > b)
formula("GreaterOrEqual")(lambda a, b: a >= b)
formula("Where")(select)
formula("Reciprocal")(lambda x: 1 / x)
formula("IsNaN")(lambda x: ~x.equals(x))
formula("Max")(lambda *terms: fold("max", *terms))
formula("Min")(lambda *terms: fold("min", *terms))
formula("Sum")(lambda *terms: fold("add", *terms))
formula("Mean")(lambda *terms: fold("add", *terms) / len(terms))
formula("Erf")(lambda x: cast(apply("erf", as_float(x)), x.dtype))
formula("Sign")(lambda x: select(x > 0, 1, select(x < 0, constant(-1, x.dtype), x)))


def arithmetic(function: Literal["add", "sub", "mul"], a: Expr, b: Expr) -> Expr:
    """Sums and multiples of positions and sizes stay indices, which cost nothing to read again."""
    kinds = {a.kind, b.kind}
    if a.dtype == "int64" and "index" in kinds and kinds <= {"index", "constant"}:
        first, second = Index.of(a), Index.of(b)
        if function != "mul":
            return as_value(first + second if function == "add" else first - second)
        if not first.terms or not second.terms:
            return as_value(first * second.offset if first.terms else second * first.offset)
    return apply(function, a, b)


def fold(function: Function, *terms: Expr) -> Expr:
    return functools.reduce(functools.partial(apply, function), terms)


def as_float(x: Expr) -> Expr:
    return x if x.is_float else cast(x, "float64")


@formula("Log")
def logarithm(x: Expr) -> Expr:
    if (
        x.kind != "reduce"
        or x.detail != "add"
        or (x.arguments[0].kind, x.arguments[0].detail) != ("apply", "exp")
    ):
        return apply("log", x)
    top, rest = log_sum_exp(x.arguments[0].arguments[0], x.arguments[1:])
    return top + rest


def log_sum_exp(x: Expr, axes: Sequence[Expr]) -> tuple[Expr, Expr]:
    """`log(sum(exp(x)))` in two parts: the largest term, and what the others add to it.

    The largest stays out of the sum, where it would swallow the digits of the small ones.
    """
    top = reduce("peak", x, axes)
    is_top = x.equals(top)
    ties = reduce("add", cast(is_top, x.dtype), axes)
    others = reduce("add", select(is_top, 0, apply("exp", x - top)), axes)
    return top, apply("log1p", others + (ties - 1))


@formula("IsInf")
def is_infinite(x: Expr, *, detect_negative: int = 1, detect_positive: int = 1) -> Expr:
    negative = x.equals(-math.inf) & constant(detect_negative, "bool")
    return negative | x.equals(math.inf) & constant(detect_positive, "bool")


@formula("Clip")
def clip(x: Expr, low: Expr | float | None = None, high: Expr | float | None = None) -> Expr:
    x = x if low is None else apply("max", x, low)
    return x if high is None else apply("min", x, high)


@lowers("BitShift", elementwise=True)
def shift(call: Call, *, direction: str) -> Tensor:
    call.require(direction in ("LEFT", "RIGHT"))
    function: Function = "shift_left" if direction == "LEFT" else "shift_right"
    return pointwise(call, functools.partial(apply, function))


@lowers("Div", elementwise=True)
def divide(call: Call) -> Tensor:
    return _division(call, functools.partial(apply, "div"))


@lowers("Mod", elementwise=True)
def modulo(call: Call, *, fmod: int = 0) -> Tensor:
    return _division(call, functools.partial(_remainder, fmod=fmod))


def _division(call: Call, function: Callable[[Expr, Expr], Expr]) -> Tensor:
    """An integer divisor of 0 is a fault. A kernel of its own looks for one, and so names it."""
    known = call.graph.constants.get(call.node.inputs[1])
    if call.output_dtype.startswith("float") or (known is not None and known.all()):
        return pointwise(call, function)
    divisor = call.stored(1)

    def zero_or_fault(_: Indices) -> Expr:
        axes, element = divisor.probe()
        found = reduce("max", cast(element.equals(0), "int32"), variables(axes))
        return as_value(Index.of(cast(found, "int64")).checked(1))

    zero = call.builder.store(Tensor((), "int64", zero_or_fault, nodes=(call.node,)))
    return pointwise(call, lambda a, b: function(a + cast(zero(()), a.dtype), b))


def _remainder(a: Expr, b: Expr, fmod: int) -> Expr:
    rest = apply("rem", a, b)
    if fmod:
        return rest
    signed = select(apply("xor", rest < 0, b < 0), rest + b, rest)
    zero = select(b < 0, constant(-0.0, a.dtype), 0) if a.is_float else rest
    return select(rest.equals(0), zero, signed)


@formula("Pow")
def power(base: Expr, exponent: Expr) -> Expr:
    number = exponent.number
    if number is not None and number in range(1, _LARGEST_SPELT_POWER + 1):
        return fold("mul", *[base] * int(number))
    if number == 0.5 and base.is_float:
        return apply("sqrt", base)
    if not base.is_float and not exponent.is_float:
        return _integer_power(base, exponent)
    # A float32 would not keep the parity of a large integer, or the digits of a float64.
    dtype = base.dtype if base.dtype == exponent.dtype else "float64"
    result = apply("pow", cast(base, dtype), cast(exponent, dtype))
    if not base.is_float:
        # An exact power must not be truncated to the integer below it.
        nearest = apply("round", result)
        result = select(
            apply("abs", result - nearest) <= apply("abs", result) * 1e-13, nearest, result
        )
    return cast(result, base.dtype)


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    """By squaring. Six bits of exponent cover every power of 2 or more that fits in 64 bits."""
    one = constant(1, base.dtype)
    result, square = one, base
    for bit in range(6):
        result *= select(apply("and", exponent, 1 << bit).equals(0), one, square)
        square *= square
    small = apply("abs", base) <= 1
    odd = ~apply("and", exponent, 1).equals(0)
    repeating = select(exponent.equals(0), one, select(odd, base, base * base))
    return select(small, repeating, select(exponent < 0, 0, result))


@lowers("Cast", elementwise=True)
def convert(call: Call, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    # The output's type says what `to` does. The other two only bear on 8-bit floats.
    dtype = call.output_dtype
    if dtype == "float16":
        return pointwise(call, lambda x: apply("round_half", cast(_as_number(call, x), dtype)))
    if dtype == "bfloat16":
        return pointwise(call, lambda x: to_bfloat16(_rounded(call, x)))
    return pointwise(call, lambda x: cast(_rounded(call, x), dtype))


def _rounded(call: Call, x: Expr) -> Expr:
    """A float16 input as it would have been stored, since a cast shows the difference."""
    is_half = call.graph.types[call.node.inputs[0]].dtype == "float16"
    return rounded_to_half(x) if is_half else _as_number(call, x)


def _as_number(call: Call, x: Expr) -> Expr:
    return from_bfloat16(x) if call.graph.types[call.node.inputs[0]].dtype == "bfloat16" else x


@lowers("BitCast", elementwise=True, limits="float16 and bool")
def reinterpret(call: Call, *, to: int) -> Tensor:
    dtype = call.output_dtype
    call.require({dtype, call.lazy(0).dtype}.isdisjoint(("float16", "bool")))
    return pointwise(call, lambda x: make("apply", dtype, (x,), "bitcast"))
