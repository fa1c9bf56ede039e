"""One spelling for a quantised model's products, whichever operators it came with.

That is a float product of a dequantised uint8 activation and a weight of whole numbers, times the
weight's scales. It is right as it stands, and `integer_tasks.py` computes it in integers.
"""

from dataclasses import replace

import numpy as np

from tunecli.graph.nodes import Graph, Node, TensorType
from tunecli.graph.passes.algebra import either_order
from tunecli.graph.passes.editor import Editor, rewrite
from tunecli.graph.semantics.folding import fold, permutation
from tunecli.graph.semantics.protos import NEWEST_OPSET, with_defaults
from tunecli.ops.task import Array

_BYTES = ("int8", "uint8")
_WIDENED = {"int4": "int8", "uint4": "uint8"}
_OUTPUT_AXES = {"Conv": 0, "ConvTranspose": 1, "MatMul": 1}
"""Of each operator's weight."""
_MOVES = ("DepthToSpace", "MaxPool", "Reshape", "Slice", "Transpose")
"""They only pick among their input's elements, and do so alike in any positive scale."""


def respell_quantised(graph: Graph) -> None:
    if not any(kind.dtype in (*_BYTES, *_WIDENED) for kind in graph.types.values()):
        return
    dynamic = dynamic_quantisers(graph)
    rewrite(graph, lambda editor, node: _from_integer_operator(editor, node, dynamic))
    rewrite(graph, _with_whole_weights)
    rewrite(graph, _unsigned)
    rewrite(graph, _without_round_trip)
    rewrite(graph, _with_own_table)
    tables = {node.inputs[0] for node in graph.nodes if _is_lookup(graph, node)}
    rewrite(graph, lambda editor, node: None if node.output in tables else _folded(editor, node))


def dynamic_quantisers(graph: Graph) -> dict[str, Node]:
    """Each DynamicQuantizeLinear, by its integers."""
    return {node.output: node for node in graph.nodes if node.is_a("DynamicQuantizeLinear")}


def scale_and_zero(editor: Editor, node: Node) -> tuple[float, int] | None:
    """Of a QuantizeLinear or DequantizeLinear between float32 and bytes, with one of each."""
    dtypes = {editor.dtype(node.inputs[0]), editor.dtype(node.output)}
    scale = editor.scalar(node.inputs[1])
    zero = editor.scalar(node.inputs[2]) if node.input(2) else 0
    if (
        dtypes - {*_BYTES} != {"float32"}
        or len(dtypes) < 2
        or editor.dtype(node.inputs[1]) != "float32"
    ):
        return None
    if (
        scale is None
        or zero is None
        or not 1e-30 < scale < 1e30
        or node.attributes.get("precision")
    ):
        return None
    return scale, int(zero)


def _float_like(editor: Editor, value: str) -> TensorType:
    return TensorType(editor.shape(value), "float32")


def _from_integer_operator(editor: Editor, node: Node, dynamic: dict[str, Node]) -> str | None:
    if node.is_a("QLinearConv", "QLinearMatMul"):
        return _from_qlinear(editor, node)
    if not node.is_a("Mul"):
        return None
    for value, factor in either_order(node):
        cast = editor.producer(value, "Cast")
        for total, bias in _terms(editor, cast.inputs[0]) if cast else ():
            product = editor.producer(total, "ConvInteger", "MatMulInteger")
            if not product or editor.graph.types[node.output] != _float_like(editor, total):
                continue
            y = _from_scaled_integers(editor, product, factor, dynamic.get(product.inputs[0]))
            if y and bias:
                scaled = editor.elementwise("Mul", editor.cast(bias, "float32"), factor)
                return editor.elementwise("Add", y, scaled)
            return y
    return None


def _terms(editor: Editor, value: str) -> list[tuple[str, str]]:
    """Each way to read an int32 value as a sum with a bias, which may be left out."""
    add = editor.producer(value, "Add")
    return list(either_order(add)) if add else [(value, "")]


def _from_scaled_integers(
    editor: Editor, product: Node, factor: str, quantiser: Node | None
) -> str | None:
    """An integer product that is cast and multiplied by a factor, which may hold x's own scale."""
    (x, weight), x_zero = product.inputs[:2], product.input(2)
    x_scale = editor.constant(1, "float32")
    if quantiser and x_zero == quantiser.outputs[2]:
        x_scale, both = quantiser.outputs[1], editor.producer(factor, "Mul")
        if both and x_scale in both.inputs:
            factor = both.inputs[both.inputs[0] == x_scale]
        elif factor == x_scale:
            factor = editor.constant(1, "float32")
        else:
            return None
    elif x_zero and editor.scalar(x_zero) is None:
        return None
    y = _float_product(editor, product, (x, x_scale, x_zero), weight, product.input(3))
    return y and editor.elementwise("Mul", y, factor)


