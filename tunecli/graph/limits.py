"""The largest models that are taken, all far above real use, and what fits this machine."""

import math

from tunecli.errors import ModelError
from tunecli.ops.task import Shape, Task
from tunecli.sizes import MOST_SIZE, substitute, symbols_in, typical
from tunecli.targets.cpu.cores import memory_bytes

MAX_NODES = 1_000_000
"""Counted after functions are inlined."""
MAX_NESTING = 24
"""Of subgraphs, and of functions that call functions."""
MAX_RANK = 32
MAX_ELEMENTS = 1 << 40
MAX_FILE_BYTES = (1 << 31) - 1
"""Protobuf's own limit, which external data does not count towards."""

# Checking a kernel holds its operands, and float64 copies of them for the reference.
_COPIES_TO_CHECK = 4
_SURE_TO_FIT = 64 << 20
"""Finding the memory that there is takes several files, and every kernel asks."""


def check_shape(shape: Shape, what: str) -> None:
    if len(shape) > MAX_RANK:
        raise ModelError(f"{what} has {len(shape)} axes, and the limit is {MAX_RANK}.")
    if any(size < 0 for size in shape if isinstance(size, int)):
        raise ModelError(f"{what} would have the shape {list(shape)}. Check the input shapes.")
    if math.prod(size or 1 for size in shape if isinstance(size, int)) > MAX_ELEMENTS:
        raise ModelError(
            f"{what} has the shape {list(shape)}, which is too large for memory: "
            "the limit is 2^40 elements. Use smaller shapes."
        )


def check_memory(needed: int, what: str) -> None:
    """An open size is judged at its typical value if it has a range. A call checks its own."""
    guessed = (symbol for symbol in symbols_in(needed) if symbol.most == MOST_SIZE)
    needed = typical(substitute(needed, {symbol.name: symbol.least for symbol in guessed}))
    if needed > _SURE_TO_FIT and needed > (present := memory_bytes()):
        raise ModelError(
            f"{what} is too large for memory: it needs about {needed / 2**30:,.1f} GiB, and this "
            f"machine has {present / 2**30:,.1f} GiB. Use smaller shapes or a smaller batch."
        )


def check_task_fits(task: Task) -> None:
    check_memory(_COPIES_TO_CHECK * task.nbytes, f"The task {task.typical.name}")
