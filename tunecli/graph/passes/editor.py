"""Rewriting a graph by rules that look back from one node at what produced its inputs."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from tunecli.graph.emptiness import can_have_elements
from tunecli.graph.exactness import exact_values
from tunecli.graph.nodes import FUSED_DOMAIN, Graph, Node, TensorType
from tunecli.graph.semantics.folding import fold, permutation
from tunecli.graph.semantics.protos import NEWEST_OPSET, with_defaults
from tunecli.graph.semantics.tensors import element_type, stored
from tunecli.ops.task import Array, Shape, Task
from tunecli.sizes import Size

Rule: TypeAlias = Callable[["Editor", Node], str | None]
"""Gives the value that replaces a node's only output, or None to keep the node."""

_ordinary: WeakKeyDictionary[Node, bool] = WeakKeyDictionary()
"""Every pass asks this of every node."""


def rewrite(graph: Graph, rule: Rule) -> None:
    """Offer the rule each node, in order, that has one output and static, non-empty values."""
    Editor(graph).apply(rule)
    remove_dead_code(graph)


def remove_dead_code(graph: Graph) -> None:
    live = {*graph.inputs, *graph.outputs.values()}
    kept = []
    for node in reversed(graph.nodes):
        if node.binds or not live.isdisjoint(filter(None, node.outputs)):
            kept.append(node)
            live.update(node.reads, node.outputs)
    graph.nodes = kept[::-1]
    graph.types = {name: kind for name, kind in graph.types.items() if name in live}
    graph.constants = {name: array for name, array in graph.constants.items() if name in live}
    graph.sizes = {name: array for name, array in graph.sizes.items() if name in live}


def broadcast_shape(*shapes: Sequence[Size]) -> Shape:
    """Of shapes that are known to broadcast. An open axis is never 1 for this purpose."""
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)[::-1]


def renamed(node: Node, names: dict[str, str]) -> Node:
    """The node, reading the values that have replaced its own."""
    if names.keys().isdisjoint(node.reads):
        return node
    return replace(
        node,
        inputs=tuple(names.get(name, name) for name in node.inputs),
        captures={inner: names.get(name, name) for inner, name in node.captures.items()},
    )


