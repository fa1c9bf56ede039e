"""tunecli as an ONNX backend. It raises rather than fall back, so only generated code runs."""

import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TypeProto, defs, helper
from onnx.backend import base

from tunecli.compiler.compile import compile_program
from tunecli.errors import InputError, TargetError
from tunecli.graph.loading.inputs.static_inputs import deciding_inputs
from tunecli.graph.loading.load import load_graph
from tunecli.graph.nodes import Graph
from tunecli.graph.pipeline import prepare as prepare_program
from tunecli.graph.program import FallbackStep
from tunecli.ops.task import Array
from tunecli.runtime.inputs import wrong_inputs
from tunecli.runtime.model import Model
from tunecli.targets.parse import parse_target
from tunecli.targets.target import Target

__all__ = [
    "Backend",
    "BackendRep",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]

_KEPT_MODELS = 8


class BackendRep(base.BackendRep):
    """A model that is compiled at once if its shapes are fixed, and otherwise when it is run.

    Then it is compiled for the shapes that it is given. Where only a constant has generated code,
    as for a reduction's axes, it is also compiled for the values of those inputs.
    """

    def __init__(self, model: ModelProto, target: Target) -> None:
        self._proto, self._target = model, target
        graph = model.graph
        weights = {tensor.name for tensor in graph.initializer}
        weights |= {tensor.values.name for tensor in graph.sparse_initializer}
        inputs = [value for value in graph.input if value.name not in weights]
        self._names = tuple(value.name for value in inputs)
        self._outputs = [value.name for value in graph.output]
        self._bound: set[str] = set()
        self._models: dict[Hashable, Model] = {}
        self._compiling = threading.Lock()
        self._static: Model | None = None
        self._dynamic = {value.name for value in inputs if _is_dynamic(value.type)}
        # Import refuses an input that is no tensor, whatever the shapes of the others.
        if not self._dynamic or not all(value.type.HasField("tensor_type") for value in inputs):
            self._static = self._generated(load_graph(model))

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by position or by name, for inputs in a list or a dict."""
        feed = self._feed(inputs)
        model = self._static or self._specialised({name: np.asarray(feed[name]) for name in feed})
        data = {tensor.name: feed[tensor.name] for tensor in model.get_inputs()}
        return base.namedtupledict("Outputs", self._outputs)(*model.run(self._outputs, data))

    def _feed(self, inputs: Any) -> dict[str, Any]:
        if isinstance(inputs, Mapping):
            if inputs.keys() != set(self._names):
                raise wrong_inputs(inputs, self._names)
            return dict(inputs)
        arrays = [inputs] if isinstance(inputs, np.ndarray | np.generic) else list(inputs)
        if len(arrays) != len(self._names):
            raise InputError(
                f"the model takes {len(self._names)} inputs and {len(arrays)} were given; "
                f"pass {', '.join(self._names) or 'none'}"
            )
        return dict(zip(self._names, arrays, strict=True))

    def _specialised(self, feed: Mapping[str, Array]) -> Model:
        with self._compiling:
            model = self._models.pop(self._key(feed), None) or self._compile(feed)
            self._models[self._key(feed)] = model
            if len(self._models) > _KEPT_MODELS:
                del self._models[next(iter(self._models))]
            return model

    def _key(self, feed: Mapping[str, Array]) -> Hashable:
        return tuple(
            (feed[name].shape, feed[name].dtype, name in self._bound and feed[name].tobytes())
            for name in self._names
        )

    def _compile(self, feed: Mapping[str, Array]) -> Model:
        while True:
            shapes = {name: feed[name].shape for name in self._dynamic - self._bound}
            constants = {name: feed[name].copy() for name in self._bound}
            if model := self._generated(load_graph(self._proto, shapes, constants=constants)):
                return model

    def _generated(self, graph: Graph) -> Model | None:
        """None once more inputs are marked to be bound, which may then do away with a fallback."""
        program = prepare_program(graph, self._target)
        falls_back = any(isinstance(step, FallbackStep) for step in program.steps)
        if falls_back and (more := deciding_inputs(graph)):
            self._bound |= more
            return None
        return compile_program(program, self._target, fallback=False)


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Only the device is looked at. `prepare` and `run` say why a model is refused."""
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Compile with default kernels. `threads` may be given."""
        if not cls.supports_device(device):
            raise TargetError(f"the backend runs on the CPU, not on {device}; use tunecli.compile")
        return BackendRep(model, parse_target("llvm", kwargs.get("threads")))

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node, in the newest opset unless `opset_version` is given."""
        names = [name for name in node.input if name]
        pairs = inputs.items() if isinstance(inputs, Mapping) else zip(names, inputs, strict=False)
        feed = {name: np.asarray(value) for name, value in pairs}
        graph = helper.make_graph(
            [node],
            node.op_type,
            [
                helper.make_tensor_value_info(
                    name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
                )
                for name, array in feed.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        version = kwargs.get("opset_version", defs.onnx_opset_version())
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", version)])
        return cls.prepare(model, device, **kwargs).run(feed)


def _is_dynamic(kind: TypeProto) -> bool:
    tensor = kind.tensor_type
    sizes = tensor.shape.dim
    fixed = all(size.HasField("dim_value") and size.dim_value >= 0 for size in sizes)
    return not (tensor.HasField("shape") and fixed)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
