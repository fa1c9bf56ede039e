"""Store a decoder's float32 weights in 16 bits where that changes none of them.

Many models are trained in 16 bits and exported in 32, and a token's time is that of reading the
weights. Any other model reuses each weight too often for its width to matter.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from tunecli.graph.nodes import Graph
from tunecli.graph.passes.editor import remove_dead_code
from tunecli.graph.semantics.tensors import release
from tunecli.ops.cache import Append
from tunecli.ops.matmul import Matmul
from tunecli.ops.task import Array, numpy_type
from tunecli.schedules.registry import has_template
from tunecli.targets.target import Target

_LEAST_ELEMENTS = 1 << 16
_PROBED = 16
"""Of each axis. A corner of this size rules out nearly every weight that needs its 32 bits."""


def shorten_weights(model: Graph, target: Target) -> None:
    graphs = list(_graphs(model))
    if not any(isinstance(node.task, Append) for graph in graphs for node in graph.nodes):
        return
    storages = [
        storage
        for storage in ("bfloat16", "float16")
        if has_template(Matmul(1, 1, 1, storage=storage), target)
    ]
    # The branches of a merged decoder share their weights. Each is held so that its address lasts.
    known: dict[Hashable, tuple[Array, Array | None]] = {}
    for graph in graphs:
        for place, node in enumerate(graph.nodes):
            task, weight = node.task, graph.constants.get(node.input(1))
            if type(task) is not Matmul or weight is None or weight.dtype != np.float32:
                continue
            if (memory := (weight.ctypes.data, weight.shape, weight.strides)) not in known:
                known[memory] = weight, _shortened(weight, storages)
            if (short := known[memory][1]) is not None:
                x, name, *others = node.inputs
                inputs = x, graph.new_constant(name, short), *others
                task = replace(task, storage=short.dtype.name)
                graph.nodes[place] = replace(node, task=task, inputs=inputs)
        remove_dead_code(graph)


def _graphs(graph: Graph) -> Iterator[Graph]:
    yield graph
    for node in graph.nodes:
        for body in node.bodies:
            yield from _graphs(body)


def _shortened(weight: Array, storages: Sequence[str]) -> Array | None:
    for storage in storages if weight.size >= _LEAST_ELEMENTS else ():
        if _exactly(weight[:_PROBED, :_PROBED], storage) is not None:
            short = _exactly(weight, storage)
            release(weight)
            if short is not None:
                return short
    return None


def _exactly(weight: Array, storage: str) -> Array | None:
    if storage == "bfloat16":
        # It is a view, so a weight in a mapped file takes no memory.
        low, high = np.moveaxis(weight[..., None].view("<u2"), -1, 0)
        return None if low.any() else high.view(numpy_type(storage))
    with np.errstate(over="ignore"):
        short = weight.astype(np.float16)
    return short if np.array_equal(short, weight) else None
