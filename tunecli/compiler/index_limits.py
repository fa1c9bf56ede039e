"""Finds the inputs that hold indices, so that made-up ones can be in range."""

from collections.abc import Iterator

from tunecli.graph.program import Program
from tunecli.ops.generic import Generic
from tunecli.ops.nest import OUTPUT, Checked, Constant, Load, Nest


def index_limits(program: Program) -> dict[str, int]:
    """For each input whose values index an axis, the length of the shortest such axis."""
    limits: dict[str, int] = {}
    for step in program.kernels():
        if isinstance(step.task, Generic):
            for nest in step.task.nests:
                for operand, limit in _checked_operands(nest):
                    name = step.inputs[operand].buffer
                    if name in program.inputs:
                        limits[name] = min(limit, limits.get(name, limit))
    return limits


def _checked_operands(nest: Nest) -> Iterator[tuple[int, int]]:
    for node in nest.nodes:
        if isinstance(node, Checked) and isinstance(node.limit, int) and node.limit > 0:
            sources = [nest.nodes[at] for at in nest.reachable(node.index)]
            loads = [source for source in sources if isinstance(source, Load)]
            numbers = {source.number for source in sources if isinstance(source, Constant)}
            # Wrapping a negative index takes these two. Other arithmetic would move the range.
            if len(loads) == 1 and loads[0].operand != OUTPUT and numbers <= {0, node.limit}:
                yield loads[0].operand, int(node.limit)
