"""Writes instructions for the interpreter: each value once, and outside the loops that keep it."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, TypeAlias, TypeVar

from tunecli.sizes import Factor, Size, Symbol, Symbolic
from tunecli.targets.cpu.interpreter_code import Op, Register

Instruction: TypeAlias = tuple[int, int, int, int]
Result = TypeVar("Result")

_FUNCTIONS = {"floor_div": Op.FLOOR_DIV, "min": Op.MIN, "max": Op.MAX}
_FOLDED: dict[Op, Callable[[int, int], int]] = {
    Op.ADD: int.__add__,
    Op.MULTIPLY: int.__mul__,
    Op.MIN: min,
    Op.MAX: max,
    Op.AND: int.__and__,
}
_IDENTITIES = {Op.ADD: 0, Op.MULTIPLY: 1}
_LARGEST = (1 << 63) - 1


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """What a register holds. A register that is set again holds another Value."""

    register: int
    depth: int = 1
    """No loop that is nested deeper than this changes it. At 1 it may change between runs."""


Operand: TypeAlias = Value | int


@dataclass
class _Scope:
    """A branch, a loop's body, an entry, or what an entry does only in its first run."""

    loop: bool = False
    code: list[Instruction] = field(default_factory=list)
    known: dict[Hashable, Any] = field(default_factory=dict)


