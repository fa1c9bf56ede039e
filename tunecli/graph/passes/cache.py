"""Take a decoder's cache, and its rotary embedding, into the attention that reads them.

The kernel then appends to the cache and attends to it in one pass over memory.
"""

from collections import Counter
from dataclasses import replace

from tunecli.graph.nodes import Graph, Node
from tunecli.graph.passes.algebra import either_order
from tunecli.graph.passes.editor import remove_dead_code
from tunecli.ops.attention import Attention, Cache
from tunecli.ops.strided import dense_strides
from tunecli.schedules.registry import has_template
from tunecli.sizes import Symbolic
from tunecli.targets.target import Target


def fuse_caches(graph: Graph, target: Target) -> None:
    producers = {name: node for node in graph.nodes for name in node.outputs}
    readers = Counter(name for node in graph.nodes for name in node.reads)
    matcher, absorbed = _Matcher(graph, producers), set[Node]()
    for at, node in enumerate(graph.nodes):
        task = node.task
        if not isinstance(task, Attention):
            continue
        k, v = (matcher.appending(name) for name in node.inputs[1:3])
        if k and v and readers[k.output] == readers[v.output] == 1:
            past = graph.shape(k.inputs[0])[2]
            if isinstance(past, Symbolic) and past == graph.shape(v.inputs[0])[2]:
                cached = _cached(matcher, node, task, k, v)
                if cached.task and has_template(cached.task, target):
                    graph.nodes[at] = cached
                    absorbed |= {k, v}
    graph.nodes = [node for node in graph.nodes if node not in absorbed]
    remove_dead_code(graph)


def _cached(matcher: "_Matcher", node: Node, task: Attention, k: Node, v: Node) -> Node:
    shape = matcher.graph.shape
    (q, _, _, *mask), (past_k, new_k), (past_v, new_v) = node.inputs, k.inputs, v.inputs
    cache = Cache(shape(past_k)[2], *(dense_strides(shape(one))[:3] for one in (past_k, past_v)))
    angles: tuple[str, ...] = ()
    turned_q, turned_k = matcher.rotated(q), matcher.rotated(new_k)
    if turned_q and turned_k and turned_q[1:] == turned_k[1:] and shape(new_k)[2] == task.queries:
        q, new_k, angles = turned_q[0], turned_k[0], turned_q[1:]
        cache = replace(cache, rotary_strides=(task.queries * task.key_depth, task.key_depth))
    k_strides, v_strides = (dense_strides(shape(one))[:3] for one in (new_k, new_v))
    return replace(
        node,
        inputs=(q, new_k, new_v, *mask, past_k, past_v, *angles),
        outputs=(node.output, k.output, v.output),
        task=replace(task, k_strides=k_strides, v_strides=v_strides, cache=cache),
        origins=tuple(dict.fromkeys((*k.op_types, *node.op_types))),
    )


class _Matcher:
    def __init__(self, graph: Graph, producers: dict[str, Node]) -> None:
        self.graph, self._producers = graph, producers

    def appending(self, value: str) -> Node | None:
        """The Concat of earlier positions and new ones."""
        return self._pair(value, 2)

    def rotated(self, value: str) -> tuple[str, str, str] | None:
        """The `x`, `cos` and `sin` of `x * cos + concat(-second half, first half) * sin`."""
        total = self._producer(value, "Add")
        for first, second in either_order(total) if total else ():
            straight, crossed = self._producer(first, "Mul"), self._producer(second, "Mul")
            if straight is None or crossed is None:
                continue
            for x, cos in either_order(straight):
                for turned, sin in either_order(crossed):
                    if self._are_angles(value, x, cos, sin) and self._is_turned(turned, x):
                        return x, cos, sin
        return None

    def _producer(self, value: str, *op_types: str) -> Node | None:
        node = self._producers.get(value)
        return node if node and node.is_a(*op_types) else None

    def _pair(self, value: str, axis: int) -> Node | None:
        node = self._producer(value, "Concat")
        is_pair = node and len(node.inputs) == 2 and node.attributes["axis"] in (axis, axis - 4)
        return node if is_pair else None

    def _are_angles(self, result: str, x: str, cos: str, sin: str) -> bool:
        shape = self.graph.shape
        same = shape(x) == shape(result) and shape(cos) == shape(sin)
        return same and len(shape(cos)) == 4 and shape(cos)[1::2] == (1, shape(x)[3])

    def _is_turned(self, value: str, x: str) -> bool:
        join = self._pair(value, 3)
        negated = self._producer(join.inputs[0], "Neg") if join else None
        if join is None or negated is None:
            return False
        return self._half(negated.inputs[0], x) == 1 and self._half(join.inputs[1], x) == 0

    def _half(self, value: str, x: str) -> int | None:
        """Which half of the last axis of `x` a value is."""
        *stack, depth = self.graph.shape(x)
        node = self._producer(value, "Slice", "Split")
        if node is None or node.inputs[0] != x or self.graph.shape(value) != (*stack, depth / 2):
            return None
        if node.is_a("Split"):
            return node.outputs.index(value) if len(node.outputs) == 2 else None
        starts, axes, steps = (self.graph.known(node.input(at)) for at in (1, 3, 4))
        if starts is None or (steps is not None and (steps != 1).any()):
            return None
        named = range(len(starts)) if axes is None else axes % 4
        start = dict(zip(named, starts.tolist(), strict=True)).get(3)
        return {0: 0, depth // 2: 1, -depth // 2: 1}.get(start or 0)
