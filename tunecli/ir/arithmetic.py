"""The part of the builder that computes: constants, operators, casts, lanes and calls."""

from collections.abc import Callable, Sequence
from typing import overload

from tunecli.ir.sizes import evaluate_size
from tunecli.ir.types import FLOAT32, INDEX, Number, Type
from tunecli.ir.values import Index, Pointer, Scalar, Value
from tunecli.sizes import Size, Symbol, Symbolic

# For floats, signed integers and unsigned ones.
_BINARY = {
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", "", ""),
    "//": ("", "sdiv", "udiv"),
    "%": ("", "srem", "urem"),
    "&": ("", "and", "and"),
    "|": ("", "or", "or"),
    "^": ("", "xor", "xor"),
    "<<": ("", "shl", "shl"),
    ">>": ("", "ashr", "lshr"),
}
_COMPARE = {
    "<": ("fcmp olt", "icmp slt", "icmp ult"),
    "<=": ("fcmp ole", "icmp sle", "icmp ule"),
    ">": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    ">=": ("fcmp oge", "icmp sge", "icmp uge"),
    "==": ("fcmp oeq", "icmp eq", "icmp eq"),
    "!=": ("fcmp une", "icmp ne", "icmp ne"),
}
_IDENTITIES = {"+": 0, "-": 0, "*": 1, "//": 1}


def _spelling(choices: tuple[str, str, str], of: Type) -> str:
    return choices[0 if of.floating else 1 if of.signed else 2]


