"""A GPU kernel as IR for LLVM's NVPTX back end."""

from collections.abc import Sequence

from tunecli.ir.gpu.kernel import (
    GLOBAL,
    SHARED,
    SHARED_ALIGNMENT,
    Accumulator,
    Fragment,
    GpuKernel,
    Side,
)
from tunecli.ir.gpu.launch import OPERAND_ALIGNMENT, WARP, Launch
from tunecli.ir.types import FLOAT32, INT32, Type
from tunecli.ir.values import Pointer, Value

_WHOLE_WARP = -1
_WMMA = "llvm.nvvm.wmma.m16n16k16"
_HALF_PAIR = Type("float16", 2)
_PAIRS_PER_FRAGMENT = 8


class NvptxKernel(GpuKernel):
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

    def load_fragment(
        self, side: Side, tile: Pointer, stride: int, depth_contiguous: bool
    ) -> Fragment:
        name = f"{_WMMA}.load.{side}.{_layout(side, depth_contiguous)}.stride.f16.p{SHARED}"
        pairs = self._call_for_several(
            name, _HALF_PAIR, _PAIRS_PER_FRAGMENT, [tile, self._word(stride)]
        )
        return Fragment(pairs, depth_contiguous)

    def multiply_fragments(self, total: Accumulator, a: Fragment, b: Fragment) -> None:
        layouts = f"{_layout('a', a.depth_contiguous)}.{_layout('b', b.depth_contiguous)}"
        arguments = [*a.pieces, *b.pieces, *(one.get() for one in total)]
        name = f"{_WMMA}.mma.{layouts}.f32.f32"
        sums = self._call_for_several(name, FLOAT32, len(total), arguments)
        for variable, value in zip(total, sums, strict=True):
            variable.set(value)

    def store_accumulator(self, tile: Pointer, stride: int, total: Accumulator) -> None:
        name = f"{_WMMA}.store.d.row.stride.f32.p{SHARED}"
        self.call(name, None, tile, *(one.get() for one in total), self._word(stride))

    def _begin(self) -> tuple[Value, Value, Value]:
        thread, block, part = (
            self.call(f"llvm.nvvm.read.ptx.sreg.{register}", Type("uint32"))
            for register in ("tid.x", "ctaid.x", "ctaid.y")
        )
        return thread, block, part

    def _end(self, launch: Launch, resident: int) -> None:
        pointer, aligned = f"ptr addrspace({GLOBAL}) noalias", f"align {OPERAND_ALIGNMENT} "
        # Inputs that nothing else can write are read through the read-only cache.
        parameters = [
            f"{pointer} {aligned * (buffer.size > 1)}{'readonly ' * (not buffer.writable)}"
            + self.operands[buffer.name].text
            for buffer in self.buffers
        ]
        listed = ", ".join([*parameters, f"{pointer} {aligned}%scratch"])
        bounds = f'"nvvm.maxntid"="{launch.threads}" "nvvm.minctasm"="{resident}"'
        header = f'ptx_kernel void @{launch.symbol}({listed}) convergent "no-builtins" {bounds}'
        self.module.add(launch.symbol, header, self)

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

    def _call_for_several(
        self, name: str, each: Type, count: int, arguments: Sequence[Value | Pointer]
    ) -> tuple[Value, ...]:
        result = "{" + ", ".join([each.text] * count) + "}"
        types = (one.type.text if isinstance(one, Value) else one.type_text for one in arguments)
        self.declarations[name] = f"declare {result} @{name}({', '.join(types)})"
        listed = ", ".join(one.typed for one in arguments)
        # LLVM must not move what a warp does together into a branch that only some lanes take.
        whole = self.assign(f"call {result} @{name}({listed}) convergent")
        return tuple(self.emit(each, f"extractvalue {result} {whole}, {at}") for at in range(count))


def _layout(side: Side, depth_contiguous: bool) -> str:
    """The depth runs along the rows of `a` and down the columns of `b`."""
    return "row" if depth_contiguous == (side == "a") else "col"
