"""Takes into a matmul the norm before it and the matmul that it gates, which saves launches.

A layer's precision is chosen for the matmul alone, so `split_matmuls` undoes this.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tunecli.graph.program import IfStep, KernelStep, LoopStep, Program, Slot, Step, with_kernels
from tunecli.ops.blockwise import BlockwiseMatmul
from tunecli.ops.fused_matmul import FUSED_CLASSES, FusedMatmul, Linear
from tunecli.ops.generic import Generic
from tunecli.ops.narrow import NarrowMatmul
from tunecli.ops.nest import Apply, Index
from tunecli.ops.strided import dense_strides
from tunecli.schedules.registry import has_template
from tunecli.targets.target import Target

_SMOOTH = ("add", "sub", "mul", "div", "neg", "fma", "sqrt", "round_half")


def join_matmuls(program: Program, target: Target) -> Program:
    return replace(program, steps=_Joiner(program, target).joined(program.steps))


def split_matmuls(program: Program) -> Program:
    parts = {
        position: step.unjoined
        for position, step in enumerate(program.kernels())
        if isinstance(step.task, FusedMatmul)
    }
    return replace(program, steps=with_kernels(program.steps, parts))


class _Joiner:
    def __init__(self, program: Program, target: Target) -> None:
        self._buffers, self._target = program.buffers, target
        self._readers = Counter(name for step in program.steps for name in step.reads)
        self._writers = Counter(name for step in program.steps for name in step.writes)

    def joined(self, steps: Sequence[Step]) -> tuple[Step, ...]:
        """Only neighbours are joined, so nothing moves past a step that could change its input."""
        remaining, result = list(steps), list[Step]()
        while remaining:
            step = remaining.pop()
            if isinstance(step, IfStep):
                step = replace(
                    step, then=self.joined(step.then), otherwise=self.joined(step.otherwise)
                )
            elif isinstance(step, LoopStep):
                step = replace(step, body=self.joined(step.body))
            elif isinstance(step, KernelStep) and type(step.task) in FUSED_CLASSES:
                step = self._with_earlier(step, remaining)
            result.append(step)
        return tuple(reversed(result))

    def _with_earlier(self, last: KernelStep, earlier: list[Step]) -> KernelStep:
        """What it takes in is removed from the end of `earlier`."""
        kernels = [step if isinstance(step, KernelStep) else None for step in earlier[-2:]]
        products, norm = [last], None
        if kernels and kernels[-1] and self._is_gated_by(last, kernels[-1]):
            products.insert(0, kernels[-1])
            kernels.pop()
        if kernels and kernels[-1] and self._is_norm_of(kernels[-1], products):
            norm = kernels[-1]
        parts = (norm, *products) if norm else tuple(products)
        if len(parts) == 1 or any(last.writes[0] in part.reads for part in parts):
            return last
        tasks: Any = tuple(step.task for step in products)
        generic: Any = norm and norm.task
        task = FUSED_CLASSES[type(last.task)](tasks, generic, last.task.dtype)
        if not has_template(task, self._target):
            return last
        inputs = list(norm.inputs if norm else last.inputs[:1])
        for number, step in enumerate(products):
            own = task.own_operands(number).values()
            inputs += [
                slot
                for operand, slot in zip(step.task.inputs, step.inputs, strict=True)
                if operand in own
            ]
        del earlier[1 - len(parts) :]
        op_types = tuple(dict.fromkeys(kind for part in parts for kind in part.op_types))
        return replace(last, task=task, inputs=tuple(inputs), op_types=op_types, unjoined=parts)

    def _is_gated_by(self, step: KernelStep, gate: KernelStep) -> bool:
        slots = dict(zip((operand.name for operand in step.task.inputs), step.inputs, strict=True))
        return (
            type(gate.task) is type(step.task)
            and _input_form(gate.task) == _input_form(step.task)
            and gate.inputs[0] == slots["x"]
            and gate.outputs[0] == slots.get("residual")
            and self._is_private(gate.outputs[0], readers=1)
        )

    def _is_norm_of(self, norm: KernelStep, products: Sequence[KernelStep]) -> bool:
        task, x = norm.task, products[0].task.inputs[0]
        if not isinstance(task, Generic) or not _is_plain_norm(task):
            return False
        nest, *others = task.nests
        shape, index = nest.extents[: nest.rank], nest.nodes[nest.index]
        in_order = Index("int64", 0, tuple(enumerate(dense_strides(shape))), ())
        return (
            not (others or nest.ordered)
            and bool(nest.outer_reductions)
            and (task.size, task.dtype, shape[-1:], index)
            == (x.size, x.dtype, x.shape[1:], in_order)
            and set(nest.row_axes) == set(range(nest.rank - 1))
            and norm.outputs[0] == products[0].inputs[0]
            and self._is_private(norm.outputs[0], readers=len(products))
        )

    def _is_private(self, slot: Slot, readers: int) -> bool:
        name = slot.buffer
        counts = self._readers[name], self._writers[name]
        return self._buffers[name].kind == "temporary" and counts == (readers, 1)


def _is_plain_norm(task: Generic) -> bool:
    """With nothing fused into it that could make a check on sample inputs fail by chance."""
    nodes = [node for nest in task.nests for node in nest.nodes]
    return (
        task.title in ("layernormalization", "rmsnormalization")
        and all("float" in source.dtype for source in task.sources)
        and all(node.function in _SMOOTH for node in nodes if isinstance(node, Apply))
        and not task.checks_indices
    )


def _input_form(task: Any) -> tuple[object, ...]:
    """Equal for products of one size that round `x` in the same way."""
    product: Linear = task
    rounding: object = None
    if isinstance(product, BlockwiseMatmul):
        rounding = product.block, product.rounds_input
    elif isinstance(product, NarrowMatmul):
        rounding = product.precision
    return product.inputs[0], product.n, rounding
