"""The task of every operator that has no template of its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from tunecli.ops.digest import digest
from tunecli.ops.interpreter import run_nest
from tunecli.ops.nest import Checked, Nest
from tunecli.ops.task import Array, Operand, Task, dimensions, join_name
from tunecli.sizes import Size


@dataclass(frozen=True)
class Generic(Task):
    """Loop nests that between them fill one flat output, `y`.

    Most tasks have one nest. A concatenation has one for each piece, and a scatter has a copy and
    then the updates. A task that checks indices has a second output, `fault`, which it sets to 1
    on a bad index and otherwise leaves alone.
    """

    kind: ClassVar[str] = "generic"
    title: str
    """The main operator, in lower case."""
    sources: tuple[Operand, ...]
    size: Size
    nests: tuple[Nest, ...]
    dtype: str = "float32"
    heavy: bool = False
    """Worth tuning, and well behaved on sample inputs."""

    @cached_property
    def name(self) -> str:
        first = self.nests[0]
        sizes = first.extents[: first.rank] if len(self.nests) == 1 else (self.size,)
        return join_name(self.title, dimensions(sizes), digest(self), dtype=self.dtype)

    @property
    def flops(self) -> int:
        return sum(nest.work for nest in self.nests)

    @property
    def stages(self) -> list[list[Nest]]:
        """Nests that may run at once. One that overwrites must wait for all before it."""
        stages: list[list[Nest]] = []
        for nest in self.nests:
            if nest.overwrites or not stages:
                stages.append([])
            stages[-1].append(nest)
        return stages

    @property
    def checks_indices(self) -> bool:
        return any(isinstance(node, Checked) for nest in self.nests for node in nest.nodes)

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return self.sources

    @property
    def outputs(self) -> tuple[Operand, ...]:
        fault = [Operand("fault", (1,), "int32")] if self.checks_indices else []
        return (Operand("y", (self.size,), self.dtype), *fault)

    @property
    def tunable(self) -> bool:
        return self.heavy

    def reference(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        y = np.zeros(self.size, np.float64 if self.dtype.startswith("float") else self.dtype)
        operands = [np.ravel(inputs[operand.name]) for operand in self.sources]
        faults = [run_nest(nest, operands, y) for nest in self.nests]
        fault = {"fault": np.array([any(faults)], np.int32)} if self.checks_indices else {}
        return {"y": y, **fault}
