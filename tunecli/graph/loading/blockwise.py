"""ONNX Runtime's operators on block-wise weights: MatMulNBits and GatherBlockQuantized."""

import math
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from onnx import NodeProto, defs, helper

from tunecli.graph.nodes import FUSED_DOMAIN, TASK_DTYPES, Node, TensorType
from tunecli.graph.semantics import protos
from tunecli.graph.semantics.shape_inference import misfit
from tunecli.graph.semantics.tensors import TensorReader, element_type
from tunecli.ops.blockwise import BlockWeight
from tunecli.ops.task import Array, Shape

if TYPE_CHECKING:
    from tunecli.graph.loading.importer import Importer

_DOMAIN = "com.microsoft"
# The inputs, with `?` after an optional one, and the attributes' defaults, None where required.
_SIGNATURES: Mapping[str, tuple[str, Mapping[str, int | None]]] = {
    "MatMulNBits": (
        "A B scales zero_points? g_idx? bias?",
        {
            "K": None,
            "N": None,
            "block_size": None,
            "bits": 4,
            "accuracy_level": 0,
            "weight_prepacked": 0,
        },
    ),
    "GatherBlockQuantized": (
        "data indices scales zero_points?",
        {"bits": 4, "block_size": 128, "gather_axis": 0, "quantize_axis": 1},
    ),
}
_INT8_ACCURACY = 4


def is_blockwise(proto: NodeProto) -> bool:
    return proto.domain == _DOMAIN and proto.op_type in _SIGNATURES


def read_blockwise(
    proto: NodeProto, inputs: tuple[str, ...], name: str, importer: "Importer"
) -> str:
    """The value of the operator's output, from a task or from standard operators."""
    schema = _schema(proto.op_type)
    protos.check_arity(proto, schema)
    attributes = protos.decode_attributes(proto, schema, TensorReader(None))
    node = Node(proto.op_type, inputs, tuple(proto.output), attributes, name, 1, _DOMAIN)
    if attributes["bits"] not in (2, 4, 8):
        raise protos.unrunnable(node, f" with {attributes['bits']} bits")
    block = attributes["block_size"]
    if block < 16 or block.bit_count() > 1:
        raise misfit(node, importer.graph, "block_size must be a power of two from 16")
    return (_matmul if node.op_type == "MatMulNBits" else _gather)(node, importer)


@cache
def _schema(op_type: str) -> defs.OpSchema:
    """ONNX has none. It is not registered, since that would change ONNX for the whole process."""
    inputs, defaults = _SIGNATURES[op_type]
    schema = defs.OpSchema
    single, optional = schema.FormalParameterOption.Single, schema.FormalParameterOption.Optional
    return schema(
        op_type,
        _DOMAIN,
        1,
        inputs=[
            schema.FormalParameter(
                name.rstrip("?"), "tensor(float)", param_option=optional if "?" in name else single
            )
            for name in inputs.split()
        ],
        outputs=[schema.FormalParameter("Y", "tensor(float)")],
        attributes=[
            schema.Attribute(name, schema.AttrType.INT)
            if default is None
            else schema.Attribute(name, helper.make_attribute(name, default))
            for name, default in defaults.items()
        ],
    )


def _matmul(node: Node, importer: "Importer") -> str:
    graph, attributes, x = importer.graph, node.attributes, node.inputs[0]
    k, n, kind = attributes["K"], attributes["N"], graph.types[x]
    if attributes["weight_prepacked"]:
        raise protos.unrunnable(node, " with weights that were packed for one GPU")
    if kind.shape is None or kind.dtype not in TASK_DTYPES:
        raise protos.unrunnable(node, f" on {kind.dtype} of shape {kind.shape or 'unknown'}")
    if min(k, n) < 1 or kind.shape[-1:] != (k,):
        raise misfit(node, graph, f"K is {k} and N is {n}")
    weight, rows = _weight(node, importer), kind.shape[:-1]
    if kind.dtype != "float32":
        x = importer.emit(node, "Cast", x, to=element_type("float32"))
    rounds_input = attributes["accuracy_level"] == _INT8_ACCURACY
    if math.prod(rows) != 0 and (found := weight.as_task(math.prod(rows), rounds_input)):
        task, arrays = found
        inputs = (x, *(importer.add_constant(node.inputs[1], array) for array in arrays))
        fused = Node(
            type(task).__name__, inputs, node.outputs, {}, node.name, 1, FUSED_DOMAIN,
            origins=node.op_types, task=task,
        )  # fmt: skip
        y = importer.add_fused(fused, TensorType((*rows, n), "float32"))
    else:
        values = importer.add_constant(node.inputs[1], weight.values("float32"))
        y = importer.emit(node, "MatMul", x, values)
    if kind.dtype != "float32":
        y = importer.emit(node, "Cast", y, to=element_type(kind.dtype))
    if node.input(5) and graph.types[node.inputs[5]].shape != (n,):
        raise misfit(node, graph, f"the bias must have {n} values")
    return importer.emit(node, "Add", y, node.inputs[5]) if node.input(5) else y


