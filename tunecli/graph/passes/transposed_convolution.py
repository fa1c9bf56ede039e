"""A ConvTranspose as an ordinary Conv, so that it is tuned like one.

With stride `s`, the outputs fall into `s` phases, each of which sees every `s`-th tap of the
kernel. One convolution computes all the phases as channels, and views then interleave them.
"""

from dataclasses import dataclass

import numpy as np

from tunecli.graph.nodes import TASK_DTYPES, Graph, Node, TensorType
from tunecli.graph.passes.editor import Editor, rewrite
from tunecli.graph.semantics.windows import leading_pad
from tunecli.ops.conv import Axis
from tunecli.ops.task import Array
from tunecli.sizes import maximum, minimum


@dataclass(frozen=True)
class _Phases:
    """One spatial axis of the convolution that stands for a transposed one."""

    window: Axis
    count: int
    spacing: int
    """Between the original taps, once they are spread over the phases."""
    crop: int
    """The interleaved outputs that come before the first wanted one."""


def rewrite_transposed_convolutions(graph: Graph) -> None:
    rewrite(graph, _as_convolution)


def _as_convolution(editor: Editor, node: Node) -> str | None:
    if not node.is_a("ConvTranspose") or editor.dtype(node.output) not in TASK_DTYPES:
        return None
    x, weight = node.inputs[0], editor.array(node.inputs[1])
    if weight is None:
        return None
    dtype, groups, result = editor.dtype(x), node.attributes["group"], editor.shape(node.output)
    axes = [_phases(editor, node, at) for at in range(len(result) - 2)]
    rank, windows = len(axes), [axis.window for axis in axes]
    weight = _phase_weight(weight, groups, axes)
    y = editor.emit(
        "Conv",
        (x, editor.constant(weight, dtype)),
        TensorType((result[0], len(weight), *(window.output for window in windows)), dtype),
        group=groups,
        dilations=tuple(window.dilation for window in windows),
        pads=(
            *(window.pad_before for window in windows),
            *(window.pad_after for window in windows),
        ),
    )
    if any(axis.count > 1 for axis in axes):
        counts = (axis.count for axis in axes)
        y = editor.reshape(
            y, (result[0], groups, *counts, result[1] // groups, *editor.shape(y)[2:])
        )
        pairs = (axis for at in range(rank) for axis in (rank + 3 + at, 2 + at))
        y = editor.transpose(y, (0, 1, rank + 2, *pairs))
        y = editor.reshape(y, (*result[:2], *(axis.window.output * axis.count for axis in axes)))
    y = editor.crop(y, (0, 0, *(axis.crop for axis in axes)), result)
    if node.input(2):
        return editor.elementwise(
            "Add", y, editor.reshape(node.inputs[2], (result[1], *(1,) * rank))
        )
    return y


def _phases(editor: Editor, node: Node, at: int) -> _Phases:
    size, kernel, output = (editor.shape(name)[2 + at] for name in (*node.inputs[:2], node.output))

    def setting(name: str, usual: int) -> int:
        return node.attributes[name][at] if name in node.attributes else usual

    stride, dilation, mode = (
        setting("strides", 1),
        setting("dilations", 1),
        node.attributes["auto_pad"],
    )
    reach = (kernel - 1) * dilation + 1
    skipped = setting("pads", 0)
    if "output_shape" in node.attributes or mode.startswith("SAME"):
        whole = stride * (size - 1) + setting("output_padding", 0) + reach
        skipped = leading_pad(maximum(whole - output, 0), mode)

    # With one phase, the dilation can stay a dilation and need not become zeros.
    window = (
        Axis(size, kernel, dilation=dilation) if stride == 1 else Axis(size, -(-reach // stride))
    )
    first = minimum(skipped // stride, window.reach - 1)
    last = (skipped + output - 1) // stride
    padded = Axis(
        size,
        window.kernel,
        1,
        window.reach - 1 - first,
        maximum(last - size + 1, 0),
        window.dilation,
    )
    return _Phases(padded, stride, dilation // window.dilation, skipped - first * stride)


def _phase_weight(weight: Array, groups: int, axes: list[_Phases]) -> Array:
    """`[ci, co / groups, *kernel]` as a Conv's weight, whose channels are (group, *phase, co)."""
    inputs, outputs, *kernel = weight.shape
    spread = np.zeros(
        (inputs, outputs, *(axis.window.kernel * axis.count for axis in axes)), weight.dtype
    )
    taps = (
        slice(0, (size - 1) * axis.spacing + 1, axis.spacing)
        for size, axis in zip(kernel, axes, strict=True)
    )
    spread[:, :, *taps] = weight
    split = (size for axis in axes for size in (axis.window.kernel, axis.count))
    spread = spread.reshape(groups, inputs // groups, outputs, *split)
    tap_axes, phase_axes = range(3, spread.ndim, 2), range(4, spread.ndim, 2)
    arranged = np.flip(spread, tuple(tap_axes)).transpose(0, *phase_axes, 2, 1, *tap_axes)
    return arranged.reshape(-1, inputs // groups, *(axis.window.kernel for axis in axes))
