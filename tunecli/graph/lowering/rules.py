"""The table of operators, and what an operator's rule is given."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tunecli.graph.lowering.expression import Expr, cast
from tunecli.graph.lowering.indices import Indices
from tunecli.graph.lowering.nests import Statement
from tunecli.graph.lowering.program_builder import ProgramBuilder
from tunecli.graph.lowering.tensor import Order, Tensor, strided
from tunecli.graph.nodes import Graph, Node
from tunecli.graph.semantics.protos import DeclinedError
from tunecli.graph.semantics.shape_inference import misfit
from tunecli.graph.semantics.validation import broadcasts_to
from tunecli.ops.conditions import Condition
from tunecli.ops.task import Array, Shape
from tunecli.sizes import Size, at_most, minimum

# fmt: off
DTYPES = (
    "float16", "float32", "float64", "int8", "int16", "int32", "int64",
    "uint8", "uint16", "uint32", "uint64", "bool",
)
# fmt: on


@dataclass(frozen=True)
class Call:
    """One node being lowered."""

    node: Node
    graph: Graph
    builder: ProgramBuilder
    tensors: Callable[[str], Tensor]
    lower_body: Callable[[Graph, Sequence[Tensor]], list[Tensor]]
    """Adds the steps of a branch or a loop, and gives its outputs."""
    exact: bool = False
    """Its result reaches a comparison or a rounding, so a quotient may not become a product."""

    def has(self, position: int) -> bool:
        return bool(self.node.input(position))

    def wants(self, position: int) -> bool:
        return position < len(self.node.outputs) and bool(self.node.outputs[position])

    def shape(self, position: int = 0) -> Shape:
        """Of an input."""
        return self.graph.shape(self.node.inputs[position])

    @property
    def output_shape(self) -> Shape:
        return self.graph.shape(self.node.output)

    @property
    def output_dtype(self) -> str:
        return self.graph.types[self.node.output].dtype

    def lazy(self, position: int) -> Tensor:
        """An input as it is, for a rule that reads each element once and in any order."""
        tensor = self.tensors(self.node.inputs[position])
        return self.builder.store(tensor) if tensor.shared else tensor

    def input(self, position: int) -> Tensor:
        """An input with no reduction in it, for a rule that reads each element about once."""
        tensor = self.lazy(position)
        return self.builder.store(tensor) if tensor.reduces else tensor

    def stored(self, position: int) -> Tensor:
        """An input that is cheap to read many times."""
        return self.reusable(self.lazy(position))

    def reusable(self, tensor: Tensor) -> Tensor:
        tensor.nodes = tensor.nodes or (() if tensor.cheap else self.nodes)
        return tensor if tensor.cheap else self.builder.store(tensor)

    def parameter(self, position: int, shape: Shape) -> Tensor:
        """A stored input that must broadcast to a shape."""
        self.check_broadcast(position, shape)
        return self.stored(position)

    def check_broadcast(self, position: int, shape: Shape) -> None:
        """Shape inference does not look at an input that cannot change the output's shape."""
        own = self.shape(position)
        problem = f"{self.node.inputs[position]!r} does not broadcast to {list(shape)}"
        self.check(broadcasts_to(own, shape), problem)

    def known(self, position: int) -> Array | None:
        """An input's value if it is a constant, or a table of sizes."""
        return self.graph.known(self.node.input(position))

    def static(self, position: int) -> list[Any] | None:
        """The numbers in an input that must be a constant, or None where it was left out."""
        if not self.has(position):
            return None
        array = self.known(position)
        if array is None:
            raise DeclinedError
        return list(array.ravel().tolist())

    def axis(self, axis: int, rank: int | None = None) -> int:
        """An axis counted from the front, by default of the first input."""
        rank = len(self.shape()) if rank is None else rank
        self.require(-rank <= axis < rank)
        return axis % rank

    def require(self, condition: object) -> None:
        if not condition:
            raise DeclinedError

    def assume(self, left: Size, right: Size, reason: str) -> None:
        """Requires `left <= right`. Where open sizes decide that, each run checks it."""
        self.require(not at_most(right + 1, left))
        if not at_most(left, right):
            condition = Condition(left, "<=", right, f"in node {self.node.name!r}, {reason}")
            self.builder.steps.assume([condition], self.node.name)

    def assume_elements(self, size: Size) -> None:
        """Requires an axis not to be empty, unless the output is."""
        reason = "an axis that is read from may not be empty"
        self.assume(minimum(math.prod(self.output_shape), 1), size, reason)

    def check(self, condition: object, problem: str) -> None:
        """For a fault in the model that shape inference lets through."""
        if not condition:
            raise misfit(self.node, self.graph, problem)

    def result(self, compute: Callable[[Indices], Expr], position: int = 0) -> Tensor:
        """An output, from the expression for one of its elements."""
        name = self.node.outputs[position]
        return Tensor(self.graph.shape(name), self.graph.types[name].dtype, compute)

    def results(self, *computes: Callable[[Indices], Expr]) -> list[Tensor | None]:
        """Those of the first outputs that are wanted, each converted to its own type."""

        def output(position: int, compute: Callable[[Indices], Expr]) -> Tensor:
            dtype = self.graph.types[self.node.outputs[position]].dtype
            return self.result(lambda at: cast(compute(at), dtype), position)

        return [output(at, one) if self.wants(at) else None for at, one in enumerate(computes)]

    def fill(
        self,
        shape: Shape,
        dtype: str,
        order: Order,
        statements: Callable[[Tensor], list[Statement]],
    ) -> Tensor:
        """A tensor that is filled at once, by statements that may read it back."""
        return strided(self.builder.run(shape, dtype, order, statements, self.nodes), shape, dtype)

    def measure(self, value: Tensor, most: int) -> Size:
        """One int64 as a size. A run in which it is more than `most` ends with an error."""
        symbol = self.builder.new_symbol(most)
        self.builder.set_size(symbol, value)
        return symbol.size

    @property
    def nodes(self) -> tuple[Node, ...]:
        """This node, and those whose results it reads without their having been stored."""
        inputs = (name for name in self.node.inputs if name and name not in self.graph.constants)
        earlier = (node for name in inputs for node in self.tensors(name).nodes)
        return tuple(dict.fromkeys((*earlier, self.node)))


