"""Walking a model's protos: its graph, its subgraphs and the functions that they call."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from onnx import FunctionProto, GraphProto, NodeProto, TypeProto

from tunecli.errors import ModelError, UnsupportedError
from tunecli.graph.loading import functions
from tunecli.graph.loading.control.appending import Join, joined_values
from tunecli.graph.loading.control.captures import self_contained
from tunecli.graph.loading.control.if_loop_scan import Subgraphs, carried_ranks, import_control_flow
from tunecli.graph.loading.expand.old_opsets import upgrade
from tunecli.graph.loading.importer import UNKNOWN, Importer
from tunecli.graph.loading.inputs.branches import InputAxis
from tunecli.graph.loading.microsoft import is_rewritten, rewrite
from tunecli.graph.loading.ordering import captured_names, free_names, running_order
from tunecli.graph.loading.shapes.data_dependent import respelt
from tunecli.graph.loading.shapes.solve import Solution
from tunecli.graph.lowering import DIRECT_OPERATORS
from tunecli.graph.nodes import OPAQUE, Node
from tunecli.graph.semantics import protos
from tunecli.graph.semantics.folding import is_repeatable
from tunecli.graph.semantics.shape_inference import type_proto
from tunecli.graph.semantics.tensors import TensorReader
from tunecli.ops.task import Array
from tunecli.runtime.fallback_engines import INSTALL, onnx_runtime_operators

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
    ranks: Mapping[str, int] = field(default_factory=dict)
    """Of the values whose types the graph declares."""
    joins: Mapping[str, Join] = field(default_factory=dict)


class Reader:
    """Hands each node to its importer. It goes on past a refusal, so that all can be listed."""

    def __init__(
        self,
        tensors: TensorReader,
        local_functions: Iterable[FunctionProto],
        earlier: Solution,
        ties: Mapping[InputAxis, InputAxis],
    ) -> None:
        self.importer = Importer(self._inline, earlier)
        self.refusals: list[protos.Refusal] = []
        self._tensors, self._ties = tensors, ties
        self._functions = functions.by_key(local_functions)
        self._refused: set[str] = set()
        self._subgraph_nodes = 0

    def read_graph(self, proto: GraphProto, scope: Scope, skipped: Iterable[str] = ()) -> list[str]:
        """The values of a graph's outputs. Its inputs are already in the scope."""
        tensors = {tensor.name: tensor for tensor in proto.initializer}
        sparse = {tensor.values.name: tensor for tensor in proto.sparse_initializer}
        own = {
            name: self.importer.add_constant(name, self._tensors.read(tensor))
            for name, tensor in (*tensors.items(), *sparse.items())
            if name not in skipped
        }
        kinds = {one.name: one.type.tensor_type for one in (*proto.value_info, *proto.output)}
        ranks = {name: len(kind.shape.dim) for name, kind in kinds.items() if kind.shape.dim}
        inner = replace(
            scope, values=ChainMap(own, scope.values), ranks=ranks, joins=joined_values(proto)
        )
        return self._read_body(proto.node, [value.name for value in proto.output], inner)

    def _read_body(
        self, nodes: Sequence[NodeProto], outputs: Sequence[str], scope: Scope
    ) -> list[str]:
        for proto in running_order(nodes, scope.values, outputs):
            try:
                results = self._read_node(proto, scope)
            except UnsupportedError as error:
                self.refusals.append(protos.Refusal(proto.op_type, _name(proto, scope), error))
                results = self._refused_values(proto)
            if any(proto.output[len(results) :]):
                raise ModelError(f"{protos.describe(proto)} has more outputs than its body gives.")
            scope.values.update(
                pair for pair in zip(proto.output, results, strict=False) if pair[0]
            )
        return [scope.values[name] if name else "" for name in outputs]

    def _refused_values(self, proto: NodeProto) -> list[str]:
        values = [self.importer.graph.new_value(name, UNKNOWN) for name in proto.output]
        self._refused.update(values)
        return values

    def _read_node(self, proto: NodeProto, scope: Scope) -> Sequence[str]:
        importer = self.importer
        inputs = tuple(scope.values[name] if name else "" for name in proto.input)
        name = _name(proto, scope)
        if function := self._functions.get(functions.key_of(proto)):
            return self._call(function, proto, inputs, Scope({}, scope.opsets, f"{name}/"))
        node = self._decode(proto, scope, inputs, name)
        if not self._refused.isdisjoint(inputs):
            return self._refused_values(proto)
        if node.is_a("Constant"):
            return [importer.add_constant(node.output, _constant_value(node))]
        if protos.find_schema(node.op_type, node.opset, node.domain) is None:
            declared = (scope.ranks.get(name) for name in proto.output)
            ranks = {at: rank for at, rank in enumerate(declared) if rank is not None}
            return rewrite(node, importer) or importer.add(node, ranks)
        if any(protos.subgraphs(proto)):
            return self._read_control_flow(proto, node, scope)
        return importer.add(node if node.domain else upgrade(node, importer))

    def _read_control_flow(self, proto: NodeProto, node: Node, scope: Scope) -> Sequence[str]:
        def read(body: GraphProto, values: Sequence[str]) -> list[str]:
            self._subgraph_nodes += len(body.node) + 1
            given = {formal.name: value for formal, value in zip(body.input, values, strict=False)}
            for name in dict.fromkeys(free_names(body)) if self._ties else ():
                given[name] = self._tied(node, scope.values[name])
            return self.read_graph(body, replace(scope, values=ChainMap(given, scope.values)))

        room = _MOST_UNROLLED_NODES - self._subgraph_nodes
        subgraphs = Subgraphs(read, room, self.importer.sequences, scope.joins)
        results = import_control_flow(node, self.importer, subgraphs)
        if isinstance(results, list):
            return results
        if self.refusals:
            return self._refused_values(proto)
        alone = self_contained(proto, scope.opsets, self._functions.values(), self._tensors)
        return self.importer.add(
            replace(
                self._decode(alone, scope, node.inputs, node.name),
                captures={inner: scope.values[inner] for inner in captured_names(proto)},
                origins=tuple(dict.fromkeys((*node.op_types, *results))),
                opsets=scope.opsets,
            ),
            carried_ranks(node, self.importer, subgraphs) if node.is_a("Loop") else {},
        )

    def _tied(self, branching: Node, value: str) -> str:
        """A value as a branch sees it. An input's axes there equal the others of their names."""
        graph, assume = self.importer.graph, self.importer.block.assume
        if value not in graph.inputs:
            return value
        shape = list(graph.shape(value))
        for at, size in enumerate(shape):
            other, axis = self._ties.get((value, at), (value, at))
            reason = f"a branch of {protos.describe(branching)} reads {value!r} and {other!r}"
            if assume.equal(size, graph.shape(other)[axis], reason):
                shape[at] = graph.shape(other)[axis]
        return respelt(self.importer, branching, value, tuple(shape))

    def _decode(self, proto: NodeProto, scope: Scope, inputs: tuple[str, ...], name: str) -> Node:
        domain = protos.domain_of(proto.domain)
        described = partial(
            Node,
            proto.op_type,
            inputs,
            tuple(proto.output),
            name=scope.operator.name if scope.operator else name,
            opset=scope.opsets.get(domain, 0),
            domain=domain,
            origins=scope.operator.op_types if scope.operator else (),
        )
        schema = protos.find_schema(proto.op_type, scope.opsets.get(domain, 0), domain)
        if schema is None:
            _check_foreign(described())
            return described(attributes=protos.plain_attributes(proto, self._tensors))
        protos.check_arity(proto, schema)
        return described(attributes=protos.decode_attributes(proto, schema, self._tensors))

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

    def _inline(self, node: Node) -> list[str] | None:
        is_known = protos.find_schema(node.op_type, node.opset, node.domain) is not None
        if not is_known or node.is_a(*DIRECT_OPERATORS) or not is_repeatable(node):
            return None
        kinds = self.importer.graph.types
        types = [type_proto(kinds[name]) if name else TypeProto() for name in node.inputs]
        function = functions.standard_function(node, types)
        if function is None:
            return None
        scope = Scope({}, {"": protos.NEWEST_OPSET}, operator=node)
        return self._call(function, protos.encode_node(node), node.inputs, scope)


def _name(proto: NodeProto, scope: Scope) -> str:
    return scope.prefix + (proto.name or next(filter(None, proto.output)))


def _check_foreign(node: Node) -> None:
    """Refuse an operator that ONNX lacks, unless it is rewritten or ONNX Runtime has it."""
    if is_rewritten(node) or (node.domain, node.op_type) in onnx_runtime_operators():
        return
    if node.domain.startswith("com.microsoft") and not onnx_runtime_operators():
        raise protos.unrunnable(node, f" without ONNX Runtime ({INSTALL})")
    raise protos.unrunnable(node, f" at opset {node.opset}")


def _constant_value(node: Node) -> Array:
    if len(node.attributes) != 1:
        raise ModelError(f"{protos.describe(node)} must have exactly one value.")
    ((name, value),) = node.attributes.items()
    if isinstance(value, np.ndarray):
        return value
    return np.array(value, _CONSTANT_DTYPES[name.removeprefix("value_").removesuffix("s")])
