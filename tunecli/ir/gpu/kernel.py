"""What a CUDA template writes with: launches, shared memory, barriers, shuffles and fragments."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tunecli.ir.builder import Builder
from tunecli.ir.gpu.launch import MOST_FOR_32_BITS, OPERAND_ALIGNMENT, WARP, Launch, Launches
from tunecli.ir.gpu.mma import Mma
from tunecli.ir.module import Module
from tunecli.ir.types import INDEX, Type
from tunecli.ir.values import Pointer, Scalar, Value
from tunecli.sizes import MOST_SIZE, Size, Symbol, Symbolic, bounds, symbols_in, typical

GLOBAL, SHARED = 1, 3
"""LLVM's address spaces."""
SHARED_ALIGNMENT = 128


@dataclass(frozen=True)
class Buffer:
    """An operand as the builder needs to know it."""

    name: str
    dtype: str
    size: Size
    writable: bool
    constant: bool = False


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


class GpuKernel(Builder, ABC):
    """Builds one kernel, which is one launch or several. Values do not outlive their launch.

    Operands start on 16 bytes. A vector that is loaded or stored must be aligned to its own size.
    """

    def __init__(
        self,
        buffers: Sequence[Buffer],
        symbol: str,
        capability: int,
        symbols: Sequence[Symbol] = (),
        overlaps: bool = False,
    ) -> None:
        """If it `overlaps`, a launch may begin before the one before it has ended."""
        super().__init__()
        self.overlaps = overlaps
        self.capability, self.symbols = capability, tuple(symbols)
        self.module = Module()
        self.buffers = tuple(buffers)
        self._operands = {
            buffer.name: Pointer(self, buffer.dtype, f"%operand{position}", GLOBAL)
            for position, buffer in enumerate(buffers)
        }
        self._parameters = [pointer.text for pointer in self._operands.values()]
        self._constants = {self._operands[own.name].text for own in buffers if own.constant}
        self._awaiting = False
        """The launch before may still be running, so only constants may be touched."""
        self._wanted: Size = 1
        self._values: dict[Symbol, Value] = {}
        self._symbol = symbol
        self._grids: list[Launch] = []
        self._scratch_bytes: Size = 0
        self._areas: dict[str, Size] = {}
        self._shared_bytes = 0
        self._indexed: dict[Size, None] = {}
        self.index = Type("uint32")
        """The type of a position. It is unsigned, so one comparison checks both ends of a range."""
        for buffer in buffers:
            self.will_index(buffer.size)

    @property
    def operands(self) -> Mapping[str, Pointer]:
        """By name. Until a launch has awaited its inputs, it has only the constants."""
        if not self._awaiting:
            return self._operands
        return {name: own for name, own in self._operands.items() if own.text in self._constants}

    def named(self, names: Mapping[str, str]) -> dict[str, Pointer]:
        """Operands under other names, which are the keys. Those that are absent are left out."""
        operands = self.operands
        return {new: operands[name] for new, name in names.items() if name in operands}

    @contextmanager
    def with_operands(self, operands: Mapping[str, Pointer]) -> Iterator[None]:
        """For emitting another task's launches as a part of this kernel."""
        outer, self._operands = self._operands, dict(operands)
        yield
        self._operands = outer

    @contextmanager
    def only_if(self, wanted: Size) -> Iterator[None]:
        """The body's launches are made by the calls in which a size is 1, and not 0."""
        outer, self._wanted = self._wanted, self._wanted * wanted
        yield
        self._wanted = outer

    @property
    def launches(self) -> Launches:
        names = tuple(symbol.name for symbol in self.symbols)
        limited = tuple(self._indexed) if self.index.bits == 32 else ()
        return Launches(tuple(self._grids), self._scratch_bytes, names, limited, bool(names))

    def symbol(self, symbol: Symbol) -> Value:
        if symbol not in self._values:
            number, table = self.symbols.index(symbol), self._argument(len(self.symbols))
            value = self.variable(self._argument(number))
            with self.when(table.ne(0)):
                # The table is no operand, so the emulator has no bounds to hold this load to.
                value.set(super().load(self.pointer(table, "int64", GLOBAL) + number))
            self._values[symbol] = value.get()
        return self._values[symbol]

    def will_index(self, count: Size) -> None:
        """Before any launch, make `index` wide enough for this many things.

        A size with no named range could be anything. It gets the faster width, and a check on
        each call.
        """
        unnamed = any(symbol.most == MOST_SIZE for symbol in symbols_in(count))
        if (typical(count) if unnamed else bounds(count)[1]) >= MOST_FOR_32_BITS:
            self.index = Type("uint64")
        elif unnamed and isinstance(count, Symbolic):
            self._indexed[count] = None

    def scratch(self, size: Size, dtype: str = "float32") -> Pointer:
        """Uninitialised elements that carry results to later launches. Ask before any launch."""
        start = -(-self._scratch_bytes // OPERAND_ALIGNMENT) * OPERAND_ALIGNMENT
        self._scratch_bytes = start + size * self._wanted * Type(dtype).itemsize
        self.will_index(size)
        self._areas[name := self.fresh("%area")] = start
        return Pointer(self, dtype, name, GLOBAL)

    @contextmanager
    def launch(
        self,
        blocks: Size,
        threads: int,
        *,
        parts: Size = 1,
        resident: int = 1,
        follows: bool = False,
        prepares: bool = False,
        constants_first: bool = False,
    ) -> Iterator[Position]:
        """Run the body on each thread of a grid of `blocks` by `parts`.

        The compiler keeps to the registers that let `resident` blocks share a multiprocessor.
        With `constants_first`, the body starts to load weights and then calls `await_inputs`.
        """
        if threads < WARP or threads % WARP:
            raise ValueError(f"a block is made of whole warps, and {threads} threads are not")
        for earlier in (self.lines, self.prologue, self._slots, self._sizes, self._values):
            earlier.clear()
        self._shared_bytes = 0
        position = Position(*(self.cast(place, self.index.dtype) for place in self._begin()))
        self._awaiting = True
        if not constants_first:
            self.await_inputs()
        yield position
        blocks *= self._wanted
        symbol = f"{self._symbol}_{len(self._grids)}"
        self._grids.append(
            Launch(symbol, blocks, parts, threads, self._shared_bytes, follows, prepares)
        )
        self._end(self._grids[-1], resident)

    def await_inputs(self) -> None:
        """From here on, a launch may use its other operands and its scratch."""
        self._awaiting = False
        if self.overlaps:
            self._await_earlier()
        for name, start in self._areas.items():
            scratch, offset = Pointer(self, "uint8", "%scratch", GLOBAL), self.coerce(start, INDEX)
            self.statement(f"{name} = getelementptr i8, {scratch.typed}, {offset.typed}")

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

    def lanes(self, vector: Value) -> list[Value]:
        return [self.extract(vector, lane) for lane in range(vector.type.lanes)]

    def joined(self, scalars: Sequence[Value]) -> Value:
        """As a vector. On a GPU that is only a name for several registers."""
        vector = self.constant(0, Type(scalars[0].type.dtype, len(scalars)))
        for lane, scalar in enumerate(scalars):
            vector = self.insert(vector, lane, scalar)
        return vector

    def pin(self, value: Value) -> None:
        """Have a value computed by now. It costs no instruction.

        LLVM would move arithmetic into the branch that stores it, and keep its inputs till then.
        """
        self.declarations["llvm.fake.use"] = "declare void @llvm.fake.use(...)"
        self.statement(f"call void (...) @llvm.fake.use({value.typed})")

    @abstractmethod
    def exp2(self, x: Value) -> Value:
        """Of each float32 lane, by the hardware. Results below the normal range are zero."""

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
    def load_matrices(self, lines: Sequence[Pointer], transposed: bool) -> list[Value]:
        """A warp's `ldmatrix` for each pointer: a lane gets one int32 of each of four matrices.

        Lane `8 * matrix + line` points at that line's 16 bytes in shared memory. `mma.py` gives
        the layout. Transposing treats the elements as 16 bits wide.
        """

    @abstractmethod
    def multiply(
        self, form: Mma, a: Sequence[Value], b: Sequence[Value], sums: Sequence[Value]
    ) -> list[Value]:
        """A warp's `mma.sync` for each `a` with each `b`, row by row, added to its own `sums`.

        Each is a vector of the instruction's registers, in order. Those of operands are int32.
        """

    @abstractmethod
    def _argument(self, number: int) -> Value:
        """One of the int64 arguments that follow the scratch."""

    @abstractmethod
    def _await_earlier(self) -> None:
        """Wait for the launch before to end, and let the next one begin."""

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