def _from_qlinear(editor: Editor, node: Node) -> str | None:
    x, x_scale, x_zero, weight, scale, zero, y_scale, y_zero = node.inputs[:8]
    singles = (editor.scalar(name) for name in (x_scale, x_zero, y_scale, y_zero))
    floats = {editor.dtype(name) for name in (x_scale, scale, y_scale)}
    scales, bias = editor.array(scale), editor.array(node.input(8))
    if None in singles or scales is None or floats != {"float32"} or editor.dtype(x) not in _BYTES:
        return None
    if scales.ndim > 1 or (node.input(8) and bias is None):
        return None
    if (y := _float_product(editor, node, (x, x_scale, x_zero), weight, zero)) is None:
        return None
    y = per_channel(editor, "Mul", y, editor.constant(scales, "float32"), node)
    if bias is not None:
        offsets = editor.constant(bias * scales * editor.graph.constants[x_scale], "float32")
        y = per_channel(editor, "Add", y, offsets, node)
    return editor.emit("QuantizeLinear", (y, y_scale, y_zero), editor.graph.types[node.output])


def _float_product(
    editor: Editor, node: Node, x: tuple[str, str, str], weight: str, zero: str
) -> str | None:
    if (centred := centred_weight(editor, node, weight, zero)) is None:
        return None
    op_type = "Conv" if "Conv" in node.op_type else "MatMul"
    whole = editor.constant(centred, "float32")
    left = editor.emit("DequantizeLinear", tuple(filter(None, x)), _float_like(editor, x[0]))
    output = editor.graph.new_value(node.output, _float_like(editor, node.output))
    product = replace(node, op_type=op_type, opset=NEWEST_OPSET, origins=node.op_types)
    return editor.add(with_defaults(replace(product, inputs=(left, whole), outputs=(output,))))


def centred_weight(editor: Editor, node: Node, weight: str, zero: str) -> Array | None:
    """An integer operator's weight less its zero points, if all are constants."""
    op_type = "Conv" if "Conv" in node.op_type else "MatMul"
    codes, zeros = editor.array(weight), editor.array(zero) if zero else np.zeros(1, np.int8)
    if codes is None or zeros is None or codes.dtype.name not in _BYTES or zeros.ndim > 1:
        return None
    if op_type == "MatMul" and codes.ndim != 2:
        return None
    return _centred(codes, zeros, _OUTPUT_AXES[op_type])


def _centred(codes: Array, zeros: Array, axis: int) -> Array:
    along = (-1, *(1,) * (codes.ndim - 1 - axis))
    return codes.astype(np.float32) - zeros.reshape(along).astype(np.float32)


def per_channel(editor: Editor, op_type: str, y: str, vector: str, product: Node) -> str:
    spatial = len(editor.shape(y)) - 2 if "Conv" in product.op_type else 0
    size = editor.graph.size(vector)
    return editor.elementwise(op_type, y, editor.reshape(vector, (size, *(1,) * spatial)))


def _with_whole_weights(editor: Editor, node: Node) -> str | None:
    """A product of two dequantised operands, with the weight's scales moved behind it."""
    if not node.is_a(*_OUTPUT_AXES) or editor.dtype(node.output) != "float32":
        return None
    turn = editor.producer(node.inputs[1], "Transpose")
    weight = editor.producer(turn.inputs[0] if turn else node.inputs[1], "DequantizeLinear")
    if not weight or not editor.producer(node.inputs[0], "DequantizeLinear"):
        return None
    if not all(name in editor.graph.constants for name in weight.reads):
        return None
    codes, scales, *zeros = (editor.graph.constants[name] for name in weight.reads)
    if codes.dtype.name not in _BYTES or weight.attributes.get("block_size"):
        return None
    axis = weight.attributes.get("axis", 1) % codes.ndim
    order = permutation(turn, editor.graph) if turn else tuple(range(codes.ndim))
    grouped = node.is_a("ConvTranspose") and node.attributes["group"] > 1
    if (node.is_a("MatMul") and codes.ndim != 2) or (
        scales.size > 1 and (grouped or order[_OUTPUT_AXES[node.op_type]] != axis)
    ):
        return None
    whole = _centred(codes, zeros[0] if zeros else np.zeros(1), axis).transpose(order)
    y = editor.repeat(node, (node.inputs[0], editor.constant(whole, "float32")))
    y = per_channel(editor, "Mul", y, editor.constant(scales, "float32"), node)
    return per_channel(editor, "Add", y, node.inputs[2], node) if node.input(2) else y


