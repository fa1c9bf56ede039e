"""From a narrow task's accumulators to what it stores, for any back end."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType

from tunecli.ir.builder import Builder
from tunecli.ir.types import FLOAT32, INT32
from tunecli.ir.values import Pointer, Scalar, Value
from tunecli.ops.narrow import Narrow
from tunecli.ops.quantisation import TOPS
from tunecli.ops.rescaling import RANGE_SIZE
from tunecli.schedules.epilogue import apply_epilogue

ROUNDER = 1.5 * 2**23
"""Adding it rounds a small float to the nearest even integer, and leaves that in the low bits."""


def to_levels(k: Builder, x: Value, low: Scalar, high: Scalar, zero: Value, dtype: str) -> Value:
    """`round(clip(x, low, high)) + zero` as an unsigned dtype."""
    steps = k.bitcast(k.minimum(k.maximum(x, low), high) + ROUNDER, "int32")
    return k.cast(steps + zero, dtype)


@dataclass(frozen=True)
class Encoding:
    """How an integer activation is stored in this call. See `ops/rescaling.py`."""

    zero: Value
    factor: Value
    """The calibrated steps in one level."""
    marked: Value
    """Whether the top level stands for NaN."""
    inverse: Value
    """Of `factor`."""

    @classmethod
    def from_range(cls, k: Builder, words: Pointer) -> "Encoding":
        factor, zero, marked = (k.load(words + word) for word in range(RANGE_SIZE))
        return cls(k.cast(zero, "int32"), factor, marked > 0, 1 / factor)

    def as_range(self, k: Builder) -> list[Value]:
        return [k.cast(value, "float32") for value in (self.factor, self.zero, self.marked)]


class NarrowEpilogue:
    """The constants of one vector of channels, multiplied out so that each row costs little.

    `of_channels` loads that vector from an operand, and `x_scale` is a scale of the whole input
    that was found at run time. `encodings` has those of a residual and an output that are rescaled.
    """

    def __init__(
        self,
        k: Builder,
        task: Narrow,
        operands: Mapping[str, Pointer],
        of_channels: Callable[[Pointer], Value],
        x_scale: Value | None = None,
        encodings: Mapping[str, Encoding] = MappingProxyType({}),
    ) -> None:
        self.k, self.formats, self.epilogue = k, task.formats, task.epilogue
        formats, epilogue = task.formats, task.epilogue

        def vector(name: str, otherwise: float) -> Value:
            given = operands.get(name)
            return of_channels(given) if given else k.constant(otherwise, FLOAT32)

        def zero_point(role: str) -> Value:
            if role in encodings:
                return encodings[role].zero
            given = operands.get(f"{role}_zero")
            return k.load(given) if given else k.constant(0, INT32)

        self.gain, self.zero = vector("y_gain", 1.0), zero_point("y")
        if "y" in encodings:
            self.gain *= encodings["y"].inverse
        self.early = (
            formats.y in TOPS
            and epilogue.activation in ("none", "relu", "clip")
            and epilogue.residual in ("none", "before")
        )
        """The gain is positive, so it passes through these activations, which only set bounds."""
        scale, bias = vector("scale", 1.0), vector("bias", 0.0)
        if x_scale is not None:
            scale *= x_scale
        if formats.rounded_sum:
            gain = k.load(operands["sum_gain"])
            self._sum_line = scale * gain, bias * gain
            self._sum_low = -k.cast(zero_point("sum"), "float32")
            scale, bias = 1 / gain, k.constant(0, FLOAT32)
        self._residual_scale = vector("residual_scale", 1.0)
        if "residual" in encodings:
            self._residual_scale *= encodings["residual"].factor
        self._residual_zero = k.cast(zero_point("residual"), "float32")
        if epilogue.residual == "before" and formats.residual in TOPS:
            bias -= self._residual_scale * self._residual_zero
        if self.early:
            scale, bias = scale * self.gain, bias * self.gain
            self._residual_scale *= self.gain
        self._scale, self._bias = scale, bias
        if formats.y in TOPS:
            self._bounds = self._merged_bounds()

    @property
    def pending_bounds(self) -> list[Value]:
        """The activation's lower bound and then its upper one, where `scaled` leaves them out."""
        ends = {"relu": (0.0,), "clip": self.epilogue.parameters}.get(self.epilogue.activation, ())
        return [self.gain * end for end in ends] if self.early else []

    @property
    def may_be_negative(self) -> bool:
        activation, parameters = self.epilogue.activation, self.epilogue.parameters
        floored = activation == "relu" or (activation == "clip" and min(parameters) >= 0)
        return not (self.early and floored)

    def bounded(self, scaled: Value) -> Value:
        """A result of `scaled` within the activation's bounds. A NaN is kept."""
        for limit, end in zip((self.k.maximum, self.k.minimum), self.pending_bounds, strict=False):
            scaled = limit(scaled, end)
        return scaled

    def _merged_bounds(self) -> tuple[Scalar, Scalar]:
        k = self.k
        low = -k.cast(self.zero, "float32")
        high = low + TOPS[self.formats.y]
        if not self.early or self.epilogue.activation == "none":
            return low, high
        if self.epilogue.activation == "relu":
            return 0.0, high
        first, last = (k.minimum(k.maximum(end, low), high) for end in self.pending_bounds)
        return first, last

    def scaled(
        self, accumulator: Value, residual: Value | None = None, row_scale: Value | None = None
    ) -> Value:
        """The float32 result. That for an integer output is in its steps, and is not yet bounded.

        `residual` holds the stored values as floats.
        """
        k, epilogue = self.k, self.epilogue
        value = k.cast(accumulator, "float32")
        if row_scale is not None:
            value *= row_scale
        if self.formats.rounded_sum:
            value = k.maximum(k.fma(value, *self._sum_line), self._sum_low)
            value = k.minimum(value, self._sum_low + TOPS["uint8"]) + ROUNDER - ROUNDER
        value = k.fma(value, self._scale, self._bias)
        if residual is not None and epilogue.residual == "before":
            value = k.fma(residual, self._residual_scale, value)
        if self.early:
            return value
        value = apply_epilogue(k, epilogue, value, None)
        if residual is not None and epilogue.residual == "after":
            value = k.fma(residual - self._residual_zero, self._residual_scale, value)
        if residual is not None and epilogue.residual == "times":
            value *= (residual - self._residual_zero) * self._residual_scale
        return value * self.gain if self.formats.y in TOPS else value

    def levels(self, scaled: Value) -> Value:
        """What an integer output stores for a result of `scaled`."""
        return to_levels(self.k, scaled, *self._bounds, self.zero, self.formats.y)
