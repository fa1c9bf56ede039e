"""What one config of the streamed matmul comes to: its sizes, its resources and its time."""

import math
from dataclasses import replace
from functools import lru_cache
from itertools import product

from tunecli.ir.gpu.launch import WARP
from tunecli.ir.gpu.mma import LINES
from tunecli.ir.types import Type
from tunecli.ops.blockwise import BlockwiseMatmul, RotatedMatmul
from tunecli.ops.fused_matmul import FusedMatmul, Linear
from tunecli.schedules.cuda.matvec.inputs import input_dtype, piece_of, preparing
from tunecli.schedules.cuda.matvec.parts import Parts
from tunecli.schedules.cuda.matvec.weights import HALF, PANEL, STEP, padded_depth, step_registers
from tunecli.schedules.cuda.occupancy import (
    BARRIER_LATENCY,
    L2_BYTES_PER_CYCLE,
    LAUNCH_S,
    MEMORY_LATENCY,
    SCHEDULERS,
    Occupancy,
    overlapped,
    sizes_up_to,
)
from tunecli.schedules.indexing import ceil_div
from tunecli.schedules.template import Config, Features, Knobs
from tunecli.sizes import typical
from tunecli.targets.cuda.architectures import REGISTERS_PER_THREAD, architecture
from tunecli.targets.target import CudaTarget

PREPARING_THREADS = 256
SUMS_PADDING = 4
"""After each row of a warp's sums in shared memory, so that its lanes write to different banks."""
_MOST_THREADS = 512
_INDEX_REGISTERS = 40
_SHUFFLE_LATENCY = 30


def knobs_of(task: Linear, rows: int) -> Knobs:
    panels, steps = ceil_div(task.n, PANEL), padded_depth(task) // STEP
    heights = (1, 2, 4, 8) if input_dtype(task) == "float32" else (1, 2, 4, 8, 16, 32)
    return {
        "rows": sizes_up_to(rows, heights),
        "panels": sizes_up_to(panels, (1, 2, 4)),
        "warps_across": sizes_up_to(panels, (1, 2, 4, 8)),
        "warps_deep": sizes_up_to(steps, (1, 2, 4, 8, 16)),
        "unroll": sizes_up_to(steps, (1, 2, 3, 4)),
        "inline": (True, False),
    }


@lru_cache(maxsize=256)
def one_row_config(task: Linear | FusedMatmul, target: CudaTarget) -> Config:
    """The best by the estimate, for the calls of few rows that a kernel was not tuned for."""
    knobs = knobs_of(Parts.of(task).first, 1)
    configs = (dict(zip(knobs, point, strict=True)) for point in product(*knobs.values()))
    plans = (MatvecPlan(task, config, target, usual_rows=1) for config in configs)
    usable = (plan for plan in plans if plan.rejects() is None)
    return min(usable, key=lambda plan: plan.features().estimate_s).config


