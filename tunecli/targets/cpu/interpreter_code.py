"""The interpreter that walks a model's plan between its kernels, written in the kernel IR.

    int64 tunecli_interpret(int64 *registers, int64 entry)    0, NO_MEMORY, PAUSED or a check
    void  tunecli_release(int64 *arenas, int64 count)

An instruction is four int32: an opcode, a target, and the numbers of two registers. The pool's
step tables and the kernels' arguments are registers too. An arena is an address and a capacity,
both zero at first.
"""

from enum import IntEnum
from functools import cache

import xxhash

from tunecli.ir.builder import Builder, Variable
from tunecli.ir.module import Module
from tunecli.ir.types import INDEX, INT32, Type
from tunecli.ir.values import Pointer, Value
from tunecli.targets.cpu.compile import compile_object
from tunecli.targets.cpu.pool_code import RUN, nanoseconds, pool_module
from tunecli.targets.target import CpuTarget

INTERPRET, RELEASE = "tunecli_interpret", "tunecli_release"
NO_MEMORY = -1
"""An arena cannot be had, or a size overflows."""
PAUSED = -3
"""A loop has used up its time slice. Entering at RESUME goes on with the run."""

_RUNNING = -2
_PAGE, _HUGE_PAGE = 4096, 2 << 20
_MADV_HUGEPAGE = 14


class Register(IntEnum):
    """Those that whoever loads the code sets."""

    REGISTERS = 0
    """The address of this one."""
    CODE = 1
    POOL = 2
    ARENAS = 3
    WEIGHTS = 4
    KERNELS = 5
    """The address of a table of the kernels' addresses."""
    MEMORY = 6
    """The bytes by which the arenas may still grow."""
    TIMES = 7
    RUNS = 8
    """Both zero, or the addresses of each call's nanoseconds and runs, which are added to."""
    ARGUMENT = 9
    """For an entry's own use."""
    SLICE = 10
    """The nanoseconds after which a loop pauses the run, or zero for never."""
    RESUME = 11


class Op(IntEnum):
    """The first nine set the target register from the left one and the right one."""

    ADD = 0
    MULTIPLY = 1
    FLOOR_DIV = 2
    MIN = 3
    MAX = 4
    AND = 5
    LOAD = 6
    """The int64 at the sum of the two."""
    LOAD_BYTE = 7
    RESERVE = 8
    """The address of the left-th arena, grown to the right's bytes. Growing loses its data."""
    JUMP_IF_LESS = 9
    """The target counts instructions from the next one."""
    REQUIRE_AT_MOST = 10
    """Otherwise the target is returned."""
    REQUIRE_EQUAL = 11
    RUN = 12
    """The step table at the target: left steps, of which the first is the right-th call."""
    RETURN = 13


def interpreter_module(target: CpuTarget) -> str:
    module = Module()
    k = Builder()
    result = _Interpreter(k, target).run()
    module.add(INTERPRET, f"i64 @{INTERPRET}(ptr %registers, i64 %start) nounwind", k, result)
    k = Builder()
    with k.loop(Value(k, INDEX, "%count")) as number:
        _empty(k, Pointer(k, "int64", "%arenas") + 2 * number)
    module.add(RELEASE, f"void @{RELEASE}(ptr %arenas, i64 %count) nounwind", k)
    return module.text


def runtime_object(target: CpuTarget, stored: bytes = b"") -> bytes:
    """The pool and the interpreter. What a file stored serves if this release would make it too."""
    stamp, modules = _runtime_source(target)
    return stored if stamp.encode() in stored else _compiled(target, modules)


@cache
def _runtime_source(target: CpuTarget) -> tuple[str, tuple[str, ...]]:
    modules = (pool_module(target), interpreter_module(target))
    stamp = f"tunecli_runtime_{xxhash.xxh3_64_hexdigest(''.join(modules).encode())}"
    marker = Module()
    marker.add(stamp, f"void @{stamp}() nounwind", Builder())
    return stamp, (*modules, marker.text)


@cache
def _compiled(target: CpuTarget, modules: tuple[str, ...]) -> bytes:
    return compile_object(target, *modules)


