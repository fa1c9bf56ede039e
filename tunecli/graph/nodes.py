"""A model as the passes see it: typed values, NumPy constants, and nodes in running order."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from tunecli.ops.conditions import Condition
from tunecli.ops.task import Array, Shape, Task
from tunecli.sizes import Symbol

FUSED_DOMAIN = "tunecli"
TASK_DTYPES = ("float32", "float16")
OPAQUE = "object"
"""The dtype of what is no numeric tensor: strings, sequences, optionals and maps."""


@dataclass(frozen=True)
class TensorType:
    shape: Shape | None
    """ONNX's logical shape, or None where not even the rank is known."""
    dtype: str
    """NumPy's name (ml_dtypes' for bfloat16 and the narrow types), or `OPAQUE`."""
    proto: bytes = b""
    """The serialised TypeProto of a sequence, optional or map."""

    @classmethod
    def of(cls, array: Array) -> "TensorType":
        return cls(array.shape, OPAQUE if array.dtype.kind in "OSU" else array.dtype.name)


@dataclass(frozen=True, eq=False)
class Node:
    """An ONNX operator, or a fused node that stands for a task.

    A fused node has `FUSED_DOMAIN` and a `task`, and its inputs are in the order of the task's
    operands. Its values keep their logical shapes; lowering chooses the task's strides and layout.

    - `Conv`: `x` is `[batch, ci, *size]`. The residual and the output are `[batch, co, *out]`.
    - `Matmul`: `x` is `[..., k]` with `m` rows in all. The residual and the output are `[..., n]`.
    - `BatchMatmul`: `a` and `b` have at least two axes and broadcast to the task's batch. Either
      may be a constant. The residual and the output are `[*batch, m, n]`.
    - `Attention`: `q`, `k`, `v` and the output are `[batch, head, position, depth]`. The mask has
      four axes and broadcasts to `[batch, head, query, key]`. Any of them may be a constant.

    `Stretch`, in `FUSED_DOMAIN`, is an `Expand` that keeps the rank. Each open axis that it changes
    is, in any one call, either 1 or the output's size already.

    Three nodes steer a run. Their bodies are graphs of their own, which share only the symbols.
    An `If` or `Loop` without bodies is ONNX's own, for the fallback.

    - `ReadSize`, in `FUSED_DOMAIN`, has no outputs. It sets the one symbol that it `binds` from
      its input, which is one int64 and may be in `Graph.sizes` or `Graph.constants`.
    - `If` reads `(condition, *outer)`. Its bodies, then and else, each take `outer` and give its
      outputs. Each body sets the symbols that the node `binds`, which makes the shapes equal.
    - `Loop` reads `(trips, condition, *carried, *outer)` and gives `(*carried, *stacked)`. `trips`
      is one known size. The condition may be left out, and then all the trips are made. The body
      takes `(*carried, *outer)` and gives `(condition, *carried, *rows)`; the attribute `carried`
      counts them. The first symbol that it `binds` is the trip's number in the body, and the number
      of trips made afterwards. Any others are axes of carried values, which are set before the
      loop and again from each trip's results. A stacked output is `[trips, *row]`, and is not
      defined past the trips made.
    """

    op_type: str
    inputs: tuple[str, ...]
    """An empty name is an optional input that was left out."""
    outputs: tuple[str, ...]
    """An empty name is an optional output that nothing wants."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Numbers, strings, tuples, arrays and GraphProtos, with the schema's defaults filled in."""
    name: str = ""
    opset: int = 0
    """The version of its domain in which to read it. Old signatures are brought up to date."""
    domain: str = ""
    captures: Mapping[str, str] = field(default_factory=dict)
    """Each name that its subgraphs take from outside, with the value that the name stands for."""
    origins: tuple[str, ...] = ()
    """The operators of the user's model that it computes, where that is not just `op_type`."""
    task: Task | None = None
    binds: tuple[Symbol, ...] = ()
    """The symbols that get their values when it runs, such as the length of NonZero's output.

    Such a node is never dead, and no node after it may be moved ahead of it.
    """
    bodies: tuple["Graph", ...] = ()
    opsets: Mapping[str, int] = field(default_factory=dict)
    """The versions of the other domains in the subgraphs among its attributes."""

    @property
    def op_types(self) -> tuple[str, ...]:
        return self.origins or (self.op_type,)

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """Every value that it depends on."""
        return tuple(name for name in (*self.inputs, *self.captures.values()) if name)

    @property
    def output(self) -> str:
        return self.outputs[0]

    @property
    def is_size_read(self) -> bool:
        return self.domain == FUSED_DOMAIN and self.op_type == "ReadSize"

    @property
    def is_stretch(self) -> bool:
        return self.domain == FUSED_DOMAIN and self.op_type == "Stretch"

    def input(self, position: int) -> str:
        """The input at a position, or an empty name if it was left out."""
        return self.inputs[position] if position < len(self.inputs) else ""

    def is_a(self, *op_types: str) -> bool:
        """Whether it is one of these standard operators."""
        return not self.domain and self.op_type in op_types


