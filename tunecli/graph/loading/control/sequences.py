"""Sequences that need none at run time, as exporters write split, unbind and repeat_interleave."""

from dataclasses import dataclass
from itertools import accumulate

from onnx import TensorProto

from tunecli.graph.loading.emitter import Emitter, cut, reshape, stack
from tunecli.graph.loading.shapes.data_dependent import TYPICAL_LENGTH, read_size
from tunecli.graph.nodes import Node
from tunecli.graph.semantics.protos import describe
from tunecli.graph.semantics.shape_inference import misfit


@dataclass(frozen=True)
class _Pieces:
    """A tensor that is split into a number of members that only a run knows."""

    whole: str
    axis: int
    sizes: str
    """Of the members. Empty where each is one long."""
    keeps_axis: bool


class Sequences:
    """Follows each sequence's members, so that reading one needs no sequence at run time."""

    def __init__(self, emitter: Emitter) -> None:
        self._emitter = emitter
        self.members: dict[str, list[str]] = {}
        self.joined: dict[str, str] = {}
        """The sequences that a loop fills only to be joined, each with the result of that."""
        self._pieces: dict[str, _Pieces] = {}

    def record(self, node: Node) -> None:
        """Note the members of the sequence that a node makes, if they can be known."""
        if node.is_a("SequenceConstruct", "SequenceEmpty"):
            self.members[node.output] = list(node.inputs)
        elif node.is_a("SplitToSequence"):
            self._record_split(node)
        elif node.is_a("SequenceInsert", "SequenceErase") and node.inputs[0] in self.members:
            members = list(self.members[node.inputs[0]])
            if node.is_a("SequenceInsert"):
                position = self._position(node, 2, len(members), len(members))
                if position is not None:
                    members.insert(position, node.inputs[1])
            elif (position := self._position(node, 1, len(members), len(members) - 1)) is not None:
                del members[position]
            if position is not None:
                self.members[node.output] = members

    def read(self, node: Node) -> str | None:
        """The tensor that a node takes from a known sequence."""
        if node.input(0) in self.joined:
            return self.joined[node.inputs[0]]
        members = self.members.get(node.input(0))
        if members is not None and (value := self._from_members(node, members)):
            return value
        pieces = self._pieces.get(node.input(0))
        return self._from_pieces(node, pieces) if pieces else None

    def _from_members(self, node: Node, members: list[str]) -> str | None:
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

    def _from_pieces(self, node: Node, pieces: _Pieces) -> str | None:
        emitter, graph = self._emitter, self._emitter.graph
        if node.is_a("SequenceLength"):
            counted = graph.shape(pieces.sizes or pieces.whole)
            return emitter.constant(counted[0 if pieces.sizes else pieces.axis])
        if not node.is_a("SequenceAt") or graph.types[node.inputs[1]].shape is None:
            return None
        position = reshape(emitter, node, node.inputs[1])
        if not pieces.sizes:
            member = emitter.emit(node, "Gather", pieces.whole, position, axis=pieces.axis)
            axes = emitter.constant([pieces.axis])
            return emitter.emit(node, "Unsqueeze", member, axes) if pieces.keeps_axis else member
        sizes = emitter.emit(node, "Cast", pieces.sizes, to=TensorProto.INT64)
        starts = emitter.emit(node, "CumSum", sizes, emitter.constant(0), exclusive=1)
        start, length = (
            read_size(emitter, node, emitter.emit(node, "Gather", table, position), 0, usual)
            for table, usual in ((starts, 0), (sizes, TYPICAL_LENGTH))
        )
        reason = f"{describe(node)} needs pieces that lie in their tensor"
        emitter.block.assume.at_most(start + length, graph.shape(pieces.whole)[pieces.axis], reason)
        return cut(emitter, node, pieces.whole, pieces.axis, start, length)

    def _position(self, node: Node, at: int, length: int, last: int) -> int | None:
        graph = self._emitter.graph
        if node.input(at) and node.inputs[at] not in graph.constants:
            return None
        given = graph.constants[node.inputs[at]].ravel().tolist() if node.input(at) else [last]
        if len(given) != 1 or not -length <= given[0] <= last or last < 0:
            raise misfit(node, graph, f"the position is out of range for {length} members")
        return given[0]

    def _record_split(self, node: Node) -> None:
        emitter, graph, axis = self._emitter, self._emitter.graph, node.attributes["axis"]
        x, split = node.inputs[0], node.input(1)
        shape, given = graph.types[x].shape, graph.constants.get(split)
        if shape is None or (split and graph.types[split].shape is None):
            return
        keeps_axis = bool(split or node.attributes["keepdims"])
        if not split or graph.shape(split):
            sizes = "" if not split or self._is_ones(split) else split
            self._pieces[node.output] = _Pieces(x, axis, sizes, keeps_axis)
        if given is not None and given.ndim:
            lengths = given.tolist()
        elif (split and given is None) or not isinstance(shape[axis], int):
            return
        elif (step := 1 if given is None else int(given)) < 1:
            raise misfit(node, graph, "the size of a piece must be positive")
        else:
            lengths = [step] * -(-shape[axis] // step)
        ends = zip(accumulate(lengths), lengths, strict=True)
        pieces = [cut(emitter, node, x, axis, end - length, length) for end, length in ends]
        if not keeps_axis:
            pieces = [
                emitter.emit(node, "Squeeze", one, emitter.constant([axis])) for one in pieces
            ]
        self.members[node.output] = pieces

    def _is_ones(self, value: str) -> bool:
        node = self._emitter.producer(value)
        filled = node.attributes.get("value") if node and node.is_a("ConstantOfShape") else None
        array = self._emitter.graph.constants.get(value, filled)
        return array is not None and bool((array == 1).all())
