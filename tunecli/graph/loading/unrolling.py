"""Loop and Scan as straight-line code, where the number of rounds is known at import."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tunecli.graph.loading.old_opsets import Emitter
from tunecli.graph.nodes import Node
from tunecli.graph.semantics.shape_inference import misfit

Body: TypeAlias = Callable[[Sequence[str]], list[str] | None]
"""Adds one round's nodes and gives their results, or None once the graph would be too long."""


def unroll(node: Node, emitter: Emitter, body: Body) -> list[str] | None:
    """The outputs of a Loop or Scan, or None if it has to stay one."""
    return _loop(node, emitter, body) if node.is_a("Loop") else _scan(node, emitter, body)


def _loop(node: Node, emitter: Emitter, body: Body) -> list[str] | None:
    constants = emitter.graph.constants
    limit = constants.get(node.input(0))
    if node.input(0) and (limit is None or limit.size != 1):
        return None
    condition, state = node.input(1) or emitter.constant(True, "bool"), list(node.inputs[2:])
    rounds: list[list[str]] = []
    while limit is None or len(rounds) < limit.item():
        going = constants.get(condition)
        # Runtimes disagree on whether the body can end a loop that was given no condition.
        if going is None or going.size != 1 or not (going.item() or node.input(1)):
            return None
        if not going.item():
            break
        results = body([emitter.constant(len(rounds)), condition, *state])
        if results is None or len(results) != 1 + len(node.outputs):
            return None
        condition, state = results[0], results[1 : 1 + len(state)]
        rounds.append(results[1 + len(state) :])
    if not rounds:
        return None
    return state + [stack(emitter, node, column, 0) for column in zip(*rounds, strict=True)]


def _scan(node: Node, emitter: Emitter, body: Body) -> list[str] | None:
    def setting(name: str, at: int) -> int:
        values = node.attributes.get(f"scan_{name}", ())
        return values[at] if at < len(values) else 0

    if any(emitter.graph.types[name].shape is None for name in node.inputs):
        return None
    carried = len(node.inputs) - node.attributes["num_scan_inputs"]
    state, scanned = list(node.inputs[:carried]), node.inputs[carried:]
    axes = [setting("input_axes", at) for at in range(len(scanned))]
    shapes = [emitter.graph.shape(name) for name in scanned]
    lengths = {shape[axis:][:1] for shape, axis in zip(shapes, axes, strict=True)}
    if carried < 0 or len(lengths) != 1 or () in lengths:
        raise misfit(node, emitter.graph, "the scanned inputs must have one length")
    rounds = []
    for step in range(lengths.pop()[0]):
        items = []
        for at, name in enumerate(scanned):
            index = emitter.constant(-1 - step if setting("input_directions", at) else step)
            items.append(emitter.emit(node, "Gather", name, index, axis=axes[at]))
        results = body([*state, *items])
        if results is None or len(results) != len(node.outputs):
            return None
        state = results[:carried]
        rounds.append(results[carried:])
    if not rounds:
        return None
    return state + [
        stack(
            emitter,
            node,
            column[:: -1 if setting("output_directions", at) else 1],
            setting("output_axes", at),
        )
        for at, column in enumerate(zip(*rounds, strict=True))
    ]


def stack(emitter: Emitter, like: Node, values: Sequence[str], axis: int) -> str:
    """The values, joined along a new axis."""
    axes = emitter.constant([axis])
    pieces = (emitter.emit(like, "Unsqueeze", value, axes) for value in values)
    return emitter.emit(like, "Concat", *pieces, axis=axis)
