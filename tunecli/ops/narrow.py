"""Matmuls and convolutions that multiply in fewer bits than float32 has."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import ClassVar, Literal

import numpy as np

from tunecli.ops.conv import Conv
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.formats import FORMATS, require_elementwise
from tunecli.ops.matmul import Matmul
from tunecli.ops.quantisation import (
    COLUMN_NORM,
    TOPS,
    by_rows,
    by_tensor,
    mixed,
    steps_from_zero,
    to_float_format,
)
from tunecli.ops.rescaling import RANGE_SIZE, steps_of, stored_with_range
from tunecli.ops.task import Array, Operand, Shape, Task, numpy_type

MOST_DEPTH = 1 << 16
"""Of an integer product, so that its int32 sums cannot overflow."""
SHORT_WEIGHT = 64


@dataclass(frozen=True)
class Formats:
    """The format of a task's products, and the dtypes in which its activations lie in memory."""

    precision: str = "bfloat16"
    scaling: Literal["fixed", "rows", "tensor"] = "fixed"
    """Where an integer input's scale comes from: constants, each row, or the whole input."""
    levels: Literal["uint8", "uint16"] = "uint8"
    """The integers that an input is rounded to. Rows in int16 have 16 bits whatever this says."""
    x: str = "float32"
    residual: str = "float32"
    y: str = "float32"
    """As int32 it is the bare accumulator, with no scale and no epilogue."""
    rounded_sum: bool = False
    """The biased sum goes through uint8 before the residual is added, as in a QDQ model."""
    short_weights: bool = False
    """Its int8 weights lie within SHORT_WEIGHT of zero, which x86 without VNNI does faster."""
    mixed: Literal[1, 2, 4, 8, 16] = 1
    """A row is rounded after `mixed` with this count. Its length is a multiple of 16 times that."""
    rescaled: tuple[Literal["residual", "x", "y"], ...] = ()
    """The integer activations with calibrated scales, which a call's data may overrule."""

    def __post_init__(self) -> None:
        require_elementwise(self.precision)

    @property
    def integer(self) -> bool:
        return FORMATS[self.precision].kind == "integer"

    @property
    def weight(self) -> str:
        return FORMATS[self.precision].dtypes[0]

    @property
    def name(self) -> str:
        stored = {"from": self.x, "plus": self.residual, "to": self.y}
        parts = [
            self.precision,
            self.scaling * (self.scaling != "fixed"),
            "12bit" * (self.levels == "uint16"),
            f"mixed{self.mixed}" * (self.mixed > 1),
            "short" * self.short_weights,
            "rounded" * self.rounded_sum,
            *(f"{role}_{dtype}" for role, dtype in stored.items() if dtype != "float32"),
            *(("rescaled", *self.rescaled) if self.rescaled else ()),
        ]
        return "_".join(filter(None, parts))


