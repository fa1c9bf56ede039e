"""Functions of float32 and float64 scalars and vectors, in plain arithmetic on any target.

LLVM's own become one call to the C library for each lane, and end the process on NVPTX. These are
within a few units in the last place, and keep NaN.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tunecli.ir.builder import Builder
from tunecli.ir.values import Value


@dataclass(frozen=True)
class _Format:
    integer: str
    fraction_bits: int
    bias: int
    ln2: tuple[float, float]
    """In two parts. The first is so short that its product with any exponent is exact."""
    exp: Sequence[float]
    """A polynomial for exp on [-ln(2) / 2, ln(2) / 2]."""
    terms: int
    """Of a series whose terms each gain about five bits."""


def _taylor(powers: range, sign: int = 1) -> list[float]:
    return [sign**term / math.factorial(power) for term, power in enumerate(powers)]


# Polynomials are listed from the constant term up. Those spelt out are fits that minimise the
# largest relative error.
# fmt: off
_EXP = (1.0, 0.999999707, 0.499991493, 0.166676365, 0.0418979672, 0.00829030781)
_FORMATS = {
    "float32": _Format("int32", 23, 127, (0.693359375, -2.12194440e-4), _EXP, 5),
    "float64": _Format(
        "int64", 52, 1023, (0.6931471803691238, 1.9082149292705877e-10), _taylor(range(14)), 11
    ),
}
_ERF = (
    (1.12837915, 0.189667565, 0.0526681809, 0.00373837819, 0.000285062978, 2.06646815e-06),
    (1.0, 0.501421285, 0.113819265, 0.0149143409, 0.00115738409, 3.82700091e-05),
)
_TANH = (
    (1.0, 0.134004652, 0.0035187423, 2.09938061e-05, 1.38975966e-08),
    (1.0, 0.467337854, 0.0259648872, 0.000332364524, 7.99651277e-07),
)
# erfc(x) * exp(x * x) on [0.5, 6], in powers of (x - 2.5) / (x + 2.5).
_SCALED_ERFC = (
    0.21080636406114428, -0.3717367339489742, 0.25171319321716557, -0.12503305237848478,
    0.03992253909880583, -0.003993701175470314, -0.002642366695269982, 0.0008759152395162476,
    0.00022839144561389365, -0.0001288672736679822, -3.426702498099783e-05,
    1.8490313462061298e-05, 7.847873266876488e-06, -1.648488030133201e-06,
    -1.9974255265430415e-06, -1.1454865746075203e-06, -4.6210660505850273e-07,
)
# fmt: on
_TURNS_PER_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E410
"""The first 192 bits of 1 / (2 pi)."""
_EXACT_POWER_BITS = 6


def _polynomial(k: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    total = k.constant(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        total = k.fma(total, x, coefficient)
    return total


def _clamp(k: Builder, x: Value, low: float, high: float) -> Value:
    return k.minimum(k.maximum(x, low), high)


def _size(k: Builder, x: Value) -> Value:
    return k.intrinsic("fabs", x)


def _signed(k: Builder, size: Value, like: Value) -> Value:
    return k.intrinsic("copysign", size, like)


def exp(k: Builder, x: Value) -> Value:
    """A small result is worked out too large, so that one last product rounds it to a subnormal."""
    lift, small = _FORMATS[x.type.dtype].fraction_bits + 2, x < 0
    lifted = _normal_exp(k, x, lift, small)
    return k.select(small, lifted * 2.0**-lift, lifted)


def exp_of_negative(k: Builder, x: Value) -> Value:
    """For an `x` that is not above zero, every result can be worked out too large."""
    form = _FORMATS[x.type.dtype]
    lift = form.fraction_bits + 2
    rest, exponent = _split_exponent(k, k.maximum(x, (-form.bias - lift) * math.log(2)), lift)
    scale = k.bitcast(exponent << form.fraction_bits, x.type.dtype)
    return _polynomial(k, rest, [coefficient / 2**lift for coefficient in form.exp]) * scale


def _normal_exp(k: Builder, x: Value, lift: int = 0, lifted: Value | None = None) -> Value:
    """Zero below the normal range. In the `lifted` lanes it is 2 ** `lift` times as large."""
    form = _FORMATS[x.type.dtype]
    x = _clamp(k, x, (0.9 - form.bias - lift) * math.log(2), (form.bias + 1.1) * math.log(2))
    # One less, so that the largest results do not overflow on the way.
    rest, exponent = _split_exponent(k, x, -1)
    if lifted is not None:
        exponent = k.select(lifted, exponent + lift, exponent)
    scale = k.bitcast(exponent << form.fraction_bits, x.type.dtype)
    return _polynomial(k, rest, [2 * coefficient for coefficient in form.exp]) * scale


def _split_exponent(k: Builder, x: Value, more: int) -> tuple[Value, Value]:
    """For the integer n nearest to x / ln(2): x - n ln(2), and the exponent of 2 ** (n + more)."""
    form = _FORMATS[x.type.dtype]
    # Adding this rounds to an integer, and leaves the exponent field in the low bits.
    shifter = 1.5 * 2**form.fraction_bits + form.bias + more
    shifted = k.fma(x, 1 / math.log(2), shifter)
    whole = shifted - shifter
    rest = k.fma(whole, -form.ln2[1], k.fma(whole, -form.ln2[0], x))
    return rest, k.bitcast(shifted, form.integer)


def expm1(k: Builder, x: Value) -> Value:
    series = _taylor(range(1, _FORMATS[x.type.dtype].terms + 5))
    return k.select(_size(k, x) < 0.5, x * _polynomial(k, x, series), _normal_exp(k, x) - 1)


def sigmoid(k: Builder, x: Value) -> Value:
    return 1 / (1 + _normal_exp(k, -x))


def _saturating(k: Builder, x: Value, fit: Sequence[Sequence[float]], reach: float) -> Value:
    """An odd rational function that has passed 1 by `reach`, cut off at exactly 1."""
    x = _clamp(k, x, -reach, reach)
    square = x * x
    return _clamp(k, x * _polynomial(k, square, fit[0]) / _polynomial(k, square, fit[1]), -1, 1)


def tanh(k: Builder, x: Value) -> Value:
    if x.type.dtype == "float32":
        return _saturating(k, x, _TANH, 10.5)
    grown = expm1(k, k.minimum(_size(k, x), 20) * 2)
    return _signed(k, grown / (grown + 2), x)


def erf(k: Builder, x: Value) -> Value:
    if x.type.dtype == "float32":
        return _saturating(k, x, _ERF, 4.4)
    size = k.minimum(_size(k, x), 6)
    series = [2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1) for n in range(12)]
    near = size * _polynomial(k, -size * size, series)
    scaled = _polynomial(k, (size - 2.5) / (size + 2.5), _SCALED_ERFC)
    far = 1 - _normal_exp(k, -size * size) * scaled
    return _signed(k, k.select(size < 0.5, near, far), x)


def log(k: Builder, x: Value) -> Value:
    form, dtype = _FORMATS[x.type.dtype], x.type.dtype
    # A subnormal has no exponent to read, so it is scaled up from its bits.
    given = k.bitcast(x, form.integer)
    subnormal = given < 1 << form.fraction_bits
    bits = k.select(subnormal, k.bitcast(k.cast(given, dtype), form.integer), given)
    # x is 2 ** exponent times a fraction between the square roots of 1/2 and 2.
    lowest = k.bitcast(k.constant(math.sqrt(0.5), x.type), form.integer)
    exponent = (bits - lowest) >> form.fraction_bits
    fraction = k.bitcast(bits - (exponent << form.fraction_bits), dtype)
    whole = k.cast(k.cast(exponent, "int32"), dtype)
    whole = k.select(subnormal, whole - (form.bias - 1 + form.fraction_bits), whole)
    ratio = (fraction - 1) / (fraction + 1)
    near = ratio * _polynomial(k, ratio * ratio, [2 / (2 * n + 1) for n in range(form.terms)])
    result = k.fma(whole, form.ln2[0], k.fma(whole, form.ln2[1], near))
    special = k.select(x.eq(0), -math.inf, k.select(x < 0, math.nan, x))
    return k.select((given > 0) & (x < math.inf), result, special)


def log1p(k: Builder, x: Value) -> Value:
    rounded = 1 + x
    # The quotient puts back what the sum lost.
    corrected = log(k, rounded) * (x / (rounded - 1))
    return k.select(rounded.eq(1) | x.eq(math.inf), x, corrected)


def power(k: Builder, base: Value, exponent: Value) -> Value:
    """As C's `pow`. In float64 the error grows with the logarithm of the result."""
    base, exponent = k.unify(base, exponent)
    size, times = k.cast(_size(k, base), "float64"), k.cast(exponent, "float64")
    result = k.cast(exp(k, times * log(k, size)), base.type.dtype)
    whole, half = nearest(k, exponent).eq(exponent), exponent * 0.5
    if base.type.dtype == "float64":
        small = whole & (times >= 0) & (times < 2**_EXACT_POWER_BITS)
        result = k.select(small, _squared_up(k, size, k.cast(times, "int32")), result)
    result = k.select(size.eq(1) & times.eq(times), 1, result)
    result = k.select(whole & nearest(k, half).ne(half), _signed(k, result, base), result)
    result = k.select(~whole & (base < 0) & (base > -math.inf), math.nan, result)
    return k.select(exponent.eq(0) | base.eq(1), 1, result)


