"""A GPU kernel as IR for the host: each thread is a coroutine, and each access is checked.

A thread suspends wherever it would wait for others. The functions named `emulator_*` are those
of `emulator_memory`, and `emulator_threads` decides which thread runs next.
"""

from collections.abc import Sequence

from tunecli.ir.gpu.kernel import (
    FRAGMENT,
    GLOBAL,
    SHARED,
    Accumulator,
    Buffer,
    Fragment,
    GpuKernel,
    Side,
)
from tunecli.ir.gpu.launch import WARP, Launch
from tunecli.ir.gpu.state import Field, State, Stop
from tunecli.ir.types import INDEX, Type
from tunecli.ir.values import Index, Pointer, Value

_COROUTINES = """
declare token @llvm.coro.id(i32, ptr, ptr, ptr)
declare ptr @llvm.coro.begin(token, ptr)
declare i8 @llvm.coro.suspend(token, i1)
declare void @llvm.coro.end(ptr, i1, token)
"""
_FRAME_ALIGNMENT = 64
_WIDEST_ELEMENT = 8


class EmulatedKernel(GpuKernel):
    def __init__(self, buffers: Sequence[Buffer], symbol: str) -> None:
        super().__init__(buffers, symbol)
        self.piece_bytes = _WIDEST_ELEMENT
        """The narrowest element in shared memory: races are looked for between such pieces."""
        self._state = State(self)
        self._sites = 0

    def barrier(self) -> None:
        self._suspend(Stop.BLOCK_BARRIER)

    def warp_barrier(self) -> None:
        self._suspend(Stop.WARP_BARRIER)

    def start_copy(
        self, destination: Pointer, source: Pointer, lanes: int, inside: Value | None = None
    ) -> None:
        size = lanes * Type(source.dtype).itemsize
        wanted = 1 if inside is None else self.cast(inside, "int64")
        self._emulator("start_copy", destination, source, size, wanted, self._site())

    def commit_copies(self) -> None:
        self._emulator("commit_copies")

    def await_copies(self, but: int) -> None:
        self._emulator("await_copies", but)

    # Here a lane owns half a row of the sums, so it keeps one row of `a` and eight columns of `b`.

    def load_fragment(
        self, side: Side, tile: Pointer, stride: int, depth_contiguous: bool
    ) -> Fragment:
        lane = self._state[Field.THREAD] % WARP
        first, count = (lane // 2, 1) if side == "a" else (lane % 2 * 8, 8)
        kept = self.local("float32", FRAGMENT * count)
        layout = (stride, int(depth_contiguous), first, count)
        self._emulator("load_fragment", kept, tile, *layout, self._site())
        return Fragment((kept,), depth_contiguous)

    def multiply_fragments(self, total: Accumulator, a: Fragment, b: Fragment) -> None:
        sums = self._gathered(total)
        self._emulator("multiply", sums, *a.pieces, *b.pieces, self._site())
        for at, variable in enumerate(total):
            variable.set(self.load(sums + at))

    def store_accumulator(self, tile: Pointer, stride: int, total: Accumulator) -> None:
        self._emulator("store_accumulator", self._gathered(total), tile, stride, self._site())

    def _gathered(self, total: Accumulator) -> Pointer:
        sums = self.local("float32", len(total))
        for at, variable in enumerate(total):
            self.store(sums + at, variable.get())
        return sums

    def _begin(self) -> tuple[Value, Value, Value]:
        self.declarations["llvm.coro"] = _COROUTINES
        self.statement("%identity = call token @llvm.coro.id(i32 0, ptr null, ptr null, ptr null)")
        size = (self.call("llvm.coro.size.i64", INDEX) + _FRAME_ALIGNMENT - 1) & -_FRAME_ALIGNMENT
        memory = self.call("aligned_alloc", INDEX, self.constant(_FRAME_ALIGNMENT), size)
        frame = self.pointer(memory, "uint8")
        self.statement(f"%frame = call ptr @llvm.coro.begin(token %identity, {frame.typed})")
        self._suspend(Stop.END)
        arguments = self._state.pointer(Field.ARGUMENTS)
        names = [*(pointer.text for pointer in self.operands.values()), "%scratch"]
        for position, name in enumerate(names):
            self.statement(f"{name} = load ptr addrspace({GLOBAL}), {(arguments + position).typed}")
        return self._state[Field.THREAD], self._state[Field.BLOCK], self._state[Field.PART]

    def _end(self, launch: Launch, resident: int) -> None:
        self._suspend(Stop.END)
        self.statement("unreachable")
        self.label("suspended")
        self.statement("call void @llvm.coro.end(ptr %frame, i1 false, token none)")
        header = f"i64 @{launch.symbol}(ptr %state) presplitcoroutine"
        self.module.add(launch.symbol, header, self, self.address(Pointer(self, "uint8", "%frame")))

    def _shared_memory(self, element: Type) -> Pointer:
        self.piece_bytes = min(self.piece_bytes, element.itemsize)
        return self._state.pointer(Field.SHARED, "uint8", SHARED)

    def _swap(self, word: Value, distance: int) -> Value:
        # Rounds take turns in two halves, since early lanes go on before late ones have read.
        def place(rounds_ago: int, other: int) -> Pointer:
            half = (self._state[Field.ROUND] - rounds_ago) & 1
            lane = (self._state[Field.THREAD] ^ other) % WARP
            return self._state.pointer(Field.EXCHANGE, "int32") + (half * WARP + lane)

        self.store(place(0, 0), word)
        self._suspend(Stop.SHUFFLE)
        return self.load(place(1, distance))

    def _accessed(self, pointer: Pointer, size: int, align: int, write: bool) -> Pointer:
        name = "shared_access" if pointer.space == SHARED else "global_access"
        allowed = self._emulator(name, pointer, size, align, int(write), self._site())
        return self.pointer(allowed, pointer.dtype, pointer.space)

    def _suspend(self, stop: Stop) -> None:
        self._state[Field.STOP] = self._site() * len(Stop) + stop.value
        outcome = self.assign("call i8 @llvm.coro.suspend(token none, i1 false)")
        resumed = self.fresh("resumed")
        self.statement(f"switch i8 {outcome}, label %suspended [i8 0, label %{resumed}]")
        self.label(resumed)

    def _site(self) -> int:
        self._sites += 1
        return self._sites

    def _emulator(self, name: str, *arguments: Index | Pointer) -> Value:
        words = (
            self.address(one) if isinstance(one, Pointer) else self.coerce(one, INDEX)
            for one in arguments
        )
        return self.call(f"emulator_{name}", INDEX, self._state.base, *words)
