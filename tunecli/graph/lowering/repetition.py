"""A loop that a rule makes for itself, for an algorithm whose passes depend on each other."""

from collections.abc import Callable

from tunecli.graph.lowering.rules import Call
from tunecli.graph.lowering.tensor import Tensor, View, row_major, strided
from tunecli.graph.program import LoopStep, Slot
from tunecli.sizes import Size, bounds


def repeated(
    call: Call,
    first: Tensor,
    trips: Size,
    following: Callable[[Tensor, Size], Tensor],
    condition: Slot | None = None,
) -> tuple[Tensor, Size]:
    """The last of a series of tensors, and the trips that were made.

    `following` gives each from the one before and the trip's number. They take turns in the two
    halves of one buffer, so a trip is one kernel and no copy.
    """
    builder, order = call.builder, row_major(first.rank)
    halves = builder.allocate_stack(2, first.shape, first.dtype)
    counter = builder.new_symbol(max(bounds(trips)[1], 1))

    def place(trip: Size) -> Slot:
        return Slot(halves.buffer, trip % 2 * halves.strides[0])

    def after(trip: Size) -> Tensor:
        view = View(halves.buffer, place(trip).offset, halves.strides[1:])
        return strided(view, first.shape, first.dtype)

    def write(trip: Size, tensor: Tensor) -> None:
        tensor.nodes = (call.node,)
        builder.fill(place(trip), tensor, order)

    write(0, first)
    with builder.steps.body() as steps:
        write(counter.size + 1, following(after(counter.size), counter.size))
    name, op_types = call.node.name, call.node.op_types
    builder.steps.append(LoopStep(counter, trips, condition, tuple(steps), name, op_types))
    return after(counter.size), counter.size
