"""What a generic kernel is called, and whether it is worth tuning."""

from collections.abc import Sequence

from tunecli.graph.nodes import Node
from tunecli.ops.generic import Generic
from tunecli.ops.nest import Apply, Constant, Nest
from tunecli.sizes import typical

VIEWS = frozenset(("Reshape", "Transpose", "Slice", "Split", "Expand"))
# fmt: off
_TUNED = frozenset((
    "Softmax", "LogSoftmax", "LayerNormalization", "RMSNormalization", "GroupNormalization",
    "InstanceNormalization", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool",
))
# These keep any finite sample finite and well conditioned, so a candidate can be checked.
_TAME = VIEWS | _TUNED | {"Add", "Sub", "Mul", "Relu", "Sigmoid", "Tanh", "Swish", "Gelu"}
# fmt: on
_HEAVY_BYTES = 1 << 20
_LARGEST_CONSTANT = 100


def describe(nodes: Sequence[Node]) -> tuple[Node, tuple[str, ...]]:
    """The main one of a kernel's nodes, and all of the operators that it computes."""
    main = max(nodes, key=lambda node: (node.op_type in _TUNED, node.op_type not in VIEWS))
    return main, tuple(dict.fromkeys(op_type for node in nodes for op_type in node.op_types))


def is_heavy(task: Generic, nodes: Sequence[Node]) -> bool:
    op_types = {node.op_type for node in nodes}
    return (
        bool(op_types & _TUNED)
        and op_types <= _TAME
        and typical(task.nbytes) >= _HEAVY_BYTES
        and all(operand.dtype == "float32" for operand in task.inputs + task.outputs)
        and not any(map(_has_large_constant, task.nests))
    )


def _has_large_constant(nest: Nest) -> bool:
    """Whether it adds or multiplies by so much that float32 and the reference would part ways."""
    arithmetic = (
        node
        for node in nest.nodes
        if isinstance(node, Apply) and node.function in ("add", "sub", "mul")
    )
    operands = (nest.nodes[at] for node in arithmetic for at in node.operands)
    return any(
        isinstance(one, Constant) and abs(one.number) > _LARGEST_CONSTANT for one in operands
    )
