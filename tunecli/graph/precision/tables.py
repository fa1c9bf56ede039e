"""Embedding tables: finding the kernels that look rows up in one, and giving them narrow rows.

A lookup is fused into whatever reads it, such as a norm. So a gather first unpacks the call's rows,
and the fused kernel reads those in place of the table. That kernel still checks the ids.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from msgspec import structs

from tunecli.graph.program import Buffer, KernelStep, Program, Slot
from tunecli.ops.blockwise import Bits, RotatedGather
from tunecli.ops.generic import Generic
from tunecli.ops.nest import OUTPUT, Apply, Checked, Constant, Index, Load, Nest, Node
from tunecli.ops.task import Array, Operand, is_floating

_COMPARED_ROWS = 256


@dataclass(frozen=True)
class Lookup:
    step: KernelStep
    table: int
    ids: int
    """Both are positions among the step's inputs."""
    task: Generic
    """The step's, but reading one row for each id where it read the table."""

    def steps(
        self, shape: tuple[int, ...], bits: Bits, constants: Mapping[str, Slot]
    ) -> tuple[tuple[KernelStep, KernelStep], Buffer]:
        """The gather from these constants and the kernel that reads it, with the rows between."""
        step, ids = self.step, self.task.sources[self.ids]
        dtype: Any = ids.dtype
        gather = RotatedGather(ids.size, shape[1], shape[0], bits, dtype)
        rows = Buffer(f"{step.writes[0]}.rows", "temporary", (gather.m, gather.k), "float32")
        read = (step.inputs[self.ids], *(constants[operand.name] for operand in gather.inputs[1:]))
        inputs = (*step.inputs[: self.table], Slot(rows.name), *step.inputs[self.table + 1 :])
        first = KernelStep(gather, read, (Slot(rows.name),), step.label, ("Gather",))
        return (first, replace(step, task=self.task, inputs=inputs)), rows


def tables_of(program: Program) -> dict[str, dict[int, Lookup]]:
    """The float matrices that are only looked up by row, with their readers by kernel position."""
    found: dict[str, dict[int, Lookup]] = defaultdict(dict)
    others = set[str]()
    for position, step in enumerate(program.kernels()):
        matrices = [
            (at, slot.buffer, array)
            for at, slot in enumerate(step.inputs)
            if isinstance(step.task, Generic)
            and (array := program.constants.get(slot.buffer)) is not None
            and array.ndim == 2
            and is_floating(array)
        ]
        # One kernel may add rows of several tables, of which the tokens' is the largest.
        matrices.sort(key=lambda matrix: -matrix[2].size)
        for rank, (at, name, array) in enumerate(matrices):
            if not rank and (lookup := _lookup(step, at, *array.shape)):
                found[name][position] = lookup
            else:
                others.add(name)
    return {name: readers for name, readers in found.items() if name not in others}


def is_tied(table: Array, weight: Array) -> bool:
    """Whether a matmul's `[k, n]` weight is this `[n, k]` table. Exporters store it twice."""
    parts = (slice(row, row + _COMPARED_ROWS) for row in range(0, len(table), _COMPARED_ROWS))
    return table.shape == weight.shape[::-1] and all(
        np.array_equal(table[rows], weight[:, rows].T) for rows in parts
    )


def _lookup(step: KernelStep, table: int, count: int, width: int) -> Lookup | None:
    task = step.task
    assert isinstance(task, Generic)
    if step.inputs[table].offset != 0:
        return None
    nests, sources = [], set[int]()
    for nest in task.nests:
        nodes: list[Node] = list(nest.nodes)
        for node in nest.nodes:
            if isinstance(node, Load) and node.operand == table:
                if not (found := _by_id(nest, node, count, width)):
                    return None
                source, nodes[node.index] = found
                sources.add(source)
        nests.append(replace(nest, nodes=tuple(nodes)))
    if len(sources) != 1 or task.sources[ids := sources.pop()].dtype not in ("int32", "int64"):
        return None
    rows = Operand(task.sources[table].name, (task.sources[ids].size * width,), "float32")
    operands = (*task.sources[:table], rows, *task.sources[table + 1 :])
    return Lookup(step, table, ids, replace(task, sources=operands, nests=tuple(nests)))


def _by_id(nest: Nest, load: Load, count: int, width: int) -> tuple[int, Index] | None:
    """For a load of `table[ids[place], column]`: the ids' operand, and `[place, column]`."""
    index = nest.nodes[load.index]
    assert isinstance(index, Index)
    readers = [node for node in nest.nodes if load.index in node.arguments]
    if readers != [load] or load.dtype != "float32" or [m for _, m in index.terms] != [width]:
        return None
    ids = _checked_ids(nest, index.terms[0][0], count)
    if ids is None or ids.guard is not None or ids.operand == OUTPUT:
        return None
    steps = [index.offset, *(step * (nest.extents[axis] - 1) for axis, step in index.strides)]
    if not all(isinstance(step, int) and step >= 0 for step in steps) or sum(steps) >= width:
        return None
    place = nest.nodes[ids.index]
    assert isinstance(place, Index)
    strides = dict(index.strides)
    for axis, step in place.strides:
        strides[axis] = strides.get(axis, 0) + step * width
    # The check of the id stays an argument, so that it is still made.
    terms = (*((node, step * width) for node, step in place.terms), (index.terms[0][0], 0))
    offset = index.offset + place.offset * width
    moved = structs.replace(index, offset=offset, strides=tuple(sorted(strides.items())))
    return ids.operand, structs.replace(moved, terms=terms)


def _checked_ids(nest: Nest, at: int, count: int) -> Load | None:
    """The load in `checked(id + count if id < 0 else id)`, as a Gather is lowered."""
    nodes = nest.nodes
    match nodes[at]:
        case Checked(index=inner, limit=limit) if limit == count:
            index = nodes[inner]
        case _:
            return None
    match index:
        case Index(offset=0, strides=(), terms=((wrapped, 1),)):
            select = nodes[wrapped]
        case _:
            return None
    if not isinstance(select, Apply) or select.function != "select":
        return None
    negative, moved, own = select.operands
    if (_constant_of(nest, negative, "less", own), _constant_of(nest, moved, "add", own)) != (
        0,
        count,
    ):
        return None
    source = nodes[own]
    if isinstance(source, Apply) and source.function == "cast":
        source = nodes[source.operands[0]]
    return source if isinstance(source, Load) else None


def _constant_of(nest: Nest, at: int, function: str, left: int) -> float:
    """The right operand, if the node applies this function to `left` and a constant, or NaN."""
    node = nest.nodes[at]
    if isinstance(node, Apply) and (node.function, node.operands[0]) == (function, left):
        right = nest.nodes[node.operands[1]]
        return right.number if isinstance(right, Constant) else math.nan
    return math.nan
