"""The steps of a plan that generated code carries out, and where their operands lie."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, TypeAlias

import msgspec

from tunecli.ops.conditions import Condition
from tunecli.sizes import Size, Symbol, substitute


class Address(msgspec.Struct, frozen=True, omit_defaults=True):
    region: Literal["weights", "arena", "host"]
    offset: Size = 0
    """In bytes, from the start of the buffer."""
    buffer: str = ""
    """The name of a section of the weights, of an arena's block, or of a host buffer."""


class _Step(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="step"):
    label: str
    """The name of the main ONNX node, for profiles and errors."""
    op_types: tuple[str, ...] = ()

    @property
    def node(self) -> str:
        kinds = f" ({', '.join(self.op_types)})" if self.op_types else ""
        return f"node {self.label!r}{kinds}"


class Call(_Step, frozen=True, tag="call"):
    """One run of a kernel. The addresses are in the order of the task's operands."""

    kernel: int
    inputs: tuple[Address, ...]
    outputs: tuple[Address, ...]
    size: Size = 0
    """What picks one of several kernels."""
    smaller: tuple[tuple[int, int], ...] = ()
    """Pairs of a bound and a kernel, in rising order. The first whose bound is at least `size`
    runs in place of `kernel`."""

    @property
    def kernels(self) -> tuple[int, ...]:
        return (*(kernel for _, kernel in self.smaller), self.kernel)

    def kernel_at(self, sizes: Mapping[str, int]) -> int:
        size = substitute(self.size, sizes)
        return next((kernel for most, kernel in self.smaller if size <= most), self.kernel)


class SetSize(_Step, frozen=True, tag="size"):
    """A value outside the symbol's range ends the run with an error."""

    symbol: Symbol
    source: Address | None
    """Of one int64, or None for `value`."""
    value: Size = 0


class Check(_Step, frozen=True, tag="check"):
    condition: Condition


class If(_Step, frozen=True, tag="if"):
    condition: Address | None
    """Of one bool, or None where `then` runs if `value` is positive."""
    then: tuple["Step", ...]
    otherwise: tuple["Step", ...]
    value: Size = 0


class Loop(_Step, frozen=True, tag="loop"):
    """The counter rises from 0 while it is below `trips` and the bool at `condition` is true."""

    counter: Symbol
    trips: Size
    condition: Address | None
    body: tuple["Step", ...]


Step: TypeAlias = Call | SetSize | Check | If | Loop


def flattened(steps: Iterable[Step]) -> Iterator[Step]:
    """The steps in order, each followed by those that it holds."""
    for step in steps:
        yield step
        if isinstance(step, If):
            yield from flattened((*step.then, *step.otherwise))
        elif isinstance(step, Loop):
            yield from flattened(step.body)


def symbols_set(steps: Iterable[Step]) -> tuple[Symbol, ...]:
    return tuple(
        step.symbol if isinstance(step, SetSize) else step.counter
        for step in flattened(steps)
        if isinstance(step, SetSize | Loop)
    )


def addresses_read(step: Step) -> tuple[Address, ...]:
    """By the step itself, not by those that it holds."""
    if isinstance(step, Call):
        return step.inputs
    if isinstance(step, Check):
        return ()
    address = step.source if isinstance(step, SetSize) else step.condition
    return () if address is None else (address,)
