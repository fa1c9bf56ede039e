"""The types of a node's outputs, from ONNX's own rules."""

from collections.abc import Mapping

from onnx import TypeProto, checker, helper, numpy_helper, shape_inference

from tunecli.errors import ModelError
from tunecli.graph.nodes import OPAQUE, Graph, Node, TensorType
from tunecli.graph.semantics.protos import NEWEST_OPSET, describe, encode_node, schema_of
from tunecli.graph.semantics.tensors import dtype_name, element_type
from tunecli.graph.semantics.validation import attribute_fault

# A constant that decides a shape is a list of axes, sizes or scales.
_MOST_SHAPE_DATA = 4096


def type_proto(kind: TensorType) -> TypeProto:
    return helper.make_tensor_type_proto(element_type(kind.dtype), kind.shape)


def tensor_type(proto: TypeProto) -> TensorType:
    tensor = proto.tensor_type
    sizes = tensor.shape.dim
    static = tensor.HasField("shape") and all(size.HasField("dim_value") for size in sizes)
    shape = tuple(size.dim_value for size in sizes) if static else None
    return TensorType(shape, dtype_name(tensor.elem_type))


def infer(node: Node, graph: Graph, known: Mapping[str, TypeProto]) -> dict[str, TypeProto]:
    """Each output's type, which may be partial. Raises ModelError if the inputs do not fit."""
    if problem := attribute_fault(node):
        raise misfit(node, graph, problem)
    types = {name: known[name] for name in node.inputs if name}
    types |= {inner: known[value] for inner, value in node.captures.items()}
    if not all(kind.WhichOneof("value") for kind in types.values()):
        return {name: TypeProto() for name in node.outputs if name}
    data = {
        name: numpy_helper.from_array(array)
        for name in node.inputs
        if (array := graph.constants.get(name)) is not None
        and array.ndim <= 1
        and array.size <= _MOST_SHAPE_DATA
    }
    opsets = [helper.make_opsetid(*opset) for opset in node_opsets(node).items()]
    try:
        found = shape_inference.infer_node_outputs(
            schema_of(node), encode_node(node), types, data, opset_imports=opsets
        )
    except (
        shape_inference.InferenceError,
        checker.ValidationError,
        ValueError,
        IndexError,
        RuntimeError,
    ) as error:
        raise misfit(node, graph, str(error).rpartition("Error] ")[2].strip()) from error
    return {name: found.get(name, TypeProto()) for name in node.outputs if name}


def node_opsets(node: Node) -> dict[str, int]:
    return {"": NEWEST_OPSET, node.domain: node.opset}


def misfit(node: Node, graph: Graph, problem: str) -> ModelError:
    kinds = (graph.types[name] for name in node.inputs[:8] if name)
    spelt = ", ".join(
        kind.dtype + ("" if kind.shape is None or kind.dtype == OPAQUE else str(list(kind.shape)))
        for kind in kinds
    )
    return ModelError(
        f"{describe(node)} cannot be applied to {spelt or 'no input'}: {problem.rstrip('.')}. "
        "Check the input shapes (--input-shapes, --dim), or export the model again."
    )
