"""Values and pointers. Their Python operators emit instructions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from tunecli.ir.types import Number, Type

if TYPE_CHECKING:
    from tunecli.ir.arithmetic import Arithmetic


def _operator(symbol: str, reflected: bool = False) -> Callable[[Value, Scalar], Value]:
    def apply(self: Value, other: Scalar) -> Value:
        left, right = (other, self) if reflected else (self, other)
        return self.builder.binary(symbol, left, right)

    return apply


def _comparison(symbol: str) -> Callable[[Value, Scalar], Value]:
    def apply(self: Value, other: Scalar) -> Value:
        return self.builder.compare(symbol, self, other)

    return apply


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """A scalar or vector. A scalar that meets a vector is broadcast; dtypes never mix.

    `//` and `%` truncate towards zero, as in C. `==` is Python's own: use `eq` and `ne`.
    """

    builder: Arithmetic
    type: Type
    text: str

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", reflected=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", reflected=True)
    __and__, __rand__ = _operator("&"), _operator("&", reflected=True)
    __or__, __ror__ = _operator("|"), _operator("|", reflected=True)
    __xor__, __rxor__ = _operator("^"), _operator("^", reflected=True)
    __lshift__, __rlshift__ = _operator("<<"), _operator("<<", reflected=True)
    __rshift__, __rrshift__ = _operator(">>"), _operator(">>", reflected=True)
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")
    eq, ne = _comparison("=="), _comparison("!=")

    def __neg__(self) -> Value:
        return (
            self.builder.emit(self.type, f"fneg {self.typed}") if self.type.floating else 0 - self
        )

    def __invert__(self) -> Value:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known until it runs: use k.when or k.select")

    @property
    def typed(self) -> str:
        """As an instruction's operand."""
        return f"{self.type.text} {self.text}"


Scalar: TypeAlias = Value | Number
"""A value, or a Python number that takes the type of the value which it meets."""
Index: TypeAlias = Value | int


@dataclass(frozen=True, eq=False, slots=True)
class Pointer:
    """An address of `dtype` elements. Adding a number moves it by that many elements."""

    builder: Arithmetic
    dtype: str
    text: str
    space: int = 0
    """LLVM's address space."""

    def __add__(self, offset: Index) -> Pointer:
        offset = self.builder.size(offset)
        if isinstance(offset, Value):
            step = offset.typed
        elif offset:
            step = f"i64 {offset}"
        else:
            return self
        name = self.builder.assign(f"getelementptr {self.element}, {self.typed}, {step}")
        return Pointer(self.builder, self.dtype, name, self.space)

    def __sub__(self, offset: Index) -> Pointer:
        return self + -offset

    def as_dtype(self, dtype: str) -> Pointer:
        return Pointer(self.builder, dtype, self.text, self.space)

    @property
    def element(self) -> str:
        return "i8" if self.dtype == "bool" else Type(self.dtype).text

    @property
    def type_text(self) -> str:
        return f"ptr addrspace({self.space})" if self.space else "ptr"

    @property
    def typed(self) -> str:
        return f"{self.type_text} {self.text}"