def _weight(node: Node, importer: "Importer") -> BlockWeight:
    k, n, bits, block = (node.attributes[name] for name in ("K", "N", "bits", "block_size"))
    blocks, floats = -(-k // block), ("float32", "float16")
    packed = _constant(node, importer, 1, (n, blocks * block * bits // 8), "uint8")
    codes = _unpacked(packed, bits, k).T
    scales = _constant(node, importer, 2, (n, blocks), *floats).T
    zeros = np.array(1 << (bits - 1), np.uint8)
    if node.input(3) and importer.graph.types[node.inputs[3]].dtype == "uint8":
        packed = _constant(node, importer, 3, (n, -(-blocks * bits // 8)), "uint8")
        zeros = _unpacked(packed, bits, blocks).T
    elif node.input(3):
        zeros = _constant(node, importer, 3, (n, blocks), *floats).T.astype(np.float32)
    if node.input(4):
        groups = _constant(node, importer, 4, (-1,), "int32")[:k]
        if len(groups) < k or not 0 <= groups.min() <= groups.max() < blocks:
            raise misfit(node, importer.graph, f"g_idx must name a block for each of {k} rows")
        if not np.array_equal(groups, np.arange(k) // block):
            scales, zeros, block = scales[groups], zeros[groups] if zeros.ndim else zeros, 1
    return BlockWeight(codes, scales, zeros, 8 if bits == 8 else 4, block)


def _gather(node: Node, importer: "Importer") -> str:
    """Gathers the codes with their scales and zero points, and dequantises only those."""
    graph, attributes = importer.graph, node.attributes
    data = _constant(node, importer, 0, None, "uint8", "int4", "uint4")
    gathered, axis = attributes["gather_axis"], attributes["quantize_axis"]
    if not all(-data.ndim <= one < data.ndim for one in (gathered, axis)):
        raise misfit(node, graph, "an axis is out of range")
    gathered, axis, indices = gathered % data.ndim, axis % data.ndim, graph.types[node.inputs[1]]
    if gathered == axis or indices.shape is None:
        raise protos.unrunnable(node, " along its blocks, or at indices of unknown shape")
    is_packed, bits, block = data.dtype == np.uint8, attributes["bits"], attributes["block_size"]
    codes = _unpacked(data, bits, None) if is_packed else data.astype(np.int8)
    table = (*codes.shape[:axis], -(-codes.shape[axis] // block), *codes.shape[axis + 1 :])
    scales = _constant(node, importer, 2, table, *TASK_DTYPES)
    if not node.input(3):
        zeros = np.full(table, is_packed << (bits - 1), codes.dtype)
    elif is_packed:
        packed = _constant(node, importer, 3, (*table[:-1], -(-table[-1] * bits // 8)), "uint8")
        zeros = _unpacked(packed, bits, table[-1])
    else:
        zeros = _constant(node, importer, 3, table, data.dtype.name).astype(np.int8)
    tables = (importer.add_constant(node.inputs[0], one) for one in (codes, scales, zeros))
    picked = [importer.emit(node, "Gather", one, node.inputs[1], axis=gathered) for one in tables]
    axis += (len(indices.shape) - 1) * (axis > gathered)
    return importer.emit(node, "DequantizeLinear", *picked, axis=axis, block_size=block)


def _constant(
    node: Node, importer: "Importer", position: int, shape: Shape | None, *dtypes: str
) -> Array:
    """An input that must be a constant. Older files give the tables flat."""
    name = _schema(node.op_type).inputs[position].name
    array = importer.graph.constants.get(node.inputs[position])
    if array is None or array.dtype.name not in dtypes:
        raise protos.unrunnable(node, f" unless {name} is a constant of {' or '.join(dtypes)}")
    if shape is None:
        return array
    if shape != (-1,) and array.size != math.prod(shape):
        raise misfit(node, importer.graph, f"{name} must have {math.prod(shape)} values")
    return array.reshape(shape)


def _unpacked(packed: Array, bits: int, count: int | None) -> Array:
    """The first codes along the last axis, one in each byte. The lowest bits come first."""
    parts = [(packed >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
    codes = np.stack(parts, -1).reshape(*packed.shape[:-1], packed.shape[-1] * len(parts))
    return codes[..., :count]
