"""Computing, at import, the nodes that read only constants.

A node must not give another answer because its input is a constant. So it is computed from the
loop nests that would run it, where NumPy is quick at those, and otherwise by the fallback.
"""

import logging
import math

import numpy as np

from tunecli.errors import TunecliError
from tunecli.graph.loading.control.bodies import ANY_CPU
from tunecli.graph.lowering import lower
from tunecli.graph.nodes import Graph, Node
from tunecli.graph.program import KernelStep, Program, Slot
from tunecli.graph.semantics.evaluate import evaluate
from tunecli.graph.semantics.folding import fold, is_affordable, is_foldable
from tunecli.ops.generic import Generic
from tunecli.ops.task import Array, Operand
from tunecli.sizes import typical

_log = logging.getLogger(__name__)

# NumPy takes the ordered steps of a scan or a scatter one at a time.
_MOST_ORDERED_STEPS = 1 << 12


def fold_constants(node: Node, graph: Graph) -> list[Array] | None:
    """The node's named outputs, or None if it is better left to run with the model."""
    if not is_foldable(node, graph) or _is_integer_weight(node, graph):
        return None
    if (arrays := fold(node, graph)) is not None:
        return arrays
    outputs = [name for name in node.outputs if name]
    shapes = [graph.types[name].shape or () for name in outputs]
    if not is_affordable(node, graph, sum(math.prod(typical(shape)) for shape in shapes)):
        return None
    if graph.is_static(node) and not node.binds and all(typical(one) == one for one in shapes):
        alone = Graph(
            [node],
            outputs={name: name for name in outputs},
            types={name: graph.types[name] for name in (*node.reads, *outputs)},
            constants={name: graph.constants[name] for name in node.reads},
        )
        program = lower(alone, ANY_CPU)
        if all(_is_quick(step, node, graph) for step in program.steps):
            return _interpreted(program)
    return _by_fallback(node, graph)


def _is_integer_weight(node: Node, graph: Graph) -> bool:
    """The passes make integer kernels of these, and fold those that they do not use."""
    if not node.is_a("DequantizeLinear"):
        return False
    codes = graph.constants[node.inputs[0]]
    return codes.ndim >= 2 and codes.dtype.name in ("int8", "uint8", "int4", "uint4")


def _is_quick(step: object, node: Node, graph: Graph) -> bool:
    if not isinstance(step, KernelStep) or not isinstance(step.task, Generic):
        return False
    return all(
        is_affordable(node, graph, math.prod(nest.extents))
        and math.prod(nest.extents[axis] for axis in nest.ordered) <= _MOST_ORDERED_STEPS
        for nest in step.task.nests
    )


def _interpreted(program: Program) -> list[Array] | None:
    """None if an index is out of range, which is then the run's to report."""
    memory = {name: np.ravel(array) for name, array in program.constants.items()}
    for name, buffer in program.buffers.items():
        if name not in memory:
            memory[name] = np.zeros(math.prod(buffer.shape or ()), buffer.dtype)

    def part(operand: Operand, slot: Slot) -> Array:
        return memory[slot.buffer][slot.offset :][: operand.size].view(operand.dtype)

    for step in program.kernels():
        inputs = {
            operand.name: part(operand, slot).reshape(operand.shape)
            for operand, slot in zip(step.task.inputs, step.inputs, strict=True)
        }
        results = step.task.reference(inputs)
        if np.any(results.get("fault", False)):
            return None
        for operand, slot in zip(step.task.outputs, step.outputs, strict=True):
            with np.errstate(all="ignore"):
                part(operand, slot)[:] = results[operand.name].ravel()
    buffers = (program.buffers[name] for name in program.outputs.values())
    return [memory[buffer.name].reshape(buffer.shape or ()) for buffer in buffers]


def _by_fallback(node: Node, graph: Graph) -> list[Array] | None:
    try:
        return evaluate(node, graph)
    except TunecliError as error:
        _log.debug("%s was not folded: %s", node.name, error)
        return None
