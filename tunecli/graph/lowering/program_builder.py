"""The program being built: its buffers, and the kernels that store lazy tensors in them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from tunecli.graph.lowering.expression import Expr, constant, operand_dtype, select, walk
from tunecli.graph.lowering.factors import rough
from tunecli.graph.lowering.indices import Bounds, Index, Indices, flatten, new_axes, variables
from tunecli.graph.lowering.naming import describe, is_heavy
from tunecli.graph.lowering.nests import Statement, rebased, to_nest
from tunecli.graph.lowering.steps import StepList, live_steps
from tunecli.graph.lowering.tensor import (
    Order,
    Tensor,
    View,
    natural_order,
    row_major,
    strided,
    strides_in,
)
from tunecli.graph.nodes import Node
from tunecli.graph.program import Buffer, FallbackStep, KernelStep, Program, SizeStep, Slot
from tunecli.graph.semantics.tensors import stored
from tunecli.ops.generic import Generic
from tunecli.ops.nest import OUTPUT
from tunecli.ops.task import Array, Operand, Shape
from tunecli.sizes import Size, Symbol, symbols_in
from tunecli.targets.target import Target

_TYPICAL_COUNT = 32


class ProgramBuilder:
    def __init__(self, inputs: Iterable[Buffer], target: Target) -> None:
        self.buffers = {buffer.name: buffer for buffer in inputs}
        self.inputs = tuple(self.buffers)
        self.target = target
        self.constants: dict[str, Array] = {}
        self.formulas: dict[str, Tensor] = {}
        """What was stored in a buffer, with the axes in the buffer's order."""
        self._weights: dict[tuple[int, Shape], tuple[Array, str]] = {}
        self.steps = StepList(symbols_in([buffer.shape for buffer in self.buffers.values()]))
        self.counters: list[Symbol] = []
        """Of the model's loops that are open around the node."""
        self._symbols = 0
        self.node = Node("Identity", (), (), name="output")
        """The node being lowered, which is named for copies that no other node accounts for."""

    def new_buffer(
        self, kind: Literal["constant", "temporary", "fault"], shape: Shape | None, dtype: str
    ) -> str:
        name = f"{kind}{len(self.buffers)}"
        while name in self.buffers:
            name += "_"
        self.buffers[name] = Buffer(name, kind, shape, dtype)
        return name

    def new_symbol(self, most: int) -> Symbol:
        """A size that a rule needs for itself."""
        self._symbols += 1
        return Symbol(f"{self.node.name}#{self._symbols}", 0, most, min(most, _TYPICAL_COUNT))

    def weight(self, array: Array, shape: Shape) -> str:
        """The one buffer of a constant that templates pack, however many steps read it."""
        if (id(array), shape) not in self._weights:
            self._weights[id(array), shape] = array, self._constant_buffer(array.reshape(shape))
        return self._weights[id(array), shape][1]

    def _constant_buffer(self, array: Array) -> str:
        name = self.new_buffer("constant", array.shape, array.dtype.name)
        self.constants[name] = array
        return name

    def constant(self, array: Array) -> Tensor:
        shape, dtype = array.shape, array.dtype.name
        compact = stored(array)
        if compact.size <= 1:
            number = compact.item() if compact.size else 0
            return Tensor(shape, dtype, lambda _: constant(number, dtype))
        return self.whole(self._constant_buffer(np.ascontiguousarray(compact))).expanded(shape)

    def sizes(self, array: Array, dtype: str) -> Tensor:
        """A table of sizes. It is short, and its readers mostly want one element."""

        def element(at: Indices) -> Expr:
            place, value = flatten(at, array.shape), constant(array.flat[0], dtype)
            for position in range(1, array.size):
                value = select(place.equals(position), constant(array.flat[position], dtype), value)
            return value

        return Tensor(array.shape, dtype, element)

    def whole(self, buffer: str) -> Tensor:
        shape, dtype = self.buffers[buffer].shape, self.buffers[buffer].dtype
        assert shape is not None
        return strided(View(buffer, 0, strides_in(shape, row_major(len(shape)))), shape, dtype)

    def allocate(self, shape: Shape, dtype: str, order: Order) -> View:
        buffer = self.new_buffer("temporary", tuple(shape[axis] for axis in order), dtype)
        return View(buffer, 0, strides_in(shape, order))

    def allocate_stack(self, count: Size, shape: Shape, dtype: str) -> View:
        """For row-major tensors one after another, each of which starts where an operand may."""
        unit = self._aligned_elements(dtype)
        pitch = -(-math.prod(shape) // unit) * unit
        buffer = self.new_buffer("temporary", (count, pitch), dtype)
        return View(buffer, 0, (pitch, *strides_in(shape, row_major(len(shape)))))

    def _aligned_elements(self, dtype: str) -> int:
        return max(self.target.operand_alignment // np.dtype(dtype).itemsize, 1)

    def view(self, tensor: Tensor) -> View | None:
        """Where a tensor lies, if a kernel with a template of its own can read it there."""
        view = tensor.view
        if view is None or self.buffers[view.buffer].dtype != tensor.dtype:
            return None
        aligned = view.offset * np.dtype(tensor.dtype).itemsize % self.target.operand_alignment == 0
        return view if aligned and all(rough(stride) >= 0 for stride in view.strides) else None

    def dense(self, tensor: Tensor, order: Order) -> View:
        """A tensor in memory in this order. It is computed or copied only if it is not yet."""
        for view in (self.view(tensor), *tensor.copies.values()):
            if view is not None and tensor.is_dense(view, order):
                return view
        return self.copy(tensor, order)

    def slot(self, tensor: Tensor) -> Slot:
        view = self.dense(tensor, row_major(tensor.rank))
        return Slot(view.buffer, view.offset)

    def set_size(self, symbol: Symbol, source: Tensor | Size) -> None:
        """Sets a symbol from one int64, or from other sizes."""
        found = self.slot(source) if isinstance(source, Tensor) else source
        self.steps.append(SizeStep(symbol, found, self.node.name, self.node.op_types))

    def fill(self, destination: Slot | None, tensor: Tensor, order: Order) -> View:
        """Computes a tensor into a buffer that it does not read, by default a new one."""

        def everything(output: Tensor) -> list[Statement]:
            axes = new_axes(tensor.shape)
            return [Statement(tuple(variables(axes)), output(axes), tensor(axes))]

        statements = tensor.pieces or everything
        return self.run(tensor.shape, tensor.dtype, order, statements, tensor.nodes, destination)

    def copy(self, tensor: Tensor, order: Order) -> View:
        view = self.fill(None, tensor, order)
        tensor.copies[order] = view
        self.formulas[view.buffer] = Tensor(tensor.shape, tensor.dtype, tensor.compute).transposed(
            order
        )
        if self.view(tensor) is None:
            _settle(tensor, view)
        return view

    def store(self, tensor: Tensor, order: Order | None = None) -> Tensor:
        """Makes a tensor a load. An axis along which nothing changes takes no memory."""
        axes, value = tensor.probe()
        used = set(walk(value))
        varies = [bool(used.intersection(variables([axis]))) for axis in axes]
        shape = tuple(
            size if moves else 1 for size, moves in zip(tensor.shape, varies, strict=True)
        )
        order = natural_order(tensor) if order is None else order
        if shape == tensor.shape:
            _settle(tensor, self.copy(tensor, order))
        else:
            compact = Tensor(shape, tensor.dtype, tensor.compute, nodes=tensor.nodes)
            _settle(tensor, self.copy(compact, order))
        return tensor

    def run(
        self,
        shape: Shape,
        dtype: str,
        order: Order,
        statements: Callable[[Tensor], list[Statement]],
        nodes: tuple[Node, ...],
        destination: Slot | None = None,
    ) -> View:
        """Adds the kernel that fills a new buffer, or else the destination."""
        view, size = self.allocate(shape, dtype, order), math.prod(shape)
        if not size:
            return view
        wanted = statements(strided(view, shape, dtype))
        wanted = [statement for statement in wanted if all(axis.detail for axis in statement.axes)]
        spans = self._spans(wanted, view.buffer)
        numbers = {name: at for at, name in enumerate(spans)} | {view.buffer: OUTPUT}
        starts = {name: start for name, (start, _) in spans.items()}
        nests = tuple(to_nest(rebased(one, starts), numbers) for one in wanted)
        operands = tuple(
            Operand(f"x{numbers[name]}", (end - start,), operand_dtype(self.buffers[name].dtype))
            for name, (start, end) in spans.items()
        )
        main, op_types = describe(nodes or (self.node,))
        title = main.op_type.lower() if nodes else "copy"
        task = Generic(title, operands, size, nests, operand_dtype(dtype))
        task = replace(task, heavy=is_heavy(task, nodes))
        outputs = [destination or Slot(view.buffer)]
        if task.checks_indices:
            outputs.append(Slot(self.new_buffer("fault", (1,), "int32")))
        inputs = tuple(Slot(name, start) for name, start in starts.items())
        self.steps.append(KernelStep(task, inputs, tuple(outputs), main.name, op_types))
        return view

    def _spans(self, statements: Sequence[Statement], output: str) -> dict[str, Bounds]:
        """The part of each buffer that is read.

        An operand is just that part, so the steps of an unrolled loop, which each read the next
        slice, are one task. Where sizes are open it is the whole buffer.
        """
        reached: dict[str, list[Bounds | None]] = defaultdict(list)
        for statement in statements:
            for expr in statement.expressions:
                if expr.kind == "load" and expr.detail != output:
                    reached[expr.detail].append(Index.of(expr.arguments[0]).bounds)
        spans = {}
        for name, ranges in reached.items():
            buffer = self.buffers[name]
            size, ends = math.prod(buffer.shape or ()), [end for one in ranges for end in one or ()]
            if None in ranges or not all(isinstance(end, int) for end in (size, *ends)):
                spans[name] = 0, size
                continue
            low, high = (min(max(end, 0), size - 1) for end in (min(ends), max(ends)))
            spans[name] = low - low % self._aligned_elements(buffer.dtype), high + 1
        return spans

    def own_buffer(self, tensor: Tensor) -> str:
        """A buffer that has exactly a tensor's shape and elements, as a fallback step needs."""
        order = row_major(tensor.rank)
        view = self.dense(tensor, order)
        if self.buffers[view.buffer].shape != tensor.shape:
            view = self.copy(tensor, order)
        return view.buffer

    def output(self, tensor: Tensor) -> str:
        """A new output buffer. Where it can, the kernel that made the tensor writes there."""
        order = row_major(tensor.rank)
        buffer = self.buffers[self.dense(tensor, order).buffer]
        fixed = buffer.shape != tensor.shape and any(
            buffer.name in (*step.inputs, *step.outputs)
            for step in self.steps.steps
            if isinstance(step, FallbackStep)
        )
        if buffer.kind != "temporary" or math.prod(buffer.shape or ()) != tensor.size or fixed:
            buffer = self.buffers[self.copy(tensor, order).buffer]
        self.buffers[buffer.name] = replace(buffer, kind="output", shape=tensor.shape)
        return buffer.name

    def finish(self, outputs: Mapping[str, str]) -> Program:
        """The program, without what no output needs."""
        needed = {*self.inputs, *outputs.values()}
        steps = live_steps(self.steps.steps, needed)
        buffers = {name: buffer for name, buffer in self.buffers.items() if name in needed}
        constants = {name: array for name, array in self.constants.items() if name in needed}
        conditions = tuple(self.steps.conditions)
        return Program(buffers, constants, steps, self.inputs, outputs, conditions)


def _settle(tensor: Tensor, view: View) -> None:
    tensor.compute = strided(view, tensor.shape, tensor.dtype).compute
    tensor.pieces, tensor.nodes, tensor.shared = None, (), False
