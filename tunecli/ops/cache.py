"""Appending to a decoder's key-value cache, which may lie in memory that outlasts a run."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tunecli.ops.attention import LEAST_RANGE
from tunecli.ops.digest import digest
from tunecli.ops.strided import span, view
from tunecli.ops.task import Array, Operand, Shape, Task, dimensions, join_name
from tunecli.sizes import MOST_SIZE, Size, Symbol

# An executor that keeps the cache between runs sets these. At zero, pasts and presents are dense.
SPARE = Symbol("cache:spare", 0, MOST_SIZE, 0)
"""The unused rows after each head of a present."""
PAST_SPARE = Symbol("cache:past_spare", 0, MOST_SIZE, 0)
"""The same for a past."""
STORE = Symbol("cache:store", 0, 2**63 - 1, 0)
"""The address of the memory that holds all presents, if they have spare rows."""
PAST_STORE = Symbol("cache:past_store", 0, 2**63 - 1, 0)
CACHE_SYMBOLS = (SPARE, PAST_SPARE, STORE, PAST_STORE)


@dataclass(frozen=True)
class Part:
    """The keys, the values or the queries. Strides are for (batch, head, position)."""

    heads: int
    depth: int
    strides: Shape
    past_strides: Shape | None
    """None for the queries, which have no past and are there only to be rotated."""
    rotated: bool = False


@dataclass(frozen=True)
class Append(Task):
    """For each part, `present = concat(past, new)` along the positions.

    The operands are numbered by part: `new0`, `past0`, `present0` and so on. A present is
    `[batch, head, keys + spare, depth]`, and its spare rows are left as they are.

    A present may start where its past does, with the same strides. A kernel sees that from their
    addresses, and then writes only the new rows.
    """

    kind: ClassVar[str] = "append"
    batch: Size
    past: Size
    new: Size
    keys: Size
    parts: tuple[Part, ...]
    rotary_strides: Shape | None = None
    """For the (batch, position) of the operands `cos` and `sin`. A new row of a rotated part, of
    halves `a` and `b`, becomes `(a, b) * cos + (-b, a) * sin`."""
    used: Size | None = None
    """If given, each sequence's new rows go where the operand `starts` says, and zeros follow.
    A present that lies over its past keeps its rows from this one on.

    The output `fault` is set where the new rows pass this one, or where they would replace rows
    of a past that lies under a present with spare rows.
    """
    spare: Size = 0
    packing: str = ""
    """An integer dtype in which each present is also written, as `packed0` and so on, with a
    factor for each row in `scales0`. These outlast a run only where there are spare rows."""
    dtype: str = "float32"

    @property
    def name(self) -> str:
        sizes = dimensions((self.batch, self.new, self.keys))
        return join_name(self.kind, sizes, self.packing, digest(self), dtype=self.dtype)

    @property
    def flops(self) -> int:
        rotated = sum(part.heads * part.depth for part in self.parts if part.rotated)
        return 3 * self.batch * self.new * rotated

    @property
    def tunable(self) -> bool:
        return False

    @property
    def cached(self) -> dict[int, Part]:
        """The parts that have a past, by number."""
        return {at: part for at, part in enumerate(self.parts) if part.past_strides is not None}

    def present_shape(self, part: Part) -> Shape:
        rows = self.new if part.past_strides is None else self.keys + self.spare
        return self.batch, part.heads, rows, part.depth

    def _views(self) -> dict[str, tuple[Shape, Shape]]:
        views: dict[str, tuple[Shape, Shape]] = {}
        for at, part in enumerate(self.parts):
            views[f"new{at}"] = (self.batch, part.heads, self.new, part.depth), (*part.strides, 1)
            if part.past_strides is not None:
                shape = self.batch, part.heads, self.past, part.depth
                views[f"past{at}"] = shape, (*part.past_strides, 1)
        if self.rotary_strides:
            shape = self.batch, 1, self.new, next(part.depth for part in self.parts if part.rotated)
            batch, position = self.rotary_strides
            views["cos"] = views["sin"] = shape, (batch, 0, position, 1)
        return views

    @property
    def inputs(self) -> tuple[Operand, ...]:
        inputs = [Operand(name, (span(*of),), self.dtype) for name, of in self._views().items()]
        if self.used is not None:
            inputs.append(Operand("starts", (self.batch,), "int64"))
        return tuple(inputs)

    @property
    def outputs(self) -> tuple[Operand, ...]:
        outputs = [
            Operand(f"present{at}", self.present_shape(part), self.dtype)
            for at, part in enumerate(self.parts)
        ]
        if self.used is not None:
            outputs.append(Operand("fault", (1,), "int32"))
        for at, part in self.cached.items() if self.packing else ():
            outputs.append(Operand(f"packed{at}", self.present_shape(part), self.packing))
            outputs.append(Operand(f"scales{at}", self.present_shape(part)[:3], "float32"))
        return tuple(outputs)

    @property
    def flags(self) -> tuple[str, ...]:
        return () if self.used is None else ("fault",)

    @property
    def rounded_outputs(self) -> tuple[str, ...]:
        return tuple(f"packed{at}" for at in self.cached if self.packing)

    @property
    def possible(self) -> bool:
        used = self.keys if self.used is None else self.used
        return super().possible and self.new <= used <= min(self.keys, self.past + self.new)

    def sample_inputs(self, rng: "np.random.Generator") -> dict[str, Array]:
        inputs = super().sample_inputs(rng)
        if self.used is not None:
            inputs["starts"] = rng.integers(0, self.used - self.new, self.batch, endpoint=True)
        return inputs

    def near_references(self, inputs: Mapping[str, Array]) -> Iterator[dict[str, Array]]:
        """Spare rows may hold anything."""
        outputs = self.reference(inputs)
        for at in self.cached:
            outputs[f"present{at}"][:, :, self.keys :] = 1
        yield outputs

    def reference(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Spare rows are zero here."""
        seen = {name: view(inputs[name], *layout) for name, layout in self._views().items()}
        starts = inputs.get("starts", [self.past] * self.batch)
        outputs: dict[str, Array] = {name: np.zeros(1, np.int32) for name in self.flags}
        for at, part in enumerate(self.parts):
            present = new = seen[f"new{at}"]
            if part.rotated:
                a, b = np.split(new, 2, axis=-1)
                present = new = new * seen["cos"] + np.concatenate((-b, a), axis=-1) * seen["sin"]
            if part.past_strides is not None:
                present = np.zeros(self.present_shape(part))
                for image, start in enumerate(starts):
                    present[image, :, :start] = seen[f"past{at}"][image, :, :start]
                    present[image, :, start : start + self.new] = new[image]
            outputs[f"present{at}"] = present
        for at in self.cached if self.packing else ():
            rows = outputs[f"present{at}"].astype(self.dtype).astype(np.float64)
            scales = np.abs(rows).max(-1, initial=LEAST_RANGE) / np.iinfo(self.packing).max
            outputs[f"packed{at}"] = np.rint(rows / scales[..., None])
            outputs[f"scales{at}"] = scales
        return outputs
