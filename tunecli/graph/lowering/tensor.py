"""Lazy tensors: functions from ONNX's logical indices to expressions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from tunecli.graph.lowering.expression import Expr, constant, make, walk, working_dtype
from tunecli.graph.lowering.factors import rough
from tunecli.graph.lowering.indices import (
    Index,
    Indices,
    division,
    linear,
    new_axes,
    reindex,
    variables,
)
from tunecli.graph.lowering.nests import Statement
from tunecli.graph.nodes import Node
from tunecli.ops.strided import dense_strides
from tunecli.ops.task import Shape
from tunecli.sizes import Size

Order: TypeAlias = tuple[int, ...]
"""The logical axes as they lie in memory, outermost first."""

_CHEAP_FUNCTIONS = frozenset(("add", "sub", "mul", "neg", "max", "min", "cast", "not", "equal"))
_MOST_CHEAP_FUNCTIONS = 2


@dataclass(frozen=True)
class View:
    buffer: str
    offset: Size
    strides: Shape
    """In elements. 0 along an axis that is broadcast or has one element."""


@dataclass(eq=False)
class Tensor:
    shape: Shape
    dtype: str
    compute: Callable[[Indices], Expr]
    """Replaced by a load once the tensor has been stored."""
    pieces: Callable[["Tensor"], list[Statement]] | None = None
    """A quicker way to fill a buffer with it than computing each element."""
    nodes: tuple[Node, ...] = ()
    """The nodes that a kernel which reads it will be computing."""
    shared: bool = False
    """To be stored when it is first read, rather than be computed again by each reader."""
    copies: dict[Order, View] = field(default_factory=dict)
    _last: tuple[Any, Indices, Expr] | None = None

    def __call__(self, indices: Sequence[Index]) -> Expr:
        indices = tuple(indices)
        if 0 in self.shape:
            return constant(0, self.dtype)
        # Two paths to one element must meet in one expression, though reductions make fresh axes.
        if self._last is None or self._last[:2] != (self.compute, indices):
            self._last = self.compute, indices, self.compute(indices)
        return self._last[2]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    def probe(self) -> tuple[Indices, Expr]:
        """Fresh axes, and the element at them."""
        axes = new_axes(self.shape)
        return axes, self(axes)

    @property
    def reduces(self) -> bool:
        return any(expr.kind == "reduce" for expr in walk(self.probe()[1]))

    @property
    def cheap(self) -> bool:
        """Whether computing an element again costs about what loading it would."""
        value, functions = self.probe()[1], 0
        while value.kind == "apply" and value.detail in _CHEAP_FUNCTIONS:
            varying = [argument for argument in value.arguments if argument.kind != "constant"]
            if len(varying) != 1 or functions == _MOST_CHEAP_FUNCTIONS:
                return False
            value, functions = varying[0], functions + 1
        return value.kind in ("load", "constant", "index")

    @property
    def view(self) -> View | None:
        """Where its elements already are, if strides can say so."""
        axes, value = self.probe()
        if value.kind != "load" or len(value.arguments) > 1:
            return None
        index = Index.of(value.arguments[0])
        terms = dict(index.terms)
        if not terms.keys() <= set(variables(axes)):
            return None
        strides = tuple(terms.get(axis.terms[0][0], 0) if axis.terms else 0 for axis in axes)
        return View(value.detail, index.offset, strides)

    def is_dense(self, view: View, order: Order) -> bool:
        return view.strides == strides_in(self.shape, order)

    def reshaped(self, shape: Shape) -> "Tensor":
        return Tensor(shape, self.dtype, lambda at: self(reindex(at, shape, self.shape)))

    def transposed(self, order: Sequence[int]) -> "Tensor":
        shape = tuple(self.shape[axis] for axis in order)
        places = [order.index(axis) for axis in range(self.rank)]
        return Tensor(shape, self.dtype, lambda at: self([at[place] for place in places]))

    def broadcast(self, indices: Sequence[Index]) -> Expr:
        """The element that NumPy's broadcasting puts at the indices of a larger shape."""
        if self.size == 1:
            return self([Index()] * self.rank)
        own = indices[len(indices) - self.rank :]
        return self([Index() if n == 1 else at for at, n in zip(own, self.shape, strict=True)])

    def expanded(self, shape: Shape) -> "Tensor":
        return self if shape == self.shape else Tensor(shape, self.dtype, self.broadcast)


def strided(view: View, shape: Shape, dtype: str) -> Tensor:
    def load(at: Indices) -> Expr:
        index = linear(at, view.strides, view.offset)
        return make("load", working_dtype(dtype), (index.expr,), view.buffer)

    return Tensor(shape, dtype, load)


def strides_in(shape: Shape, order: Order) -> Shape:
    """The strides of a dense buffer whose axes lie in this order."""
    strides = dict(zip(order, dense_strides(tuple(shape[axis] for axis in order)), strict=True))
    return tuple(0 if size == 1 else strides[axis] for axis, size in enumerate(shape))


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def natural_order(tensor: Tensor) -> Order:
    """The order in which to store a tensor so that its largest source is read in sequence."""
    axes, value = tensor.probe()
    expressions, sizes = walk(value), [rough(size) for size in tensor.shape]
    slopes: dict[Expr, dict[Expr, float]] = {}
    for expr in expressions:
        slopes[expr] = _slopes(expr, slopes)

    def order_of(load: Expr) -> tuple[int, Order]:
        steps = [slopes[load].get(axis.terms[0][0], 0) if axis.terms else 0 for axis in axes]
        covered = math.prod(size for size, step in zip(sizes, steps, strict=True) if step)
        moving = [axis for axis, step in enumerate(steps) if step]
        ranked = iter(sorted(moving, key=lambda axis: -steps[axis]))
        return covered, tuple(next(ranked) if step else axis for axis, step in enumerate(steps))

    # Between equal sources, channels-last wins over row-major, since convolutions will want it.
    orders = [order_of(expr) for expr in expressions if expr.kind == "load"]
    return max(orders, default=(0, row_major(tensor.rank)))[1]


def _slopes(expr: Expr, known: dict[Expr, dict[Expr, float]]) -> dict[Expr, float]:
    """Roughly how far an index, or a load's address, moves for one step along each axis."""
    if expr.kind == "axis":
        return {expr: 1}
    arguments, factors = expr.arguments, [1.0] * len(expr.arguments)
    if expr.kind == "index":
        factors = [abs(rough(multiple)) for multiple in expr.detail[1]]
    elif divisor := division(expr, "floor_div")[1]:
        factors[0] = 1 / max(rough(divisor), 1)
    elif expr.kind in ("load", "checked"):
        arguments = arguments[:1]
    slopes: dict[Expr, float] = {}
    for argument, factor in zip(arguments, factors, strict=False):
        for axis, slope in known[argument].items():
            slopes[axis] = max(slopes.get(axis, 0), slope * factor)
    return slopes
