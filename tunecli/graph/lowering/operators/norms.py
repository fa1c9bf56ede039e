"""Softmax and the norms. A row's statistics are computed outside the loop that stores the row."""

import math
from collections.abc import Callable, Sequence

from tunecli.graph.lowering.expression import (
    Expr,
    apply,
    cast,
    guarded,
    reduce,
    select,
    within,
    working_dtype,
)
from tunecli.graph.lowering.indices import Index, Indices, new_axes, variables
from tunecli.graph.lowering.operators.rows import Row, Slabs
from tunecli.graph.lowering.operators.views import replaced
from tunecli.graph.lowering.rules import Call, lowers
from tunecli.graph.lowering.tensor import Tensor, channels_last, natural_order


@lowers("Softmax", "LogSoftmax")
def softmax(call: Call, *, axis: int = -1) -> Tensor:
    x, axis = call.stored(0), call.axis(axis)

    def element(at: Indices) -> Expr:
        row = Row(x, at, [axis])
        if call.node.op_type == "LogSoftmax":
            top, rest = row.log_sum_exp()
            return x(at) - top - rest
        top = row.reduce("peak")
        total = row.reduce("add", lambda value: apply("exp", value - top))
        return apply("exp", x(at) - top) * (1 / total)

    return call.result(element)


def _moments(row: Row) -> tuple[Expr, Expr]:
    """The mean and the variance. Two passes, since the mean may dwarf the spread.

    The mean is counted from the first element, so that a flat row's is exact.
    """
    first = row.first
    mean = first + row.mean(lambda value: value - first)
    return mean, row.mean(lambda value: (value - mean) * (value - mean))


def _inverse_root(variance: Expr, epsilon: float) -> Expr:
    return 1 / apply("sqrt", variance + epsilon)


def _standardised(x: Tensor, at: Sequence[Index], axes: Sequence[int], epsilon: float) -> Expr:
    mean, variance = _moments(Row(x, at, axes))
    return (x(at) - mean) * _inverse_root(variance, epsilon)


# Statistics are always computed in float32 or better, which is all that `stash_type` can ask for.


@lowers("LayerNormalization")
def layer_norm(
    call: Call, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor | None]:
    x = call.stored(0)
    scale, bias = call.parameter(1, x.shape), call.parameter(2, x.shape) if call.has(2) else None
    axes = range(call.axis(axis), x.rank)

    def element(at: Indices) -> Expr:
        scaled = _standardised(x, at, axes, epsilon) * scale.broadcast(at)
        return scaled if bias is None else scaled + bias.broadcast(at)

    return call.results(
        element,
        lambda at: _moments(Row(x, at, axes))[0],
        lambda at: _inverse_root(_moments(Row(x, at, axes))[1], epsilon),
    )