@dataclass(frozen=True)
class Description:
    """What a model says of itself, for those who ask a session. It changes no result."""

    axes: Mapping[str, tuple[int | str | None, ...] | None] = field(default_factory=dict)
    """Each input's and output's axes as the file has them: fixed, named or unknown."""
    defaults: Mapping[str, TensorType] = field(default_factory=dict)
    """The inputs that have a default, and that a caller may therefore feed or leave out."""
    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = 0
    custom_metadata: Mapping[str, str] = field(default_factory=dict)
    types: Mapping[str, str] = field(default_factory=dict)
    """Of the outputs that are no tensors, in ONNX's spelling: `seq(map(int64,tensor(float)))`."""
    outputs: tuple[str, ...] = ()
    """Their names in the file's order, where one may be listed twice."""


@dataclass
class Graph:
    """Every value is an input, a constant, a table of sizes, or the output of exactly one node."""

    nodes: list[Node] = field(default_factory=list)
    inputs: tuple[str, ...] = ()
    outputs: dict[str, str] = field(default_factory=dict)
    """The model's output names, in order, each with its value, which may be any value at all."""
    types: dict[str, TensorType] = field(default_factory=dict)
    constants: dict[str, Array] = field(default_factory=dict)
    """Never written to. They may be transposed, broadcast or memory-mapped views."""
    sizes: dict[str, Array] = field(default_factory=dict)
    """The results of shape arithmetic: small arrays of objects, each a `Size`, not all fixed.

    Their integer type is in `types`.
    """
    conditions: list[Condition] = field(default_factory=list)
    """What was assumed of the sizes. Each is to be checked as soon as its symbols are set."""
    description: Description = Description()
    exact_outputs: frozenset[str] = frozenset()
    """The output names of a body whose values reach a comparison or a rounding outside it."""

    def known(self, value: str) -> Array | None:
        """The elements of a constant or of a table of sizes."""
        return self.constants.get(value, self.sizes.get(value))

    def shape(self, value: str) -> Shape:
        """The shape of a value whose rank is known."""
        shape = self.types[value].shape
        if shape is None:
            raise ValueError(f"the shape of {value} depends on the data")
        return shape

    def size(self, value: str) -> int:
        return math.prod(self.shape(value))

    def is_static(self, node: Node) -> bool:
        """Whether all that a node reads and writes are numeric tensors of known rank."""
        types = (self.types[name] for name in (*node.reads, *node.outputs) if name)
        return all(kind.shape is not None and kind.dtype != OPAQUE for kind in types)

    def new_value(self, hint: str, kind: TensorType) -> str:
        """Declare a value under a name that no other has."""
        name, number = hint, len(self.types)
        while not name or name in self.types:
            name, number = f"{hint}~{number}", number + 1
        self.types[name] = kind
        return name

    def new_constant(self, hint: str, array: Array) -> str:
        name = self.new_value(hint, TensorType.of(array))
        self.constants[name] = array
        return name

    def new_sizes(self, hint: str, sizes: Any, dtype: str = "int64") -> str:
        """Declare a size, or a list or array of them. It is a constant if all of them are fixed."""
        array = np.array(sizes, object)
        if all(isinstance(size, int) for size in array.flat):
            return self.new_constant(hint, array.astype(dtype))
        name = self.new_value(hint, TensorType(array.shape, dtype))
        self.sizes[name] = array
        return name

    def copy(self) -> "Graph":
        """A graph that passes can change without touching this one. The arrays are shared."""
        return Graph(
            [
                replace(node, bodies=tuple(map(Graph.copy, node.bodies))) if node.bodies else node
                for node in self.nodes
            ],
            self.inputs,
            dict(self.outputs),
            dict(self.types),
            dict(self.constants),
            dict(self.sizes),
            list(self.conditions),
            self.description,
            self.exact_outputs,
        )
