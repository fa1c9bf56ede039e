"""A matmul, or pointwise convolution, of inputs that the model first joins side by side."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from tunecli.ops.digest import digest
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.strided import span, view
from tunecli.ops.task import Array, Operand, Task, dimensions, join_name
from tunecli.sizes import Size


@dataclass(frozen=True)
class ConcatMatmul(Task):
    """`y[m, n] = epilogue(concat(x0, x1, ...) @ weight.T)`, with no copy of the parts."""

    kind: ClassVar[str] = "concat_matmul"
    m: Size
    widths: tuple[int, ...]
    pitches: tuple[int, ...]
    """From one of a part's rows to the next. It may be a slice of a wider tensor."""
    n: int
    epilogue: Epilogue = field(default_factory=Epilogue)
    dtype: str = "float32"

    @property
    def k(self) -> int:
        return sum(self.widths)

    @property
    def name(self) -> str:
        sizes = dimensions((self.m, self.k, self.n))
        return join_name(self.kind, sizes, self.epilogue.name, digest(self), dtype=self.dtype)

    @property
    def flops(self) -> int:
        return 2 * self.m * self.k * self.n

    @property
    def parts(self) -> dict[str, tuple[int, int]]:
        """Each operand's width and pitch."""
        pairs = zip(self.widths, self.pitches, strict=True)
        return {f"x{number}": pair for number, pair in enumerate(pairs)}

    @property
    def inputs(self) -> tuple[Operand, ...]:
        parts = (
            Operand(name, (span((self.m, width), (pitch, 1)),), self.dtype)
            for name, (width, pitch) in self.parts.items()
        )
        weight = Operand("weight", (self.n, self.k), self.dtype, constant=True)
        return (*parts, weight, *self.epilogue.operands((self.m, self.n), self.dtype))

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("y", (self.m, self.n), self.dtype),)

    def deviation(self, operand: Operand) -> float:
        return self.k**-0.5 if operand.name == "weight" else 1.0

    def reference(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        parts = [
            view(inputs[name], (self.m, width), (pitch, 1))
            for name, (width, pitch) in self.parts.items()
        ]
        total = np.concatenate(parts, axis=1) @ inputs["weight"].astype(np.float64).T
        return {"y": self.epilogue.reference(total, inputs)}
