"""What a CUDA template writes with: launches, shared memory, barriers, shuffles and fragments."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, TypeAlias

from tunecli.ir.builder import Builder, Variable
from tunecli.ir.gpu.launch import OPERAND_ALIGNMENT, WARP, Launch, Launches
from tunecli.ir.module import Module
from tunecli.ir.types import FLOAT32, Type
from tunecli.ir.values import Pointer, Scalar, Value

GLOBAL, SHARED = 1, 3
"""LLVM's address spaces."""
FRAGMENT = 16
"""The rows, columns and depth of a warp's matrix product."""
SHARED_ALIGNMENT = 128

_SUMS_PER_LANE = FRAGMENT * FRAGMENT // WARP
# Offsets run a little past their operand at an edge, and must not wrap there.
_MOST_FOR_32_BITS = 1 << 30

Side: TypeAlias = Literal["a", "b"]


@dataclass(frozen=True)
class Buffer:
    """An operand as the builder needs to know it."""

    name: str
    dtype: str
    size: int
    writable: bool


@dataclass(frozen=True)
class Position:
    """Where a thread is in its launch, as unsigned indices."""

    thread: Value
    block: Value
    part: Value

    @property
    def lane(self) -> Value:
        return self.thread % WARP

    @property
    def warp(self) -> Value:
        return self.thread // WARP


@dataclass(frozen=True)
class Fragment:
    """A lane's opaque share of a 16 by 16 float16 tile."""

    pieces: tuple[Value | Pointer, ...]
    depth_contiguous: bool


Accumulator: TypeAlias = tuple[Variable, ...]
"""A lane's opaque share of a 16 by 16 float32 tile."""


