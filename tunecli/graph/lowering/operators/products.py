"""Matrix products and convolutions that no template takes: other dtypes, or weights that vary."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from tunecli.graph.lowering.expression import TRUE, Expr, cast, reduce, within
from tunecli.graph.lowering.indices import Index, Indices, flatten, new_axes, variables
from tunecli.graph.lowering.operators.elementwise import as_float, fold
from tunecli.graph.lowering.operators.pools import WINDOW, Window
from tunecli.graph.lowering.rules import Call, lowers
from tunecli.graph.lowering.tensor import Tensor
from tunecli.graph.semantics.einsum import einsum_labels
from tunecli.graph.semantics.protos import DeclinedError
from tunecli.graph.semantics.windows import leading_pad, window_axes
from tunecli.ops.conv import Axis
from tunecli.sizes import maximum

CONVOLUTION = (*WINDOW, "group")
Element = Callable[[Indices], Expr]


def matrix_product(a: Tensor, b: Tensor) -> Element:
    """An element of NumPy's `a @ b`."""
    if a.shape[-1] != b.shape[max(b.rank - 2, 0)]:
        raise DeclinedError

    def element(at: Indices) -> Expr:
        (depth,) = new_axes(a.shape[-1:])
        at, column = (at[:-1], at[-1:]) if b.rank > 1 else (at, ())
        at, row = (at[:-1], at[-1:]) if a.rank > 1 else (at, ())
        product = a.broadcast((*at, *row, depth)) * b.broadcast((*at, depth, *column))
        return reduce("add", product, variables([depth]))

    return element


@lowers("MatMul")
def matmul(call: Call) -> Tensor:
    return call.result(matrix_product(call.stored(0), call.stored(1)))


def _swapped(x: Tensor) -> Tensor:
    axes = list(range(x.rank))
    return x.transposed(axes[:-2] + axes[-2:][::-1])


@lowers("Gemm")
def gemm(
    call: Call, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Tensor:
    a, b = call.stored(0), call.stored(1)
    c = call.parameter(2, call.output_shape) if call.has(2) and beta else None
    call.require(a.rank > 0 and b.rank == 2)
    product = matrix_product(_swapped(a) if transA else a, _swapped(b) if transB else b)
    # Integers stay exact unless a factor is a fraction.
    widen = as_float if alpha % 1 or beta % 1 else lambda x: x

    def element(at: Indices) -> Expr:
        total = widen(product(at)) * alpha
        return cast(total if c is None else total + widen(c.broadcast(at)) * beta, a.dtype)

    return call.result(element)


@lowers("Einsum")
def einsum(call: Call, *, equation: str) -> Tensor:
    operands = [call.stored(position) for position in range(len(call.node.inputs))]
    ranks = [*(one.rank for one in operands), len(call.output_shape)]
    *terms, kept = einsum_labels(equation, ranks)
    sizes: dict[str, int] = {}
    for labels, operand in zip(terms, operands, strict=True):
        for label, size in zip(labels, operand.shape, strict=True):
            call.require(1 in (size, sizes.get(label, 1)) or size == sizes[label])
            sizes[label] = sizes.get(label, 1) if size == 1 else size
    call.require(tuple(sizes.get(label) for label in kept) == call.output_shape)
    summed = [label for label in sizes if label not in kept]

    def element(at: Indices) -> Expr:
        own = new_axes(sizes[label] for label in summed)
        places = dict(zip((*kept, *summed), (*at, *own), strict=True))
        factors = (
            operand.broadcast([places[label] for label in labels])
            for labels, operand in zip(terms, operands, strict=True)
        )
        return reduce("add", fold("mul", *factors), variables(own))

    return call.result(element)


def convolution(call: Call, x: Tensor, weight: Tensor) -> Element:
    axes = window_axes(call.node, x.shape[2:], weight.shape[2:])
    groups, width = call.node.attributes["group"], weight.shape[1]
    call.require(groups * width == x.shape[1] and weight.shape[0] % groups == 0)

    def element(at: Indices) -> Expr:
        window, (channel,) = Window.at(at[2:], axes), new_axes([width])
        source = at[1] // (weight.shape[0] // groups) * width + channel
        value = within(window.inside, x((at[0], source, *window.places)), 0)
        product = value * weight((at[1], channel, *window.taps))
        return reduce("add", product, variables((channel, *window.taps)))

    return element


def _with_bias(call: Call, element: Element) -> Tensor:
    if not call.has(2):
        return call.result(element)
    bias = call.stored(2)
    call.require(bias.shape == call.output_shape[1:2])
    return call.result(lambda at: element(at) + bias(at[1:2]))


@lowers("Conv", attributes=CONVOLUTION)
def conv(call: Call) -> Tensor:
    return _with_bias(call, convolution(call, call.stored(0), call.stored(1)))


def _sources(outputs: Sequence[Index], axes: Sequence[Axis]) -> Window:
    """The windows that have a tap on a position: the reverse of `Window.at`."""
    taps, places, inside = new_axes(axis.kernel for axis in axes), [], TRUE
    for output, tap, axis in zip(outputs, taps, axes, strict=True):
        start = output + axis.pad_before - tap * axis.dilation
        places.append(start // axis.stride)
        inside &= (start % axis.stride).equals(0) & places[-1].inside(axis.size)
    return Window(taps, tuple(places), inside)


@lowers("ConvTranspose", attributes=CONVOLUTION)
def conv_transpose(
    call: Call, *, output_padding: Sequence[int] = (), output_shape: Sequence[int] = ()
) -> Tensor:
    x, weight, mode = call.stored(0), call.stored(1), call.node.attributes["auto_pad"]
    groups, width = call.node.attributes["group"], weight.shape[1]
    call.require(weight.shape[0] == x.shape[1] and x.shape[1] % groups == 0)
    axes = list(window_axes(call.node, x.shape[2:], weight.shape[2:]))
    if output_shape or mode.startswith("SAME"):
        for at, axis in enumerate(axes):
            full = axis.covered(axis.size) + (output_padding[at] if output_padding else 0)
            excess = maximum(full - call.output_shape[2 + at], 0)
            axes[at] = replace(axis, pad_before=leading_pad(excess, mode))
    depth = x.shape[1] // groups

    def element(at: Indices) -> Expr:
        window, (channel,) = _sources(at[2:], axes), new_axes([depth])
        source = at[1] // width * depth + channel
        value = within(window.inside, x((at[0], source, *window.places)), 0)
        product = value * weight((source, at[1] % width, *window.taps))
        return reduce("add", product, variables((channel, *window.taps)))

    return _with_bias(call, element)


@lowers("Col2Im", static=(1, 2), attributes=("dilations", "pads", "strides"))
def columns_to_image(call: Call) -> Tensor:
    x, block = call.stored(0), tuple(call.static(2) or ())
    node = replace(call.node, attributes={**call.node.attributes, "auto_pad": "NOTSET"})
    axes = [
        replace(one, size=one.output) for one in window_axes(node, call.output_shape[2:], block)
    ]
    counts = tuple(axis.size for axis in axes)
    call.require(math.prod(counts) == x.shape[2])

    def element(at: Indices) -> Expr:
        window = _sources(at[2:], axes)
        row = at[1] * math.prod(block) + flatten(window.taps, block)
        value = within(window.inside, x((at[0], row, flatten(window.places, counts))), 0)
        return reduce("add", value, variables(window.taps))

    return call.result(element)
