"""What every task has in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from tunecli.sizes import Size, Symbol, Symbolic, substitute, symbols_in, typical

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[Size, ...]


def is_floating(value: Any) -> bool:
    return isinstance(value, np.ndarray) and "float" in value.dtype.name


def numpy_type(name: str) -> np.dtype[Any]:
    """The dtype of that name, which may be one that NumPy lacks, such as bfloat16."""
    try:
        return np.dtype(name)
    except TypeError:
        # Importing it takes longer than loading a model does.
        import ml_dtypes

        if not hasattr(ml_dtypes, name):
            raise ValueError(f"there is no dtype {name}") from None
        return np.dtype(getattr(ml_dtypes, name))


@dataclass(frozen=True)
class Operand:
    """A dense, row-major buffer that a kernel reads or writes. `dtype` is NumPy's name."""

    name: str
    shape: Shape
    dtype: str
    constant: bool = False
    """Known at compile time, so a template may have it packed."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * numpy_type(self.dtype).itemsize


class Task(ABC):
    """One kernel of the fused graph. Subclasses are frozen dataclasses, so equal tasks merge."""

    kind: ClassVar[str]
    dtype: str

    @property
    @abstractmethod
    def name(self) -> str:
        """A readable identifier that no unequal task has."""

    @property
    @abstractmethod
    def flops(self) -> int:
        """The arithmetic of the direct algorithm, whichever one a kernel uses."""

    @property
    @abstractmethod
    def inputs(self) -> tuple[Operand, ...]: ...

    @property
    @abstractmethod
    def outputs(self) -> tuple[Operand, ...]:
        """Buffers that a kernel writes whole. They never overlap its inputs."""

    @abstractmethod
    def reference(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """The outputs by name, computed by NumPy with floats as float64."""

    @property
    def tunable(self) -> bool:
        """Whether `tune` spends trials on it. Other tasks always run their default."""
        return True

    @property
    def precision(self) -> str:
        """The format in which it multiplies. Only templates that name it are given the task."""
        return "float32"

    @property
    def widens(self) -> bool:
        """Whether an operand lies in memory in a narrower type than it is multiplied in."""
        return False

    @property
    def rounding_error(self) -> float:
        """The share of the largest output by which near ties in its own rounding may move it."""
        return 0.0

    @property
    def rounded_outputs(self) -> tuple[str, ...]:
        """Integer outputs that come from rounding a float, so that a near tie may go either way."""
        return ()

    @property
    def possible(self) -> bool:
        """Whether a call can have these fixed sizes. Symbols may depend on one another."""
        return all(extent >= 0 for one in self.inputs + self.outputs for extent in one.shape)

    @property
    def flags(self) -> tuple[str, ...]:
        """Outputs that start as zero, and that a kernel writes only to report something."""
        return ()

    def near_references(self, inputs: Mapping[str, Array]) -> Iterator[dict[str, Array]]:
        """Other results that are as right. An element that differs in one is not checked."""
        return iter(())

    @property
    def nbytes(self) -> int:
        return sum(operand.nbytes for operand in self.inputs + self.outputs)

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """What its open sizes are made of, in the order in which a kernel is told their values."""
        return symbols_in(self)

    def at(self, sizes: Mapping[str, Size]) -> Self:
        """The task at these values of its symbols. Samples and references need a fixed one."""
        return substitute(self, sizes) if self.symbols else self

    @cached_property
    def typical(self) -> Self:
        return self.at({symbol.name: symbol.typical for symbol in self.symbols})

    def sample_inputs(self, rng: "np.random.Generator") -> dict[str, Array]:
        """Finite inputs that keep the results near unit size."""
        return {
            operand.name: (
                (rng.random(operand.shape, dtype=np.float32) - np.float32(0.5))
                * np.float32(math.sqrt(12) * self.deviation(operand))
            ).astype(numpy_type(operand.dtype), copy=False)
            for operand in self.inputs
        }

    def deviation(self, operand: Operand) -> float:
        """The standard deviation of an operand's sample values."""
        return 1.0


def with_typical(task: Task, sizes: Mapping[str, int]) -> Task:
    """The same open task, with these as its typical sizes, or the nearest in its ranges."""
    return task.at(
        {
            one.name: msgspec.structs.replace(
                one, typical=min(max(sizes[one.name], one.least), one.most)
            ).size
            for one in task.symbols
            if one.name in sizes
        }
    )


def dimensions(sizes: Shape) -> str:
    """Sizes as they are spelt in a task's name. An open one is `~` and its typical value."""
    return "x".join(f"~{typical(one)}" if isinstance(one, Symbolic) else str(one) for one in sizes)


def join_name(*parts: str, dtype: str) -> str:
    """A task's name from its parts. Empty parts, and the usual dtype, are left out."""
    return "_".join(part for part in (*parts, "" if dtype == "float32" else dtype) if part)
