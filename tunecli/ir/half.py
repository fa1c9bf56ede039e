"""Conversions of 16-bit floats in integer arithmetic, where LLVM would call a helper."""

from tunecli.ir.builder import Builder
from tunecli.ir.values import Value

_DROPPED_BITS = 13
_REBIAS = (127 - 15) << 23
_HALF_INFINITY, _HALF_NAN, _HALF_LEAST_NORMAL = 0x7C00, 0x7E00, 0x0400


def from_half_bits(k: Builder, bits: Value) -> Value:
    """The float32 that equals the float16 whose bits are in a uint16."""
    word = k.cast(bits, "int32")
    size = word & 0x7FFF
    normal = (size << _DROPPED_BITS) + _REBIAS
    normal = k.select(size >= _HALF_INFINITY, normal + _REBIAS, normal)
    subnormal = k.bitcast(k.cast(size, "float32") * 2.0**-24, "int32")
    unsigned = k.select(size < _HALF_LEAST_NORMAL, subnormal, normal)
    return k.bitcast(unsigned | ((word & 0x8000) << 16), "float32")


def to_half_bits(k: Builder, x: Value) -> Value:
    """The bits of the float16 nearest to a float32, as a uint16. Ties go to even."""
    size = k.intrinsic("fabs", x)
    word = k.bitcast(size, "int32")
    odd = (word >> _DROPPED_BITS) & 1
    normal = (word - _REBIAS + odd + ((1 << (_DROPPED_BITS - 1)) - 1)) >> _DROPPED_BITS
    # Floats near 0.5 are as far apart as subnormal halves, so the sum does the rounding.
    subnormal = k.bitcast(size + 0.5, "int32") & 0x7FF
    unsigned = k.select(size < 2.0**-14, subnormal, k.minimum(normal, _HALF_INFINITY))
    unsigned = k.select(x.ne(x), _HALF_NAN, unsigned)
    return k.cast(unsigned | ((k.bitcast(x, "int32") >> 16) & 0x8000), "uint16")


def from_bfloat16_bits(k: Builder, bits: Value) -> Value:
    return k.bitcast(k.cast(bits, "uint32") << 16, "float32")


def to_bfloat16_bits(k: Builder, x: Value) -> Value:
    """The bits of the bfloat16 nearest to a float32, as a uint16. Ties go to even."""
    word = k.bitcast(x, "uint32")
    rounded = word + ((word >> 16) & 1) + 0x7FFF
    return k.cast(k.select(x.ne(x), 0x7FC00000, rounded) >> 16, "uint16")
