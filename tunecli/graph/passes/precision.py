"""Compute float16 tasks in float32, between casts, on a target that has no float16 kernels."""

from dataclasses import replace
from typing import Any

from tunecli.graph.nodes import Graph, Node
from tunecli.graph.passes.editor import Editor, rewrite


def widen_tasks(graph: Graph) -> None:
    # From one task to the next, a value stays wide.
    wide: dict[str, str] = {}

    def widened(editor: Editor, node: Node) -> str | None:
        task: Any = node.task
        if task is None or task.dtype != "float16":
            return None
        inputs = tuple(wide.get(name) or editor.cast(name, "float32") for name in node.inputs)
        shape = editor.shape(node.output)
        y = editor.emit_task(
            replace(task, dtype="float32"), inputs, shape, node.name, node.op_types
        )
        narrow = editor.cast(y, "float16")
        if not editor.exact:
            wide[narrow] = y
        return narrow

    rewrite(graph, widened)
