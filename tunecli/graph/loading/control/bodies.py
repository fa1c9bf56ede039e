"""Making a block into the body of an If or a Loop: a graph that stands alone."""

from collections.abc import Sequence
from dataclasses import replace

from tunecli.graph.loading.emitter import Block, Emitter
from tunecli.graph.lowering import lower
from tunecli.graph.nodes import OPAQUE, Graph
from tunecli.graph.passes.editor import remove_dead_code
from tunecli.graph.program import FallbackStep
from tunecli.targets.target import CpuTarget

ANY_CPU = CpuTarget("x86_64-unknown-linux-gnu", "x86-64", (), threads=1)
"""For lowering at import, where only what is computed matters and not how fast."""


def closed(
    emitter: Emitter,
    blocks: Sequence[Block],
    given: Sequence[str],
    results: Sequence[Sequence[str]],
) -> list[Graph]:
    """Each block with its results. All take what is `given`, then what any reads from outside."""
    bodies = []
    outer: dict[str, None] = {}
    for block, values in zip(blocks, results, strict=True):
        body = replace(
            emitter.graph,
            nodes=block.nodes,
            inputs=tuple(given),
            outputs={str(at): value for at, value in enumerate(values)},
            conditions=block.assume.conditions,
        ).copy()
        remove_dead_code(body)
        own = {*given, *(name for node in body.nodes for name in node.outputs)}
        reads = (*(name for node in body.nodes for name in node.reads), *values)
        outer |= {name: None for name in reads if name not in own and body.known(name) is None}
        bodies.append(body)
    for body in bodies:
        body.inputs = (*given, *outer)
        body.types |= {name: emitter.graph.types[name] for name in outer}
    return bodies


def is_tensor(graph: Graph, value: str) -> bool:
    return graph.types[value].shape is not None and graph.types[value].dtype != OPAQUE


def obstacles(bodies: Sequence[Graph]) -> tuple[str, ...]:
    """The operators in these bodies that need the fallback, which cannot be called from there."""
    steps = (step for body in bodies for step in lower(body, ANY_CPU).steps)
    found = (name for step in steps if isinstance(step, FallbackStep) for name in step.op_types)
    return tuple(dict.fromkeys(found))
