"""Putting a body's nodes in running order, which a file need not have them in."""

from collections.abc import Collection, Iterable, Sequence

from onnx import GraphProto, NodeProto

from tunecli.errors import ModelError
from tunecli.graph.limits import MAX_NESTING
from tunecli.graph.semantics.protos import describe, subgraphs


def captured_names(proto: NodeProto, depth: int = 0) -> list[str]:
    """The names that a node's subgraphs take from the graphs around them."""
    names = (name for graph in subgraphs(proto) for name in free_names(graph, depth + 1))
    return list(dict.fromkeys(names))


def running_order(
    nodes: Sequence[NodeProto], given: Collection[str], wanted: Iterable[str]
) -> list[NodeProto]:
    """The nodes that the wanted values depend on, in the file's order where that is possible."""
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers or name in given:
                raise ModelError(f"The model defines {name!r} twice, last in {describe(node)}.")
            producers[name] = position

    def sources(names: Iterable[str], user: NodeProto | None) -> list[int]:
        for name in names:
            if name and name not in producers and name not in given:
                who = describe(user) if user else "The model's output"
                raise ModelError(f"{who} needs the value {name!r}, which nothing produces.")
        return [producers[name] for name in names if name in producers]

    needs: dict[int, list[int]] = {}
    pending = sources(list(wanted), None)
    while pending:
        if (position := pending.pop()) not in needs:
            node = nodes[position]
            needs[position] = sources([*node.input, *captured_names(node)], node)
            pending += needs[position]

    done: dict[int, None] = {}
    waiting: set[int] = set()
    stack = sorted(needs, reverse=True)
    while stack:
        position = stack[-1]
        missing = [source for source in needs[position] if source not in done]
        if not missing:
            done[stack.pop()] = None
        elif position in waiting:
            raise ModelError(f"The model has a cycle through {describe(nodes[position])}.")
        else:
            waiting.add(position)
            stack += missing
    return [nodes[position] for position in done]


def free_names(graph: GraphProto, depth: int = 1) -> list[str]:
    """The names that one subgraph takes from the graphs around it."""
    if depth > MAX_NESTING:
        raise ModelError(
            f"The model's subgraphs are nested deeper than the limit of {MAX_NESTING}."
        )
    own = {
        *(value.name for value in graph.input),
        *(tensor.name for tensor in graph.initializer),
        *(tensor.values.name for tensor in graph.sparse_initializer),
        *(name for node in graph.node for name in node.output),
    }
    used = [name for node in graph.node for name in (*node.input, *captured_names(node, depth))]
    return [
        name
        for name in (*used, *(value.name for value in graph.output))
        if name and name not in own
    ]
