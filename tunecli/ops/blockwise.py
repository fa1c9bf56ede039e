"""Matrix products whose weights have 4 to 8 bits, with a scale for each block along K."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeAlias, get_args

import numpy as np

from tunecli.ops.digest import digest
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.formats import block_format
from tunecli.ops.quantisation import hadamard
from tunecli.ops.task import Array, Operand, Task, dimensions, join_name, numpy_type
from tunecli.sizes import Size

Block: TypeAlias = Literal[16, 32, 64, 128, 256]
Bits: TypeAlias = Literal[4, 5, 6, 8]
ZeroPoints: TypeAlias = Literal["none", "uint8", "float32"]

LARGEST_INPUT = 127
"""What the largest magnitude in a block of `x` is rounded to."""
LEAST_MAGNITUDE = 1e-30
"""A block of `x` is scaled as if it reached this, so that the factor stays finite."""
ROTATED_BLOCK: Block = 64
"""The channels that are rotated together and share a scale. It is also the K of an AMX tile."""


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
    bits: Bits = 4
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
        return block_format(self.bits)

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
        inputs["weight"] = rng.integers(
            2 * self.middle, size=inputs["weight"].shape, dtype=np.uint8
        )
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
        largest = largest[:, : x.shape[1]]
        codes = np.rint(x * (np.float32(LARGEST_INPUT) / largest))
        return np.asarray(codes * (largest.astype(np.float64) / LARGEST_INPUT))


@dataclass(frozen=True)
class RotatedMatmul(BlockwiseMatmul):
    """`y = epilogue(hadamard((x - x_mean) * x_gain) @ ((weight - middle) * scales))`.

    This is the form to which tunecli itself rounds a float32 weight. The gain evens out the
    channels, and the transform shares each outlier out over its block, so that both operands are
    near to Gaussian. Rows are padded with zeros to whole blocks, so the weight has `depth` rows.
    The scales are bfloat16 and may be negative. There are no zero points.
    """

    kind: ClassVar[str] = "rotated_matmul"
    block: Block = ROTATED_BLOCK
    rounds_input: bool = True

    @property
    def depth(self) -> int:
        return self.blocks * self.block

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return (
            Operand("x", (self.m, self.k), self.dtype),
            Operand("x_mean", (self.k,), "float32", constant=True),
            Operand("x_gain", (self.k,), "float32", constant=True),
            Operand("weight", (self.depth, self.n), "uint8", constant=True),
            Operand("scales", (self.blocks, self.n), "bfloat16", constant=True),
            *self.epilogue.operands((self.m, self.n), self.dtype),
        )

    def deviation(self, operand: Operand) -> float:
        return self.block**-0.5 if operand.name == "x_gain" else super().deviation(operand)

    def reference(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        smoothed = (inputs["x"] - inputs["x_mean"]) * inputs["x_gain"]
        x = hadamard(np.pad(smoothed, ((0, 0), (0, self.depth - self.k))), self.block)
        return super().reference({**inputs, "x": x})


@dataclass(frozen=True)
class RotatedGather(Task):
    """`y[m, k]` holds the columns `ids[m]` of the matrix that a `RotatedMatmul` multiplies by.

    So an embedding can read the output layer's weights. A negative id counts from the end. An id
    that is out of range gives column 0, and is for whoever reads `y` to refuse.
    """

    kind: ClassVar[str] = "rotated_gather"
    m: Size
    k: int
    n: int
    bits: Bits = 8
    ids: Literal["int32", "int64"] = "int64"
    dtype: str = "float32"

    @property
    def matmul(self) -> RotatedMatmul:
        return RotatedMatmul(self.m, self.k, self.n, self.bits)

    @property
    def precision(self) -> str:
        return block_format(self.bits)

    @property
    def tunable(self) -> bool:
        return False

    @property
    def name(self) -> str:
        sizes = dimensions((self.m, self.k, self.n))
        return join_name(self.kind, sizes, f"w{self.bits}", digest(self), dtype=self.dtype)

    @property
    def flops(self) -> int:
        return self.m * self.k * self.matmul.block.bit_length()

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return (Operand("ids", (self.m,), self.ids), *self.matmul.inputs[2:])

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("y", (self.m, self.k), self.dtype),)

    def sample_inputs(self, rng: np.random.Generator) -> dict[str, Array]:
        inputs = self.matmul.sample_inputs(rng)
        inputs["ids"] = rng.integers(-self.n - 1, self.n + 1, self.m).astype(numpy_type(self.ids))
        return {operand.name: inputs[operand.name] for operand in self.inputs}

    def reference(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        ids, matmul = inputs["ids"], self.matmul
        columns = np.where((ids >= -self.n) & (ids < self.n), ids, 0)
        picked = {name: inputs[name][:, columns] for name in ("weight", "scales")}
        rotated = matmul.weight_of(picked).values("float64").T
        return {"y": hadamard(rotated, matmul.block)[:, : self.k] * inputs["x_gain"]}


@dataclass(frozen=True)
class BlockWeight:
    """A quantised `[k, n]` matrix as a model gives it, in blocks of any size."""

    codes: Array
    scales: Array
    zero_points: Array
    """uint8 or float32, and broadcast to the scales' shape."""
    bits: Bits
    block: int

    def values(self, dtype: str) -> Array:
        """The numbers that the codes stand for."""
        values = self.codes.astype(dtype)
        zero_points = np.broadcast_to(self.zero_points, self.scales.shape)
        with np.errstate(all="ignore"):
            for block, start in enumerate(range(0, len(values), self.block)):
                rows = values[start : start + self.block]
                rows -= zero_points[block]
                rows *= self.scales[block].astype(dtype)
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
