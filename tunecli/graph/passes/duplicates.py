"""Compute once what several nodes compute."""

from collections.abc import Hashable

from tunecli.graph.nodes import Graph, Node
from tunecli.graph.passes.editor import remove_dead_code, renamed
from tunecli.graph.semantics.equality import constant_signature, node_signature


def merge_duplicates(graph: Graph) -> None:
    names: dict[str, str] = {}
    constants: dict[Hashable, str] = {}
    for name, array in graph.constants.items():
        if (signature := constant_signature(array)) is not None:
            names[name] = constants.setdefault(signature, name)
    for name, array in graph.sizes.items():
        signature = graph.types[name], tuple(array.flat)
        names[name] = constants.setdefault(signature, name)

    seen: dict[Hashable, Node] = {}
    for position, node in enumerate(graph.nodes):
        node = graph.nodes[position] = renamed(node, names)
        if not node.binds and (signature := node_signature(node)) is not None:
            names.update(zip(node.outputs, seen.setdefault(signature, node).outputs, strict=True))
    graph.outputs = {name: names.get(value, value) for name, value in graph.outputs.items()}
    remove_dead_code(graph)
