"""Gemm, and an Einsum that is a matrix product, as MatMul, which the later passes look for."""

import math
from collections.abc import Sequence

from tunecli.graph.nodes import TASK_DTYPES, Graph, Node, TensorType
from tunecli.graph.passes.editor import Editor, rewrite
from tunecli.graph.semantics.einsum import einsum_labels

_FLOATS = (*TASK_DTYPES, "float64")


def unify_products(graph: Graph) -> None:
    rewrite(graph, _as_matmul)


def _as_matmul(editor: Editor, node: Node) -> str | None:
    if not node.is_a("Gemm", "Einsum") or editor.dtype(node.output) not in _FLOATS:
        return None
    return _gemm(editor, node) if node.is_a("Gemm") else _einsum(editor, node)


def _gemm(editor: Editor, node: Node) -> str:
    attributes, result = node.attributes, editor.graph.types[node.output]
    alpha, beta = attributes["alpha"], attributes["beta"] if node.input(2) else 0
    # Neither a factor nor the term that it scales need fit in float16 when the result does, and an
    # exact result is rounded only once.
    plain = alpha == 1 and beta in (0, 1) and not (beta and editor.exact)
    dtype = result.dtype if plain or result.dtype == "float64" else "float32"

    def scaled(value: str, factor: float) -> str:
        if factor == 1:
            return value
        return editor.elementwise("Mul", value, editor.constant(factor, dtype))

    a, b = (editor.cast(value, dtype) for value in node.inputs[:2])
    a = editor.swap_last_axes(a) if attributes["transA"] and len(editor.shape(a)) > 1 else a
    b = editor.swap_last_axes(b) if attributes["transB"] else b
    y = scaled(editor.emit("MatMul", (a, b), TensorType(result.shape, dtype)), alpha)
    if beta:
        y = editor.elementwise("Add", y, scaled(editor.cast(node.inputs[2], dtype), beta))
    return editor.cast(y, result.dtype)


def _einsum(editor: Editor, node: Node) -> str | None:
    if len(node.inputs) != 2:
        return None
    operands = list(node.inputs)
    ranks = [len(editor.shape(value)) for value in (*operands, node.output)]
    *terms, result = einsum_labels(node.attributes["equation"], ranks)
    if operands[0] in editor.graph.constants:
        operands.reverse()
        terms.reverse()
    left, right = terms
    sizes = [
        dict(zip(term, editor.shape(value), strict=True))
        for term, value in zip(terms, operands, strict=True)
    ]
    shared = [label for label in left if label in right]
    summed = [label for label in shared if label not in result]
    batch = [label for label in result if label in shared]
    rows = [label for label in result if label not in right]
    columns = [label for label in result if label not in left]
    # A diagonal, a sum over one operand's own axis or a broadcast is no plain product.
    if (
        not summed
        or sorted(left) != sorted(batch + rows + summed)
        or sorted(right) != sorted(batch + summed + columns)
        or len(set(left)) + len(set(right)) < len(left) + len(right)
        or any(sizes[0][label] != sizes[1][label] for label in shared)
    ):
        return None
    size = sizes[0] | sizes[1]

    def shape(*groups: Sequence[str]) -> tuple[int, ...]:
        merged = (math.prod(size[label] for label in group) for group in groups)
        return (*(size[label] for label in batch), *merged)

    def matrix(value: str, term: list[str], first: list[str], second: list[str]) -> str:
        order = tuple(term.index(label) for label in batch + first + second)
        return editor.reshape(editor.transpose(value, order), shape(first, second))

    inputs = matrix(operands[0], left, rows, summed), matrix(operands[1], right, summed, columns)
    y = editor.emit("MatMul", inputs, TensorType(shape(rows, columns), editor.dtype(node.output)))
    y = editor.reshape(y, shape(*([label] for label in rows + columns)))
    return editor.transpose(y, tuple((batch + rows + columns).index(label) for label in result))