class Assembler:
    def __init__(self) -> None:
        self.registers = [0] * len(Register)
        """What each starts as."""
        self.code: list[Instruction] = []
        self._constants: dict[int, int] = {}
        self._symbols: dict[str, Value] = {}
        self._scopes: list[_Scope] = []
        self._sizes: dict[Size, Operand] = {}

    @property
    def symbol_registers(self) -> dict[str, int]:
        return {name: value.register for name, value in self._symbols.items()}

    def allocate(self, count: int = 1) -> int:
        """The first of that many new registers."""
        self.registers += [0] * count
        return len(self.registers) - count

    def register(self, operand: Operand) -> int:
        if isinstance(operand, Value):
            return operand.register
        if operand not in self._constants:
            self._constants[operand] = len(self.registers)
            self.registers.append(max(-_LARGEST, min(operand, _LARGEST)))
        return self._constants[operand]

    # Values

    def compute(self, op: Op, left: Operand, right: Operand) -> Operand:
        """For an operation whose result depends on its operands alone."""
        if isinstance(left, int) and isinstance(right, int) and op in _FOLDED:
            return _FOLDED[op](left, right)
        if op in _IDENTITIES and _IDENTITIES[op] in (left, right):
            return left if right == _IDENTITIES[op] else right

        def emit() -> Value:
            result = Value(self.allocate(), _depth((left, right)))
            self.fill(result.register, op, left, right)
            return result

        return self.once(op, (left, right), emit)

    def once(
        self, key: Hashable, operands: tuple[Operand, ...], make: Callable[[], Result]
    ) -> Result:
        """What `make` computes from the operands, unless that is still in its registers."""
        for scope in self._scopes:
            if (key, operands) in scope.known:
                return scope.known[key, operands]
        result = self._outside_loops(operands).known[key, operands] = make()
        return result

    def fill(self, register: int, op: Op, left: Operand, right: Operand) -> None:
        """Set a register that nothing else sets, to a result that depends on its operands alone."""
        instruction = (op, register, self.register(left), self.register(right))
        self._outside_loops((left, right)).code.append(instruction)

    def emit(self, op: Op, target: int = 0, left: Operand = 0, right: Operand = 0) -> None:
        """An instruction that stays where it is."""
        self._scopes[-1].code.append((op, target, self.register(left), self.register(right)))

    def fetch(self, op: Op, left: Operand, right: Operand = 0) -> Value:
        """A result that may differ each time, such as what a kernel has written."""
        result = Value(self.allocate(), len(self._scopes) - 1)
        self.emit(op, result.register, left, right)
        return result

    # Sizes

    def symbol(self, symbol: Symbol) -> Value:
        if symbol.name not in self._symbols:
            self._symbols[symbol.name] = Value(self.allocate())
            self.registers[-1] = symbol.least
        return self._symbols[symbol.name]

    def set_symbol(self, symbol: Symbol, left: Operand, right: Operand = 0) -> None:
        """To the sum of the two."""
        self.emit(Op.ADD, self.symbol(symbol).register, left, right)
        self._renew([symbol.name])

    def size(self, size: Size) -> Operand:
        if not isinstance(size, Symbolic):
            return size
        if size not in self._sizes:
            terms = (
                self.fold(Op.MULTIPLY, [*map(self._factor, factors), multiple])
                for multiple, factors in size.terms
            )
            self._sizes[size] = self.fold(Op.ADD, terms)
        return self._sizes[size]

    def fold(self, op: Op, operands: Iterable[Operand]) -> Operand:
        return reduce(lambda left, right: self.compute(op, left, right), operands)

    # Control

    @contextmanager
    def entry(self) -> Iterator[int]:
        """Code that the interpreter is started at. It yields its position."""
        # Its runs are like the trips of a loop: what none of them changes is computed in the first.
        with self._scope(_Scope()) as setup:
            with self._scope(_Scope(loop=True)) as code:
                yield len(self.code)
                self.emit(Op.RETURN)
            done = self.fetch(Op.ADD, 1)
        skip = (Op.JUMP_IF_LESS, len(setup), self.register(0), done.register)
        self.code += [skip, *setup, *code]

    def branch(self, flag: Value, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
        with self._scope(_Scope()) as taken:
            then()
        with self._scope(_Scope()) as untaken:
            otherwise()
        self.emit(Op.JUMP_IF_LESS, len(taken) + 1, flag, 1)
        self._scopes[-1].code += taken
        self.emit(Op.JUMP_IF_LESS, len(untaken), 0, 1)
        self._scopes[-1].code += untaken

    @contextmanager
    def loop(self, changing: Iterable[Symbol]) -> Iterator[Callable[[Operand, Operand], None]]:
        """A body that sets these symbols. It yields a function that leaves it if a < b."""
        exits: list[tuple[int, Operand, Operand]] = []

        def leave_if_less(left: Operand, right: Operand) -> None:
            exits.append((len(body), left, right))
            self.emit(Op.JUMP_IF_LESS)

        names = {symbol.name: self.symbol(symbol) for symbol in changing}
        with self._scope(_Scope(loop=True)) as body:
            self._renew(names)
            yield leave_if_less
            self.emit(Op.JUMP_IF_LESS, -len(body) - 1, 0, 1)
        for at, left, right in exits:
            distance = len(body) - at - 1
            body[at] = (Op.JUMP_IF_LESS, distance, self.register(left), self.register(right))
        self._scopes[-1].code += body

    @contextmanager
    def _scope(self, scope: _Scope) -> Iterator[list[Instruction]]:
        self._scopes.append(scope)
        yield scope.code
        self._scopes.pop()
        depth = len(self._scopes)
        self._renew([name for name, value in self._symbols.items() if value.depth >= depth])

    def _renew(self, names: Iterable[str]) -> None:
        """What was computed from these symbols no longer holds."""
        self._sizes.clear()
        for name in names:
            depth = max(len(self._scopes) - 1, 1)
            self._symbols[name] = Value(self._symbols[name].register, depth)

    def _outside_loops(self, operands: Iterable[Operand]) -> _Scope:
        """A loop's code joins its parent's only at its end, so this goes just before the loop."""
        for at in range(_depth(operands) + 1, len(self._scopes)):
            if self._scopes[at].loop:
                return self._scopes[at - 1]
        return self._scopes[-1]

    def _factor(self, factor: Factor) -> Operand:
        if isinstance(factor, Symbol):
            return self.symbol(factor)
        op = _FUNCTIONS[factor.function]
        return self.compute(op, self.size(factor.left), self.size(factor.right))


def _depth(operands: Iterable[Operand]) -> int:
    return max([one.depth for one in operands if isinstance(one, Value)], default=0)
