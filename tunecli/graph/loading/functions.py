"""The bodies of functions: the model's own, and those that define ONNX's operators."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from onnx import AttributeProto, FunctionProto, NodeProto, OperatorSetIdProto, TypeProto

from tunecli.errors import ModelError
from tunecli.graph.limits import MAX_NESTING, MAX_NODES
from tunecli.graph.nodes import Node
from tunecli.graph.semantics.protos import domain_of, encode_node, schema_of, subgraphs

FunctionKey: TypeAlias = tuple[str, str, str]


def key_of(call: NodeProto) -> FunctionKey:
    return domain_of(call.domain), call.op_type, call.overload


def by_key(functions: Iterable[FunctionProto]) -> dict[FunctionKey, FunctionProto]:
    return {(domain_of(item.domain), item.name, item.overload): item for item in functions}


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in imports}


def standard_function(node: Node, input_types: Sequence[TypeProto]) -> FunctionProto | None:
    """What ONNX defines the node as, if it defines it by other operators."""
    schema = schema_of(node)
    if versions := schema.context_dependent_function_opset_versions:  # type: ignore[attr-defined]
        body = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            max(versions),
            encode_node(node).SerializeToString(),
            [kind.SerializeToString() for kind in input_types],
        )
    elif versions := schema.function_opset_versions:  # type: ignore[attr-defined]
        body = schema.get_function_with_opset_version(max(versions))  # type: ignore[attr-defined]
    else:
        return None
    function = FunctionProto.FromString(body)
    return function if function.node else None


def instantiate(function: FunctionProto, call: NodeProto) -> list[NodeProto]:
    """The function's nodes, with the call's attributes in place of references to them."""
    given = {
        attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)
    }
    body = FunctionProto(node=function.node)
    _substitute(body.node, given)
    return list(body.node)


def check_size(nodes: Iterable[NodeProto], functions: Mapping[FunctionKey, FunctionProto]) -> None:
    """Refuse a model that has too many nodes once it is inlined, without inlining it."""
    sizes: dict[tuple[FunctionKey, int], int] = {}

    def count(body: Iterable[NodeProto], depth: int) -> int:
        if depth > MAX_NESTING:
            raise ModelError(
                "The model's functions or subgraphs are recursive, or nested deeper than the "
                f"limit of {MAX_NESTING}."
            )
        total = 0
        for node in body:
            total += 1 + sum(count(graph.node, depth + 1) for graph in subgraphs(node))
            if functions and (key := key_of(node)) in functions:
                if (key, depth) not in sizes:
                    sizes[key, depth] = count(functions[key].node, depth + 1)
                total += sizes[key, depth]
            if total > MAX_NODES:
                raise ModelError(f"The model has more nodes than the limit of {MAX_NODES:,}.")
        return total

    count(nodes, 0)


def _substitute(nodes: Iterable[NodeProto], given: Mapping[str, AttributeProto]) -> None:
    for node in nodes:
        for graph in subgraphs(node):
            _substitute(graph.node, given)
        for attribute in list(node.attribute):
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                node.attribute.remove(attribute)
