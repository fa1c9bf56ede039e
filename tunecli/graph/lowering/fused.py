"""Nodes that already stand for a task: choosing its strides, and storing what it reads."""

from collections.abc import Callable
from dataclasses import replace

from tunecli.graph.lowering.rules import Call
from tunecli.graph.lowering.tensor import Order, Tensor, View, channels_last, row_major, strided
from tunecli.graph.program import KernelStep, Slot
from tunecli.ops.attention import Attention
from tunecli.ops.conv import Conv
from tunecli.ops.matmul import BatchMatmul
from tunecli.ops.task import Shape, Task

_MOST_PLANAR_CHANNELS = 4


def lower_fused(call: Call) -> Tensor:
    task, shape = call.node.task, call.output_shape
    assert task is not None
    order = row_major(len(shape))
    views: dict[str, View] = {}
    if isinstance(task, Conv):
        order = channels_last(len(shape))
        task, views = _conv(call, task)
    elif isinstance(task, BatchMatmul):
        task, views = _batch_matmul(call, task)
    elif isinstance(task, Attention):
        order = (0, 2, 1, 3)
        task, views = _attention(call, task)
    slots = tuple(_slot(call, task, position, order, views) for position in range(len(task.inputs)))
    output = call.builder.allocate(shape, call.output_dtype, order)
    step = KernelStep(task, slots, (Slot(output.buffer),), call.node.name, call.node.op_types)
    call.builder.steps.append(step)
    return strided(output, shape, call.output_dtype)


def _slot(call: Call, task: Task, position: int, order: Order, views: dict[str, View]) -> Slot:
    operand, name = task.inputs[position], call.node.inputs[position]
    if operand.constant:
        return Slot(call.builder.weight(name, call.graph.constants[name].reshape(operand.shape)))
    view = views.get(operand.name)
    if view is None:
        tensor = call.tensors(name)
        like_output = operand.name == "residual" or isinstance(task, Conv)
        view = call.builder.dense(tensor, order if like_output else row_major(tensor.rank))
    return Slot(view.buffer, view.offset)


def _conv(call: Call, task: Conv) -> tuple[Conv, dict[str, View]]:
    x = call.tensors(call.node.inputs[0])
    view = call.builder.view(x)
    if (
        view is not None
        and task.groups == 1
        and task.in_channels <= _MOST_PLANAR_CHANNELS
        and x.is_dense(view, row_major(x.rank))
        and not x.is_dense(view, channels_last(x.rank))
    ):
        return replace(task, planar_input=True), {"x": view}
    return task, {}


def _strided(call: Call, position: int, usable: Callable[[Shape, Shape], bool]) -> View:
    """An input where it lies if the task can use its strides, or else stored in row-major order."""
    tensor = call.tensors(call.node.inputs[position])
    view = call.builder.view(tensor)
    if view is None or not usable(tensor.shape, view.strides):
        view = call.builder.store(tensor, row_major(tensor.rank)).view
        assert view is not None
        if not usable(tensor.shape, view.strides):
            view = call.builder.dense(tensor, row_major(tensor.rank))
    return view


def _contiguous_rows(shape: Shape, strides: Shape) -> bool:
    return shape[-1] == 1 or strides[-1] == 1


def _batch_matmul(call: Call, task: BatchMatmul) -> tuple[BatchMatmul, dict[str, View]]:
    def usable(shape: Shape, strides: Shape) -> bool:
        return _contiguous_rows(shape, strides) or strides[-2] == 1

    def strides(position: int, view: View, dense: Shape) -> Shape:
        # An axis of one element takes the dense stride, so that equal tasks are spelt alike.
        shape = (*task.batch, *call.shape(position)[-2:])
        found = (0,) * (len(shape) - len(view.strides)) + view.strides
        return tuple(d if n == 1 else s for n, s, d in zip(shape, found, dense, strict=True))

    a, b = _strided(call, 0, usable), _strided(call, 1, usable)
    dense = BatchMatmul.dense(task.batch, task.m, task.k, task.n)
    a_strides, b_strides = strides(0, a, dense.a_strides), strides(1, b, dense.b_strides)
    return replace(task, a_strides=a_strides, b_strides=b_strides), {"a": a, "b": b}


def _attention(call: Call, task: Attention) -> tuple[Attention, dict[str, View]]:
    views = {name: _strided(call, at, _contiguous_rows) for at, name in enumerate("qkv")}
    q, k, v = (views[name].strides[:3] for name in "qkv")
    task = replace(task, q_strides=q, k_strides=k, v_strides=v)
    if task.mask_strides is not None:
        views["mask"] = _strided(call, 3, lambda _, strides: strides[-1] <= 1)
        task = replace(task, mask_strides=views["mask"].strides)
    return task, views
