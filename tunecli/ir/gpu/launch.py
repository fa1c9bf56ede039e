"""How a GPU kernel is started, apart from its code."""

from dataclasses import dataclass

WARP = 32
OPERAND_ALIGNMENT = 16
"""In bytes, of every operand that has more than one element. It is a GPU's widest load."""


@dataclass(frozen=True)
class Launch:
    """One grid of blocks. Its entry point takes the task's operands in order, then the scratch."""

    symbol: str
    blocks: int
    parts: int
    """The grid is `blocks` by `parts`."""
    threads: int
    shared_bytes: int
    follows: bool = False
    """Each block reads only scratch that the same block of earlier launches wrote, in any part."""


@dataclass(frozen=True)
class Launches:
    """All that one kernel starts, in order. Each grid ends before the next begins."""

    grids: tuple[Launch, ...]
    scratch_bytes: int
