"""A convolution or matmul that an operator after it may be fused into, through views."""

import math
from dataclasses import dataclass, replace

import numpy as np

from tunecli.graph.nodes import TASK_DTYPES, Graph, Node
from tunecli.graph.passes.editor import Editor
from tunecli.graph.semantics.folding import permutation
from tunecli.graph.semantics.tensors import stored
from tunecli.ops.blockwise import BlockwiseMatmul
from tunecli.ops.conv import Conv
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.matmul import BatchMatmul, Matmul
from tunecli.ops.task import Array, Shape
from tunecli.sizes import symbols_in

# Following a constant back through a reshape may spell it out for every element.
_MOST_FOLLOWED = 1 << 26

Product = Conv | Matmul | BatchMatmul | BlockwiseMatmul


@dataclass(frozen=True)
class Site:
    """A fused node, and the views of its output. Each value on the way has only one use."""

    editor: Editor
    node: Node
    task: Product
    views: tuple[Node, ...]

    @classmethod
    def behind(cls, editor: Editor, value: str) -> "Site | None":
        views: list[Node] = []
        while view := editor.sole_producer(value, "Reshape", "Transpose", "Slice"):
            views.insert(0, view)
            value = view.inputs[0]
        node = editor.source(value)
        if node and editor.uses(value) == 1 and isinstance(node.task, Product):
            floating = node.task.outputs[0].dtype == node.task.dtype in TASK_DTYPES
            return cls(editor, node, node.task, tuple(views)) if floating else None
        return None

    @property
    def operands(self) -> dict[str, str]:
        return operands_by_name(self.node)

    def per_channel(self, array: Array) -> Array | None:
        """A constant that meets the viewed value, as one float64 for each channel of the task."""
        shape = self.editor.shape(self.node.output)
        axis = 1 if isinstance(self.task, Conv) else len(shape) - 1
        if not isinstance(shape[axis], int):
            return None
        found: Array | None = stored(array)
        for view in reversed(self.views):
            found = None if found is None else _before_view(self.editor.graph, view, found)
        if found is None:
            return None
        rows = np.moveaxis(_with_rank(found, len(shape)), axis, 0)
        rows = rows.reshape(len(rows), -1).astype(np.float64)
        return np.broadcast_to(rows[:, 0], shape[axis]) if (rows == rows[:, :1]).all() else None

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


def operands_by_name(node: Node) -> dict[str, str]:
    """A fused node's inputs by the names of its task's operands."""
    assert node.task is not None
    return dict(zip((operand.name for operand in node.task.inputs), node.inputs, strict=True))


def _with_rank(array: Array, rank: int) -> Array:
    return array[(np.newaxis,) * (rank - array.ndim)]


def _before_view(graph: Graph, view: Node, array: Array) -> Array | None:
    """What broadcasts against a view's input as the array does against its output."""
    before, after = graph.shape(view.inputs[0]), graph.shape(view.output)
    if array.size == 1:
        return array.reshape(())
    array = _with_rank(array, len(after))
    if view.is_a("Transpose"):
        return array.transpose(np.argsort(permutation(view, graph)))
    if view.is_a("Reshape"):
        return _before_reshape(array, before, after)
    starts, axes, steps = (graph.known(view.input(at)) for at in (1, 3, 4))
    if starts is None or (steps is not None and (steps != 1).any()):
        return None
    pads = [(0, 0)] * array.ndim
    for at, start in enumerate(starts.tolist()):
        axis = at if axes is None else axes[at]
        if array.shape[axis] > 1:
            if symbols_in((start, before[axis])):
                return None
            first = slice(start, None).indices(before[axis])[0]
            pads[axis] = first, before[axis] - first - after[axis]
    return np.pad(array, pads)


def _before_reshape(array: Array, before: Shape, after: Shape) -> Array | None:
    """Each run of axes with one product on both sides is taken on its own, since some are open."""
    if math.prod(before) != math.prod(after):
        return None  # They are equal only by a condition that each run checks.
    ends = {math.prod(before[:end]): end for end in range(len(before) + 1)}
    shape: list[int] = []
    start = 0
    for stop in range(len(after) + 1):
        if (end := ends.get(math.prod(after[:stop]))) is None:
            continue
        run, done = before[len(shape) : end], len(shape)
        varying = next(
            (at for at in range(start, stop) if array.shape[done + at - start] > 1), stop
        )
        period = math.prod(after[varying:stop])
        # The last axes of the run over which the array repeats a whole number of times.
        tails = (run[at:] for at in range(len(run), -1, -1) if not symbols_in((period, run[at:])))
        tail = next((tail for tail in tails if math.prod(tail) % period == 0), None)
        rest = array.shape[done + stop - start :]
        if tail is None or math.prod((*shape, *tail, *rest)) > _MOST_FOLLOWED:
            return None
        array = array.reshape((*shape, *array.shape[done + varying - start :]))
        whole = (*shape, math.prod(tail) // period, *after[varying:stop], *rest)
        array = np.broadcast_to(np.expand_dims(array, done), whole)
        shape += (1,) * (len(run) - len(tail)) + tail
        array, start = array.reshape((*shape, *rest)), stop
    return array
