"""Walking the graph: each node becomes a lazy tensor, a kernel or a fallback step."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from tunecli.errors import ModelError, TunecliError
from tunecli.graph.exactness import exact_values
from tunecli.graph.lowering.expression import constant, rounded_to_half, walk
from tunecli.graph.lowering.fused import lower_fused
from tunecli.graph.lowering.naming import VIEWS
from tunecli.graph.lowering.operators.views import stretch
from tunecli.graph.lowering.program_builder import ProgramBuilder
from tunecli.graph.lowering.rules import DTYPES, RULES, Call
from tunecli.graph.lowering.sharing import shared_values
from tunecli.graph.lowering.tensor import Tensor, natural_order, row_major, strided
from tunecli.graph.nodes import Graph, Node
from tunecli.graph.program import Buffer, FallbackStep, Program
from tunecli.graph.semantics.evaluate import standalone_model
from tunecli.graph.semantics.protos import DeclinedError
from tunecli.sizes import UndecidedError
from tunecli.targets.target import Target

_log = logging.getLogger(__name__)

_LARGEST_EXPRESSION = 96
"""Fusion stops here, so that no kernel takes LLVM long."""
_LONGEST_CHAIN = 24
"""And here, since reading a lazy tensor recurses through each of its nodes."""
_ON_BITS = ("Cast", "Concat", "ConstantOfShape", "Gather", "If", "Loop", "Reshape")
"""The operators whose rules are right for bfloat16. A pass widens it for the others."""
_NAMED_VIEWS = 4
_IDENTITY_OPSET = 21


def lower(graph: Graph, target: Target) -> Program:
    """The steps that compute a graph. The graph is left as it was."""
    kinds = {name: graph.types[name] for name in graph.inputs}
    builder = ProgramBuilder(
        (Buffer(name, "input", kind.shape, kind.dtype) for name, kind in kinds.items()),
        target,
    )
    lowering = _Lowering(graph, builder)
    lowering.buffers = {name: name for name in graph.inputs}
    lowering.run()
    outputs = {name: lowering.output(name, value) for name, value in graph.outputs.items()}
    return replace(builder.finish(outputs), description=graph.description)


class _Lowering:
    """Of one graph: the model's own, or the body of a branch or a loop."""

    def __init__(self, graph: Graph, builder: ProgramBuilder) -> None:
        self.graph = graph
        self.builder = builder
        self.shared = shared_values(graph)
        self.exact = exact_values(graph)
        self.tensors: dict[str, Tensor] = {}
        self.buffers: dict[str, str] = {}
        """The values that arrive whole: inputs, and the results of fallback steps."""

    def run(self) -> None:
        self.builder.steps.assume(self.graph.conditions, self.builder.node.name)
        # What is assumed of a size that a loop changes is assumed of its last value.
        last_to_set = {symbol: node for node in self.graph.nodes for symbol in node.binds}
        for node in self.graph.nodes:
            self.builder.node = node
            try:
                self._generate(node)
            except (DeclinedError, UndecidedError) as error:
                _log.debug("%s falls back: %r", node.name, error)
                self._fall_back(node)
            except TunecliError:
                raise
            except Exception as error:
                error.add_note(
                    f"This is a fault in tunecli, not in the model: it was lowering {node.op_type} "
                    f"(node {node.name!r}). Please report it."
                )
                raise
            if final := [symbol for symbol in node.binds if last_to_set[symbol] is node]:
                self.builder.steps.bind(final, node.name)

    def _body(self, graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        node, body = self.builder.node, _Lowering(graph, self.builder)
        body.tensors = dict(zip(graph.inputs, inputs, strict=True))
        body.run()
        self.builder.node = node
        return [body._tensor(value) for value in graph.outputs.values()]

    def _is_tensor(self, name: str) -> bool:
        kind = self.graph.types[name]
        return kind.shape is not None and kind.dtype in (*DTYPES, "bfloat16")

    def _tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            if name in self.graph.constants:
                self.tensors[name] = self.builder.constant(self.graph.constants[name])
            elif name in self.graph.sizes:
                dtype = self.graph.types[name].dtype
                self.tensors[name] = self.builder.sizes(self.graph.sizes[name], dtype)
            else:
                self.tensors[name] = self.builder.whole(self.buffers[name])
        return self.tensors[name]

    def _generate(self, node: Node) -> None:
        exact = not self.exact.isdisjoint(node.outputs)
        call = Call(node, self.graph, self.builder, self._tensor, self._body, exact)
        if node.task is not None:
            self.tensors.update(zip(node.outputs, lower_fused(call), strict=True))
            return
        if node.is_stretch:
            self.tensors[node.output] = self._adopt(node.output, stretch(call), node, call.nodes)
            return
        if node.is_size_read:
            (source,) = [call.lazy(0)] if call.known(0) is None else call.static(0) or []
            self.builder.set_size(node.binds[0], source)
            return
        rule = None if node.domain else RULES.get(node.op_type)
        outputs = [name for name in node.outputs if name]
        if rule is None:
            raise DeclinedError
        call.require(all(map(self._is_tensor, (*node.reads, *outputs))))
        dtypes = {self.graph.types[name].dtype for name in (*node.reads, *outputs)}
        call.require("bfloat16" not in dtypes or node.is_a(*_ON_BITS))
        if not node.binds and not any(map(self.graph.size, outputs)):
            self.tensors.update({name: self._empty(name) for name in outputs})
            return
        results = rule.apply(call)
        made = {name: one for name, one in zip(node.outputs, results, strict=False) if name and one}
        call.require(len(made) == len(outputs))
        nodes = call.nodes
        for name, tensor in made.items():
            self.tensors[name] = self._adopt(name, tensor, node, nodes)

    def _empty(self, name: str) -> Tensor:
        dtype = self.graph.types[name].dtype
        return Tensor(self.graph.shape(name), dtype, lambda _: constant(0, dtype))

    def _adopt(self, name: str, result: Tensor, node: Node, nodes: tuple[Node, ...]) -> Tensor:
        kind = self.graph.types[name]
        if (result.shape, result.dtype) != (kind.shape, kind.dtype):
            raise ModelError(
                f"node {node.name} ({node.op_type}) gives {result.dtype}{list(result.shape)}, but "
                f"its output {name} is {kind.dtype}{list(kind.shape or ())}; export the model again"
            )
        tensor = Tensor(result.shape, result.dtype, result, result.pieces, nodes, result.shared)
        if kind.dtype == "float16" and name in self.exact:
            tensor.compute = lambda at: rounded_to_half(result(at))
        if (view := tensor.view) is not None:
            # A view needs none of its history, however long a chain of reshapes led to it.
            tensor.compute = strided(view, tensor.shape, tensor.dtype).compute
            tensor.nodes = tuple(one for one in nodes if one.op_type in VIEWS)[-_NAMED_VIEWS:]
        else:
            size = len(walk(tensor.probe()[1]))
            too_long = len(nodes) > _LONGEST_CHAIN or size > _LARGEST_EXPRESSION
            tensor.shared |= too_long or (name in self.shared and not tensor.cheap)
        is_output = tensor.pieces and name in self.graph.outputs.values()
        if is_output and natural_order(tensor)[-1] == tensor.rank - 1:
            # A decoder's cache: joined once, where the caller gets it and attention reads it.
            self.builder.dense(tensor, row_major(tensor.rank))
        return tensor

    def _fall_back(self, node: Node) -> None:
        model, inputs, outputs = standalone_model(node, self.graph)
        read = tuple(self._own_buffer(name) for name in inputs)
        for name in outputs:
            kind = self.graph.types[name]
            self.buffers[name] = self.builder.new_buffer("temporary", kind.shape, kind.dtype)
        written = tuple(self.buffers[name] for name in outputs)
        self.builder.steps.append(FallbackStep(model, read, written, node.name, node.op_types))

    def _own_buffer(self, name: str) -> str:
        if name in self.buffers:
            return self.buffers[name]
        return self.builder.own_buffer(self._tensor(name))

    def output(self, name: str, value: str) -> str:
        copy = Node("Identity", (value,), (), name=name, opset=_IDENTITY_OPSET)
        self.builder.node = copy
        if self._is_tensor(value):
            return self.builder.output(self._tensor(value))
        buffers = self.builder.buffers
        if value not in self.buffers or buffers[self.buffers[value]].kind != "temporary":
            self.graph = self.graph.copy()
            value = self.graph.new_value(value, self.graph.types[value])
            self._fall_back(replace(copy, outputs=(value,)))
        buffer = self.buffers[value]
        buffers[buffer] = replace(buffers[buffer], kind="output")
        return buffer
