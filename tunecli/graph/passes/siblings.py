"""Merge matmuls of one input, such as attention's Q, K and V, into one whose output is sliced."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from tunecli.graph.nodes import Graph, Node
from tunecli.graph.passes.editor import Editor, rewrite
from tunecli.ops.matmul import Matmul


def merge_sibling_matmuls(graph: Graph) -> None:
    results = set(graph.outputs.values())
    families: dict[Hashable, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        # A slice of a wider result would have to be copied into a model's output.
        if (
            isinstance(node.task, Matmul)
            and node.task.epilogue.residual == "none"
            and node.output not in results
        ):
            families[node.inputs[0], replace(node.task.epilogue, bias=False)].append(node)
    family_of = {
        node.output: family for family in families.values() if len(family) > 1 for node in family
    }
    starts: dict[str, tuple[str, int]] = {}

    def sliced(editor: Editor, node: Node) -> str | None:
        if node.output not in family_of:
            return None
        if node.output not in starts:
            whole, start = _merged(editor, node, family_of[node.output]), 0
            for sibling in family_of[node.output]:
                starts[sibling.output] = whole, start
                start += editor.shape(sibling.output)[-1]
        whole, start = starts[node.output]
        shape = editor.shape(node.output)
        return editor.crop(whole, (*(0,) * (len(shape) - 1), start), shape)

    rewrite(graph, sliced)


def _merged(editor: Editor, first: Node, family: list[Node]) -> str:
    task, constants = first.task, editor.graph.constants
    assert isinstance(task, Matmul)
    arrays = [np.concatenate([constants[node.inputs[1]] for node in family], axis=1)]
    biased = any(node.input(2) for node in family)
    if biased:
        widths = (editor.shape(node.output)[-1] for node in family)
        biases = [
            constants.get(node.input(2), np.zeros(width))
            for node, width in zip(family, widths, strict=True)
        ]
        arrays.append(np.concatenate(biases))
    task = replace(task, n=arrays[0].shape[1], epilogue=replace(task.epilogue, bias=biased))
    inputs = (first.inputs[0], *(editor.constant(array, task.dtype) for array in arrays))
    origins = tuple(op_type for node in family for op_type in node.op_types)
    return editor.emit_task(
        task, inputs, (*editor.shape(first.output)[:-1], task.n), first.name, origins
    )
