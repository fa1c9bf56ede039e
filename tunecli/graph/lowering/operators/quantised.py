"""Quantised operators. Those with constant weights become integer tasks before they get here."""

from collections.abc import Callable

import numpy as np

from tunecli.graph.lowering.expression import Expr, apply, cast, constant, select
from tunecli.graph.lowering.indices import Index, Indices
from tunecli.graph.lowering.operators.elementwise import clip
from tunecli.graph.lowering.operators.products import (
    CONVOLUTION,
    Element,
    convolution,
    matrix_product,
)
from tunecli.graph.lowering.operators.rows import Row, Slabs
from tunecli.graph.lowering.operators.views import replaced
from tunecli.graph.lowering.rules import Call, lowers
from tunecli.graph.lowering.tensor import Tensor
from tunecli.ops.task import Shape


def _parameter(call: Call, position: int, shape: Shape, axis: int, block: int = 0) -> Element:
    """A scale or zero point at an element: for the tensor, along an axis, or for blocks of it."""
    if not call.has(position):
        return lambda _: constant(0, "int32")
    tensor = call.stored(position)
    if tensor.size == 1:
        return tensor.broadcast
    axis = call.axis(axis, len(shape))
    if block:
        call.require(tensor.shape == (*shape[:axis], -(-shape[axis] // block), *shape[axis + 1 :]))
        return lambda at: tensor(replaced(at, axis, at[axis] // block))
    if tensor.rank > 1:
        return call.parameter(position, shape).broadcast
    call.require(tensor.size == shape[axis])
    return lambda at: tensor([at[axis]])


def _quantise(x: Expr, zero: Expr, dtype: str) -> Expr:
    limits = np.iinfo(dtype)
    return cast(clip(apply("round", x) + cast(zero, x.dtype), limits.min, limits.max), dtype)


@lowers("QuantizeLinear", limits="`precision`")
def quantise(
    call: Call,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    # Integers always saturate, and `output_dtype` has settled the output's type.
    call.require(not precision and call.output_dtype in ("int8", "uint8", "int16", "uint16"))
    x, is_half = call.input(0), call.lazy(1).dtype == "float16"
    scale, zero = (_parameter(call, position, x.shape, axis, block_size) for position in (1, 2))

    def element(at: Indices) -> Expr:
        ratio = cast(x(at), "float32") / cast(scale(at), "float32")
        ratio = apply("round_half", ratio) if is_half else ratio
        return _quantise(ratio, zero(at), call.output_dtype)

    return call.result(element)


@lowers("DynamicQuantizeLinear")
def quantise_dynamically(call: Call) -> list[Tensor | None]:
    x = call.stored(0)

    def scalar(value: Expr) -> Expr:
        return call.builder.store(Tensor((), "float32", lambda _: value, nodes=call.nodes))(())

    def signed(side: Index) -> Callable[[Expr], Expr]:
        return lambda value: value * select(side.equals(0), constant(-1, "float32"), 1)

    def extreme(at: Indices) -> Expr:
        if slabs is None:
            return Row(x, (Index(),) * x.rank, range(x.rank)).reduce("max", signed(at[-1]))
        return slabs.reduce("max", at[:-1], signed(at[-1]))

    # Both extremes of a slab are found while it is in the cache, the least as a negated maximum.
    slabs = Slabs.of(x, range(x.rank))
    ends = call.reusable(Tensor((*(slabs.shape if slabs else ()), 2), "float32", extreme))
    outer = range(ends.rank - 1)
    below, high = (
        apply("max", Row(ends, (*[Index() for _ in outer], Index(side)), outer).reduce("max"), 0)
        for side in (0, 1)
    )
    low, high = scalar(apply("neg", below)), scalar(high)
    scale = scalar(select(high.equals(low), constant(1, "float32"), (high - low) / 255))
    zero = scalar(apply("round", clip(apply("neg", low) / scale, 0, 255)))
    return call.results(
        lambda at: _quantise(x(at) / scale, zero, "uint8"), lambda _: scale, lambda _: zero
    )


@lowers("DequantizeLinear")
def dequantise(call: Call, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0) -> Tensor:
    x, dtype = call.input(0), call.output_dtype
    scale, zero = (_parameter(call, position, x.shape, axis, block_size) for position in (1, 2))
    return call.result(
        lambda at: (cast(x(at), dtype) - cast(zero(at), dtype)) * cast(scale(at), dtype)
    )


def _centred(call: Call, position: int, zero_position: int, axis: int) -> Tensor:
    """An input less its zero point, as int32."""
    x = call.stored(position)
    zero = _parameter(call, zero_position, x.shape, axis)
    return Tensor(x.shape, "int32", lambda at: cast(x(at), "int32") - cast(zero(at), "int32"))


def _requantised(call: Call, total: Element, first_axis: int, second_axis: int) -> Tensor:
    shape = call.output_shape
    first, second = _parameter(call, 1, shape, first_axis), _parameter(call, 4, shape, second_axis)
    scale, zero = (_parameter(call, position, shape, first_axis) for position in (6, 7))

    def element(at: Indices) -> Expr:
        factor = cast(first(at) * second(at) / scale(at), "float32")
        return _quantise(cast(total(at), "float32") * factor, zero(at), call.output_dtype)

    return call.result(element)


@lowers("MatMulInteger")
def matmul_integer(call: Call) -> Tensor:
    return call.result(matrix_product(_centred(call, 0, 2, -2), _centred(call, 1, 3, -1)))


@lowers("QLinearMatMul")
def quantised_matmul(call: Call) -> Tensor:
    total = matrix_product(_centred(call, 0, 2, -2), _centred(call, 3, 5, -1))
    return _requantised(call, total, -2, -1)


@lowers("ConvInteger", attributes=CONVOLUTION)
def conv_integer(call: Call) -> Tensor:
    return call.result(convolution(call, _centred(call, 0, 2, 1), _centred(call, 1, 3, 0)))


@lowers("QLinearConv", attributes=CONVOLUTION)
def quantised_conv(call: Call) -> Tensor:
    total = convolution(call, _centred(call, 0, 2, 1), _centred(call, 3, 5, 0))
    bias = _parameter(call, 8, call.output_shape, 1)
    return _requantised(call, lambda at: total(at) + bias(at), 1, 1)
