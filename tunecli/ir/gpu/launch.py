"""How a GPU kernel is started, apart from its code."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tunecli.sizes import Size, substitute

WARP = 32
OPERAND_ALIGNMENT = 16
"""In bytes, of every operand that has more than one element. It is a GPU's widest load."""
MOST_FOR_32_BITS = 1 << 30
"""Elements of an operand. Offsets run a little past it at an edge, and must not wrap there."""


@dataclass(frozen=True)
class Launch:
    """One grid of blocks.

    Its entry point takes the task's operands in order, the scratch, and the int64 value of each of
    the task's symbols. Last comes a table's address, if `Launches.takes_table`.
    """

    symbol: str
    blocks: Size
    parts: Size
    """The grid is `blocks` by `parts`."""
    threads: int
    shared_bytes: int
    follows: bool = False
    """Each block reads only scratch that the same block of earlier launches wrote, in any part."""
    prepares: bool = False
    """It comes first, and writes only scratch that any block of a later launch may read."""


@dataclass(frozen=True)
class Launches:
    """All that one kernel starts, in order. Each grid ends before the next begins."""

    grids: tuple[Launch, ...]
    scratch_bytes: Size
    symbols: tuple[str, ...] = ()
    indexed_in_32_bits: tuple[Size, ...] = ()
    """Open counts of elements, which a call has to keep below `MOST_FOR_32_BITS`."""
    takes_table: bool = False
    """Unless the table's address is 0, the symbols' values are read from there. So a graph can be
    replayed at other sizes. Only the kernels of earlier releases have symbols and no table."""

    def at(self, sizes: Mapping[str, int]) -> "Launches":
        """At these values of the symbols, without the grids that then have no block."""
        fixed = substitute(self, sizes) if self.symbols else self
        return replace(
            fixed, grids=tuple(one for one in fixed.grids if min(one.blocks, one.parts) > 0)
        )
