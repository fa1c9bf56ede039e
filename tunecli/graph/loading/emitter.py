"""What the rewrites at import see of the graph under construction."""

from collections import ChainMap
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from tunecli.graph.loading.shapes.assumptions import Assumptions
from tunecli.graph.loading.shapes.broadcasting import Broadcasts
from tunecli.graph.nodes import Graph, Node
from tunecli.sizes import Symbol


@dataclass(frozen=True)
class Block:
    """Nodes that run together: the model's own, or those of a branch or of a loop's body."""

    nodes: list[Node] = field(default_factory=list)
    assume: Assumptions = field(default_factory=Assumptions)
    seen: ChainMap[Hashable, Any] = field(default_factory=ChainMap)
    """What it and the blocks around it have computed already."""

    def inner(self) -> "Block":
        return Block([], Assumptions(self.assume), self.seen.new_child())

    def absorb(self, inner: "Block") -> None:
        """Take an inner block's nodes as its own."""
        self.nodes.extend(inner.nodes)
        self.seen.update(inner.seen.maps[0])
        for condition in inner.assume.conditions:
            self.assume.add(condition)


class Emitter(Protocol):
    """Adds nodes to the current block. One table of values serves all the blocks."""

    graph: Graph
    block: Block
    broadcasts: Broadcasts

    def constant(self, value: Any, dtype: str = "int64") -> str:
        """A number or an array of them. Open sizes among them make it a table of sizes."""

    def emit(self, like: Node, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Add a node of the newest opset that does a part of another's work."""

    def emit_all(
        self, like: Node, op_type: str, count: int, *inputs: str, **attributes: Any
    ) -> Sequence[str]:
        """The same for an operator that has `count` outputs."""

    def producer(self, value: str) -> Node | None: ...

    def new_symbol(self, hint: str, least: int, most: int, typical: int) -> Symbol: ...

    def inside(self, block: Block) -> AbstractContextManager[Block]: ...


def stack(emitter: Emitter, like: Node, values: Sequence[str], axis: int) -> str:
    """The values, joined along a new axis."""
    axes = emitter.constant([axis])
    pieces = (emitter.emit(like, "Unsqueeze", value, axes) for value in values)
    return emitter.emit(like, "Concat", *pieces, axis=axis)


def cut(emitter: Emitter, like: Node, value: str, axis: int, start: int, length: int) -> str:
    """A run of a value's elements along one axis."""
    bounds = ([start], [start + length], [axis])
    return emitter.emit(like, "Slice", value, *map(emitter.constant, bounds))


def reshape(emitter: Emitter, like: Node, value: str, *shape: int) -> str:
    return emitter.emit(like, "Reshape", value, emitter.constant(shape), allowzero=1)
