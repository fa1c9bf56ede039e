"""The memory that emulated kernels, the emulator's native code and its caller have in common."""

from enum import IntEnum, auto

from tunecli.ir.builder import Builder
from tunecli.ir.values import Pointer, Scalar, Value

EXCHANGE_BYTES = 1 << 15
"""Room for what the lanes of a warp give one another at once."""
COPIES_PER_THREAD = 512
COPY_WORDS = 4
"""A copy under way: its destination, its source or 0, its size and its group."""
QUEUE_WORDS = 4 + COPIES_PER_THREAD * COPY_WORDS
"""A thread's copies: how many were begun, finished and grouped, a spare word, then a ring."""
TRACE_WORDS = 4
"""An access to shared memory: its thread, its site in the code, its offset and its size."""


class Field(IntEnum):
    """The int64 words of the state."""

    # Set by the caller.
    ARGUMENTS = 0
    REGIONS = auto()
    """For each operand and the scratch: its start, its end, and whether it may be written."""
    REGION_COUNT = auto()
    THREADS = auto()
    BLOCK = auto()
    PART = auto()
    BACKWARDS = auto()
    SHARED = auto()
    SHARED_BYTES = auto()
    STAMPS = auto()
    """For each piece of shared memory: when and by whom it was last written, and last read."""
    FRAMES = auto()
    QUEUES = auto()
    EXCHANGE = auto()
    """Two rounds of what a warp is shuffling or multiplying."""
    SINK = auto()
    """Where a refused access goes instead."""
    TRACE = auto()
    TRACE_ROOM = auto()
    # Kept while a block runs.
    PIECE_SHIFT = auto()
    THREAD = auto()
    STOP = auto()
    """Where the thread that last ran is waiting: a site in the code, and a `Stop`."""
    ROUND = auto()
    CLOCK = auto()
    """Advances at every barrier, of a warp or of the block."""
    BLOCK_CLOCK = auto()
    # The first fault.
    FAULT = auto()
    FAULT_THREAD = auto()
    FAULT_ADDRESS = auto()
    FAULT_DETAIL = auto()
    """The size of the access, or the other party to a race."""


class Stop(IntEnum):
    END = 0
    BLOCK_BARRIER = auto()
    WARP_BARRIER = auto()
    EXCHANGE = auto()


class Fault(IntEnum):
    NONE = 0
    READ_OUTSIDE = auto()
    WRITE_OUTSIDE = auto()
    WRITE_TO_INPUT = auto()
    MISALIGNED = auto()
    READ_RACE = auto()
    WRITE_RACE = auto()
    DIVERGENCE = auto()
    TOO_MANY_COPIES = auto()


class State:
    """The state, from inside a function whose parameter `%state` points to it."""

    def __init__(self, k: Builder) -> None:
        self.k = k
        self.base = Pointer(k, "int64", "%state")

    def __getitem__(self, field: Field) -> Value:
        return self.k.load(self.base + field.value)

    def __setitem__(self, field: Field, value: Scalar) -> None:
        self.k.store(self.base + field.value, value)

    def pointer(self, field: Field, dtype: str = "int64", space: int = 0) -> Pointer:
        return self.k.load_pointer(self.base + field.value, dtype, space)

    def exchange(self, rounds_ago: int, dtype: str) -> Pointer:
        """Rounds take turns in two halves, since early lanes go on before late ones have read."""
        half = (self[Field.ROUND] - rounds_ago) & 1
        return (self.pointer(Field.EXCHANGE, "uint8") + half * EXCHANGE_BYTES).as_dtype(dtype)
