"""A ConvTranspose as ordinary Convs, so that it is tuned like them.

With stride `s`, the outputs fall into `s` phases, each of which sees every `s`-th tap of the
kernel. One convolution computes the phases as channels, and views then interleave them.

Phases whose windows differ, as under 3 taps with a stride of 2, get a convolution each. Zeros that
evened the windows out would carry a NaN to outputs beyond its reach.
"""

import math
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from tunecli.graph.nodes import TASK_DTYPES, Graph, Node, TensorType
from tunecli.graph.passes.editor import Editor, rewrite
from tunecli.graph.semantics.windows import leading_pad
from tunecli.ops.conv import Axis
from tunecli.ops.task import Array, Shape
from tunecli.sizes import maximum, minimum


@dataclass(frozen=True)
class _Phases:
    """Neighbouring phases of one axis that read the same inputs."""

    taps: Array
    """The kernel's, as `[phase, place in the window]`."""
    window: Axis | None
    """None if no tap falls in them."""


@dataclass(frozen=True)
class _Spread:
    """One spatial axis of a transposed convolution."""

    parts: tuple[_Phases, ...]
    stride: int
    length: int
    """Of each phase."""
    crop: int
    """The interleaved outputs that come before the first wanted one."""


def rewrite_transposed_convolutions(graph: Graph) -> None:
    rewrite(graph, _as_convolutions)


def _as_convolutions(editor: Editor, node: Node) -> str | None:
    if not node.is_a("ConvTranspose") or editor.dtype(node.output) not in TASK_DTYPES:
        return None
    if node.inputs[1] not in editor.graph.constants:
        return None
    result = editor.shape(node.output)
    rank = len(result) - 2
    axes = [_spread(editor, node, at) for at in range(rank)]
    y = _phases(editor, node, axes, ())
    pairs = (axis for at in range(rank) for axis in (rank + 3 + at, 2 + at))
    if any(axis.stride > 1 for axis in axes):
        y = editor.transpose(y, (0, 1, rank + 2, *pairs))
    y = editor.reshape(y, (*result[:2], *(axis.length * axis.stride for axis in axes)))
    y = editor.crop(y, (0, 0, *(axis.crop for axis in axes)), result)
    if node.input(2):
        return editor.elementwise(
            "Add", y, editor.reshape(node.inputs[2], (result[1], *(1,) * rank))
        )
    return y


def _phases(editor: Editor, node: Node, axes: list[_Spread], chosen: tuple[_Phases, ...]) -> str:
    """As `[batch, group, *phase, channel, *place]`: the chosen ones, and all of the later axes."""
    dtype, groups, at = editor.dtype(node.output), node.attributes["group"], len(chosen)
    batch, channels, *_ = editor.shape(node.output)
    counts = (*(len(part.taps) for part in chosen), *(axis.stride for axis in axes[at:]))
    lengths = tuple(axis.length for axis in axes)
    shape = batch, groups, *counts, channels // groups, *lengths
    if any(part.window is None for part in chosen):
        return editor.expand(editor.constant(0, dtype), shape)
    if at == len(axes):
        return editor.reshape(_convolution(editor, node, chosen, lengths), shape)
    parts = tuple(_phases(editor, node, axes, (*chosen, part)) for part in axes[at].parts)
    if len(parts) == 1:
        return parts[0]
    return editor.emit("Concat", parts, TensorType(shape, dtype), axis=2 + at)


def _convolution(editor: Editor, node: Node, parts: tuple[_Phases, ...], lengths: Shape) -> str:
    x, dtype, groups = node.inputs[0], editor.dtype(node.output), node.attributes["group"]
    weight = _phase_weight(editor.graph.constants[node.inputs[1]], groups, parts)
    windows, stack = [part.window for part in parts if part.window], editor.shape(x)[:1]
    y = editor.emit(
        "Conv",
        (x, editor.constant(weight, dtype)),
        TensorType((*stack, len(weight), *(window.output for window in windows)), dtype),
        group=groups,
        dilations=tuple(window.dilation for window in windows),
        pads=(
            *(window.pad_before for window in windows),
            *(window.pad_after for window in windows),
        ),
    )
    return editor.crop(y, (0,) * (2 + len(parts)), (*stack, len(weight), *lengths))


def _spread(editor: Editor, node: Node, at: int) -> _Spread:
    size, kernel, output = (editor.shape(name)[2 + at] for name in (*node.inputs[:2], node.output))

    def setting(name: str, usual: int) -> int:
        return node.attributes[name][at] if name in node.attributes else usual

    stride, dilation, mode = (
        setting("strides", 1),
        setting("dilations", 1),
        node.attributes["auto_pad"],
    )
    skipped = setting("pads", 0)
    if "output_shape" in node.attributes or mode.startswith("SAME"):
        whole = stride * (size - 1) + setting("output_padding", 0) + (kernel - 1) * dilation + 1
        skipped = leading_pad(maximum(whole - output, 0), mode)

    # Place `q` of a phase has a tap's product with input `q - delay`.
    delays, phases = np.divmod(np.arange(kernel) * dilation, stride)
    taps = [np.flatnonzero(phases == phase)[::-1] for phase in range(stride)]
    first = minimum(skipped // stride, min(int(delays[own[0]]) for own in taps if own.size))
    after = maximum((skipped + output - 1) // stride - size + 1, 0)
    spacing = dilation // math.gcd(dilation, stride)
    parts = tuple(
        _Phases(
            np.array(list(alike)),
            Axis(size, len(own), 1, own[0] - first, after, spacing) if own else None,
        )
        for own, alike in groupby(taps, lambda own: delays[own].tolist())
    )
    return _Spread(parts, stride, size + after - first, skipped - first * stride)


def _phase_weight(weight: Array, groups: int, parts: tuple[_Phases, ...]) -> Array:
    """`[ci, co / groups, *kernel]` as a Conv's weight, whose channels are (group, *phase, co)."""
    weight = weight.reshape(groups, -1, *weight.shape[1:])
    for at, part in enumerate(parts):
        weight = weight.take(part.taps, 3 + 2 * at)
    phase_axes, tap_axes = range(3, weight.ndim, 2), range(4, weight.ndim, 2)
    arranged = weight.transpose(0, *phase_axes, 2, 1, *tap_axes)
    return arranged.reshape(-1, weight.shape[1], *(part.taps.shape[1] for part in parts))
