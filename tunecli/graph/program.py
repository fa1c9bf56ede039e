"""A lowered graph: buffers, and the steps that fill them in order."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Literal, TypeAlias

from tunecli.graph.nodes import Description
from tunecli.ops.conditions import Condition
from tunecli.ops.task import Array, Shape, Task
from tunecli.sizes import Size, Symbol


@dataclass(frozen=True)
class Buffer:
    """Dense storage. Inputs and outputs have ONNX's own shape and layout."""

    name: str
    kind: Literal["input", "output", "constant", "temporary", "fault"]
    """A fault buffer is one int32, zero before a run, that a kernel sets on a bad index."""
    shape: Shape | None
    """Its symbols are set before any step touches the buffer. None where not even the rank is
    known: only fallback steps touch such a buffer."""
    dtype: str


@dataclass(frozen=True)
class Slot:
    """Where an operand starts: a buffer, and an offset in elements."""

    buffer: str
    offset: Size = 0


@dataclass(frozen=True)
class KernelStep:
    """One generated kernel. The slots are in the order of the task's operands.

    The slot of a constant operand is a whole constant buffer, which is packed as the config wants.
    """

    task: Task
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    label: str
    """The name of the main ONNX node, for profiles and errors."""
    op_types: tuple[str, ...]
    """The ONNX operators that the kernel computes."""
    unjoined: tuple["KernelStep", ...] = ()
    """Steps that do the same, for a change of precision that the joined task does not take."""

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(slot.buffer for slot in self.inputs)

    @property
    def writes(self) -> tuple[str, ...]:
        return tuple(slot.buffer for slot in self.outputs)


@dataclass(frozen=True)
class FallbackStep:
    """Nodes that a peer runs, between whole buffers in ONNX's layout.

    An output's axis that is a symbol with no value yet takes it from the result.
    """

    model: bytes
    """A serialised ONNX model whose inputs and outputs match the buffers by position."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    label: str
    op_types: tuple[str, ...]

    @property
    def reads(self) -> tuple[str, ...]:
        return self.inputs

    @property
    def writes(self) -> tuple[str, ...]:
        return self.outputs


@dataclass(frozen=True)
class SizeStep:
    """Sets a symbol. A value outside its range ends the run with an error."""

    symbol: Symbol
    source: Slot | Size
    """One int64 in memory, or other sizes."""
    label: str
    op_types: tuple[str, ...] = ()

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.source.buffer,) if isinstance(self.source, Slot) else ()

    @property
    def writes(self) -> tuple[str, ...]:
        return ()


@dataclass(frozen=True)
class CheckStep:
    """Ends the run with an error unless a condition holds that cannot be checked at its start."""

    condition: Condition
    label: str
    op_types: tuple[str, ...] = ()

    @property
    def reads(self) -> tuple[str, ...]:
        return ()

    @property
    def writes(self) -> tuple[str, ...]:
        return ()


@dataclass(frozen=True)
class IfStep:
    """Runs one of two branches, which write the same result buffers and hold no fallback.

    Where the results' shapes differ, each branch first sets the symbols in them.
    """

    condition: Slot | Size
    """One bool in memory, or a size that is to be positive."""
    then: tuple["Step", ...]
    otherwise: tuple["Step", ...]
    label: str
    op_types: tuple[str, ...] = ("If",)
    safeguard: bool = False
    """Whether `otherwise` only serves calls that the model was not tuned for."""

    @property
    def inner(self) -> tuple["Step", ...]:
        return (*self.then, *self.otherwise)

    @property
    def reads(self) -> tuple[str, ...]:
        own = (self.condition.buffer,) if isinstance(self.condition, Slot) else ()
        return (*own, *(name for step in self.inner for name in step.reads))

    @property
    def writes(self) -> tuple[str, ...]:
        return tuple(name for step in self.inner for name in step.writes)


@dataclass(frozen=True)
class LoopStep:
    """Runs its body with the counter at 0, 1 and so on. Afterwards it holds the trips made.

    A carried value is a buffer of unchanging shape that is written before the loop and again in
    the body. The body holds no fallback.
    """

    counter: Symbol
    trips: Size
    """The most that are made."""
    condition: Slot | None
    """One bool, read before each trip. The loop ends once it is false."""
    body: tuple["Step", ...]
    label: str
    op_types: tuple[str, ...] = ("Loop",)

    @property
    def inner(self) -> tuple["Step", ...]:
        return self.body

    @property
    def reads(self) -> tuple[str, ...]:
        own = (self.condition.buffer,) if self.condition else ()
        return (*own, *(name for step in self.body for name in step.reads))

    @property
    def writes(self) -> tuple[str, ...]:
        return tuple(name for step in self.body for name in step.writes)


Step: TypeAlias = KernelStep | FallbackStep | SizeStep | CheckStep | IfStep | LoopStep


def flattened(steps: Iterable[Step]) -> Iterator[Step]:
    """The steps in order, each followed by those that it holds."""
    for step in steps:
        yield step
        if isinstance(step, IfStep | LoopStep):
            yield from flattened(step.inner)


def with_kernels(steps: Iterable[Step], replaced: Mapping[int, Sequence[Step]]) -> tuple[Step, ...]:
    """The steps with others in place of some kernels, which are numbered in flattened order."""
    numbers = count()

    def rewritten(steps: Iterable[Step]) -> Iterator[Step]:
        for step in steps:
            if isinstance(step, KernelStep):
                yield from replaced.get(next(numbers), (step,))
            elif isinstance(step, IfStep):
                then = tuple(rewritten(step.then))
                yield replace(step, then=then, otherwise=tuple(rewritten(step.otherwise)))
            elif isinstance(step, LoopStep):
                yield replace(step, body=tuple(rewritten(step.body)))
            else:
                yield step

    return tuple(rewritten(steps))


@dataclass(frozen=True)
class Program:
    buffers: Mapping[str, Buffer]
    constants: Mapping[str, Array]
    steps: tuple[Step, ...]
    inputs: tuple[str, ...]
    """The model's input names, which are also the names of their buffers.

    An input's axis that is a symbol sets it, and one that is an expression must agree with it.
    """
    outputs: Mapping[str, str]
    """Each of the model's output names, in order, with its own output buffer."""
    conditions: tuple[Condition, ...] = ()
    """Over the inputs' symbols, to be checked before a run."""
    description: Description = field(default_factory=Description)

    def all_steps(self) -> Iterator[Step]:
        return flattened(self.steps)

    def kernels(self) -> list[KernelStep]:
        """Those inside branches and loops too."""
        return [step for step in self.all_steps() if isinstance(step, KernelStep)]

    def tasks(self) -> dict[Task, int]:
        """The tunable tasks in order of first use, each with its weight: how many steps run it."""
        usual = (
            replace(step, otherwise=()) if isinstance(step, IfStep) and step.safeguard else step
            for step in self.steps
        )
        kernels = (step for step in flattened(usual) if isinstance(step, KernelStep))
        return dict(Counter(step.task for step in kernels if step.task.tunable))