def allocate_pages(k: Builder, target: CpuTarget, result: Pointer, size: Value) -> Value:
    """Store the address of memory for `free`, and give its size. Both are 0 if there is none."""
    unit = k.select(size >= _HUGE_PAGE // 2, _HUGE_PAGE, _PAGE)
    size = (k.maximum(size, 1) + unit - 1) & -unit
    made = k.call("posix_memalign", INT32, result, unit, size).eq(0)
    k.store(result, 0, mask=~made)
    if "linux" in target.triple:
        with k.when(made & unit.eq(_HUGE_PAGE)):
            advice = k.constant(_MADV_HUGEPAGE, INT32)
            k.call("madvise", INT32, k.load_pointer(result, "uint8"), size, advice)
    return k.select(made, size, 0)


def _empty(k: Builder, arena: Pointer) -> None:
    k.call("free", None, k.load_pointer(arena, "uint8"))
    k.store(arena, 0)
    k.store(arena + 1, 0)


class _Interpreter:
    def __init__(self, k: Builder, target: CpuTarget) -> None:
        self._k, self._target = k, target
        self._registers = Pointer(k, "int64", "%registers")
        self._status: Variable = k.variable(_RUNNING)
        self._next: Variable = k.variable(Value(k, INDEX, "%start"))
        self._first_trip: Variable = k.variable(0)
        """When a loop first jumped back in this call."""

    def run(self) -> Value:
        k = self._k
        code = k.load_pointer(self._registers + int(Register.CODE), "int32")
        with k.forever() as program:
            at = self._next.get()
            self._next.set(at + 1)
            opcode, target, *operands = (
                k.cast(k.load(code + (4 * at + word)), "int64") for word in range(4)
            )
            left, right = (k.load(self._registers + number) for number in operands)
            for op in k.cases(opcode, [int(one) for one in Op]):
                if op <= Op.RESERVE:
                    value, place = self._compute(Op(op), left, right), self._registers + target
                    # Most runs repeat the last one's values, and a store would take the line out
                    # of the other threads' caches.
                    k.store(place, value, mask=k.load(place).ne(value))
                else:
                    self._control(Op(op), target, left, right)
            program.leave_if(self._status.get().ne(_RUNNING))
        return self._status.get()

    def _compute(self, op: Op, left: Value, right: Value) -> Value:
        k = self._k
        match op:
            case Op.ADD | Op.MULTIPLY:
                return self._checked("sadd" if op == Op.ADD else "smul", left, right)
            case Op.FLOOR_DIV:
                trivial = right.eq(0) | right.eq(-1)  # Either can trap.
                divisor = k.select(trivial, 1, right)
                rest = left % divisor
                floor = left // divisor - k.cast(rest.ne(0) & ((rest ^ divisor) < 0), "int64")
                return k.select(trivial, left * right, floor)
            case Op.MIN | Op.MAX:
                return (k.minimum if op == Op.MIN else k.maximum)(left, right)
            case Op.AND:
                return left & right
            case Op.LOAD | Op.LOAD_BYTE:
                source = k.pointer(left + right, "int64" if op == Op.LOAD else "uint8")
                return k.cast(k.load(source), "int64")
            case _:
                return self._reserve(self._pointer(Register.ARENAS) + 2 * left, right)

    def _control(self, op: Op, target: Value, left: Value, right: Value) -> None:
        k = self._k
        match op:
            case Op.JUMP_IF_LESS:
                with k.when(left < right):
                    self._next.set(self._next.get() + target)
                    with k.when(target < 0):
                        self._pause_if_due()
            case Op.REQUIRE_AT_MOST | Op.REQUIRE_EQUAL:
                with k.when(left > right if op == Op.REQUIRE_AT_MOST else left.ne(right)):
                    self._status.set(target)
            case Op.RUN:
                times, runs = self._pointer(Register.TIMES), self._pointer(Register.RUNS)
                timed = k.address(times).ne(0)
                pool, steps = self._pointer(Register.POOL), self._registers + target
                k.call(
                    RUN, None, pool, steps, left, k.constant(1), times + k.select(timed, right, 0)
                )
                with k.when(timed), k.loop(right, right + left) as call:
                    k.store(runs + call, k.load(runs + call) + 1)
            case _:
                self._status.set(0)

    def _pause_if_due(self) -> None:
        k = self._k
        time_slice = k.load(self._registers + int(Register.SLICE))
        with k.when(time_slice > 0):
            now, first = nanoseconds(k, self._target), self._first_trip
            first.set(k.select(first.get().eq(0), now, first.get()))
            with k.when(now - first.get() > time_slice):
                k.store(self._registers + int(Register.RESUME), self._next.get())
                self._status.set(PAUSED)

    def _checked(self, operation: str, left: Value, right: Value) -> Value:
        k, name = self._k, f"llvm.{operation}.with.overflow.i64"
        k.declarations[name] = f"declare {{i64, i1}} @{name}(i64, i64)"
        both = k.assign(f"call {{i64, i1}} @{name}({left.typed}, {right.typed})")
        with k.when(k.emit(Type("bool"), f"extractvalue {{i64, i1}} {both}, 1")):
            self._status.set(NO_MEMORY)
        return k.emit(INDEX, f"extractvalue {{i64, i1}} {both}, 0")

    def _reserve(self, arena: Pointer, needed: Value) -> Value:
        k = self._k
        capacity = k.load(arena + 1)
        with k.when((needed > capacity) | capacity.eq(0)):
            self._status.set(NO_MEMORY)
            room = self._registers + int(Register.MEMORY)
            with k.when(needed - capacity <= k.load(room)):
                _empty(k, arena)
                # Sizes that have risen once tend to go on, as a decoder's do with every token.
                size = needed + k.select(capacity.eq(0), 0, needed // 4)
                k.store(arena + 1, allocate_pages(k, self._target, arena, size))
                k.store(room, k.load(room) + capacity - k.load(arena + 1))
                self._status.set(k.select(k.load(arena + 1) > 0, _RUNNING, NO_MEMORY))
        return k.load(arena)

    def _pointer(self, register: Register) -> Pointer:
        return self._k.load_pointer(self._registers + int(register), "int64")
