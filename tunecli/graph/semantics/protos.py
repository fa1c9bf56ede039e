"""Nodes to and from ONNX's protos, checked against their schemas."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, defs, helper, numpy_helper

from tunecli.errors import ModelError, UnsupportedError
from tunecli.graph.nodes import Node
from tunecli.graph.semantics.tensors import TensorReader
from tunecli.suggestions import suggestion

NEWEST_OPSET = defs.onnx_opset_version()

_NAMED_NODES = 10


class DeclinedError(Exception):
    """A rule or a rewrite does not cover this use of its operator, which becomes a fallback."""


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def describe(node: Node | NodeProto) -> str:
    """How a message refers to a node."""
    return f"{node.op_type} (node {node.name!r}, domain {node.domain or 'ai.onnx'!r})"


def unrunnable(node: Node | NodeProto, reason: str = "") -> UnsupportedError:
    return UnsupportedError(
        f"The operator {describe(node)} is not supported: nothing here can run it{reason}. "
        "Export the model with standard ONNX operators, and without a runtime's optimisations."
    )


@dataclass(frozen=True)
class Refusal:
    op_type: str
    node: str
    error: UnsupportedError


def refuse(refusals: Iterable[Refusal]) -> None:
    """Raise one error, with a line for each operator, if there are any refusals."""
    by_operator: dict[str, dict[str, Refusal]] = {}
    for refusal in refusals:
        by_operator.setdefault(refusal.op_type, {}).setdefault(refusal.node, refusal)
    lines = []
    for first, *others in (list(nodes.values()) for nodes in by_operator.values()):
        names = ", ".join(repr(other.node) for other in others[:_NAMED_NODES])
        more = f" and {len(others) - _NAMED_NODES:,} more" * (len(others) > _NAMED_NODES)
        lines.append(f"{first.error}{f' The same goes for {names}{more}.' * bool(others)}")
    if lines:
        raise UnsupportedError("\n".join(lines))


@cache
def find_schema(op_type: str, opset: int, domain: str) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op_type, opset, domain)
    except (defs.SchemaError, TypeError):
        return None


def schema_of(node: Node) -> defs.OpSchema:
    schema = find_schema(node.op_type, node.opset, node.domain)
    if schema is None:
        raise unrunnable(node, f" at opset {node.opset}")
    return schema


def with_defaults(node: Node) -> Node:
    defaults = _defaults(schema_of(node))
    if defaults.keys() <= node.attributes.keys():
        return node
    return replace(node, attributes={**defaults, **node.attributes})


@cache
def _defaults(schema: defs.OpSchema) -> Mapping[str, Any]:
    values = {name: attribute.default_value for name, attribute in schema.attributes.items()}
    reader = TensorReader(None)
    return {name: _decode(value, reader) for name, value in values.items() if value.type}


@cache
def _attribute_types(schema: defs.OpSchema) -> Mapping[str, int]:
    kinds: dict[str, Any] = {name: item.type for name, item in schema.attributes.items()}
    return {name: int(kind) for name, kind in kinds.items()}


def decode_attributes(
    proto: NodeProto, schema: defs.OpSchema, reader: TensorReader
) -> dict[str, Any]:
    """The node's attributes with its schema's defaults. One that is unknown is an error."""
    known = _attribute_types(schema)
    values = dict(_defaults(schema))
    for attribute in proto.attribute:
        if attribute.name not in known:
            raise UnsupportedError(
                f"{describe(proto)} has the attribute {attribute.name!r}, which is unknown at its "
                f"opset.{suggestion(str(attribute.name), known)} Ignoring it could change the "
                "result; export the model again."
            )
        if attribute.type != known[attribute.name]:
            wanted = AttributeProto.AttributeType.Name(known[attribute.name]).lower()
            raise ModelError(
                f"The attribute {attribute.name!r} of {describe(proto)} must be {wanted}."
            )
        values[attribute.name] = _decode(attribute, reader)
    for name in _required(schema):
        if name not in values:
            raise ModelError(f"{describe(proto)} lacks its attribute {name!r}.")
    return values


def plain_attributes(proto: NodeProto, reader: TensorReader) -> dict[str, Any]:
    """The attributes of a node that ONNX has no schema for."""
    return {attribute.name: _decode(attribute, reader) for attribute in proto.attribute}


def check_arity(proto: NodeProto, schema: defs.OpSchema) -> None:
    for kind, count, least, most in (
        ("inputs", len(proto.input), schema.min_input, schema.max_input),
        ("outputs", len(proto.output), schema.min_output, schema.max_output),
    ):
        if not least <= count <= most:
            raise ModelError(f"{describe(proto)} cannot have {count} {kind} at its opset.")
    if not all(proto.input):
        for name, formal in zip(proto.input, schema.inputs, strict=False):
            if not name and formal.option != defs.OpSchema.FormalParameterOption.Optional:
                raise ModelError(f"{describe(proto)} lacks its input {formal.name!r}.")


def encode_node(node: Node) -> NodeProto:
    proto = helper.make_node(node.op_type, node.inputs, node.outputs, node.name, domain=node.domain)
    schema = find_schema(node.op_type, node.opset, node.domain)
    types = _attribute_types(schema) if schema else {}
    for name, value in node.attributes.items():
        plain = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        kind: Any = types.get(name)
        proto.attribute.append(helper.make_attribute(name, plain, attr_type=kind))
    return proto


def subgraphs(proto: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in proto.attribute if attribute.HasField("g"))


@cache
def _required(schema: defs.OpSchema) -> tuple[str, ...]:
    return tuple(name for name, attribute in schema.attributes.items() if attribute.required)


def _decode(attribute: AttributeProto, reader: TensorReader) -> Any:
    match attribute.type:
        case AttributeProto.TENSOR:
            return reader.read(attribute.t)
        case AttributeProto.SPARSE_TENSOR:
            return reader.read(attribute.sparse_tensor)
        case AttributeProto.STRING:
            return attribute.s.decode(errors="replace")
        case AttributeProto.STRINGS:
            return tuple(text.decode(errors="replace") for text in attribute.strings)
    value = helper.get_attribute_value(attribute)
    return tuple(value) if isinstance(value, list) else value
