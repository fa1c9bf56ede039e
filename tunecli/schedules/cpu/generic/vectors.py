"""A nest's nodes with one axis across the lanes of a vector."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Self

from tunecli.ir import half, math
from tunecli.ir.builder import Variable
from tunecli.ir.types import INDEX, Type
from tunecli.ir.values import Index as Position
from tunecli.ir.values import Pointer, Value
from tunecli.ops.generic import Generic
from tunecli.ops.nest import OUTPUT, Apply, Checked, Index, Load, Nest, Reduce
from tunecli.schedules import functions
from tunecli.schedules.cpu.generic.interior import conjuncts, edge_index
from tunecli.schedules.cpu.generic.plan import LARGEST_SHUFFLED_STRIDE, Plan, power_of_two_up_to
from tunecli.schedules.expression import Scope
from tunecli.sizes import Size, Symbolic, at_most, bounds, maximum
from tunecli.targets.cpu.kernel import CpuKernel

_LARGEST_UNROLLED_WINDOW = 9
_LARGEST_UNROLLED_CODE = 160
_FAR = 1 << 30


class VectorScope(Scope):
    """A node that depends on the vector axis is a vector. That axis is bound to its first lane."""

    def __init__(self, k: CpuKernel, task: Generic, nest: Nest, plan: Plan) -> None:
        super().__init__(k, task, nest, k.operands)
        self.plan = plan
        self.native_half = k.target.architecture == "aarch64" or "f16c" in k.target.features
        self.masks = "avx" in k.target.features
        self.vector: int | None = None
        self.width = 1
        self.kept: Mapping[int, Pointer] = {}
        """Bodies of reductions that the output needs again, with the rows that hold them."""
        self.assumed: Mapping[int, bool] = {}
        """Edge tests whose results are known here."""
        self.row: dict[int, dict[int, Value]] | None = None
        """Where a row stays in registers: the values so far of each of its vectors."""

    def row_vectors(self, axis: int) -> Iterator[tuple[int, Self]]:
        """A scope for each vector of the row, with how many of its lanes the one before had."""
        assert self.row is not None
        extent = self.nest.extents[axis]
        width = power_of_two_up_to(min(extent, self.plan.lanes))
        for wanted in range(0, extent, width):
            first = min(wanted, extent - width)
            inner = self.across_lanes(axis, first, width)
            inner.values = self.row[first] = self.row.get(first, {}) | inner.values
            yield wanted - first, inner

    def across_lanes(self, axis: int, first: Position, width: int) -> Self:
        inner = self.bind({axis: first})
        inner.vector, inner.width = (axis if width > 1 else None), width
        return inner

    def axis(self, axis: int) -> Value:
        if axis != self.vector:
            return self.axes[axis]
        return self.axes[axis] + self.k.vector(range(self.width), "int64")

    def first_lane(self, index: int) -> Value:
        node = self.nest.nodes[index]
        assert isinstance(node, Index)
        return self.index(node, self.axes)

    def memory(self, operand: int) -> Pointer:
        pointer = self.pointer(operand)
        in_software = pointer.dtype == "float16" and not self.native_half
        return pointer.as_dtype("uint16") if in_software else pointer

    def from_half(self, stored: Value) -> Value:
        return (
            super().from_half(stored) if self.native_half else half.from_half_bits(self.k, stored)
        )

    def to_half(self, value: Value) -> Value:
        return super().to_half(value) if self.native_half else half.to_half_bits(self.k, value)

    def _stride(self, index: int) -> Size | None:
        return 0 if self.vector is None else self.nest.stride(index, self.vector)

    def guard(self, node: Load | Checked) -> Value | None:
        if node.guard is not None and set(conjuncts(self.nest, node.guard)) <= self.assumed.items():
            return None
        return super().guard(node)

    def evaluate(self, at: int) -> Value:
        if at in self.assumed:
            return self.k.constant(self.assumed[at], Type("bool"))
        if (index := edge_index(self.nest, at)) is not None:
            stride = self._stride(index)
            if isinstance(stride, int) and 0 < abs(stride) * self.width < _FAR:
                # An edge test in 32 bits takes one comparison for a whole vector of floats.
                first = self.first_lane(index)
                near = self.k.cast(self.k.minimum(self.k.maximum(first, -_FAR), _FAR), "int32")
                return near < self.k.vector([-n * stride for n in range(self.width)], "int32")
        if (shifted := self._softmax_exponent(at)) is not None:
            return math.exp_of_negative(self.k, self.value(shifted))
        return super().evaluate(at)

    def _softmax_exponent(self, at: int) -> int | None:
        """The argument of `exp(x - peak(x))`, which cannot be positive."""
        nodes = self.nest.nodes
        match nodes[at]:
            case Apply(function="exp", operands=(difference,)):
                match nodes[difference]:
                    case Apply(function="sub", operands=(x, top)):
                        peak = nodes[top]
                        if isinstance(peak, Reduce) and (peak.function, peak.body) == ("peak", x):
                            return difference
        return None

    def load(self, node: Load) -> Value:
        k, width, pointer = self.k, self.width, self.memory(node.operand)
        stride, guard = self._stride(node.index), self.guard(node)
        if stride is None:
            return k.gather(pointer, k.broadcast(self.value(node.index), width), guard)
        first, reach = self.first_lane(node.index), stride * (width - 1)
        if isinstance(stride, Symbolic):
            return k.gather(pointer + first, k.vector(range(width), "int64") * stride, guard)
        size = self.task.size if node.operand == OUTPUT else self.task.sources[node.operand].size
        if guard is None or at_most(size, abs(reach)):
            return self._load_strided(pointer + first, stride, guard)
        # What a guard rules out may still be read if it lies within the operand.
        within = k.cast(first + min(reach, 0), "uint64") < maximum(size - abs(reach), 0)
        if (guard.type.lanes == 1 or stride == 0) and at_most(abs(reach) + 1, size):
            return self._load_strided(pointer + k.select(within, first, max(-reach, 0)), stride)
        if stride == 0:
            return k.load(pointer + first, mask=within)
        if stride == 1 and self.masks:
            return self._load_strided(pointer + first, stride, guard)
        loaded = k.variable(0, Type(pointer.dtype, width))
        with k.when(within):
            loaded.set(self._load_strided(pointer + first, stride))
        with k.when(~within):
            loaded.set(self._load_strided(pointer + first, stride, guard))
        return loaded.get()

    def _load_strided(self, first: Pointer, stride: int, guard: Value | None = None) -> Value:
        k, width = self.k, self.width
        if stride == 0 and guard is None:
            return k.load(first)
        if stride == 1:
            return k.load(first, width, None if guard is None else k.broadcast(guard, width))
        if guard is None and abs(stride) <= LARGEST_SHUFFLED_STRIDE:
            return self._load_every(first, stride)
        steps = [lane * stride for lane in range(width)]
        return k.gather(
            first, k.vector(steps, "int32" if abs(steps[-1]) < _FAR else "int64"), guard
        )

    def _load_every(self, first: Pointer, stride: int) -> Value:
        """Every `stride`th element, picked out of whole vectors that lie between the two ends."""
        k, width = self.k, self.width
        places = [lane * stride for lane in range(width)]
        low, high = min(places), max(places)
        result = None
        for start in range(low, high + 1, width):
            start = min(start, high + 1 - width)
            loaded = k.load(first + start, width)
            picks = [
                width + place - start if 0 <= place - start < width else lane
                for lane, place in enumerate(places)
            ]
            result = k.shuffle(loaded if result is None else result, loaded, picks)
        assert result is not None
        return result

    def store(self, value: Value) -> None:
        k, pointer = self.k, self.memory(OUTPUT)
        stride, value = self._stride(self.nest.index), k.broadcast(value, self.width)
        if self.vector is None or stride == 1:
            k.store(pointer + self.first_lane(self.nest.index), value)
            return
        first = pointer if stride is None else pointer + self.first_lane(self.nest.index)
        for lane in range(self.width):
            step = k.extract(self.value(self.nest.index), lane) if stride is None else lane * stride
            k.store(first + step, k.extract(value, lane))

    def reduce(self, at: int, node: Reduce) -> Value:
        if self.vector in self.nest.free[at]:
            return self._reduce_each_lane(node)
        return self._reduce_across_lanes(node) if self.row is None else self._reduce_row(node)

    def _reduce_row(self, node: Reduce) -> Value:
        k, terms = self.k, []
        for repeated, scope in self.row_vectors(node.axes[0]):
            term = k.broadcast(scope.value(node.body), scope.width)
            if repeated:
                term = k.select(k.lane_mask(repeated, scope.width), self.start(node), term)
            terms.append(term)
        combine = functools.partial(functions.combine, k, node.function)
        if node.function == "peak":
            terms = [combine(self.start(node, term.type.lanes), term) for term in terms]
        while len(terms) > 1:
            terms = [*terms[2:], combine(*terms[:2])]
        return k.fold_lanes(terms[0], combine)

    def _add(self, node: Reduce, total: Variable, value: Value) -> None:
        total.set(functions.combine(self.k, node.function, total.get(), value))

    def _each_point(
        self, node: Reduce, axes: tuple[int, ...], body: Callable[[Self], None]
    ) -> None:
        with ExitStack() as loops:
            scope = self
            for depth, axis in enumerate(axes, 1):
                scope = scope.bind(
                    {axis: loops.enter_context(self.k.loop(self.nest.extents[axis]))}
                )
                scope.hoist(node.body, hidden=frozenset(node.axes[depth:]))
            body(scope)

    def _reduce_each_lane(self, node: Reduce) -> Value:
        total = self.k.variable(self.start(node, self.width))

        def step(scope: Scope) -> None:
            self._add(node, total, scope.value(node.body))

        points, code = self.nest.points(node.axes), len(self.nest.reachable(node.body))
        most = min(_LARGEST_UNROLLED_WINDOW, _LARGEST_UNROLLED_CODE // code)
        if isinstance(points, int) and points <= most:
            for point in itertools.product(*(range(self.nest.extents[a]) for a in node.axes)):
                step(self.bind(dict(zip(node.axes, point, strict=True))))
        else:
            self._each_point(node, node.axes, step)
        return total.get()

    def _reduce_across_lanes(self, node: Reduce) -> Value:
        """Several vectors of independent totals, then single vectors, then their lanes."""
        k, axis = self.k, node.axes[-1]
        extent = self.nest.extents[axis]
        longest = max(bounds(extent)[1], 1)
        narrow = power_of_two_up_to(min(longest, self.plan.lanes))
        wide = power_of_two_up_to(min(longest, narrow * self.plan.unroll))
        whole = extent // wide * wide
        totals, rest = k.variable(self.start(node, wide)), k.variable(self.start(node, narrow))

        def terms(scope: Self, first: Value, width: int) -> Value:
            value = k.broadcast(scope.across_lanes(axis, first, width).value(node.body), width)
            if node.body in self.kept:
                k.store(self.kept[node.body] + first, value)
            return value

        def row(scope: Self) -> None:
            with k.loop(0, whole, wide) as first:
                self._add(node, totals, terms(scope, first, wide))
            if whole == extent:
                return
            fits = at_most(narrow, extent) or k.coerce(extent, INDEX) >= narrow
            with k.when(fits), k.loop(whole, extent, narrow) as wanted:
                first = k.minimum(wanted, extent - narrow)
                repeated = k.lane_mask(wanted - first, narrow)
                self._add(
                    node, rest, k.select(repeated, self.start(node), terms(scope, first, narrow))
                )
            if isinstance(fits, Value):
                with k.when(~fits), k.loop(extent) as first:
                    term = k.insert(self.start(node, narrow), 0, terms(scope, first, 1))
                    self._add(node, rest, term)

        self._each_point(node, node.axes[:-1], row)
        combine = functools.partial(functions.combine, k, node.function)
        total, everything = rest.get(), totals.get()
        for start in range(0, wide, narrow):
            total = combine(total, k.shuffle(everything, everything, range(start, start + narrow)))
        return k.fold_lanes(total, combine)
