"""Branches and loops, whose bodies are lowered into steps of their own."""

import itertools
import math
from dataclasses import dataclass

from tunecli.graph.lowering.expression import walk
from tunecli.graph.lowering.program_builder import ProgramBuilder
from tunecli.graph.lowering.rules import Call, lowers
from tunecli.graph.lowering.steps import moved
from tunecli.graph.lowering.tensor import Order, Tensor, View, natural_order, row_major, strided
from tunecli.graph.program import IfStep, LoopStep, Slot
from tunecli.ops.task import Shape
from tunecli.sizes import Size, Symbol, substitute


def _outer(call: Call, first: int) -> list[Tensor]:
    """What the bodies read from outside. It is computed here, once, whichever of them run."""
    return [call.stored(position) for position in range(first, len(call.node.inputs))]


def _private(tensors: list[Tensor]) -> list[Tensor]:
    """Tensors of a body's own, so that no copy made inside it is relied on outside."""
    return [Tensor(one.shape, one.dtype, one.compute) for one in tensors]


class _Results:
    """Puts a body's results where they are wanted. Make it before the body is lowered."""

    def __init__(self, builder: ProgramBuilder) -> None:
        self._builder, self._outer = builder, set(builder.buffers)
        self.homes: dict[str, Slot] = {}
        """The body's own buffers that are to lie in those places, which saves a copy."""

    def put(self, slot: Slot, result: Tensor, order: Order) -> None:
        view = self._builder.view(result)
        is_own = view and view.buffer not in self._outer and view.buffer not in self.homes
        if view and is_own and result.is_dense(view, order):
            buffer = self._builder.buffers[view.buffer]
            if buffer.kind == "temporary" and math.prod(buffer.shape or ()) == result.size:
                self.homes[view.buffer] = slot
                return
        self._builder.fill(slot, result, order)


@lowers("If", attributes=("then_branch", "else_branch"), limits="a branch that falls back")
def branch(call: Call) -> list[Tensor]:
    call.require(call.node.bodies)
    builder, outer = call.builder, _outer(call, 1)
    condition = builder.slot(call.lazy(0))
    shapes = {name: call.graph.shape(name) for name in call.node.outputs}
    places: list[tuple[View, Order]] = []
    branches = []
    for body in call.node.bodies:
        own = _Results(builder)
        with builder.steps.body() as steps:
            results = call.lower_body(body, _private(outer))
            for result, name in list(zip(results, shapes, strict=True))[len(places) :]:
                is_output = name in call.graph.outputs.values()
                order = row_major(result.rank) if is_output else natural_order(result)
                places.append((builder.allocate(shapes[name], result.dtype, order), order))
            for result, (view, order) in zip(results, places, strict=True):
                own.put(Slot(view.buffer), result, order)
        branches.append(moved(steps, own.homes))
    then, otherwise = branches
    builder.steps.append(IfStep(condition, then, otherwise, call.node.name, call.node.op_types))
    made = zip(results, shapes.values(), places, strict=True)
    return [strided(view, shape, result.dtype) for result, shape, (view, _) in made]


@dataclass(frozen=True)
class _Variable:
    """A buffer that the loop writes over."""

    slot: Slot
    order: Order
    value: Tensor

    @classmethod
    def of(cls, call: Call, initial: Tensor, shape: Shape) -> "_Variable":
        """`shape` is that of the initial value, as the body spells it."""
        order = natural_order(initial)
        view = call.builder.allocate(shape, initial.dtype, order)
        call.builder.fill(Slot(view.buffer), initial, order)
        return cls(Slot(view.buffer), order, strided(view, shape, initial.dtype))

    def holds(self, tensor: Tensor) -> bool:
        return (tensor.shape, tensor.view) == (self.value.shape, self.value.view)


@lowers("Loop", attributes=("body",), limits="a body that falls back")
def loop(call: Call, *, carried: int = 0) -> list[Tensor]:
    call.require(call.node.bodies)
    builder, (body,), (counter, *growing) = call.builder, call.node.bodies, call.node.binds
    (trips,), outer = call.static(0) or [], _outer(call, 2 + carried)
    condition = _Variable.of(call, call.lazy(1), call.shape(1)) if call.has(1) else None
    state = [
        _Variable.of(call, call.lazy(2 + at), body.shape(body.inputs[at])) for at in range(carried)
    ]
    values, stacks, own = [variable.value for variable in state], [], _Results(builder)
    with builder.steps.body() as steps:
        builder.steps.bind(call.node.binds, call.node.name)
        builder.counters.append(counter)
        going, *results = call.lower_body(body, _private(values + outer))
        builder.counters.pop()
        pairs = [*zip(state, results, strict=False), *([(condition, going)] if condition else [])]
        updates = {old: new for old, new in pairs if not old.holds(new)}
        if not growing:
            updates = _detached(call, updates)
        for row in results[carried:]:
            view = builder.allocate_stack(trips, row.shape, row.dtype)
            own.put(Slot(view.buffer, counter.size * view.strides[0]), row, row_major(row.rank))
            stacks.append(strided(view, (trips, *row.shape), row.dtype))
        for old, new in (_grown(call, updates, growing) if growing else updates).items():
            builder.fill(old.slot, new, old.order)
    slot, inner = condition.slot if condition else None, moved(steps, own.homes)
    builder.steps.append(LoopStep(counter, trips, slot, inner, call.node.name, call.node.op_types))
    return values + stacks


def _detached(call: Call, updates: dict[_Variable, Tensor]) -> dict[_Variable, Tensor]:
    """The new values in a form that reads none of the old ones, which they are to replace."""
    buffers = {old.slot.buffer for old in updates}

    def detached(new: Tensor, order: Order) -> Tensor:
        if buffers.isdisjoint(one.detail for one in walk(new.probe()[1]) if one.kind == "load"):
            return new
        return strided(call.builder.copy(new, order), new.shape, new.dtype)

    return {old: detached(new, old.order) for old, new in updates.items()}


def _grown(
    call: Call, updates: dict[_Variable, Tensor], growing: list[Symbol]
) -> dict[_Variable, Tensor]:
    """The same where shapes change. It also sets their sizes for the next trip.

    That loses every buffer with such a size in its shape, so the new values wait in buffers whose
    shapes are spelt in other symbols.
    """
    builder, sizes, waiting = call.builder, dict[str, Size](), {}
    for (old, new), symbol in itertools.product(updates.items(), growing):
        if symbol.size in old.value.shape and symbol.name not in sizes:
            interim = builder.new_symbol(symbol.most)
            builder.set_size(interim, new.shape[old.value.shape.index(symbol.size)])
            sizes[symbol.name] = interim.size
    for old, new in updates.items():
        shape = substitute(old.value.shape, sizes)
        view = builder.allocate(shape, new.dtype, old.order)
        builder.fill(Slot(view.buffer), new, old.order)
        waiting[old] = strided(view, shape, new.dtype)
    for symbol in growing:
        if symbol.name in sizes:
            builder.set_size(symbol, sizes[symbol.name])
    return waiting
