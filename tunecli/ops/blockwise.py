"""A matrix product whose weights have 4 or 8 bits, with a scale for each block along the depth."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeAlias, get_args

import numpy as np

from tunecli.ops.digest import digest
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.task import Array, Operand, Task, dimensions, join_name
from tunecli.sizes import Size

Block: TypeAlias = Literal[16, 32, 64, 128, 256]
ZeroPoints: TypeAlias = Literal["none", "uint8", "float32"]

LARGEST_INPUT = 127
"""What the largest magnitude in a block of `x` is rounded to."""
LEAST_MAGNITUDE = 1e-30
"""A block of `x` is scaled as if it reached this, so that the factor stays finite."""


@dataclass(frozen=True)
class BlockwiseMatmul(Task):
    """`y[m, n] = epilogue(x[m, k] @ ((weight[k, n] - zero_points) * scales))`.

    The weight holds one unsigned code in each byte, until a template packs it. `block` rows of it
    share a row of the scales and of the zero points, and the last block may be short.
    """

    kind: ClassVar[str] = "blockwise_matmul"
    m: Size
    k: int
    n: int
    bits: Literal[4, 8] = 4
    block: Block = 32
    zero_points: ZeroPoints = "none"
    """Their dtype. With none, the zero point is `middle`."""
    rounds_input: bool = False
    """Each block of a row of `x` is first rounded to int8, with a scale of its own."""
    epilogue: Epilogue = field(default_factory=Epilogue)
    dtype: str = "float32"

    @property
    def blocks(self) -> int:
        return -(-self.k // self.block)

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def precision(self) -> str:
        return "int4" if self.bits == 4 else "int8_blocks"

    @property
    def name(self) -> str:
        zero_points = {"none": "", "uint8": "z", "float32": "zf"}[self.zero_points]
        return join_name(
            self.kind,
            dimensions((self.m, self.k, self.n)),
            f"w{self.bits}b{self.block}{zero_points}",
            "x8" * self.rounds_input,
            self.epilogue.name,
            digest(self) if self.symbols else "",
            dtype=self.dtype,
        )

    @property
    def flops(self) -> int:
        return 2 * self.m * self.k * self.n

    @property
    def inputs(self) -> tuple[Operand, ...]:
        table = (self.blocks, self.n)
        zero_points = Operand("zero_points", table, self.zero_points, constant=True)
        return (
            Operand("x", (self.m, self.k), self.dtype),
            Operand("weight", (self.k, self.n), "uint8", constant=True),
            Operand("scales", table, self.dtype, constant=True),
            *([] if self.zero_points == "none" else [zero_points]),
            *self.epilogue.operands((self.m, self.n), self.dtype),
        )

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("y", (self.m, self.n), self.dtype),)

    def deviation(self, operand: Operand) -> float:
        return self.k**-0.5 / self.middle if operand.name == "scales" else 1.0

    def sample_inputs(self, rng: np.random.Generator) -> dict[str, Array]:
        inputs = super().sample_inputs(rng)
        inputs["weight"] = rng.integers(2 * self.middle, size=(self.k, self.n), dtype=np.uint8)
        if self.zero_points != "none":
            spread = rng.random((self.blocks, self.n)) * 2 * self.middle
            inputs["zero_points"] = spread.astype(self.zero_points)
        return inputs

    def weight_of(self, inputs: Mapping[str, Array]) -> "BlockWeight":
        zero_points = inputs.get("zero_points", np.array(self.middle, np.uint8))
        return BlockWeight(inputs["weight"], inputs["scales"], zero_points, self.bits, self.block)

    def reference(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        x = self._rounded(inputs["x"]) if self.rounds_input else inputs["x"].astype(np.float64)
        return {"y": self.epilogue.reference(x @ self.weight_of(inputs).values("float64"), inputs)}

    def _rounded(self, x: Array) -> Array:
        # In float32, step by step as the kernels do it, so that ties fall the same way.
        largest = np.maximum.reduceat(np.abs(x), range(0, self.k, self.block), axis=1)
        largest = np.maximum(largest, np.float32(LEAST_MAGNITUDE)).repeat(self.block, axis=1)
        largest = largest[:, : self.k]
        codes = np.rint(x * (np.float32(LARGEST_INPUT) / largest))
        return np.asarray(codes * (largest.astype(np.float64) / LARGEST_INPUT))


@dataclass(frozen=True)
class BlockWeight:
    """A quantised `[k, n]` matrix as a model gives it, in blocks of any size."""

    codes: Array
    scales: Array
    zero_points: Array
    """uint8 or float32, and broadcast to the scales' shape."""
    bits: Literal[4, 8]
    block: int

    def values(self, dtype: str) -> Array:
        """The numbers that the codes stand for."""
        values = self.codes.astype(dtype)
        zero_points = np.broadcast_to(self.zero_points, self.scales.shape)
        with np.errstate(all="ignore"):
            for block, start in enumerate(range(0, len(values), self.block)):
                rows = values[start : start + self.block]
                rows -= zero_points[block]
                rows *= self.scales[block]
        return values

    def as_task(self, m: Size, rounds_input: bool) -> tuple[BlockwiseMatmul, list[Array]] | None:
        """The product with `m` rows and its constant operands, unless no `Block` divides ours."""
        k, n = self.codes.shape
        blocks = get_args(Block)
        fine: Any = math.gcd(self.block, blocks[-1])
        if self.block not in blocks and self.block >= k:
            # One block for the whole depth can be cut up in any way.
            fine = max(math.gcd(k, blocks[-1]), 32)
        if fine not in blocks:
            return None
        kind: Any = self.zero_points.dtype.name
        if (self.zero_points == 1 << (self.bits - 1)).all():
            kind = "none"
        task = BlockwiseMatmul(m, k, n, self.bits, fine, kind, rounds_input)
        tables = [self.scales.astype(np.float32, copy=False)]
        if kind != "none":
            tables.append(np.broadcast_to(self.zero_points, self.scales.shape))
        if fine != self.block:
            tables = [table[np.arange(0, k, fine) // self.block] for table in tables]
        return task, [self.codes, *tables]
