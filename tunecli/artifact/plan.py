"""A compiled model as plain data: its kernels, where their operands lie, and their order.

These classes are the header of a `.tcm` file, so a new field needs a default.
"""

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import accumulate
from typing import Any, Literal, TypeAlias, TypeVar

from tunecli.artifact.steps import Address, Call, Step, addresses_read, flattened, symbols_set
from tunecli.ops.conditions import Condition
from tunecli.ops.task import Array, numpy_type
from tunecli.sizes import Size, Symbol, substitute, symbols_in, typical
from tunecli.targets.target import Target

ALIGNMENT = 64
"""Of every weight, arena block and scratch area: a cache line, and the widest vector."""
OPAQUE = "object"
"""The dtype of what only fallbacks handle: strings, sequences and the like."""

ConfigOrigin: TypeAlias = Literal["tuned", "library", "default"]
Number = TypeVar("Number")


@dataclass(frozen=True)
class HostBuffer:
    """An array that Python handles: an input, an output, a fault flag or a fallback's operand."""

    kind: Literal["input", "output", "constant", "temporary", "fault"]
    shape: tuple[Size, ...] | None
    """None where not even the rank is known."""
    dtype: str
    section: str = ""
    offset: int = 0
    """Where a constant lies among the weights: in that section, after this many bytes."""


@dataclass(frozen=True)
class Kernel:
    """One distinct pair of task and config. Its code is kept apart, at the same index."""

    task: str
    flops: Size
    symbol: str
    scratch_bytes: Size
    """The executor passes it that many after the operands. They hold garbage at the start."""
    launch: dict[str, Any] = field(default_factory=dict)
    """What a GPU needs besides the code, such as the grid. Only its executor reads it."""
    sizes: tuple[Symbol, ...] = ()
    """The symbols whose values it is passed, in order."""
    precision: str = "float32"
    """Of its arithmetic."""
    definition: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    plugin: str = ""
    """What checking it on a GPU takes: its task, its config, and its plugin's source if any."""


@dataclass(frozen=True)
class Block:
    name: str
    nbytes: Size
    above: tuple[int, ...] = ()
    """Earlier blocks of the arena, by position. It starts where the last of them ends."""


@dataclass(frozen=True)
class Arena:
    """Temporaries whose sizes become known together, in an order that holds for all sizes.

    Each arena is an allocation of its own, so one can grow in mid-run while the others hold data.
    """

    blocks: tuple[Block, ...]

    def lay_out(
        self,
        measure: Callable[[Size], Number],
        add: Callable[[Number, Number], Number],
        larger: Callable[[Number, Number], Number],
    ) -> tuple[dict[str, Number], Number]:
        """Each block's offset and the arena's size, given the aligned value of each size."""
        offsets: dict[str, Number] = {}
        ends: list[Number] = []
        for block in self.blocks:
            below = [ends[at] for at in block.above] or [measure(0)]
            offsets[block.name] = reduce(larger, below)
            ends.append(add(offsets[block.name], measure(block.nbytes)))
        covered = {at for block in self.blocks for at in block.above}
        tops = (end for at, end in enumerate(ends) if at not in covered)
        return offsets, reduce(larger, tops, measure(0))

    def at(self, sizes: Mapping[str, int]) -> tuple[dict[str, int], int]:
        """The layout at these values of its symbols."""
        return self.lay_out(lambda one: aligned(max(substitute(one, sizes), 0)), operator.add, max)

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        return symbols_in(tuple({block.nbytes for block in self.blocks}))


@dataclass(frozen=True)
class Fallback:
    """Nodes that have no generated code, as a serialised model, between host buffers."""

    model: bytes
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    label: str
    op_types: tuple[str, ...]
    for_reference: bool = False
    """It was compiled for ONNX's reference evaluator, and so must load without ONNX Runtime."""


@dataclass(frozen=True)
class NativeStage:
    """Steps that run in one native call, and the fallbacks that follow them."""

    steps: tuple[Step, ...]
    fallbacks: tuple[Fallback, ...] = ()
    results: tuple[str, ...] = ()
    """Host buffers whose shapes the steps work out. Kernels write the arena's blocks of the same
    names, and the executor copies them out at the stage's end."""

    @cached_property
    def calls(self) -> tuple[Call, ...]:
        """Those inside branches and loops too."""
        return tuple(step for step in flattened(self.steps) if isinstance(step, Call))

    @cached_property
    def sets(self) -> tuple[Symbol, ...]:
        return symbols_set(self.steps)

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """The host buffers that the steps read."""
        return _host_buffers(one for step in flattened(self.steps) for one in addresses_read(step))

    @cached_property
    def writes(self) -> tuple[str, ...]:
        """The host buffers that the kernels write, wholly or in part."""
        return _host_buffers(address for call in self.calls for address in call.outputs)


@dataclass(frozen=True)
class TaskChoice:
    """Which config a tunable task was compiled with, and where that came from."""

    name: str
    weight: int
    source: ConfigOrigin
    config: Mapping[str, Any]
    reason: str = ""
    """Why a task runs its default."""


@dataclass(frozen=True)
class CachedTensor:
    """`[batch, heads, position, depth]`: a present, or what attention reads in place of one."""

    buffer: str
    """A host buffer or an arena's block, which is not used while the cache is in a store."""
    heads: int
    depth: int
    dtype: str
    past: str = ""
    """The input that a present comes back as."""


