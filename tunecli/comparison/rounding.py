"""How far two right implementations of a model in narrow arithmetic may be apart.

A sum that differs in its last bit may round to the next float16 or integer, and later layers
spread that step. How far depends on the weights, so it is measured: the reference runs again with
its weights and inputs moved by about one rounding error.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from tunecli.ops.formats import FORMATS
from tunecli.ops.task import Array, is_floating

_QUANTISED = ("Quantize", "QLinear", "Integer", "QGemm", "QAttention", "NBits")
_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_LEAST_WEIGHTS = 16
"""A smaller constant may be an exponent or a Resize's scales, where a nudge changes the meaning."""


def rounding_error(model: onnx.ModelProto, precisions: Collection[str]) -> float:
    """Zero where the model as written, and kernels in these precisions, are all float32."""
    graphs = list(_graphs(model.graph))
    nodes = [node for graph in graphs for node in graph.node]
    types = {one.data_type for graph in graphs for one in graph.initializer}
    types.update(value.type.tensor_type.elem_type for value in model.graph.input)
    types.update(one.i for node in nodes if node.op_type == "Cast" for one in node.attribute)
    quantised = any(map(_is_quantised, nodes))
    rows = [FORMATS[precision] for precision in precisions if precision in FORMATS]
    if quantised:
        # The integers of a quantised model are its own, and so the same in both.
        rows = [row for row in rows if row.bits > 8]
    if quantised or types.intersection(_HALVES):
        rows.append(FORMATS["float16"])
    return max((row.rounding_error for row in rows), default=0.0)


def nudged(
    model: onnx.ModelProto, inputs: Mapping[str, Any], error: float, rng: np.random.Generator
) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """A copy of each, with floats off by about this share. External weights stay as they are."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for graph in _graphs(copy.graph):
        scales = {name for node in graph.node if _is_quantised(node) for name in node.input}
        for tensor in graph.initializer:
            wanted = np.prod(tensor.dims) >= _LEAST_WEIGHTS or tensor.name in scales
            floating = tensor.data_type in (TensorProto.FLOAT, *_HALVES)
            if wanted and floating and tensor.data_location != TensorProto.EXTERNAL:
                values = _nudged(numpy_helper.to_array(tensor), error, rng)
                tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    moved = {name: _nudged(one, error, rng) for name, one in inputs.items() if is_floating(one)}
    return copy, {**inputs, **moved}


def _nudged(values: Array, error: float, rng: np.random.Generator) -> Array:
    """Whole numbers stay, as they may be a mask or a count."""
    wide = values.astype(np.float32)
    moved = wide * (1 + error * rng.standard_normal(values.shape, np.float32))
    return np.where(wide == np.rint(wide), wide, moved).astype(values.dtype)


def _is_quantised(node: onnx.NodeProto) -> bool:
    return any(word.lower() in node.op_type.lower() for word in _QUANTISED)


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)
