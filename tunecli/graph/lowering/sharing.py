"""Which values more than one kernel would have to compute."""

import heapq
from collections import defaultdict

from tunecli.graph.lowering.rules import RULES
from tunecli.graph.nodes import Graph

_LONGEST_DETOUR = 16


def shared_values(graph: Graph) -> set[str]:
    """The values with several readers, unless those soon meet again, as in `x * sigmoid(x)`."""
    readers: dict[str, set[int]] = defaultdict(set)
    for at, node in enumerate(graph.nodes):
        for name in node.reads:
            readers[name].add(at)
    outputs = set(graph.outputs.values())

    def meet_again(name: str) -> bool:
        pending = sorted(readers[name])
        for _ in range(_LONGEST_DETOUR):
            node = graph.nodes[heapq.heappop(pending)]
            rule = None if node.domain else RULES.get(node.op_type)
            if rule is None or not rule.elementwise:
                return False
            if not pending:
                return True
            if node.output in outputs:
                return False
            for reader in readers[node.output].difference(pending):
                heapq.heappush(pending, reader)
        return False

    return {
        name
        for name in list(readers)
        if name in outputs or (len(readers[name]) > 1 and not meet_again(name))
    }
