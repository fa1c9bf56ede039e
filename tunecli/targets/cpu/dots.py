"""The instructions that multiply and add, for each precision and instruction set.

Every operand is a vector of words, each holding `group` neighbours along the depth. A lane's
products are added to that lane's sum. In int8 the left operand is unsigned and the right signed.
A word has 32 bits, except in the 64-bit types, whose vectors take two registers each.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from tunecli.ir.builder import Builder
from tunecli.ir.types import Type
from tunecli.ir.values import Value
from tunecli.targets.target import CpuTarget

Emitter: TypeAlias = Callable[[Builder, Value, Value, Value], Value]

GROUPS = {"float32": 1, "bfloat16": 2, "int16": 2, "int8": 4, "float64": 1, "int32": 1, "int64": 1}


@dataclass(frozen=True, eq=False)
class Dot:
    name: str
    precision: str
    features: dict[int, str]
    """What it needs, by the lanes of a vector. Empty for the forms that run anywhere."""
    rate: float
    """Multiply-adds in the time that float32 needs for one."""
    add: Emitter
    """The sums, given the sums so far and the left and right words."""
    spare: int = 0
    """Registers that it needs besides."""
    short_weights: bool = False
    """It is right only where the right operand lies within 64 of zero."""
    left_offset: int = 0
    """What it takes off each left value, which the sums must be given back."""
    proven: bool = True
    """Tested in every template. Any other is never a default: only a checked trial chooses it."""

    @property
    def group(self) -> int:
        return GROUPS[self.precision]

    @property
    def sums(self) -> str:
        if self.group == 1:
            return self.precision
        return "int32" if self.precision.startswith("int") else "float32"

    @property
    def word(self) -> str:
        """The dtype that its operands are addressed and loaded as."""
        return self.precision if self.group == 1 else "float32"


def dots_for(precision: str, target: CpuTarget, short_weights: bool = False) -> tuple[Dot, ...]:
    """The fastest proven form, and after it any unproven one that may be faster."""
    able = [
        dot
        for dot in DOTS
        if dot.precision == precision
        and (not dot.features or dot.features.get(target.lanes) in target.features)
        and (short_weights or not dot.short_weights)
    ]
    proven = next(at for at, dot in enumerate(able) if dot.proven)
    return able[proven], *able[:proven]


def dot_named(precision: str, name: str) -> Dot:
    return next(dot for dot in DOTS if (dot.precision, dot.name) == (precision, name))


def repeated(k: Builder, level: Value, group: int = GROUPS["int8"]) -> Value:
    """The word in which each of `group` integers is this level, which is not negative."""
    return k.bitcast(level * sum(1 << bit for bit in range(0, 32, 32 // group)), "float32")


def _vnni(
    instruction: str, dtype: str, k: Builder, sums: Value, left: Value, right: Value
) -> Value:
    name = f"llvm.x86.avx512.{instruction}.{32 * sums.type.lanes}"
    return k.call(name, sums.type, sums, k.bitcast(left, dtype), k.bitcast(right, dtype))


def word_pairs(k: Builder, left: Value, right: Value) -> Value:
    left, right = k.bitcast(left, "int16"), k.bitcast(right, "int16")
    lanes = left.type.lanes // 2
    name = {16: "avx512.pmaddw.d.512", 8: "avx2.pmadd.wd", 4: "sse2.pmadd.wd"}[lanes]
    return k.call(f"llvm.x86.{name}", Type("int32", lanes), left, right)


def byte_pairs(k: Builder, left: Value, right: Value) -> Value:
    """On x86, the int16 sum of each two neighbouring products of bytes. It saturates."""
    lanes = left.type.lanes
    name = {16: "avx512.pmaddubs.w.512", 8: "avx2.pmadd.ub.sw", 4: "ssse3.pmadd.ub.sw.128"}[lanes]
    operands = k.bitcast(left, "int8"), k.bitcast(right, "int8")
    return k.call(f"llvm.x86.{name}", Type("int16", 2 * lanes), *operands)


def joined_pairs(k: Builder, halves: Value) -> Value:
    """On x86, the int32 sum of each two neighbouring int16."""
    return word_pairs(k, halves, k.constant(1, halves.type))


def fenced(k: Builder, vector: Value) -> Value:
    """The same integers, where LLVM cannot see how they were made."""
    return k.bitcast(
        k.intrinsic("arithmetic.fence", k.bitcast(vector, "float32")), vector.type.dtype
    )


def added_in_order(k: Builder, sums: Value, products: Value) -> Value:
    """LLVM would regroup an unrolled loop's integer additions, and spill the sums to do it."""
    return k.bitcast(fenced(k, sums + products), "int32")


