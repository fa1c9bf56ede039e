"""Stretch a product's operands in place of its result, so that attention is still found whole."""

from dataclasses import replace

from tunecli.graph.nodes import FUSED_DOMAIN, Graph, Node, TensorType
from tunecli.graph.passes.editor import Editor, rewrite
from tunecli.ops.task import Shape

_BETWEEN = ("Add", "Cast", "Div", "Mul", "Where")
_MOST_STEPS = 8


def raise_stretches(graph: Graph) -> None:
    if any(node.is_stretch for node in graph.nodes):
        rewrite(graph, _raised)


def _raised(editor: Editor, node: Node) -> str | None:
    if not node.is_stretch or not _are_scores(editor, node.inputs[0], _MOST_STEPS):
        return None
    return _stretched(editor, node, node.inputs[0], editor.shape(node.output))


def _are_scores(editor: Editor, value: str, budget: int) -> bool:
    """Whether only arithmetic lies between it and a product of two activations."""
    node = editor.sole_producer(value, "MatMul", *_BETWEEN) if budget else None
    if node is None:
        return False
    if node.is_a("MatMul"):
        ranks = (len(editor.shape(name)) for name in node.inputs)
        return min(ranks) > 1 and editor.graph.constants.keys().isdisjoint(node.inputs)
    return any(_are_scores(editor, name, budget - 1) for name in node.inputs)


def _stretched(editor: Editor, stretch: Node, value: str, shape: Shape) -> str:
    if editor.shape(value) == shape:
        return value
    node = editor.source(value)
    if node is None or not _are_scores(editor, value, _MOST_STEPS):
        node = Node("Stretch", (value, editor.sizes(shape)), (), {}, stretch.name, 1, FUSED_DOMAIN)
        node = replace(node, origins=stretch.origins)
    else:
        wanted = [shape] * len(node.inputs)
        if node.is_a("MatMul"):
            inner = editor.shape(node.inputs[0])[-1]
            wanted = [(*shape[:-1], inner), (*shape[:-2], inner, shape[-1])]
        inputs = tuple(
            _stretched(editor, stretch, name, _open_axes_from(whole, editor.shape(name)))
            for name, whole in zip(node.inputs, wanted, strict=True)
        )
        node = replace(node, inputs=inputs)
    output = editor.graph.new_value(value, TensorType(shape, editor.dtype(value)))
    return editor.add(replace(node, outputs=(output,)))


def _open_axes_from(whole: Shape, shape: Shape) -> Shape:
    pairs = zip(shape, whole[len(whole) - len(shape) :], strict=True)
    return tuple(own if isinstance(own, int) else size for own, size in pairs)
