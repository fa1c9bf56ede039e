"""Old opsets' operators restated in the newest, so that later stages see one meaning."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tunecli.errors import UnsupportedError
from tunecli.graph.loading.emitter import Emitter, reshape
from tunecli.graph.nodes import Node
from tunecli.graph.semantics.protos import NEWEST_OPSET, describe, with_defaults
from tunecli.graph.semantics.tensors import element_type

_EVERY_OPSET = NEWEST_OPSET + 1
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
_BROADCASTING = ("Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor")

# The opset in which attributes became inputs, and those attributes in the inputs' order.
_BECAME_INPUTS: dict[str, tuple[int, tuple[str, ...]]] = {
    **{f"Reduce{name}": (18, ("axes",)) for name in _REDUCTIONS},
    "Clip": (11, ("min", "max")),
    "Dropout": (12, ("ratio",)),
    "Pad": (11, ("pads", "value")),
    "ReduceSum": (13, ("axes",)),
    "Reshape": (5, ("shape",)),
    "Slice": (10, ("starts", "ends", "axes")),
    "Split": (13, ("split",)),
    "Squeeze": (13, ("axes",)),
    "TopK": (10, ("k",)),
    "Unsqueeze": (13, ("axes",)),
}
# Hints for runtimes of the time, which never changed what an inference computes.
_OBSOLETE = ("consumed_inputs", "is_test", "output_sequence", "broadcast")


def upgrade(node: Node, emitter: Emitter) -> Node:
    """A node of the newest opset that computes the outputs of this standard one."""
    since, rule = _RULES.get(node.op_type, (0, None))
    if rule and node.opset < since:
        node = rule(node, emitter)
    if node.opset < _BECAME_INPUTS.get(node.op_type, (0, ()))[0]:
        node = _attributes_to_inputs(node, emitter)
    if node.is_a("Split") and not node.input(1):
        node = replace(node, attributes={"num_outputs": len(node.outputs), **node.attributes})
    if not node.attributes.keys().isdisjoint(_OBSOLETE):
        node = _without(node, *_OBSOLETE)
    return with_defaults(replace(node, opset=NEWEST_OPSET))


def _without(node: Node, *names: str) -> Node:
    kept = {name: value for name, value in node.attributes.items() if name not in names}
    return replace(node, attributes=kept)


def _with(node: Node, **attributes: Any) -> Node:
    return replace(node, attributes={**node.attributes, **attributes})


def _too_old(node: Node, _: Emitter) -> Node:
    raise UnsupportedError(
        f"{describe(node)} is not supported as opset {node.opset} has it. "
        "Export the model for inference, at opset 9 or newer."
    )


def _attributes_to_inputs(node: Node, emitter: Emitter) -> Node:
    names = _BECAME_INPUTS[node.op_type][1]
    if len(node.inputs) > 1:
        return _too_old(node, emitter)
    dtype = emitter.graph.types[node.inputs[0]].dtype
    inputs = list(node.inputs)
    for name in names:
        value = node.attributes.get(name)
        if value is None:
            inputs.append("")
        elif isinstance(value, float):
            inputs.append(emitter.constant(value, dtype))
        else:
            inputs.append(emitter.constant(np.atleast_1d(value)))
    return replace(_without(node, *names), inputs=tuple(inputs))


def _softmax(node: Node, emitter: Emitter) -> Node:
    """Until opset 13, all the axes from `axis` on were normalised together."""
    (x,), axis = node.inputs, node.attributes["axis"]
    shape = emitter.graph.types[x].shape
    if shape is not None and all(size == 1 for size in shape[axis:][1:]):
        return node
    rows = emitter.emit(node, node.op_type, emitter.emit(node, "Flatten", x, axis=axis), axis=1)
    return _reshaped_like_input(node, emitter, rows)


def _reshaped_like_input(node: Node, emitter: Emitter, value: str) -> Node:
    inputs = (value, emitter.emit(node, "Shape", node.inputs[0]))
    return replace(
        node,
        op_type="Reshape",
        inputs=inputs,
        outputs=node.outputs[:1],
        attributes={"allowzero": 1},
        origins=node.op_types,
    )


def _resize(node: Node, emitter: Emitter) -> Node:
    if node.opset < 7:
        return _too_old(node, emitter)
    graph, x = emitter.graph, node.inputs[0]
    scales = node.input(1) or emitter.constant(node.attributes["scales"], "float32")
    mode = node.attributes["mode"].replace("bilinear", "linear")
    settings = {
        "mode": mode,
        "coordinate_transformation_mode": "asymmetric",
        "nearest_mode": "floor",
    }
    # The nearest pixel was found by rounding down when growing, and up when shrinking.
    factors = graph.constants.get(scales)
    if mode == "nearest" and (factors is None or (factors < 1).any()):
        one = emitter.constant(1, "float32")
        if factors is None or (factors > 1).any():
            grown = emitter.emit(node, "Max", scales, one)
            x = emitter.emit(node, "Resize", x, "", grown, **settings)
        scales, settings["nearest_mode"] = emitter.emit(node, "Min", scales, one), "ceil"
    return replace(node, op_type="Resize", inputs=(x, "", scales), attributes=settings)


def _empty_resize_inputs(node: Node, emitter: Emitter) -> Node:
    """An empty tensor stood for an input that was left out."""
    shapes = [emitter.graph.types[name].shape if name else None for name in node.inputs[1:]]
    rest = (
        "" if shape == (0,) else name for name, shape in zip(node.inputs[1:], shapes, strict=True)
    )
    return replace(node, inputs=(node.inputs[0], *rest))


def _any_resize(node: Node, emitter: Emitter) -> Node:
    return _resize(node, emitter) if node.opset < 11 else _empty_resize_inputs(node, emitter)


def _align_second(node: Node, emitter: Emitter, axis: int) -> Node:
    """Give the second input trailing axes, so that it lines up from `axis` of the first."""
    first, second = (emitter.graph.types[name].shape for name in node.inputs)
    if first is None or second is None:
        return _too_old(node, emitter)
    trailing = len(first[axis:]) - len(second)
    shape = emitter.constant((*second, *(1,) * trailing))
    return replace(
        node, inputs=(node.inputs[0], emitter.emit(node, "Reshape", node.inputs[1], shape))
    )


def _broadcast(node: Node, emitter: Emitter) -> Node:
    if node.attributes["broadcast"] and "axis" in node.attributes:
        node = _align_second(node, emitter, node.attributes["axis"])
    return _without(node, "axis")


def _prelu(node: Node, emitter: Emitter) -> Node:
    per_channel = len(emitter.graph.types[node.inputs[1]].shape or ()) == 1
    return _align_second(node, emitter, 1) if per_channel else node


def _batch_norm(node: Node, emitter: Emitter) -> Node:
    shape = emitter.graph.types[node.inputs[0]].shape
    if any(node.outputs[1:]) or not (node.attributes.get("spatial", 1) or shape):
        return _too_old(node, emitter)
    if node.attributes.get("spatial", 1) or shape is None:
        return replace(_without(node, "spatial"), outputs=node.outputs[:1])
    # Every position had statistics of its own, as if it were a channel.
    rows = emitter.emit(node, "Flatten", node.inputs[0])
    flat = (reshape(emitter, node, name, -1) for name in node.inputs[1:])
    y = emitter.emit(node, node.op_type, rows, *flat, epsilon=node.attributes["epsilon"])
    return _reshaped_like_input(node, emitter, y)


def _group_norm(node: Node, emitter: Emitter) -> Node:
    """The scale and bias were given for each group, and are now given for each channel."""
    shape, groups = emitter.graph.types[node.inputs[0]].shape, node.attributes["num_groups"]
    if shape is None or len(shape) < 2 or groups < 1 or not isinstance(shape[1], int):
        return _too_old(node, emitter)
    group_of = emitter.constant(np.arange(shape[1]) * groups // max(shape[1], 1))
    spread = (emitter.emit(node, "Gather", name, group_of) for name in node.inputs[1:])
    return replace(node, inputs=(node.inputs[0], *spread))


def _dft(node: Node, emitter: Emitter) -> Node:
    inputs = (node.inputs[0], node.input(1), emitter.constant(node.attributes["axis"]))
    return replace(_without(node, "axis"), inputs=inputs)


def _hamming_window(node: Node, _: Emitter) -> Node:
    """The coefficients became attributes, with other defaults."""
    return _with(node, alpha=25 / 46, beta=21 / 46) if NEWEST_OPSET >= 29 else node


def _pad(node: Node, emitter: Emitter) -> Node:
    """Axes may be int32, which ONNX's own inference cannot read."""
    if node.opset < 2:
        return _too_old(node, emitter)
    axes = emitter.graph.constants.get(node.input(3))
    return (
        node if axes is None else replace(node, inputs=(*node.inputs[:3], emitter.constant(axes)))
    )


