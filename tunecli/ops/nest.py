"""A loop nest around one expression: the primitives that every other operator is made of.

Nodes name their arguments by position in the nest, and come after them. No node is float16: such
an operand is loaded as float32 and rounded when it is stored.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

import msgspec

from tunecli.ops.task import Shape
from tunecli.sizes import Size

OUTPUT = -1
"""The operand of a load that reads back what the task has stored."""

# fmt: off
Function: TypeAlias = Literal[
    # `div` and `rem` truncate, and give 0 for an integer divisor of 0. `max` and `min` keep NaN.
    "add", "sub", "mul", "div", "rem", "neg", "abs", "max", "min",
    # Floats only. `round` goes to even, and `round_half` to the nearest float16.
    "sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "sigmoid", "sin", "cos", "atan", "pow",
    "floor", "ceil", "round", "round_half", "fma",
    # Integers and bool. A shift by the width or more shifts everything out.
    "and", "or", "xor", "not", "shift_left", "shift_right",
    # Index arithmetic, by a positive size, rounding down.
    "floor_div", "floor_mod",
    # The processor's counter, as a seed. The operand only gives the type.
    "clock",
    "less", "less_equal", "equal", "select", "cast", "bitcast",
]
# fmt: on
Reducer: TypeAlias = Literal["add", "mul", "max", "min", "peak"]
"""`peak` is a maximum that passes over NaN, which takes a third of the instructions."""


class _Node(msgspec.Struct, frozen=True, array_like=True, tag=str.lower):
    dtype: str

    @property
    def arguments(self) -> tuple[int, ...]:
        return ()


class Constant(_Node, frozen=True):
    text: str
    """The number spelt out, because JSON has no infinity and Python takes -0.0 for 0.0."""

    @property
    def number(self) -> float | int:
        return float(self.text) if self.dtype.startswith("float") else int(self.text)


class Index(_Node, frozen=True):
    """The int64 sum of an offset, multiples of axes, and multiples of other int64 nodes."""

    offset: Size
    strides: tuple[tuple[int, Size], ...]
    """(axis, multiple) pairs."""
    terms: tuple[tuple[int, Size], ...]
    """(node, multiple) pairs."""

    @property
    def arguments(self) -> tuple[int, ...]:
        return tuple(node for node, _ in self.terms)


class _Guarded(_Node, frozen=True):
    index: int
    guard: int | None
    """A bool node. Where it is false the index may be anything, and the result is not used."""

    @property
    def arguments(self) -> tuple[int, ...]:
        return (self.index,) if self.guard is None else (self.index, self.guard)


class Load(_Guarded, frozen=True):
    """One element of a flat operand. `index` is always an `Index` node."""

    operand: int


class Checked(_Guarded, frozen=True):
    """An int64 from the data. Outside [0, limit) it becomes 0 and sets the task's fault flag."""

    limit: Size


class Apply(_Node, frozen=True):
    function: Function
    operands: tuple[int, ...]

    @property
    def arguments(self) -> tuple[int, ...]:
        return self.operands


class Reduce(_Node, frozen=True):
    """Combines `body` over axes that it binds, in any order.

    It may bind an axis that is also bound further out, which it then hides.
    """

    function: Reducer
    axes: tuple[int, ...]
    body: int

    @property
    def arguments(self) -> tuple[int, ...]:
        return (self.body,)


Node: TypeAlias = Constant | Index | Load | Checked | Apply | Reduce


@dataclass(frozen=True)
class Nest:
    """`output[index] = value` at every point of the first `rank` axes. Reductions bind the rest.

    A softmax or a norm is one nest: its reductions do not depend on the axes along a row, so they
    are computed outside those loops.
    """

    extents: Shape
    rank: int
    nodes: tuple[Node, ...]
    index: int
    value: int
    ordered: tuple[int, ...] = ()
    """Axes whose points must run one after another, in row-major order: a scan or a scatter."""
    overwrites: bool = False
    """It stores over what earlier nests stored, so those must have finished."""

    @cached_property
    def free(self) -> tuple[frozenset[int], ...]:
        """The axes that each node's value depends on."""
        free: list[frozenset[int]] = []
        for node in self.nodes:
            axes = frozenset[int]().union(*(free[argument] for argument in node.arguments))
            if isinstance(node, Index):
                axes |= {axis for axis, _ in node.strides}
            elif isinstance(node, Load) and node.operand == OUTPUT:
                axes |= set(self.ordered)
            free.append(axes - set(node.axes) if isinstance(node, Reduce) else axes)
        return tuple(free)

    @cached_property
    def row_axes(self) -> tuple[int, ...]:
        """The output axes that belong outside the reductions. All of them if there is none."""
        reductions = [self.free[at] for at in self.outer_reductions]
        needed = {axis: sum(axis in free for free in reductions) for axis in range(self.rank)}
        rows = (axis for axis in needed if needed[axis] or not reductions)
        return tuple(sorted(rows, key=lambda axis: -needed[axis]))

    @cached_property
    def outer_reductions(self) -> tuple[int, ...]:
        """The reductions that the stored value uses directly, and not through another one."""
        seen = self.reachable(self.value) | self.reachable(self.index)
        return tuple(at for at in sorted(seen) if isinstance(self.nodes[at], Reduce))

    def reachable(self, root: int) -> set[int]:
        """The nodes that one is computed from, itself included, short of any reduction's body."""
        seen = {root}
        for at in range(root, -1, -1):
            if at in seen and not isinstance(self.nodes[at], Reduce):
                seen.update(self.nodes[at].arguments)
        return seen

    def stride(self, index: int, axis: int) -> int | None:
        """How far an index moves for one step along an axis, or None where that varies."""
        node = self.nodes[index]
        assert isinstance(node, Index)
        if any(axis in self.free[term] for term in node.arguments):
            return None
        return dict(node.strides).get(axis, 0)

    def points(self, axes: frozenset[int] | tuple[int, ...]) -> int:
        return math.prod(self.extents[axis] for axis in axes)

    @cached_property
    def work(self) -> int:
        """Loads and arithmetic, each counted once for every point that it depends on."""
        return self.points(tuple(range(self.rank))) + sum(
            self.points(self.free[node.body if isinstance(node, Reduce) else at])
            for at, node in enumerate(self.nodes)
            if isinstance(node, Load | Apply | Reduce)
        )
