"""What a workload's name stands for: a file, a built-in network or an operator."""

import os
from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import TypeAlias

from tunecli.errors import ModelError, UsageError
from tunecli.graph.loading.inputs.axes import named_axes
from tunecli.graph.loading.inputs.branches import input_axes
from tunecli.graph.loading.inputs.declared import input_dtype, model_inputs
from tunecli.graph.loading.inputs.flags import Dims, parse_input_shapes
from tunecli.graph.loading.load import load_graph
from tunecli.graph.loading.onnx_file import ModelSource, open_model
from tunecli.graph.passes.last_logits import keep_last_logits
from tunecli.graph.pipeline import prepare
from tunecli.graph.precision.scores import expose_scores
from tunecli.graph.program import Program
from tunecli.suggestions import suggestion
from tunecli.targets.target import Target
from tunecli.workloads.builtin import BUILTIN_NAMES, builtin_network
from tunecli.workloads.fallbacks import refuse_unrunnable
from tunecli.workloads.operator_spec import Spec, is_spec, parse_spec, spec_graph, spec_network
from tunecli.workloads.seeded_network import Network

Workload: TypeAlias = ModelSource
"""A file, a model in memory, the name of a built-in network, or an operator's spec."""


def load_program(
    workload: Workload,
    input_shapes: str | None,
    dims: Dims,
    target: Target,
    *,
    open_axes: bool = False,
    typical: Mapping[str, int] = MappingProxyType({}),
    fed: Collection[str] = (),
    scores: bool = False,
    last_logits: bool = False,
    any_sizes: bool = False,
) -> Program:
    """`scores` adds outputs with those behind labels. The keywords before it are `load_graph`'s.

    With `any_sizes`, a loader that was bound to sizes gives the model with its axes open.
    """
    if any_sizes:
        input_shapes, dims, open_axes = None, {}, True
    shapes = None if input_shapes is None else parse_input_shapes(input_shapes)
    source = _source(workload)
    if isinstance(source, Spec):
        if shapes or dims:
            raise UsageError(
                f"{workload!s} has its shapes in it; leave out --input-shapes and --dim"
            )
        graph = spec_graph(str(workload), target)
    elif isinstance(source, Network):
        graph = source.graph(shapes, dims)
    else:
        graph = load_graph(source, shapes, dims, open_axes=open_axes, typical=typical, fed=fed)
    if scores:
        expose_scores(graph)
    if last_logits:
        keep_last_logits(graph)
    program = prepare(graph, target)
    refuse_unrunnable(program)
    return program


def declared_inputs(workload: Workload) -> dict[str, tuple[tuple[int | str, ...] | None, str]]:
    """Each input's axes, the open ones under the names that `--dim` takes, and its dtype."""
    source = _source(workload)
    source = spec_network(source) if isinstance(source, Spec) else source
    model = (
        source.model() if isinstance(source, Network) else open_model(source, weights=False).proto
    )
    inputs = model_inputs(model)
    declared = input_axes(model.graph, inputs).declared
    return {
        value.name: (named_axes(value.name, declared[value.name]), input_dtype(value))
        for value in inputs
    }


def _source(workload: Workload) -> Network | Spec | ModelSource:
    """A file goes ahead of a built-in network or an operator of the same name."""
    if not isinstance(workload, str) or os.path.isfile(workload):
        return workload
    if workload.strip().lower() in BUILTIN_NAMES:
        return builtin_network(workload)
    if is_spec(workload):
        return parse_spec(workload)
    if not os.path.exists(workload) and not os.path.dirname(workload):
        raise ModelError(
            f"{workload} does not exist.{suggestion(workload, BUILTIN_NAMES)} Name an ONNX file, "
            f"a built-in network ({', '.join(BUILTIN_NAMES)}), or an operator such as "
            "matmul:m=128,k=384,n=1536."
        )
    return workload


def workload_text(workload: str | os.PathLike[str]) -> str:
    if not isinstance(workload, str | os.PathLike):
        raise UsageError(
            f"a workload is a path, a built-in network, a spec or an ONNX model, not a "
            f"{type(workload).__name__}; export the model to ONNX, and give the result"
        )
    return os.fspath(workload)


def workload_name(workload: str | os.PathLike[str]) -> str:
    """A file's path is made absolute, so that `resume` works from any folder."""
    text = workload_text(workload)
    return os.path.abspath(text) if os.path.isfile(text) else text
