"""Take a Pad with zeros into the convolution that reads it."""

from dataclasses import replace

import numpy as np

from tunecli.graph.nodes import Graph, Node
from tunecli.graph.passes.editor import Editor, rewrite
from tunecli.ops.conv import Conv
from tunecli.ops.task import Array


def absorb_padding(graph: Graph) -> None:
    rewrite(graph, _padded_convolution)


def _padded_convolution(editor: Editor, node: Node) -> str | None:
    task = node.task
    if not isinstance(task, Conv) or not (pad := editor.producer(node.inputs[0], "Pad")):
        return None
    pads = _zero_pads(editor, pad)
    if pads is None or pads[:2].any() or (pads < 0).any():
        return None
    axes = tuple(
        replace(
            axis,
            size=axis.size - before - after,
            pad_before=axis.pad_before + before,
            pad_after=axis.pad_after + after,
        )
        for axis, (before, after) in zip(task.axes, pads[2:].tolist(), strict=True)
    )
    inputs = (pad.inputs[0], *node.inputs[1:])
    return editor.repeat(
        node, inputs, task=replace(task, axes=axes), origins=(*pad.op_types, *node.op_types)
    )


def _zero_pads(editor: Editor, pad: Node) -> Array | None:
    """The zeros that a Pad puts before and after each axis, if that is all that it does."""
    if pad.attributes["mode"] != "constant" or (pad.input(2) and editor.scalar(pad.inputs[2]) != 0):
        return None
    rank = len(editor.shape(pad.output))
    given, axes = (
        editor.array(pad.inputs[1]),
        editor.array(pad.inputs[3]) if pad.input(3) else np.arange(rank),
    )
    if given is None or axes is None:
        return None
    pads = np.zeros((rank, 2), np.int64)
    pads[axes] = given.reshape(2, -1).T
    return pads