def _range(node: Node, emitter: Emitter) -> Node:
    """Exporters, and ONNX's own function bodies, give it one-element vectors for scalars."""
    types = emitter.graph.types
    inputs = (
        emitter.emit(node, "Squeeze", name) if types[name].shape == (1,) else name
        for name in node.inputs
    )
    return replace(node, inputs=tuple(inputs))


def _bernoulli(node: Node, emitter: Emitter) -> Node:
    """ONNX's function body, and with it ONNX Runtime, gives 1 with the opposite probability."""
    (x,), seed = node.inputs, _without(node, "dtype").attributes
    drawn = emitter.emit(node, "Less", emitter.emit(node, "RandomUniformLike", x, **seed), x)
    to = node.attributes.get("dtype") or element_type(emitter.graph.types[x].dtype)
    return replace(
        node, op_type="Cast", inputs=(drawn,), attributes={"to": to}, origins=node.op_types
    )


def _slice(node: Node, emitter: Emitter) -> Node:
    """ONNX Runtime takes the largest integer for "to the end" when walking backwards too."""
    ends, steps = (emitter.graph.constants.get(node.input(at)) for at in (2, 4))
    if ends is None or steps is None or ends.shape != steps.shape:
        return node
    endless = np.isin(ends, (np.iinfo(np.int32).max, np.iinfo(np.int64).max)) & (steps < 0)
    mended = emitter.constant(np.where(endless, -ends, ends), ends.dtype.name)
    return replace(node, inputs=(*node.inputs[:2], mended, *node.inputs[3:]))


