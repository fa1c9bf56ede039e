"""Rows multiplied by the matrices that they pick from a stack, as in a mixture of experts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from tunecli.ops.blockwise import Block, BlockwiseMatmul
from tunecli.ops.digest import digest
from tunecli.ops.matmul import Matmul
from tunecli.ops.task import Array, Operand, Task, dimensions, join_name
from tunecli.sizes import Size


@dataclass(frozen=True)
class Codes:
    """Weights in blocks along K. Their bytes are as a model has them, the lowest bits first."""

    bits: Literal[4, 8]
    block: Block
    zero_points: bool = False
    rounds_input: bool = False


@dataclass(frozen=True)
class GroupedMatmul(Task):
    """`y[row, pick] = x[row] @ weight[ids[row, pick]].T + bias[ids[row, pick]]`.

    The weight is `[group, n, k]`, and scales and zero points are `[group, n, block]`. Kernels trust
    the ids to be in range.
    """

    kind: ClassVar[str] = "grouped_matmul"
    m: Size
    picks: int
    k: int
    n: int
    groups: int
    bias: bool = False
    storage: str = ""
    """float16 or bfloat16, for float weights that are not float32."""
    codes: Codes | None = None
    dtype: str = "float32"

    @property
    def product(self) -> Matmul | BlockwiseMatmul:
        """That of one group with one row."""
        if (codes := self.codes) is None:
            return Matmul(1, self.k, self.n, storage=self.storage)
        zero_points: Literal["none", "uint8"] = "uint8" if codes.zero_points else "none"
        return BlockwiseMatmul(
            1, self.k, self.n, codes.bits, codes.block, zero_points, codes.rounds_input
        )

    @property
    def precision(self) -> str:
        return self.product.precision

    @property
    def widens(self) -> bool:
        return bool(self.storage)

    @property
    def name(self) -> str:
        sizes = dimensions((self.m, self.picks, self.k, self.n))
        weights = f"w{self.codes.bits}b{self.codes.block}" if self.codes else self.storage
        return join_name(
            self.kind, sizes, f"of{self.groups}", weights, digest(self), dtype=self.dtype
        )

    @property
    def flops(self) -> int:
        return 2 * self.m * self.picks * self.k * self.n

    @property
    def inputs(self) -> tuple[Operand, ...]:
        inputs = [
            Operand("x", (self.m, self.k), self.dtype),
            Operand("ids", (self.m, self.picks), "int64"),
        ]
        for operand in self.product.inputs[1:]:
            depth = operand.shape[0]
            if self.codes and operand.name == "weight":
                depth = depth * self.codes.bits // 8
            inputs.append(Operand(operand.name, (self.groups, self.n, depth), operand.dtype, True))
        if self.bias:
            inputs.append(Operand("bias", (self.groups, self.n), self.dtype, constant=True))
        return tuple(inputs)

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("y", (self.m, self.picks, self.n), self.dtype),)

    def deviation(self, operand: Operand) -> float:
        return self.product.deviation(operand)

    def sample_inputs(self, rng: np.random.Generator) -> dict[str, Array]:
        inputs = super().sample_inputs(rng)
        inputs["ids"] = rng.integers(self.groups, size=(self.m, self.picks))
        if codes := self.codes:
            inputs["weight"] = rng.integers(256, size=inputs["weight"].shape, dtype=np.uint8)
        if codes and codes.zero_points:
            shape = inputs["scales"].shape
            inputs["zero_points"] = rng.integers(1 << codes.bits, size=shape, dtype=np.uint8)
        return inputs

    def constants_of(self, inputs: Mapping[str, Array], group: int) -> dict[str, Array]:
        """One group's, as `product` takes them."""
        own = {operand.name: inputs[operand.name][group] for operand in self.product.inputs[1:]}
        if self.codes:
            own["weight"] = unpacked(own["weight"], self.codes.bits)
        return {name: array.T for name, array in own.items()}

    def reference(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        y = np.zeros(self.outputs[0].shape)
        for group in np.unique(inputs["ids"]).tolist():
            rows, picks = np.nonzero(inputs["ids"] == group)
            operands = {"x": inputs["x"][rows], **self.constants_of(inputs, group)}
            y[rows, picks] = self.product.reference(operands)["y"]
            y[rows, picks] += inputs["bias"][group] if self.bias else 0
        return {"y": y}


def unpacked(packed: Array, bits: int) -> Array:
    """The codes along the last axis, one in each byte. The lowest bits come first."""
    parts = [(packed >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
    return np.stack(parts, -1).reshape(*packed.shape[:-1], -1)
