"""Finds the inputs whose values decide shapes, such as axes, which may have to be constants."""

from tunecli.graph.lowering import DIRECT_OPERATORS, static_inputs
from tunecli.graph.nodes import Graph, Node

_MOST_SHAPE_VALUES = 64


def deciding_inputs(graph: Graph) -> set[str]:
    """The inputs to bind to their values. Binding them may reveal more.

    There are none where that would have import compute on data, in place of kernels.
    """
    deciding: set[str] = set()
    for node in reversed(graph.nodes):
        deciding.update(_deciding_values(node, graph))
        # A shape will be known without its tensor's values, once earlier shapes are.
        if not deciding.isdisjoint(node.outputs) and not node.is_a("Shape", "Size"):
            deciding.update(node.reads)
    inputs = deciding.intersection(graph.inputs)
    for name in sorted(inputs):
        if len(graph.shape(name)) > 1 or graph.size(name) > _MOST_SHAPE_VALUES:
            return set()
    known = {*inputs, *graph.constants, *graph.sizes}
    for node in graph.nodes:
        if inputs and known.issuperset(node.reads):
            if not node.is_size_read and not node.is_a("Shape", "Size", *DIRECT_OPERATORS):
                return set()
            known.update(node.outputs)
    return inputs


def _deciding_values(node: Node, graph: Graph) -> list[str]:
    if node.is_size_read:
        return list(node.inputs)
    if node.is_a(*DIRECT_OPERATORS):
        return [name for at in static_inputs(node.op_type) if (name := node.input(at))]
    if graph.is_static(node) and not node.binds:
        return []
    # ONNX puts sizes and axes after the data, as int64.
    return [name for name in node.inputs[1:] if name and _is_list_of_sizes(name, graph)]


def _is_list_of_sizes(name: str, graph: Graph) -> bool:
    kind = graph.types[name]
    return kind.dtype == "int64" and kind.shape is not None and len(kind.shape) <= 1
