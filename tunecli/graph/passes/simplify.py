"""Remove operators that do nothing, and give each remaining one a single spelling."""

import numpy as np

from tunecli.graph.nodes import Graph, Node
from tunecli.graph.passes.algebra import either_order
from tunecli.graph.passes.editor import Editor, rewrite
from tunecli.graph.semantics.folding import REARRANGING, permutation
from tunecli.graph.semantics.tensors import stored

_SHOWING_SIGNS = {"BitCast": 0, "Div": 1, "Pow": 0, "Reciprocal": 0}
"""Each with the input in which -0 and 0 give different results."""
# fmt: off
_KEEPING_ZEROS = (
    *REARRANGING, "Cast", "Div", "Mul", "Neg", "Split", "Sqrt", "Tanh", "Where",
)
# fmt: on


def simplify(graph: Graph) -> None:
    signed = _signed_zeros(graph)

    def simplified(editor: Editor, node: Node) -> str | None:
        # Adding 0 is how a model turns -0 into 0.
        is_needed = node.is_a("Add", "Sub") and node.output in signed
        return None if is_needed else _simplified(editor, node)

    rewrite(graph, simplified)


def _signed_zeros(graph: Graph) -> set[str]:
    """The values that may pass a zero on to an operator which shows its sign."""
    signed = set()
    for node in reversed(graph.nodes):
        if node.is_a(*_SHOWING_SIGNS):
            signed.add(node.inputs[_SHOWING_SIGNS[node.op_type]])
        if node.is_a(*_KEEPING_ZEROS) and not signed.isdisjoint(node.outputs):
            signed.update(node.inputs)
    return signed


def _simplified(editor: Editor, node: Node) -> str | None:
    if node.domain or not node.input(0):
        return None
    x, shape = node.inputs[0], editor.shape(node.output)
    unchanged = editor.graph.types[x] == editor.graph.types[node.output]
    match node.op_type:
        case "Reshape" if unchanged or editor.producer(x, "Reshape"):
            return editor.reshape(x, shape)
        case "Transpose":
            order = permutation(node, editor.graph)
            if editor.producer(x, "Transpose") or list(order) == sorted(order):
                return editor.transpose(x, order)
        case "Cast" | "Expand" | "Tile" if unchanged:
            return x
        case "Concat" | "Sum" | "Split" if unchanged and len(node.inputs) == 1:
            return x
        case "Slice" if unchanged:
            return x if not node.input(4) or _is_uniformly(editor, node.inputs[4], 1) else None
        case "Pad" if _is_uniformly(editor, node.inputs[1], 0):
            return x
        case "Tile" if all(
            size in (1, full) for size, full in zip(editor.shape(x), shape, strict=True)
        ):
            return editor.expand(x, shape)
        case "Sum" if len(node.inputs) == 2:
            return editor.elementwise("Add", *node.inputs)
        case "Where":
            for truth, branch in ((1, node.inputs[1]), (0, node.inputs[2])):
                if _is_uniformly(editor, x, truth):
                    return editor.expand(branch, shape)
        case "Add" | "Sub" | "Mul" | "Div":
            return _without_identity(editor, node)
    return None


def _without_identity(editor: Editor, node: Node) -> str | None:
    identity = 1 if node.is_a("Mul", "Div") else 0
    for kept, other in either_order(node):
        if _is_uniformly(editor, other, identity):
            return editor.expand(kept, editor.shape(node.output))
    return None


def _is_uniformly(editor: Editor, value: str, number: int) -> bool:
    array = editor.array(value)
    if array is None or not array.size:
        return False
    # The first element settles it for nearly every weight.
    return bool(array.flat[0] == number and np.all(stored(array) == number))
