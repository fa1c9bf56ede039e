"""Recognise layer norm and RMS norm that are spelt out, with the scale and bias after them."""

import numpy as np

from tunecli.graph.nodes import TASK_DTYPES, Graph, Node
from tunecli.graph.passes.algebra import either_order, with_scalar
from tunecli.graph.passes.editor import Editor, rewrite
from tunecli.graph.semantics.folding import permutation
from tunecli.graph.semantics.validation import broadcasts_to
from tunecli.ops.task import Shape
from tunecli.sizes import symbols_in

_NORMS = ("LayerNormalization", "RMSNormalization")


def recognise_norms(graph: Graph) -> None:
    rewrite(graph, _rewritten)


def _rewritten(editor: Editor, node: Node) -> str | None:
    if not node.is_a("Mul", "Div", "Add") or editor.dtype(node.output) not in TASK_DTYPES:
        return None
    if editor.exact:
        return None
    for value, other in either_order(node):
        if editor.shape(value) != editor.shape(node.output):
            continue
        if other in editor.graph.constants:
            if not node.is_a("Div") and (result := _absorbed(editor, node, value, other)):
                return result
        elif result := _norm(editor, value, _variance(editor, node, other) or ""):
            return result
    return None


def _variance(editor: Editor, node: Node, value: str) -> str | None:
    """What the node divides by the square root of, where `value` is its second operand."""
    if node.is_a("Mul") and (inverse := editor.producer(value, "Reciprocal", "Div", "Pow")):
        if inverse.is_a("Pow"):
            return inverse.inputs[0] if editor.scalar(inverse.inputs[1]) == -0.5 else None
        if inverse.is_a("Div") and editor.scalar(inverse.inputs[0]) != 1:
            return None
        value = inverse.inputs[-1]
    elif not node.is_a("Div"):
        return None
    root = editor.producer(value, "Sqrt")
    return root.inputs[0] if root else None


def _norm(editor: Editor, value: str, variance: str) -> str | None:
    shift = editor.producer(variance, "Add")
    if shift is None or not (found := with_scalar(editor, shift)):
        return None
    squares, axes = _mean(editor, found[0])
    square = editor.producer(squares, "Pow", "Mul")
    if square is None or square.inputs[0] != value or editor.shape(squares) != editor.shape(value):
        return None
    if (editor.scalar(square.inputs[1]) != 2) if square.is_a("Pow") else square.inputs[1] != value:
        return None
    if editor.shape(variance) != editor.shape(found[0]):
        return None

    op_type, x = "RMSNormalization", value
    centring = editor.producer(value, "Sub")
    if centring and _mean(editor, centring.inputs[1]) == (centring.inputs[0], axes):
        op_type, x = "LayerNormalization", centring.inputs[0]
    if symbols_in([editor.shape(x)[axis] for axis in axes]):
        return None
    # The operators normalise the last axes. A channels-first norm gets there through views.
    order = (*(axis for axis in range(len(editor.shape(x))) if axis not in axes), *axes)
    x = editor.transpose(x, order)
    scale = editor.constant(np.ones(editor.shape(x)[-len(axes) :]), editor.dtype(x))
    y = editor.recognise(
        op_type, (x, scale), editor.graph.types[x], axis=-len(axes), epsilon=found[1]
    )
    return editor.transpose(y, tuple(np.argsort(order).tolist()))


def _mean(editor: Editor, value: str) -> tuple[str, Shape]:
    """What a value is the mean of, with its axes kept, and along which. Empty if it is not one."""
    node = editor.producer(value, "ReduceMean")
    axes = editor.array(node.input(1)) if node else None
    if node is None or axes is None or not axes.size or not node.attributes["keepdims"]:
        return "", ()
    rank = len(editor.shape(value))
    return node.inputs[0], tuple(sorted({axis % rank for axis in axes.ravel().tolist()}))


def _absorbed(editor: Editor, node: Node, value: str, constant: str) -> str | None:
    """The norm that makes `value`, with a constant factor or term taken into it."""
    order = tuple(range(len(editor.shape(value))))
    if transpose := editor.sole_producer(value, "Transpose"):
        value, order = transpose.inputs[0], permutation(transpose, editor.graph)
    norm = editor.sole_producer(value, *_NORMS)
    if norm is None or not all(name in editor.graph.constants for name in norm.inputs[1:] if name):
        return None
    if node.is_a("Add") and norm.is_a("RMSNormalization"):
        return None
    normalised, dtype = editor.shape(value)[norm.attributes["axis"] :], editor.dtype(value)
    if symbols_in(normalised):
        return None
    array = editor.graph.constants[constant]
    array = array[(np.newaxis,) * (len(order) - array.ndim)].transpose(np.argsort(order))
    leading = len(order) - len(normalised)
    parameters = [editor.graph.constants[name] for name in norm.inputs[1:] if name]
    if max(array.shape[:leading], default=1) > 1 or not all(
        broadcasts_to(parameter.shape, normalised) for parameter in parameters
    ):
        return None
    array = array[(0,) * leading]
    with np.errstate(all="ignore"):
        if node.is_a("Mul"):
            parameters = [parameter * array for parameter in parameters]
        else:
            parameters = [parameters[0], sum(parameters[1:], array)]
    if not all(np.isfinite(parameter).all() for parameter in parameters):
        return None
    whole = (np.broadcast_to(parameter, normalised).copy() for parameter in parameters)
    inputs = (norm.inputs[0], *(editor.constant(parameter, dtype) for parameter in whole))
    return editor.transpose(editor.repeat(norm, inputs), order)
