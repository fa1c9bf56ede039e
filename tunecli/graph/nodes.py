"""A model as the passes see it: typed values, NumPy constants, and nodes in running order."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tunecli.ops.task import Array, Shape, Task

FUSED_DOMAIN = "tunecli"
TASK_DTYPES = ("float32", "float16")
OPAQUE = "object"
"""The dtype of what is no numeric tensor: strings, sequences, optionals and maps."""


@dataclass(frozen=True)
class TensorType:
    shape: Shape | None
    """ONNX's logical shape, or None where it depends on the data."""
    dtype: str
    """NumPy's name (ml_dtypes' for bfloat16 and the narrow types), or `OPAQUE`."""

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

    @property
    def op_types(self) -> tuple[str, ...]:
        return self.origins or (self.op_type,)

    @property
    def reads(self) -> tuple[str, ...]:
        """Every value that it depends on."""
        return tuple(name for name in (*self.inputs, *self.captures.values()) if name)

    @property
    def output(self) -> str:
        return self.outputs[0]

    def input(self, position: int) -> str:
        """The input at a position, or an empty name if it was left out."""
        return self.inputs[position] if position < len(self.inputs) else ""

    def is_a(self, *op_types: str) -> bool:
        """Whether it is one of these standard operators."""
        return not self.domain and self.op_type in op_types


@dataclass
class Graph:
    """Every value is an input, a constant, or the output of exactly one node."""

    nodes: list[Node] = field(default_factory=list)
    inputs: tuple[str, ...] = ()
    outputs: dict[str, str] = field(default_factory=dict)
    """The model's output names, in order, each with its value, which may be any value at all."""
    types: dict[str, TensorType] = field(default_factory=dict)
    constants: dict[str, Array] = field(default_factory=dict)
    """Never written to. They may be transposed, broadcast or memory-mapped views."""

    def shape(self, value: str) -> Shape:
        """The shape of a value that is known to have a static one."""
        shape = self.types[value].shape
        if shape is None:
            raise ValueError(f"the shape of {value} depends on the data")
        return shape

    def size(self, value: str) -> int:
        return math.prod(self.shape(value))

    def is_static(self, node: Node) -> bool:
        """Whether all that a node reads and writes are numeric tensors of known shape."""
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

    def copy(self) -> "Graph":
        """A graph that passes can change without touching this one. The arrays are shared."""
        return Graph(
            list(self.nodes),
            self.inputs,
            dict(self.outputs),
            dict(self.types),
            dict(self.constants),
        )
