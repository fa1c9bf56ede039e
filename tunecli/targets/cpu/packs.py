"""x86's ways between whole vectors of small integers and vectors of 32-bit words.

They work within each 128 bits, so the words are out of order: of each 128 bits' elements, the
first four go to the first vector of words, the next four to the second, and so on. Packing
puts them back.
"""

from collections.abc import Sequence

from tunecli.ir.builder import Builder
from tunecli.ir.types import Type
from tunecli.ir.values import Value
from tunecli.targets.target import CpuTarget

PART_WORDS = 4
"""In 128 bits."""
_PREFIXES = {4: "sse2.{}.128", 8: "avx2.{}", 16: "avx512.{}.512"}


def has_packs(target: CpuTarget) -> bool:
    return {16: "avx512bw", 8: "avx2"}.get(target.lanes) in target.features


def interleaved(k: Builder, rows: Sequence[Value]) -> list[Value]:
    """Four rows of bytes or two of uint16, as words that hold one element of each row."""
    if len(rows) == 2:
        return [k.bitcast(half, "float32") for half in _woven(k, *rows)]
    pairs = zip(_woven(k, *rows[:2]), _woven(k, *rows[2:]), strict=True)
    return [
        word for pair in pairs for word in interleaved(k, [k.bitcast(x, "uint16") for x in pair])
    ]


def _woven(k: Builder, first: Value, second: Value) -> list[Value]:
    lanes, part = first.type.lanes, 128 // first.type.bits
    return [
        k.shuffle(
            first,
            second,
            [
                lane // part * part + half + lane % part // 2 + lane % 2 * lanes
                for lane in range(lanes)
            ],
        )
        for half in (0, part // 2)
    ]


def packed_bytes(k: Builder, values: Sequence[Value], offset: Value) -> Value:
    """`round(value) + offset`, saturated: four float32 vectors as uint8, or two as int16.

    `offset` is a whole vector of int16. A value of 2^31 or more gives the least result.
    """
    steps = [_nearest(k, value) for value in values]
    halves = [
        k.intrinsic("sadd.sat", _pack(k, "packssdw", "int16", *pair), offset)
        for pair in zip(steps[::2], steps[1::2], strict=True)
    ]
    return halves[0] if len(halves) == 1 else _pack(k, "packuswb", "uint8", *halves)


def in_order(k: Builder, packed: Value) -> Value:
    """A result of `packed_bytes` with each of its vectors whole, one after the other."""
    pieces = k.bitcast(packed, f"uint{PART_WORDS * packed.type.bits}")
    count, parts = 32 // packed.type.bits, packed.type.lanes * packed.type.bits // 128
    order = [part * count + vector for vector in range(count) for part in range(parts)]
    return k.bitcast(k.shuffle(pieces, pieces, order), packed.type.dtype)


def _nearest(k: Builder, x: Value) -> Value:
    """What is too negative for an int32 gives its lowest."""
    result = x.type.of("int32")
    if result.lanes < 16:
        return k.call(
            f"llvm.x86.{'sse2.cvtps2dq' if result.lanes == 4 else 'avx.cvt.ps2dq.256'}", result, x
        )
    every_lane, current_mode = k.constant(-1, Type("int16")), k.constant(4, Type("int32"))
    name = "llvm.x86.avx512.mask.cvtps2dq.512"
    return k.call(name, result, x, k.constant(0, result), every_lane, current_mode)


def _pack(k: Builder, instruction: str, dtype: str, first: Value, second: Value) -> Value:
    name = _PREFIXES[first.type.lanes * first.type.bits // 32].format(instruction)
    return k.call(f"llvm.x86.{name}", Type(dtype, 2 * first.type.lanes), first, second)