def _squared_up(k: Builder, base: Value, exponent: Value) -> Value:
    """A small whole power, which is exact wherever the result can be."""
    result = k.constant(1, base.type)
    for bit in range(_EXACT_POWER_BITS):
        result = k.select((exponent & (1 << bit)).ne(0), result * base, result)
        base = base * base
    return result


def nearest(k: Builder, x: Value) -> Value:
    """The nearest whole number, or the even one of two."""
    size, shifter = _size(k, x), 2.0 ** _FORMATS[x.type.dtype].fraction_bits
    return k.select(size < shifter, _signed(k, size + shifter - shifter, x), x)


def floor(k: Builder, x: Value) -> Value:
    near = nearest(k, x)
    return k.select(near > x, near - 1, near)


def ceil(k: Builder, x: Value) -> Value:
    return -floor(k, -x)


def remainder(k: Builder, x: Value, divisor: Value) -> Value:
    """As C's `fmod`, exactly: long division, one bit at a time."""
    x, divisor = k.unify(x, divisor)
    size, unit = _size(k, x), _size(k, divisor)
    defined = (size < math.inf) & (unit > 0)
    rest, step = k.variable(size), k.variable(unit)
    with k.forever() as growing:
        fits = defined & (step.get() * 2 <= size)
        growing.leave_if(~any_lane(k, fits))
        step.set(k.select(fits, step.get() * 2, step.get()))
    with k.forever() as shrinking:
        busy = defined & (rest.get() >= unit)
        shrinking.leave_if(~any_lane(k, busy))
        rest.set(k.select(busy & (rest.get() >= step.get()), rest.get() - step.get(), rest.get()))
        step.set(step.get() * 0.5)
    return k.select(defined, _signed(k, rest.get(), x), math.nan)


