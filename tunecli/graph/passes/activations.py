"""Recognise GELU, SiLU, hard sigmoid and hard swish that are spelt out in arithmetic."""

import math
from typing import Any, TypeAlias

from tunecli.graph.nodes import TASK_DTYPES, Graph, Node
from tunecli.graph.passes.algebra import factors, is_close, polynomial, with_scalar
from tunecli.graph.passes.editor import Editor, rewrite

_Operator: TypeAlias = tuple[str, dict[str, Any]]

_TANH_SLOPE = math.sqrt(2 / math.pi)
_GELU_ARGUMENTS = {
    "Erf": ("none", (0, math.sqrt(0.5))),
    "Tanh": ("tanh", (0, _TANH_SLOPE, 0, 0.044715 * _TANH_SLOPE)),
}


def recognise_activations(graph: Graph) -> None:
    rewrite(graph, _activation)


def _activation(editor: Editor, node: Node) -> str | None:
    kind = editor.graph.types[node.output]
    if not node.is_a("Mul", "Div") or kind.dtype not in TASK_DTYPES or editor.exact:
        return None
    coefficient, values = factors(editor, node)
    if len(values) == 1 and (clipped := _shifted_clip(editor, values[0], coefficient)):
        x, slope, offset = clipped
        if editor.graph.types[x] == kind:
            return editor.recognise("HardSigmoid", (x,), kind, alpha=slope, beta=offset)
    for x, gate in (values, values[::-1]) if len(values) == 2 else ():
        if editor.graph.types[x] == kind and (found := _gated(editor, x, gate, coefficient)):
            return editor.recognise(found[0], (x,), kind, **found[1])
    return None


def _gated(editor: Editor, x: str, gate: str, coefficient: float) -> _Operator | None:
    """The operator that is `coefficient * x * gate`."""
    node, dtype = editor.source(gate), editor.dtype(x)
    if node is None:
        return None
    if node.is_a("Sigmoid") and coefficient == 1:
        argument = polynomial(editor, node.inputs[0], x)
        if argument is not None and len(argument) == 2 and argument[0] == 0:
            return "Swish", {"alpha": float(argument[1])}
    if node.is_a("HardSigmoid") and coefficient == 1:
        hard = node.inputs[0], node.attributes["alpha"], node.attributes["beta"]
    else:
        hard = _shifted_clip(editor, gate, coefficient) or ("", 0, 0)
    if hard[0] == x and is_close(hard[1:], (1 / 6, 0.5), dtype):
        return "HardSwish", {}
    return _gelu(editor, x, node, coefficient) if node.is_a("Add") else None


def _gelu(editor: Editor, x: str, gate: Node, coefficient: float) -> _Operator | None:
    scaled, _ = with_scalar(editor, gate) or ("", 0)
    product = editor.producer(scaled, "Mul", "Div")
    curve = editor.producer(factors(editor, product)[1][0] if product else scaled, *_GELU_ARGUMENTS)
    if curve is None:
        return None
    approximation, argument = _GELU_ARGUMENTS[curve.op_type]
    outer, dtype = polynomial(editor, gate.output, curve.output), editor.dtype(x)
    if is_close(outer, (0.5 / coefficient,) * 2, dtype) and is_close(
        polynomial(editor, curve.inputs[0], x), argument, dtype
    ):
        return "Gelu", {"approximate": approximation}
    return None


def _shifted_clip(
    editor: Editor, value: str, coefficient: float
) -> tuple[str, float, float] | None:
    """The input, slope and offset of the hard sigmoid that is `coefficient * value`."""
    clip = editor.sole_producer(value, "Clip")
    shift = editor.producer(clip.inputs[0], "Add") if clip else None
    if clip is None or shift is None or not (found := with_scalar(editor, shift)):
        return None
    low, high = editor.scalar(clip.input(1)), editor.scalar(clip.input(2))
    if low != 0 or high is None or high <= 0:
        return None
    if not is_close((high * coefficient,), (1,), editor.dtype(value)):
        return None
    return found[0], 1 / high, found[1] / high
