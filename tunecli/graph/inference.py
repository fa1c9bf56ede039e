"""The types of a node's outputs, from ONNX's own rules and the checks that those leave out."""

import math
from collections.abc import Mapping

from onnx import TypeProto, checker, helper, numpy_helper, shape_inference

from tunecli.errors import ModelError
from tunecli.graph.model import OPAQUE, Graph, Node, TensorType
from tunecli.graph.protos import NEWEST_OPSET, describe, encode_node, schema_of
from tunecli.graph.tensors import dtype_name, element_type
from tunecli.graph.windows import window_axes
from tunecli.ops.task import Shape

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
    if problem := _window_problem(node):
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


def check_sizes(node: Node, graph: Graph) -> None:
    """Refuse a static node whose shapes disagree in a way that ONNX's inference lets through."""
    shapes = [graph.shape(name) if name else () for name in node.inputs]
    attributes = node.attributes
    if node.is_a("Reshape") and math.prod(shapes[0]) != graph.size(node.output):
        raise misfit(node, graph, f"it cannot make {list(graph.shape(node.output))} of that")
    if node.is_a("Conv", "ConvTranspose"):
        x, weight, groups = shapes[0], shapes[1], attributes["group"]
        if len(x) != len(weight) or len(x) < 3 or groups < 1 or weight[0] % groups:
            raise misfit(node, graph, "the weight does not suit the input's rank or the groups")
        channels = weight[1] * groups if node.is_a("Conv") else weight[0]
        if x[1] != channels:
            raise misfit(node, graph, f"the weight is for {channels} channels")
        if attributes.get("kernel_shape", weight[2:]) != weight[2:]:
            raise misfit(node, graph, "kernel_shape is not the weight's")
        if node.input(2) and shapes[2] != graph.shape(node.output)[1:2]:
            raise misfit(node, graph, "the bias needs one value for each output channel")
    if node.is_a("Conv"):
        output = graph.shape(node.output)[2:]
        windows = window_axes(node, shapes[0][2:], shapes[1][2:])
        if output != tuple(axis.output for axis in windows):
            raise misfit(node, graph, "the window is larger than the padded input")
    if node.is_a("Gemm"):
        inner = shapes[0][-2:][0] if attributes["transA"] else shapes[0][-1]
        if inner != shapes[1][bool(attributes["transB"])]:
            raise misfit(node, graph, "the inner sizes differ")
        if node.input(2) and not broadcasts_to(shapes[2], graph.shape(node.output)):
            raise misfit(node, graph, "the bias does not broadcast to the product")


def broadcasts_to(shape: Shape, whole: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(size in (1, full) for size, full in pairs)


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


def _window_problem(node: Node) -> str:
    for name in ("strides", "dilations", "kernel_shape"):
        if any(size < 1 for size in node.attributes.get(name, ())):
            return f"{name} must be positive"
    if node.attributes.get("auto_pad", "") not in (
        "",
        "NOTSET",
        "VALID",
        "SAME_UPPER",
        "SAME_LOWER",
    ):
        return f"auto_pad cannot be {node.attributes['auto_pad']!r}"
    return ""
