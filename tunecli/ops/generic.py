"""The task of every operator that has no template of its own."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from tunecli.ops.digest import digest
from tunecli.ops.interpreter import run_nest
from tunecli.ops.nest import OUTPUT, Checked, Load, Nest
from tunecli.ops.task import Array, Operand, Task, dimensions, join_name
from tunecli.sizes import MOST_SIZE, Size, Symbol

RUN = Symbol("model:run", 0, MOST_SIZE, 0)
"""Counts a model's runs, so that a seeded operator draws other numbers in each."""

_SAMPLE_INTEGERS = ((1, 5), (0, 1), (1, 1), (0, 0))
_ROUNDINGS = 4
_ROUNDING_ERROR = 2.0**-19
"""Sixteen steps of a float32, which covers the error of a short sum or of an exponential."""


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

    @property
    def possible(self) -> bool:
        if self.heavy or not super().possible:
            return super().possible
        for nest in self.nests:
            for at, node in enumerate(nest.nodes):
                if isinstance(node, Load) and node.guard is None and node.operand != OUTPUT:
                    reads = nest.points(tuple(nest.free[at].union(range(nest.rank))))
                    if reads and not self.sources[node.operand].size:
                        return False
        return any(
            self._stays_inside(
                {one.name: np.full(one.shape, fill, one.dtype) for one in self.sources}
            )
            for fill in (0, 1)
        )

    @property
    def flags(self) -> tuple[str, ...]:
        return ("fault",) if self.checks_indices else ()

    def sample_inputs(self, rng: "np.random.Generator") -> dict[str, Array]:
        inputs = super().sample_inputs(rng)
        whole = [one for one in self.sources if "float" not in one.dtype and not self.heavy]
        # Integers may be places that an earlier kernel found, and that this one trusts.
        for least, most in _SAMPLE_INTEGERS if whole else ():
            for operand in whole:
                bounds = (0, 1) if operand.dtype == "bool" and least < most else (least, most)
                drawn = rng.integers(*bounds, operand.shape, endpoint=True)
                inputs[operand.name] = drawn.astype(operand.dtype)
            if self._stays_inside(inputs):
                break
        return inputs

    def reference(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self._evaluated(inputs, 0, 0.0)

    def near_references(self, inputs: Mapping[str, Array]) -> Iterator[dict[str, Array]]:
        for seed in () if self.heavy else range(_ROUNDINGS):
            yield self._evaluated(inputs, seed, _ROUNDING_ERROR)
            yield self._evaluated(inputs, seed, -_ROUNDING_ERROR)

    def _stays_inside(self, inputs: Mapping[str, Array]) -> bool:
        try:
            self.reference(inputs)
        except IndexError:
            return False
        return True

    def _evaluated(self, inputs: Mapping[str, Array], seed: int, error: float) -> dict[str, Array]:
        y = np.zeros(self.size, np.float64 if self.dtype.startswith("float") else self.dtype)
        operands, faults = [np.ravel(inputs[operand.name]) for operand in self.sources], []
        writes = np.zeros(self.size, np.int32) if error else None
        for nest in self.nests:
            errors = np.random.default_rng(seed).uniform(-1, 1, len(nest.nodes)) * error
            faults.append(run_nest(nest, operands, y, errors if error else None, writes))
        if writes is not None and len(self.stages) == 1:
            # Sampled places are no permutation, so some elements get no value and some get several.
            y[writes != 1] = np.logical_not(y[writes != 1])
        fault = {"fault": np.array([any(faults)], np.int32)} if self.checks_indices else {}
        return {"y": y, **fault}
