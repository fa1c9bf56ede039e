"""Compute in float32 what a model has in bfloat16, and leave its weights and its cache as they are.

Afterwards bfloat16 is only moved and cast, which lowering does on its bits.
"""

from dataclasses import replace

import numpy as np

from tunecli.graph.exactness import exact_values
from tunecli.graph.nodes import Graph, Node, TensorType
from tunecli.graph.passes.editor import remove_dead_code
from tunecli.graph.semantics.protos import NEWEST_OPSET
from tunecli.graph.semantics.tensors import element_type, stored
from tunecli.ops.matmul import Matmul
from tunecli.schedules.registry import has_template
from tunecli.targets.target import Target

_TYPE_ATTRIBUTES = ("dtype", "output_dtype", "to")


def widen_bfloat16(graph: Graph, target: Target) -> None:
    if any(kind.dtype == "bfloat16" for kind in graph.types.values()):
        _Widener(graph, has_template(Matmul(1, 1, 1, storage="bfloat16"), target)).run()
        remove_dead_code(graph)


class _Widener:
    def __init__(self, graph: Graph, keeps_weights: bool) -> None:
        self._graph, self._keeps_weights = graph, keeps_weights
        self._exact = exact_values(graph)
        self._wide: dict[str, str] = {}
        """From one node to the next a value is not rounded, unless it must be exact."""

    def run(self) -> None:
        nodes, self._graph.nodes = self._graph.nodes, []
        for node in nodes:
            if self._computes(node):
                self._widen(node)
            else:
                self._graph.nodes.append(node)

    def _is_narrow(self, value: str) -> bool:
        return bool(value) and self._graph.types[value].dtype == "bfloat16"

    def _computes(self, node: Node) -> bool:
        graph = self._graph
        if node.domain or node.bodies or node.is_a("If", "Loop", "Scan", "BitCast"):
            return False
        if not graph.is_static(node) or not any(map(self._is_narrow, node.inputs)):
            return False
        looks_up = node.is_a("Gather") and node.inputs[0] in graph.constants
        appends = node.is_a("Concat") and node.inputs[0] in graph.inputs
        names_type = any(node.attributes.get(name) for name in _TYPE_ATTRIBUTES)
        return not (looks_up or appends or names_type)

    def _widen(self, node: Node) -> None:
        graph, inputs = self._graph, list(node.inputs)
        weight = graph.constants.get(node.input(1)) if node.is_a("MatMul", "Gemm") else None
        if self._keeps_weights and weight is not None and weight.ndim == 2:
            # The cast comes last, where the matmul's task finds it and takes it in.
            if node.attributes.get("transB"):
                node = replace(node, attributes={**node.attributes, "transB": 0})
                inputs[1] = graph.new_constant(inputs[1], weight.T)
            inputs[1] = self._cast(node, inputs[1], self._declare(inputs[1]))
        inputs = [self._widened(node, name) if self._is_narrow(name) else name for name in inputs]
        outputs = [self._declare(name) if self._is_narrow(name) else name for name in node.outputs]
        graph.nodes.append(replace(node, inputs=tuple(inputs), outputs=tuple(outputs)))
        for narrow, wide in zip(node.outputs, outputs, strict=True):
            if narrow != wide:
                self._cast(node, wide, narrow)
                if narrow not in self._exact:
                    self._wide[narrow] = wide

    def _widened(self, reader: Node, value: str) -> str:
        if value not in self._wide:
            if (array := self._graph.constants.get(value)) is None:
                self._wide[value] = self._cast(reader, value, self._declare(value))
            else:
                wide = np.broadcast_to(stored(array).astype(np.float32), array.shape)
                self._wide[value] = self._graph.new_constant(value, wide)
        return self._wide[value]

    def _declare(self, narrow: str) -> str:
        return self._graph.new_value(narrow, TensorType(self._graph.shape(narrow), "float32"))

    def _cast(self, like: Node, source: str, result: str) -> str:
        to = element_type(self._graph.types[result].dtype)
        self._graph.nodes.append(
            Node(
                "Cast",
                (source,),
                (result,),
                {"to": to},
                like.name,
                NEWEST_OPSET,
                origins=like.op_types,
            )
        )
        return result
