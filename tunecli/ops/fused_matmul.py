"""A matmul together with the norm before it, or with the matmul that it gates, or with both."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, TypeAlias

import numpy as np

from tunecli.ops.blockwise import LARGEST_INPUT, BlockwiseMatmul, RotatedMatmul
from tunecli.ops.digest import digest
from tunecli.ops.formats import tolerances_of
from tunecli.ops.generic import Generic
from tunecli.ops.matmul import Matmul
from tunecli.ops.narrow import NarrowMatmul
from tunecli.ops.task import Array, Operand, Task, dimensions, join_name, numpy_type

Linear: TypeAlias = Matmul | BlockwiseMatmul
NORM = "norm."
"""Before the names of the norm's operands."""
_TIES = 4
"""The values of a row that may fall on the other side of a tie after a norm in float32."""


@dataclass(frozen=True)
class FusedMatmul(Task):
    """`y` is the last of one or two products of the same `x`, and of the same sizes.

    With a norm, `x` is its result. The residual of a second product is the first one's result.
    The products' other operands have their number in front, as in `0.weight`.
    """

    kind: ClassVar[str] = "fused_matmul"
    products: tuple[Matmul, ...]
    norm: Generic | None = None
    dtype: str = "float32"

    @property
    def name(self) -> str:
        last = self.products[-1]
        return join_name(
            self.kind,
            dimensions((last.m, last.k, last.n)),
            self.norm.title if self.norm else "",
            last.epilogue.name,
            self.precision if self.precision != "float32" else "",
            digest(self),
            dtype=self.dtype,
        )

    @property
    def precision(self) -> str:
        return self.products[-1].precision

    @property
    def widens(self) -> bool:
        return any(product.widens for product in self.products)

    @property
    def flops(self) -> int:
        return sum(product.flops for product in self.products)

    @property
    def rounding_error(self) -> float:
        return max(
            tolerances_of(dtype).result
            for product in self.products
            for dtype in (product.inputs[0].dtype, product.outputs[0].dtype)
        )

    def own_operands(self, number: int) -> dict[str, Operand]:
        """The inputs of a product that no other part gives it, by their names in this task."""
        given = ("x", "residual") if number else ("x",)
        operands = self.products[number].inputs
        return {f"{number}.{one.name}": one for one in operands if one.name not in given}

    @property
    def inputs(self) -> tuple[Operand, ...]:
        named = {"x": self.products[0].inputs[0]}
        if self.norm:
            named = {NORM + source.name: source for source in self.norm.inputs}
        for number in range(len(self.products)):
            named |= self.own_operands(number)
        return tuple(replace(operand, name=name) for name, operand in named.items())

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return self.products[-1].outputs

    @property
    def possible(self) -> bool:
        return super().possible and (self.norm is None or self.norm.possible)

    def sample_inputs(self, rng: np.random.Generator) -> dict[str, Array]:
        samples: dict[str, Array] = {}
        for number, product in enumerate(self.products):
            own = product.sample_inputs(rng)
            samples |= {f"{number}.{name}": array for name, array in own.items()}
        samples["x"] = samples["0.x"]
        if self.norm:
            samples |= {NORM + name: array for name, array in self.norm.sample_inputs(rng).items()}
        return {operand.name: samples[operand.name] for operand in self.inputs}

    def reference(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        def of(prefix: str) -> dict[str, Array]:
            return {name.removeprefix(prefix): array for name, array in inputs.items()}

        x = self.norm.reference(of(NORM))["y"] if self.norm else inputs["x"]
        given = {"x": _as_stored(x, self.products[0].inputs[0])}
        for number, product in enumerate(self.products):
            y = product.reference(of(f"{number}.") | given)["y"]
            given["residual"] = _as_stored(y, product.outputs[0])
        return {"y": y}


# A stored task is decoded by the types of its fields, so each kind of product has a class.


@dataclass(frozen=True)
class FusedNarrowMatmul(FusedMatmul):
    kind: ClassVar[str] = "fused_narrow_matmul"
    products: tuple[NarrowMatmul, ...]

    @property
    def rounding_error(self) -> float:
        return max(super().rounding_error, tolerances_of(self.precision).result)


@dataclass(frozen=True)
class FusedBlockwiseMatmul(FusedMatmul):
    kind: ClassVar[str] = "fused_blockwise_matmul"
    products: tuple[BlockwiseMatmul, ...]  # type: ignore[assignment]

    @property
    def rounding_error(self) -> float:
        first = self.products[0]
        ties = _TIES / (LARGEST_INPUT * first.k**0.5) if self.norm and first.rounds_input else 0.0
        return max(super().rounding_error, ties)


@dataclass(frozen=True)
class FusedRotatedMatmul(FusedBlockwiseMatmul):
    kind: ClassVar[str] = "fused_rotated_matmul"
    products: tuple[RotatedMatmul, ...]


FUSED_CLASSES: Mapping[type[Task], type[FusedMatmul]] = {
    Matmul: FusedMatmul,
    NarrowMatmul: FusedNarrowMatmul,
    BlockwiseMatmul: FusedBlockwiseMatmul,
    RotatedMatmul: FusedRotatedMatmul,
}
"""By the class of their products."""


def _as_stored(values: Array, operand: Operand) -> Array:
    return values.reshape(operand.shape).astype(numpy_type(operand.dtype))
