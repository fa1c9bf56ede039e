"""The functions of a loop nest, on scalars or vectors, for any back end."""

import operator
from collections.abc import Callable

from tunecli.ir import math
from tunecli.ir.builder import Builder
from tunecli.ir.values import Value
from tunecli.ops.nest import Function, Reducer

# fmt: off
_OPERATORS: dict[Function, Callable[..., Value]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert,
    "less": operator.lt, "less_equal": operator.le, "equal": lambda a, b: a.eq(b),
}
# fmt: on


def _divide(k: Builder, a: Value, b: Value) -> Value:
    if a.type.floating:
        return a / b
    quotient = a // _safe_divisor(k, b)
    quotient = k.select(b.eq(-1), -a, quotient) if b.type.signed else quotient
    return k.select(b.eq(0), 0, quotient)


def _remainder(k: Builder, a: Value, b: Value) -> Value:
    return math.remainder(k, a, b) if a.type.floating else a % _safe_divisor(k, b)


def _safe_divisor(k: Builder, b: Value) -> Value:
    """x86 traps on dividing by 0, and on dividing the least integer by -1."""
    return k.select(b.eq(0) | b.eq(-1) if b.type.signed else b.eq(0), 1, b)


def _floor_divide(k: Builder, a: Value, b: Value) -> Value:
    return a // b - k.cast(a % b < 0, a.type.dtype)


def _floor_modulo(k: Builder, a: Value, b: Value) -> Value:
    rest = a % b
    return k.select(rest < 0, rest + b, rest)


def _absolute(k: Builder, x: Value) -> Value:
    return k.intrinsic("fabs", x) if x.type.floating else k.select(x < 0, -x, x)


def _keeping_nan(k: Builder, extreme: Value, right: Value) -> Value:
    return k.select(right.ne(right), right, extreme) if right.type.floating else extreme


def _shift_left(k: Builder, x: Value, by: Value) -> Value:
    return k.select((by >= 0) & (by < x.type.bits), x << (by & (x.type.bits - 1)), 0)


def _shift_right(k: Builder, x: Value, by: Value) -> Value:
    emptied = x >> (x.type.bits - 1) if x.type.signed else 0
    return k.select((by >= 0) & (by < x.type.bits), x >> (by & (x.type.bits - 1)), emptied)


# fmt: off
_BUILT: dict[Function, Callable[..., Value]] = {
    "div": _divide, "rem": _remainder, "abs": _absolute,
    "max": lambda k, a, b: _keeping_nan(k, k.maximum(a, b), b),
    "min": lambda k, a, b: _keeping_nan(k, k.minimum(a, b), b),
    "sqrt": lambda k, x: k.intrinsic("sqrt", x), "fma": lambda k, a, b, c: k.fma(a, b, c),
    "exp": math.exp, "expm1": math.expm1, "log": math.log, "log1p": math.log1p,
    "tanh": math.tanh, "erf": math.erf, "sigmoid": math.sigmoid, "pow": math.power,
    "sin": math.sin, "cos": math.cos, "atan": math.atan,
    "floor": math.floor, "ceil": math.ceil, "round": math.nearest,
    "shift_left": _shift_left, "shift_right": _shift_right,
    "floor_div": _floor_divide, "floor_mod": _floor_modulo,
    "clock": lambda k, x: k.call("llvm.readcyclecounter", x.type),
    "select": lambda k, condition, chosen, other: k.select(condition, chosen, other),
}
# fmt: on


def apply(k: Builder, function: Function, *operands: Value) -> Value:
    """Any function but the conversions."""
    if function in _OPERATORS:
        return _OPERATORS[function](*operands)
    return _BUILT[function](k, *operands)


def combine(k: Builder, function: Reducer, total: Value, value: Value) -> Value:
    """One step of a reduction. `total` started from the identity, as any partial result did."""
    return k.maximum(total, value) if function == "peak" else apply(k, function, total, value)


def convert(k: Builder, x: Value, dtype: str) -> Value:
    # As in NumPy and ONNX Runtime, a float that is too large for a small integer wraps around.
    if x.type.floating and dtype in ("int8", "int16", "uint8", "uint16", "uint32"):
        x = k.cast(x, "int64" if dtype == "uint32" else "int32")
    return k.cast(x, dtype)
