"""Keys under which equal constants, and nodes that compute the same thing, meet."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from tunecli.graph.nodes import Node
from tunecli.graph.semantics.folding import is_repeatable
from tunecli.ops.task import Array

# Shapes, axes and scalars are worth comparing. Weights are not.
_MOST_COMPARED = 64


def constant_signature(array: Array) -> Hashable | None:
    if array.size > _MOST_COMPARED or array.dtype.kind == "O":
        return None
    return array.dtype.name, array.shape, array.tobytes()


def node_signature(node: Node) -> Hashable | None:
    operation = operation_signature(node)
    return operation and (operation, node.inputs)


def operation_signature(node: Node) -> Hashable | None:
    """Of all but its inputs."""
    if not is_repeatable(node):
        return None
    attributes = tuple((name, _hashable(value)) for name, value in sorted(node.attributes.items()))
    wanted = tuple(map(bool, node.outputs))
    return node.domain, node.op_type, wanted, attributes, node.task


def _hashable(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return constant_signature(value) or object()
    return repr(value)
