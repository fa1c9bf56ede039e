"""Telling the user what of a model has no generated code."""

from onnx import ModelProto

from tunecli.errors import UnsupportedError
from tunecli.graph.program import FallbackStep, Program
from tunecli.graph.semantics.protos import Refusal, refuse
from tunecli.runtime.fallback_engines import every_node, open_engine

_NAMED_NODES = 8


def refuse_unrunnable(program: Program) -> None:
    """Raise, listing them all, if nothing that is installed can run some of the fallbacks."""
    refusals = []
    for step in _fallbacks(program):
        try:
            open_engine(step.model)
        except UnsupportedError as error:
            refusals.append(Refusal("+".join(step.op_types), step.label, error))
    refuse(refusals)


def fallback_warning(program: Program) -> str | None:
    """Which nodes fall back, which others they take with them, and what share that is."""
    steps = _fallbacks(program)
    if not steps:
        return None
    unranked = {name for name, buffer in program.buffers.items() if buffer.shape is None}
    causes = [step for step in steps if unranked.isdisjoint(step.inputs)]
    named = "; ".join(map(_cause, causes[:_NAMED_NODES]))
    if len(causes) > _NAMED_NODES:
        named += f"; and {len(causes) - _NAMED_NODES} more"
    text = f"There is no generated code for {named}."
    if followers := len(steps) - len(causes):
        first = next(step for step in causes if not unranked.isdisjoint(step.outputs))
        text += (
            f" {_count(followers, 'more node')} must follow, as {first.label!r} gives no tensor "
            "of known rank."
        )
    nodes = sum(len(_nodes(step)) for step in steps)
    engines = " and ".join(sorted({open_engine(step.model).name for step in steps}))
    return (
        f"{text} That is {_count(nodes, 'node')} in {engines}, on one thread, beside "
        f"{_count(len(program.kernels()), 'generated kernel')}. "
        f"The model needs {engines} wherever it is loaded."
    )


def _fallbacks(program: Program) -> list[FallbackStep]:
    return [step for step in program.all_steps() if isinstance(step, FallbackStep)]


def _nodes(step: FallbackStep) -> list[tuple[str, str]]:
    """The step's own node and those inside it, each as its type and name."""
    graph = ModelProto.FromString(step.model).graph
    del graph.node[:-1]
    return [(node.op_type, node.name or node.output[0]) for node in every_node(graph)]


def _cause(step: FallbackStep) -> str:
    _, *inner = _nodes(step)
    text = f"{step.op_types[0]} (node {step.label!r})"
    for op_type, name in inner:
        if op_type in step.op_types[1:]:
            return f"{op_type} (node {name!r}), which takes all of {text}"
    return text


def _count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"
