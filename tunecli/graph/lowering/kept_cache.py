"""Give a decoder's cache spare rows, so that an executor can keep it from one run to the next."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tunecli.graph.lowering.tensor import row_major, strides_in
from tunecli.graph.program import IfStep, KernelStep, Program, Slot, Step, with_kernels
from tunecli.ops.attention import Attention
from tunecli.ops.cache import PAST_SPARE, SPARE, Append
from tunecli.ops.strided import dense_strides
from tunecli.ops.task import Shape
from tunecli.sizes import symbols_in

Branch = tuple[str, bool]
"""A bool input, and the value with which a merged decoder takes one side of its If."""


def keep_cache(program: Program) -> Program:
    """Only one cache is kept: the one with the most layers among those of equal lengths."""
    best: list[list[KernelStep]] = []
    for _, steps in paths(program):
        users: dict[str, list[Step]] = defaultdict(list)
        for step in steps:
            for name in {*step.reads, *step.writes}:
                users[name].append(step)
        groups: dict[Shape, list[list[KernelStep]]] = defaultdict(list)
        for step in steps:
            if not (isinstance(step, KernelStep) and isinstance(task := step.task, Append)):
                continue
            if readers := _readers(program, step, task, users):
                groups[task.batch, task.past, task.keys].append([step, *readers])
        best = max([best, *groups.values()], key=len)
    spaced = {
        id(old): new for layer in best for old, new in zip(layer, _spaced(*layer), strict=True)
    }
    kernels = enumerate(program.kernels())
    replaced = {at: (spaced[id(step)],) for at, step in kernels if id(step) in spaced}
    return replace(program, steps=with_kernels(program.steps, replaced))


def paths(program: Program) -> Iterator[tuple[Branch | None, Sequence[Step]]]:
    """The outermost steps, and the same with each branch that an input picks in place of its If."""
    steps = program.steps
    yield None, steps
    for at, step in enumerate(steps):
        if not (isinstance(step, IfStep) and isinstance(flag := step.condition, Slot)):
            continue
        if flag.buffer in program.inputs and flag.offset == 0:
            for value, inner in ((True, step.then), (False, step.otherwise)):
                yield (flag.buffer, value), (*steps[:at], *inner, *steps[at + 1 :])


def _readers(
    program: Program, step: KernelStep, task: Append, users: dict[str, list[Step]]
) -> list[KernelStep]:
    """The attentions that read its presents. None if any other step counts on dense ones."""
    given = symbols_in([program.buffers[name].shape for name in program.inputs])
    if not {*symbols_in((task.batch, task.past, task.keys))} <= {*given}:
        return []
    slots = dict(zip((operand.name for operand in task.inputs), step.inputs, strict=True))
    presents = step.outputs[: len(task.cached)]
    readers = [user for user in users[presents[0].buffer] if user is not step]
    for at, part in task.cached.items():
        past, present = slots[f"past{at}"], presents[at]
        shape = task.batch, part.heads, task.past, part.depth
        # A merged decoder has other names for the input's open axes. Runs compare their values.
        buffer = program.buffers[past.buffer]
        axes = buffer.shape or ()
        if (buffer.kind, len(axes), axes[1::2]) != ("input", 4, shape[1::2]):
            return []
        if part.past_strides != _strides(shape):
            return []
        if past.offset != 0 or users[past.buffer] != [step] or step.inputs.count(past) != 1:
            return []
        if present.offset != 0 or present.buffer not in program.outputs.values():
            return []
        if users[present.buffer] != [step, *readers]:
            return []
    strides = tuple(_strides(task.present_shape(part)) for part in task.cached.values())
    attentions = [
        reader
        for reader in readers
        if isinstance(reader, KernelStep)
        and isinstance(reader.task, Attention)
        and (reader.inputs[1:3], (reader.task.k_strides, reader.task.v_strides))
        == (presents, strides)
        and sum(reader.reads.count(present.buffer) for present in presents) == 2
    ]
    return attentions if len(attentions) == len(readers) else []


def _strides(shape: Shape) -> Shape:
    """Of a dense (batch, head, position), as lowering spells them."""
    return strides_in(shape, row_major(4))[:3]


def _spaced(append: KernelStep, *readers: KernelStep) -> Iterator[KernelStep]:
    task = append.task
    assert isinstance(task, Append)
    parts = list(task.parts)
    for at, part in task.cached.items():
        shape = task.batch, part.heads, task.past + PAST_SPARE.size, part.depth
        parts[at] = replace(part, past_strides=dense_strides(shape)[:3])
    task = replace(task, parts=tuple(parts), spare=SPARE.size)
    yield replace(append, task=task)
    k, v = (dense_strides(task.present_shape(part))[:3] for part in task.cached.values())
    for reader in readers:
        assert isinstance(reader.task, Attention)
        yield replace(reader, task=replace(reader.task, k_strides=k, v_strides=v))
