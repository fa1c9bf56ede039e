"""The builder for CPU kernels, which a whole team of threads runs together.

A kernel is `void kernel(void **arguments, Member *member)`. The arguments are the task's inputs,
its outputs, a scratch buffer and, for a task with open sizes, the int64 values of its symbols.
The threads of its team enter the kernel, and `parallel` shares work out. The team is no larger than
the longest parallel loop.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from enum import IntEnum
from functools import reduce

from tunecli.ir.builder import Builder
from tunecli.ir.half import to_bfloat16_bits
from tunecli.ir.module import Module
from tunecli.ir.types import INDEX, Type
from tunecli.ir.values import Index, Pointer, Scalar, Value
from tunecli.ops.task import Operand
from tunecli.sizes import Size, Symbol
from tunecli.targets.target import CpuTarget


class Member(IntEnum):
    """The words of a thread's record that kernels use. The rest belongs to the pool."""

    CLAIM = 0
    THREAD = 1
    JOIN = 2
    TEAM = 3
    VOTES = 4
    """Two counts of `VOTE_BITS` each, which the next barrier adds up over the team."""
    TALLY = 5
    """What they came to at the last barrier."""


VOTE_BITS = 16
SCRATCH_ALIGNMENT = 64


def function_attributes(target: CpuTarget) -> str:
    # Without a stated width, LLVM splits 512-bit vectors in two on Intel's chips. The C library's
    # memset is kept out of small loops, and out of the symbols that a kernel needs.
    bits = 32 * target.lanes
    width = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
    return f'nounwind "no-builtins" {width}'


