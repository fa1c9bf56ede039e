"""Walking a model's nodes in order, inferring each one's shape and folding it as it goes.

The two cannot be separate passes: a shape often depends on a constant that depends on a shape.
"""

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import FunctionProto, GraphProto, NodeProto, TypeProto

from tunecli.errors import ModelError
from tunecli.graph.limits import check_shape
from tunecli.graph.loading import functions
from tunecli.graph.loading.old_opsets import upgrade
from tunecli.graph.loading.ordering import captured_names, running_order
from tunecli.graph.loading.recurrence import expand_recurrence
from tunecli.graph.loading.sequences import Sequences
from tunecli.graph.loading.subgraphs import self_contained
from tunecli.graph.loading.unrolling import unroll
from tunecli.graph.nodes import OPAQUE, Graph, Node, TensorType
from tunecli.graph.semantics import protos
from tunecli.graph.semantics.equality import constant_signature, node_signature
from tunecli.graph.semantics.folding import fold
from tunecli.graph.semantics.shape_inference import infer, misfit, tensor_type, type_proto
from tunecli.graph.semantics.tensors import TensorReader, element_type
from tunecli.graph.semantics.validation import shape_fault
from tunecli.ops.task import Array

_MOST_UNROLLED_NODES = 10_000
_CONSTANT_DTYPES = {"float": "float32", "int": "int64", "string": OPAQUE}


@dataclass(frozen=True)
class Scope:
    """A graph or a function that is being read."""

    values: MutableMapping[str, str]
    """The value that each of its names stands for."""
    opsets: Mapping[str, int]
    prefix: str = ""
    """What its nodes' names start with."""
    operator: Node | None = None
    """The standard operator that it defines, which its nodes are named after."""


