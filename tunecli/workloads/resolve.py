"""What a workload's name stands for: a file, a built-in network or an operator."""

import os
from collections.abc import Mapping

from tunecli.errors import ModelError, UsageError
from tunecli.graph.loading.input_shapes import parse_input_shapes
from tunecli.graph.loading.load import load_graph
from tunecli.graph.pipeline import prepare
from tunecli.graph.program import Program
from tunecli.suggestions import suggestion
from tunecli.targets.target import Target
from tunecli.workloads.builtin import BUILTIN_NAMES, builtin_network
from tunecli.workloads.operator_spec import is_spec, spec_graph


def load_program(
    workload: str, input_shapes: str | None, dims: Mapping[str, int], target: Target
) -> Program:
    """A file goes ahead of a built-in network or an operator of the same name."""
    name = workload.strip().lower()
    shapes = None if input_shapes is None else parse_input_shapes(input_shapes)
    if not os.path.isfile(workload) and name in BUILTIN_NAMES:
        graph = builtin_network(name).graph(shapes, dims)
    elif not os.path.isfile(workload) and is_spec(workload):
        if shapes or dims:
            raise UsageError(f"{workload} has its shapes in it; leave out --input-shapes and --dim")
        graph = spec_graph(workload, target)
    elif not os.path.exists(workload) and not os.path.dirname(workload):
        raise ModelError(
            f"{workload} does not exist.{suggestion(workload, BUILTIN_NAMES)} Name an ONNX file, "
            f"a built-in network ({', '.join(BUILTIN_NAMES)}), or an operator such as "
            "matmul:m=128,k=384,n=1536."
        )
    else:
        graph = load_graph(workload, shapes, dims)
    return prepare(graph, target)


def workload_text(workload: str | os.PathLike[str]) -> str:
    if not isinstance(workload, str | os.PathLike):
        raise UsageError(
            f"a workload is a path, a built-in network or a spec, not a {type(workload).__name__}; "
            "save a model with onnx.save, and give its path"
        )
    return os.fspath(workload)


def workload_name(workload: str | os.PathLike[str]) -> str:
    """A file's path is made absolute, so that `resume` works from any folder."""
    text = workload_text(workload)
    return os.path.abspath(text) if os.path.isfile(text) else text
