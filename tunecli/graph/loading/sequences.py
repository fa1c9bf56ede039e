"""Sequences whose members are known at import, as exporters write split, chunk and unbind."""

from tunecli.graph.loading.emitter import Emitter, stack
from tunecli.graph.nodes import Node
from tunecli.graph.semantics.shape_inference import misfit


class Sequences:
    """Follows each sequence's members, so that reading one needs no sequence at run time."""

    def __init__(self, emitter: Emitter) -> None:
        self._emitter = emitter
        self._members: dict[str, list[str]] = {}

    def record(self, node: Node) -> None:
        """Note the members of the sequence that a node makes, if they can be known."""
        if node.is_a("SequenceConstruct", "SequenceEmpty"):
            self._members[node.output] = list(node.inputs)
        elif node.is_a("SplitToSequence") and (pieces := self._split(node)) is not None:
            self._members[node.output] = pieces
        elif node.is_a("SequenceInsert", "SequenceErase") and node.inputs[0] in self._members:
            members = list(self._members[node.inputs[0]])
            if node.is_a("SequenceInsert"):
                position = self._position(node, 2, len(members), len(members))
                if position is not None:
                    members.insert(position, node.inputs[1])
            elif (position := self._position(node, 1, len(members), len(members) - 1)) is not None:
                del members[position]
            if position is not None:
                self._members[node.output] = members

    def read(self, node: Node) -> str | None:
        """The tensor that a node takes from a known sequence."""
        members = self._members.get(node.input(0))
        if members is None:
            return None
        if node.is_a("SequenceLength"):
            return self._emitter.constant(len(members))
        if node.is_a("SequenceAt"):
            position = self._position(node, 1, len(members), len(members) - 1)
            return None if position is None else members[position]
        if node.is_a("ConcatFromSequence") and members:
            axis = node.attributes["axis"]
            if node.attributes["new_axis"]:
                return stack(self._emitter, node, members, axis)
            return self._emitter.emit(node, "Concat", *members, axis=axis)
        return None

    def _position(self, node: Node, at: int, length: int, last: int) -> int | None:
        graph = self._emitter.graph
        if node.input(at) and node.inputs[at] not in graph.constants:
            return None
        given = graph.constants[node.inputs[at]].ravel().tolist() if node.input(at) else [last]
        if len(given) != 1 or not -length <= given[0] <= last or last < 0:
            raise misfit(node, graph, f"the position is out of range for {length} members")
        return given[0]

    def _split(self, node: Node) -> list[str] | None:
        emitter, x, axis = self._emitter, node.inputs[0], node.attributes["axis"]
        shape, split = emitter.graph.types[x].shape, emitter.graph.constants.get(node.input(1))
        if shape is None or (node.input(1) and split is None):
            return None
        if split is None or split.ndim == 0:
            if not isinstance(shape[axis], int):
                return None
            step = 1 if split is None else int(split)
            if step < 1:
                raise misfit(node, emitter.graph, "the size of a piece must be positive")
            sizes = [step] * -(-shape[axis] // step)
        else:
            sizes = split.tolist()
        axes, start, pieces = emitter.constant([axis]), 0, []
        for size in sizes:
            bounds = emitter.constant([start]), emitter.constant([start + size])
            pieces.append(emitter.emit(node, "Slice", x, *bounds, axes))
            start += size
        if split is None and not node.attributes["keepdims"]:
            return [emitter.emit(node, "Squeeze", piece, axes) for piece in pieces]
        return pieces
