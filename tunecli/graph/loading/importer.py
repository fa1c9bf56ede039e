"""Adding nodes to a graph in order, inferring each one's shape and folding it as it comes.

The two cannot be separate passes: a shape often depends on a constant that depends on a shape.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeAlias
from zlib import crc32

import numpy as np

from tunecli.graph.limits import check_shape
from tunecli.graph.loading.constants import fold_constants
from tunecli.graph.loading.control.sequences import Sequences
from tunecli.graph.loading.emitter import Block
from tunecli.graph.loading.expand.dft import expand_spectrum
from tunecli.graph.loading.expand.old_opsets import upgrade
from tunecli.graph.loading.expand.rnn import expand_recurrence
from tunecli.graph.loading.shapes.arithmetic import LARGEST_EXACT_FLOAT, fold_sizes
from tunecli.graph.loading.shapes.broadcasting import Broadcasts
from tunecli.graph.loading.shapes.data_dependent import (
    TYPICAL_AMONG_SEVERAL,
    TYPICAL_LENGTH,
    simply_shaped,
)
from tunecli.graph.loading.shapes.rules import apply_rule
from tunecli.graph.loading.shapes.solve import Solution
from tunecli.graph.nodes import OPAQUE, Graph, Node, TensorType
from tunecli.graph.semantics import protos
from tunecli.graph.semantics.equality import constant_signature, node_signature, operation_signature
from tunecli.graph.semantics.evaluate import infer_foreign
from tunecli.graph.semantics.shape_inference import Inferred, decides_shapes, infer, misfit
from tunecli.graph.semantics.tensors import element_type
from tunecli.graph.semantics.validation import shape_fault
from tunecli.ops.task import Array
from tunecli.sizes import MOST_SIZE, Symbol, Symbolic, symbols_in

Inline: TypeAlias = Callable[[Node], Sequence[str] | None]
"""Adds the nodes that ONNX defines an operator by, unless it is better kept whole."""

UNKNOWN = TensorType(None, OPAQUE)
_MOST_TERMS = 32


class Importer:
    """The `Emitter`. It starts from what an `earlier` import of the model found of its sizes."""

    def __init__(self, inline: Inline, earlier: Solution) -> None:
        self.block, self.broadcasts = Block(), Broadcasts(earlier.widest)
        self.graph = Graph(self.block.nodes, conditions=self.block.assume.conditions)
        self._inline, self._ranges = inline, earlier.read
        self.sequences = Sequences(self)
        self._producers: dict[str, Node] = {}
        self._symbols: Counter[str] = Counter()
        self._inferences: dict[Hashable, tuple[Inferred, ...]] = {}
        self._draws: Counter[tuple[str, str]] = Counter()

    def add_input(self, name: str, kind: TensorType) -> None:
        self.graph.inputs += (name,)
        self.graph.types[name] = kind
        self._symbols.update(symbol.name for symbol in symbols_in(kind.shape))
        for size in kind.shape or ():
            self.block.assume.note(0, size)

    def add_constant(self, hint: str, array: Array) -> str:
        signature = constant_signature(array)
        if signature in self.block.seen:
            return self.block.seen[signature]
        name = self.graph.new_constant(hint, array)
        if signature is not None:
            self.block.seen[signature] = name
        return name

    def constant(self, value: Any, dtype: str = "int64") -> str:
        array = np.asarray(value)
        if array.dtype != object or not any(isinstance(size, Symbolic) for size in array.flat):
            with np.errstate(over="ignore"):
                return self.add_constant("constant", array.astype(dtype))
        signature = ("sizes", dtype, array.shape, tuple(array.flat))
        if signature not in self.block.seen:
            self.block.seen[signature] = self.graph.new_sizes("sizes", array, dtype)
        return self.block.seen[signature]

    def emit(self, like: Node, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.emit_all(like, op_type, 1, *inputs, **attributes)[0]

    def emit_all(
        self, like: Node, op_type: str, count: int, *inputs: str, **attributes: Any
    ) -> Sequence[str]:
        outputs = (f"{like.output or like.name}/{op_type}",) * count
        node = Node(op_type, inputs, outputs, attributes, like.name, protos.NEWEST_OPSET)
        return self.add(replace(upgrade(node, self), origins=like.op_types))

    def producer(self, value: str) -> Node | None:
        return self._producers.get(value)

    def new_symbol(self, hint: str, least: int, most: int, typical: int) -> Symbol:
        name = hint
        while name in self._symbols:
            self._symbols[hint] += 1
            name = f"{hint}#{self._symbols[hint]}"
        self._symbols[name] += 1
        return self._ranges.get(name) or Symbol(name, least, most, min(max(typical, least), most))

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        outer, self.block = self.block, block
        try:
            yield block
        finally:
            self.block = outer

    def add(self, node: Node, ranks: Mapping[int, int] | None = None) -> Sequence[str]:
        """The values of a node's outputs, whose names are so far only suggestions.

        `ranks` are those expected of some outputs, for where inference finds none. A run checks.
        """
        if (value := self._shortcut(node)) is not None:
            return [value]
        signature = node_signature(node)
        if signature in self.block.seen:
            return self.block.seen[signature]
        node = self._typed(self._reseeded(node), ranks or {})
        results = self._expanded(node) or self._folded(node)
        if results is None:
            self.block.nodes.append(node)
            self._producers.update(dict.fromkeys(filter(None, node.outputs), node))
            self.sequences.record(node)
            results = [name and simply_shaped(self, node, name) for name in node.outputs]
        if signature is not None:
            self.block.seen[signature] = tuple(results)
        return results

    def _reseeded(self, node: Node) -> Node:
        """Each copy of a seeded node, as in the trips of an unrolled loop, draws other numbers."""
        if "seed" not in node.attributes:
            return node
        seed, earlier = node.attributes["seed"], self._draws[node.name, node.op_type]
        self._draws[node.name, node.op_type] += 1
        if earlier:
            seed = type(seed)((crc32(repr(seed).encode()) + earlier) % LARGEST_EXACT_FLOAT)
        return replace(node, attributes={**node.attributes, "seed": seed})

    def _shortcut(self, node: Node) -> str | None:
        """The output of a node that needs no look at its input's data."""
        graph = self.graph
        if node.is_a("Sum", "Mean", "Max", "Min") and len(node.inputs) > _MOST_TERMS:
            return self._in_parts(node)
        if node.is_a("Identity"):
            return node.inputs[0]
        if node.is_a("Dropout") and not any(node.outputs[1:]) and self._is_inference(node):
            return node.inputs[0]
        if node.is_a("CastLike") and (dtype := graph.types[node.inputs[1]].dtype) != OPAQUE:
            return self.emit(
                node, "Cast", node.inputs[0], to=element_type(dtype), **node.attributes
            )
        if node.is_a("Shape", "Size") and (shape := graph.types[node.inputs[0]].shape) is not None:
            if node.is_a("Size"):
                return self.constant(graph.size(node.inputs[0]))
            return self.constant(shape[node.attributes["start"] : node.attributes.get("end")])
        return self.sequences.read(node)

    def _in_parts(self, node: Node) -> str:
        """A node of very many inputs as a chain, in the same order, which fusion can then cut."""
        op_type, total = "Sum" if node.is_a("Mean") else node.op_type, node.inputs[0]
        for at in range(1, len(node.inputs), _MOST_TERMS - 1):
            total = self.emit(node, op_type, total, *node.inputs[at : at + _MOST_TERMS - 1])
        if not node.is_a("Mean"):
            return total
        count = self.constant(len(node.inputs), self.graph.types[total].dtype)
        return self.emit(node, "Div", total, count)

    def _is_inference(self, dropout: Node) -> bool:
        training = self.graph.constants.get(dropout.input(2))
        return not dropout.input(2) or (training is not None and not training.any())

    def _typed(self, node: Node, ranks: Mapping[int, int]) -> Node:
        """The node with its outputs declared under names of their own."""
        graph = self.graph
        outputs = tuple(name and graph.new_value(name, UNKNOWN) for name in node.outputs)
        node, found = self._inferred(replace(node, outputs=outputs))
        for at, rank in ranks.items():
            if (kind := found.get(outputs[at])) and kind.axes is None and kind.dtype != OPAQUE:
                found[outputs[at]] = replace(kind, axes=(None,) * rank)
        unknown = sum((kind.axes or ()).count(None) for kind in found.values())
        usual = TYPICAL_LENGTH if unknown == 1 else TYPICAL_AMONG_SEVERAL
        fresh = [self.new_symbol(node.name, 0, MOST_SIZE, usual) for _ in range(unknown)]
        node, sizes = replace(node, binds=(*node.binds, *fresh)), (one.size for one in fresh)
        for name, kind in found.items():
            shape = tuple(next(sizes) if size is None else size for size in kind.axes or ())
            check_shape(shape, f"The output of {protos.describe(node)}")
            graph.types[name] = TensorType(
                None if kind.axes is None else shape, kind.dtype, kind.proto
            )
        if not graph.is_static(node) or fresh:
            return node
        if fault := shape_fault(node, graph):
            raise misfit(node, graph, fault)
        if node.is_a("Flatten", "Squeeze", "Unsqueeze"):
            return replace(
                node,
                op_type="Reshape",
                inputs=(node.inputs[0], self.constant(graph.shape(node.output))),
                attributes={"allowzero": 1},
                origins=node.op_types,
            )
        return node

    def _inferred(self, node: Node) -> tuple[Node, dict[str, Inferred]]:
        if protos.find_schema(node.op_type, node.opset, node.domain) is None:
            return node, infer_foreign(node, self.graph)
        found = self._by_onnx(node)
        ruled, shapes = apply_rule(node, self, all(kind.is_whole for kind in found.values()))
        if shapes is None:
            return ruled, found if ruled.inputs == node.inputs else self._by_onnx(ruled)
        pairs = (pair for pair in zip(node.outputs, shapes, strict=False) if pair[0])
        return ruled, {name: replace(found[name], axes=shape) for name, shape in pairs}

    def _by_onnx(self, node: Node) -> dict[str, Inferred]:
        """A model's layers repeat, so most questions to ONNX's inference have been asked before."""
        graph = self.graph
        if (operation := operation_signature(node)) is None:
            return infer(node, graph)
        operands = tuple(
            name and (graph.types[name], decides_shapes(graph.constants.get(name)) and name)
            for name in node.inputs
        )
        if (key := (operation, node.opset, operands)) not in self._inferences:
            self._inferences[key] = tuple(infer(node, graph).values())
        return dict(zip(filter(None, node.outputs), self._inferences[key], strict=True))

    def _folded(self, node: Node) -> Sequence[str] | None:
        graph = self.graph
        if node.is_a("Dropout") and self._is_inference(node) and graph.is_static(node):
            shape = self.constant(graph.shape(node.inputs[0]))
            return [node.inputs[0], self.emit(node, "Expand", self.constant(True, "bool"), shape)]
        if (arrays := fold_constants(node, graph)) is not None:
            remaining = iter(arrays)
            return [name and self.add_constant(name, next(remaining)) for name in node.outputs]
        if node.output and (sizes := fold_sizes(node, self)) is not None:
            return [self.constant(sizes, graph.types[node.output].dtype)]
        return None

    def _expanded(self, node: Node) -> Sequence[str] | None:
        """The outputs of an operator that is better computed by others."""
        kinds = (self.graph.types[name] for name in node.reads)
        if any(kind.shape is None or kind.dtype == OPAQUE for kind in kinds):
            return None
        return expand_recurrence(node, self) or expand_spectrum(node, self) or self._inline(node)
