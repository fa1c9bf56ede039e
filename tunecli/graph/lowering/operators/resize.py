"""Resize, one axis at a time, through tables of positions and weights."""

from tunecli.graph.lowering.expression import Expr, constant, reduce, select
from tunecli.graph.lowering.factors import exact_quotient
from tunecli.graph.lowering.indices import Index, Indices, new_axes, variables
from tunecli.graph.lowering.operators.elementwise import fold
from tunecli.graph.lowering.operators.resize_taps import (
    CROPPING,
    ROUNDINGS,
    Method,
    Stretch,
    Taps,
    taps_of,
)
from tunecli.graph.lowering.operators.views import replaced
from tunecli.graph.lowering.rules import Call, lowers
from tunecli.graph.lowering.tensor import Tensor, natural_order
from tunecli.ops.task import Shape
from tunecli.sizes import Size, at_most, symbols_in

_MOST_FUSED_TAPS = 4


@lowers(
    "Resize",
    static=(2, 3),
    limits="interpolating integers, and `antialias` with a scale that varies",
)
def resize(
    call: Call,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: tuple[int, ...] = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    x = call.stored(0)
    call.require(x.size and mode in ("nearest", "linear", "cubic") and nearest_mode in ROUNDINGS)
    call.require(mode == "nearest" or x.dtype.startswith("float"))
    given = call.known(2)
    may_shrink = given is None or bool((given < 1).any())
    flags = bool(exclude_outside), bool(antialias) and may_shrink
    method = Method(mode, coordinate_transformation_mode, nearest_mode, cubic_coeff_a, *flags)
    stretches = _stretches(call, axes, keep_aspect_ratio_policy, method)
    order, fused, outside = natural_order(x), 1, {}
    for axis in reversed(order):
        taps = taps_of(call, stretches[axis], method) if axis in stretches else None
        if taps is None:
            continue
        if taps.outside:
            outside[axis] = taps.outside
        if fused > 1 and fused * taps.count > _MOST_FUSED_TAPS:
            x, fused = call.reusable(x), 1
        x = _resized(x, axis, stretches[axis].resized, taps)
        if taps.weights:
            # Along the contiguous axis each lane loads for itself, which is worth doing only once.
            fused *= _MOST_FUSED_TAPS if axis == order[-1] else taps.count

    def element(at: Indices) -> Expr:
        value = x(at)
        for axis, beyond in outside.items():
            value = select(beyond([at[axis]]), extrapolation_value, value)
        return value

    call.require(x.shape == call.output_shape)
    return call.result(element)


def _numbers(call: Call, position: int) -> list[float | Expr]:
    """The elements of a short input, which may be known only when the model runs."""
    if not call.has(position) or call.known(position) is not None:
        return call.static(position) or []
    tensor = call.stored(position)
    return [tensor([Index(at)]) for at in range(tensor.size)]


def _ratio(resized: Size, size: Size) -> float | Expr:
    if not symbols_in((resized, size)):
        return resized / size
    whole = exact_quotient(resized, size)
    if isinstance(whole, int):
        return whole
    return constant(resized, "float64") / constant(size, "float64")


def _unless_unchanged(
    scales: list[float | Expr], shape: Shape, resized: Shape
) -> list[float | Expr]:
    """Scales too slight to change any axis count as 1, as they do in ONNX Runtime."""
    if any(isinstance(scale, float) and not 1 <= scale < 2 for scale in scales):
        return scales
    change = sum(abs(new - old) for new, old in zip(resized, shape, strict=True))
    if change == 0 or at_most(1, change):
        return scales if change else [1] * len(scales)

    def chosen(scale: float | Expr) -> Expr:
        own = scale if isinstance(scale, Expr) else constant(scale, "float32")
        return select(constant(change, "int64").equals(0), 1, own)

    return [1 if scale == 1 else chosen(scale) for scale in scales]


def _stretches(
    call: Call, named: tuple[int, ...], policy: str, method: Method
) -> dict[int, Stretch]:
    shape, resized = call.shape(), call.output_shape
    axes = [call.axis(axis) for axis in named or range(len(shape))]
    scales, sizes = _numbers(call, 2), call.static(3)
    if sizes and policy == "stretch":
        scales = [_ratio(resized[axis], shape[axis]) for axis in axes]
    elif sizes:
        call.require(not symbols_in((sizes, [shape[axis] for axis in axes])))
        ratios = [size / shape[axis] for axis, size in zip(axes, sizes, strict=True)]
        scales = [min(ratios) if policy == "not_larger" else max(ratios)] * len(axes)
    else:
        scales = _unless_unchanged(scales, shape, resized)
    whole: list[float | Expr] = [*[0] * len(axes), *[1] * len(axes)]
    region = (_numbers(call, 1) if method.transformation == CROPPING else None) or whole
    call.require(len(scales) == len(axes) and len(region) == 2 * len(axes))
    return {
        axis: Stretch(shape[axis], resized[axis], scale, start, end)
        for axis, scale, start, end in zip(axes, scales, region, region[len(axes) :], strict=False)
        if (scale, start, end) != (1, 0, 1)
    }


def _resized(x: Tensor, axis: int, size: Size, taps: Taps) -> Tensor:
    def element(at: Indices) -> Expr:
        def term(tap: Index) -> Expr:
            value = x(replaced(at, axis, taps.places((tap, at[axis]))))
            return value * taps.weights((tap, at[axis])) if taps.weights else value

        if taps.count <= _MOST_FUSED_TAPS:
            return fold("add", *(term(Index(tap)) for tap in range(taps.count)))
        (tap,) = new_axes([taps.count])
        return reduce("add", term(tap), variables([tap]))

    shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
    return Tensor(shape, taps.weights.dtype if taps.weights else x.dtype, element)