class Importer:
    """Builds a graph. `keeps` says which operators are not replaced by their function bodies."""

    def __init__(
        self,
        reader: TensorReader,
        local_functions: Iterable[FunctionProto],
        keeps: Callable[[Node], bool],
    ) -> None:
        self.graph = Graph()
        self._reader = reader
        self._functions = functions.by_key(local_functions)
        self._keeps = keeps
        self._sequences = Sequences(self)
        # Unlike the graph's types, these keep the rank and the fixed axes of a dynamic shape.
        self._known: dict[str, TypeProto] = {}
        self._seen: dict[Hashable, tuple[str, ...]] = {}
        self._unrolled_nodes = 0

    def add_input(self, name: str, kind: TensorType) -> None:
        self.graph.inputs += (name,)
        self.graph.types[name] = kind
        self._known[name] = type_proto(kind)

    def add_constant(self, hint: str, array: Array) -> str:
        signature = constant_signature(array)
        if signature in self._seen:
            return self._seen[signature][0]
        name = self.graph.new_constant(hint, array)
        self._known[name] = type_proto(self.graph.types[name])
        if signature is not None:
            self._seen[signature] = (name,)
        return name

    def constant(self, value: Any, dtype: str = "int64") -> str:
        with np.errstate(over="ignore"):
            return self.add_constant("constant", np.asarray(value).astype(dtype))

    def emit(self, like: Node, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Add a node of the newest opset that does a part of another's work."""
        node = Node(
            op_type,
            inputs,
            (f"{like.output}/{op_type}",),
            attributes,
            like.name,
            protos.NEWEST_OPSET,
        )
        return self._add(replace(upgrade(node, self), origins=like.op_types))[0]

    def read_graph(self, proto: GraphProto, scope: Scope) -> list[str]:
        """The values of a graph's outputs. Its inputs are already in the scope."""
        own: dict[str, str] = {}
        tensors = [
            *((tensor.name, tensor) for tensor in proto.initializer),
            *((tensor.values.name, tensor) for tensor in proto.sparse_initializer),
        ]
        for name, tensor in tensors:
            own[name] = self.add_constant(name, self._reader.read(tensor))
        inner = replace(scope, values=ChainMap(own, scope.values))
        return self._read_body(proto.node, [value.name for value in proto.output], inner)

    def _read_body(
        self, nodes: Sequence[NodeProto], outputs: Sequence[str], scope: Scope
    ) -> list[str]:
        for proto in running_order(nodes, scope.values, outputs):
            results = self._read_node(proto, scope)
            if any(proto.output[len(results) :]):
                raise ModelError(f"{protos.describe(proto)} has more outputs than its body gives.")
            scope.values.update(
                pair for pair in zip(proto.output, results, strict=False) if pair[0]
            )
        return [scope.values[name] if name else "" for name in outputs]

    def _read_node(self, proto: NodeProto, scope: Scope) -> Sequence[str]:
        inputs = tuple(scope.values[name] if name else "" for name in proto.input)
        name = scope.prefix + (proto.name or next(filter(None, proto.output)))
        if function := self._functions.get(functions.key_of(proto)):
            return self._call(function, proto, inputs, Scope({}, scope.opsets, f"{name}/"))
        node = self._decode(proto, scope, inputs, name)
        if node.is_a("Constant"):
            return [self.add_constant(node.output, _constant_value(node))]
        if node.is_a("If") and (condition := self.graph.constants.get(inputs[0])) is not None:
            if condition.size != 1:
                raise ModelError(f"The condition of {protos.describe(node)} is not one value.")
            return self.read_graph(
                node.attributes["then_branch" if condition.item() else "else_branch"], scope
            )
        if node.is_a("Scan") and node.opset < 9:
            raise protos.unrunnable(node, " as opset 8 has it")
        if node.is_a("Loop", "Scan") and (results := self._unrolled(node, scope)) is not None:
            return results
        if any(protos.subgraphs(proto)):
            alone = self_contained(proto, scope.opsets, self._functions.values(), self._reader)
            captures = {inner: scope.values[inner] for inner in captured_names(proto)}
            return self._add(replace(self._decode(alone, scope, inputs, name), captures=captures))
        return self._add(node if node.domain else upgrade(node, self))

    def _unrolled(self, node: Node, scope: Scope) -> list[str] | None:
        body = node.attributes["body"]

        def one_round(values: Sequence[str]) -> list[str] | None:
            self._unrolled_nodes += len(body.node) + 1
            if self._unrolled_nodes > _MOST_UNROLLED_NODES or len(values) != len(body.input):
                return None
            given = {formal.name: value for formal, value in zip(body.input, values, strict=True)}
            return self.read_graph(body, replace(scope, values=ChainMap(given, scope.values)))

        return unroll(node, self, one_round)

    def _decode(self, proto: NodeProto, scope: Scope, inputs: tuple[str, ...], name: str) -> Node:
        domain = protos.domain_of(proto.domain)
        node = Node(
            proto.op_type,
            inputs,
            tuple(proto.output),
            name=scope.operator.name if scope.operator else name,
            opset=scope.opsets.get(domain, 0),
            domain=domain,
            origins=scope.operator.op_types if scope.operator else (),
        )
        schema = protos.schema_of(node)
        protos.check_arity(proto, schema)
        return replace(node, attributes=protos.decode_attributes(proto, schema, self._reader))

    def _call(
        self, function: FunctionProto, call: NodeProto, inputs: Sequence[str], scope: Scope
    ) -> list[str]:
        given = dict.fromkeys(function.input, "") | dict(zip(function.input, inputs, strict=False))
        opsets = {**scope.opsets, **functions.opsets_of(function.opset_import)}
        wanted = [
            name if used else "" for name, used in zip(function.output, call.output, strict=False)
        ]
        body = functions.instantiate(function, call)
        return self._read_body(body, wanted, replace(scope, values=given, opsets=opsets))

    def _add(self, node: Node) -> Sequence[str]:
        """The values of a node's outputs, whose names are so far only suggestions."""
        if (value := self._shortcut(node)) is not None:
            return [value]
        signature = node_signature(node)
        if signature in self._seen:
            return self._seen[signature]
        node = self._typed(node)
        results: Sequence[str] | None = self._folded(node) or self._inlined(node)
        if results is None:
            self.graph.nodes.append(node)
            self._sequences.record(node)
            results = node.outputs
        if signature is not None:
            self._seen[signature] = tuple(results)
        return results

    def _shortcut(self, node: Node) -> str | None:
        """The output of a node that needs no look at its input's data."""
        graph = self.graph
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
        return self._sequences.read(node)

    def _is_inference(self, dropout: Node) -> bool:
        training = self.graph.constants.get(dropout.input(2))
        return not dropout.input(2) or (training is not None and not training.any())

    def _typed(self, node: Node) -> Node:
        """The node with its outputs declared under names of their own."""
        graph = self.graph
        unknown = TensorType(None, OPAQUE)
        node = replace(
            node, outputs=tuple(name and graph.new_value(name, unknown) for name in node.outputs)
        )
        for name, proto in infer(node, graph, self._known).items():
            self._known[name] = proto
            graph.types[name] = tensor_type(proto)
            check_shape(graph.types[name].shape or (), f"The output of {protos.describe(node)}")
        if not graph.is_static(node):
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

    def _folded(self, node: Node) -> list[str] | None:
        if node.is_a("Dropout") and self._is_inference(node) and self.graph.is_static(node):
            kept = np.broadcast_to(True, self.graph.shape(node.inputs[0]))
            return [node.inputs[0], self.add_constant("mask", kept)]
        arrays = fold(node, self.graph)
        if arrays is None:
            return None
        remaining = iter(arrays)
        return [name and self.add_constant(name, next(remaining)) for name in node.outputs]

    def _inlined(self, node: Node) -> list[str] | None:
        if not self.graph.is_static(node):
            return None
        if results := expand_recurrence(node, self):
            return results
        if self._keeps(node):
            return None
        types = [self._known[name] if name else TypeProto() for name in node.inputs]
        function = functions.standard_function(node, types)
        if function is None:
            return None
        scope = Scope({}, {"": protos.NEWEST_OPSET}, operator=node)
        return self._call(function, protos.encode_node(node), node.inputs, scope)


def _constant_value(node: Node) -> Array:
    if len(node.attributes) != 1:
        raise ModelError(f"{protos.describe(node)} must have exactly one value.")
    ((name, value),) = node.attributes.items()
    if isinstance(value, np.ndarray):
        return value
    return np.array(value, _CONSTANT_DTYPES[name.removeprefix("value_").removesuffix("s")])
