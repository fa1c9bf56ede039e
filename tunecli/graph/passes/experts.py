"""A grouped matmul on a target that has no kernel for its weights as they are."""

import numpy as np

from tunecli.graph.nodes import Graph, Node, TensorType
from tunecli.graph.passes.editor import Editor, rewrite
from tunecli.graph.passes.epilogue_site import operands_by_name
from tunecli.ops.blockwise import BlockwiseMatmul
from tunecli.ops.grouped_matmul import GroupedMatmul
from tunecli.ops.task import Array
from tunecli.schedules.registry import has_template
from tunecli.targets.target import Target


def expand_experts(graph: Graph, target: Target) -> None:
    """It becomes a sum over a gather, which lowering fuses, so no expert is copied in a run."""

    def expanded(editor: Editor, node: Node) -> str | None:
        task = node.task
        if not isinstance(task, GroupedMatmul) or has_template(task, target):
            return None
        names = operands_by_name(node)
        arrays = {name: graph.constants[names[name]] for name in names.keys() - {"x", "ids"}}
        weight = graph.new_constant(node.name, _as_floats(task, arrays))
        result = graph.types[node.output]
        stacks = TensorType((task.m, task.picks, task.n, task.k), editor.dtype(weight))
        picked = editor.emit("Gather", (weight, names["ids"]), stacks)
        rows = editor.reshape(names["x"], (task.m, 1, 1, task.k))
        products = editor.elementwise("Mul", editor.cast(picked, "float32"), rows)
        y = editor.emit("ReduceSum", (products, editor.constant([3])), result, keepdims=0)
        if not task.bias:
            return y
        bias = editor.emit("Gather", (names["bias"], names["ids"]), result)
        return editor.elementwise("Add", y, bias)

    rewrite(graph, expanded)


def _as_floats(task: GroupedMatmul, arrays: dict[str, Array]) -> Array:
    product = task.product
    if not isinstance(product, BlockwiseMatmul):
        return arrays["weight"]
    weights = (product.weight_of(task.constants_of(arrays, group)) for group in range(task.groups))
    return np.stack([weight.values("float32").T for weight in weights])
