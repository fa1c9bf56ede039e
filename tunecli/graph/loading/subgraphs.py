"""Making the subgraphs of If, Loop and Scan stand alone, for the reference evaluator."""

from collections.abc import Iterable, Mapping

from onnx import FunctionProto, GraphProto, NodeProto, TensorProto, helper, inliner, numpy_helper

from tunecli.errors import UnsupportedError
from tunecli.graph.loading.old_opsets import SINGLE_AXIS_SINCE, SOFTMAXES
from tunecli.graph.nodes import Node
from tunecli.graph.semantics.evaluate import refuse_ignored_settings
from tunecli.graph.semantics.protos import (
    check_arity,
    decode_attributes,
    describe,
    domain_of,
    find_schema,
    subgraphs,
    unrunnable,
)
from tunecli.graph.semantics.tensors import TensorReader, node_tensors

# The evaluator would give these operators the meaning that they have had since this opset.
_CHANGED_MEANING = {"Resize": 11, "RoiAlign": 16, "GroupNormalization": 21}


def self_contained(
    proto: NodeProto,
    opsets: Mapping[str, int],
    functions: Iterable[FunctionProto],
    reader: TensorReader,
) -> NodeProto:
    """A checked copy of the node that needs no function, no data file and no old meaning."""
    imports = [helper.make_opsetid(*opset) for opset in opsets.items()]
    model = helper.make_model(
        GraphProto(node=[proto]), opset_imports=imports, functions=list(functions)
    )
    if model.functions:
        model = inliner.inline_local_functions(model)
    for tensor in node_tensors(model.graph.node):
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.CopyFrom(numpy_helper.from_array(reader.read(tensor), tensor.name))
    for graph in subgraphs(model.graph.node[0]):
        _check_and_update(graph, opsets, reader)
    return model.graph.node[0]


def _check_and_update(graph: GraphProto, opsets: Mapping[str, int], reader: TensorReader) -> None:
    nodes = []
    for node in graph.node:
        node.domain = domain_of(node.domain)
        opset = opsets.get(node.domain, 0)
        schema = find_schema(node.op_type, opset, node.domain)
        if schema is None:
            raise unrunnable(node)
        check_arity(node, schema)
        attributes = decode_attributes(node, schema, reader)
        if opset < _CHANGED_MEANING.get(node.op_type, 0) or attributes.get("broadcast"):
            raise UnsupportedError(
                f"{describe(node)} is not supported inside a subgraph at opset {opset}. "
                "Export the model at a newer opset."
            )
        refuse_ignored_settings(
            Node(node.op_type, tuple(node.input), (), attributes, node.name, opset, node.domain)
        )
        for inner in subgraphs(node):
            _check_and_update(inner, opsets, reader)
        if node.op_type in SOFTMAXES and opset < SINGLE_AXIS_SINCE:
            nodes += _flattened(node, attributes["axis"])
        else:
            nodes.append(node)
    updated = GraphProto(node=nodes)
    graph.ClearField("node")
    graph.node.extend(updated.node)


def _flattened(node: NodeProto, axis: int) -> list[NodeProto]:
    """The operator on a matrix, where its old and its new meaning agree."""
    shape, rows, result = (f"{node.output[0]}~{part}" for part in ("shape", "rows", "result"))
    return [
        helper.make_node("Shape", node.input, [shape]),
        helper.make_node("Flatten", node.input, [rows], axis=axis),
        helper.make_node(node.op_type, [rows], [result], node.name, axis=1),
        helper.make_node("Reshape", [result, shape], node.output),
    ]
