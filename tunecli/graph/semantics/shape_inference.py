"""The types of a node's outputs, from ONNX's own rules."""

from dataclasses import dataclass
from functools import lru_cache

import msgspec
from onnx import TypeProto, checker, helper, numpy_helper, shape_inference

from tunecli.errors import ModelError
from tunecli.graph.limits import MAX_RANK
from tunecli.graph.nodes import OPAQUE, Graph, Node, TensorType
from tunecli.graph.semantics.protos import NEWEST_OPSET, describe, encode_node, schema_of
from tunecli.graph.semantics.tensors import dtype_name, element_type
from tunecli.graph.semantics.validation import attribute_fault
from tunecli.ops.task import Array
from tunecli.sizes import Symbolic

_MOST_SIZES = 4096


@dataclass(frozen=True)
class Inferred:
    """A type in which some axes may be unknown."""

    axes: tuple[int | None, ...] | None = None
    dtype: str = OPAQUE
    proto: bytes = b""

    @property
    def is_whole(self) -> bool:
        return self.axes is not None and None not in self.axes


def type_proto(kind: TensorType, named: bool = False) -> TypeProto:
    """If `named`, an open axis has a name from which `inferred_type` recovers its size."""
    if kind.proto or (kind.dtype == OPAQUE and kind.shape is None):
        return TypeProto.FromString(kind.proto)
    axes = kind.shape and [
        size if isinstance(size, int) else _name_of(size) if named else None for size in kind.shape
    ]
    return helper.make_tensor_type_proto(element_type(kind.dtype), axes)


def inferred_type(proto: TypeProto) -> Inferred:
    tensor = proto.tensor_type
    dtype = dtype_name(tensor.elem_type)
    if not tensor.elem_type or not tensor.HasField("shape"):
        return Inferred(None, dtype, proto.SerializeToString() if dtype == OPAQUE else b"")
    axes = (
        axis.dim_value if axis.HasField("dim_value") else _size_named(axis.dim_param)
        for axis in tensor.shape.dim
    )
    return Inferred(tuple(axes), dtype)


@lru_cache(maxsize=4096)
def _name_of(size: int) -> str:
    return msgspec.json.encode(size).decode()


@lru_cache(maxsize=4096)
def _size_named(name: str) -> int | None:
    try:
        return msgspec.json.decode(name, type=Symbolic)
    except msgspec.DecodeError:
        return None


def decides_shapes(constant: Array | None) -> bool:
    """Whether it could be a list of axes, sizes or scales."""
    if constant is None or constant.ndim > 1:
        return False
    return constant.size <= (_MOST_SIZES if constant.dtype.kind == "i" else MAX_RANK * 2)


def infer(node: Node, graph: Graph) -> dict[str, Inferred]:
    """Each output's type, which may be partial. Raises ModelError if the inputs do not fit."""
    if problem := attribute_fault(node):
        raise misfit(node, graph, problem)
    values = {name: name for name in node.inputs if name} | dict(node.captures)
    types = {name: type_proto(graph.types[value], named=True) for name, value in values.items()}
    if not all(kind.WhichOneof("value") for kind in types.values()):
        return {name: Inferred() for name in node.outputs if name}
    data = {
        name: numpy_helper.from_array(graph.constants[name])
        for name in node.inputs
        if decides_shapes(graph.constants.get(name))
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
    return {name: inferred_type(found.get(name, TypeProto())) for name in node.outputs if name}


def node_opsets(node: Node) -> dict[str, int]:
    return {"": NEWEST_OPSET, **node.opsets, node.domain: node.opset}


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
