"""Nodes that already stand for a task: choosing its strides, and storing what it reads."""

from collections.abc import Callable
from dataclasses import replace

from tunecli.graph.lowering.masks import mask_kind
from tunecli.graph.lowering.rules import Call
from tunecli.graph.lowering.tensor import Order, Tensor, View, channels_last, row_major, strided
from tunecli.graph.program import KernelStep, Slot
from tunecli.ops.attention import Attention
from tunecli.ops.cache import Append
from tunecli.ops.conv import Conv
from tunecli.ops.matmul import BatchMatmul
from tunecli.ops.task import Operand, Shape, Task

_MOST_PLANAR_CHANNELS = 4


def lower_fused(call: Call) -> list[Tensor]:
    task, shape = call.node.task, call.output_shape
    assert task is not None
    values = dict(zip((operand.name for operand in task.inputs), call.node.inputs, strict=True))
    order = row_major(len(shape))
    views: dict[str, View] = {}
    if isinstance(task, Conv):
        order = channels_last(len(shape))
        task, views = _conv(call, task)
    elif isinstance(task, BatchMatmul):
        task, views = _batch_matmul(call, task)
    elif isinstance(task, Attention):
        order = (0, 2, 1, 3)
        task, views = _attention(call, task, list(values))
    elif isinstance(task, Append):
        task, views = _append(call, task, list(values))
    inputs = tuple(_slot(call, task, one, values[one.name], order, views) for one in task.inputs)
    results = []
    outputs: list[Slot] = []
    for name in call.node.outputs:
        shape, dtype = call.graph.shape(name), call.graph.types[name].dtype
        view = call.builder.allocate(shape, dtype, row_major(len(shape)) if outputs else order)
        results.append(strided(view, shape, dtype))
        outputs.append(Slot(view.buffer))
    outputs += [Slot(call.builder.new_buffer("fault", (1,), "int32")) for _ in task.flags]
    step = KernelStep(task, inputs, tuple(outputs), call.node.name, call.node.op_types)
    call.builder.steps.append(step)
    return results


def _slot(
    call: Call, task: Task, operand: Operand, value: str, order: Order, views: dict[str, View]
) -> Slot:
    if operand.constant:
        return Slot(call.builder.weight(call.graph.constants[value], operand.shape))
    view = views.get(operand.name)
    if view is None:
        tensor = call.tensors(value)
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
        return _contiguous_rows(shape, strides) or (strides[-2] == 1 and task.dtype != "int8")

    def strides(position: int, view: View, dense: Shape) -> Shape:
        # An axis of one element takes the dense stride, so that equal tasks are spelt alike.
        shape = (*task.batch, *call.shape(position)[-2:])
        found = (0,) * (len(shape) - len(view.strides)) + view.strides
        return tuple(d if n == 1 else s for n, s, d in zip(shape, found, dense, strict=True))

    a, b = _strided(call, 0, usable), _strided(call, 1, usable)
    dense = BatchMatmul.dense(task.batch, task.m, task.k, task.n)
    a_strides, b_strides = strides(0, a, dense.a_strides), strides(1, b, dense.b_strides)
    return replace(task, a_strides=a_strides, b_strides=b_strides), {"a": a, "b": b}


def _attention(call: Call, task: Attention, names: list[str]) -> tuple[Attention, dict[str, View]]:
    views = {name: _strided(call, at, _contiguous_rows) for at, name in enumerate("qkv")}
    q, k, v = (views[name].strides[:3] for name in "qkv")
    task = replace(task, q_strides=q, k_strides=k, v_strides=v)
    if "mask" not in names:
        return task, views
    at = names.index("mask")
    kind = mask_kind(call, call.tensors(call.node.inputs[at]), task) if task.symbols else "other"
    if kind != "other":
        plain = replace(task, mask_strides=None, zero_masked_rows=False, mask_drops=False)
        return replace(plain, causal=kind == "causal"), views
    views["mask"] = _strided(call, at, lambda _, strides: strides[-1] in (0, 1))
    return replace(task, mask_strides=views["mask"].strides), views


def _append(call: Call, task: Append, names: list[str]) -> tuple[Append, dict[str, View]]:
    views = {
        name: _strided(call, at, _contiguous_rows)
        for at, name in enumerate(names)
        if name not in ("sin", "starts")
    }
    parts = []
    for at, part in enumerate(task.parts):
        past_strides = views[f"past{at}"].strides[:3] if at in task.cached else None
        parts.append(
            replace(part, strides=views[f"new{at}"].strides[:3], past_strides=past_strides)
        )
    rotary = _rotary_strides(call, names, views) if "cos" in views else None
    return replace(task, parts=tuple(parts), rotary_strides=rotary), views


def _rotary_strides(call: Call, names: list[str], views: dict[str, View]) -> Shape:
    """The batch and position strides that the cosines and the sines share."""
    views["sin"] = _strided(call, names.index("sin"), _contiguous_rows)
    if views["sin"].strides != views["cos"].strides:
        for name in ("cos", "sin"):
            tensor = call.tensors(call.node.inputs[names.index(name)])
            views[name] = call.builder.dense(tensor, row_major(tensor.rank))
    batch, _, position, _ = views["cos"].strides
    return batch, position
