"""Write a decoder's cache, with its rotary embedding, in one task before each attention.

That task can append in place, once `lowering/kept_cache.py` has given the cache spare rows.
"""

from dataclasses import dataclass, replace

from tunecli.graph.nodes import FUSED_DOMAIN, Graph, Node
from tunecli.graph.passes.algebra import either_order
from tunecli.graph.passes.editor import remove_dead_code
from tunecli.ops.attention import Attention
from tunecli.ops.cache import Append, Part
from tunecli.ops.strided import dense_strides
from tunecli.schedules.registry import has_template
from tunecli.sizes import Symbolic
from tunecli.targets.target import Target


@dataclass(frozen=True)
class _Appending:
    node: Node
    """That which gives the present."""
    past: str
    new: str
    starts: str = ""
    """Where each sequence's new rows go, unless they follow the past."""


def fuse_caches(graph: Graph, target: Target) -> None:
    producers = {name: node for node in graph.nodes for name in node.outputs}
    matcher = _Matcher(graph, producers)
    for node in [node for node in graph.nodes if isinstance(node.task, Attention)]:
        reader = _reading_narrow(matcher, node, target)
        k, v = (matcher.appending(name) for name in reader.inputs[1:3])
        if k is None or v is None or not _are_alike(graph, k, v):
            continue
        append = _append_node(matcher, reader, k, v)
        if not (append.task and has_template(append.task, target)):
            continue
        at = graph.nodes.index(node)
        others = [other for other in graph.nodes[:at] if other not in (k.node, v.node)]
        if before := _with_append(others, append):
            # Another attention may share the cache, and must find nothing left to match.
            producers |= dict.fromkeys(append.outputs, append)
            q = append.outputs[2] if len(append.outputs) > 2 else node.inputs[0]
            graph.nodes[: at + 1] = [*before, replace(reader, inputs=(q, *reader.inputs[1:]))]
    remove_dead_code(graph)


def _reading_narrow(matcher: "_Matcher", node: Node, target: Target) -> Node:
    """An attention that takes in the casts of its keys and values from 16 bits, if it can."""
    task, (k, v) = node.task, (matcher.producer(name, "Cast") for name in node.inputs[1:3])
    if k is None or v is None or not isinstance(task, Attention):
        return node
    storage, *others = {matcher.graph.types[cast.inputs[0]].dtype for cast in (k, v)}
    task = replace(task, storage=storage)
    if others or storage not in ("float16", "bfloat16") or not has_template(task, target):
        return node
    return replace(node, inputs=(node.inputs[0], *k.inputs, *v.inputs, *node.inputs[3:]), task=task)


def _are_alike(graph: Graph, k: _Appending, v: _Appending) -> bool:
    pairs = (k.past, v.past), (k.new, v.new)
    fit = all(graph.shape(key)[:3] == graph.shape(value)[:3] for key, value in pairs)
    is_cache = bool(k.starts) or isinstance(graph.shape(k.past)[2], Symbolic)
    return fit and is_cache and k.starts == v.starts and k.node is not v.node


def _with_append(nodes: list[Node], append: Node) -> list[Node]:
    """The nodes with it before those that need its outputs. Empty if there is no such order."""
    late, after = set(append.outputs), list[Node]()
    for node in nodes:
        if not late.isdisjoint(node.reads):
            late.update(node.outputs)
            after.append(node)
    if not late.isdisjoint(append.inputs) or any(node.binds for node in after):
        return []
    return [*(node for node in nodes if node not in after), append, *after]