def any_lane(k: Builder, mask: Value) -> Value:
    if mask.type.lanes == 1:
        return mask
    return k.call(f"llvm.vector.reduce.or.{mask.type.suffix}", mask.type.scalar, mask)


def _turns(k: Builder, x: Value) -> Value:
    """An angle as a float64 part of a turn, in [-1/2, 1/2]. Right for sizes up to 2 ** 128."""
    wide = k.cast(x, "float64")
    if x.type.dtype == "float64":
        high = k.bitcast(k.bitcast(wide, "int64") & -(1 << 27), "float64")
        return _exact_turns(k, [high, wide - high])
    product = wide * (1 / math.tau)
    turns = k.variable(product - nearest(k, product))
    # Up to here the rounding of that one product is far below a float32's own.
    far = _size(k, x) > 2.0**24
    with k.when(any_lane(k, far)):
        turns.set(k.select(far, _exact_turns(k, [wide]), turns.get()))
    return turns.get()


def _exact_turns(k: Builder, parts: list[Value]) -> Value:
    total = k.constant(0, parts[0].type)
    # Each product has at most 53 bits, so whole turns drop out of it with no rounding.
    for end in range(26, 192, 26):
        digits = math.ldexp((_TURNS_PER_RADIAN >> (192 - end)) % 2**26, -end)
        for part in parts:
            product = part * digits
            total = total + (product - nearest(k, product))
            total = total - nearest(k, total)
    return total


def _sine_of_turns(k: Builder, turns: Value, dtype: str) -> Value:
    """For at most a quarter of a turn either way."""
    angle = k.cast(turns * (2 * math.pi), dtype)
    series = _taylor(range(1, 2 * _FORMATS[dtype].terms + 4, 2), -1)
    return _clamp(k, angle * _polynomial(k, angle * angle, series), -1, 1)


def sin(k: Builder, x: Value) -> Value:
    turns = _turns(k, x)
    size = _size(k, turns)
    return _sine_of_turns(k, _signed(k, k.minimum(size, 0.5 - size), turns), x.type.dtype)


def cos(k: Builder, x: Value) -> Value:
    result = _sine_of_turns(k, 0.25 - _size(k, _turns(k, x)), x.type.dtype)
    return k.select(x.eq(0), 1, result)


def atan(k: Builder, x: Value) -> Value:
    size = _size(k, x)
    far, middling = size > math.tan(3 * math.pi / 8), size > math.tan(math.pi / 8)
    above = k.select(far, -1, k.select(middling, size - 1, size))
    ratio = above / k.select(far, size, k.select(middling, size + 1, 1))
    start = k.select(far, math.pi / 2, k.select(middling, math.pi / 4, k.constant(0, x.type)))
    series = [(-1) ** n / (2 * n + 1) for n in range(2 * _FORMATS[x.type.dtype].terms)]
    return _signed(k, k.fma(ratio, _polynomial(k, ratio * ratio, series), start), x)
