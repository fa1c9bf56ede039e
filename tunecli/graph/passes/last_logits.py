"""`--last-logits`: a decoder's output layer runs for the last position only."""

from dataclasses import replace

from tunecli.errors import UsageError
from tunecli.graph.nodes import Graph, Node, TensorType
from tunecli.graph.passes.editor import Editor, remove_dead_code
from tunecli.ops.blockwise import BlockwiseMatmul

LOGITS = "logits"
_AFTER_THE_LAYER = ("Add", "Sub", "Mul", "Div", "Tanh", "Cast", "Identity")
"""A bias, a temperature or a soft cap."""


def keep_last_logits(graph: Graph) -> None:
    value = graph.outputs.get(LOGITS, "")
    if not value or len(graph.types[value].shape or ()) != 3:
        raise UsageError(
            f"--last-logits needs an output {LOGITS!r} of [batch, position, token], which this "
            "model lacks; leave it out"
        )
    if graph.shape(value)[1] == 1:
        return
    producers = {name: node for node in graph.nodes for name in node.outputs}
    graph.outputs[LOGITS] = _last_position(Editor(graph), producers, value)
    remove_dead_code(graph)
    if axes := graph.description.axes.get(LOGITS):
        declared = {**graph.description.axes, LOGITS: (axes[0], 1, *axes[2:])}
        graph.description = replace(graph.description, axes=declared)


def _last_position(editor: Editor, producers: dict[str, Node], value: str) -> str:
    graph, node = editor.graph, producers.get(value)
    varying = [name for name in node.reads if name not in graph.constants] if node else []
    if node is None or len(varying) != 1 or not _is_by_position(editor, node, varying[0]):
        return _picked(editor, value)
    is_layer = not node.is_a(*_AFTER_THE_LAYER)
    (x,) = varying
    last = _picked(editor, x) if is_layer else _last_position(editor, producers, x)
    output = graph.new_value(value, _one_position(editor, value))
    inputs = tuple(last if name == x else name for name in node.inputs)
    if isinstance(node.task, BlockwiseMatmul):
        node = replace(node, task=replace(node.task, m=editor.shape(value)[0]))
    return editor.add(replace(node, inputs=inputs, outputs=(output,)))


def _is_by_position(editor: Editor, node: Node, x: str) -> bool:
    """Whether the node does the same to each position of `x`, and nothing else reads its result."""
    if editor.uses(node.output) > 1 or not editor.graph.is_static(node):
        return False
    if editor.shape(x)[:-1] != editor.shape(node.output)[:-1]:
        return False
    if node.is_a("MatMul") or isinstance(node.task, BlockwiseMatmul):
        return node.inputs[0] == x and len(editor.shape(node.inputs[1])) == 2
    constants = (editor.shape(name) for name in node.reads if name != x)
    return node.is_a(*_AFTER_THE_LAYER) and all({*shape[:-1]} <= {1} for shape in constants)


def _picked(editor: Editor, value: str) -> str:
    return editor.emit(
        "Gather", (value, editor.constant([-1])), _one_position(editor, value), axis=1
    )


def _one_position(editor: Editor, value: str) -> TensorType:
    batch, _, width = editor.shape(value)
    return TensorType((batch, 1, width), editor.dtype(value))
