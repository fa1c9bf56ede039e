"""A plan as the interpreter's instructions, for Python's runs and the C export's alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Literal, TypeAlias

import numpy as np

from tunecli.artifact.assembler import Assembler, Operand, Value
from tunecli.artifact.plan import ALIGNMENT, NativeStage, Plan, Section
from tunecli.artifact.steps import Address, Call, Check, If, Loop, SetSize, Step, symbols_set
from tunecli.ops.cache import CACHE_SYMBOLS, SPARE, STORE
from tunecli.ops.conditions import Condition
from tunecli.ops.generic import RUN
from tunecli.ops.task import Array, numpy_type
from tunecli.sizes import Size, Symbol, minimum, symbols_in, terms_of
from tunecli.targets.cpu.interpreter_code import Op, Register

_WORD = 8
_REGISTERS, _WEIGHTS, _KERNELS = (
    Value(int(one), depth=0) for one in (Register.REGISTERS, Register.WEIGHTS, Register.KERNELS)
)


@dataclass(frozen=True)
class Failure:
    """Why a check ends a run."""

    kind: Literal["input", "size", "index"]
    message: str
    values: tuple[tuple[str, int], ...] = ()
    """The names of the sizes that it is about, each with its register."""


@dataclass(frozen=True, eq=False)
class Bytecode:
    code: Array
    registers: Array
    """What they start as."""
    bind: int
    """The entry that checks the inputs' shapes, sets the symbols, and gives the shapes of the
    outputs that are no stage's results."""
    stages: tuple[int, ...]
    """Each one's entry."""
    failures: Mapping[int, Failure]
    symbols: Mapping[str, int]
    """Each one's register. The inputs' symbols lie side by side."""
    buffers: Mapping[str, int]
    """The register with each host buffer's address. The inputs come first, then the outputs."""
    shapes: Mapping[str, slice]
    """The registers with the shape of each output, and of each stage's results. The one after
    them has its bytes."""
    arenas: int
    cache_sizes: slice
    """The registers in which `bind` leaves the batch, the past and the keys of the plan's cache."""


Require: TypeAlias = Callable[[Op, Operand, Operand], None]
InputReader: TypeAlias = Callable[[Assembler, Require, int, int], Sequence[Operand]]
"""Writes the code that gives an input's axes, given its position and its address's register."""


def assemble(plan: Plan, sections: Mapping[str, Section], read_input: InputReader) -> Bytecode:
    return _Writer(plan, sections).write(read_input)


def lone_symbol(size: Size) -> Symbol | None:
    """The symbol that an axis sets, if the axis is nothing but that."""
    match terms_of(size):
        case ((1, (Symbol() as symbol,)),):
            return symbol
    return None


def range_text(symbol: Symbol) -> str:
    return f"from {symbol.least} to {symbol.most}"


def condition_text(condition: Condition) -> str:
    if condition.is_choice:
        return condition.reason
    relation = "equal" if condition.relation == "==" else "be at most"
    return f"{condition.left} must {relation} {condition.right} ({condition.reason})"


def index_text(call: Call) -> str:
    if call.op_types in (("Div",), ("Mod",)):
        return f"an integer is divided by zero in {call.node}; check the inputs that it divides by"
    return (
        f"an index is out of range in {call.node}; "
        "check the inputs that hold indices, such as token ids"
    )


