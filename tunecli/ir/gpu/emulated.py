"""A GPU kernel as IR for the host: each thread is a coroutine, and each access is checked.

A thread suspends wherever it would wait for others. The functions named `emulator_*` are those
of `emulator_memory` and `emulator_matrices`. `emulator_threads` decides which thread runs next.
"""

import math as numbers
from collections.abc import Sequence

from tunecli.ir import math
from tunecli.ir.gpu.kernel import GLOBAL, SHARED, Buffer, GpuKernel
from tunecli.ir.gpu.launch import WARP, Launch
from tunecli.ir.gpu.mma import Mma
from tunecli.ir.gpu.state import Field, State, Stop
from tunecli.ir.types import INDEX, Type
from tunecli.ir.values import Index, Pointer, Value
from tunecli.sizes import Symbol

_COROUTINES = """
declare token @llvm.coro.id(i32, ptr, ptr, ptr)
declare ptr @llvm.coro.begin(token, ptr)
declare i8 @llvm.coro.suspend(token, i1)
declare void @llvm.coro.end(ptr, i1, token)
"""
_FRAME_ALIGNMENT = 64
_WIDEST_ELEMENT = 8
_TF32_BITS = -1 << 13


class EmulatedKernel(GpuKernel):
    def __init__(
        self,
        buffers: Sequence[Buffer],
        symbol: str,
        capability: int,
        symbols: Sequence[Symbol] = (),
        overlaps: bool = False,
    ) -> None:
        super().__init__(buffers, symbol, capability, symbols, overlaps)
        self.piece_bytes = _WIDEST_ELEMENT
        """The narrowest element in shared memory: races are looked for between such pieces."""
        self._state = State(self)
        self._sites = 0

    def exp2(self, x: Value) -> Value:
        return math.exp(self, x * numbers.log(2))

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

    def load_matrices(self, lines: Sequence[Pointer], transposed: bool) -> list[Value]:
        for number, line in enumerate(lines):
            self._emulator("put_line", number, line, self._site())
        self._suspend(Stop.EXCHANGE)
        words = self.local("int32", 4 * len(lines))
        self._emulator("take_words", words, 4 * len(lines), int(transposed))
        return [self.load(words + 4 * number, 4) for number in range(len(lines))]

    def multiply(
        self, form: Mma, a: Sequence[Value], b: Sequence[Value], sums: Sequence[Value]
    ) -> list[Value]:
        elements, first = self.local("float32", form.down * form.deep * form.per_word), 0
        for operands, kind, down in ((a, form.a, form.down), (b, form.b, 1)):
            for words in operands:
                self.store(elements, self._widened(words, kind))
                self._emulator("put_operand", elements, first, down, form.deep, form.per_word)
                first += down
        self._suspend(Stop.EXCHANGE)
        each = 2 * form.down
        products = self.local("float32", each * len(sums))
        self._emulator("take_products", products, len(a), form.down, len(b), form.depth)
        return [
            total + self.cast(self.load(products + each * number, each), form.sum_dtype)
            for number, total in enumerate(sums)
        ]

    def _widened(self, words: Value, kind: str) -> Value:
        """As float32, in which even one instruction's sums of bytes are exact."""
        if kind == "tf32":
            return self.bitcast(words & _TF32_BITS, "float32")
        if kind == "bf16":
            return self.bitcast(self.cast(self.bitcast(words, "uint16"), "int32") << 16, "float32")
        dtype = {"f16": "float16", "s8": "int8", "u8": "uint8"}[kind]
        return self.cast(self.bitcast(words, dtype), "float32")

    def _argument(self, number: int) -> Value:
        return self.load(self._state.pointer(Field.ARGUMENTS) + (len(self.buffers) + 1 + number))

    def _await_earlier(self) -> None:
        """Launches take turns here. The builder itself keeps a template from reading too early."""

    def _begin(self) -> tuple[Value, Value, Value]:
        self.declarations["llvm.coro"] = _COROUTINES
        self.statement("%identity = call token @llvm.coro.id(i32 0, ptr null, ptr null, ptr null)")
        size = (self.call("llvm.coro.size.i64", INDEX) + _FRAME_ALIGNMENT - 1) & -_FRAME_ALIGNMENT
        memory = self.call("aligned_alloc", INDEX, self.constant(_FRAME_ALIGNMENT), size)
        frame = self.pointer(memory, "uint8")
        self.statement(f"%frame = call ptr @llvm.coro.begin(token %identity, {frame.typed})")
        self._suspend(Stop.END)
        arguments = self._state.pointer(Field.ARGUMENTS)
        for position, name in enumerate([*self._parameters, "%scratch"]):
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
        self.store(self._state.exchange(0, "int32") + self._state[Field.THREAD] % WARP, word)
        self._suspend(Stop.EXCHANGE)
        other = (self._state[Field.THREAD] ^ distance) % WARP
        return self.load(self._state.exchange(1, "int32") + other)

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