def _unsigned(editor: Editor, node: Node) -> str | None:
    """An int8 activation becomes the uint8 that is 128 more, which dot instructions take."""
    x = node.input(0)
    if (
        not node.is_a("DequantizeLinear")
        or editor.dtype(x) != "int8"
        or x in editor.graph.constants
    ):
        return None
    if (found := scale_and_zero(editor, node)) is None:
        return None
    kind, source = TensorType(editor.shape(x), "uint8"), editor.producer(x, "QuantizeLinear")
    if source and (written := scale_and_zero(editor, source)):
        x = editor.emit("QuantizeLinear", (source.inputs[0], *_shifted(editor, *written)), kind)
    else:
        x = shifted_bytes(editor, x, "uint8")
    return editor.emit("DequantizeLinear", (x, *_shifted(editor, *found)), _float_like(editor, x))


def shifted_bytes(editor: Editor, value: str, dtype: str) -> str:
    """Bytes of the other signedness, moved by 128 into this one's range."""
    if editor.dtype(value) == dtype:
        return value
    top_bit = editor.constant(np.uint8(128).view(dtype), dtype)
    return editor.elementwise("BitwiseXor", editor.cast(value, dtype), top_bit)


def _shifted(editor: Editor, scale: float, zero: int) -> tuple[str, str]:
    return editor.constant(scale, "float32"), editor.constant(zero + 128, "uint8")


def _without_round_trip(editor: Editor, node: Node) -> str | None:
    """Elements that are dequantised, moved and quantised alike are moved as they are."""
    if not node.is_a("QuantizeLinear") or (wanted := scale_and_zero(editor, node)) is None:
        return None
    move = editor.sole_producer(node.inputs[0], *_MOVES)
    source = editor.producer((move or node).inputs[0], "DequantizeLinear")
    if not source or scale_and_zero(editor, source) != wanted:
        return None
    if editor.dtype(source.inputs[0]) != editor.dtype(node.output):
        return None
    if move is None:
        return source.inputs[0]
    output = editor.graph.new_value(move.output, editor.graph.types[node.output])
    return editor.add(replace(move, inputs=(source.inputs[0], *move.inputs[1:]), outputs=(output,)))


def _is_lookup(graph: Graph, node: Node) -> bool:
    return node.is_a("Gather") and node.inputs[1] not in graph.constants


def _with_own_table(editor: Editor, node: Node) -> str | None:
    """A lookup dequantises only its rows, from bytes. Other readers of its table get a constant."""
    graph, table = editor.graph, editor.producer(node.input(0), "DequantizeLinear")
    if not _is_lookup(graph, node) or not table or not graph.constants.keys() >= {*table.reads}:
        return None

    def in_bytes(name: str) -> str:
        dtype = _WIDENED.get(editor.dtype(name))
        return editor.constant(graph.constants[name].astype(dtype), dtype) if dtype else name

    own = editor.repeat(table, tuple(map(in_bytes, table.reads)))
    return editor.repeat(node, (own, node.inputs[1]))


def _folded(editor: Editor, node: Node) -> str | None:
    """The weights that import left as integers, and whatever is computed from them alone."""
    graph = editor.graph
    if node.task is not None or not all(name in graph.constants for name in node.reads):
        return None
    if not node.is_a("DequantizeLinear"):
        arrays = fold(node, graph)
        return graph.new_constant(node.output, arrays[0]) if arrays else None
    codes, *given = (graph.constants[name].astype(np.float32) for name in node.reads)
    axis, block = node.attributes.get("axis", 1), node.attributes.get("block_size")

    def spread(parameter: Array) -> Array:
        if parameter.size == 1:
            return parameter.reshape(())
        if block:
            return parameter.take(np.arange(codes.shape[axis]) // block, axis)
        return parameter.reshape(-1, *(1,) * (codes.ndim - 1 - axis % codes.ndim))

    scale, *zero = map(spread, given)
    return editor.constant((codes - sum(zero)) * scale, editor.dtype(node.output))