class MatvecPlan:
    """A block has a tile of rows and columns, and all of K."""

    def __init__(
        self,
        task: Linear | FusedMatmul,
        config: Config,
        target: CudaTarget,
        usual_rows: int | None = None,
    ) -> None:
        self.task, self.config, self.target = task, config, target
        self.parts = parts = Parts.of(task)
        first = parts.first
        self.rows: int = config["rows"]
        self.panels: int = config["panels"]
        self.warps_across: int = config["warps_across"]
        self.warps_deep: int = config["warps_deep"]
        self.unroll: int = config["unroll"]
        self.inline: bool = config["inline"]
        self.threads = self.warps_across * self.warps_deep * WARP
        self.columns = self.warps_across * self.panels * PANEL
        self.column_tiles = ceil_div(first.n, self.columns)
        self.row_tiles = ceil_div(first.m, self.rows)
        self.steps = padded_depth(first) // STEP
        self.stride = self.warps_deep * self.unroll
        """The steps that a block takes in one round."""
        self.on_tensor_cores = input_dtype(first) != "float32"
        self.sums_size = self.warps_deep * self.rows * (self.columns + SUMS_PADDING)

        self._usual_rows = usual_rows or typical(first.m)
        self._rounds = ceil_div(self.steps, self.stride)
        self._groups = ceil_div(self.rows, LINES)
        self._row_bytes = padded_depth(first) * Type(input_dtype(first)).itemsize
        shared_bytes = 4 * self.sums_size * len(parts.products)
        if self.inline:
            scales = 4 * padded_depth(first) // HALF
            shared_bytes += preparing(parts) * self.rows * (self._row_bytes + scales)
        # Alignment, and the reductions of a norm.
        shared_bytes += 1024 + 16 * self.threads
        self.occupancy = Occupancy(
            target,
            self.column_tiles * ceil_div(self._usual_rows, self.rows),
            self.threads,
            self._registers(),
            shared_bytes,
        )

    def rejects(self) -> str | None:
        if self.threads > _MOST_THREADS:
            return f"needs {self.threads} threads in a block"
        available = min(REGISTERS_PER_THREAD, self.target.registers_per_block // self.threads)
        if self.occupancy.registers > available:
            return "its weights and accumulators do not fit in the registers"
        if self.inline and self.rows > LINES:
            return "every block would prepare too many rows"
        return self.occupancy.rejects()

    def features(self) -> Features:
        parts, first, warps = self.parts, self.parts.first, self.threads // WARP
        visits = len(parts.products) * self._rounds * self.unroll
        instructions = visits * self._step_instructions()
        weight_bytes = sum(map(_weight_bytes, parts.products))
        loaded = weight_bytes * self.columns / first.n
        x_bytes = self.rows * self._row_bytes * len(parts.products)
        preparing_busy, preparing_latency, extra_s = 0.0, float(MEMORY_LATENCY), 0.0
        if self.inline:
            preparing_busy, preparing_latency = (
                self.rows * cost for cost in self._preparing(self.threads)
            )
        else:
            loaded += x_bytes
            busy, latency = self._preparing(PREPARING_THREADS)
            queued = ceil_div(self._usual_rows, self.target.multiprocessors)
            extra_s = (
                LAUNCH_S + max(queued * busy, latency) / architecture(self.target).cycles_per_s
            )
        finishing = len(parts.products) * self.warps_deep * self.rows * self.columns / WARP
        busy = overlapped(warps * instructions / SCHEDULERS, loaded / L2_BYTES_PER_CYCLE)
        waits = len(parts.products) * (self._rounds - 1) * MEMORY_LATENCY
        features = self.occupancy.features(
            self.task,
            busy=busy + preparing_busy + finishing,
            latency=overlapped(2 * instructions, waits, loaded / L2_BYTES_PER_CYCLE)
            + preparing_latency
            + finishing
            + BARRIER_LATENCY
            + MEMORY_LATENCY,
            extra_s=extra_s,
            nbytes=weight_bytes + 4 * self._usual_rows * (first.k + first.n),
        )
        flops = 2 * len(parts.products) * self._usual_rows * first.k * first.n
        done = self.occupancy.blocks * self.rows * self.columns * self._rounds * self.stride * STEP
        return replace(
            features,
            work=2 * len(parts.products) * done / max(flops, 1),
            inner_steps=visits,
            unrolled_steps=self.unroll * self.panels,
            l2_traffic=self.occupancy.blocks * loaded / max(flops, 1),
            prefetch=self.stride * STEP,
        )

    def _registers(self) -> int:
        each = self.unroll * self.panels * max(map(step_registers, self.parts.products))
        # Every product's first round is loaded at the start, and a later one under the last.
        held = each * (len(self.parts.products) + (self._rounds > 1))
        if self.on_tensor_cores:
            working = 8 * (self.panels + 1) * self._groups + 4 * self.panels
        else:
            # The assembler loads a whole round of `x` ahead.
            working = self.rows * (2 * self.panels + 16 * self.unroll) + 8
        return held + working + _INDEX_REGISTERS

    def _step_instructions(self) -> float:
        in_blocks = isinstance(self.parts.first, BlockwiseMatmul)
        if not self.on_tensor_cores:
            return self.panels * ((90 if in_blocks else 10) + 36 * self.rows) + 8 * self.rows
        unpacking, multiplying = (26, 18) if in_blocks else (6, 16)
        return self.panels * (unpacking + multiplying * self._groups) + 10 * self._groups

    def _preparing(self, threads: int) -> tuple[float, float]:
        """The cycles for which one row keeps a multiprocessor busy, and that it takes alone."""
        parts, first = self.parts, self.parts.first
        passes = ceil_div(padded_depth(first), threads * piece_of(first))
        rotated = isinstance(first, RotatedMatmul)
        instructions = preparing(parts) * (130 if rotated else 30) + (40 if parts.norm else 0)
        read = 4 * first.k * (1 + (2 * preparing(parts) if rotated else 0) + bool(parts.norm))
        busy = overlapped(
            padded_depth(first) / (WARP * piece_of(first)) * instructions / SCHEDULERS,
            read / L2_BYTES_PER_CYCLE,
        )
        latency = passes * (MEMORY_LATENCY / 2 + 2 * instructions) + BARRIER_LATENCY
        if parts.norm:
            folding = _SHUFFLE_LATENCY * math.log2(threads) + BARRIER_LATENCY
            latency += ceil_div(first.k, 4 * threads) * MEMORY_LATENCY / 2 + folding
        return busy, max(busy, latency)


def _weight_bytes(task: Linear) -> int:
    if not isinstance(task, BlockwiseMatmul):
        return task.inputs[1].nbytes
    tables = (one.nbytes for one in task.inputs if one.name in ("scales", "zero_points"))
    return task.k * task.n * task.bits // 8 + sum(tables)