class Editor:
    """What a rule sees. New nodes go just before the one that the rule was offered."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._producers: dict[str, Node] = {}
        self._uses = Counter(name for node in graph.nodes for name in node.reads)
        self._uses.update(graph.outputs.values())
        self._current = Node("", (), ())
        self._before = replace(graph)

    def apply(self, rule: Rule) -> None:
        graph = self.graph
        replaced: dict[str, str] = {}
        nodes, graph.nodes = graph.nodes, []
        for node in nodes:
            node = self._current = renamed(node, replaced)
            start = len(graph.nodes)
            value = rule(self, node) if self._is_ordinary(node) else None
            added = graph.nodes[start:]
            self._place(node)
            if value is not None:
                assert graph.types[value] == graph.types[node.output], node.name
                replaced[node.output] = value
                self._uses[value] += self._uses.pop(node.output, 0)
            if added or value is not None:
                self._release([*added, node])
        graph.outputs = {name: replaced.get(value, value) for name, value in graph.outputs.items()}

    @property
    def exact(self) -> bool:
        """Whether the node on offer must be rounded as the model wrote it."""
        return self._current.output in self._exact

    @cached_property
    def _exact(self) -> set[str]:
        return exact_values(self._before)

    def shape(self, value: str) -> Shape:
        return self.graph.shape(value)

    def dtype(self, value: str) -> str:
        return self.graph.types[value].dtype

    def uses(self, value: str) -> int:
        """How many inputs of nodes, and outputs of the model, are this value."""
        return self._uses[value]

    def source(self, value: str) -> Node | None:
        """The node that produces a value, if it is one that a rule would be offered."""
        node = self._producers.get(value)
        return node if node and self._is_ordinary(node) else None

    def producer(self, value: str, *op_types: str) -> Node | None:
        node = self.source(value)
        return node if node and node.is_a(*op_types) else None

    def sole_producer(self, value: str, *op_types: str) -> Node | None:
        """The producer of a value that only one node uses, and so may absorb."""
        return self.producer(value, *op_types) if self.uses(value) == 1 else None

    def array(self, value: str) -> Array | None:
        return self.graph.constants.get(value)

    def scalar(self, value: str) -> float | None:
        """The number in a constant that holds, or is broadcast from, only one."""
        array = self.array(value)
        return None if array is None or stored(array).size != 1 else float(stored(array).item())

    def constant(self, value: Any, dtype: str = "int64") -> str:
        with np.errstate(over="ignore"):
            return self.graph.new_constant("constant", np.asarray(value, dtype))

    def sizes(self, sizes: Shape) -> str:
        return self.graph.new_sizes("sizes", sizes)

    def emit(
        self, op_type: str, inputs: tuple[str, ...], kind: TensorType, **attributes: Any
    ) -> str:
        """Add a standard node that does a part of the current one's work, or its constant."""
        return self._emit(op_type, inputs, kind, attributes, self._current.op_types)

    def recognise(
        self, op_type: str, inputs: tuple[str, ...], kind: TensorType, **attributes: Any
    ) -> str:
        """Add the standard node that a pattern spells, which profiles then call by its name."""
        return self._emit(op_type, inputs, kind, attributes, self._current.origins)

    def _emit(
        self,
        op_type: str,
        inputs: tuple[str, ...],
        kind: TensorType,
        attributes: dict[str, Any],
        origins: tuple[str, ...],
    ) -> str:
        like = self._current
        output = self.graph.new_value(f"{like.name}/{op_type}", kind)
        node = Node(
            op_type, inputs, (output,), attributes, like.name, NEWEST_OPSET, origins=origins
        )
        node = with_defaults(node)
        if arrays := fold(node, self.graph):
            self.graph.constants[output] = arrays[0]
            return output
        return self.add(node)

    def emit_task(
        self, task: Task, inputs: tuple[str, ...], shape: Shape, name: str, origins: tuple[str, ...]
    ) -> str:
        output = self.graph.new_value(name, TensorType(shape, task.outputs[0].dtype))
        op_type = type(task).__name__
        origins = tuple(dict.fromkeys(origins))
        return self.add(
            Node(op_type, inputs, (output,), {}, name, 1, FUSED_DOMAIN, {}, origins, task)
        )

    def add(self, node: Node) -> str:
        """Add a node whose output is already declared."""
        self._uses.update(node.reads)
        self._place(node)
        return node.output

    def repeat(self, node: Node, inputs: tuple[str, ...], **changes: Any) -> str:
        """Add a node like an existing one, with other inputs."""
        output = self.graph.new_value(node.output, self.graph.types[node.output])
        return self.add(replace(node, inputs=inputs, outputs=(output,), **changes))

    def elementwise(self, op_type: str, *inputs: str) -> str:
        """An operator that broadcasts, and has the type of its last input."""
        shape = broadcast_shape(*map(self.shape, inputs))
        return self.emit(op_type, inputs, TensorType(shape, self.dtype(inputs[-1])))

    def reshape(self, value: str, shape: Shape) -> str:
        while self.shape(value) != shape and (inner := self.producer(value, "Reshape")):
            value = inner.inputs[0]
        if self.shape(value) == shape:
            return value
        kind = TensorType(shape, self.dtype(value))
        return self.emit("Reshape", (value, self.sizes(shape)), kind, allowzero=1)

    def transpose(self, value: str, order: Shape) -> str:
        if inner := self.producer(value, "Transpose"):
            first = permutation(inner, self.graph)
            value, order = inner.inputs[0], tuple(first[axis] for axis in order)
        if order == tuple(range(len(order))):
            return value
        kind = TensorType(tuple(self.shape(value)[axis] for axis in order), self.dtype(value))
        return self.emit("Transpose", (value,), kind, perm=order)

    def swap_last_axes(self, value: str) -> str:
        rank = len(self.shape(value))
        return self.transpose(value, (*range(rank - 2), rank - 1, rank - 2))

    def expand(self, value: str, shape: Shape) -> str:
        if self.shape(value) == shape:
            return value
        return self.emit("Expand", (value, self.sizes(shape)), TensorType(shape, self.dtype(value)))

    def crop(self, value: str, starts: Shape, shape: Shape) -> str:
        if self.shape(value) == shape:
            return value
        ends = tuple(start + size for start, size in zip(starts, shape, strict=True))
        bounds = self.sizes(starts), self.sizes(ends)
        return self.emit("Slice", (value, *bounds), TensorType(shape, self.dtype(value)))

    def cast(self, value: str, dtype: str) -> str:
        if self.dtype(value) == dtype:
            return value
        return self.emit(
            "Cast", (value,), TensorType(self.shape(value), dtype), to=element_type(dtype)
        )

    def _is_ordinary(self, node: Node) -> bool:
        if (verdict := _ordinary.get(node)) is None:
            verdict = _ordinary[node] = self._has_one_static_output(node)
        return verdict

    def _has_one_static_output(self, node: Node) -> bool:
        graph = self.graph
        if node.binds or node.bodies or not node.output or any(node.outputs[1:]):
            return False
        if not graph.is_static(node):
            return False
        return all(can_have_elements(graph.shape(name)) for name in (*node.reads[:1], node.output))

    def _place(self, node: Node) -> None:
        self.graph.nodes.append(node)
        self._producers.update(dict.fromkeys(filter(None, node.outputs), node))

    def _release(self, nodes: list[Node]) -> None:
        """Stop counting the reads of any of these nodes, and those behind them, that are unused."""
        while nodes:
            node = nodes.pop()
            outputs = [name for name in node.outputs if name in self._producers]
            if outputs and not node.binds and not any(self._uses[name] for name in outputs):
                for name in outputs:
                    del self._producers[name]
                self._uses.subtract(node.reads)
                nodes += (self._producers[name] for name in node.reads if name in self._producers)