class Arithmetic:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}
        """Text outside the function, by the global name that it declares."""
        self.prologue: list[str] = []
        """Lines that go first in the function, so that their values can be used anywhere."""
        self.first_lanes: dict[str, int] = {}
        """How many lanes each constant `lane_mask` has, by its text."""
        self._names = 0
        self._sizes: dict[Size, Value] = {}

    def fresh(self, prefix: str = "%v") -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def assign(self, instruction: str) -> str:
        name = self.fresh()
        self.lines.append(f"  {name} = {instruction}")
        return name

    def emit(self, result: Type, instruction: str) -> Value:
        """One instruction as LLVM text. For `ir/` and `targets/`, never for a template."""
        return Value(self, result, self.assign(instruction))

    def statement(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def constant(self, number: Number, of: Type = INDEX) -> Value:
        return Value(self, of, of.literal(number))

    def symbol(self, symbol: Symbol) -> Value:
        """Load a symbol's value in this call, as an int64."""
        raise TypeError(f"this function is not told the size {symbol}")

    def size(self, size: Index) -> Index:
        """An open size as a value. Operators, pointers and loops take one without this call."""
        if not isinstance(size, Symbolic):
            return size
        if size not in self._sizes:
            body, self.lines = self.lines, self.prologue
            self._sizes[size] = evaluate_size(self, size, self.symbol)
            self.lines = body
        return self._sizes[size]

    def vector(self, numbers: Sequence[Number], dtype: str) -> Value:
        """A constant with one number a lane."""
        lane = Type(dtype)
        if len(numbers) == 1:
            return self.constant(numbers[0], lane)
        listed = ", ".join(f"{lane.text} {lane.literal(number)}" for number in numbers)
        return Value(self, Type(dtype, len(numbers)), f"<{listed}>")

    def coerce(self, value: Scalar, wanted: Type) -> Value:
        """A number or a scalar as a value of a type. The dtype of a value never changes."""
        if isinstance(value, Symbolic):
            value = self.cast(self.coerce(self.size(value), INDEX), wanted.dtype)
        if not isinstance(value, Value):
            return self.constant(value, wanted)
        if value.type.dtype != wanted.dtype or value.type.lanes not in (1, wanted.lanes):
            raise TypeError(f"expected {wanted}, got {value.type}: use k.cast")
        return self.broadcast(value, wanted.lanes)

    def unify(self, *operands: Scalar, lanes: int = 1) -> list[Value]:
        types = [operand.type for operand in operands if isinstance(operand, Value)]
        if not types:
            types = [FLOAT32 if any(isinstance(one, float) for one in operands) else INDEX]
        common = max(types, key=lambda one: one.lanes)
        common = common if common.lanes >= lanes else Type(common.dtype, lanes)
        return [self.coerce(operand, common) for operand in operands]

    def binary(self, symbol: str, left: Scalar, right: Scalar) -> Value:
        a, b = self.unify(left, right)
        opcode = _spelling(_BINARY[symbol], a.type)
        if not opcode:
            raise TypeError(f"{symbol} does not apply to {a.type.dtype}")
        if (
            not a.type.floating
            and not isinstance(right, Value)
            and _IDENTITIES.get(symbol) == right
        ):
            return a
        return self.emit(a.type, f"{opcode} {a.typed}, {b.text}")

    def compare(self, symbol: str, left: Scalar, right: Scalar) -> Value:
        a, b = self.unify(left, right)
        opcode = _spelling(_COMPARE[symbol], a.type)
        return self.emit(a.type.of("bool"), f"{opcode} {a.typed}, {b.text}")

    @overload
    def select(self, condition: Value, chosen: Pointer, otherwise: Pointer) -> Pointer: ...
    @overload
    def select(self, condition: Value, chosen: Scalar, otherwise: Scalar) -> Value: ...
    def select(
        self, condition: Value, chosen: Scalar | Pointer, otherwise: Scalar | Pointer
    ) -> Value | Pointer:
        if isinstance(chosen, Pointer) and isinstance(otherwise, Pointer):
            name = self.assign(f"select {condition.typed}, {chosen.typed}, {otherwise.typed}")
            return Pointer(self, chosen.dtype, name, chosen.space)
        if isinstance(chosen, Pointer) or isinstance(otherwise, Pointer):
            raise TypeError("select needs two pointers or two values")
        a, b = self.unify(chosen, otherwise, lanes=condition.type.lanes)
        return self.emit(a.type, f"select {condition.typed}, {a.typed}, {b.typed}")

    def maximum(self, left: Scalar, right: Scalar) -> Value:
        """The larger. One instruction: a NaN on the left is kept, one on the right is not."""
        a, b = self.unify(left, right)
        return self.select(b > a, b, a)

    def minimum(self, left: Scalar, right: Scalar) -> Value:
        """The smaller, with NaN treated as in `maximum`."""
        a, b = self.unify(left, right)
        return self.select(b < a, b, a)

    def fma(self, left: Scalar, right: Scalar, addend: Scalar) -> Value:
        """`left * right + addend`, as one instruction where the hardware has it."""
        return self.intrinsic("fmuladd", left, right, addend)

    def intrinsic(self, name: str, *operands: Scalar) -> Value:
        """`llvm.NAME` where operands and result share one type: sqrt, fabs, floor, copysign..."""
        values = self.unify(*operands)
        result = values[0].type
        return self.call(f"llvm.{name}.{result.suffix}", result, *values)

    @overload
    def call(self, callee: str | Pointer, result: Type, *arguments: Value | Pointer) -> Value: ...
    @overload
    def call(self, callee: str | Pointer, result: None, *arguments: Value | Pointer) -> None: ...
    def call(
        self, callee: str | Pointer, result: Type | None, *arguments: Value | Pointer
    ) -> Value | None:
        """Call a function by its name, which declares it, or through its address."""
        returns = "void" if result is None else result.text
        if isinstance(callee, str):
            types = (
                one.type.text if isinstance(one, Value) else one.type_text for one in arguments
            )
            self.declarations.setdefault(callee, f"declare {returns} @{callee}({', '.join(types)})")
        address = f"@{callee}" if isinstance(callee, str) else callee.text
        instruction = f"call {returns} {address}({', '.join(one.typed for one in arguments)})"
        if result is None:
            self.statement(instruction)
            return None
        return self.emit(result, instruction)

    def cast(self, value: Value, dtype: str) -> Value:
        """Convert as C does. A float that the integer cannot hold gives an arbitrary integer."""
        source, result = value.type, value.type.of(dtype)
        if dtype == source.dtype:
            return value
        if dtype == "bool":
            return value.ne(0)
        if source.floating and not result.floating:
            opcode = "fptosi" if result.signed else "fptoui"
            converted = self.emit(result, f"{opcode} {value.typed} to {result.text}")
            return self.emit(result, f"freeze {converted.typed}")
        if source.floating:
            opcode = "fpext" if result.bits > source.bits else "fptrunc"
        elif result.floating:
            opcode = "sitofp" if source.signed else "uitofp"
        elif result.bits == source.bits:
            return Value(self, result, value.text)
        else:
            opcode = "trunc" if result.bits < source.bits else "sext" if source.signed else "zext"
        return self.emit(result, f"{opcode} {value.typed} to {result.text}")

    def bitcast(self, value: Value, dtype: str) -> Value:
        """The same bits as another dtype, in as many lanes as they fill."""
        result = Type(dtype, value.type.lanes * value.type.bits // Type(dtype).bits)
        return self.emit(result, f"bitcast {value.typed} to {result.text}")

    def broadcast(self, value: Value, lanes: int) -> Value:
        if value.type.lanes == lanes:
            return value
        wide = Type(value.type.dtype, lanes)
        first = self.emit(wide, f"insertelement {wide.text} poison, {value.typed}, i64 0")
        picks = f"<{lanes} x i32> zeroinitializer"
        return self.emit(wide, f"shufflevector {first.typed}, {wide.text} poison, {picks}")

    def lane_mask(self, count: Index, lanes: int) -> Value:
        """True in the first `count` lanes."""
        count = self.size(count)
        if not isinstance(count, Value):
            mask = self.vector([lane < count for lane in range(lanes)], "bool")
            self.first_lanes[mask.text] = min(max(count, 0), lanes)
            return mask
        bounded = self.cast(self.maximum(self.minimum(count, lanes), 0), "int32")
        return self.vector(range(lanes), "int32") < bounded

    def extract(self, vector: Value, lane: Index) -> Value:
        if vector.type.lanes == 1:
            return vector
        (at,) = self.unify(lane)
        return self.emit(vector.type.scalar, f"extractelement {vector.typed}, {at.typed}")

    def insert(self, vector: Value, lane: Index, scalar: Scalar) -> Value:
        (at,), value = self.unify(lane), self.coerce(scalar, vector.type.scalar)
        if vector.type.lanes == 1:
            return value
        return self.emit(vector.type, f"insertelement {vector.typed}, {value.typed}, {at.typed}")

    def shuffle(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        """Pick lanes from two vectors laid end to end."""
        if len(lanes) == 1:
            which, lane = divmod(lanes[0], first.type.lanes)
            return self.extract((first, second)[which], lane)
        picks = self.vector(lanes, "int32")
        result = Type(first.type.dtype, len(lanes))
        return self.emit(result, f"shufflevector {first.typed}, {second.typed}, {picks.typed}")

    def fold_lanes(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine a power of two of lanes into a scalar, by halves."""
        while (lanes := vector.type.lanes) > 1:
            low = self.shuffle(vector, vector, range(lanes // 2))
            vector = combine(low, self.shuffle(vector, vector, range(lanes // 2, lanes)))
        return vector

    def transpose(self, rows: Sequence[Value]) -> list[Value]:
        """The first lane of each of a power of two of rows, then the second of each, and so on."""
        size, half = rows[0].type.lanes, len(rows) // 2
        woven = [lane + side for lane in range(size) for side in (0, size)]
        for _ in range(len(rows).bit_length() - 1):
            rows = [
                self.shuffle(rows[row], rows[row + half], picks)
                for row in range(half)
                for picks in (woven[:size], woven[size:])
            ]
        return list(rows)
