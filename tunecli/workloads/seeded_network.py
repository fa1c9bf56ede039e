"""Building a small ONNX model with seeded weights."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, helper, numpy_helper

from tunecli.graph.loading.inputs.flags import Dims
from tunecli.graph.loading.load import load_graph
from tunecli.graph.nodes import Graph
from tunecli.ops.task import Array, Shape

_OPSET, _IR_VERSION = 17, 8


class Network:
    """An ONNX model under construction. Its weights are the same on every machine."""

    def __init__(self, name: str, dtype: str = "float32") -> None:
        self._dtype = np.dtype(dtype)
        self._rng = np.random.default_rng(0)
        opsets = [helper.make_opsetid("", _OPSET)]
        self._model = ModelProto(
            ir_version=_IR_VERSION, opset_import=opsets, graph=GraphProto(name=name)
        )
        self._weights: dict[str, Array] = {}

    def input(self, name: str, shape: Sequence[int]) -> str:
        self._model.graph.input.append(self._declared(name, shape))
        return name

    def weight(self, name: str, shape: Shape, deviation: float) -> str:
        values = self._rng.random(shape, np.float32)
        values -= 0.5
        values *= math.sqrt(12) * deviation
        self._weights[name] = values.astype(self._dtype, copy=False)
        return name

    def node(self, op_type: str, name: str, *inputs: str, **attributes: Any) -> str:
        self._model.graph.node.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def output(self, name: str, shape: Sequence[int]) -> None:
        self._model.graph.output.append(self._declared(name, shape))

    def model(self) -> ModelProto:
        model = ModelProto()
        model.CopyFrom(self._model)
        model.graph.initializer.extend(
            numpy_helper.from_array(array, name) for name, array in self._weights.items()
        )
        return model

    def graph(
        self, input_shapes: Mapping[str, Shape] | None = None, dims: Dims | None = None
    ) -> Graph:
        return load_graph(self._model, input_shapes, dims, self._weights)

    def _declared(self, name: str, shape: Sequence[int]) -> Any:
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(self._dtype), shape
        )
