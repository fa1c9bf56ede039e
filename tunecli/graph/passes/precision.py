"""Compute float16 tasks in float32, between casts, on a target that has no float16 kernels.

A matmul's weight and a decoder's cache stay in float16, and are widened as kernels read them.
"""

from dataclasses import replace
from typing import Any

from tunecli.graph.nodes import Graph, Node
from tunecli.graph.passes.editor import Editor, rewrite
from tunecli.ops.attention import Attention
from tunecli.ops.cache import Append
from tunecli.ops.matmul import Matmul
from tunecli.schedules.registry import has_template
from tunecli.targets.target import Target


def widen_tasks(graph: Graph, target: Target) -> None:
    # From one task to the next, a value stays wide.
    wide: dict[str, str] = {}
    caches = _caches(graph)

    def widened(editor: Editor, node: Node) -> str | None:
        task: Any = node.task
        if task is None or task.dtype != "float16":
            return None
        task, kept = replace(task, dtype="float32"), tuple[int, ...]()
        if isinstance(task, Attention) and caches.issuperset(node.inputs[1:3]):
            task, kept = replace(task, storage="float16"), (1, 2)
        elif type(task) is Matmul and has_template(replace(task, storage="float16"), target):
            task, kept = replace(task, storage="float16"), (1,)
        inputs = tuple(
            name if at in kept else wide.get(name) or editor.cast(name, "float32")
            for at, name in enumerate(node.inputs)
        )
        shape = editor.shape(node.output)
        y = editor.emit_task(task, inputs, shape, node.name, node.op_types)
        narrow = editor.cast(y, "float16")
        if not editor.exact:
            wide[narrow] = y
        return narrow

    rewrite(graph, widened)


def _caches(graph: Graph) -> set[str]:
    """The values that attention reads in float16, since they lie in memory that way already."""
    values = set(graph.inputs)
    for node in graph.nodes:
        if isinstance(node.task, Append) or (node.is_a("Slice") and node.inputs[0] in values):
            values.update(node.outputs)
    return values
