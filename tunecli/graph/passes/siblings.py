"""Merge matmuls of one input, such as attention's Q, K and V, into one whose output is sliced."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from tunecli.graph.nodes import Graph, Node
from tunecli.graph.passes.editor import Editor, rewrite
from tunecli.graph.passes.epilogue_site import operands_by_name
from tunecli.graph.semantics.tensors import release
from tunecli.ops.blockwise import BlockwiseMatmul
from tunecli.ops.matmul import Matmul
from tunecli.ops.narrow import Narrow


def merge_sibling_matmuls(graph: Graph) -> None:
    results = set(graph.outputs.values())
    families: dict[Hashable, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        # A slice of a wider result would have to be copied into a model's output.
        if (
            isinstance(node.task, Matmul | BlockwiseMatmul)
            and node.task.epilogue.residual == "none"
            and node.output not in results
            and not (isinstance(node.task, Narrow) and node.task.formats.scaling != "tensor")
            and node.task.outputs[0].dtype == node.task.dtype
        ):
            unbiased = replace(node.task.epilogue, bias=False)
            families[node.inputs[0], replace(node.task, n=0, epilogue=unbiased)].append(node)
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
    task = first.task
    assert isinstance(task, Matmul | BlockwiseMatmul)
    widths = [editor.shape(node.output)[-1] for node in family]
    biased = task.epilogue.bias or any(len(node.inputs) > len(first.inputs) for node in family)
    task = replace(task, n=sum(widths), epilogue=replace(task.epilogue, bias=biased))
    inputs = first.inputs[:1]
    # Every constant has the columns last, and only the bias can be missing.
    for operand in task.inputs[1:]:
        parts = [
            editor.graph.constants.get(
                operands_by_name(node).get(operand.name, ""), np.zeros(width)
            )
            for node, width in zip(family, widths, strict=True)
        ]
        inputs += (editor.constant(np.concatenate(parts, axis=-1), operand.dtype),)
        release(parts[0])
    origins = tuple(op_type for node in family for op_type in node.op_types)
    return editor.emit_task(
        task, inputs, (*editor.shape(first.output)[:-1], task.n), first.name, origins
    )
