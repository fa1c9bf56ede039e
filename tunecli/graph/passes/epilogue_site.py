"""A convolution or matmul that an operator after it may be fused into, through views."""

from dataclasses import dataclass, replace

import numpy as np

from tunecli.graph.nodes import Node
from tunecli.graph.passes.editor import Editor
from tunecli.graph.semantics.folding import permutation, slices
from tunecli.graph.semantics.tensors import stored
from tunecli.ops.conv import Conv
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.matmul import BatchMatmul, Matmul
from tunecli.ops.task import Array

# Following channels through views takes an index for each element.
_MOST_FOLLOWED = 1 << 26


@dataclass(frozen=True)
class Site:
    """A fused node, and the views of its output. Each value on the way has only one use."""

    editor: Editor
    node: Node
    task: Conv | Matmul | BatchMatmul
    views: tuple[Node, ...]

    @classmethod
    def behind(cls, editor: Editor, value: str) -> "Site | None":
        views: list[Node] = []
        while view := editor.sole_producer(value, "Reshape", "Transpose", "Slice"):
            if view.is_a("Slice") and slices(view, editor.graph) is None:
                return None
            views.insert(0, view)
            value = view.inputs[0]
        node = editor.source(value)
        if node and editor.uses(value) == 1 and isinstance(node.task, Conv | Matmul | BatchMatmul):
            return cls(editor, node, node.task, tuple(views))
        return None

    @property
    def operands(self) -> dict[str, str]:
        """The node's inputs by the names of the task's operands."""
        names = (operand.name for operand in self.task.inputs)
        return dict(zip(names, self.node.inputs, strict=True))

    def per_channel(self, array: Array) -> Array | None:
        """A constant that meets the viewed value, as one float64 for each channel of the task."""
        shape = self.editor.shape(self.node.output)
        axis = 1 if isinstance(self.task, Conv) else len(shape) - 1
        array = stored(array)
        if array.size == 1:
            return np.full(shape[axis], array.item(), np.float64)
        if self.views and self.editor.graph.size(self.node.output) > _MOST_FOLLOWED:
            return None
        channels = np.arange(shape[axis], dtype=np.int32).reshape(
            -1, *(1,) * (len(shape) - 1 - axis)
        )
        channels = stored(self._viewed(np.broadcast_to(channels, shape)))
        if np.broadcast(channels, array).size > max(channels.size, _MOST_FOLLOWED):
            return None
        channels, array = np.broadcast_arrays(channels, array)
        result = np.zeros(shape[axis], np.float64)
        result[channels] = array
        return result if np.array_equal(result[channels], array) else None

    def before_views(self, value: str) -> str | None:
        """A value like the viewed one, in the arrangement of the task's own output."""
        editor = self.editor
        for view in reversed(self.views):
            if view.is_a("Slice"):
                return None
            if view.is_a("Reshape"):
                value = editor.reshape(value, editor.shape(view.inputs[0]))
            else:
                value = editor.transpose(
                    value, tuple(np.argsort(permutation(view, editor.graph)).tolist())
                )
        return value

    def rebuilt(self, absorbed: Node, epilogue: Epilogue, **operands: str) -> str:
        """The viewed value, from a task that has another epilogue and these new operands."""
        task, values = replace(self.task, epilogue=epilogue), self.operands | operands
        inputs = tuple(values[operand.name] for operand in task.inputs)
        origins = tuple(dict.fromkeys((*self.node.op_types, *absorbed.op_types)))
        value = self.editor.repeat(self.node, inputs, task=task, origins=origins)
        for view in self.views:
            value = self.editor.repeat(view, (value, *view.inputs[1:]))
        return value

    def _viewed(self, array: Array) -> Array:
        graph = self.editor.graph
        for view in self.views:
            if view.is_a("Reshape"):
                array = array.reshape(graph.shape(view.output))
            elif view.is_a("Transpose"):
                array = array.transpose(permutation(view, graph))
            else:
                array = array[slices(view, graph) or ()]
        return array