def _words(k: Builder, sums: Value, left: Value, right: Value) -> Value:
    return added_in_order(k, sums, word_pairs(k, left, right))


def _whole_words(k: Builder, sums: Value, left: Value, right: Value) -> Value:
    return sums + left * right


def _short_bytes(k: Builder, sums: Value, left: Value, right: Value) -> Value:
    return added_in_order(k, sums, joined_pairs(k, byte_pairs(k, left, right)))


def _widened_bytes(k: Builder, sums: Value, left: Value, right: Value) -> Value:
    left, right = k.bitcast(left, "uint16"), k.bitcast(right, "int16")
    return _words(k, _words(k, sums, left & 255, (right << 8) >> 8), left >> 8, right >> 8)


def _sdot(k: Builder, sums: Value, left: Value, right: Value) -> Value:
    operands = k.bitcast(left, "int8") ^ 128, k.bitcast(right, "int8")
    return k.call("llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, *operands)


def _bfloat16(name: str, k: Builder, sums: Value, left: Value, right: Value) -> Value:
    operands = (k.bitcast(one, "bfloat16") for one in (left, right))
    return k.call(name, sums.type, sums, *operands)


def _portable_integers(bits: int, k: Builder, sums: Value, left: Value, right: Value) -> Value:
    left, right = k.bitcast(left, "uint32" if bits == 8 else "int32"), k.bitcast(right, "int32")
    for shift in range(0, 32, bits):
        first, second = ((one << shift) >> (32 - bits) for one in (left, right))
        sums += k.cast(first, "int32") * second
    return sums


def _portable_bfloat16(k: Builder, sums: Value, left: Value, right: Value) -> Value:
    left, right = k.bitcast(left, "int32"), k.bitcast(right, "int32")
    for first, second in ((left << 16, right << 16), (left & -65536, right & -65536)):
        sums = k.fma(k.bitcast(first, "float32"), k.bitcast(second, "float32"), sums)
    return sums


_X86 = {16: "avx512bw", 8: "avx2", 4: "ssse3"}
_VPDPBUSD, _VPDPWSSD = partial(_vnni, "vpdpbusd", "int8"), partial(_vnni, "vpdpwssd", "int16")
FMA = Dot("fma", "float32", {}, 1, lambda k, sums, left, right: k.fma(left, right, sums))
DOTS = (
    FMA,
    Dot("vnni", "int8", {16: "avx512vnni"}, 4, _VPDPBUSD),
    Dot("avx_vnni", "int8", {8: "avxvnni"}, 4, _VPDPBUSD, proven=False),
    Dot("pmaddubsw", "int8", _X86, 2, _short_bytes, spare=2, short_weights=True),
    Dot("pmaddwd", "int8", _X86, 1.4, _widened_bytes, spare=5),
    Dot("sdot", "int8", {4: "dotprod"}, 3.5, _sdot, spare=1, left_offset=128),
    Dot("portable", "int8", {}, 0.5, partial(_portable_integers, 8), spare=6),
    Dot("vnni", "int16", {16: "avx512vnni"}, 2, _VPDPWSSD),
    Dot("avx_vnni", "int16", {8: "avxvnni"}, 2, _VPDPWSSD, proven=False),
    Dot("pmaddwd", "int16", _X86, 1.5, _words, spare=1),
    Dot("portable", "int16", {}, 0.5, partial(_portable_integers, 16), spare=5),
    Dot(
        "dpbf16ps",
        "bfloat16",
        {16: "avx512bf16"},
        2,
        partial(_bfloat16, "llvm.x86.avx512bf16.dpbf16ps.512"),
    ),
    Dot(
        "bfdot",
        "bfloat16",
        {4: "bf16"},
        2,
        partial(_bfloat16, "llvm.aarch64.neon.bfdot.v4f32.v8bf16"),
    ),
    Dot("portable", "bfloat16", {}, 0.8, _portable_bfloat16, spare=5),
)
"""For each precision, the fastest first."""
WHOLE_WORDS = {
    "float32": FMA,
    "float64": Dot("fma", "float64", {}, 0.5, FMA.add),
    "int32": Dot("multiply", "int32", {}, 0.5, _whole_words, spare=1),
    "int64": Dot("multiply", "int64", {}, 0.1, _whole_words, spare=4),
}
"""By dtype, for operands that have one element in each word."""
