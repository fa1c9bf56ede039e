"""An ONNX model as a graph."""

import logging
import shlex
from collections.abc import Collection, Mapping
from types import MappingProxyType

import onnx
from onnx import ModelProto

from tunecli.errors import ModelError, UnsupportedError
from tunecli.graph.limits import check_shape
from tunecli.graph.loading import functions
from tunecli.graph.loading.inputs.axes import Declared
from tunecli.graph.loading.inputs.binding import bind_shapes, chosen_ranges
from tunecli.graph.loading.inputs.branches import input_axes
from tunecli.graph.loading.inputs.declared import describe_model, input_dtype, model_inputs
from tunecli.graph.loading.inputs.flags import Dims
from tunecli.graph.loading.onnx_file import ModelSource, open_model
from tunecli.graph.loading.reader import Reader, Scope
from tunecli.graph.loading.shapes.solve import Solution, solve_ranges
from tunecli.graph.nodes import Graph, TensorType
from tunecli.graph.passes.editor import remove_dead_code
from tunecli.graph.semantics.protos import NEWEST_OPSET, describe, refuse
from tunecli.graph.semantics.tensors import TensorReader
from tunecli.ops.task import Array, Shape
from tunecli.sizes import symbols_in

_log = logging.getLogger(__name__)

_MOST_IMPORTS = 4


def load_graph(
    source: ModelSource,
    input_shapes: Mapping[str, Shape] | None = None,
    dims: Dims | None = None,
    constants: Mapping[str, Array] | None = None,
    *,
    open_axes: bool = False,
    typical: Mapping[str, int] = MappingProxyType({}),
    fed: Collection[str] = (),
    redeclared: Mapping[str, Declared] = MappingProxyType({}),
) -> Graph:
    """Import a model. `constants` gives values to inputs, which then are inputs no more.

    `fed` names inputs that have a default and are to be inputs all the same. `open_axes` and
    `typical` are as for `bind_shapes`. `redeclared` gives inputs other axes than the file has.
    """
    opened = open_model(source)
    model, path = opened.proto, opened.path
    functions.check_size(model.graph.node, functions.by_key(model.functions))
    if not model.graph.output:
        raise ModelError("The model has no outputs. Export it again.")
    opsets, constants, tensors = _checked_opsets(model), constants or {}, TensorReader(path)
    inputs = model_inputs(model, constants, fed)
    constants = {**constants, **{name: w for name, w in opened.weights.items() if name not in fed}}
    axes = input_axes(model.graph, inputs, redeclared)
    chosen = chosen_ranges(axes.declared, dims or {})

    def imported(sizes: Solution) -> tuple[Graph, Solution]:
        reader = Reader(tensors, model.functions, sizes, axes.ties)
        for value in inputs:
            shape = sizes.inputs[value.name]
            check_shape(shape, f"The input {value.name!r}")
            reader.importer.add_input(value.name, TensorType(shape, input_dtype(value)))
        values = {value.name: value.name for value in inputs}
        values |= {name: reader.importer.add_constant(name, one) for name, one in constants.items()}
        graph = _read(reader, model, Scope(values, opsets), {*fed, *opened.weights})
        return graph, solve_ranges(graph, reader.importer.broadcasts, sizes, chosen)

    sizes = Solution(
        bind_shapes(axes.declared, input_shapes or {}, dims or {}, open_axes, typical, axes.renamed)
    )
    for _ in range(_MOST_IMPORTS):
        graph, solved = imported(sizes)
        if sizes == (sizes := solved):
            break
    _warn_of_open_ranks(graph)
    graph.description = describe_model(model)
    return graph


def _read(reader: Reader, model: ModelProto, scope: Scope, given: Collection[str]) -> Graph:
    """The initializers that are `given` are in the scope already."""
    try:
        results = reader.read_graph(model.graph, scope, given)
    except ModelError:
        if not reader.refusals:
            raise
    refuse(reader.refusals)
    if not all(results):
        raise ModelError("An output of the model has no name. Export it again.")
    graph = reader.importer.graph
    graph.outputs = dict(zip((value.name for value in model.graph.output), results, strict=True))
    remove_dead_code(graph)
    return graph


def _checked_opsets(model: ModelProto) -> dict[str, int]:
    opsets = functions.opsets_of(model.opset_import) or {"": 1}
    if opsets.get("", 0) > NEWEST_OPSET:
        raise UnsupportedError(
            f"The model uses opset {opsets['']}, and the installed onnx {onnx.__version__} knows "
            f"opsets up to {NEWEST_OPSET}. Upgrade onnx, or export the model at an older opset."
        )
    return opsets


def _warn_of_open_ranks(graph: Graph) -> None:
    given = set(symbols_in(tuple(map(graph.shape, graph.inputs))))
    for node in graph.nodes:
        if node.is_a("Squeeze") and not node.input(1):
            causes = [one for one in symbols_in(graph.types[node.inputs[0]].shape) if one in given]
            if causes:
                _log.warning(
                    "%s drops every axis of size 1, so its rank depends on %s, and what follows "
                    "has no generated code. To avoid that, give %s.",
                    describe(node),
                    " and ".join(symbol.name for symbol in causes),
                    " ".join(f"--dim {shlex.quote(f'{symbol.name}=N')}" for symbol in causes),
                )
