"""The forms of `mma.sync`, by which a warp adds a small matrix product to its sums.

Counted in 32-bit words, they share one layout. Operands are made of matrices of eight lines (rows
of `a`, columns of `b`) by four words of depth, and lane `4 * line + word` has one word of each.
Sums are made of matrices of eight rows by eight columns, and lane `4 * row + pair` has a pair of
each. A lane's registers go down the rows first, and then along the depth.
"""

from dataclasses import dataclass

LINES = 8
"""Of one matrix."""
LINE_BYTES = 16
LANES_PER_LINE = 4

_PTX_TYPES = {"float32": "tf32", "float16": "f16", "bfloat16": "bf16", "int8": "s8", "uint8": "u8"}
_PER_WORD = {"tf32": 1, "f16": 2, "bf16": 2, "s8": 4, "u8": 4}
_FIRST_WITH_ALL_FORMS = 80


@dataclass(frozen=True)
class Mma:
    a: str
    b: str
    """The operands' types, as PTX names them."""
    down: int
    """The matrices that `a` and the sums have down their rows."""
    deep: int
    """The matrices that the operands have along the depth."""

    @property
    def per_word(self) -> int:
        return _PER_WORD[self.a]

    @property
    def depth(self) -> int:
        return self.deep * LANES_PER_LINE * self.per_word

    @property
    def shape(self) -> str:
        return f"m{self.down * LINES}n{LINES}k{self.depth}"

    @property
    def sum_dtype(self) -> str:
        return "int32" if self.a in ("s8", "u8") else "float32"


def mma_for(a_dtype: str, b_dtype: str, capability: int) -> Mma | None:
    """The largest form that a GPU has for two dtypes. Of a float32 it reads 10 fraction bits."""
    if not {a_dtype, b_dtype} <= _PTX_TYPES.keys():
        return None
    largest = Mma(_PTX_TYPES[a_dtype], _PTX_TYPES[b_dtype], 2, 2)
    if capability >= _FIRST_WITH_ALL_FORMS:
        return largest
    if largest.sum_dtype == "int32":
        return Mma(largest.a, largest.b, 1, 1)
    return Mma("f16", "f16", 2, 1) if a_dtype == "float16" else None