class GpuKernel(Builder, ABC):
    """Builds one kernel, which is one launch or several. Values do not outlive their launch.

    Operands start on 16 bytes. A vector that is loaded or stored must be aligned to its own size.
    """

    def __init__(self, buffers: Sequence[Buffer], symbol: str) -> None:
        super().__init__()
        self.module = Module()
        self.buffers = tuple(buffers)
        self.operands = {
            buffer.name: Pointer(self, buffer.dtype, f"%operand{position}", GLOBAL)
            for position, buffer in enumerate(buffers)
        }
        self._symbol = symbol
        self._grids: list[Launch] = []
        self._scratch_bytes = 0
        self._shared_bytes = 0
        self._largest = max(buffer.size for buffer in buffers)

    @property
    def launches(self) -> Launches:
        return Launches(tuple(self._grids), self._scratch_bytes)

    @property
    def index(self) -> Type:
        """The type of a position. It is unsigned, so one comparison checks both ends of a range."""
        return Type("uint32" if self._largest < _MOST_FOR_32_BITS else "uint64")

    def scratch(self, size: int, dtype: str = "float32") -> Pointer:
        """The kernel's one uninitialised buffer, which carries results to later launches."""
        self._scratch_bytes = max(self._scratch_bytes, size * Type(dtype).itemsize)
        self._largest = max(self._largest, size)
        return Pointer(self, dtype, "%scratch", GLOBAL)

    @contextmanager
    def launch(
        self, blocks: int, threads: int, *, parts: int = 1, resident: int = 1, follows: bool = False
    ) -> Iterator[Position]:
        """Run the body on each thread of a grid of `blocks` by `parts`.

        The compiler keeps to the registers that let `resident` blocks share a multiprocessor.
        """
        if threads < WARP or threads % WARP:
            raise ValueError(f"a block is made of whole warps, and {threads} threads are not")
        self.lines.clear()
        self._slots.clear()
        self._shared_bytes = 0
        yield Position(*(self.cast(place, self.index.dtype) for place in self._begin()))
        symbol = f"{self._symbol}_{len(self._grids)}"
        self._grids.append(Launch(symbol, blocks, parts, threads, self._shared_bytes, follows))
        self._end(self._grids[-1], resident)

    def shared(self, size: int, dtype: str = "float32") -> Pointer:
        """Uninitialised elements that the threads of a block have in common."""
        start = -(-self._shared_bytes // SHARED_ALIGNMENT) * SHARED_ALIGNMENT
        self._shared_bytes = start + size * Type(dtype).itemsize
        return (self._shared_memory(Type(dtype)) + start).as_dtype(dtype)

    def load(
        self,
        pointer: Pointer,
        lanes: int = 1,
        mask: Value | None = None,
        fill: Scalar = 0,
        align: int | None = None,
    ) -> Value:
        if pointer.space and pointer.dtype != "bool" and not _masked(mask):
            size = lanes * Type(pointer.dtype).itemsize
            align = align or min(size, OPERAND_ALIGNMENT)
            pointer = self._accessed(pointer, size, align, write=False)
        return super().load(pointer, lanes, mask, fill, align)

    def store(
        self, pointer: Pointer, value: Scalar, mask: Value | None = None, align: int | None = None
    ) -> None:
        if pointer.space and pointer.dtype != "bool" and not _masked(mask):
            lanes = value.type.lanes if isinstance(value, Value) else 1
            size = lanes * Type(pointer.dtype).itemsize
            align = align or min(size, OPERAND_ALIGNMENT)
            pointer = self._accessed(pointer, size, align, write=True)
        super().store(pointer, value, mask, align)

    def swap(self, value: Value, distance: int) -> Value:
        """The scalar of the lane whose number is this one's xor `distance`. For a whole warp."""
        of = value.type
        if of.bits == 64:
            halves = self.bitcast(value, "int32")
            for half in range(2):
                halves = self.insert(halves, half, self._swap(self.extract(halves, half), distance))
            return self.bitcast(halves, of.dtype)
        if of.dtype == "float32":
            return self.bitcast(self._swap(self.bitcast(value, "int32"), distance), of.dtype)
        if of.floating:
            return self.cast(self.swap(self.cast(value, "float32"), distance), of.dtype)
        return self.cast(self._swap(self.cast(value, "int32"), distance), of.dtype)

    def pin(self, value: Value) -> None:
        """Have a value computed by now. It costs no instruction.

        LLVM would move arithmetic into the branch that stores it, and keep its inputs till then.
        """
        self.declarations["llvm.fake.use"] = "declare void @llvm.fake.use(...)"
        self.statement(f"call void (...) @llvm.fake.use({value.typed})")

    def accumulator(self) -> Accumulator:
        """A tile of zeros."""
        return tuple(self.variable(0.0, FLOAT32) for _ in range(_SUMS_PER_LANE))

    @abstractmethod
    def barrier(self) -> None:
        """Wait for the whole block, after which its writes to shared memory can be read."""

    @abstractmethod
    def warp_barrier(self) -> None:
        """The same among the lanes of one warp."""

    @abstractmethod
    def start_copy(
        self, destination: Pointer, source: Pointer, lanes: int, inside: Value | None = None
    ) -> None:
        """Begin copying 4, 8 or 16 bytes to shared memory, or zeros if not `inside`. From sm_80."""

    @abstractmethod
    def commit_copies(self) -> None:
        """Make a group of the copies that this thread has begun since the last one."""

    @abstractmethod
    def await_copies(self, but: int) -> None:
        """Finish this thread's groups of copies, but for the latest few."""

    @abstractmethod
    def load_fragment(
        self, side: Side, tile: Pointer, stride: int, depth_contiguous: bool
    ) -> Fragment:
        """A warp loads an operand from shared memory: 16 lines, `stride` apart, from 32 bytes."""

    @abstractmethod
    def multiply_fragments(self, total: Accumulator, a: Fragment, b: Fragment) -> None:
        """A warp adds `a @ b` to the total, on the tensor cores."""

    @abstractmethod
    def store_accumulator(self, tile: Pointer, stride: int, total: Accumulator) -> None:
        """A warp stores 16 rows, `stride` apart, in shared memory."""

    @abstractmethod
    def _begin(self) -> tuple[Value, Value, Value]:
        """Start an entry point, and give its thread, block and part."""

    @abstractmethod
    def _end(self, launch: Launch, resident: int) -> None:
        """Add the finished entry point to the module."""

    @abstractmethod
    def _shared_memory(self, element: Type) -> Pointer:
        """The first byte of the block's shared memory, which will hold such elements."""

    @abstractmethod
    def _swap(self, word: Value, distance: int) -> Value: ...

    def _accessed(self, pointer: Pointer, size: int, align: int, write: bool) -> Pointer:
        """The address that a load or store goes to."""
        return pointer


def _masked(mask: Value | None) -> bool:
    if mask is not None and mask.type.lanes > 1:
        raise TypeError("a GPU has no masks by lane: guard the whole vector with one condition")
    return mask is not None
