"""The kernel builder: memory, variables and control flow on top of the arithmetic."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import zip_longest

from tunecli.ir.arithmetic import Arithmetic
from tunecli.ir.types import INDEX, INT32, Type
from tunecli.ir.values import Index, Pointer, Scalar, Value


@dataclass(frozen=True)
class Variable:
    """A value that changes in loops and branches. It ends up in a register."""

    builder: "Builder"
    type: Type
    slot: str

    def get(self) -> Value:
        return self.builder.emit(self.type, f"load {self.type.text}, ptr {self.slot}")

    def set(self, value: Scalar) -> None:
        self.builder.statement(
            f"store {self.builder.coerce(value, self.type).typed}, ptr {self.slot}"
        )


class Builder(Arithmetic):
    """Builds the body of one function. `define` turns it into text."""

    def __init__(self) -> None:
        super().__init__()
        self._slots: list[str] = []

    # Memory

    def load(
        self,
        pointer: Pointer,
        lanes: int = 1,
        mask: Value | None = None,
        fill: Scalar = 0,
        align: int | None = None,
    ) -> Value:
        """Neighbouring elements. Lanes outside the mask are not read, and hold `fill`."""
        if pointer.dtype == "bool":
            stored = self.cast(fill, "uint8") if isinstance(fill, Value) else fill
            return self.load(pointer.as_dtype("uint8"), lanes, mask, stored, align).ne(0)
        result = Type(pointer.dtype, lanes)
        align = align or result.itemsize
        if mask is None:
            return self.emit(result, f"load {result.text}, {pointer.typed}, align {align}")
        if mask.type.lanes == 1:
            loaded = self.variable(fill, result)
            with self.when(mask):
                loaded.set(self.load(pointer, lanes, align=align))
            return loaded.get()
        name = f"llvm.masked.load.{result.suffix}.p{pointer.space}"
        return self.call(name, result, pointer, mask, self.coerce(fill, result))

    def store(
        self, pointer: Pointer, value: Scalar, mask: Value | None = None, align: int | None = None
    ) -> None:
        """Write a scalar, or a vector to neighbouring elements, leaving lanes outside the mask."""
        lanes = max((one.type.lanes for one in (value, mask) if isinstance(one, Value)), default=1)
        value = self.coerce(value, Type(pointer.dtype, lanes))
        if pointer.dtype == "bool":
            self.store(pointer.as_dtype("uint8"), self.cast(value, "uint8"), mask, align)
        elif mask is None:
            self.statement(
                f"store {value.typed}, {pointer.typed}, align {align or value.type.itemsize}"
            )
        elif mask.type.lanes == 1:
            with self.when(mask):
                self.store(pointer, value, align=align)
        else:
            if not value.type.floating and value.type.bits * lanes % 32 == 0:
                # On x86, LLVM 22 merges a truncation into a masked store, and if only one lane is
                # left it then writes that lane's whole untruncated width. It cannot see past this.
                fenced = self.intrinsic("arithmetic.fence", self.bitcast(value, "float32"))
                value = self.bitcast(fenced, pointer.dtype)
            name = f"llvm.masked.store.{value.type.suffix}.p{pointer.space}"
            self.call(name, None, value, pointer, mask)

    def gather(self, pointer: Pointer, offsets: Value, mask: Value | None = None) -> Value:
        """One element a lane, at these offsets. Lanes outside the mask hold zero."""
        lanes = offsets.type.lanes
        if lanes == 1:
            return self.load(pointer + offsets, mask=mask)
        if pointer.dtype == "bool":
            return self.gather(pointer.as_dtype("uint8"), offsets, mask).ne(0)
        result, addresses = Type(pointer.dtype, lanes), f"<{lanes} x {pointer.type_text}>"
        mask = self.coerce(True if mask is None else mask, result.of("bool"))
        at = self.assign(f"getelementptr {pointer.element}, {pointer.typed}, {offsets.typed}")
        name = f"llvm.masked.gather.{result.suffix}.v{lanes}p{pointer.space}"
        self.declarations[name] = (
            f"declare {result.text} @{name}({addresses}, {mask.type.text}, {result.text})"
        )
        arguments = f"{addresses} {at}, {mask.typed}, {result.text} zeroinitializer"
        return self.emit(result, f"call {result.text} @{name}({arguments})")

    def load_pointer(self, table: Pointer, dtype: str, space: int = 0) -> Pointer:
        """The address that is stored at `table`."""
        kind = Pointer(self, dtype, "", space).type_text
        return Pointer(self, dtype, self.assign(f"load {kind}, {table.typed}"), space)

    def store_pointer(self, table: Pointer, pointer: Pointer) -> None:
        self.statement(f"store {pointer.typed}, {table.typed}")

    def address(self, pointer: Pointer) -> Value:
        return self.emit(INDEX, f"ptrtoint {pointer.typed} to i64")

    def pointer(self, address: Value, dtype: str, space: int = 0) -> Pointer:
        kind = Pointer(self, dtype, "", space).type_text
        return Pointer(self, dtype, self.assign(f"inttoptr {address.typed} to {kind}"), space)

    def prefetch(self, pointer: Pointer, level: int = 1) -> None:
        """Start bringing a line into the first, second or third cache. Any address is safe."""
        flags = (self.constant(flag, INT32) for flag in (0, 4 - level, 1))
        self.call(f"llvm.prefetch.p{pointer.space}", None, pointer, *flags)

    def local(self, dtype: str, size: int) -> Pointer:
        """A small uninitialised array on the stack, aligned for any vector."""
        pointer = Pointer(self, dtype, self.fresh())
        self._slots.append(f"  {pointer.text} = alloca [{size} x {pointer.element}], align 64")
        return pointer

    def table(self, numbers: Sequence[int], dtype: str = "int64") -> Pointer:
        """A small read-only array that is part of the code. Never for weights."""
        lane = Type(dtype)
        listed = ", ".join(f"{lane.text} {lane.literal(number)}" for number in numbers)
        name = self.fresh("table")
        self.declarations[name] = (
            f"@{name} = private constant [{len(numbers)} x {lane.text}] [{listed}]"
        )
        return Pointer(self, dtype, f"@{name}")

    def variable(self, initial: Scalar, of: Type | None = None) -> Variable:
        of = of or self.unify(initial)[0].type
        variable = Variable(self, of, self.fresh())
        self._slots.append(f"  {variable.slot} = alloca {of.text}")
        variable.set(initial)
        return variable

    # Control flow

    def label(self, name: str) -> None:
        self.lines.append(f"{name}:")

    @contextmanager
    def loop(self, start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Value]:
        """Count upwards like `range`. The counter has the type of the bounds, or is int64."""
        start, stop = (0, start) if stop is None else (start, stop)
        first, end, stride = self.unify(start, stop, step)
        fixed = [bound for bound in (start, stop, step) if isinstance(bound, int)]
        if len(fixed) == 3 and len(range(*fixed)) == 1:
            yield first
            return
        counter = self.variable(first)
        body, done = self.fresh("loop"), self.fresh("done")
        self.statement(f"br {(first < end).typed}, label %{body}, label %{done}")
        self.label(body)
        index = counter.get()
        yield index
        following = self.emit(index.type, f"add nsw {index.typed}, {stride.text}")
        counter.set(following)
        self.statement(f"br {(following < end).typed}, label %{body}, label %{done}")
        self.label(done)

    @contextmanager
    def forever(self) -> Iterator["Exit"]:
        """Repeat until the body calls `leave_if` on what this yields, with a true condition."""
        body, done = self.fresh("again"), self.fresh("done")
        self.statement(f"br label %{body}")
        self.label(body)
        yield Exit(self, done)
        self.statement(f"br label %{body}")
        self.label(done)

    @contextmanager
    def when(self, condition: Value | bool) -> Iterator[None]:
        """Run the body if a scalar condition holds. Values made in it cannot be used after it."""
        if condition is True:
            yield
            return
        then, done = self.fresh("then"), self.fresh("done")
        self.statement(
            f"br {self.coerce(condition, Type('bool')).typed}, label %{then}, label %{done}"
        )
        self.label(then)
        yield
        self.statement(f"br label %{done}")
        self.label(done)

    def cases(self, selector: Index, values: Sequence[int]) -> Iterator[int]:
        """Specialise a `for` body to each value that `selector` can have, and branch to it.

        The last value stands for all that are not listed.
        """
        selector = self.size(selector)
        if not isinstance(selector, Value):
            yield selector
            return
        *tested, last = dict.fromkeys(values)
        done = self.fresh("done")
        for value in tested:
            then, otherwise = self.fresh("case"), self.fresh("else")
            self.statement(f"br {selector.eq(value).typed}, label %{then}, label %{otherwise}")
            self.label(then)
            yield value
            self.statement(f"br label %{done}")
            self.label(otherwise)
        yield last
        self.statement(f"br label %{done}")
        self.label(done)

    def side_by_side(self, pieces: Iterable[Value]) -> list[Value]:
        """Evaluate a generator, with the instructions for its values taking turns.

        A core looks only so far ahead, so long chains of arithmetic overlap better this way. Each
        value's code must be without branches, and independent of the others'.
        """
        start, values, codes = len(self.lines), [], []
        for value in pieces:
            values.append(value)
            codes.append(self.lines[start:])
            del self.lines[start:]
        self.lines += [line for turn in zip_longest(*codes) for line in turn if line]
        return values

    def define(self, header: str, result: Value | None = None) -> str:
        """The function's text. `header` is what stands between `define` and the brace."""
        returned = "void" if result is None else result.typed
        body = "\n".join([*self._slots, *self.prologue, *self.lines])
        return f"define {header} {{\nentry:\n{body}\n  ret {returned}\n}}\n"


@dataclass(frozen=True)
class Exit:
    """The way out of a `forever` loop."""

    builder: Builder
    done: str

    def leave_if(self, condition: Value) -> None:
        stay = self.builder.fresh("stay")
        self.builder.statement(f"br {condition.typed}, label %{self.done}, label %{stay}")
        self.builder.label(stay)
