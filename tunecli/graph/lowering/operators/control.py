"""Branches and loops, whose bodies are lowered into steps of their own."""

import math

from tunecli.graph.lowering.expression import walk
from tunecli.graph.lowering.rules import Call, lowers
from tunecli.graph.lowering.tensor import Order, Tensor, View, natural_order, row_major, strided
from tunecli.graph.program import IfStep, LoopStep, Slot


def _outer(call: Call, first: int) -> list[Tensor]:
    """What the bodies read from outside. It is computed here, once, whichever of them run."""
    return [call.stored(position) for position in range(first, len(call.node.inputs))]


def _private(tensors: list[Tensor]) -> list[Tensor]:
    """Tensors of a body's own, so that no copy made inside it is relied on outside."""
    return [Tensor(one.shape, one.dtype, one.compute) for one in tensors]


@lowers("If", attributes=("then_branch", "else_branch"), limits="a branch that falls back")
def branch(call: Call) -> list[Tensor]:
    call.require(call.node.bodies)
    builder, outer = call.builder, _outer(call, 1)
    condition = builder.slot(call.lazy(0))
    places: list[tuple[View, Order]] = []
    branches = []
    for body in call.node.bodies:
        with builder.steps.body() as steps:
            results = call.lower_body(body, _private(outer))
            for result in results[len(places) :]:
                order = natural_order(result)
                places.append((builder.allocate(result.shape, result.dtype, order), order))
            for result, (view, order) in zip(results, places, strict=True):
                builder.fill(Slot(view.buffer), result, order)
        branches.append(tuple(steps))
    then, otherwise = branches
    builder.steps.append(IfStep(condition, then, otherwise, call.node.name, call.node.op_types))
    pairs = zip(results, places, strict=True)
    return [strided(view, result.shape, result.dtype) for result, (view, _) in pairs]


@lowers("Loop", attributes=("body",), limits="a body that falls back or changes a carried shape")
def loop(call: Call, *, carried: int = 0) -> list[Tensor]:
    call.require(call.node.bodies)
    builder, (body,), (counter,) = call.builder, call.node.bodies, call.node.binds
    (trips,), outer = call.static(0) or [], _outer(call, 2 + carried)
    conditions = [1] * call.has(1)
    state = [_variable(call, call.lazy(at)) for at in (*conditions, *range(2, 2 + carried))]
    stacks = []
    with builder.steps.body() as steps:
        builder.steps.bind([counter], call.node.name)
        inputs = [tensor for _, _, tensor in state[len(conditions) :]]
        builder.counters.append(counter)
        results = call.lower_body(body, _private(inputs + outer))[1 - len(conditions) :]
        builder.counters.pop()
        updates = list(zip(state, results, strict=False))
        updates = [(old, new) for old, new in updates if new.view != old[2].view]
        # Every new value is computed from the old ones, so none may be replaced until all are.
        buffers = {slot.buffer for (slot, _, _), _ in updates}
        updates = [(old, _detached(call, new, old[1], buffers)) for old, new in updates]
        for row in results[len(state) :]:
            shape = (trips, *row.shape)
            view = builder.allocate(shape, row.dtype, row_major(len(shape)))
            slot = Slot(view.buffer, counter.size * math.prod(row.shape))
            builder.fill(slot, row, row_major(row.rank))
            stacks.append(strided(view, shape, row.dtype))
        for (slot, order, _), new in updates:
            builder.fill(slot, new, order)
    condition = state[0][0] if conditions else None
    name, op_types = call.node.name, call.node.op_types
    builder.steps.append(LoopStep(counter, trips, condition, tuple(steps), name, op_types))
    return inputs + stacks


def _variable(call: Call, initial: Tensor) -> tuple[Slot, Order, Tensor]:
    """A buffer that the loop may write over, filled with its first value."""
    order = natural_order(initial)
    view = call.builder.allocate(initial.shape, initial.dtype, order)
    call.builder.fill(Slot(view.buffer), initial, order)
    return Slot(view.buffer), order, strided(view, initial.shape, initial.dtype)


def _detached(call: Call, tensor: Tensor, order: Order, buffers: set[str]) -> Tensor:
    """The tensor in a form that reads none of these buffers."""
    loads = (expr for expr in walk(tensor.probe()[1]) if expr.kind == "load")
    if buffers.isdisjoint(load.detail for load in loads):
        return tensor
    return strided(call.builder.copy(tensor, order), tensor.shape, tensor.dtype)
