"""Reading arithmetic whichever way an exporter ordered and bracketed it."""

from collections.abc import Iterator

import numpy as np
from numpy.polynomial import polynomial as poly

from tunecli.graph.nodes import Node
from tunecli.graph.passes.editor import Editor
from tunecli.ops.task import Array

# No pattern is deeper, and a search must end quickly on a long chain of arithmetic.
_MOST_DEPTH = 8


def either_order(node: Node) -> Iterator[tuple[str, str]]:
    """A binary node's inputs as they are, and swapped if it commutes."""
    first, second = node.inputs
    yield first, second
    if node.is_a("Add", "Mul"):
        yield second, first


def is_subnormal(constant: Array | float, dtype: str = "float32") -> bool:
    """A task reads such a constant as zero, though a model may add it to keep a log finite."""
    return bool(0 < np.abs(constant).max() < np.finfo(dtype).tiny)


def with_scalar(editor: Editor, node: Node) -> tuple[str, float] | None:
    """A binary node's variable operand, and the one number that is its second."""
    for variable, other in either_order(node):
        if (number := editor.scalar(other)) is not None:
            return variable, number
    return None


def scaling(editor: Editor, node: Node | None) -> tuple[str, float] | None:
    """The value that a node multiplies or divides by a number, and the factor that makes."""
    if node is None or not node.is_a("Mul", "Div") or not (found := with_scalar(editor, node)):
        return None
    variable, number = found
    if number == 0 or not np.isfinite(number):
        return None
    return variable, number if node.is_a("Mul") else 1 / number


def factors(editor: Editor, node: Node, depth: int = 3) -> tuple[float, list[str]]:
    """A Mul or Div node as a number times values, through products that nothing else uses."""
    if scaled := scaling(editor, node):
        operands, coefficient = [scaled[0]], scaled[1]
    elif node.is_a("Mul"):
        operands, coefficient = list(node.inputs), 1.0
    else:
        return 1.0, [node.output]
    values = []
    for operand in operands:
        inner = editor.sole_producer(operand, "Mul", "Div") if depth else None
        number, parts = factors(editor, inner, depth - 1) if inner else (1.0, [operand])
        coefficient *= number
        values += parts
    return coefficient, values


def polynomial(editor: Editor, value: str, x: str, depth: int = _MOST_DEPTH) -> Array | None:
    """A value's coefficients, lowest first, as a polynomial in `x` of degree three at most."""
    if value == x:
        return np.array([0.0, 1.0])
    if (number := editor.scalar(value)) is not None:
        return np.array([number]) if np.isfinite(number) else None
    node = editor.producer(value, "Add", "Sub", "Mul", "Div", "Pow")
    if node is None or not depth:
        return None
    if (a := polynomial(editor, node.inputs[0], x, depth - 1)) is None:
        return None
    if (b := polynomial(editor, node.inputs[1], x, depth - 1)) is None:
        return None
    if node.is_a("Div"):
        return a / b if len(b) == 1 and b[0] else None
    if node.is_a("Pow"):
        result = poly.polypow(a, int(b[0])) if len(b) == 1 and b[0] in (2, 3) else None
    else:
        result = {"Add": poly.polyadd, "Sub": poly.polysub, "Mul": poly.polymul}[node.op_type](a, b)
    return result if result is not None and len(result) <= 4 else None


def is_close(
    found: Array | tuple[float, ...] | None, wanted: tuple[float, ...], dtype: str
) -> bool:
    """Whether numbers are the wanted ones, but for rounding."""
    tolerance = max(2e-6, 2 * float(np.finfo(dtype).eps))
    return (
        found is not None and len(found) == len(wanted) and np.allclose(found, wanted, tolerance, 0)
    )
