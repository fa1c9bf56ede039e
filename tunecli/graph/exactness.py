"""The values whose last bit decides a comparison, a rounding or a cast to an integer.

They are computed as the model wrote them. `ArgMax`, `TopK` and the quantising operators do not
count: where the last bit sways one of those, either result is as good as the other.
"""

import numpy as np

from tunecli.graph.nodes import Graph, Node
from tunecli.graph.semantics.tensors import stored

_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
# fmt: off
_STEPS = (
    *_COMPARISONS, "BitCast", "Ceil", "Floor", "Mod", "NonZero", "Round", "Shrink", "Sign",
    "ThresholdedRelu", "Unique",
)
# fmt: on
_EXTREMES = ("GlobalMaxPool", "Max", "MaxPool", "Min", "ReduceMax", "ReduceMin")
_BIASES = {"Add": (0, 1), "BatchNormalization": (2,), "Conv": (2,), "LayerNormalization": (2,)}
_LEAST_TRAINED_VALUES = 4


def exact_values(graph: Graph) -> set[str]:
    """The floats that reach a step.

    A sum with a trained bias lands on a threshold only by chance, so nothing behind one counts.
    Ties between a value's own elements need no chance, and are followed all the way back.
    """
    extremes = {node.output for node in graph.nodes if node.is_a(*_EXTREMES)}
    exact, tied = {graph.outputs[name] for name in graph.exact_outputs}, set[str]()
    for node in reversed(graph.nodes):
        floats = [name for name in node.reads if _varies(graph, name)]
        if not floats:
            continue
        if _is_step(graph, node):
            exact.update(floats)
            pair = node.is_a(*_COMPARISONS) and len(floats) == 2
            if node.is_a("Unique") or (pair and (node.is_a("Equal") or extremes & {*floats})):
                tied.update(floats)
        elif not tied.isdisjoint(node.outputs):
            exact.update(floats)
            tied.update(floats)
        elif not exact.isdisjoint(node.outputs):
            if _adds_trained_bias(graph, node):
                exact.difference_update(node.outputs)
            else:
                exact.update(floats)
    return exact


def _varies(graph: Graph, value: str) -> bool:
    return "float" in graph.types[value].dtype and value not in graph.constants


def _is_step(graph: Graph, node: Node) -> bool:
    if node.is_a("Cast"):
        return "float" not in graph.types[node.output].dtype
    if node.bodies:
        return any(not exact_values(body).isdisjoint(body.inputs) for body in node.bodies)
    return node.is_a(*_STEPS)


def _adds_trained_bias(graph: Graph, node: Node) -> bool:
    if node.task is not None:
        names = (operand.name for operand in node.task.inputs)
        biases = [value for name, value in zip(names, node.inputs, strict=True) if name == "bias"]
    else:
        biases = [node.input(at) for at in _BIASES.get(node.op_type, ())]
    for bias in (stored(graph.constants[name]) for name in biases if name in graph.constants):
        # A number that somebody chose has few digits, or is the same for every channel.
        with np.errstate(over="ignore"):
            long = bias[bias != bias.astype(np.float16)]
        if 2 * long.size > bias.size and np.unique(long).size >= _LEAST_TRAINED_VALUES:
            return True
    return False