class Narrow(Task):
    """A product of rounded operands, with its epilogue in float32.

    An integer tensor stands for `(stored - zero) * scale`, and a float is stored as
    `round(value * gain) + zero`. These constants follow the float task's operands, where needed:

    scale, weight_sums               each output channel's factor, and the sum of its weights
    x_mean, x_gain, x_zero           `x` is rounded from `(x - x_mean) * x_gain`
    sum_gain, sum_zero               of a rounded sum
    residual_scale, residual_zero    of an integer residual
    y_gain, y_zero                   of an integer output

    An activation that is `rescaled` comes with its range (`ops/rescaling.py`), which holds its zero
    point: the inputs `x_range` and `residual_range`, and the output `y_range`.

    `scale` includes a fixed scale of `x`. Whoever makes the weights keeps the sums within int32.
    """

    formats: Formats
    epilogue: Epilogue

    @cached_property
    def wide(self) -> Conv | Matmul:
        """The float32 task of the same sizes."""
        kind = Conv if isinstance(self, Conv) else Matmul
        return kind(**{field.name: getattr(self, field.name) for field in fields(kind)})

    @property
    def channels(self) -> tuple[int, int]:
        """Of the input and of the output."""
        wide = self.wide
        return (wide.in_channels, wide.out_channels) if isinstance(wide, Conv) else (wide.k, wide.n)

    @property
    def precision(self) -> str:
        return self.formats.precision

    @property
    def ranges_read(self) -> tuple[str, ...]:
        """The inputs that come with a range. A float32 `x` gets its own inside the kernel."""
        formats = self.formats
        return tuple(
            role for role in formats.rescaled if role != "y" and getattr(formats, role) in TOPS
        )

    @property
    def rounded_outputs(self) -> tuple[str, ...]:
        return ("y",) * (self.formats.y in TOPS)

    @property
    def name(self) -> str:
        return f"{self.wide.name}_{self.formats.name}"

    @property
    def inputs(self) -> tuple[Operand, ...]:
        formats, (inputs, outputs) = self.formats, self.channels
        dtypes = {"x": formats.x, "weight": formats.weight, "residual": formats.residual}
        scaling = formats.scaling if formats.integer else ""
        constants = (
            ("scale", outputs, formats.integer and formats.y != "int32"),
            ("weight_sums", outputs, formats.integer),
            ("x_mean", inputs, scaling == "rows"),
            ("x_gain", inputs, scaling in ("fixed", "rows") and formats.x == "float32"),
            ("x_zero", 1, scaling == "fixed" and "x" not in self.ranges_read),
            ("sum_gain", 1, formats.rounded_sum),
            ("sum_zero", 1, formats.rounded_sum),
            ("residual_scale", outputs, formats.residual in TOPS),
            ("residual_zero", 1, formats.residual in TOPS and "residual" not in self.ranges_read),
            ("y_gain", outputs, formats.y in TOPS),
            ("y_zero", 1, formats.y in TOPS),
        )
        return (
            *(replace(one, dtype=dtypes.get(one.name, one.dtype)) for one in self.wide.inputs),
            *(
                Operand(
                    name, (size,), "int32" if name.endswith(("zero", "sums")) else "float32", True
                )
                for name, size, wanted in constants
                if wanted
            ),
            *map(_range_of, self.ranges_read),
        )

    @property
    def outputs(self) -> tuple[Operand, ...]:
        y = replace(self.wide.outputs[0], dtype=self.formats.y)
        return (y, _range_of("y")) if "y" in self.formats.rescaled else (y,)

    def weight_sums(self, weight: Array) -> Array:
        axes = tuple(range(1, weight.ndim)) if isinstance(self, Conv) else (0,)
        return weight.sum(axes, np.int32)

    def sample_inputs(self, rng: np.random.Generator) -> dict[str, Array]:
        """Calibrated scales suit them, so that a kernel is timed as it usually runs."""
        samples = self._random_inputs(rng)
        if "y" in self.formats.rescaled:
            steps = self._unrounded(samples) * samples["y_gain"]
            low, high, top = steps.min(initial=0), steps.max(initial=0), TOPS[self.formats.y]
            fit = 0.8 * top / ((high - low) or 1)
            samples["y_gain"] *= np.float32(fit)
            samples["y_zero"][:] = -low * fit * 1.2
        return samples

    def _random_inputs(self, rng: np.random.Generator) -> dict[str, Array]:
        formats, samples = self.formats, self.wide.sample_inputs(rng)
        depth = samples["weight"].size // self.channels[1]
        tops = {"x": TOPS[formats.levels], "sum": 255}
        tops |= {role: TOPS.get(getattr(formats, role), 0) for role in ("residual", "y")}
        for operand in self.inputs:
            role, _, kind = operand.name.partition("_")
            if operand.dtype in TOPS:
                values: Array = rng.integers(tops[role] + 1, size=operand.shape)
            elif kind == "range":
                values = np.array([1, tops[role] // 2, 0])
            elif kind == "zero" and role in formats.rescaled:
                values = np.array([tops[role] // 2])
            elif kind == "zero":
                values = rng.integers(tops[role] // 4, tops[role] * 3 // 4, operand.shape)
            elif kind in ("gain", "scale"):
                # A few values saturate, and one step of a rounded sum is at most one of `y`.
                gain = rng.uniform(0.8, 1.0, operand.shape) * tops[role] / 4
                values = 1 / gain if kind == "scale" else gain * (1.5 if role == "sum" else 1)
            else:
                values = samples.get(operand.name, rng.uniform(-1, 1, operand.shape))
            samples[operand.name] = np.asarray(values).astype(numpy_type(operand.dtype))
        if not formats.integer:
            return samples | {"weight": to_float_format(samples["weight"], formats.precision)}
        if formats.x == "uint8" or formats.scaling == "tensor":
            zero = samples["x_zero"][0] if "x_zero" in samples else tops["x"] // 2
            samples["x"] = _mostly_small(samples["x"], zero, rng)
        largest = min(_largest_weight(formats, depth), np.iinfo(formats.weight).max)
        weight = _bell_shaped(largest, samples["weight"].shape, rng).astype(formats.weight)
        spread = 1 if formats.scaling == "tensor" else tops["x"] / 3 * math.sqrt(formats.mixed)
        scale = rng.uniform(0.5, 1.5, self.channels[1]) / (math.sqrt(depth) * largest / 4 * spread)
        scales = {"scale": scale.astype(np.float32)} if "scale" in samples else {}
        return samples | {"weight": weight, "weight_sums": self.weight_sums(weight), **scales}

    def reference(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        y, dtype = self._unrounded(inputs), self.formats.y
        if dtype not in TOPS:
            return {"y": y.astype(np.int64).astype(dtype) if dtype == "int32" else y}
        steps, zero = y * inputs["y_gain"], inputs["y_zero"]
        if "y" not in self.formats.rescaled:
            return {"y": (steps_from_zero(steps, zero, dtype) + zero).astype(dtype)}
        levels, y_range = stored_with_range(steps, zero, dtype, may_clip=True)
        return {"y": levels.astype(dtype), "y_range": y_range}

    def _unrounded(self, inputs: Mapping[str, Array]) -> Array:
        formats, values = self.formats, dict(inputs)
        product = replace(self.wide, epilogue=Epilogue())
        total = product.reference({"x": self._rounded(inputs), "weight": inputs["weight"]})["y"]
        total = total * inputs.get("scale", 1) + inputs.get("bias", 0)
        if formats.rounded_sum:
            gain = inputs["sum_gain"]
            total = steps_from_zero(total * gain, inputs["sum_zero"], "uint8") / gain
        if "residual" in inputs:
            values["residual"] = self._centred(inputs, "residual") * inputs.get("residual_scale", 1)
        return replace(self.epilogue, bias=False).reference(total, values)

    def _centred(self, inputs: Mapping[str, Array], role: str) -> Array:
        if role in self.ranges_read:
            return steps_of(inputs[role], inputs[f"{role}_range"], getattr(self.formats, role))
        return inputs[role].astype(np.float64) - inputs.get(f"{role}_zero", 0)

    def _rounded(self, inputs: Mapping[str, Array]) -> Array:
        """The left operand of the product, so that zero is what padding holds."""
        formats, x = self.formats, inputs["x"]
        if not formats.integer:
            return to_float_format(x, formats.precision)
        if formats.x in TOPS:
            return self._centred(inputs, "x")
        if formats.scaling == "tensor":
            return by_tensor(x, formats.levels)
        if formats.scaling == "rows":
            smoothed = (x - inputs["x_mean"]) * inputs["x_gain"]
            return by_rows(mixed(smoothed, formats.mixed), formats.precision)
        planar = isinstance(self, Conv) and self.planar_input
        gain = inputs["x_gain"].reshape(-1, *(1,) * (x.ndim - 2) * planar)
        if "x" not in formats.rescaled:
            return steps_from_zero(x * gain, inputs["x_zero"], formats.levels)
        stored = stored_with_range(x * gain, inputs["x_zero"], formats.levels, may_clip=False)
        return steps_of(*stored, formats.levels)


@dataclass(frozen=True)
class NarrowMatmul(Narrow, Matmul):
    kind: ClassVar[str] = "narrow_matmul"
    formats: Formats = Formats()


@dataclass(frozen=True)
class NarrowConv(Narrow, Conv):
    """Its scaling is never by rows."""

    kind: ClassVar[str] = "narrow_conv"
    formats: Formats = Formats()


def narrowed(task: Conv | Matmul, formats: Formats) -> NarrowConv | NarrowMatmul:
    kind = NarrowConv if isinstance(task, Conv) else NarrowMatmul
    own = {field.name: getattr(task, field.name) for field in fields(task)}
    own["formats"] = formats
    return kind(**own)


def unguarded(task: Task) -> Task:
    """The task with none of its scales ever overruled, as logs of format 2 have it.

    It has the same configs, and they rank alike.
    """
    if isinstance(task, NarrowConv | NarrowMatmul) and task.formats.rescaled:
        return replace(task, formats=replace(task.formats, rescaled=()))
    return task


def is_bare(task: Task) -> bool:
    return isinstance(task, Narrow) and task.formats.y == "int32"


def _range_of(role: str) -> Operand:
    return Operand(f"{role}_range", (RANGE_SIZE,), "float32")


def _mostly_small(x: Array, zero: int, rng: np.random.Generator) -> Array:
    """Inputs of which only the last thirty-second spread over the whole range.

    Real activations are like that, and some kernels have other code for small values.
    """
    if x.dtype == np.uint8:
        values, small = x.flatten(), zero + _bell_shaped(63, x.size, rng)
    else:
        values = rng.uniform(-0.4, 4, x.size)
        small = values / 4
    head = x.size * 31 // 32
    values[:head] = small[:head]
    return values.astype(x.dtype).reshape(x.shape)


def _bell_shaped(largest: int, shape: int | Shape, rng: np.random.Generator) -> Array:
    """Whole numbers like trained weights, of which few come near the largest."""
    values = rng.standard_normal(shape, np.float32) * np.float32(max(largest / 4, 1))
    return np.rint(values).clip(-largest, largest)


def _largest_weight(formats: Formats, depth: int) -> int:
    """With which no sum overflows, even if every weight is as large."""
    if formats.precision == "int8":
        return SHORT_WEIGHT if formats.short_weights else 127
    if formats.scaling == "rows":
        return int(COLUMN_NORM / math.sqrt(depth))
    return (2**31 - 1) // (TOPS[formats.levels] * depth)
