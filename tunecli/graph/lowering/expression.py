"""Scalar expressions over symbolic axes. Equal expressions are the same object."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from tunecli.ops.interpreter import identity
from tunecli.ops.nest import Function, Reducer
from tunecli.ops.task import numpy_type
from tunecli.sizes import Symbolic

Kind: TypeAlias = Literal["axis", "constant", "index", "load", "checked", "apply", "reduce"]
Operand: TypeAlias = "Expr | float"

_serials = itertools.count()
_known: WeakValueDictionary[tuple[Any, ...], "Expr"] = WeakValueDictionary()


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    """One of a nest's nodes, before the loops around it are settled.

    | kind     | arguments      | detail                               |
    | axis     |                | its extent                           |
    | constant |                | the number, spelt out                |
    | index    | the terms      | the offset, and each term's multiple |
    | load     | index, [guard] | the buffer                           |
    | checked  | index, [guard] | the limit                            |
    | apply    | the operands   | the function                         |
    | reduce   | body, *axes    | the reducer                          |
    """

    kind: Kind
    dtype: str
    arguments: tuple["Expr", ...]
    detail: Any
    serial: int = field(default_factory=lambda: next(_serials))

    @property
    def number(self) -> float | int | None:
        """A constant's value."""
        if self.kind != "constant":
            return None
        return float(self.detail) if self.is_float else int(self.detail)

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    def __add__(self, other: Operand) -> "Expr":
        return apply("add", self, other)

    def __radd__(self, other: float) -> "Expr":
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> "Expr":
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> "Expr":
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> "Expr":
        return apply("mul", self, other)

    def __rmul__(self, other: float) -> "Expr":
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> "Expr":
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> "Expr":
        return apply("div", other, self)

    def __neg__(self) -> "Expr":
        return apply("neg", self)

    def __and__(self, other: "Expr") -> "Expr":
        return apply("and", self, other)

    def __or__(self, other: "Expr") -> "Expr":
        return apply("or", self, other)

    def __invert__(self) -> "Expr":
        return apply("not", self)

    def __lt__(self, other: Operand) -> "Expr":
        return apply("less", self, other)

    def __le__(self, other: Operand) -> "Expr":
        return apply("less_equal", self, other)

    def __gt__(self, other: Operand) -> "Expr":
        return apply("less", other, self)

    def __ge__(self, other: Operand) -> "Expr":
        return apply("less_equal", other, self)

    def equals(self, other: Operand) -> "Expr":
        return apply("equal", self, other)


def make(kind: Kind, dtype: str, arguments: Sequence[Expr], detail: Any) -> Expr:
    key = (kind, dtype, tuple(argument.serial for argument in arguments), detail)
    return _known.get(key) or _known.setdefault(key, Expr(kind, dtype, tuple(arguments), detail))


def working_dtype(dtype: str) -> str:
    """The type in which a tensor's elements are computed."""
    return "float32" if dtype == "float16" else operand_dtype(dtype)


def operand_dtype(dtype: str) -> str:
    """The type as which a loop nest sees a buffer. It handles bfloat16 as bits."""
    return "uint16" if dtype == "bfloat16" else dtype


def constant(number: Any, dtype: str) -> Expr:
    """A number, or an open size."""
    if dtype == "bfloat16":
        number = np.array(number, numpy_type(dtype)).view(np.uint16)
    dtype = working_dtype(dtype)
    if isinstance(number, Symbolic):
        return cast(make("index", "int64", (), (number, ())), dtype)
    with np.errstate(over="ignore"):
        exact = np.array(number).astype(dtype).item()
    return make("constant", dtype, (), repr(exact if isinstance(exact, float) else int(exact)))


TRUE, FALSE = constant(True, "bool"), constant(False, "bool")


