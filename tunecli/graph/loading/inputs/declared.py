"""What a model declares: its inputs, those of them that have a default, and its metadata."""

from collections.abc import Collection

from onnx import ModelProto, TensorProto, TypeProto, ValueInfoProto

from tunecli.errors import ModelError, UnsupportedError, UsageError
from tunecli.graph.loading.inputs.axes import declared_axes
from tunecli.graph.nodes import OPAQUE, Description, TensorType
from tunecli.graph.semantics.tensors import dtype_name

# Before this version of the format, every weight had to be listed as an input.
_DEFAULTS_SINCE = 4
_NO_VERSION = (1 << 63) - 1
"""What ONNX Runtime reports for a model that has none."""


def model_inputs(
    model: ModelProto, constants: Collection[str] = (), fed: Collection[str] = ()
) -> list[ValueInfoProto]:
    """Those that a call gives: not the `constants`, nor one with a default unless it is `fed`."""
    if unknown := set(fed) - _defaults(model).keys():
        raise UsageError(f"The model has no input {min(unknown)!r} with a default to replace.")
    settled = (_weights(model).keys() - set(fed)) | set(constants)
    inputs = [value for value in model.graph.input if value.name not in settled]
    names = [value.name for value in inputs]
    if not all(names) or len(set(names)) < len(names):
        raise ModelError(
            "The model's inputs do not each have a name of their own. Export it again."
        )
    for value in inputs:
        input_dtype(value)
    return inputs


def input_dtype(value: ValueInfoProto) -> str:
    dtype = dtype_name(value.type.tensor_type.elem_type)
    if dtype == OPAQUE:
        raise UnsupportedError(
            f"The input {value.name!r} is not a tensor of numbers. Strings, sequences, maps and "
            "optionals are not supported as inputs; export the model without that step."
        )
    return dtype


def describe_model(model: ModelProto) -> Description:
    graph, weights, defaults = model.graph, _weights(model), _defaults(model)
    inputs = [value for value in graph.input if value.name in defaults or value.name not in weights]
    return Description(
        {value.name: declared_axes(value) for value in (*graph.output, *inputs)},
        defaults,
        _text(model.producer_name),
        _text(graph.name),
        _text(graph.doc_string),
        _text(model.domain),
        _text(model.doc_string),
        model.model_version if model.HasField("model_version") else _NO_VERSION,
        {_text(entry.key): _text(entry.value) for entry in model.metadata_props},
        {value.name: _spelt(value.type) for value in graph.output if _is_container(value.type)},
        tuple(value.name for value in graph.output),
    )


def _is_container(kind: TypeProto) -> bool:
    return kind.WhichOneof("value") in ("sequence_type", "optional_type", "map_type")


def _spelt(kind: TypeProto) -> str:
    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_spelt(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_spelt(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({_element(kind.map_type.key_type)},{_spelt(kind.map_type.value_type)})"
    return f"tensor({_element(kind.tensor_type.elem_type)})"


def _element(code: int) -> str:
    known = code in TensorProto.DataType.values()
    return TensorProto.DataType.Name(code if known else TensorProto.UNDEFINED).lower()


def _text(value: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="replace")


def _weights(model: ModelProto) -> dict[str, TensorType]:
    dense = ((tensor, tensor.dims) for tensor in model.graph.initializer)
    sparse = ((tensor.values, tensor.dims) for tensor in model.graph.sparse_initializer)
    return {
        tensor.name: TensorType(tuple(shape), dtype_name(tensor.data_type))
        for tensor, shape in (*dense, *sparse)
    }


def _defaults(model: ModelProto) -> dict[str, TensorType]:
    weights = _weights(model) if model.ir_version >= _DEFAULTS_SINCE else {}
    return {value.name: weights[value.name] for value in model.graph.input if value.name in weights}
