"""From a graph to a program. Values stay lazy until a kernel needs them in memory."""

from tunecli.graph.lowering import operators as operators
from tunecli.graph.lowering.dispatch import lower
from tunecli.graph.lowering.rules import RULES

__all__ = ["DIRECT_OPERATORS", "lower", "static_inputs"]

DIRECT_OPERATORS = frozenset(RULES)
"""The operators that are lowered as they are, and not through ONNX's function bodies."""


def static_inputs(op_type: str) -> tuple[int, ...]:
    """The positions of the inputs that must be constants for an operator to be generated."""
    return RULES[op_type].static if op_type in RULES else ()
