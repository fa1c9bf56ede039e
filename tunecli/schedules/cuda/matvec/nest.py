"""The streamed matmul's loop nest, and the launch that it gives to any kernel's few rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from operator import add
from typing import TypeVar

from tunecli.ir.gpu.kernel import GpuKernel, Position
from tunecli.ir.gpu.mma import LINES
from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.fused_matmul import FusedMatmul, Linear
from tunecli.schedules.cuda.floats import as_floats, as_stored, load_floats, rounded
from tunecli.schedules.cuda.matvec.accumulators import (
    FloatAccumulators,
    RowOf,
    TensorAccumulators,
)
from tunecli.schedules.cuda.matvec.inputs import Rows, prepare_row, preparing
from tunecli.schedules.cuda.matvec.parts import FEW_ROWS, Parts, may_have_few_rows, streams
from tunecli.schedules.cuda.matvec.plan import (
    PREPARING_THREADS,
    SUMS_PADDING,
    MatvecPlan,
    one_row_config,
)
from tunecli.schedules.cuda.matvec.weights import PANEL, Loaded, weights_of
from tunecli.schedules.cuda.sources import aligned_run
from tunecli.schedules.epilogue import apply_epilogue
from tunecli.schedules.indexing import ceil_div, round_up
from tunecli.sizes import minimum
from tunecli.targets.target import CudaTarget

Item = TypeVar("Item")

_STORED = 4
"""The columns that a thread finishes at once."""


@contextmanager
def beyond_few_rows(k: GpuKernel, task: Linear | FusedMatmul, target: CudaTarget) -> Iterator[None]:
    """The body's launches serve an open task's larger calls, and a matvec serves the others."""
    rows = Parts.of(task).first.m
    if isinstance(rows, int) or not streams(task) or not may_have_few_rows(rows):
        yield
        return
    many = minimum(rows // (FEW_ROWS + 1), 1)
    with k.only_if(1 - many):
        emit_matvec(k, MatvecPlan(task, one_row_config(task, target), target, usual_rows=1))
    with k.only_if(many):
        yield


def emit_matvec(k: GpuKernel, plan: MatvecPlan) -> None:
    parts, group = plan.parts, min(plan.rows, LINES)
    task, distinct = parts.first, parts.products[: preparing(parts)]
    prepared: list[Rows] = []
    if not plan.inline:
        prepared = [
            Rows.allocated(own, group, round_up(task.m, group), k.scratch) for own in distinct
        ]
        with k.launch(task.m, PREPARING_THREADS, prepares=True) as at:
            prepare_row(k, parts, at, PREPARING_THREADS, at.block, prepared, at.block)
    blocks, resident = plan.row_tiles * plan.column_tiles, plan.occupancy.resident
    with k.launch(blocks, plan.threads, resident=resident, constants_first=True) as at:
        # Neighbouring blocks have the same columns, so that only one of them waits for memory.
        top, left = at.block % plan.row_tiles * plan.rows, at.block // plan.row_tiles * plan.columns
        streams = [_Stream(k, plan, number, at, left) for number in range(len(parts.products))]
        k.await_inputs()
        height = k.minimum(task.m - top, plan.rows)
        if plan.inline:
            prepared = [Rows.allocated(own, group, plan.rows, k.shared) for own in distinct]
            with k.loop(k.constant(0, k.index), height) as row:
                prepare_row(k, parts, at, plan.threads, top + row, prepared, row)
                k.barrier()

        def row_of(row: Index) -> Value:
            """Rows past the end repeat the last, and their sums are never stored."""
            return k.minimum(row, height - 1) + (0 if plan.inline else top)

        sums = [
            stream.multiplied(prepared[number % len(prepared)], row_of)
            for number, stream in enumerate(streams)
        ]
        k.barrier()
        _finish(k, plan, at, (top, left), height, sums)


class _Stream:
    """One warp's share of a product. Each round's weights load while the last round's are used."""

    def __init__(
        self, k: GpuKernel, plan: MatvecPlan, number: int, at: Position, left: Value
    ) -> None:
        self.k, self._plan, self._lane = k, plan, at.lane
        task = plan.parts.products[number]
        self._weights = weights_of(k, task, k.named(plan.parts.names(number)), at.lane)
        self._deep = at.warp // plan.warps_across
        self._column = at.warp % plan.warps_across * (plan.panels * PANEL)
        first, last = (left + self._column) // PANEL, ceil_div(task.n, PANEL) - 1
        self._panels = [k.minimum(first + panel, last) for panel in range(plan.panels)]
        first_round = self._round(self._deep)
        self._held = [
            [list(map(k.variable, loaded)) for loaded in panels] for panels in first_round
        ]
        # Otherwise LLVM would put the loads after the wait, and after the preparing of `x`.
        for value in _flat(first_round):
            k.pin(value)

    def multiplied(self, x: Rows, row_of: RowOf) -> Pointer:
        """Shared memory with the block's sums as `[warp along K, row, column]`."""
        k, plan = self.k, self._plan
        kind = TensorAccumulators if plan.on_tensor_cores else FloatAccumulators
        accumulators = kind(k, self._weights, self._lane, plan.panels, plan.rows)
        with k.loop(0, plan.steps, plan.stride) as start:
            first = k.cast(start, k.index.dtype) + self._deep
            current = [[[held.get() for held in own] for own in panels] for panels in self._held]
            if plan.steps > plan.stride:
                with k.when(first + plan.stride < plan.steps):
                    self._hold(self._round(first + plan.stride))
            for turn, panels in enumerate(current):
                step = first + turn * plan.warps_deep
                with k.when(step < plan.steps if plan.steps % plan.stride else True):
                    accumulators.add(x, row_of, step, panels)
        sums, pitch = k.shared(plan.sums_size), plan.columns + SUMS_PADDING
        own = sums + (self._deep * (plan.rows * pitch) + self._column)
        for row, column, total, owned in accumulators.totals():
            k.store(own + (column + row * pitch), total, owned)
        return sums

    def _round(self, first: Value) -> list[list[Loaded]]:
        plan = self._plan
        steps = (first + turn * plan.warps_deep for turn in range(plan.unroll))
        inside = [self.k.minimum(step, plan.steps - 1) for step in steps]
        return [[self._weights.load(panel, step) for panel in self._panels] for step in inside]

    def _hold(self, following: list[list[Loaded]]) -> None:
        for variable, value in zip(_flat(self._held), _flat(following), strict=True):
            variable.set(value)