class CpuKernel(Builder):
    def __init__(
        self, operands: Sequence[Operand], target: CpuTarget, symbols: Sequence[Symbol] = ()
    ) -> None:
        super().__init__()
        self._symbols = tuple(symbols)
        self.target = target
        self.scratch_bytes: Size = 0
        arguments = Pointer(self, "int64", "%arguments")
        self.operands = {
            operand.name: self.load_pointer(arguments + position, operand.dtype)
            for position, operand in enumerate(operands)
        }
        self._scratch = self.load_pointer(arguments + len(operands), "uint8")
        self._member = Pointer(self, "int64", "%member")
        self._claim = self.load_pointer(self._member + Member.CLAIM, "uint8")
        self.thread = self.load(self._member + Member.THREAD)
        """Below `target.threads`."""
        self._body_start = len(self.lines)
        self.most_threads: Index = target.threads
        """For its team."""
        self.ballot: Callable[[], tuple[Value, Value]] | None = None
        """While it is set, a thread casts its two bools as votes after each parallel item."""
        self._counts: list[Index] = []
        self._in_parallel = False

    def symbol(self, symbol: Symbol) -> Value:
        argument = Pointer(self, "int64", "%arguments") + (len(self.operands) + 1)
        return self.load(self.load_pointer(argument, "int64") + self._symbols.index(symbol))

    @contextmanager
    def parallel(self, count: Index) -> Iterator[Value]:
        """Run the body once for each item, on some thread, and then wait for all threads.

        Each thread takes its own even range of items in order, and then helps the others from the
        ends of theirs. An item should be worth a microsecond or so. Every thread must reach it.
        """
        if self._in_parallel:
            raise TypeError("parallel loops do not nest: multiply their counts")
        self._counts.append(count)
        self._in_parallel = True
        with self.forever() as loop:
            item = self.call(self._claim, INDEX, self._member, self.coerce(count, INDEX))
            loop.leave_if(item < 0)
            yield item
            if self.ballot:
                first, second = (self.cast(vote, "int64") for vote in self.ballot())
                self.store(self._member + Member.VOTES, first + (second << VOTE_BITS))
        self._in_parallel = False

    @contextmanager
    def evenly(self, count: Index) -> Iterator[Value]:
        """A parallel loop of items too small to claim, which does not make the team any larger."""
        threads = self.load(self._member + Member.TEAM)
        with self.loop(
            self.thread * count // threads, (self.thread + 1) * count // threads
        ) as item:
            yield item
        self._barrier()

    def tally(self) -> tuple[Value, Value]:
        """For each of the two votes, whether any thread's last one in the last loop was true."""
        counts = self.load(self._member + Member.TALLY)
        return (counts & ((1 << VOTE_BITS) - 1)).ne(0), (counts >> VOTE_BITS).ne(0)

    def over_team(self, own: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Every thread's value combined into one, which takes two barriers."""
        lanes, threads = own.type.lanes, self.load(self._member + Member.TEAM)
        slots = self.shared_scratch(lanes * self.target.threads, own.type.dtype)
        self.store(slots + self.thread * lanes, own)
        self._barrier()
        result = self.variable(self.load(slots, lanes))
        with self.loop(1, threads) as thread:
            result.set(combine(result.get(), self.load(slots + thread * lanes, lanes)))
        self._barrier()
        return result.get()

    def _barrier(self) -> None:
        self.call(self._claim, INDEX, self._member, self.constant(0))

    def shared_scratch(self, size: Size, dtype: str = "float32") -> Pointer:
        """Uninitialised elements that all threads see."""
        start = self._scratch + self.scratch_bytes
        self.scratch_bytes += _aligned_bytes(size, dtype)
        return start.as_dtype(dtype)

    def thread_scratch(self, size: Size, dtype: str = "float32") -> Pointer:
        """Uninitialised elements that each thread has for itself."""
        each = _aligned_bytes(size, dtype)
        start = self.shared_scratch(each * self.target.threads, "uint8")
        return (start + self.thread * each).as_dtype(dtype)

    def store(
        self, pointer: Pointer, value: Scalar, mask: Value | None = None, align: int | None = None
    ) -> None:
        """A masked store takes AMD's cores tens of cycles, so known lanes go in plain pieces."""
        count = None if mask is None else self.first_lanes.get(mask.text)
        if mask is None or count is None or "avx512f" in self.target.features:
            super().store(pointer, value, mask, align)
            return
        vector, start = self.coerce(value, Type(pointer.dtype, mask.type.lanes)), 0
        while start < count:
            end = start + (1 << (count - start).bit_length() - 1)
            super().store(pointer + start, self.shuffle(vector, vector, range(start, end)))
            start = end

    def permute(self, vector: Value, sources: Value) -> Value:
        """Each lane of a whole float32 vector from the lane that an int32 vector names."""
        if self.target.lanes == 16:
            return self.call("llvm.x86.avx512.permvar.sf.512", vector.type, vector, sources)
        if "avx2" in self.target.features:
            return self.call("llvm.x86.avx2.permps", vector.type, vector, sources)
        # LLVM finds the byte shuffle in this where the chip has one.
        result = vector
        for lane in range(vector.type.lanes):
            result = self.insert(result, lane, self.extract(vector, self.extract(sources, lane)))
        return result

    def to_bfloat16(self, x: Value) -> Value:
        """The bits of the nearest bfloat16, as uint16. Subnormals may become zero."""
        if "avx512bf16" in self.target.features:
            return self.bitcast(self.cast(x, "bfloat16"), "uint16")
        return to_bfloat16_bits(self, x)

    def module_text(self, symbol: str) -> str:
        body = self.lines[self._body_start :]
        del self.lines[self._body_start :]
        serial = not self._counts
        join = self.load_pointer(self._member + Member.JOIN, "uint8")
        wanted = self.coerce(1 if serial else self._team_size(), INDEX)
        with (
            self.when(self.call(join, INDEX, self._member, wanted).ne(0)),
            self.parallel(1) if serial else nullcontext(),
        ):
            self.lines += body
        module = Module()
        header = f"void @{symbol}(ptr %arguments, ptr %member) {function_attributes(self.target)}"
        module.add(symbol, header, self)
        return module.text

    def _team_size(self) -> Index:
        if any(isinstance(count, Value) for count in self._counts):
            return self.most_threads
        return self.minimum(reduce(self.maximum, self._counts), self.most_threads)


def _aligned_bytes(size: Size, dtype: str) -> Size:
    return -(-size * Type(dtype).itemsize // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