def apply(function: Function, *operands: Operand) -> Expr:
    """A function of operands of one type. Python numbers take that type."""
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Expr))
    arguments = [_typed(operand, dtype) for operand in operands]
    if function == "and" and dtype == "bool":
        if FALSE in arguments:
            return FALSE
        if TRUE in arguments:
            return arguments[arguments[0] is TRUE]
    if function in ("mul", "div") and arguments[1].number == 1:
        return arguments[0]
    compares = function in ("less", "less_equal", "equal")
    return make("apply", "bool" if compares else dtype, arguments, function)


def _typed(operand: Operand, dtype: str) -> Expr:
    if not isinstance(operand, Expr):
        return constant(operand, dtype)
    if operand.dtype != dtype:
        raise TypeError(f"{operand.dtype} is mixed with {dtype}")
    return operand


def select(condition: Expr, chosen: Operand, other: Operand) -> Expr:
    dtype = next(operand.dtype for operand in (chosen, other) if isinstance(operand, Expr))
    chosen, other = _typed(chosen, dtype), _typed(other, dtype)
    if condition.kind == "constant" or chosen is other:
        return chosen if condition is TRUE else other
    return make("apply", dtype, (condition, chosen, other), "select")


def cast(value: Expr, dtype: str) -> Expr:
    dtype = working_dtype(dtype)
    if value.dtype == dtype:
        return value
    if value.number is not None and (not value.is_float or dtype.startswith("float")):
        return constant(value.number, dtype)
    return make("apply", dtype, (value,), "cast")


def rounded_to_half(value: Expr) -> Expr:
    """An element of a float16 tensor as it would have been stored."""
    is_rounded = value.kind == "load" or (value.kind, value.detail) == ("apply", "round_half")
    return value if is_rounded else apply("round_half", value)


def from_bfloat16(bits: Expr) -> Expr:
    return make("apply", "float32", (apply("shift_left", cast(bits, "uint32"), 16),), "bitcast")


def to_bfloat16(x: Expr) -> Expr:
    """The bits of the nearest one. Ties go to even."""
    x = cast(x, "float32")
    word = make("apply", "uint32", (x,), "bitcast")
    half = apply("add", apply("and", apply("shift_right", word, 16), 1), 0x7FFF)
    rounded = select(apply("equal", x, x), apply("add", word, half), 0x7FC00000)
    return cast(apply("shift_right", rounded, 16), "uint16")


def reduce(function: Reducer, body: Expr, axes: Sequence[Expr]) -> Expr:
    if any(axis.detail == 0 for axis in axes):
        return constant(identity(function, body.dtype), body.dtype)
    return make("reduce", body.dtype, (body, *axes), function) if axes else body


def walk(*roots: Expr) -> list[Expr]:
    """Every expression under the roots, each once and after its arguments."""
    done: dict[Expr, None] = {}
    pending = [(root, False) for root in reversed(roots)]
    while pending:
        expr, expanded = pending.pop()
        if expanded:
            done[expr] = None
        elif expr not in done:
            pending += [(expr, True), *((argument, False) for argument in expr.arguments[::-1])]
    return list(done)


def rewrite(roots: Iterable[Expr], rule: Callable[[Expr, list[Expr]], Expr]) -> list[Expr]:
    """Rebuilds from the leaves up. The rule gets each expression with its new arguments."""
    roots = list(roots)
    new: dict[Expr, Expr] = {}
    for expr in walk(*roots):
        new[expr] = rule(expr, [new[argument] for argument in expr.arguments])
    return [new[root] for root in roots]


def guarded(value: Expr, condition: Expr) -> Expr:
    """The same value, touching no memory and raising no fault where the condition is false."""

    def rule(expr: Expr, arguments: list[Expr]) -> Expr:
        if expr.kind in ("load", "checked"):
            arguments = [arguments[0], condition & arguments[1] if arguments[1:] else condition]
        return make(expr.kind, expr.dtype, arguments, expr.detail) if arguments else expr

    return value if condition is TRUE else rewrite([value], rule)[0]


def within(condition: Expr, value: Expr, other: Operand) -> Expr:
    """`value` where the condition holds. Elsewhere its indices may be out of range."""
    return select(condition, guarded(value, condition), other)