Results = Tensor | Sequence[Tensor | None]
Lower = TypeVar("Lower", bound=Callable[..., Results])


@dataclass(frozen=True)
class Rule:
    """How one operator is lowered. The function's keyword arguments are its attributes."""

    lower: Callable[..., Results]
    keywords: frozenset[str]
    other_attributes: tuple[str, ...] = ()
    static: tuple[int, ...] = ()
    """The inputs that may have to be constants. Other sizes are read when the model runs."""
    elementwise: bool = False
    limits: str = ""
    """What falls back, for the manual."""

    def apply(self, call: Call) -> Sequence[Tensor | None]:
        given = call.node.attributes
        call.require(given.keys() <= self.keywords.union(self.other_attributes))
        results = self.lower(call, **{name: given[name] for name in self.keywords & given.keys()})
        return [results] if isinstance(results, Tensor) else results


RULES: dict[str, Rule] = {}


def keywords(function: Callable[..., Any]) -> frozenset[str]:
    parameters = inspect.signature(function).parameters.values()
    return frozenset(one.name for one in parameters if one.kind is one.KEYWORD_ONLY)


def lowers(
    *op_types: str,
    static: tuple[int, ...] = (),
    attributes: tuple[str, ...] = (),
    limits: str = "",
    elementwise: bool = False,
) -> Callable[[Lower], Lower]:
    """Registers a rule. `attributes` are those that it reads from the node itself."""

    def register(function: Lower) -> Lower:
        rule = Rule(function, keywords(function), attributes, static, elementwise, limits)
        RULES.update(dict.fromkeys(op_types, rule))
        return function

    return register
