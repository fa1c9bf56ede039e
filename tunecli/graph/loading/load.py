"""An ONNX model as a graph with static shapes."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path

import onnx
from onnx import ModelProto, ValueInfoProto

from tunecli.errors import ModelError, UnsupportedError
from tunecli.graph.limits import check_shape
from tunecli.graph.loading import functions
from tunecli.graph.loading.importer import Importer, Scope
from tunecli.graph.loading.input_shapes import Declared, bind_shapes
from tunecli.graph.loading.onnx_file import read_model
from tunecli.graph.lowering import DIRECT_OPERATORS
from tunecli.graph.nodes import OPAQUE, Graph, Node, TensorType
from tunecli.graph.passes.editor import remove_dead_code
from tunecli.graph.semantics.folding import is_repeatable
from tunecli.graph.semantics.protos import NEWEST_OPSET, is_quantised
from tunecli.graph.semantics.tensors import TensorReader, dtype_name
from tunecli.ops.task import Array, Shape

_log = logging.getLogger(__name__)


def load_graph(
    source: str | os.PathLike[str] | ModelProto,
    input_shapes: Mapping[str, Shape] | None = None,
    dims: Mapping[str, int] | None = None,
    constants: Mapping[str, Array] | None = None,
) -> Graph:
    """Import a model. `constants` gives values to inputs, which then are inputs no more."""
    path = None if isinstance(source, ModelProto) else Path(source)
    model = source if isinstance(source, ModelProto) else read_model(Path(source))
    opsets = _checked_opsets(model)
    functions.check_size(model.graph.node, functions.by_key(model.functions))
    if not model.graph.output:
        raise ModelError("The model has no outputs. Export it again.")

    importer = Importer(TensorReader(path), model.functions, _is_kept_whole)
    constants = constants or {}
    inputs = _inputs(model, constants)
    declared = {value.name: _declared_axes(value) for value in inputs}
    shapes = bind_shapes(declared, input_shapes or {}, dims or {})
    for value in inputs:
        check_shape(shapes[value.name], f"The input {value.name!r}")
        importer.add_input(value.name, TensorType(shapes[value.name], _input_dtype(value)))
    values = {name: name for name in shapes}
    values |= {name: importer.add_constant(name, array) for name, array in constants.items()}

    results = importer.read_graph(model.graph, Scope(values, opsets))
    graph = importer.graph
    graph.outputs = dict(zip((value.name for value in model.graph.output), results, strict=True))
    if not all(results):
        raise ModelError("An output of the model has no name. Export it again.")
    remove_dead_code(graph)
    if any(is_quantised(node.op_type) for node in model.graph.node):
        _log.warning(
            "This is a quantised model. Its integer operators are not tuned, and any task is a "
            "float one between them, so the float32 model will be faster."
        )
    return graph


def _is_kept_whole(node: Node) -> bool:
    """Whether an operator has better code than its function body would give."""
    return node.is_a(*DIRECT_OPERATORS) or not is_repeatable(node)


def _checked_opsets(model: ModelProto) -> dict[str, int]:
    opsets = functions.opsets_of(model.opset_import) or {"": 1}
    if opsets.get("", 0) > NEWEST_OPSET:
        raise UnsupportedError(
            f"The model uses opset {opsets['']}, and the installed onnx {onnx.__version__} knows "
            f"opsets up to {NEWEST_OPSET}. Upgrade onnx, or export the model at an older opset."
        )
    return opsets


def _inputs(model: ModelProto, constants: Mapping[str, Array]) -> list[ValueInfoProto]:
    """The true inputs. Older exporters list the weights among them."""
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}
    weights |= {tensor.values.name for tensor in graph.sparse_initializer}
    weights |= constants.keys()
    inputs = [value for value in graph.input if value.name not in weights]
    names = [value.name for value in inputs]
    if not all(names) or len(set(names)) < len(names):
        raise ModelError(
            "The model's inputs do not each have a name of their own. Export it again."
        )
    for value in inputs:
        _input_dtype(value)
    return inputs


def _input_dtype(value: ValueInfoProto) -> str:
    dtype = dtype_name(value.type.tensor_type.elem_type)
    if dtype == OPAQUE:
        raise UnsupportedError(
            f"The input {value.name!r} is not a tensor of numbers. Strings, sequences, maps and "
            "optionals are not supported as inputs; export the model without that step."
        )
    return dtype


def _declared_axes(value: ValueInfoProto) -> Declared:
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return tuple(
        axis.dim_value
        if axis.HasField("dim_value") and axis.dim_value >= 0
        else axis.dim_param or None
        for axis in tensor.shape.dim
    )
