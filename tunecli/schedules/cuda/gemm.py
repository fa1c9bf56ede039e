"""The tiled matrix product behind matmuls, batched matmuls and implicit-GEMM convolutions."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import ClassVar

from tunecli.ir.gpu.kernel import GpuKernel, Position
from tunecli.ir.gpu.launch import WARP
from tunecli.ir.types import Type
from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.conv import Conv
from tunecli.ops.matmul import Matmul
from tunecli.ops.task import Task
from tunecli.schedules.cuda.gemm_plan import MOST_PARTIAL_SUMS, SUMS_PER_THREAD, GemmPlan
from tunecli.schedules.cuda.matvec.nest import beyond_few_rows
from tunecli.schedules.cuda.occupancy import sizes_up_to
from tunecli.schedules.cuda.output import Finish, Piece
from tunecli.schedules.cuda.product import Product, ProductTask, product_of
from tunecli.schedules.cuda.staging import Copier, Staging
from tunecli.schedules.cuda.tensor_tile import FRAGMENT, STEP_BYTES, TensorTile
from tunecli.schedules.cuda.warp_tiles import FloatTile, WarpTile
from tunecli.schedules.template import Config, Features, Knobs, Packer, Template
from tunecli.targets.target import CudaTarget

# No more than eight warps, which leaves each thread all the registers that it can address.
_WARPS = ((1, 1), (1, 2), (2, 1), (1, 4), (2, 2), (4, 1), (2, 4), (4, 2))
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
_LEAST_SPLIT_DEPTH = 64
_BAND = 8
"""Rows of tiles that are walked down together, so that blocks in flight share both operands."""


class Gemm(Template[ProductTask, CudaTarget]):
    """On the float32 units, for either dtype.

    | Knob                    | Meaning                                                           |
    | warps                   | A block's warps, down by across                                   |
    | warp_rows, warp_columns | A warp's tile                                                     |
    | depth                   | How much of the summed axis one stage of shared memory holds      |
    | stages                  | The most in the ring. Without `cp.async` there are two.           |
    | split                   | Blocks that share a tile's sum, which a second launch adds up in  |
    |                         | a fixed order, so that results repeat                             |
    | tight                   | Launch bounds that trade registers for more resident blocks       |
    """

    name = "cuda_gemm"
    target_kind = "cuda"
    open_sizes = True
    warp_tile: ClassVar[type[WarpTile]] = FloatTile
    dtypes: ClassVar[tuple[str, ...]] = ("float32", "float16")
    warp_rows: ClassVar[tuple[int, ...]] = (8, 16, 32, 64)

    def supports(self, task: Task, target: CudaTarget) -> bool:
        depthwise = isinstance(task, Conv) and task.depthwise
        return isinstance(task, ProductTask) and task.dtype in self.dtypes and not depthwise

    def product(self, task: ProductTask) -> Product:
        return product_of(task)

    def depths(self, dtype: str) -> tuple[int, ...]:
        return (8, 16, 32)

    def knobs(self, task: ProductTask, target: CudaTarget) -> Knobs:
        product = self.product(task)
        rows, columns, depth = product.output.rows, product.output.columns, product.a.depth
        stagings = [
            Staging.of(one, FRAGMENT, FRAGMENT, dtype, WARP, target)
            for one, dtype in zip((product.a, product.b), product.dtypes, strict=True)
        ]
        depths = self.depths(product.dtypes[0])
        # Copies through registers run one stage ahead at the most, and deep tiles need too many.
        asynchronous = all(staging.asynchronous for staging in stagings)
        return {
            "warps": [
                f"{down}x{across}"
                for down, across in _WARPS
                if down // 2 * self.warp_rows[0] < rows and across // 2 * FRAGMENT < columns
            ],
            "warp_rows": sizes_up_to(rows, self.warp_rows),
            "warp_columns": sizes_up_to(columns, (16, 32, 64)),
            "depth": sizes_up_to(depth, depths if asynchronous else depths[:-1]),
            "stages": (2, 3, 4) if asynchronous else (2,),
            "split": [
                split
                for split in _SPLITS
                if split == 1
                or (
                    split * _LEAST_SPLIT_DEPTH <= depth
                    and split * task.outputs[0].size <= MOST_PARTIAL_SUMS
                )
            ],
            "tight": (False, True),
        }

    def plan(self, task: ProductTask, config: Config, target: CudaTarget) -> GemmPlan:
        return GemmPlan(task, self.product(task), config, target, self.warp_tile)

    def rejects(self, task: ProductTask, config: Config, target: CudaTarget) -> str | None:
        return self.plan(task, config, target).occupancy.rejects()

    def features(self, task: ProductTask, config: Config, target: CudaTarget) -> Features:
        return self.plan(task, config, target).features()

    def packers(
        self, task: ProductTask, config: Config, target: CudaTarget
    ) -> Mapping[str, Packer]:
        return self.product(task).packers

    def emit(self, k: GpuKernel, task: ProductTask, config: Config, target: CudaTarget) -> None:
        with beyond_few_rows(k, task, target) if isinstance(task, Matmul) else nullcontext():
            self.emit_tiles(k, task, config, target)

    def emit_tiles(
        self, k: GpuKernel, task: ProductTask, config: Config, target: CudaTarget
    ) -> None:
        plan = self.plan(task, config, target)
        emit_product(k, plan, k.scratch(plan.partial_sums), Ends())


class TensorGemm(Gemm):
    """On the tensor cores: float16 operands and float32 sums. Edges are padded in shared memory."""

    name = "cuda_tensor_gemm"
    warp_tile = TensorTile
    dtypes = ("float16",)
    warp_rows = (16, 32, 64)

    def depths(self, dtype: str) -> tuple[int, ...]:
        return tuple(steps * STEP_BYTES // Type(dtype).itemsize for steps in (1, 2, 4))


@dataclass(frozen=True)
class Ends:
    """What a product reads and writes, where that is not simply its task's operands."""

    a: Pointer | None = None
    padding: Callable[[], Pointer | None] = lambda: None
    """Gives a vector of what `a` holds outside its image."""
    finish: Finish | None = None