@lowers("RMSNormalization")
def rms_norm(call: Call, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    x, scale = call.stored(0), call.parameter(1, call.shape())
    axes = range(call.axis(axis), x.rank)

    def element(at: Indices) -> Expr:
        power = Row(x, at, axes).mean(lambda value: value * value)
        return cast(x(at) * _inverse_root(power, epsilon), scale.dtype) * scale.broadcast(at)

    return call.result(element)


@lowers("InstanceNormalization")
def instance_norm(call: Call, *, epsilon: float = 1e-5) -> Tensor:
    shape = call.shape()
    call.require(len(shape) > 1)
    x = _before_grouping(call) or call.stored(0)
    return _group_norm(call, x, shape[1], epsilon).reshaped(shape)


def _before_grouping(call: Call) -> Tensor | None:
    """The image, where PyTorch has spelt a group norm as the instance norm of a reshape of it.

    Its rows are not contiguous if the image is channels-last.
    """
    name, (batch, groups, *_) = call.node.inputs[0], call.shape()
    reshapes = (node for node in call.graph.nodes if node.is_a("Reshape") and node.output == name)
    source = next((node.inputs[0] for node in reshapes), None)
    shape = None if source is None else call.graph.types[source].shape
    if source is None or shape is None or len(shape) < 3 or shape[0] != batch:
        return None
    if shape[1] % groups != 0:
        return None
    return call.reusable(call.tensors(source))


@lowers("GroupNormalization")
def group_norm(
    call: Call, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return _group_norm(call, call.stored(0), num_groups, epsilon)


def _group_norm(call: Call, x: Tensor, num_groups: int, epsilon: float) -> Tensor:
    scale, bias = call.stored(1), call.stored(2)
    batch, channels, *sizes = x.shape
    call.require(num_groups > 0 and channels % num_groups == 0)
    call.require(scale.shape == bias.shape and scale.shape in ((channels,), (num_groups,)))
    width = channels // num_groups
    grouped = x.reshaped((batch, num_groups, width, *sizes))
    slabs = Slabs.of(x, range(2, x.rank)) if natural_order(x)[-1] == 1 else None
    table = None if slabs is None else _channel_statistics(call, slabs, width, epsilon)

    def element(at: Indices) -> Expr:
        group = at[1] // width
        if table is None:
            place = (at[0], group, at[1] % width, *at[2:])
            standard = _standardised(grouped, place, range(2, grouped.rank), epsilon)
        else:
            standard = (x(at) - table((at[0], Index(0), at[1]))) * table((at[0], Index(1), at[1]))
        # Before opset 21 the scale and the bias had one element for each group.
        own = [at[1] if scale.size == channels else group]
        return standard * scale(own) + bias(own)

    return Tensor(x.shape, x.dtype, element)


def _channel_statistics(call: Call, slabs: Slabs, width: int, epsilon: float) -> Tensor:
    """`[batch, (mean, inverse deviation), channel]` of a large channels-last tensor's groups.

    There a group is spread over all of memory. So one pass takes the moments of every channel in
    each slab, and a small kernel merges them by the law of total variance.
    """
    x, dtype = slabs.tensor, working_dtype(slabs.tensor.dtype)
    batch, channels, *sizes = slabs.shape

    def slab_moments(at: Indices) -> Expr:
        *place, which = at
        first = Row(x, place, slabs.axes).first
        mean = first + slabs.total(place, lambda v: v - first) / slabs.count(place, dtype)
        return select(which.equals(0), mean, slabs.total(place, lambda v: (v - mean) * (v - mean)))

    moments = Tensor((*slabs.shape, 2), dtype, slab_moments, nodes=call.nodes)
    call.builder.store(moments, (*channels_last(x.rank)[:-1], x.rank, 1))

    def merged(at: Indices) -> Expr:
        def average(term: Callable[[Expr, Expr, Expr], Expr]) -> Expr:
            member, *slab = new_axes((width, *sizes))
            place = (at[0], at[2] // width * width + member, *slab)
            parts = slabs.count(place, dtype), *(moments((*place, Index(n))) for n in (0, 1))
            total = reduce("add", term(*parts), variables((member, *slab)))
            return total / (x.size // (batch * channels) * width)

        first = moments((at[0], at[2] // width * width, *[Index()] * (len(sizes) + 1)))
        first = guarded(first, Index().below(math.prod(sizes)))
        mean = first + average(lambda count, own, _: count * (own - first))
        variance = average(lambda count, own, spread: spread + count * (own - mean) * (own - mean))
        return select(at[1].equals(0), mean, _inverse_root(variance, epsilon))

    table = Tensor((batch, 2, channels), dtype, merged, nodes=(call.node,))
    return call.builder.store(table, (0, 1, 2))


@lowers("BatchNormalization", limits="training before opset 14")
def batch_norm(
    call: Call, *, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0
) -> list[Tensor | None]:
    x = call.stored(0) if training_mode else call.input(0)
    scale, bias, mean, variance = map(call.stored, range(1, 5))
    call.require(
        x.rank > 1 and scale.shape == bias.shape == mean.shape == variance.shape == x.shape[1:2]
    )

    def moments(channel: Indices) -> tuple[Expr, Expr]:
        if not training_mode:
            return cast(mean(channel), x.dtype), cast(variance(channel), x.dtype)
        return _moments(Row(x, channel * x.rank, [0, *range(2, x.rank)]))

    def element(at: Indices) -> Expr:
        centre, spread = moments(at[1:2])
        factor = _inverse_root(spread, epsilon) * cast(scale(at[1:2]), x.dtype)
        return (x(at) - centre) * factor + cast(bias(at[1:2]), x.dtype)

    def running(old: Tensor, which: int, at: Indices) -> Expr:
        return old(at) * momentum + cast(moments(at)[which], old.dtype) * (1 - momentum)

    if not training_mode:
        return call.results(element)
    return call.results(
        element, lambda at: running(mean, 0, at), lambda at: running(variance, 1, at)
    )


@lowers("LpNormalization")
def normalise(call: Call, *, axis: int = -1, p: int = 2) -> Tensor:
    x, axis = call.stored(0), call.axis(axis)

    def element(at: Indices) -> Expr:
        norm = Row(x, at, [axis]).norm(p)
        return select(norm.equals(0), 0, x(at) / norm)

    return call.result(element)


@lowers("LRN")
def local_response(call: Call, *, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    x = call.stored(0)
    call.check(x.rank > 1, "it needs an axis of channels")

    def element(at: Indices) -> Expr:
        (tap,) = new_axes([size])
        channel = at[1] + tap - (size - 1) // 2
        near = within(channel.inside(x.shape[1]), x(replaced(at, 1, channel)), 0)
        base = bias + reduce("add", near * near, variables([tap])) * (alpha / size)
        return x(at) * apply("exp", apply("log", base) * -beta)

    return call.result(element)
