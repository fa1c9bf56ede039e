"""Matrix products: with a constant weight, and between two batches of activations."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from tunecli.ops.digest import digest
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.strided import dense_strides, span, view
from tunecli.ops.task import Array, Operand, Shape, Task, dimensions, join_name
from tunecli.sizes import Size


@dataclass(frozen=True)
class Matmul(Task):
    """`y[m, n] = epilogue(x[m, k] @ weight[k, n])`."""

    kind: ClassVar[str] = "matmul"
    m: Size
    k: int
    n: int
    epilogue: Epilogue = field(default_factory=Epilogue)
    dtype: str = "float32"
    storage: str = field(default="", kw_only=True)
    """float16 or bfloat16, where a float32 task's weight has that type in the model."""

    @property
    def widens(self) -> bool:
        return bool(self.storage)

    @property
    def name(self) -> str:
        sizes = dimensions((self.m, self.k, self.n))
        return join_name(
            self.kind,
            sizes,
            self.storage and f"w_{self.storage}",
            self.epilogue.name,
            digest(self) if self.symbols else "",
            dtype=self.dtype,
        )

    @property
    def flops(self) -> int:
        return 2 * self.m * self.k * self.n

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return (
            Operand("x", (self.m, self.k), self.dtype),
            Operand("weight", (self.k, self.n), self.storage or self.dtype, constant=True),
            *self.epilogue.operands((self.m, self.n), self.dtype),
        )

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("y", (self.m, self.n), self.dtype),)

    def deviation(self, operand: Operand) -> float:
        return self.k**-0.5 if operand.name == "weight" else 1.0

    def reference(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        total = inputs["x"].astype(np.float64) @ inputs["weight"].astype(np.float64)
        return {"y": self.epilogue.reference(total, inputs)}


@dataclass(frozen=True)
class BatchMatmul(Task):
    """`y[*batch, m, n] = epilogue(a[*batch, m, k] @ b[*batch, k, n])`.

    Both operands are flat buffers read through strides, so a transpose or a broadcast (stride 0)
    costs no copy. In float64 and in integers it has no epilogue, and is not tuned.

    In int8, `a` is unsigned and has a zero point, both operands' rows are contiguous, and `y` is
    the exact sum in int32.
    """

    kind: ClassVar[str] = "batch_matmul"
    batch: Shape
    m: Size
    k: Size
    n: Size
    a_strides: Shape
    b_strides: Shape
    epilogue: Epilogue = field(default_factory=Epilogue)
    dtype: str = "float32"

    @classmethod
    def dense(cls, batch: Shape, m: int, k: int, n: int, dtype: str = "float32") -> "BatchMatmul":
        strides = dense_strides((*batch, m, k)), dense_strides((*batch, k, n))
        return cls(batch, m, k, n, *strides, dtype=dtype)

    @property
    def a_shape(self) -> Shape:
        return (*self.batch, self.m, self.k)

    @property
    def b_shape(self) -> Shape:
        return (*self.batch, self.k, self.n)

    @property
    def name(self) -> str:
        return join_name(
            self.kind,
            dimensions((*self.a_shape, self.n)),
            f"a{dimensions(self.a_strides)}" * (self.a_strides != dense_strides(self.a_shape)),
            f"b{dimensions(self.b_strides)}" * (self.b_strides != dense_strides(self.b_shape)),
            self.epilogue.name,
            digest(self) if self.symbols else "",
            dtype=self.dtype,
        )

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.a_shape) * self.n

    @property
    def tunable(self) -> bool:
        return self.dtype in ("float32", "float16")

    @property
    def inputs(self) -> tuple[Operand, ...]:
        a = Operand("a", (span(self.a_shape, self.a_strides),), self.dtype)
        b = Operand("b", (span(self.b_shape, self.b_strides),), self.dtype)
        if self.dtype == "int8":
            return replace(a, dtype="uint8"), b, Operand("a_zero", (1,), "int32")
        return a, b, *self.epilogue.operands(self.outputs[0].shape, self.dtype)

    @property
    def outputs(self) -> tuple[Operand, ...]:
        dtype = "int32" if self.dtype == "int8" else self.dtype
        return (Operand("y", (*self.batch, self.m, self.n), dtype),)

    def deviation(self, operand: Operand) -> float:
        return max(self.k, 1) ** -0.5 if operand.name == "b" else 1.0

    def reference(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        a = view(inputs["a"], self.a_shape, self.a_strides)
        b = view(inputs["b"], self.b_shape, self.b_strides)
        if self.dtype == "int8":
            return {"y": (a - inputs["a_zero"]) @ b}
        return {"y": self.epilogue.reference(a @ b, inputs)}
