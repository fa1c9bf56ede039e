"""Finding the float scores that decide a model's labels, and making outputs of them.

A label seldom changes, so a few samples say little of how often it will. The margins between the
scores say far more.
"""

import math
from collections.abc import Mapping

from tunecli.graph.nodes import TASK_DTYPES, Graph, Node
from tunecli.graph.passes.editor import Editor

SCORES = "tunecli.scores."
"""Before an output's name. The last axis holds a label's rivals, of which the largest wins, or else
one score that is compared with zero."""

_RELABELLING = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose")
_WITH_CONSTANTS = ("Not", "Add", "Sub", "Mul", "Where", "Gather", "ArrayFeatureExtractor")
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_SATURATING = ("Softmax", "Sigmoid", "HardSigmoid", "Tanh", "Exp", "Clip")
_LAYERS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum")


def expose_scores(graph: Graph) -> None:
    producers = {name: node for node in graph.nodes for name in node.outputs}
    editor = Editor(graph)
    for name, value in list(graph.outputs.items()):
        node = _decider(graph, producers, value)
        if node is None or not graph.is_static(node):
            continue
        find = _difference if node.is_a(*_COMPARISONS) else _rivals
        if editor.dtype(node.inputs[0]) in TASK_DTYPES and (
            scores := find(editor, producers, node)
        ):
            graph.outputs[SCORES + name] = scores


def _decider(graph: Graph, producers: Mapping[str, Node], value: str) -> Node | None:
    """The ranking or comparison without a change in which an element of the value cannot change."""
    while node := producers.get(value):
        if node.is_a("ArgMax", "ArgMin", *_COMPARISONS):
            return node
        if node.is_a("TopK"):
            return node if value != node.output else None
        varying = [name for name in node.reads if graph.known(name) is None]
        tables = [array for name in node.reads if (array := graph.known(name)) is not None]
        if node.is_a(*_RELABELLING):
            value = node.inputs[0]
        elif (
            node.op_type in _WITH_CONSTANTS
            and len(varying) == 1
            and all(table.ndim <= 1 for table in tables)
            and (not node.is_a("Gather") or varying[0] == node.inputs[1])
        ):
            value = varying[0]
        else:
            break
    return None


def _rivals(editor: Editor, producers: Mapping[str, Node], node: Node) -> str | None:
    value = node.inputs[0]
    rank = len(editor.shape(value))
    axis = node.attributes["axis"] % rank
    while (source := producers.get(value)) and (
        source.is_a("Identity", "Sigmoid", "Tanh", "Exp")
        or (source.is_a("Softmax") and source.attributes["axis"] % rank == axis)
    ):
        value = source.inputs[0]
    if _is_saturated(producers, value):
        return None
    if node.is_a("ArgMin") or not node.attributes.get("largest", 1):
        value = editor.elementwise("Neg", value)
    return editor.transpose(value, (*range(axis), *range(axis + 1, rank), axis))


def _difference(editor: Editor, producers: Mapping[str, Node], node: Node) -> str | None:
    left, right = sorted(node.inputs, key=lambda name: editor.scalar(name) is not None)
    source, threshold = producers.get(left), editor.scalar(right)
    if source and source.is_a("Sigmoid") and threshold is not None and 0 < threshold < 1:
        left = source.inputs[0]
        right = editor.constant(math.log(threshold / (1 - threshold)), editor.dtype(left))
    if _is_saturated(producers, left) or _is_saturated(producers, right):
        return None
    difference = editor.elementwise("Sub", left, right)
    return editor.reshape(difference, (*editor.shape(difference), 1))


def _is_saturated(producers: Mapping[str, Node], value: str) -> bool:
    """Such a score hardly moves when far from a tie, which hides how far a close one would."""
    while (node := producers.get(value)) and node.reads and not node.is_a(*_LAYERS):
        if node.is_a(*_SATURATING):
            return True
        value = node.reads[0]
    return False
