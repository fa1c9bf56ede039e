"""The axes of inputs that only one branch of an If reads, as a merged decoder's cache is.

A call that takes the other branch passes any array for such an input, whatever its axes are named.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TypeAlias

from onnx import GraphProto, ValueInfoProto

from tunecli.graph.loading.inputs.axes import (
    Declared,
    declared_axes,
    evaluate_name,
    is_one_step,
    named_axes,
)
from tunecli.graph.loading.ordering import free_names
from tunecli.graph.semantics.protos import subgraphs

InputAxis: TypeAlias = tuple[str, int]
_Branches: TypeAlias = frozenset[tuple[int, int]]
"""Each is the position of an If and of one of its branches. None at all stands for every call."""


@dataclass(frozen=True)
class InputAxes:
    declared: dict[str, Declared] = field(default_factory=dict)
    """A name that inputs of different branches share is `NAME@INPUT` in all but one of them."""
    renamed: dict[str, str] = field(default_factory=dict)
    """Each such name, with the one that the file has."""
    ties: dict[InputAxis, InputAxis] = field(default_factory=dict)
    """The axes that a branch takes to equal an axis of an input that every call reads."""


def input_axes(
    graph: GraphProto,
    inputs: Iterable[ValueInfoProto],
    redeclared: Mapping[str, Declared] = MappingProxyType({}),
) -> InputAxes:
    found = InputAxes({**{value.name: declared_axes(value) for value in inputs}, **redeclared})
    readers = _reading_branches(graph)
    owners: dict[str, InputAxis] = {}
    for name in sorted(found.declared, key=lambda name: bool(readers[name])):
        for at, axis in enumerate(named_axes(name, found.declared[name]) or ()):
            if isinstance(axis, str):
                owners.setdefault(axis, (name, at))
    everywhere = {axis: 1 for axis, (owner, _) in owners.items() if not readers[owner]}

    def is_kept(name: str, axis: str) -> bool:
        if is_one_step(axis) or evaluate_name(axis, dict.fromkeys(owners, 1)) is None:
            return readers[name] == readers[owners[axis][0]]
        return not readers[name] and evaluate_name(axis, everywhere) is not None

    first_inputs: dict[tuple[str, _Branches], str] = {}
    for name, axes in found.declared.items():
        for at, axis in enumerate(named_axes(name, axes) or ()):
            if isinstance(axis, int) or is_kept(name, axis):
                continue
            own = f"{axis}@{first_inputs.setdefault((axis, readers[name]), name)}"
            sizes = found.declared[name] or ()
            found.declared[name], found.renamed[own] = (*sizes[:at], own, *sizes[at + 1 :]), axis
            if readers[name] and axis in everywhere:
                found.ties[name, at] = owners[axis]
    return found


def _reading_branches(graph: GraphProto) -> dict[str, _Branches]:
    always = {value.name for value in graph.output}
    branches: dict[str, _Branches] = defaultdict(frozenset)
    for position, node in enumerate(graph.node):
        reads = [set(free_names(body)) for body in subgraphs(node)]
        if node.op_type != "If" or len(reads) != 2:
            always.update(node.input, *reads)
            continue
        always.update(node.input, reads[0] & reads[1])
        for branch, names in enumerate(reads):
            for name in names:
                branches[name] |= {(position, branch)}
    branches.update(dict.fromkeys(always, frozenset()))
    return branches
