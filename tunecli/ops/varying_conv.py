"""A convolution whose weight is known only when the model runs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from tunecli.ops.conv import Conv
from tunecli.ops.task import Array, Operand, Task

MOST_WEIGHTS = 1 << 24
"""A float32 can count no further."""


def weight_places(conv: Conv) -> Array:
    """Each weight's position, from 1. Packed as a weight is, it tells where each one goes."""
    shape = conv.inputs[1].shape
    return np.arange(1, math.prod(shape) + 1, dtype=np.float32).reshape(shape)


@dataclass(frozen=True)
class VaryingConv(Task):
    """Its operands are the convolution's, none of them constant, and then `places`."""

    kind: ClassVar[str] = "varying_conv"
    conv: Conv
    dtype: str = "float32"

    @property
    def name(self) -> str:
        return f"{self.conv.name}_varying"

    @property
    def flops(self) -> int:
        return self.conv.flops

    @property
    def inputs(self) -> tuple[Operand, ...]:
        own = (replace(operand, constant=False) for operand in self.conv.inputs)
        return (*own, replace(self.conv.inputs[1], name="places"))

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return self.conv.outputs

    def sample_inputs(self, rng: np.random.Generator) -> dict[str, Array]:
        return self.conv.sample_inputs(rng) | {"places": weight_places(self.conv)}

    def reference(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self.conv.reference(inputs)