def emit_product(k: GpuKernel, plan: GemmPlan, partial: Pointer, ends: Ends) -> None:
    """`partial` is scratch for the plan's partial sums."""
    resident = plan.occupancy.resident
    with k.launch(
        plan.tiles, plan.threads, parts=plan.parts, resident=resident, constants_first=True
    ) as at:
        memory = k.shared(plan.shared_bytes // plan.a.tile.itemsize, plan.a.tile.dtype)
        corner = _corner(k, plan, at.block)
        sums = _multiply(k, plan, at, corner, memory, ends)
        if plan.spare_floats:
            k.barrier()
        spare = memory.as_dtype("float32") + at.warp * plan.spare_floats
        for splitting in k.cases(plan.splitting, (0, 1)):
            for pieces in sums.results(spare):
                if not splitting:
                    _store(k, plan, corner, pieces, ends)
                    continue
                own = partial + (at.block * plan.split + at.part) * plan.tile_size
                for row, column, values in pieces:
                    k.store(own + (row * plan.columns + column), values)
    if plan.split > 1:
        _add_splits(k, plan, partial, ends)


def _corner(k: GpuKernel, plan: GemmPlan, block: Value) -> tuple[Value, Value, Value]:
    """The batch, row and column at which a block's tile starts."""
    down, across = plan.row_tiles, plan.column_tiles
    batch, tile = block // (down * across), block % (down * across)
    top, within = tile // (_BAND * across) * _BAND, tile % (_BAND * across)
    even = isinstance(down, int) and (down < _BAND or down % _BAND == 0)
    height: Index = min(down, _BAND) if even else k.minimum(down - top, _BAND)
    return batch, (top + within % height) * plan.rows, within // height * plan.columns


def _multiply(
    k: GpuKernel,
    plan: GemmPlan,
    at: Position,
    corner: tuple[Value, Value, Value],
    memory: Pointer,
    ends: Ends,
) -> WarpTile:
    """The main loop: a ring of stages, with later ones in flight while one is multiplied."""
    batch, *edges = corner
    asynchronous = plan.a.asynchronous or plan.b.asynchronous
    ahead = plan.stages - 1
    first = at.part * plan.span if plan.split > 1 else k.constant(0, k.index)
    end = k.minimum(first + plan.span, plan.product.a.depth)

    def tiles(stage: Index) -> tuple[Pointer, Pointer]:
        a = memory + stage * plan.stage_size
        return a, a + plan.a.tile.size

    def start(sides: Sequence[int], stage: Index, depth: Value) -> None:
        with k.when(depth < end):
            for side in sides:
                copiers[side].fetch(tiles(stage)[side], edges[side], depth)

    def fetch(stage: Index, depth: Value, sides: Sequence[int] = (0, 1)) -> None:
        start(sides, stage, depth)
        if asynchronous:
            k.commit_copies()

    def deposit(stage: Index) -> None:
        for side, tile in enumerate(tiles(stage)):
            copiers[side].deposit(tile)

    # The first stages of a weight load while the launch before is still running.
    copiers: dict[int, Copier] = {}
    early = k.overlaps and plan.b.source.name in k.operands and (plan.b.asynchronous or ahead == 1)
    if early:
        copiers[1] = Copier(k, plan.b, at.thread, batch)
        for stage in range(ahead):
            start((1,), stage, first + stage * plan.depth)
    k.await_inputs()
    copiers[0] = Copier(k, plan.a, at.thread, batch, ends.a, ends.padding())
    if not early:
        copiers[1] = Copier(k, plan.b, at.thread, batch)
    for stage in range(ahead):
        fetch(stage, first + stage * plan.depth, (0,) if early else (0, 1))
        deposit(stage)
    shape = (plan.warp_rows, plan.warp_columns)
    within = (at.warp // plan.warps_across * shape[0], at.warp % plan.warps_across * shape[1])
    sums = plan.warp_tile(k, plan.a.tile, plan.b.tile, shape, at.lane, within)
    reading, writing = k.variable(0, k.index), k.variable(ahead, k.index)
    with k.loop(first, end, plan.depth) as depth:
        if asynchronous:
            k.await_copies(but=ahead - 1)
        # One barrier does for both: this stage is complete, and the last one is free again.
        k.barrier()
        fetch(writing.get(), depth + ahead * plan.depth)
        sums.multiply(*tiles(reading.get()), plan.depth)
        deposit(writing.get())
        writing.set(reading.get())
        reading.set(k.select(reading.get().eq(ahead), 0, reading.get() + 1))
    return sums


def _add_splits(k: GpuKernel, plan: GemmPlan, partial: Pointer, ends: Ends) -> None:
    """A second launch sums the splits in a fixed order, so results repeat exactly."""
    threads = plan.adding_threads
    parts = plan.tile_size // (threads * SUMS_PER_THREAD)
    with k.launch(plan.tiles * plan.splitting, threads, parts=parts, follows=True) as at:
        place = (at.part * threads + at.thread) * SUMS_PER_THREAD
        first = partial + (at.block * (plan.split * plan.tile_size) + place)
        total = k.load(first, SUMS_PER_THREAD)
        for split in range(1, plan.split):
            total += k.load(first + split * plan.tile_size, SUMS_PER_THREAD)
        piece = Piece(place // plan.columns, place % plan.columns, total)
        _store(k, plan, _corner(k, plan, at.block), [piece], ends)


def _store(
    k: GpuKernel,
    plan: GemmPlan,
    corner: tuple[Value, Value, Value],
    pieces: list[Piece],
    ends: Ends,
) -> None:
    batch, top, left = corner
    placed = [Piece(top + row, left + column, sums) for row, column, sums in pieces]
    plan.product.output.store(k, batch, placed, (plan.rows, plan.columns), ends.finish)
