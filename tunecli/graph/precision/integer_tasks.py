"""A quantised model's products as integer tasks, with the conversions around them fused in."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tunecli.graph.nodes import Graph, Node
from tunecli.graph.passes.algebra import either_order
from tunecli.graph.passes.editor import Editor, rewrite
from tunecli.graph.passes.epilogue_site import operands_by_name
from tunecli.graph.precision.spelling import dynamic_quantisers, scale_and_zero
from tunecli.ops.conv import Conv
from tunecli.ops.epilogue import Activation
from tunecli.ops.matmul import Matmul
from tunecli.ops.narrow import SHORT_WEIGHT, Formats, NarrowConv, NarrowMatmul, narrowed
from tunecli.ops.task import Array
from tunecli.schedules.registry import has_template
from tunecli.targets.products import wants_short_weights
from tunecli.targets.target import Target

Integer = NarrowConv | NarrowMatmul


def make_integer_tasks(graph: Graph, target: Target) -> None:
    """Wherever a dequantised activation meets a weight of whole numbers."""
    dynamic = dynamic_quantisers(graph)
    rewrite(graph, lambda editor, node: _as_integer_task(editor, node, dynamic, target))


def fuse_quantisation(graph: Graph) -> None:
    """Integer tasks write uint8, and read their residuals in it."""
    rewrite(graph, _with_integer_residual)
    rewrite(graph, _with_integer_output)


def _as_integer_task(
    editor: Editor, node: Node, dynamic: Mapping[str, Node], target: Target
) -> str | None:
    task, source = node.task, editor.producer(node.input(0), "DequantizeLinear")
    if not isinstance(task, Conv | Matmul) or task.precision != "float32" or not source:
        return None
    x, weight = source.inputs[0], editor.graph.constants[node.inputs[1]]
    if (quantiser := dynamic.get(x)) and quantiser.outputs == source.inputs:
        x, formats, (scale, zero) = quantiser.inputs[0], Formats("int8", "tensor"), (1.0, 0)
    elif editor.dtype(x) == "uint8" and (found := scale_and_zero(editor, source)):
        formats, (scale, zero) = Formats("int8", x="uint8"), found
    else:
        return None
    fitting = integer_formats(task, weight, formats, target)
    if fitting is None or not has_template(integer := narrowed(task, fitting), target):
        return None
    integers = weight.astype(fitting.weight)
    arrays = {"weight": integers, "weight_sums": integer.weight_sums(integers)}
    return _rebuilt(
        editor, node, integer, {"x": x}, arrays | {"scale": scale, "x_zero": zero}, source
    )


def integer_formats(
    task: Conv | Matmul, weight: Array, formats: Formats, target: Target
) -> Formats | None:
    """These int8 formats as a weight needs them. None unless it is whole, and no sum overflows."""
    low, high = float(weight.min()), float(weight.max())
    depth = task.depth if isinstance(task, Conv) else task.k
    if not 255 * max(-low, high) * depth < 2**31 or not np.array_equal(np.rint(weight), weight):
        return None
    if low < -(2**15) or high >= 2**15:
        return None
    if low < -128 or high > 127:
        # Unsigned weights, less a zero point that is off centre.
        return replace(formats, precision="int16")
    if max(-low, high) <= SHORT_WEIGHT and wants_short_weights(target):
        return replace(formats, short_weights=True)
    return formats


def _rebuilt(
    editor: Editor,
    node: Node,
    task: Integer,
    values: Mapping[str, str],
    constants: Mapping[str, Array | float],
    *absorbed: Node,
) -> str:
    """A fused node with another task, and with these operands in place of or beside its own."""
    given = operands_by_name(node) | dict(values)
    for operand in task.inputs:
        if operand.name in constants:
            array = np.broadcast_to(
                np.asarray(constants[operand.name], operand.dtype), operand.shape
            )
            given[operand.name] = editor.constant(array, operand.dtype)
    inputs = tuple(given[operand.name] for operand in task.inputs)
    origins = tuple(op_type for one in (node, *absorbed) for op_type in one.op_types)
    return editor.emit_task(task, inputs, editor.shape(node.output), node.name, origins)


def _dequantised(editor: Editor, value: str) -> tuple[str, float, int] | None:
    """The uint8 tensor behind a value, with its scale and zero point."""
    node = editor.producer(value, "DequantizeLinear")
    found = node and editor.dtype(node.inputs[0]) == "uint8" and scale_and_zero(editor, node)
    return (node.inputs[0], *found) if node and found else None


def _sole_task(editor: Editor, value: str) -> tuple[Node, Integer] | None:
    node = editor.source(value)
    if node and isinstance(node.task, Integer) and editor.uses(value) == 1:
        return node, node.task
    return None


def _with_integer_residual(editor: Editor, node: Node) -> str | None:
    task = node.task
    if not isinstance(task, Integer) or task.epilogue.residual == "none":
        return None
    if (found := _dequantised(editor, operands_by_name(node)["residual"])) is None:
        return None
    task = replace(task, formats=replace(task.formats, residual="uint8"))
    constants = {"residual_scale": found[1], "residual_zero": found[2]}
    return _rebuilt(editor, node, task, {"residual": found[0]}, constants)


def _with_integer_output(editor: Editor, node: Node) -> str | None:
    if not node.is_a("QuantizeLinear") or editor.dtype(node.output) != "uint8":
        return None
    if (written := scale_and_zero(editor, node)) is None:
        return None
    constants = {"y_gain": 1 / written[0], "y_zero": written[1]}
    if found := _sole_task(editor, node.inputs[0]):
        producer, task = found
        task = replace(task, formats=replace(task.formats, y="uint8"))
        return _rebuilt(editor, producer, task, {}, constants, node)
    relu = editor.sole_producer(node.inputs[0], "Relu")
    add = editor.sole_producer((relu or node).inputs[0], "Add")
    for own, other in either_order(add) if add else ():
        total, residual = _dequantised(editor, own), _dequantised(editor, other)
        found = _sole_task(editor, total[0]) if total and editor.uses(own) == 1 else None
        alike = editor.shape(own) == editor.shape(other)
        if (
            add
            and total
            and residual
            and found
            and alike
            and _can_round_sum(editor, *found, *total[1:])
        ):
            producer, task = found
            activation: Activation = "relu" if relu else "none"
            epilogue = replace(task.epilogue, residual="before", activation=activation)
            formats = replace(task.formats, residual="uint8", rounded_sum=True)
            constants |= {"sum_gain": 1 / total[1], "sum_zero": total[2]}
            constants |= {"residual_scale": residual[1], "residual_zero": residual[2]}
            task = replace(task, epilogue=epilogue, formats=formats)
            absorbed = add, *filter(None, [relu])
            return _rebuilt(editor, producer, task, {"residual": residual[0]}, constants, *absorbed)
    return None


def _can_round_sum(editor: Editor, node: Node, task: Integer, scale: float, zero: int) -> bool:
    """Whether a task only rounds its biased sum, and to the scale that it is then read in."""
    if (task.epilogue.residual, task.epilogue.activation) != ("none", "none"):
        return False
    gain, own_zero = (editor.scalar(operands_by_name(node)[name]) for name in ("y_gain", "y_zero"))
    return own_zero == zero and gain == np.float32(1 / scale)