@dataclass(frozen=True)
class CachePlan:
    """A decoder's cache, which an executor may keep in a store with room for more positions.

    It then sets the symbols of `ops/cache.py`. The sizes are made of the inputs' symbols.
    """

    batch: Size
    past: Size
    keys: Size
    tensors: tuple[CachedTensor, ...]
    """The presents come first."""
    branch: tuple[str, bool] | None = None
    """Of a merged decoder, the input and its value with which a run appends to the cache."""

    @cached_property
    def offsets(self) -> tuple[int, ...]:
        """Each tensor's place in a store of one sequence and one position, and last its bytes."""
        sizes = (row.heads * row.depth * numpy_type(row.dtype).itemsize for row in self.tensors)
        return tuple(accumulate(sizes, initial=0))


@dataclass(frozen=True)
class Plan:
    kernels: tuple[Kernel, ...]
    stages: tuple[NativeStage, ...]
    buffers: dict[str, HostBuffer]
    inputs: tuple[str, ...]
    outputs: dict[str, str]
    """Each output's name, in order, with its host buffer."""
    arenas: tuple[Arena, ...]
    tasks: tuple[TaskChoice, ...] = ()
    index_limits: dict[str, int] = field(default_factory=dict)
    """For each input that is known to hold indices, the length of the axis that they index."""
    conditions: tuple[Condition, ...] = ()
    """Over the inputs' symbols, to be checked before a run."""
    description: dict[str, Any] = field(default_factory=dict)
    """What the ONNX file says of itself, such as its axes' names. It changes no result."""
    cache: CachePlan | None = None

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """The inputs' open sizes."""
        return symbols_in([self.buffers[name].shape for name in self.inputs])

    @property
    def arena_bytes(self) -> int:
        """The temporaries and the kernels' scratch of one call, at the typical sizes."""
        scratch = max((typical(kernel.scratch_bytes) for kernel in self.kernels), default=0)
        sizes = ({one.name: one.typical for one in arena.symbols} for arena in self.arenas)
        return aligned(scratch) + sum(size for _, size in map(Arena.at, self.arenas, sizes))

    @property
    def fallback_ops(self) -> list[str]:
        steps = (fallback for stage in self.stages for fallback in stage.fallbacks)
        return sorted({op_type for step in steps for op_type in step.op_types})


@dataclass(frozen=True)
class Section:
    """One packed constant's place among the weights."""

    offset: int
    nbytes: int


@dataclass(frozen=True, eq=False, repr=False)
class Artifact:
    """A model for one target. A `.tcm` file holds one or several."""

    target: Target
    plan: Plan
    code: tuple[bytes, ...]
    """Each kernel's object code or PTX."""
    runtime: bytes
    """The object code of the thread pool and the interpreter. Empty for a GPU."""
    weights: Array
    """Bytes: the packed constants, in the order in which the kernels read them."""
    sections: Mapping[str, Section]
    sources: tuple[str, ...] = ()
    """Each CPU kernel's IR, for the C export. It is not saved."""

    def check(self) -> None:
        """Raise ValueError where the plan names something that is not there."""
        plan = self.plan
        blocks = [block for arena in plan.arenas for block in arena.blocks]
        extents: dict[str, Mapping[str, Size | None]] = {
            "weights": {name: section.nbytes for name, section in self.sections.items()},
            "arena": {block.name: block.nbytes for block in blocks},
            "host": dict.fromkeys(plan.buffers),
        }
        places = [Address("host", 0, name) for name in (*plan.inputs, *plan.outputs.values())]
        if len(self.code) != len(plan.kernels):
            raise ValueError("a kernel has no code")
        for section in self.sections.values():
            if not 0 <= section.offset <= section.offset + section.nbytes <= self.weights.size:
                raise ValueError("a section lies outside the weights")
        for arena in plan.arenas:
            if any(not 0 <= one < at for at, own in enumerate(arena.blocks) for one in own.above):
                raise ValueError("an arena's blocks are out of order")
        for buffer in plan.buffers.values():
            numpy_type(buffer.dtype)
            if buffer.kind == "constant":
                places.append(Address("weights", buffer.offset, buffer.section))
        for tensor in plan.cache.tensors if plan.cache else ():
            numpy_type(tensor.dtype)
            is_output = tensor.buffer in plan.outputs.values()
            if tensor.past and not (tensor.past in plan.inputs and is_output):
                raise ValueError(f"the cache has no tensor {tensor.past!r}")
        for stage in plan.stages:
            names = [name for step in stage.fallbacks for name in (*step.inputs, *step.outputs)]
            places += [Address("host", 0, name) for name in (*names, *stage.results)]
            places += [Address("arena", 0, name) for name in stage.results]
            places += [one for step in flattened(stage.steps) for one in addresses_read(step)]
            for call in stage.calls:
                places += call.outputs
                if not all(0 <= kernel < len(plan.kernels) for kernel in call.kernels):
                    raise ValueError(f"{call.node} has no kernel")
        for place in places:
            if place.buffer not in extents[place.region]:
                raise ValueError(f"there is no buffer {place.buffer!r}")
            offset, extent = place.offset, extents[place.region][place.buffer]
            if isinstance(offset, int) and isinstance(extent, int) and not 0 <= offset <= extent:
                raise ValueError(f"an operand lies outside the buffer {place.buffer!r}")


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _host_buffers(addresses: Iterable[Address]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(address.buffer for address in addresses if address.region == "host"))
