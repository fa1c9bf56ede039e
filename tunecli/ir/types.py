"""The types of the kernel IR, and how LLVM spells them and their constants."""

import struct
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TypeAlias

import numpy as np

Number: TypeAlias = bool | int | float

_FLOATS = {"bfloat16": "bfloat", "float16": "half", "float32": "float", "float64": "double"}
_BITS = {
    "bool": 1,
    "bfloat16": 16,
    **{f"{kind}{bits}": bits for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": bits for bits in (16, 32, 64)},
}


@dataclass(frozen=True)
class Type:
    """A scalar, or a vector of `lanes` of them. `dtype` is NumPy's name."""

    dtype: str
    lanes: int = 1

    def __post_init__(self) -> None:
        if self.dtype not in _BITS:
            raise TypeError(f"the kernel IR has no dtype {self.dtype!r}")

    @property
    def bits(self) -> int:
        """Of one lane."""
        return _BITS[self.dtype]

    @property
    def itemsize(self) -> int:
        """Bytes of one lane in memory, where a bool takes a whole byte."""
        return (self.bits + 7) // 8

    @property
    def floating(self) -> bool:
        return self.dtype in _FLOATS

    @property
    def signed(self) -> bool:
        return self.dtype.startswith("int")

    @cached_property
    def scalar(self) -> "Type":
        return Type(self.dtype)

    def of(self, dtype: str) -> "Type":
        """As many lanes of another dtype."""
        return _shared(dtype, self.lanes)

    @cached_property
    def text(self) -> str:
        lane = _FLOATS.get(self.dtype) or f"i{self.bits}"
        return lane if self.lanes == 1 else f"<{self.lanes} x {lane}>"

    @cached_property
    def suffix(self) -> str:
        """As in the name of an overloaded intrinsic."""
        kind = "bf" if self.dtype == "bfloat16" else "f" if self.floating else "i"
        lane = f"{kind}{self.bits}"
        return lane if self.lanes == 1 else f"v{self.lanes}{lane}"

    def literal(self, number: Number) -> str:
        """A constant with this number in every lane."""
        if self.lanes > 1:
            return f"splat ({self.scalar.text} {self.scalar.literal(number)})"
        if self.dtype == "bfloat16":
            raise TypeError("the kernel IR has no bfloat16 constants: convert a float32")
        if self.floating:
            with np.errstate(over="ignore"):
                rounded = float(np.dtype(self.dtype).type(number))
            return "0x" + struct.pack(">d", rounded).hex().upper()
        if self.dtype == "bool":
            return "true" if number else "false"
        if number != int(number):
            raise TypeError(f"{number} is not an {self.dtype}")
        half = 1 << (self.bits - 1)
        return str((int(number) + half) % (2 * half) - half)


_shared = cache(Type)
"""One object for each type, so that its spellings are worked out once."""
INT32 = Type("int32")
INDEX = Type("int64")
FLOAT32 = Type("float32")