def _flat(turns: Sequence[Sequence[Sequence[Item]]]) -> list[Item]:
    return [item for panels in turns for loaded in panels for item in loaded]


def _finish(
    k: GpuKernel,
    plan: MatvecPlan,
    at: Position,
    corner: tuple[Value, Value],
    height: Value,
    sums: Sequence[Pointer],
) -> None:
    """The warps' sums are added in a fixed order, so results repeat exactly."""
    parts, (top, left), width = plan.parts, corner, plan.parts.first.n
    lanes, pitch = aligned_run(_STORED, width), plan.columns + SUMS_PADDING
    with k.loop(at.thread * lanes, height * plan.columns, plan.threads * lanes) as place:
        row, column = place // plan.columns, place % plan.columns
        with k.when(left + column < width):
            offset, residual = (top + row) * width + left + column, None
            for number, task in enumerate(parts.products):
                operands, first = (
                    k.named(parts.names(number)),
                    sums[number] + (row * pitch + column),
                )
                warps = range(plan.warps_deep)
                total = reduce(
                    add, (k.load(first + warp * plan.rows * pitch, lanes) for warp in warps)
                )
                if task.epilogue.bias:
                    total += load_floats(k, operands["bias"] + (left + column), lanes)
                if "residual" in operands:
                    residual = load_floats(k, operands["residual"] + offset, lanes)
                dtype = task.outputs[0].dtype
                y = rounded(k, apply_epilogue(k, task.epilogue, total, residual), dtype)
                residual = as_floats(k, y, dtype)
            k.store(as_stored(k.operands["y"]) + offset, y)
