"""One node as a model of its own, for the fallback."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper

from tunecli.artifact.plan import Fallback, HostBuffer
from tunecli.graph.nodes import OPAQUE, Graph, Node
from tunecli.graph.semantics.protos import encode_node
from tunecli.graph.semantics.shape_inference import Inferred, node_opsets, type_proto
from tunecli.graph.semantics.tensors import dtype_name
from tunecli.runtime.fallback import FallbackRunner
from tunecli.runtime.fallback_engines import onnx_runtime_session


def standalone_model(node: Node, graph: Graph) -> tuple[bytes, tuple[str, ...], tuple[str, ...]]:
    """A serialised model of the node with its constants, and the values it reads and writes."""
    inputs = tuple(dict.fromkeys(name for name in node.reads if name not in graph.constants))
    return (
        _model(node, graph, inputs).SerializeToString(),
        inputs,
        tuple(filter(None, node.outputs)),
    )


def evaluate(node: Node, graph: Graph) -> list[Any]:
    """The named outputs of a node that reads only constants, as the fallback gives them."""
    inputs, outputs = tuple(dict.fromkeys(node.reads)), tuple(filter(None, node.outputs))
    model = _model(node, graph, inputs).SerializeToString()
    kinds = {name: graph.types[name] for name in outputs}
    buffers = {name: HostBuffer("output", kind.shape, kind.dtype) for name, kind in kinds.items()}
    arrays = {name: graph.constants[name] for name in inputs}
    FallbackRunner(Fallback(model, inputs, outputs, node.name, node.op_types), buffers).run(arrays)
    return [arrays[name] for name in outputs]


def infer_foreign(node: Node, graph: Graph) -> dict[str, Inferred]:
    """The output types of a node that only ONNX Runtime knows. Raises UnsupportedError."""
    inputs = [name for name in dict.fromkeys(node.reads) if name not in graph.constants]
    outputs = onnx_runtime_session(_model(node, graph, inputs)).get_outputs()
    return {
        name: _described(output.type, output.shape)
        for name, output in zip(filter(None, node.outputs), outputs, strict=True)
    }


def _described(kind: str, axes: list[Any]) -> Inferred:
    element = kind.removeprefix("tensor(").removesuffix(")").upper()
    dtype = dtype_name(dict(TensorProto.DataType.items()).get(element, 0))
    # ONNX Runtime describes a scalar and a tensor of unknown rank alike.
    if dtype == OPAQUE or not axes:
        return Inferred(None, dtype)
    return Inferred(tuple(size if isinstance(size, int) else None for size in axes), dtype)


def _model(node: Node, graph: Graph, inputs: Sequence[str]) -> ModelProto:
    # Names of its own cannot collide with those inside a subgraph.
    names = {name: f"tunecli~{at}" for at, name in enumerate((*node.reads, *node.outputs))}
    names[""] = ""
    given = [names[name] for name in node.inputs]
    # ONNX Runtime counts the inputs of some standard operators, and takes an empty name for one.
    while given and not given[-1] and not node.domain:
        given.pop()
    renamed = replace(
        node,
        inputs=tuple(given),
        outputs=tuple(names[name] for name in node.outputs),
    )
    aliases = [
        helper.make_node("Identity", [names[value]], [inner])
        for inner, value in node.captures.items()
        if value in inputs
    ]
    # ONNX Runtime infers a subgraph's shapes only from constants that it reads by their own names.
    embedded = {names[name]: name for name in node.inputs if name} | dict(node.captures)
    body = GraphProto(
        name=node.op_type,
        node=[*aliases, encode_node(renamed)],
        input=[helper.make_value_info(names[one], type_proto(graph.types[one])) for one in inputs],
        output=[ValueInfoProto(name=names[name]) for name in node.outputs if name],
        initializer=[
            numpy_helper.from_array(graph.constants[value], name)
            for name, value in embedded.items()
            if value not in inputs
        ],
    )
    for output, name in zip(body.output, filter(None, node.outputs), strict=True):
        if graph.types[name].dtype != OPAQUE:
            output.type.CopyFrom(type_proto(replace(graph.types[name], shape=None)))
    opsets = [helper.make_opsetid(*opset) for opset in node_opsets(node).items()]
    return helper.make_model(body, opset_imports=opsets)
