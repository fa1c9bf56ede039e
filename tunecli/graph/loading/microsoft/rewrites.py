"""The table of rewrites, and what a rewrite is given."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from tunecli.graph.loading.control.bodies import is_tensor
from tunecli.graph.loading.emitter import Emitter, cut, reshape
from tunecli.graph.nodes import FUSED_DOMAIN, Node, TensorType
from tunecli.graph.semantics.protos import DeclinedError, describe
from tunecli.graph.semantics.shape_inference import misfit
from tunecli.graph.semantics.tensors import element_type
from tunecli.ops.task import Shape, Task
from tunecli.sizes import UndecidedError

DOMAIN = "com.microsoft"


@dataclass(frozen=True)
class Writer:
    """Adds the nodes that stand for one node: `w.emit("Add", a, b)`."""

    node: Node
    emitter: Emitter

    def emit(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.emitter.emit(self.node, op_type, *inputs, **attributes)

    def task(self, task: Task, inputs: tuple[str, ...], shape: Shape) -> str:
        """Add a node that already stands for a task."""
        like, kind = self.node, type(task).__name__
        y = self.emitter.graph.new_value(like.output, TensorType(shape, task.dtype))
        node = Node(kind, inputs, (y,), {}, like.name, 1, FUSED_DOMAIN, {}, like.op_types, task)
        self.emitter.block.nodes.append(node)
        return y

    def wants(self, position: int) -> bool:
        return any(self.node.outputs[position : position + 1])

    def shape(self, value: str, rank: int | None = None) -> Shape:
        self.require(is_tensor(self.emitter.graph, value))
        shape = self.emitter.graph.shape(value)
        if rank not in (None, len(shape)):
            raise misfit(self.node, self.emitter.graph, f"{value!r} must have {rank} axes")
        return shape

    def dtype(self, value: str) -> str:
        return self.emitter.graph.types[value].dtype

    def integers(self, value: Any) -> str:
        return self.emitter.constant(value)

    def number(self, value: Any, like: str) -> str:
        return self.emitter.constant(value, self.dtype(like))

    def cast(self, value: str, dtype: str) -> str:
        same = self.dtype(value) == dtype
        return value if same else self.emit("Cast", value, to=element_type(dtype))

    def add(self, *terms: str) -> str:
        """The sum of those terms that were not left out."""
        total, *others = filter(None, terms)
        for term in others:
            total = self.emit("Add", total, term)
        return total

    def scaled(self, value: str, factor: float) -> str:
        return value if factor == 1 else self.emit("Mul", value, self.number(factor, value))

    def reshape(self, value: str, *shape: int) -> str:
        return reshape(self.emitter, self.node, value, *shape)

    def transpose(self, value: str, *order: int) -> str:
        return self.emit("Transpose", value, perm=order)

    def cut(self, value: str, axis: int, start: int, length: int) -> str:
        return cut(self.emitter, self.node, value, axis, start, length)

    def count(self, start: int, length: int) -> str:
        return self.emit("Range", *map(self.integers, (start, start + length, 1)))

    def equal(self, left: int, right: int, what: str) -> None:
        if not self.emitter.block.assume.equal(left, right, f"{describe(self.node)} needs {what}"):
            raise misfit(self.node, self.emitter.graph, f"it needs {what}")

    def at_most(self, left: int, right: int, what: str) -> None:
        reason = f"{describe(self.node)} needs {what}"
        if not self.emitter.block.assume.at_most(left, right, reason):
            raise misfit(self.node, self.emitter.graph, f"it needs {what}")

    def require(self, condition: object) -> None:
        if not condition:
            raise DeclinedError


Rewrite: TypeAlias = Callable[..., str | Sequence[str]]
"""Takes a Writer, then the inputs, then the attributes by keyword. It gives the outputs."""
Function = TypeVar("Function", bound=Rewrite)

_REWRITES: dict[tuple[str, str], Rewrite] = {}


def rewrites(*op_types: str, domain: str = DOMAIN) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        _REWRITES.update({(domain, op_type): function for op_type in op_types})
        return function

    return register


def is_rewritten(node: Node) -> bool:
    return (node.domain, node.op_type) in _REWRITES


def rewrite(node: Node, emitter: Emitter) -> Sequence[str] | None:
    """The node's outputs, or None if it has an input, attribute or output that is not covered."""
    function = _REWRITES.get((node.domain, node.op_type))
    if function is None or not all(is_tensor(emitter.graph, name) for name in node.reads):
        return None
    inputs = node.inputs[: max((at + 1 for at, name in enumerate(node.inputs) if name), default=0)]
    signature = inspect.signature(function)
    try:
        call = signature.bind(Writer(node, emitter), *inputs, **node.attributes)
    except TypeError:
        return None
    needed = (name for name, one in signature.parameters.items() if one.default is one.empty)
    if missing := [name for name in needed if call.arguments.get(name) == ""]:
        raise misfit(node, emitter.graph, f"it lacks its input {missing[0]!r}")
    try:
        with emitter.inside(emitter.block.inner()) as block:
            results = function(*call.args, **call.kwargs)
    except (DeclinedError, UndecidedError):
        return None
    results = [results] if isinstance(results, str) else list(results)
    results += [""] * (len(node.outputs) - len(results))
    if any(name and not result for name, result in zip(node.outputs, results, strict=False)):
        return None
    emitter.block.absorb(block)
    return results
