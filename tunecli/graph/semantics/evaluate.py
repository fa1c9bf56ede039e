"""One node as a model of its own, for ONNX's reference evaluator."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from onnx import GraphProto, ModelProto, TypeProto, helper, numpy_helper

from tunecli.graph.nodes import OPAQUE, Graph, Node
from tunecli.graph.semantics.protos import encode_node, unrunnable
from tunecli.graph.semantics.shape_inference import node_opsets, type_proto


def standalone_model(node: Node, graph: Graph) -> tuple[bytes, tuple[str, ...], tuple[str, ...]]:
    """A serialised model of the node with its constants, and the values that it reads and writes.

    Raises UnsupportedError if the reference evaluator cannot run it.
    """
    refuse_ignored_settings(node)
    inputs = tuple(dict.fromkeys(name for name in node.reads if name not in graph.constants))
    model = _model(node, graph, inputs)
    try:
        _evaluator(model)
    except (NotImplementedError, RuntimeError, ImportError, TypeError, ValueError) as error:
        raise unrunnable(node, f" ({str(error).partition('.')[0][:200]})") from error
    return model.SerializeToString(), inputs, tuple(filter(None, node.outputs))


def evaluate(node: Node, graph: Graph) -> list[Any]:
    """The named outputs of a node that reads only constants."""
    refuse_ignored_settings(node)
    inputs = tuple(dict.fromkeys(node.reads))
    model = _model(node, graph, inputs)
    feeds = {
        entry.name: graph.constants[name]
        for entry, name in zip(model.graph.input, inputs, strict=True)
    }
    return _evaluator(model).run(None, feeds)


def refuse_ignored_settings(node: Node) -> None:
    """Refuse what the evaluator accepts and then computes as if it were not there."""
    ignored = []
    if node.is_a("RNN", "GRU", "LSTM"):
        ignored = [name for name in ("clip", "input_forget") if node.attributes.get(name)]
        ignored += ["sequence_lens"] * bool(node.input(4))
        ignored += ["activations"] * ("activations" in node.attributes and not node.is_a("RNN"))
    elif node.op_type == "TreeEnsemble" and node.attributes["post_transform"]:
        ignored = ["post_transform"]
    if ignored:
        raise unrunnable(node, f" with {' and '.join(ignored)}")


def _evaluator(model: ModelProto) -> Any:
    # It is slow to import, and most models never need it.
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(model)


def _model(node: Node, graph: Graph, inputs: Iterable[str]) -> ModelProto:
    # Names of its own cannot collide with those inside a subgraph.
    names = {name: f"tunecli~{at}" for at, name in enumerate((*node.reads, *node.outputs))} | {
        "": ""
    }

    def declare(name: str) -> Any:
        kind = graph.types[name]
        return helper.make_value_info(
            names[name], TypeProto() if kind.dtype == OPAQUE else type_proto(kind)
        )

    renamed = replace(
        node,
        inputs=tuple(names[name] for name in node.inputs),
        outputs=tuple(names[name] for name in node.outputs),
    )
    aliases = [
        helper.make_node("Identity", [names[value]], [inner])
        for inner, value in node.captures.items()
    ]
    embedded = [name for name in dict.fromkeys(node.reads) if name not in inputs]
    body = GraphProto(
        name=node.op_type,
        node=[*aliases, encode_node(renamed)],
        input=[declare(name) for name in inputs],
        output=[declare(name) for name in node.outputs if name],
        initializer=[
            numpy_helper.from_array(graph.constants[name], names[name]) for name in embedded
        ],
    )
    opsets = [helper.make_opsetid(*opset) for opset in node_opsets(node).items()]
    return helper.make_model(body, opset_imports=opsets)
