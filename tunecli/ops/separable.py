"""A depthwise convolution together with the dense convolutions on either side of it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from tunecli.ops.conv import Conv, window_name
from tunecli.ops.digest import digest
from tunecli.ops.task import Array, Operand, Task, dimensions, join_name


@dataclass(frozen=True)
class Separable(Task):
    """`project(depthwise(expand(x)))` in two dimensions, so that no whole map lies in between.

    `project` is pointwise. Only the last stage may have a residual. The operands are `x`, and then
    each stage's others, named as in `expand.weight`.
    """

    kind: ClassVar[str] = "separable"
    expand: Conv | None
    depthwise: Conv
    project: Conv | None
    dtype: str = "float32"

    @property
    def stages(self) -> dict[str, Conv]:
        stages = {"expand": self.expand, "depthwise": self.depthwise, "project": self.project}
        return {name: conv for name, conv in stages.items() if conv is not None}

    @property
    def name(self) -> str:
        first = self.expand or self.depthwise
        return join_name(
            "conv2d",
            f"n{dimensions((first.batch,))}" * (first.batch != 1),
            dimensions((*first.sizes, first.in_channels)),
            f"to{self.expand.out_channels}" if self.expand else "",
            "depthwise",
            window_name(self.depthwise.axes),
            f"to{self.project.out_channels}" if self.project else "",
            digest(self),
            dtype=self.dtype,
        )

    @property
    def flops(self) -> int:
        return sum(conv.flops for conv in self.stages.values())

    @property
    def inputs(self) -> tuple[Operand, ...]:
        others = (
            replace(operand, name=f"{stage}.{operand.name}")
            for stage, conv in self.stages.items()
            for operand in conv.inputs[1:]
        )
        return ((self.expand or self.depthwise).inputs[0], *others)

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (self.project or self.depthwise).outputs

    def deviation(self, operand: Operand) -> float:
        stage, _, name = operand.name.partition(".")
        return self.stages[stage].deviation(replace(operand, name=name)) if name else 1.0

    def reference(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        value = inputs["x"]
        for stage, conv in self.stages.items():
            own = {operand.name: inputs[f"{stage}.{operand.name}"] for operand in conv.inputs[1:]}
            value = conv.reference({"x": value, **own})["y"]
        return {"y": value}