class _Writer:
    def __init__(self, plan: Plan, sections: Mapping[str, Section]) -> None:
        self._plan, self._sections = plan, sections
        self._out = out = Assembler()
        self._failures: dict[int, Failure] = {}
        self._shapes: dict[str, slice] = {}
        self._calls = 0
        self._arena_of = {
            block.name: number for number, arena in enumerate(plan.arenas) for block in arena.blocks
        }
        for symbol in plan.symbols:
            out.symbol(symbol)
        for symbol in CACHE_SYMBOLS if plan.cache else ():
            out.symbol(symbol)
        self._cache_sizes = out.allocate(3)
        self._stored = {
            tensor.buffer: number
            for number, tensor in enumerate(plan.cache.tensors if plan.cache else ())
        }
        names = dict.fromkeys((*plan.inputs, *plan.outputs.values(), *plan.buffers))
        self._buffers = {name: Value(out.allocate()) for name in names}

    def write(self, read_input: InputReader) -> Bytecode:
        with self._out.entry() as bind:
            self._bind(read_input)
        stages = tuple(map(self._stage, self._plan.stages))
        return Bytecode(
            code=np.array(self._out.code, np.int32),
            registers=np.array(self._out.registers, np.int64),
            bind=bind,
            stages=stages,
            failures=self._failures,
            symbols=self._out.symbol_registers,
            buffers={name: value.register for name, value in self._buffers.items()},
            shapes=self._shapes,
            arenas=len(self._plan.arenas) + 1,
            cache_sizes=slice(self._cache_sizes, self._cache_sizes + 3),
        )

    def _bind(self, read_input: InputReader) -> None:
        plan, out = self._plan, self._out
        others: list[tuple[str, Size, Operand]] = []
        bound: set[str] = set()
        for position, name in enumerate(plan.inputs):
            require = partial(self._require, Failure("input", f"input {name!r} cannot be read"))
            axes = read_input(out, require, position, self._buffers[name].register)
            shape = plan.buffers[name].shape or ()
            for axis, (size, given) in enumerate(zip(shape, axes, strict=True)):
                what = f"axis {axis} of input {name!r}"
                if (symbol := lone_symbol(size)) and symbol.name not in bound:
                    bound.add(symbol.name)
                    message = f"{what} ({symbol}) must be {range_text(symbol)}"
                    self._set(symbol, given, Failure("input", message))
                else:
                    others.append((what, size, given))
        for what, size, given in others:
            failure = Failure("input", f"{what} must be {size}")
            self._require(failure, Op.REQUIRE_EQUAL, given, out.size(size))
        for condition in plan.conditions:
            self._check(condition, "")
        if cache := plan.cache:
            for register, size in enumerate((cache.batch, cache.past, cache.keys)):
                out.emit(Op.ADD, self._cache_sizes + register, out.size(size))
        if len(plan.stages) == 1 and not plan.stages[0].fallbacks:
            for name in plan.outputs.values():
                if name not in plan.stages[0].results:
                    self._shape(name)

    def _stage(self, stage: NativeStage) -> int:
        with self._out.entry() as entry:
            self._steps(stage.steps)
            for name in stage.results:
                self._shape(name)
                place = self._address(Address("arena", 0, name))
                self._out.emit(Op.ADD, self._buffers[name].register, *place)
            if RUN.name in self._out.symbol_registers:
                self._out.set_symbol(RUN, self._out.symbol(RUN), 1)
        return entry

    def _shape(self, name: str) -> None:
        out, buffer = self._out, self._plan.buffers[name]
        shape = [out.size(size) for size in buffer.shape or ()]
        if name not in self._shapes:
            first = out.allocate(len(shape) + 1)
            self._shapes[name] = slice(first, first + len(shape))
        for axis, size in enumerate(shape):
            if isinstance(size, Value):
                failure = Failure("size", f"the inputs are too small for axis {axis} of {name!r}")
                out.once(
                    "axis", (size,), partial(self._require, failure, Op.REQUIRE_AT_MOST, 0, size)
                )
        nbytes = out.fold(Op.MULTIPLY, [*shape, numpy_type(buffer.dtype).itemsize])
        for register, size in enumerate([*shape, nbytes], self._shapes[name].start):
            if isinstance(size, Value):
                out.emit(Op.ADD, register, size)
            else:
                out.registers[register] = size

    def _steps(self, steps: Sequence[Step]) -> None:
        for are_calls, group in groupby(steps, lambda step: isinstance(step, Call)):
            if are_calls:
                self._run([step for step in group if isinstance(step, Call)])
                continue
            for step in group:
                self._control(step)

    def _control(self, step: Step) -> None:
        out = self._out
        match step:
            case SetSize(symbol, None, size):
                self._set_size(step, out.fetch(Op.ADD, out.size(size)))
            case SetSize(symbol, Address() as source):
                self._set_size(step, out.fetch(Op.LOAD, *self._address(source)))
            case Check(condition):
                self._check(condition, f" in {step.node}")
            case If(flag, then, otherwise, size):
                if flag is None:
                    value = out.fetch(Op.ADD, out.size(size))
                else:
                    value = out.fetch(Op.LOAD_BYTE, *self._address(flag))
                out.branch(value, partial(self._steps, then), partial(self._steps, otherwise))
            case Loop(symbol, trips, flag, body):
                last = out.fetch(Op.ADD, out.compute(Op.MAX, out.size(trips), 0), -1)
                out.set_symbol(symbol, 0)
                with out.loop(symbols_set([step])) as leave_if_less:
                    leave_if_less(last, out.symbol(symbol))
                    if flag is not None:
                        leave_if_less(out.fetch(Op.LOAD_BYTE, *self._address(flag)), 1)
                    self._steps(body)
                    out.set_symbol(symbol, out.symbol(symbol), 1)

    def _run(self, calls: Sequence[Call]) -> None:
        """Calls with nothing between them are one job of the pool."""
        out, kernels = self._out, self._plan.kernels
        needs = dict.fromkeys(kernels[one].scratch_bytes for call in calls for one in call.kernels)
        most = out.fold(Op.MAX, map(out.size, needs))
        scratch = out.fetch(Op.RESERVE, len(self._plan.arenas), most)
        table, faults = out.allocate(2 * len(calls)), []
        for at, call in enumerate(calls):
            places: list[tuple[Operand, Operand]] = []
            for address in (*call.inputs, *call.outputs):
                if address.region == "host" and self._plan.buffers[address.buffer].kind == "fault":
                    faults.append((call, out.fetch(Op.ADD, 0)))
                    places.append((_REGISTERS, _WORD * faults[-1][1].register))
                else:
                    places.append(self._address(address))
            places.append((scratch, 0))
            if symbols := kernels[call.kernel].sizes:
                places.append((_REGISTERS, _WORD * self._size_table(symbols)))
            arguments = out.allocate(len(places))
            for register, place in enumerate(places, arguments):
                out.fill(register, Op.ADD, *place)
            kernel = out.compute(Op.MULTIPLY, self._kernel(call), _WORD)
            out.fill(table + 2 * at, Op.LOAD, _KERNELS, kernel)
            out.fill(table + 2 * at + 1, Op.ADD, _REGISTERS, _WORD * arguments)
        out.emit(Op.RUN, table, len(calls), self._calls)
        self._calls += len(calls)
        for call, flag in faults:
            self._require(Failure("index", index_text(call)), Op.REQUIRE_EQUAL, flag, 0)

    def _kernel(self, call: Call) -> Operand:
        """Its number: the last one's, changed by a step for each bound that the size is within."""
        out, numbers = self._out, call.kernels
        number: Operand = call.kernel
        for at, (most, kernel) in enumerate(call.smaller):
            room = out.compute(Op.ADD, out.compute(Op.MULTIPLY, out.size(call.size), -1), most + 1)
            within = out.compute(Op.MIN, out.compute(Op.MAX, room, 0), 1)
            change = out.compute(Op.MULTIPLY, within, kernel - numbers[at + 1])
            number = out.compute(Op.ADD, number, change)
        return number

    def _size_table(self, symbols: Sequence[Symbol]) -> int:
        out = self._out
        values = tuple(map(out.symbol, symbols))

        def make() -> int:
            first = out.allocate(len(values))
            for register, value in enumerate(values, first):
                out.fill(register, Op.ADD, value, 0)
            return first

        return out.once("sizes", values, make)

    def _address(self, address: Address) -> tuple[Operand, Operand]:
        """Two numbers, of which it is the sum."""
        out, cache, place = self._out, self._plan.cache, self._own_address(address)
        if cache is None or address.region == "weights" or address.buffer not in self._stored:
            return place
        # There are spare rows just where the cache is in a store.
        in_store = minimum(SPARE.size, 1)
        rows = in_store * cache.batch * (cache.keys + SPARE.size)
        offset = out.compute(
            Op.MULTIPLY, out.size(rows), cache.offsets[self._stored[address.buffer]]
        )
        usual = out.compute(Op.MULTIPLY, out.compute(Op.ADD, *place), out.size(1 - in_store))
        return usual, out.compute(Op.ADD, out.symbol(STORE), offset)

    def _own_address(self, address: Address) -> tuple[Operand, Operand]:
        out, offset = self._out, self._out.size(address.offset)
        if address.region == "host":
            return self._buffers[address.buffer], offset
        if address.region == "weights":
            return _WEIGHTS, out.compute(Op.ADD, offset, self._sections[address.buffer].offset)
        number = self._arena_of[address.buffer]
        sizes = tuple(map(out.symbol, self._plan.arenas[number].symbols))
        start, offsets = out.once(("arena", number), sizes, partial(self._lay_out, number))
        return start, out.compute(Op.ADD, offsets[address.buffer], offset)

    def _lay_out(self, number: int) -> tuple[Operand, Mapping[str, Operand]]:
        """Doing this again while its symbols are unchanged moves nothing."""
        out = self._out

        def measure(size: Size) -> Operand:
            # A block of a branch that is not taken may have a negative size.
            padded = out.compute(Op.ADD, out.compute(Op.MAX, out.size(size), 0), ALIGNMENT - 1)
            return out.compute(Op.AND, padded, -ALIGNMENT)

        add, larger = partial(out.compute, Op.ADD), partial(out.compute, Op.MAX)
        offsets, total = self._plan.arenas[number].lay_out(measure, add, larger)
        return out.compute(Op.RESERVE, number, total), offsets

    def _set_size(self, step: SetSize, value: Value) -> None:
        symbol = step.symbol
        message = f"a size in {step.node} must be {range_text(symbol)}"
        self._set(symbol, value, Failure("size", message, (("it", value.register),)))

    def _set(self, symbol: Symbol, value: Operand, failure: Failure) -> None:
        self._require(failure, Op.REQUIRE_AT_MOST, symbol.least, value)
        self._require(failure, Op.REQUIRE_AT_MOST, value, symbol.most)
        self._out.set_symbol(symbol, value)

    def _check(self, condition: Condition, where: str) -> None:
        out = self._out
        values = tuple((one.name, out.symbol(one).register) for one in symbols_in(condition))
        op = Op.REQUIRE_EQUAL if condition.relation == "==" else Op.REQUIRE_AT_MOST
        failure = Failure("size", condition_text(condition) + where, values)
        self._require(failure, op, out.size(condition.left), out.size(condition.right))

    def _require(self, failure: Failure, op: Op, left: Operand, right: Operand) -> None:
        if self._failures.get(len(self._failures)) is not failure:
            self._failures[len(self._failures) + 1] = failure
        self._out.emit(op, len(self._failures), left, right)
