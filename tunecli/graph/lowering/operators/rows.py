"""The elements that a reduction combines, whole or in slabs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tunecli.graph.lowering.expression import Expr, apply, cast, guarded, reduce, select, walk
from tunecli.graph.lowering.factors import exact_quotient, rough
from tunecli.graph.lowering.indices import Index, as_value, new_axes, variables
from tunecli.graph.lowering.operators.elementwise import as_float, log_sum_exp
from tunecli.graph.lowering.operators.views import replaced
from tunecli.graph.lowering.tensor import Tensor, natural_order
from tunecli.ops.interpreter import identity
from tunecli.ops.nest import Reducer
from tunecli.ops.task import Shape
from tunecli.sizes import Symbolic, typical

_SHORTEST_CUT_ROW = 512
_SMALLEST_CUT_TENSOR = 1 << 16
_LONGEST_WHOLE_ROW = 1 << 18
_ENOUGH_ROWS = 8
_SLAB_TERMS = 64
"""For each lane. A slab of this many rows of a few vectors stays in the first cache."""


@dataclass(frozen=True)
class Row:
    """The elements of a tensor that differ from one of them only along some axes."""

    tensor: Tensor
    at: Sequence[Index]
    axes: Sequence[int]

    @property
    def count(self) -> int:
        return math.prod(self.tensor.shape[axis] for axis in self.axes)

    @property
    def first(self) -> Expr:
        places = [Index() if axis in self.axes else index for axis, index in enumerate(self.at)]
        return guarded(self.tensor(places), Index().below(self.count))

    def walk(self) -> tuple[Expr, list[Expr]]:
        """An element, and the fresh axes that take it along the row."""
        own = dict(zip(self.axes, new_axes(self.tensor.shape[a] for a in self.axes), strict=True))
        element = self.tensor([own.get(axis, index) for axis, index in enumerate(self.at)])
        return element, variables(own.values())

    def reduce(self, function: Reducer, term: Callable[[Expr], Expr] = lambda x: x) -> Expr:
        element, axes = self.walk()
        return reduce(function, term(element), axes)

    def log_sum_exp(self) -> tuple[Expr, Expr]:
        element, axes = self.walk()
        return log_sum_exp(as_float(element), axes)

    def mean(self, term: Callable[[Expr], Expr] = lambda x: x) -> Expr:
        return self.reduce("add", term) / self.count

    def norm(self, power: float) -> Expr:
        return root(self.reduce("add", lambda x: raised(as_float(x), power)), power)

    def position_of(self, function: Reducer, last: bool = False) -> Expr:
        """Where along its one axis the extreme is. A NaN counts as the extreme, as in NumPy."""
        (axis,), best = self.axes, self.reduce(function)
        (place,) = new_axes([self.count])
        element = self.tensor(replaced(self.at, axis, place))
        found = element.equals(best) | ~element.equals(element)
        candidate = select(found, as_value(place), 0 if last else self.count - 1)
        return reduce("max" if last else "min", candidate, variables([place]))


def raised(x: Expr, power: float) -> Expr:
    """A term of a p-norm."""
    if power == 2:
        return x * x
    return apply("abs", x) if power == 1 else apply("pow", apply("abs", x), power)


def root(total: Expr, power: float) -> Expr:
    if power == 2:
        return apply("sqrt", total)
    return total if power == 1 else apply("pow", total, 1 / power)


@dataclass(frozen=True)
class Slabs:
    """A long reduction cut along its outermost axis, to be done in two steps.

    Threads then each read their own part of memory in sequence, and no total takes so many terms
    that it loses their digits.
    """

    tensor: Tensor
    axes: Sequence[int]
    axis: int
    thickness: int

    @classmethod
    def of(cls, x: Tensor, axes: Sequence[int]) -> "Slabs | None":
        """None where the rows are short, or are contiguous and enough to share out."""
        if any(expr.kind == "apply" and expr.detail == "floor_div" for expr in walk(x.probe()[1])):
            # Only a whole axis can be split to get rid of the division.
            return None
        order = [axis for axis in natural_order(x) if x.shape[axis] != 1]
        count = math.prod(rough(x.shape[axis]) for axis in axes)
        size = count * math.prod(typical(n) for at, n in enumerate(x.shape) if at not in axes)
        rows = math.prod(n for at, n in enumerate(x.shape) if at not in axes)
        contiguous = bool(order) and order[-1] in axes
        few_rows = isinstance(rows, int) and (rows < _ENOUGH_ROWS or not contiguous)
        if few_rows and any(isinstance(x.shape[axis], Symbolic) for axis in axes):
            # Only slabs could share out and stream an open axis that turns out to be long.
            count = max(count, _SMALLEST_CUT_TENSOR)
            size = count * rows
        if count < _SHORTEST_CUT_ROW or size < _SMALLEST_CUT_TENSOR:
            return None
        if contiguous and size >= count * _ENOUGH_ROWS and count <= _LONGEST_WHOLE_ROW:
            return None
        axis = next(axis for axis in order if axis in axes)
        terms = _SLAB_TERMS * (_SLAB_TERMS if contiguous else 1)
        length = count // math.prod(rough(x.shape[other]) for other in axes if other != axis)
        most = max(min(terms * length // count, length // 2), 1)
        even = (one for one in range(most, most // 3, -1) if exact_quotient(x.shape[axis], one))
        return cls(x, axes, axis, next(even, most))

    @property
    def shape(self) -> Shape:
        """Of one result for each slab of each row."""
        sizes = [1 if axis in self.axes else size for axis, size in enumerate(self.tensor.shape)]
        sizes[self.axis] = -(-self.tensor.shape[self.axis] // self.thickness)
        return tuple(sizes)

    def count(self, at: Sequence[Index], dtype: str) -> Expr:
        """The elements in a slab. The last may be thinner."""
        length = self.tensor.shape[self.axis]
        left = (length - at[self.axis] * self.thickness).clamped(0, self.thickness)
        left = left if length % self.thickness else Index(self.thickness)
        return cast(as_value(left * (Row(self.tensor, at, self.axes).count // length)), dtype)

    def total(self, at: Sequence[Index], term: Callable[[Expr], Expr] = lambda x: x) -> Expr:
        return self.reduce("add", at, term)

    def reduce(
        self, function: Reducer, at: Sequence[Index], term: Callable[[Expr], Expr] = lambda x: x
    ) -> Expr:
        sizes = (self.thickness if a == self.axis else self.tensor.shape[a] for a in self.axes)
        own = dict(zip(self.axes, new_axes(sizes), strict=True))
        return reduce(function, self.member(function, at, own, term), variables(own.values()))

    def member(
        self,
        function: Reducer,
        at: Sequence[Index],
        own: Mapping[int, Index],
        term: Callable[[Expr], Expr] = lambda x: x,
    ) -> Expr:
        """An element by its place in its slab, or past the last slab's end a neutral one."""
        places = [own.get(axis, index) for axis, index in enumerate(at)]
        places[self.axis] += at[self.axis] * self.thickness
        inside = places[self.axis].below(self.tensor.shape[self.axis])
        # Only the elements are guarded, so that what `term` closes over stays outside the loop.
        value = term(guarded(self.tensor(places), inside))
        return select(inside, value, identity(function, value.dtype))

    @classmethod
    def along_last(cls, x: Tensor, thickness: int) -> "Slabs":
        return cls(x, [x.rank - 1], x.rank - 1, thickness)