def _stft(node: Node, emitter: Emitter) -> Node:
    """PyTorch leaves out the last axis of a real signal, and ONNX Runtime takes that."""
    shape = emitter.graph.types[node.inputs[0]].shape
    if shape is None or len(shape) != 2:
        return node
    return replace(
        node, inputs=(reshape(emitter, node, node.inputs[0], *shape, 1), *node.inputs[1:])
    )


def _grid_sample(node: Node, _: Emitter) -> Node:
    return _with(node, mode=node.attributes["mode"].removeprefix("bi"))


# For each operator: the first opset that needs no rule, and the rule.
_RULES: dict[str, tuple[int, Callable[[Node, Emitter], Node]]] = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), (13, _softmax)),
    **dict.fromkeys(_BROADCASTING, (7, _broadcast)),
    "BatchNormalization": (14, _batch_norm),
    "Bernoulli": (_EVERY_OPSET, _bernoulli),
    "Cast": (6, _too_old),
    "Concat": (4, lambda node, _: replace(node, attributes={"axis": 1, **node.attributes})),
    "DFT": (20, _dft),
    "GridSample": (20, _grid_sample),
    "GroupNormalization": (21, _group_norm),
    "HammingWindow": (29, _hamming_window),
    "Pad": (_EVERY_OPSET, _pad),
    "Range": (_EVERY_OPSET, _range),
    "PRelu": (7, _prelu),
    "Resize": (_EVERY_OPSET, _any_resize),
    "RoiAlign": (
        16,
        lambda node, _: _with(node, coordinate_transformation_mode="output_half_pixel"),
    ),
    "Scatter": (_EVERY_OPSET, lambda node, _: replace(node, op_type="ScatterElements")),
    "Slice": (_EVERY_OPSET, _slice),
    "STFT": (_EVERY_OPSET, _stft),
    "Tile": (6, _too_old),
    "Upsample": (_EVERY_OPSET, _resize),
}
