"""A loop nest's nodes as IR, one element at a time. A back end supplies the loops around them."""

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Self

from tunecli.ir import math
from tunecli.ir.builder import Builder
from tunecli.ir.types import Type
from tunecli.ir.values import Index as Position
from tunecli.ir.values import Pointer, Value
from tunecli.ops.generic import Generic
from tunecli.ops.interpreter import identity
from tunecli.ops.nest import OUTPUT, Apply, Checked, Constant, Index, Load, Nest, Reduce
from tunecli.schedules import functions


class Scope:
    """The values that are known at one place in the code, where some axes are bound.

    A node is emitted where it is first asked for. So call `hoist` before opening a loop, and never
    use a scope after the loop or branch in which it was made. Subclasses override `axis`, `load`,
    `reduce`, `store` and the float16 conversions to use vectors or several threads.
    """

    def __init__(
        self, k: Builder, task: Generic, nest: Nest, operands: Mapping[str, Pointer]
    ) -> None:
        self.k, self.task, self.nest, self.operands = k, task, nest, operands
        self.axes: dict[int, Value] = {}
        self.values: dict[int, Value] = {}

    def bind(self, axes: Mapping[int, Position]) -> Self:
        """An inner scope, in which these axes have these values."""
        inner = copy.copy(self)
        inner.axes = self.axes | {
            axis: self.k.cast(self.k.unify(at)[0], "int64") for axis, at in axes.items()
        }
        free = self.nest.free
        inner.values = {at: one for at, one in self.values.items() if free[at].isdisjoint(axes)}
        return inner

    def hoist(self, *roots: int, hidden: frozenset[int] = frozenset()) -> None:
        """Emits all that the roots need and that depends only on axes which are already bound."""
        known, seen, pending = self.axes.keys() - hidden, set(), list(roots)
        while pending:
            at = pending.pop()
            if at in seen or at in self.values:
                continue
            seen.add(at)
            node = self.nest.nodes[at]
            if self.nest.free[at] <= known:
                self.value(at)
            elif isinstance(node, Reduce):
                self.hoist(node.body, hidden=hidden | set(node.axes))
            else:
                pending += node.arguments

    def value(self, at: int) -> Value:
        if at not in self.values:
            self.values[at] = self.evaluate(at)
        return self.values[at]

    def evaluate(self, at: int) -> Value:
        match node := self.nest.nodes[at]:
            case Constant():
                return self.k.constant(node.number, Type(node.dtype))
            case Index():
                return self.index(node, {axis: self.axis(axis) for axis, _ in node.strides})
            case Load():
                loaded = self.load(node)
                is_half = self.pointer(node.operand).dtype == "float16"
                return self.from_half(loaded) if is_half else loaded
            case Checked():
                return self._check(node)
            case Apply():
                return self._apply(node)
            case Reduce():
                self.hoist(node.body, hidden=frozenset(node.axes))
                return self.reduce(at, node)

    def write(self) -> None:
        """Computes and stores the nest's value. Every output axis must be bound."""
        self.store(self.stored_value())

    def stored_value(self) -> Value:
        value = self.value(self.nest.value)
        return self.to_half(value) if self.task.dtype == "float16" else value

    def pointer(self, operand: int) -> Pointer:
        return self.operands["y" if operand == OUTPUT else self.task.sources[operand].name]

    def index(self, node: Index, axes: Mapping[int, Value]) -> Value:
        parts = [axes[axis] * stride for axis, stride in node.strides]
        parts += [self.value(term) * multiple for term, multiple in node.terms]
        return sum(parts[1:], parts[0]) + node.offset if parts else self.k.unify(node.offset)[0]

    def guard(self, node: Load | Checked) -> Value | None:
        return None if node.guard is None else self.value(node.guard)

    def start(self, node: Reduce, lanes: int = 1) -> Value:
        """What a reduction's total starts from."""
        return self.k.constant(identity(node.function, node.dtype), Type(node.dtype, lanes))

    def axis(self, axis: int) -> Value:
        return self.axes[axis]

    def load(self, node: Load) -> Value:
        """The element as it is stored."""
        address = self.pointer(node.operand) + self.value(node.index)
        return self.k.load(address, mask=self.guard(node))

    def store(self, value: Value) -> None:
        self.k.store(self.pointer(OUTPUT) + self.value(self.nest.index), value)

    def reduce(self, at: int, node: Reduce) -> Value:
        total = self.k.variable(self.start(node))
        with ExitStack() as loops:
            sizes = {axis: self.nest.extents[axis] for axis in node.axes}
            inner = self.bind({a: loops.enter_context(self.k.loop(n)) for a, n in sizes.items()})
            value = inner.value(node.body)
            total.set(functions.combine(self.k, node.function, total.get(), value))
        return total.get()

    def from_half(self, stored: Value) -> Value:
        return self.k.cast(stored, "float32")

    def to_half(self, value: Value) -> Value:
        return self.k.cast(value, "float16")

    def _check(self, node: Checked) -> Value:
        k, index, guard = self.k, self.value(node.index), self.guard(node)
        outside = k.cast(index, "uint64") >= node.limit
        with k.when(math.any_lane(k, outside if guard is None else outside & guard)):
            k.store(self.operands["fault"], 1)
        return k.select(outside, 0, index)

    def _apply(self, node: Apply) -> Value:
        operands = [self.value(operand) for operand in node.operands]
        match node.function:
            case "cast":
                return functions.convert(self.k, operands[0], node.dtype)
            case "floor_div" | "floor_mod" if isinstance(self.nest.nodes[node.operands[1]], Index):
                # An open size is zero only where the result is not used, but x86 would trap.
                operands[1] = self.k.maximum(operands[1], 1)
            case "bitcast":
                return self.k.bitcast(operands[0], node.dtype)
            case "round_half":
                return self.from_half(self.to_half(operands[0]))
        return functions.apply(self.k, node.function, *operands)