def _append_node(matcher: "_Matcher", attention: Node, k: _Appending, v: _Appending) -> Node:
    graph, q = matcher.graph, attention.inputs[0]
    shape, rows = graph.shape, [(k.new, k.past), (v.new, v.past)]
    outputs, angles = [k.node.output, v.node.output], list[str]()
    turned_q, turned_k = matcher.rotated(q), matcher.rotated(k.new)
    if turned_q and turned_k and turned_q[1:] == turned_k[1:] and shape(q)[2] == shape(k.new)[2]:
        rows, angles = [(turned_k[0], k.past), rows[1], (turned_q[0], "")], [*turned_q[1:]]
        outputs.append(graph.new_value(q, graph.types[q]))
    parts = tuple(
        Part(
            shape(new)[1],
            shape(new)[3],
            dense_strides(shape(new))[:3],
            dense_strides(shape(past))[:3] if past else None,
            rotated=bool(angles) and at != 1,
        )
        for at, (new, past) in enumerate(rows)
    )
    batch, _, keys, _ = shape(k.node.output)
    task = Append(
        *(batch, shape(k.past)[2], shape(k.new)[2], keys, parts),
        rotary_strides=(0, 0) if angles else None,
        used=shape(attention.inputs[1])[2] if k.starts else None,
        dtype=graph.types[k.past].dtype,
    )
    inputs = tuple(filter(None, (*(name for pair in rows for name in pair), *angles, k.starts)))
    return Node(
        *("Append", inputs, tuple(outputs), {}, k.node.name, 1, FUSED_DOMAIN),
        origins=k.node.op_types,
        task=task,
    )


class _Matcher:
    def __init__(self, graph: Graph, producers: dict[str, Node]) -> None:
        self.graph, self._producers = graph, producers

    def appending(self, value: str) -> _Appending | None:
        """Earlier positions and new ones: a Concat, or what GroupQueryAttention is rewritten to."""
        if concat := self._pair(value, 2):
            return _Appending(concat, *concat.inputs)
        in_use = self._rewritten(value, "Slice")
        scatter = self._rewritten(in_use.inputs[0] if in_use else value, "TensorScatter")
        kept = self._rewritten(scatter.inputs[0], "Where") if scatter else None
        if scatter is None or kept is None:
            return None
        padded = self._rewritten(kept.inputs[1], "Pad")
        past = padded.inputs[0] if padded else kept.inputs[1]
        return _Appending(scatter, past, *scatter.inputs[1:])

    def _rewritten(self, value: str, op_type: str) -> Node | None:
        node = self.producer(value, op_type)
        return node if node and node.op_types == ("GroupQueryAttention",) else None

    def rotated(self, value: str) -> tuple[str, str, str] | None:
        """The `x`, `cos` and `sin` of `x * cos + concat(-second half, first half) * sin`."""
        total = self.producer(value, "Add")
        for first, second in either_order(total) if total else ():
            straight, crossed = self.producer(first, "Mul"), self.producer(second, "Mul")
            if straight is None or crossed is None:
                continue
            for x, cos in either_order(straight):
                for turned, sin in either_order(crossed):
                    if self._are_angles(value, x, cos, sin) and self._is_turned(turned, x):
                        return x, cos, sin
        return None

    def producer(self, value: str, *op_types: str) -> Node | None:
        node = self._producers.get(value)
        return node if node and node.is_a(*op_types) else None

    def _pair(self, value: str, axis: int) -> Node | None:
        node = self.producer(value, "Concat")
        is_pair = node and len(node.inputs) == 2 and node.attributes["axis"] in (axis, axis - 4)
        return node if is_pair else None

    def _are_angles(self, result: str, x: str, cos: str, sin: str) -> bool:
        shape = self.graph.shape
        same = shape(x) == shape(result) and shape(cos) == shape(sin)
        return same and len(shape(cos)) == 4 and shape(cos)[1::2] == (1, shape(x)[3])

    def _is_turned(self, value: str, x: str) -> bool:
        join = self._pair(value, 3)
        negated = self.producer(join.inputs[0], "Neg") if join else None
        if join is None or negated is None:
            return False
        return self._half(negated.inputs[0], x) == 1 and self._half(join.inputs[1], x) == 0

    def _half(self, value: str, x: str) -> int | None:
        """Which half of the last axis of `x` a value is."""
        *stack, depth = self.graph.shape(x)
        node = self.producer(value, "Slice", "Split")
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
