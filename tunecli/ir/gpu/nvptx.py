"""A GPU kernel as IR for LLVM's NVPTX back end."""

from collections.abc import Sequence
from itertools import product

from tunecli.ir.gpu.kernel import GLOBAL, SHARED, SHARED_ALIGNMENT, Buffer, GpuKernel
from tunecli.ir.gpu.launch import OPERAND_ALIGNMENT, WARP, Launch
from tunecli.ir.gpu.mma import Mma
from tunecli.ir.types import FLOAT32, INDEX, INT32, Type
from tunecli.ir.values import Pointer, Value

_WHOLE_WARP = -1


class NvptxKernel(GpuKernel):
    def exp2(self, x: Value) -> Value:
        name = "llvm.nvvm.ex2.approx.ftz.f32"
        return self.joined([self.call(name, FLOAT32, lane) for lane in self.lanes(x)])

    def barrier(self) -> None:
        self.call("llvm.nvvm.barrier.cta.sync.aligned.all", None, self._word(0))

    def warp_barrier(self) -> None:
        self.call("llvm.nvvm.bar.warp.sync", None, self._word(_WHOLE_WARP))

    def start_copy(
        self, destination: Pointer, source: Pointer, lanes: int, inside: Value | None = None
    ) -> None:
        size = lanes * Type(source.dtype).itemsize
        # Only copies of 16 bytes can go round the first cache.
        name = f"llvm.nvvm.cp.async.{'cg' if size == 16 else 'ca'}.shared.global.{size}"
        if inside is None:
            self.call(name, None, destination, source)
        else:
            read = self.select(inside, self._word(size), 0)
            self.call(f"{name}.s", None, destination, source, read)

    def commit_copies(self) -> None:
        self.call("llvm.nvvm.cp.async.commit.group", None)

    def await_copies(self, but: int) -> None:
        self.call("llvm.nvvm.cp.async.wait.group", None, self._word(but))

    def load_matrices(self, lines: Sequence[Pointer], transposed: bool) -> list[Value]:
        name = f"llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.b16.p{SHARED}"
        return [self._call_for_vector(name, Type("int32", 4), [line]) for line in lines]

    def multiply(
        self, form: Mma, a: Sequence[Value], b: Sequence[Value], sums: Sequence[Value]
    ) -> list[Value]:
        # LLVM names the float16 forms by their sums, and takes their words as halves.
        types = "f32.f32" if form.a == "f16" else ".".join(dict.fromkeys((form.a, form.b)))
        name = f"llvm.nvvm.mma.{form.shape}.row.col.{types}"

        def registers(operand: Value) -> list[Value]:
            words = self.lanes(operand)
            return [self.bitcast(one, "float16") for one in words] if form.a == "f16" else words

        pairs = product(map(registers, a), map(registers, b))
        return [
            self._call_for_vector(name, total.type, [*left, *right, *self.lanes(total)])
            for (left, right), total in zip(pairs, sums, strict=True)
        ]

    def _argument(self, number: int) -> Value:
        return Value(self, INDEX, f"%size{number}")

    def _await_earlier(self) -> None:
        # As text that clobbers memory, because no load or store may be moved across the wait.
        for instruction in ("griddepcontrol.wait;", "griddepcontrol.launch_dependents;"):
            self.statement(f'call void asm sideeffect "{instruction}", "~{{memory}}"()')

    def _begin(self) -> tuple[Value, Value, Value]:
        thread, block, part = (
            self.call(f"llvm.nvvm.read.ptx.sreg.{register}", Type("uint32"))
            for register in ("tid.x", "ctaid.x", "ctaid.y")
        )
        return thread, block, part

    def _end(self, launch: Launch, resident: int) -> None:
        scratch = Buffer("scratch", "uint8", OPERAND_ALIGNMENT, writable=True)
        pointers = zip((*self.buffers, scratch), (*self._parameters, "%scratch"), strict=True)
        count = len(self.symbols) + 1 if self.symbols else 0
        listed = ", ".join(
            [self._parameter(buffer, name) for buffer, name in pointers]
            + [self._argument(number).typed for number in range(count)]
        )
        bounds = f'"nvvm.maxntid"="{launch.threads}" "nvvm.minctasm"="{resident}"'
        header = f'ptx_kernel void @{launch.symbol}({listed}) convergent "no-builtins" {bounds}'
        self.module.add(launch.symbol, header, self)

    def _parameter(self, buffer: Buffer, name: str) -> str:
        """An input that nothing else can write is read through the read-only cache.

        Such a load may be moved anywhere, so what an overlapping launch writes must not be one.
        """
        words = [f"ptr addrspace({GLOBAL})"]
        if buffer.constant or not self.overlaps:
            words.append("noalias" if buffer.writable else "noalias readonly")
        if buffer.size not in (0, 1):
            words.append(f"align {OPERAND_ALIGNMENT}")
        return " ".join([*words, name])

    def _shared_memory(self, element: Type) -> Pointer:
        # Sized at the launch, because no more than 48 KB can be declared in the code.
        self.declarations["shared"] = (
            f"@shared = external addrspace({SHARED}) global [0 x i8], align {SHARED_ALIGNMENT}"
        )
        return Pointer(self, "uint8", "@shared", SHARED)

    def _swap(self, word: Value, distance: int) -> Value:
        lanes, last = self._word(_WHOLE_WARP), self._word(WARP - 1)
        name = "llvm.nvvm.shfl.sync.bfly.i32"
        return self.call(name, INT32, lanes, word, self._word(distance), last)

    def _word(self, number: int) -> Value:
        return self.constant(number, INT32)

    def _call_for_vector(self, name: str, of: Type, arguments: Sequence[Value | Pointer]) -> Value:
        result = "{" + ", ".join([of.scalar.text] * of.lanes) + "}"
        types = (one.type.text if isinstance(one, Value) else one.type_text for one in arguments)
        self.declarations[name] = f"declare {result} @{name}({', '.join(types)})"
        listed = ", ".join(one.typed for one in arguments)
        # LLVM must not move what a warp does together into a branch that only some lanes take.
        whole = self.assign(f"call {result} @{name}({listed}) convergent")
        fields = (f"extractvalue {result} {whole}, {at}" for at in range(of.lanes))
        return self.joined([self.emit(of.scalar, field) for field in fields])
